"""From a `Catalog` to a `Source`: select the requested samples, then check them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator
from copy import copy
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.data.formats.images import skip_remedy
from pipeline.data.labels import OOD_MARK
from pipeline.data.limits import MAX_CLASS_FILE_BYTES, MAX_NAMES_BYTES
from pipeline.data.options import Options, Part
from pipeline.data.pixel_range import clipping_warnings
from pipeline.data.source import Catalog, Indices, Pixels, Shape, Source, printable
from pipeline.data.tables import read_json, read_lines, unquoted
from store.errors import UserError, counted, listed, unknown
from store.records import NO_LABEL, Metadata
from store.stats.groups import FOLDER, NONE, VIDEO, Groups, numbered_groups

_NUMBERS = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?")
_MIN_PROBES, _MAX_PROBES = 8, 64
_ARRAY_FILES = (".npy", ".npz")
_HEADINGS = ("class", "classes", "label", "labels", "name", "names")


def select_and_check(
    catalog: Catalog, name: str, where: str, options: Options, skip_unreadable: bool
) -> Source:
    """Select samples from a catalog and check that they are readable.

    Selecting first means that a small sample of a large folder reads only its own files, and that a
    split does not depend on which files are readable.
    """
    if options.together not in (None, VIDEO, FOLDER, NONE) and catalog.group_keys is None:
        raise UserError(
            f"{where} has no column {options.together!r} with a value for each image. Choose "
            "::together=video, ::together=folder or ::together=none."
        )
    chosen = _select(catalog, options, where)
    faults = catalog.check(chosen, decode=skip_unreadable)
    skipped = (*catalog.skipped, *((catalog.name_of(i), why) for i, why in faults.items()))
    if faults:
        chosen = chosen[~np.isin(chosen, list(faults))]
    named = listed(f"{printable(origin)} {why}" for origin, why in skipped)
    if not len(chosen):
        raise UserError(f"No image of {where} can be read: {named}. Mend or replace the files.")
    if skipped and not skip_unreadable:
        raise UserError(f"In {where}, {named}. {skip_remedy()}")
    if options.range is not None and catalog.extent is None:
        catalog.notes += (f"{where} has only 8-bit images, which no pixel range applies to.",)
    catalog.warnings += tuple(clipping_warnings(where, catalog.extent, options.range))
    source = _Selection(printable(name), catalog, chosen, skipped, options.together)
    source.extent = catalog.extent if options.range is None else None
    return source


class _Selection(Source):
    """The selected samples of a catalog, renumbered from 0."""

    def __init__(
        self,
        name: str,
        catalog: Catalog,
        chosen: Indices,
        skipped: tuple[tuple[str, str], ...],
        together: str | None,
    ) -> None:
        self._catalog, self._chosen = catalog, chosen
        self.name, self._together = name, together
        self.independent = together == NONE or catalog.listed_groups is not None
        self.label_notes = tuple(map(printable, catalog.label_notes))
        self.notes = (*map(printable, catalog.notes), *self.label_notes)
        self.warnings = tuple(map(printable, catalog.warnings))
        self.fixed_inputs, self.labels_file = catalog.fixed_inputs, catalog.labels_file
        self.label_error, self.class_folder = catalog.label_error, catalog.class_folder
        self.group_column = catalog.group_column
        self.hides_originals, self.is_random = catalog.hides_originals, catalog.is_random
        self.forkable = catalog.forkable and catalog.original is None
        if (original := catalog.original) is not None:
            self.original = lambda index: original(int(chosen[index]))
        if catalog.labels is not None:
            self.labels = np.maximum(catalog.labels[chosen], NO_LABEL)
            self.ood_marks = int((catalog.labels[chosen] == OOD_MARK).sum())
        self.classes = None if catalog.classes is None else tuple(map(printable, catalog.classes))
        self.skipped = tuple((printable(origin), why) for origin, why in skipped)

    def __len__(self) -> int:
        return len(self._chosen)

    @cached_property
    def _digest(self) -> str:
        return self._catalog.digest(self._chosen)

    @property
    def fingerprint(self) -> str:
        return self._digest

    @property
    def groups(self) -> Groups | None:
        return self._catalog.groups(self._chosen, self._together)

    @property
    def group_names(self) -> list[str] | None:
        return None if self._together == NONE else self._catalog.group_names(self._chosen)

    @property
    def metadata(self) -> Metadata:
        rows = self._chosen.tolist()
        chosen = {
            printable(key): [printable(texts[row]) for row in rows]
            for key, texts in self._catalog.metadata.items()
        }
        return {key: texts for key, texts in chosen.items() if any(texts)}

    def origin(self, index: int) -> str:
        return printable(self._catalog.name_of(int(self._chosen[index])))

    def pictures(self, indices: Indices) -> Iterator[Image]:
        return self._catalog.pictures(self._chosen[indices])

    def previews(self, indices: Indices) -> Iterator[Image]:
        return self._catalog.previews(self._chosen[indices])

    def subset(self, indices: Indices) -> Source:
        part = _Selection(self.name, self._catalog, self._chosen[indices], (), self._together)
        part.extent, part.in_memory = self.extent, self.in_memory
        return part

    def with_groups(self, groups: Groups) -> Source:
        catalog = copy(self._catalog)
        catalog.listed_groups = np.full(len(catalog), -1, np.int64)
        catalog.listed_groups[self._chosen] = groups
        grouped = copy(self)
        grouped._catalog, grouped.independent = catalog, True
        return grouped

    def array(self, indices: Indices) -> Pixels | None:
        return self._catalog.array(self._chosen[indices])

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        return self._catalog.inputs(self._chosen[indices], shape)


# Selection options


def _select(catalog: Catalog, options: Options, where: str) -> Indices:
    """Apply `only`, `rows`, `part`, `classes`, `exclude` and `sample`, in that order.

    Returns indices in the catalog's order, and adds notes to the catalog. `part` comes before the
    class filters so that two parts share no sample even when they keep different classes.
    """
    chosen = np.arange(len(catalog), dtype=np.int64)
    if options.only is not None:
        chosen = _rows_named_in(catalog, options.only, where)
    if options.rows is not None:
        chosen = chosen[slice(*_bounds("rows", options.rows, len(chosen), where))]
    shuffled = options.part is not None or options.sample is not None
    if options.part is not None:
        chosen = _part(catalog, chosen, options.part, options, where)
    elif shuffled:
        chosen = chosen[_permutation(len(chosen), options.seed)]
    for wanted, invert in ((options.classes, False), (options.exclude, True)):
        if wanted is None:
            continue
        if catalog.labels is None:
            raise UserError(f"{where} has no labels. Drop classes= and exclude=, or add labels.")
        numbers = _label_numbers(wanted, catalog.labels, catalog.classes, where)
        chosen = chosen[np.isin(catalog.labels[chosen], numbers, invert=invert)]
    if not len(chosen):
        raise UserError(f"No sample of {where} is left. Widen classes=, exclude= or part=.")
    if options.sample is not None and options.sample > len(chosen):
        raise UserError(
            f"sample={options.sample} asks for more than the {len(chosen)} samples that {where} "
            "offers. Lower it, or drop it to take them all."
        )
    return np.sort(chosen[: options.sample]) if shuffled else chosen


def _rows_named_in(catalog: Catalog, path: Path, where: str) -> Indices:
    """The samples named in an `only=` file. A repeated name counts as often as it is listed.

    If the file has nested lists, they become the catalog's `listed_groups`.
    """
    entries = _read_names(path)
    groups = [[each] if isinstance(each, str) else each for each in entries]
    wanted, rows = Counter(_nfc(name) for group in groups for name in group), []
    if any(isinstance(each, list) for each in entries):
        numbers = {_nfc(name): n for n, group in enumerate(groups) for name in group}
        names = (_nfc(printable(catalog.name_of(row))) for row in range(len(catalog)))
        catalog.listed_groups = np.array([numbers.get(name, -1) for name in names], np.int64)
    for row in range(len(catalog)):
        if wanted[name := _nfc(printable(catalog.name_of(row)))]:
            wanted[name] -= 1
            rows.append(row)
    if not rows:
        raise UserError(f"{where} has none of the samples that {path} names. Check both paths.")
    unreadable = Counter(_nfc(printable(name)) for name, _ in catalog.skipped)
    if gone := list(wanted - unreadable):
        catalog.notes += (
            f"{where} lacks {counted(len(gone), 'sample')} that {path} names: {listed(gone)}.",
        )
    return np.array(rows, np.int64)


def _read_names(path: Path) -> list[str | list[str]]:
    names = read_json(path, MAX_NAMES_BYTES)
    remedy = 'only= takes a JSON list of names, such as ["cat/1.jpg", "dog/7.jpg"].'
    if not isinstance(names, list) or not all(
        isinstance(name, str) for each in names for name in (each if type(each) is list else [each])
    ):
        raise UserError(f"{path} holds something else than names. {remedy}")
    return names


def _bounds(name: str, part: Part, total: int, where: str) -> tuple[int, int]:
    start, stop = part.bounds(total)
    if stop > total or start >= stop:
        raise UserError(
            f"{name}={part} is empty or past the end of {where}, which has {total} samples. "
            "Choose a range within them."
        )
    return start, stop


def _groups(catalog: Catalog, rows: Indices, together: str | None) -> Groups | None:
    """The catalog's groups, or else the sets of augmented copies in a Roboflow export."""
    groups = catalog.groups(rows, together)
    if groups is not None or together is not None or ".rf." not in catalog.name_of(int(rows[0])):
        return groups
    from pipeline.data.related import roboflow_photos  # SciPy is slow to import

    return numbered_groups(roboflow_photos(list(map(catalog.name_of, rows.tolist()))).tolist())


