"""Selecting the samples that a SOURCE's options ask for, and checking that they are readable."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.data.labels import OOD_MARK
from pipeline.data.options import Options, Part
from pipeline.data.source import Indices, Source
from pipeline.data.text_files import read_json, read_lines
from pipeline.runtime.files import printable, refuse_unreadable
from pipeline.runtime.limits import MAX_CLASS_FILE_BYTES, MAX_NAMES_BYTES
from pipeline.runtime.pixel_range import clipping_warnings
from store.errors import UserError, comma_list, plural, unknown
from store.records import NO_LABEL
from store.stats.groups import FOLDER, NONE, VIDEO, Groups, numbered_groups

_NUMBERS = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?")
_MIN_PROBES, _MAX_PROBES = 8, 64
_ARRAY_FILES = (".npy", ".npz")
_HEADINGS = ("class", "classes", "label", "labels", "name", "names")


def select_and_check(
    whole: Source, name: str, where: str, options: Options, skip_unreadable: bool
) -> Source:
    """Select samples of a whole source and check that they are readable.

    Selecting first means that a small sample of a large folder reads only its own files, and that a
    split does not depend on which files are readable.
    """
    if options.together not in (None, VIDEO, FOLDER, NONE) and whole.group_keys is None:
        raise UserError(
            f"{where} has no column {options.together!r} with a value for each image. Choose "
            "::together=video, ::together=folder or ::together=none."
        )
    whole.together = options.together
    chosen = _select(whole, options, where)
    faults = whole.check(chosen, decode=skip_unreadable)
    skipped = (*whole.skipped, *((whole.name_of(i), why) for i, why in faults.items()))
    if faults:
        chosen = chosen[~np.isin(chosen, list(faults))]
    refuse_unreadable(where, skipped, len(chosen), skip_unreadable)
    if options.range is not None and whole.extent is None:
        whole.notes += (f"{where} has only 8-bit images, which no pixel range applies to.",)
    whole.warnings += tuple(clipping_warnings(where, whole.extent, options.range))
    source = whole.subset(chosen)
    source.name, source.skipped = name, skipped
    source.notes += whole.label_notes
    source.extent = whole.extent if options.range is None else None
    if source.labels is not None:
        source.ood_marks = int((source.labels == OOD_MARK).sum())
        source.labels = np.maximum(source.labels, NO_LABEL)
    _escape_texts(source)
    return source


def _escape_texts(source: Source) -> None:
    """Make `printable` all the texts that may come from file names."""

    def escaped(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(printable, texts))

    source.name = printable(source.name)
    source.notes, source.warnings = escaped(source.notes), escaped(source.warnings)
    source.label_notes = escaped(source.label_notes)
    source.classes = source.classes and escaped(source.classes)
    source.skipped = tuple((printable(origin), why) for origin, why in source.skipped)
    source.metadata = {printable(k): list(escaped(texts)) for k, texts in source.metadata.items()}


# Selection options


def _select(whole: Source, options: Options, where: str) -> Indices:
    """Apply `only`, `rows`, `part`, `classes`, `exclude` and `sample`, in that order.

    Returns indices in the source's order, and adds notes to the source. `part` comes before the
    class filters so that two parts share no sample even when they keep different classes.
    """
    chosen = np.arange(len(whole), dtype=np.int64)
    if options.only is not None:
        chosen = _rows_named_in(whole, options.only, where)
    if options.rows is not None:
        chosen = chosen[slice(*_bounds("rows", options.rows, len(chosen), where))]
    shuffled = options.part is not None or options.sample is not None
    if options.part is not None:
        chosen = _part(whole, chosen, options.part, options, where)
    elif shuffled:
        chosen = chosen[_permutation(len(chosen), options.seed)]
    for wanted, invert in ((options.classes, False), (options.exclude, True)):
        if wanted is None:
            continue
        if whole.labels is None:
            raise UserError(f"{where} has no labels. Drop classes= and exclude=, or add labels.")
        numbers = _label_numbers(wanted, whole.labels, whole.classes, where)
        chosen = chosen[np.isin(whole.labels[chosen], numbers, invert=invert)]
    if not len(chosen):
        raise UserError(f"No sample of {where} is left. Widen classes=, exclude= or part=.")
    if options.sample is not None and options.sample > len(chosen):
        raise UserError(
            f"sample={options.sample} asks for more than the {len(chosen)} samples that {where} "
            "offers. Lower it, or drop it to take them all."
        )
    return np.sort(chosen[: options.sample]) if shuffled else chosen


def _rows_named_in(whole: Source, path: Path, where: str) -> Indices:
    """The samples named in an `only=` file. A repeated name counts as often as it is listed.

    If the file has nested lists, they become the source's `listed_groups`.
    """
    entries = _read_names(path)
    groups = [[each] if isinstance(each, str) else each for each in entries]
    wanted, rows = Counter(_nfc(name) for group in groups for name in group), []
    if any(isinstance(each, list) for each in entries):
        numbers = {_nfc(name): n for n, group in enumerate(groups) for name in group}
        names = (_nfc(whole.name_of(row)) for row in range(len(whole)))
        whole.listed_groups = np.array([numbers.get(name, -1) for name in names], np.int64)
    for row in range(len(whole)):
        if wanted[name := _nfc(whole.name_of(row))]:
            wanted[name] -= 1
            rows.append(row)
    if not rows:
        raise UserError(f"{where} has none of the samples that {path} names. Check both paths.")
    unreadable = Counter(_nfc(printable(name)) for name, _ in whole.skipped)
    if gone := list(wanted - unreadable):
        whole.notes += (
            f"{where} lacks {plural(len(gone), 'sample')} that {path} names: {comma_list(gone)}.",
        )
    return np.array(rows, np.int64)


def _read_names(path: Path) -> list[str | list[str]]:
    names = read_json(path, MAX_NAMES_BYTES)
    remedy = 'only= takes a JSON list of names, such as ["cat/1.jpg", "dog/7.jpg"].'
    if not isinstance(names, list) or not all(
        isinstance(name, str) for each in names for name in (each if type(each) is list else [each])
    ):
        raise UserError(f"{path} holds something other than names. {remedy}")
    return names


def _bounds(name: str, part: Part, total: int, where: str) -> tuple[int, int]:
    start, stop = part.bounds(total)
    if stop > total or start >= stop:
        raise UserError(
            f"{name}={part} is empty or past the end of {where}, which has {total} samples. "
            "Choose a range within them."
        )
    return start, stop


def _groups(source: Source) -> Groups | None:
    """The source's groups, or else the sets of augmented copies in a Roboflow export."""
    groups = source.groups
    if groups is not None or source.together is not None or ".rf." not in source.origin(0):
        return groups
    from pipeline.data.related import roboflow_photos  # SciPy is slow to import

    return numbered_groups(roboflow_photos(list(map(source.origin, range(len(source))))).tolist())


