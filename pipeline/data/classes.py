"""Class names: choosing a run's classes, and matching a source's labels to them by name.

Also the rules that tell class folders from split folders such as `training_set`, and the reader of
class-name files.
"""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.data.labels import whole_number
from pipeline.data.source import Source
from pipeline.data.tables import CsvFile
from pipeline.data.text_files import read_json, read_lines, read_text
from pipeline.runtime.limits import MAX_CLASS_FILE_BYTES
from store.errors import UserError, comma_list, plural
from store.records import NO_LABEL, RunRecord
from store.wording import FILE, option

Labels = NDArray[np.int64]
_SPLIT = re.compile(
    "trainval|training|train|validation|validate|valid|val|testing|test|evaluation|eval|dev|"
    "holdout|heldout|calibration"
)
_SPLIT_KIND = {"training": "train", "testing": "test", "validation": "val", "valid": "val"}
_FILLER = re.compile("dataset|data|sets?|images?|imgs?|split|folder|dir|files|samples|[0-9]+")
_SUGGESTS_A_SPLIT = re.compile(
    f"({_SPLIT.pattern}|learn|learning|fold|split|part|batch|subset|set|trn|tst)(set|data|[0-9]+|.)?"
)
_CONTAINER = re.compile("images?|imgs?|jpegimages|jpgs?|pngs?|data|dataset|obj.*data|default")
_NOT_A_CLASS = re.compile(
    f"{_CONTAINER.pattern}|annotations?|groundtruth|thumbnails|previews|visuali[sz]ations|"
    "unlabell?ed|unsorted|outputs?|results|predictions|augmented|duplicates|samples|examples"
)
_MAX_FOLDER_LEVELS = 4
ClassNames = str | os.PathLike[str] | Iterable[str]
_NAME_HEADINGS = ("name", "class_name", "label_name", "class", "classes", "label", "category")


# A run's classes


def training_classes(source: Source) -> list[str]:
    """The class names for a new run: those that have samples, in the source's order."""
    refuse_doubtful_labels(source)
    if source.labels is None or (source.labels == NO_LABEL).all():
        remedy = "Put each class in a subfolder, or give a source with labels."
        raise UserError(
            f"{source.name} has no labels to train on. {' '.join(source.label_notes) or remedy}"
        )
    _check_class_folders(source)
    names = list(present_classes(source).values())
    if len(names) < 2:
        remedy = "Training needs two."
        if source.class_folder and any(map(any, subfolders_of_classes(source).values())):
            remedy += f" If the classes lie inside it, give {source.class_folder.path / names[0]}."
        raise UserError(f"{source.name} has only the class {names[0]!r}. {remedy}")
    if len(set(names)) < len(names):
        raise UserError(f"{source.name} gives two classes one name. Make the names distinct.")
    return names


def resolve_class_names(source: Source, run: RunRecord) -> Sequence[str]:
    """Return the run's class names, or the source's if the run's are only placeholders.

    The source must have as many classes as the run for its names to be used.
    """
    names = list(source.classes or ())
    unnamed = not run.findings.named_classes and list(run.class_names) == numbered(len(names))
    if not unnamed or all(map(str.isdecimal, names)):
        return run.class_names
    refuse_doubtful_labels(source)
    _check_class_folders(source)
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
            f"in doubt: torchvision and timm sort {comma_list(map(repr, moved), 20)} differently. "
            f"Register the network under a new name with {remedy}."
        )
    return names


def match_labels(source: Source, classes: Sequence[str], remedy: str) -> Labels | None:
    """Convert the source's labels to indices into `classes`. None if it has no labels."""
    refuse_doubtful_labels(source)
    if source.labels is None:
        return None
    if source.classes is not None and list(source.classes) == list(classes):
        return source.labels
    present = present_classes(source)
    index = {name: position for position, name in enumerate(classes)}
    if all(name.isdecimal() for name in classes):
        # Match numeric names by value, so that "007" and "7" are the same class.
        by_number = {int(name): position for name, position in index.items()}
        numbers = [name for name in present.values() if name.isdecimal() and name not in index]
        index |= {name: by_number[int(name)] for name in numbers if int(name) in by_number}
    elif source.classes is None:
        index = {name: position for position, name in enumerate(numbered(len(classes)))}
    if unknown_names := [name for name in present.values() if name not in index]:
        raise UserError(
            f"{source.name} has classes that the run lacks: "
            f"{comma_list(map(repr, unknown_names))}. The run's are "
            f"{comma_list(map(repr, classes), 10)}. {remedy}"
        )
    return _remap_labels(source.labels, {label: index[name] for label, name in present.items()})


def distinct_labels(source: Source) -> Labels | None:
    """Number the classes that occur in a source from 0. None unless there are at least two."""
    if source.labels is None or len(present := present_classes(source)) < 2:
        return None
    return _remap_labels(source.labels, {label: index for index, label in enumerate(present)})


def numbered(count: int) -> list[str]:
    """The placeholder class names "0", "1", ... of a run whose classes have no names."""
    return [str(index) for index in range(count)]