def _part(catalog: Catalog, rows: Indices, part: Part, options: Options, where: str) -> Indices:
    """Take a slice of a seeded shuffle of the rows, keeping each group together."""
    start, stop = _bounds("part", part, len(rows), where)
    order = _permutation(len(rows), options.seed)
    if options.cut_groups or stop - start == len(rows):
        return rows[order[start:stop]]
    if (groups := _groups(catalog, rows, options.together)) is None:
        if options.rows is None and options.together is None and _is_stacked(catalog, where):
            raise UserError(
                f"{where} holds several versions of the same images, one block after another, so "
                "shuffled parts of it would share images. Take consecutive rows with "
                f"::rows={part}, or add ::cut-groups=yes."
            )
        if not part.percent and Path(where).suffix.lower() in _ARRAY_FILES:
            catalog.notes += (
                f"part={part} is a random part of {where}. For consecutive rows, write "
                f"::rows={part}.",
            )
        return rows[order[start:stop]]
    sizes = np.bincount(groups)
    shuffled = _permutation(len(sizes), options.seed)
    # A group goes to the part that holds its middle, so neighbouring parts share none.
    middles = np.cumsum(sizes[shuffled]) - (sizes[shuffled] + 1) // 2
    taken = np.isin(groups, shuffled[(start <= middles) & (middles < stop)])
    if len(sizes) == 1 or not taken.any():
        raise UserError(
            f"part={part} cannot be taken from {where}, whose samples form only "
            f"{counted(len(sizes), 'group')}, such as the frames of a video. Groups are kept "
            f"whole. Widen it, or take consecutive samples with ::rows={part}."
        )
    if options.together is None:
        catalog.notes += (
            f"part={part} keeps each {catalog.group_column or VIDEO} of {where} whole, and so has "
            f"{counted(int(taken.sum()), 'sample')}.",
        )
    return rows[order[taken[order]]]


