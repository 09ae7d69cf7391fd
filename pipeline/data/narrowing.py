"""Choosing samples: a part of the whole source, then classes, then a seeded sample."""

import re
import unicodedata
from collections.abc import Container
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.data.catalog import Catalog
from pipeline.data.limits import MAX_CLASS_FILE_BYTES
from pipeline.data.options import Options
from pipeline.data.source import Indices
from pipeline.data.tables.text import read_lines, unquoted
from store.errors import UserError, listed, unknown
from store.records import NO_LABEL

_NUMBERS = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?")
_HEADINGS = ("class", "classes", "label", "labels", "name", "names")


def narrow(catalog: Catalog, options: Options, where: str) -> Indices:
    """The chosen samples, in the source's order.

    The part is cut before classes are dropped, so two parts share no sample even when they keep
    different classes.
    """
    total = len(catalog)
    shuffled = options.part is not None or options.sample is not None
    chosen = _permutation(total, options.seed) if shuffled else np.arange(total, dtype=np.int64)
    if options.part is not None:
        start, stop = options.part.bounds(total)
        if stop > total or start >= stop:
            raise UserError(
                f"part={options.part} is empty or past the end of {where}, which has {total} "
                "samples. Choose a range within them."
            )
        chosen = chosen[start:stop]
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


def _permutation(total: int, seed: int) -> Indices:
    # NumPy keeps a bit generator's raw stream the same across versions, but not `permutation`.
    return np.argsort(np.random.PCG64(seed).random_raw(total), kind="stable").astype(np.int64)


def _label_numbers(
    wanted: tuple[str, ...] | Path,
    labels: NDArray[np.int64],
    classes: tuple[str, ...] | None,
    where: str,
) -> list[int]:
    by_name: dict[str, list[int]] = {}  # ImageNet has two classes called "crane"
    for index, name in enumerate(classes or ()):
        by_name.setdefault(_composed(name), []).append(index)
    if classes is None:
        by_number = [(int(label), int(label)) for label in np.unique(labels) if label != NO_LABEL]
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
    for word in map(_composed, wanted):
        if word in by_name:
            numbers += by_name[word]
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


def _composed(name: str) -> str:
    """The form of a name that is the same on macOS, which splits accents from their letters."""
    return unicodedata.normalize("NFC", name)


def _read_class_file(path: Path, known: Container[str]) -> tuple[str, ...]:
    names: list[str] = []
    for _, line in read_lines(path, MAX_CLASS_FILE_BYTES):
        name = line if _composed(line) in known else unquoted(line)
        is_note = name.startswith("#") or (not names and name.lower() in _HEADINGS)
        if _composed(name) in known or not is_note:
            names.append(name)
    if not names:
        raise UserError(f"{path} names no class. Put one name or number on each line.")
    return tuple(names)
