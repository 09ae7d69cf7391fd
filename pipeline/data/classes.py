"""Matching a source's labels to a run's classes: by name wherever both have names."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.data.class_folders import classes_may_lie_deeper, other_folders, split_names
from pipeline.data.metadata import folder_key
from pipeline.data.source import Source
from store.errors import UserError, counted, listed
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
    refuse_doubtful_labels(source)
    if source.labels is None or (source.labels == NO_LABEL).all():
        remedy = "Put each class in a subfolder, or give a source with labels."
        raise UserError(
            f"{source.name} has no labels to train on. {' '.join(source.label_notes) or remedy}"
        )
    _refuse_other_folders(source)
    names = list(_present(source).values())
    if len(names) < 2:
        remedy = "Training needs two."
        if source.class_folder and any(map(any, _subfolders(source).values())):
            remedy += f" If the classes lie inside it, give {source.class_folder.path / names[0]}."
        raise UserError(f"{source.name} has only the class {names[0]!r}. {remedy}")
    if len(set(names)) < len(names):
        raise UserError(f"{source.name} gives two classes one name. Make the names distinct.")
    return names


def adopted_names(source: Source, run: RunRecord) -> Sequence[str]:
    """A run whose classes were never named takes the names of a source with just as many."""
    names = list(source.classes or ())
    unnamed = not run.config.get("named_classes") and list(run.class_names) == numbered(len(names))
    if not unnamed or all(map(str.isdecimal, names)):
        return run.class_names
    refuse_doubtful_labels(source)
    _refuse_other_folders(source)
    natural = sorted(names, key=_natural_key)
    if names == sorted(names) != natural:
        moved = [name for name, other in zip(names, natural, strict=True) if name != other]
        fits = len(names) <= 30 and not any("," in name for name in names)
        remedy = (
            f"{option('classes', tuple(names))} for torchvision's order, or "
            f"{option('classes', tuple(natural))} for timm's"
            if fits
            else f"{option('classes', FILE)}, which has a name on each line in the outputs' order"
        )
        raise UserError(
            f"The run {run.run!r} has no class names, and the order of those of {source.name} is "
            f"in doubt: torchvision and timm sort {listed(map(repr, moved), 20)} differently. "
            f"Register the network under a new name with {remedy}."
        )
    return names


def _natural_key(name: str) -> list[str | int]:
    """As timm sorts class folders: without case, and numbers by value."""
    parts = re.split("([0-9]+)", name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def refuse_ood_marks(source: Source) -> None:
    """Raise if a source that should be in-distribution marks some of its images as OOD."""
    if source.ood_marks:
        raise UserError(
            f"{source.name} has a negative label in {counted(source.ood_marks, 'row')}, as OpenOOD "
            "marks OOD images. Leave those out: a SOURCE takes ::exclude=-1, and ::classes=-1 "
            "selects them as an OOD set. If they are in-distribution images of unknown class, "
            "leave their labels empty (None or NaN in Python)."
        )


def refuse_doubtful_labels(source: Source) -> None:
    """Raise for labels that would give a wrong result under any run's classes."""
    if source.label_error:
        raise UserError(source.label_error)
    refuse_ood_marks(source)
    if splits := split_names(_present(source).values() if source.labels is not None else ()):
        remedy = "Give the folder of one of them"
        if folder := source.class_folder:
            remedy += f", such as {folder.path / splits[-1]}"
            if any(len(inside) > 1 for inside in _subfolders(source).values()):
                remedy += f", or pool them with ::label-column={folder_key(folder.depth + 1)}"
        raise UserError(
            f"The subfolders or labels of {source.name} are splits ({listed(splits)}), not "
            f"classes. {remedy}. To take every image without labels, add ::labels=none."
        )


def _subfolders(source: Source) -> dict[str, set[str]]:
    """The subfolders within each class folder, with '' for images that lie directly in it."""
    assert source.class_folder is not None
    depth, found = source.class_folder.depth, defaultdict(set)
    for path in map(source.origin, range(len(source))):
        if folders := path.split("/", depth + 2)[depth:-1]:
            found[folders[0]].add(folders[1] if len(folders) > 1 else "")
    return found


def _refuse_other_folders(source: Source) -> None:
    """Check the subfolders that are about to become a run's classes."""
    if source.class_folder is None:
        return
    (folder, depth), subfolders = source.class_folder, _subfolders(source)
    keep = f"::label-column={folder_key(depth)}"
    if classes_may_lie_deeper(subfolders):
        raise UserError(
            f"The folders {listed(subfolders)} of {folder} hold subfolders of the same "
            "names, so they may be splits and not classes. If the subfolders are the classes, add "
            f"::label-column={folder_key(depth + 1)}. Otherwise add {keep}."
        )
    if len(subfolders) > 1 and (others := other_folders(subfolders)):
        raise UserError(
            f"In {folder}, {listed(map(repr, others))} does not seem to be a class. Leave it out "
            f"with ::exclude={','.join(others)}, or give the subfolder that holds the classes. If "
            f"it is a class, add {keep}."
        )


def match_labels(source: Source, classes: Sequence[str], remedy: str) -> Labels | None:
    """The source's labels as indices into a run's classes."""
    refuse_doubtful_labels(source)
    if source.labels is None:
        return None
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