def _is_stacked(catalog: Catalog, where: str) -> bool:
    """Whether an array file repeats its images in blocks, as CIFAR-10-C does for each severity."""
    total = len(catalog)
    periods = (total // blocks for blocks in range(2, 11) if total % blocks == 0)
    is_array = Path(where).suffix.lower() in _ARRAY_FILES
    return is_array and any(_repeats_after(catalog, period) for period in periods)


def _repeats_after(catalog: Catalog, period: int) -> bool:
    """Whether each of the first images is most similar to the one `period` rows later."""
    # With too few probe images, cyclically ordered classes would look like repeats.
    if (probes := min(period, _MAX_PROBES)) < _MIN_PROBES:
        return False
    blocks = [catalog.array(np.arange(first, first + probes)) for first in (0, period)]
    flat = [each.reshape(probes, -1) for each in blocks if each is not None]
    if not flat:
        return False
    values = [each[:, :: 1 + each.shape[1] // 20_000].astype(np.float32) for each in flat]
    one, other = (each - each.mean(axis=0) for each in values)
    similarity = one @ other.T / (np.linalg.norm(other, axis=1) + 1e-6)
    return bool((similarity.argmax(axis=1) == np.arange(probes)).mean() >= 0.85)


def _permutation(total: int, seed: int) -> Indices:
    # NumPy keeps a bit generator's raw stream the same across versions, but not `permutation`.
    return np.argsort(np.random.PCG64(seed).random_raw(total), kind="stable").astype(np.int64)


def _label_numbers(
    wanted: tuple[str, ...] | Path,
    labels: NDArray[np.int64],
    classes: tuple[str, ...] | None,
    where: str,
) -> list[int]:
    """The class indices that a `classes=` or `exclude=` value refers to."""
    by_name: dict[str, list[int]] = {}  # ImageNet has two classes called "crane"
    for index, name in enumerate(classes or ()):
        by_name.setdefault(_nfc(name), []).append(index)
    if classes is None:
        by_number = [(int(label), int(label)) for label in np.unique(labels) if label >= 0]
    else:
        # Folders named 1, 2 and 10 sort as 1, 10, 2: there a number is a name, never a position.
        by_number = [
            (int(name), index)
            for index, name in enumerate(classes)
            if re.fullmatch("[0-9]{1,18}", name)
        ] or [(index, index) for index in range(len(classes))]
    known = sorted({number for number, _ in by_number})
    if isinstance(wanted, Path):
        where = f"{where} (listed in {wanted})"
        wanted = _read_class_file(wanted, by_name)

    numbers = []
    for word in map(_nfc, wanted):
        if word in by_name:
            numbers += by_name[word]
        elif word == "-1":
            numbers += [OOD_MARK]
        elif match := _NUMBERS.fullmatch(word):
            low, high = int(match[1]), int(match[2] or match[1])
            found = [index for number, index in by_number if low <= number <= high]
            if not found or low < known[0] or high > known[-1]:
                raise UserError(
                    f"{where} has no class {word}. Its class numbers are: {listed(known, 20)}."
                )
            numbers += found
        elif classes is None:
            raise UserError(
                f"{where} has class numbers but no names, so {word!r} matches nothing. "
                f"Choose from: {listed(known, 20)}."
            )
        else:
            raise unknown(f"class of {where}:", word, classes)
    return numbers


def _nfc(name: str) -> str:
    """Normalise Unicode, since macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def _read_class_file(path: Path, known: Container[str]) -> tuple[str, ...]:
    names: list[str] = []
    for _, line in read_lines(path, MAX_CLASS_FILE_BYTES):
        name = line if _nfc(line) in known else unquoted(line)
        is_note = name.startswith("#") or (not names and name.lower() in _HEADINGS)
        if _nfc(name) in known or not is_note:
            names.append(name)
    if not names:
        raise UserError(f"{path} names no class. Put one name or number on each line.")
    return tuple(names)