def refuse_doubtful_labels(source: Source) -> None:
    """Raise if the labels are ambiguous, mark OOD images, or name splits and not classes."""
    if source.label_error:
        raise UserError(source.label_error)
    refuse_ood_marks(source)
    if splits := split_names(present_classes(source).values() if source.labels is not None else ()):
        remedy = "Give the folder of one of them"
        if folder := source.class_folder:
            remedy += f", such as {folder.path / splits[-1]}"
            if any(len(inside) > 1 for inside in subfolders_of_classes(source).values()):
                remedy += f", or pool them with ::label-column={folder_key(folder.depth + 1)}"
        raise UserError(
            f"The subfolders or labels of {source.name} are splits ({comma_list(splits)}), not "
            f"classes. {remedy}. To take every image without labels, add ::labels=none."
        )


def refuse_ood_marks(source: Source) -> None:
    """Raise if an in-distribution source has negative labels, which mark OOD images."""
    if source.ood_marks:
        raise UserError(
            f"{source.name} has a negative label in {plural(source.ood_marks, 'row')}, as OpenOOD "
            "marks OOD images. Leave those out: a SOURCE takes ::exclude=-1, and ::classes=-1 "
            "selects them as an OOD set. If they are in-distribution images of unknown class, "
            "leave their labels empty (None or NaN in Python)."
        )


def present_classes(source: Source) -> dict[int, str]:
    """Map each label that occurs in the source to its class name."""
    assert source.labels is not None
    found = np.unique(source.labels[source.labels != NO_LABEL]).tolist()
    return {label: source.classes[label] if source.classes else str(label) for label in found}


def _remap_labels(labels: Labels, mapping: dict[int, int]) -> Labels:
    found, places = np.unique(labels, return_inverse=True)
    return np.array([mapping.get(label, NO_LABEL) for label in found.tolist()], np.int64)[places]


