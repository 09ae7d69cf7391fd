"""Reading and checking one dataset's logits, features and labels, from a file or from memory."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from pipeline.data.array_files import map_npy, map_npz, npz_keys
from pipeline.data.classes import Labels
from pipeline.data.labels import labels_from_array, texts_of
from pipeline.imports.arrays import check_finite, check_width, linear_head
from pipeline.imports.inputs import MAX_CLASSES, Input, as_array
from pipeline.models.network import normalised_kind
from pipeline.progress import Progress
from pipeline.runs import MAX_MEMBERS
from pipeline.scores.fit import Head
from pipeline.scoring.outputs import FEATURES, LOGITS, Array, check_logits
from store.db.files import SHARD, key
from store.errors import UserError, comma_list, plural
from store.records import NO_LABEL
from store.wording import option

_KNOWN_ARRAYS = (LOGITS, FEATURES, "labels", "classes", "weight", "bias")

_LazyArrays = Mapping[str, Callable[[], Array]]


@dataclass(frozen=True)
class CheckedArray:
    """Validated logits or features, shaped (members, samples, columns), and their hash."""

    values: Array
    digest: str
    kind: str | None = None
    """"probabilities" or "log-probabilities" if the values are not raw logits."""

    def rows(self, member: int, start: int, stop: int) -> Array:
        """Some rows of a member (counted from 1). Probabilities are converted to their logs."""
        rows = _as_float(self.values[member - 1, start:stop])
        if self.kind != "probabilities":
            return rows
        # A probability that underflowed to 0 becomes the smallest one that its type can hold.
        logs: Array = np.log(np.maximum(rows, np.finfo(rows.dtype).smallest_subnormal), dtype="f8")
        return logs


@dataclass(frozen=True)
class OutputFile:
    """The validated contents of one input. Datasets need logits; fit data needs features."""

    where: str
    logits: CheckedArray | None
    features: CheckedArray | None
    heads: list[Head] | None
    labels: Labels | None
    classes: tuple[str, ...] | None

    @property
    def arrays(self) -> list[CheckedArray]:
        return [each for each in (self.logits, self.features) if each]

    @property
    def members(self) -> int:
        return len(self.arrays[0].values)

    @property
    def samples(self) -> int:
        return len(self.arrays[0].values[0])

    @property
    def fingerprint(self) -> str:
        digests = [each.digest for each in self.arrays]
        return digests[0] if len(digests) == 1 else key(*digests)


def read_outputs(
    given: Input, required: str, class_names: Sequence[str] | None, progress: Progress
) -> OutputFile:
    """Read a file or dict of named arrays, or a bare array of the `required` kind.

    `required` is LOGITS or FEATURES. `class_names` decode string labels if the input has no
    `classes` array.
    """
    arrays, where = _arrays(given, required), str(given)
    if required not in arrays:
        raise UserError(
            f"{where} has no array named {required!r}, only: {comma_list(arrays) or 'none'}. "
            f"Its arrays can be named {comma_list(_KNOWN_ARRAYS, 6)}."
        )
    logits = _logits(arrays[LOGITS](), where) if LOGITS in arrays else None
    features = _features(arrays[FEATURES](), where) if FEATURES in arrays else None
    shapes = [each.values.shape for each in (logits, features) if each]
    if shapes[0][:2] != shapes[-1][:2]:
        raise UserError(
            f"{where} has logits shaped {shapes[0]} and features shaped {shapes[-1]}. They must "
            "agree in the first two of the axes (members, samples, columns)."
        )
    names = tuple(texts_of(arrays["classes"]())) if "classes" in arrays else None
    if logits and names is not None and len(names) != shapes[0][2]:
        raise UserError(f"{where} has {len(names)} class names and {shapes[0][2]} logits a sample.")
    labels = None
    if given.role != "ood" and "labels" in arrays:
        labels = _labels(arrays["labels"](), shapes[0][1], names or class_names, where)
    elif given.role != "ood" and (unused := sorted(arrays.keys() - set(_KNOWN_ARRAYS))):
        progress.note(f"{where} has no array named 'labels', and {comma_list(unused)} is not used.")
    heads = _heads(arrays, features, where) if "weight" in arrays else None
    return OutputFile(where, logits, features, heads, labels, names)


def _arrays(given: Input, bare: str) -> _LazyArrays:
    """A loader for each of the input's arrays, by name."""
    if given.path is None:
        named = given.data if isinstance(given.data, Mapping) else {bare: given.data}
        return {name: partial(as_array, v, given) for name, v in named.items() if v is not None}
    with given.path.open("rb") as file:
        if file.read(2) != b"PK":
            return {bare: partial(map_npy, given.path)}
    return {name: partial(map_npz, given.path, name) for name in npz_keys(given.path)}


