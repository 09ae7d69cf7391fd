"""Reading and checking one dataset's logits, from a file or from memory."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from pipeline.data.classes import Labels
from pipeline.data.formats.array_files import map_npy, map_npz, npz_keys
from pipeline.data.labels import labels_from_array, texts_of
from pipeline.imports.inputs import MAX_CLASSES, Input, as_array
from pipeline.models.network import normalised_kind
from pipeline.progress import Progress
from pipeline.runs import MAX_MEMBERS
from pipeline.scoring.outputs import Array, check_logits
from store.db.files import SHARD
from store.errors import UserError, listed


@dataclass(frozen=True)
class LogitFile:
    """Checked logits, mapped from their file or in memory."""

    where: str
    values: Array
    """(members, samples, classes), as stored."""
    labels: Labels | None
    classes: tuple[str, ...] | None
    kind: str | None
    """What the rows are, if they are "probabilities" or "log-probabilities" instead."""
    fingerprint: str

    def logits(self, member: int, start: int, stop: int) -> Array:
        """Some rows of a member (counted from 1), as logits of at least single precision."""
        rows = _widened(self.values[member - 1, start:stop])
        if self.kind != "probabilities":
            return rows
        # A probability that underflowed to 0 becomes the least one that its type can hold.
        logs: Array = np.log(np.maximum(rows, np.finfo(rows.dtype).smallest_subnormal), dtype="f8")
        return logs


def _widened(rows: Array) -> Array:
    return np.array(rows, np.float32 if rows.dtype.itemsize <= 4 else np.float64, order="C")


def _arrays(given: Input) -> Mapping[str, Callable[[], Array]]:
    """The input's arrays by name, each read only if it is called."""
    if given.path is None:
        named = given.data if isinstance(given.data, Mapping) else {"logits": given.data}
        return {key: partial(as_array, values, given) for key, values in named.items()}
    with given.path.open("rb") as file:
        if file.read(2) != b"PK":
            return {"logits": partial(map_npy, given.path)}
    return {key: partial(map_npz, given.path, key) for key in npz_keys(given.path)}


def read_logits(given: Input, progress: Progress) -> LogitFile:
    """An array of logits, or named arrays: `logits`, and perhaps `labels` and `classes`."""
    arrays, where = _arrays(given), str(given)
    if "logits" not in arrays:
        raise UserError(
            f"{where} has no array named 'logits', only: {listed(arrays) or 'none'}. "
            "Name its arrays logits and labels."
        )
    values = arrays["logits"]()
    if values.ndim not in (2, 3) or values.dtype.kind not in "fiu" or not values.size:
        raise UserError(
            f"{where} holds {values.dtype} shaped {values.shape}. Logits are numbers shaped "
            "(members, samples, classes) or (samples, classes)."
        )
    values = values if values.ndim == 3 else values[None]
    members, samples, classes = values.shape
    if members > MAX_MEMBERS or not 2 <= classes <= MAX_CLASSES:
        raise UserError(
            f"{where} would have {members} members and {classes} classes; the limits are "
            f"{MAX_MEMBERS}, and 2 to {MAX_CLASSES:,}. The axes are (members, samples, classes)."
        )
    names = tuple(texts_of(arrays["classes"]())) if "classes" in arrays else None
    if names is not None and len(names) != classes:
        raise UserError(f"{where} has {len(names)} class names and {classes} logits a sample.")
    labels = None
    if given.role != "ood" and "labels" in arrays:
        found = arrays["labels"]()
        found = found.astype(str) if found.dtype == object else found  # pandas' text
        if found.shape[:1] != (samples,) and found.size != samples:
            raise UserError(
                f"{where} has labels shaped {found.shape} for {samples} samples. The logits' axes "
                "must be (members, samples, classes), with one label a sample."
            )
        try:
            labels, label_names = labels_from_array(found, samples, where, names)
        except UserError as error:
            raise UserError(str(error).replace("add ::labels=none", "leave them out")) from error
        if labels is not None and label_names != names:
            raise UserError(f"{where} has names as labels. Add `classes`, in the logits' order.")
    elif given.role != "ood" and (unused := sorted(arrays.keys() - {"logits", "classes"})):
        progress.warn(f"Of {where}, {listed(unused)} is not used. Labels go under 'labels'.")
    return LogitFile(where, values, labels, names, *_scan(where, values))


def _scan(where: str, values: Array) -> tuple[str | None, str]:
    """Check every row; tell whether they are logits at all, and hash them."""
    digest, of_members = hashlib.sha256(str(values.shape).encode()), set()
    for member, own in enumerate(values, start=1):
        kinds = set()
        for start in range(0, len(own), SHARD):
            rows = _widened(own[start : start + SHARD])
            check_logits(rows, member, start, where)
            digest.update(rows.data)
            if None not in kinds:
                kinds.add(normalised_kind(torch.from_numpy(rows)))
        of_members.add(kinds.pop() if len(kinds) == 1 else None)
    if len(of_members) > 1:
        raise UserError(
            f"Some members in {where} have probabilities, and some logits. Save logits."
        )
    return of_members.pop(), digest.hexdigest()[:32]