def _natural_key(name: str) -> list[str | int]:
    """The sort key that timm uses for class folders: ignore case, compare numbers by value."""
    parts = re.split("([0-9]+)", name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def subfolders_of_classes(source: Source) -> dict[str, set[str]]:
    """Map each class folder to its subfolders, with '' for images directly in it."""
    assert source.class_folder is not None
    depth, found = source.class_folder.depth, defaultdict(set)
    for path in map(source.origin, range(len(source))):
        if folders := path.split("/", depth + 2)[depth:-1]:
            found[folders[0]].add(folders[1] if len(folders) > 1 else "")
    return found


def _check_class_folders(source: Source) -> None:
    """Raise if some of the subfolders that would become classes don't look like classes."""
    if source.class_folder is None:
        return
    (folder, depth), subfolders = source.class_folder, subfolders_of_classes(source)
    keep = f"::label-column={folder_key(depth)}"
    if _classes_may_be_deeper(subfolders):
        raise UserError(
            f"The folders {comma_list(subfolders)} of {folder} hold subfolders of the same "
            "names, so they may be splits and not classes. If the subfolders are the classes, add "
            f"::label-column={folder_key(depth + 1)}. Otherwise add {keep}."
        )
    if len(subfolders) > 1 and (others := _non_class_folders(subfolders)):
        raise UserError(
            f"In {folder}, {comma_list(map(repr, others))} does not seem to be a class. Leave it "
            f"out with ::exclude={','.join(others)}, or give the subfolder that holds the classes. "
            f"If it is a class, add {keep}."
        )


# Folder names


def folder_key(level: int) -> str:
    """The metadata key for a level of subfolders, counted from 0."""
    return f"folder_{level + 1}" if level else "folder"


def folder_level(key: str | None) -> int | None:
    """The inverse of `folder_key`, or None if `key` is not such a key."""
    return next((level for level in range(_MAX_FOLDER_LEVELS) if folder_key(level) == key), None)


def subfolder_metadata(paths: Sequence[str]) -> dict[str, list[str]]:
    """Metadata columns `folder`, `folder_2`, ... with each path's subfolder at that level."""
    levels = [path.split("/", _MAX_FOLDER_LEVELS)[:-1] for path in paths]
    depth = max(map(len, levels), default=0)
    return {
        folder_key(level): [each[level] if level < len(each) else "" for each in levels]
        for level in range(depth)
    }


def split_names(names: Collection[str]) -> list[str]:
    """The names that differ only in a split word, such as `seg_train` and `seg_test`.

    The classes `bullet_train` and `test_tube` differ in more than that, so they are not returned.
    """
    by_rest: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        letters = _plain_name(name)
        for word in _SPLIT.finditer(letters):
            rest = _FILLER.sub("", letters[: word.start()] + letters[word.end() :])
            by_rest[rest][name] = _SPLIT_KIND.get(word[0], word[0])
    found = {name for kinds in by_rest.values() if len(set(kinds.values())) > 1 for name in kinds}
    return [name for name in names if name in found]


def wrapper_depth(paths: Sequence[str]) -> int:
    """Count the leading folders, such as YOLO's `images/`, that contain every path."""
    first, last = min(paths).split("/")[:-1], max(paths).split("/")[:-1]
    for depth, (name, other) in enumerate(zip(first, last, strict=False)):
        # A `train` folder that directly holds the images may be a class (the vehicle).
        is_split = _is_split(name) and (name.lower() != "train" or len(first) > depth + 1)
        if name != other or not (is_split or _CONTAINER.fullmatch(_plain_name(name))):
            return depth
    return min(len(first), len(last))


def is_non_class_name(name: str) -> bool:
    """Whether a folder name, such as `annotations` or `test`, is unlikely to be a class."""
    is_split = _is_split(name) and name.lower() not in ("train", "valid", "eval", "dev")
    return is_split or _NOT_A_CLASS.fullmatch(_plain_name(name)) is not None


def _plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _is_split(name: str) -> bool:
    """Whether a name is only that of a split, such as `Test Set` or `val2017`."""
    return _SPLIT.fullmatch(_FILLER.sub("", _plain_name(name))) is not None


def _non_class_folders(subfolders: Mapping[str, Collection[str]]) -> list[str]:
    """The folders that are not classes, by their name or because they contain the classes.

    `subfolders` is the result of `subfolders_of_classes`.
    """
    return [
        name
        for name, inside in subfolders.items()
        if is_non_class_name(name)
        or sum(each in subfolders for each in set(inside) - {name}) > 1
        or (_has_split_word(name) and "" not in inside)
    ]


def _has_split_word(name: str) -> bool:
    return any(_SPLIT.fullmatch(word) for word in re.split(r"[\W_0-9]+", name.lower()))


def _classes_may_be_deeper(subfolders: Mapping[str, Collection[str]]) -> bool:
    """Whether the folders repeat the same subfolders, as `fold1/cat` and `fold2/cat` do.

    `cat/day` and `dog/day` have that shape too, so the names or the counts must also suggest it.
    """
    nested = {name: set(inside) for name, inside in subfolders.items() if "" not in inside}
    if not 2 <= len(nested) <= 20:
        return False
    shared = max((one & other for one, other in combinations(nested.values(), 2)), key=len)
    if len(shared) < 2 or split_names(shared):
        return False
    if any(_SUGGESTS_A_SPLIT.fullmatch(_plain_name(name)) for name in nested):
        return True
    are_numbered = len({re.sub("[0-9]+", "", name) for name in shared} - {""}) == 1  # batch1, ...
    return len(shared) > len(subfolders) and not are_numbered


# Class-name files


def class_names_of(given: ClassNames) -> list[str]:
    """Read distinct class names, in output order, from a list, a file or comma-separated text.

    A file has one name on each line, a column of names, or a JSON list.
    """
    if isinstance(given, str) and "," in given and given[0] != "@":
        is_file = os.path.isfile(os.path.expanduser(given))  # noqa: PTH111, PTH113 (any length)
        given = given if is_file else [name.strip() for name in given.split(",")]
    if isinstance(given, str | os.PathLike):
        path = Path(given.removeprefix("@") if isinstance(given, str) else given).expanduser()
        readers = {".json": _json_names, ".csv": _table_names, ".tsv": _table_names}
        given = readers.get(path.suffix.lower(), _listed_names)(path)
        if not given:
            raise UserError(f"{path} holds no class names. Write one on each line.")
    if isinstance(given, Mapping | set | frozenset) or not isinstance(given, Iterable):
        raise UserError(f"Give the class names as a list, in order, not as {type(given).__name__}.")
    names = [unicodedata.normalize("NFC", str(name)) for name in given]  # labels are NFC too
    if repeated := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise UserError(
            f"Class names must be distinct and not empty: {comma_list(map(repr, repeated))}."
        )
    return names


def _listed_names(path: Path) -> list[str]:
    return [line for _, line in read_lines(path, MAX_CLASS_FILE_BYTES)]


def _table_names(path: Path) -> list[str]:
    """Read the column under a heading such as `name`, or the only column if there is no header."""
    file = CsvFile(path, MAX_CLASS_FILE_BYTES)
    if (header := file.find_header(_NAME_HEADINGS)) is None:
        if re.search(r"[,;\t] *[^\s,;]|^sep=", re.sub('"[^"]*"', "x", read_text(path))):
            raise UserError(
                f"{path} has several columns. Put the heading `name` above the class names."
            )
        return _listed_names(path)
    table = file.read(header, _NAME_HEADINGS)
    columns = [table.texts(name) for name in table.find(*_NAME_HEADINGS)]
    for cells in map(table.texts, range(len(table.header))):
        numbers = [number for cell in cells if (number := whole_number(cell)) is not None]
        first = min(numbers, default=0)
        if sorted(numbers) == list(range(first, first + len(table))) != numbers:
            raise UserError(
                f"The classes in {path} are not in the order of their numbers. Sort them."
            )
    return next((cells for cells in columns if not all(map(str.isdecimal, cells))), columns[0])


def _json_names(path: Path) -> list[str]:
    names = read_json(path, MAX_CLASS_FILE_BYTES)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{path} must hold a list of class names, in order.")
    return names