def _as_float(rows: Array) -> Array:
    return np.array(rows, np.float32 if rows.dtype.itemsize <= 4 else np.float64, order="C")


def _members_first(values: Array, kind: str, columns: str, where: str) -> Array:
    if values.ndim not in (2, 3) or values.dtype.kind not in "fiu" or not values.size:
        raise UserError(
            f"{where} holds {values.dtype} shaped {values.shape}. {kind} are numbers shaped "
            f"(members, samples, {columns}) or (samples, {columns})."
        )
    return values if values.ndim == 3 else values[None]


def _shards(values: Array) -> Iterator[tuple[int, int, Array]]:
    """Split each member's array into shards. Yields (member number, start index, rows)."""
    for member, own in enumerate(values, start=1):
        for start in range(0, len(own), SHARD):
            yield member, start, _as_float(own[start : start + SHARD])


def _logits(values: Array, where: str) -> CheckedArray:
    values = _members_first(values, "Logits", "classes", where)
    members, _, classes = values.shape
    if members > MAX_MEMBERS or not 2 <= classes <= MAX_CLASSES:
        binary = " For a classifier with one output, put a column of zeros before it."
        raise UserError(
            f"{where} would have {members} members and {classes} classes; the limits are "
            f"{MAX_MEMBERS}, and 2 to {MAX_CLASSES:,}. The axes are (members, samples, classes)."
            + (binary if classes == 1 else "")
        )
    digest = hashlib.sha256(str(values.shape).encode())
    kinds: dict[int, set[str | None]] = {member: set() for member in range(1, members + 1)}
    for member, start, rows in _shards(values):
        check_logits(rows, member, start, where)
        digest.update(rows.data)
        if None not in kinds[member]:
            kinds[member].add(normalised_kind(torch.from_numpy(rows)))
    of_members = {own.pop() if len(own) == 1 else None for own in kinds.values()}
    if len(of_members) > 1:
        raise UserError(
            f"Some members in {where} have probabilities, and some logits. Save logits."
        )
    return CheckedArray(values, digest.hexdigest()[:32], of_members.pop())


def _features(values: Array, where: str) -> CheckedArray:
    values = _members_first(values, "Features", "width", where)
    check_width(values.shape[2], f"the features of {where}")
    digest = hashlib.sha256(f"features {values.shape}".encode())
    for member, start, rows in _shards(values):
        check_finite(rows, f"member {member}'s features in {where}", start)
        digest.update(rows.data)
    return CheckedArray(values, digest.hexdigest()[:32])


def _labels(found: Array, samples: int, names: Sequence[str] | None, where: str) -> Labels | None:
    found = found.astype(str) if found.dtype == object else found  # as from pandas strings
    if found.shape[:1] != (samples,) and found.size != samples:
        raise UserError(
            f"{where} has labels shaped {found.shape} for {samples} samples. The outputs' axes "
            "must be (members, samples, classes), with one label a sample."
        )
    try:
        labels, label_names = labels_from_array(found, samples, where, names)
    except UserError as error:
        raise UserError(str(error).replace("add ::labels=none", "leave them out")) from error
    if labels is not None and label_names and not names:
        raise UserError(
            f"{where} has names as labels. Give the class names in the logits' order, with "
            f"{option('classes')} or in an array named `classes`."
        )
    if labels is not None and (marked := int((labels < NO_LABEL).sum())):
        raise UserError(
            f"{where} has a negative label in {plural(marked, 'row')}, as OpenOOD marks OOD "
            "samples. Save those rows as an OOD file of their own. If they are in-distribution "
            "samples of unknown class, give them the label NaN."
        )
    return labels


def _heads(arrays: _LazyArrays, features: CheckedArray | None, where: str) -> list[Head]:
    if features is None:
        raise UserError(f"{where} has `weight` but no `features`. Add them, or leave it out.")
    members, _, width = features.values.shape
    weight, bias = arrays["weight"](), arrays["bias"]() if "bias" in arrays else None
    weights = list(weight) if weight.ndim == 3 else [weight]
    biases = list(bias) if bias is not None and bias.ndim == 2 else [bias] * len(weights)
    if not len(weights) == len(biases) == members:
        raise UserError(
            f"{where} has the features of {plural(members, 'member')}, so `weight` must be shaped "
            f"({members}, classes, {width}) and `bias` ({members}, classes)."
        )
    return [linear_head(w, b, width, where) for w, b in zip(weights, biases, strict=True)]
