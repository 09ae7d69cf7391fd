"""Matching a source's labels to a run's classes: by name wherever both have names."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from pipeline.data.labels import SPLIT_NAMES, whole_number
from pipeline.data.source import Source
from pipeline.data.tables.delimited import NoHeaderError, read_table
from pipeline.data.tables.text import read_lines, read_text, unquoted
from store.errors import UserError, listed
from store.records import NO_LABEL, RunRecord
from store.wording import FILE, option

Labels = NDArray[np.int64]

_NAME_HEADINGS = ("name", "class_name", "label_name", "class", "classes", "label", "category")


def numbered(count: int) -> list[str]:
    """The class names of a run that knows only how many classes it has."""
    return [str(index) for index in range(count)]


def parse_class_names(text: str) -> list[str]:
    """Names between commas, or those in a file: one a line, a table's column, or a JSON list."""
    path = Path(text.removeprefix("@")).expanduser()
    if text.startswith("@") or "," not in text or os.path.isfile(path):  # noqa: PTH113 (any length)
        readers = {".json": _json_names, ".csv": _table_names, ".tsv": _table_names}
        names = readers.get(path.suffix.lower(), _listed_names)(path)
        if not names:
            raise UserError(f"{path} holds no class names. Write one on each line.")
    else:
        names = [name.strip() for name in text.split(",")]
    names = [unicodedata.normalize("NFC", name) for name in names]  # as labels are
    if repeated := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise UserError(
            f"Class names must be distinct and not empty: {listed(map(repr, repeated))}."
        )
    return names


def _listed_names(path: Path) -> list[str]:
    return [unquoted(line) for _, line in read_lines(path)]


def _table_names(path: Path) -> list[str]:
    """The column under a heading such as `name`. With no header, there must be only one."""
    try:
        table = read_table(path, _NAME_HEADINGS)
    except NoHeaderError as error:
        if any(re.search(r"[,;\t]|^sep=", re.sub('"[^"]*"', "", t)) for _, t in read_lines(path)):
            raise UserError(
                f"{path} has several columns. Put the heading `name` above the class names."
            ) from error
        return _listed_names(path)
    columns = [table.texts(name) for name in table.find(*_NAME_HEADINGS)]
    for cells in table.columns:
        numbers = [number for cell in cells if (number := whole_number(cell)) is not None]
        first = min(numbers, default=0)
        if sorted(numbers) == list(range(first, first + len(table))) != numbers:
            raise UserError(
                f"The classes in {path} are not in the order of their numbers. Sort them."
            )
    return next((cells for cells in columns if not all(map(str.isdecimal, cells))), columns[0])


def _json_names(path: Path) -> list[str]:
    try:
        return TypeAdapter(list[str]).validate_json(read_text(path))
    except ValidationError as error:
        raise UserError(f"{path} must hold a list of class names, in order.") from error


def _present(source: Source) -> dict[int, str]:
    """The name of each label that occurs."""
    assert source.labels is not None
    found = np.unique(source.labels[source.labels != NO_LABEL]).tolist()
    return {label: source.classes[label] if source.classes else str(label) for label in found}


def _mapped(labels: Labels, mapping: dict[int, int]) -> Labels:
    found, places = np.unique(labels, return_inverse=True)
    return np.array([mapping.get(label, NO_LABEL) for label in found.tolist()], np.int64)[places]


def training_classes(source: Source) -> list[str]:
    """The classes of a new run: those that have samples, in the source's order."""
    if source.labels is None or (source.labels == NO_LABEL).all():
        raise UserError(
            f"{source.name} has no labels to train on. Put each class in a subfolder, or give "
            "a source with labels."
        )
    _refuse_splits(source)
    names = list(_present(source).values())
    if len(names) < 2:
        raise UserError(f"{source.name} has only the class {names[0]!r}. Training needs two.")
    if len(set(names)) < len(names):
        raise UserError(f"{source.name} gives two classes one name. Make the names distinct.")
    return names


def adopted_names(source: Source, run: RunRecord) -> Sequence[str]:
    """A run whose classes were never named takes the names of a source with just as many."""
    names = list(source.classes or ())
    unnamed = not run.config.get("named_classes") and list(run.class_names) == numbered(len(names))
    return names if unnamed and not all(map(str.isdecimal, names)) else run.class_names


def class_order_warnings(source: Source, run: RunRecord) -> list[str]:
    """A warning if a run is about to adopt class names that other tools put in another order."""
    names = list(adopted_names(source, run))
    natural = sorted(names, key=_natural_key)
    if names == list(run.class_names) or names != sorted(names) or names == natural:
        return []
    moved = [name for name, other in zip(names, natural, strict=True) if name != other]
    remedy = option("classes", tuple(natural) if len(natural) <= 30 else FILE)
    return [
        f"The run has no class names, so it takes those of {source.name} in torchvision's order. "
        "timm sorts without case and by the value of numbers, which gives other outputs to "
        f"{listed(map(repr, moved), 20)}. If the network was trained in that order, make the run "
        f"again with {remedy}."
    ]


def _natural_key(name: str) -> list[str | int]:
    parts = re.split("([0-9]+)", name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _refuse_splits(source: Source) -> None:
    # "train" alone is also a vehicle, so one such name among other classes proves nothing.
    splits = [name for name in source.classes or () if name.lower() in SPLIT_NAMES]
    if len(splits) > 1:
        raise UserError(
            f"The classes of {source.name} are splits ({listed(splits)}). Give the folder of "
            "one of them, or add ::labels=none to take every image."
        )


def match_labels(source: Source, classes: Sequence[str], remedy: str) -> Labels | None:
    """The source's labels as indices into a run's classes."""
    if source.labels is None:
        return None
    _refuse_splits(source)
    if source.classes is not None and list(source.classes) == list(classes):
        return source.labels
    present = _present(source)
    index = {name: position for position, name in enumerate(classes)}
    if all(name.isdecimal() for name in classes):
        # Numbers name the same class however they are padded.
        by_number = {int(name): position for name, position in index.items()}
        numbers = [name for name in present.values() if name.isdecimal() and name not in index]
        index |= {name: by_number[int(name)] for name in numbers if int(name) in by_number}
    elif source.classes is None:
        index = {name: position for position, name in enumerate(numbered(len(classes)))}
    if strangers := [name for name in present.values() if name not in index]:
        raise UserError(
            f"{source.name} has classes that the run lacks: {listed(map(repr, strangers))}. "
            f"The run's are {listed(map(repr, classes), 10)}. {remedy}"
        )
    return _mapped(source.labels, {label: index[name] for label, name in present.items()})
