"""Reading and checking a file of logits."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pipeline.data.classes import Labels
from pipeline.data.formats.array_files import map_npy, map_npz, npz_keys
from pipeline.data.labels import labels_from_array, texts_of
from pipeline.models.network import normalised_kind
from pipeline.scoring.outputs import Array, check_logits
from pipeline.training.settings import MAX_MEMBERS
from store.db.files import SHARD
from store.errors import UserError, listed

MAX_CLASSES = 100_000


def find_file(text: str) -> Path:
    """The absolute path of a file that exists."""
    path = Path(text).expanduser().absolute()
    if not os.path.isfile(path):  # noqa: PTH113 (it takes a name of any length)
        raise UserError(f"There is no file {path}. Check the path.")
    return path.resolve()


@dataclass(frozen=True)
class LogitFile:
    """Checked logits, mapped from their file."""

    path: Path
    values: Array
    """(members, samples, classes), as stored."""
    labels: Labels | None
    classes: tuple[str, ...] | None
    kind: str | None
    """What the rows are, if they are "probabilities" or "log-probabilities" instead."""
    fingerprint: str

    @property
    def name(self) -> str:
        return self.path.name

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


def read_logit_file(path: Path, with_labels: bool) -> LogitFile:
    """An .npy of logits, or an .npz with `logits` and perhaps `labels` and `classes`."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    keys = npz_keys(path) if is_archive else []
    if is_archive and "logits" not in keys:
        raise UserError(
            f"{path} has no array named 'logits', only: {listed(keys) or 'none'}. "
            "Save it with numpy.savez(PATH, logits=…, labels=…)."
        )
    values = map_npz(path, "logits") if is_archive else map_npy(path)
    if values.ndim not in (2, 3) or values.dtype.kind not in "fiu" or not values.size:
        raise UserError(
            f"{path} holds {values.dtype} shaped {values.shape}. Logits are numbers shaped "
            "(members, samples, classes) or (samples, classes)."
        )
    values = values if values.ndim == 3 else values[None]
    members, samples, classes = values.shape
    if members > MAX_MEMBERS or not 2 <= classes <= MAX_CLASSES:
        raise UserError(
            f"{path} would have {members} members and {classes} classes; the limits are "
            f"{MAX_MEMBERS}, and 2 to {MAX_CLASSES:,}. The axes are (members, samples, classes)."
        )
    names = tuple(texts_of(map_npz(path, "classes"))) if "classes" in keys else None
    if names is not None and len(names) != classes:
        raise UserError(f"{path} has {len(names)} class names and {classes} logits a sample.")
    labels = None
    if with_labels and "labels" in keys:
        given = map_npz(path, "labels")
        if len(given) != samples and given.size != samples:
            raise UserError(
                f"{path} has labels shaped {given.shape} for {samples} samples. The logits' axes "
                "must be (members, samples, classes), with one label a sample."
            )
        labels, label_names = labels_from_array(given, samples, str(path), names)
        if labels is not None and label_names != names:
            raise UserError(f"{path} has names as labels. Add `classes`, in the logits' order.")
    return LogitFile(path, values, labels, names, *_scan(path, values))


def _scan(path: Path, values: Array) -> tuple[str | None, str]:
    """Check every row; tell whether they are logits at all, and hash them."""
    digest, of_members = hashlib.sha256(str(values.shape).encode()), set()
    for member, own in enumerate(values, start=1):
        kinds = set()
        for start in range(0, len(own), SHARD):
            rows = _widened(own[start : start + SHARD])
            check_logits(rows, member, start, str(path))
            digest.update(rows.data)
            if None not in kinds:
                kinds.add(normalised_kind(torch.from_numpy(rows)))
        of_members.add(kinds.pop() if len(kinds) == 1 else None)
    if len(of_members) > 1:
        raise UserError(f"Some members in {path} have probabilities, and some logits. Save logits.")
    return of_members.pop(), digest.hexdigest()[:32]
