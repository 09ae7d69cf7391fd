"""Matching a source's labels to a run's classes: by name wherever both have names."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.data.labels import SPLIT_NAMES
from pipeline.data.source import Source
from store.errors import UserError, listed
from store.records import NO_LABEL, RunRecord
from store.wording import FILE, option

Labels = NDArray[np.int64]


def numbered(count: int) -> list[str]:
    """The class names of a run that knows only how many classes it has."""
    return [str(index) for index in range(count)]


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


def refuse_doubtful_labels(source: Source) -> None:
    """Raise for labels that would give a wrong result under any run's classes."""
    if source.label_error:
        raise UserError(source.label_error)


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
