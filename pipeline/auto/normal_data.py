"""Decide whether `auto`'s data has classes, or is normal images alone.

Everything in the data is learned as in-distribution. So a layout that may hide classes or anomalies
is refused, unless the right reading is plain, as it is for a category of MVTec AD.
"""

import posixpath
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.data.classes import (
    Labels,
    match_labels,
    present_classes,
    refuse_doubtful_labels,
    subfolders_of_classes,
    training_classes,
)
from pipeline.data.formats.folders import DIRECTORY
from pipeline.data.references import DataRef
from pipeline.data.source import Source
from pipeline.data.spec import SourceSpec
from pipeline.progress import Progress
from store.errors import UserError, comma_list, plural
from store.records import NO_LABEL
from store.wording import RUN, command, option

NORMAL = "normal"
"""The one class of data that has no classes. It is used for the split, and never shown."""

_NORMAL_NAMES = ("good", "ok", "normal")
_ANOMALY_FOLDERS = ("test", "ground_truth")
_MAX_STRAY_SHARE = 0.1
"""Beside a single class, up to this share of unlabelled files are strays, and are left out."""


def without_test_folders(data: DataRef, run: str, progress: Progress) -> DataRef:
    """Return `train/good` in place of a folder that is laid out as a category of MVTec AD."""
    if not (folder := _folder_of(data)) or not (good := _normal_training_folder(folder)):
        return data
    assert isinstance(data, SourceSpec)
    options = data.options
    if options.classes or options.exclude or options.only or options.label_column:
        return data
    scoring = command("score", run, ood=f"{folder / 'test'}::exclude={good.name}")
    progress.note(
        f"Only {good} is learned, since test holds anomalies. To see how many are caught: {scoring}"
    )
    return replace(data, location=good)


def classes_and_labels(data: DataRef, source: Source) -> tuple[list[str], Labels]:
    """Return the data's classes, or `NORMAL` alone, and each image's index in them."""
    _refuse_test_folders(data, source)
    refuse_doubtful_labels(source)
    names = list(present_classes(source).values()) if source.labels is not None else []
    if len(names) > 1:
        classes = training_classes(source)
        labels = match_labels(source, classes, "")
        assert labels is not None
        return classes, labels
    if not names:
        if source.label_notes:  # it seems to have labels, which were not read
            raise UserError(" ".join(source.label_notes))
        return [NORMAL], np.zeros(len(source), np.int64)
    assert source.labels is not None
    _check_single_class(source, names[0], int((source.labels == NO_LABEL).sum()))
    return [NORMAL], np.where(source.labels == NO_LABEL, NO_LABEL, 0)


def classes_note(name: str, classes: list[str]) -> str | None:
    """Say that the data has no classes, or that classes such as `defective` are not flagged."""
    if classes == [NORMAL]:
        return f"{name} has no classes, so its images are taken as normal: a one-class detector."
    if good := next((each for each in classes if each.lower() in _NORMAL_NAMES), None):
        others = comma_list(repr(each) for each in classes if each != good)
        return (
            f"Every class of {name} is learned as in-distribution, so {others} will be classified "
            f"and not flagged. To flag all but {good!r}, add ::classes={good} to {option('data')}."
        )
    return None


def _check_single_class(source: Source, name: str, unlabelled: int) -> None:
    """Raise if the one class may be a folder of classes, or the exception among the images."""
    everything = "If all the images are normal, add ::labels=none."
    if unlabelled > _MAX_STRAY_SHARE * len(source):
        raise UserError(
            f"{source.name} has only the class {name!r}, and {plural(unlabelled, 'image')} without "
            f"a label. {everything} Otherwise add ::classes={name} to learn that class alone, or "
            f"::exclude={name} to learn the other images."
        )
    folder = source.class_folder
    is_nested = folder and any(map(any, subfolders_of_classes(source).values()))
    if folder and is_nested and name.lower() not in _NORMAL_NAMES:
        raise UserError(
            f"{source.name} has only the class {name!r}, which has subfolders. If the classes lie "
            f"inside it, give {folder.path / name}. {everything}"
        )


def _refuse_test_folders(data: DataRef, source: Source) -> None:
    """Raise if a folder's images include the anomalies or masks of a category of MVTec AD."""
    if not (root := _folder_of(data)):
        return
    for inside in sorted({posixpath.dirname(source.origin(row)) for row in range(len(source))}):
        folder = root / inside
        is_test = folder.parent.name in _ANOMALY_FOLDERS
        good = _normal_training_folder(folder.parent.parent) if is_test else None
        if good and folder.name != good.name:
            raise UserError(
                f"{folder} holds anomalies or their masks, which would be learned as normal. Give "
                f"the normal training images of one category: {command('auto', RUN, data=good)}"
            )


def _folder_of(data: DataRef) -> Path | None:
    if isinstance(data, SourceSpec) and data.format == DIRECTORY:
        return Path(data.location)
    return None


def _normal_training_folder(category: Path) -> Path | None:
    """Return `train/good`, if a folder has that as its only training class, and has `test`."""
    if not ((category / "train").is_dir() and (category / "test").is_dir()):
        return None
    found = [each for each in (category / "train").glob("[!._]*") if each.is_dir()]
    return found[0] if len(found) == 1 and found[0].name.lower() in _NORMAL_NAMES else None