def _part(whole: Source, rows: Indices, part: Part, options: Options, where: str) -> Indices:
    """Take a slice of a seeded shuffle of the rows, keeping each group together."""
    start, stop = _bounds("part", part, len(rows), where)
    order = _permutation(len(rows), options.seed)
    if options.cut_groups or stop - start == len(rows):
        return rows[order[start:stop]]
    if (groups := _groups(whole.subset(rows))) is None:
        if options.rows is None and options.together is None and _is_stacked(whole, where):
            raise UserError(
                f"{where} holds several versions of the same images, one block after another, so "
                "shuffled parts of it would share images. Take consecutive rows with "
                f"::rows={part}, or add ::cut-groups=yes."
            )
        if not part.percent and Path(where).suffix.lower() in _ARRAY_FILES:
            whole.notes += (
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
            f"{plural(len(sizes), 'group')}, such as the frames of a video. Groups are kept "
            f"whole. Widen it, or take consecutive samples with ::rows={part}."
        )
    if options.together is None:
        whole.notes += (
            f"part={part} keeps each {whole.group_column or VIDEO} of {where} whole, and so has "
            f"{plural(int(taken.sum()), 'sample')}.",
        )
    return rows[order[taken[order]]]


def _is_stacked(whole: Source, where: str) -> bool:
    """Whether an array file repeats its images in blocks, as CIFAR-10-C does for each severity."""
    total = len(whole)
    periods = (total // blocks for blocks in range(2, 11) if total % blocks == 0)
    is_array = Path(where).suffix.lower() in _ARRAY_FILES
    return is_array and any(_repeats_after(whole, period) for period in periods)


def _repeats_after(whole: Source, period: int) -> bool:
    """Whether each of the first images is most similar to the one `period` rows later."""
    # With too few probe images, cyclically ordered classes would look like repeats.
    if (probes := min(period, _MAX_PROBES)) < _MIN_PROBES:
        return False
    blocks = [whole.array(np.arange(first, first + probes)) for first in (0, period)]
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
                    f"{where} has no class {word}. Its class numbers are: {comma_list(known, 20)}."
                )
            numbers += found
        elif classes is None:
            raise UserError(
                f"{where} has class numbers but no names, so {word!r} matches nothing. "
                f"Choose from: {comma_list(known, 20)}."
            )
        else:
            raise unknown(f"class of {where}:", word, classes)
    return numbers


def _nfc(name: str) -> str:
    """Normalise Unicode, since macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def _read_class_file(path: Path, known: Container[str]) -> tuple[str, ...]:
    names: list[str] = []
    for _, name in read_lines(path, MAX_CLASS_FILE_BYTES):
        is_note = name.startswith("#") or (not names and name.lower() in _HEADINGS)
        if _nfc(name) in known or not is_note:
            names.append(name)
    if not names:
        raise UserError(f"{path} names no class. Put one name or number on each line.")
    return tuple(names)
