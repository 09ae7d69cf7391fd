"""Tell class folders from splits such as `training_set`, and from an export's other folders."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations

_SPLIT = re.compile(
    "trainval|training|train|validation|validate|valid|val|testing|test|evaluation|eval|dev|"
    "holdout|heldout|calibration"
)
_SPLIT_KIND = {"training": "train", "testing": "test", "validation": "val", "valid": "val"}
_FILLER = re.compile("dataset|data|sets?|images?|imgs?|split|folder|dir|files|samples|[0-9]+")
_SUGGESTS_A_SPLIT = re.compile(
    f"({_SPLIT.pattern}|learn|learning|fold|split|part|batch|subset|set|trn|tst)(set|data|[0-9]+|.)?"
    f"({_SPLIT.pattern}|learn|learning|fold|split|part|batch|subset|set|trn|tst)(set|data|[0-9]+|.)?"
)
_CONTAINER = re.compile("images?|imgs?|jpegimages|jpgs?|pngs?|data|dataset|obj.*data|default")
_NOT_A_CLASS = re.compile(
    f"{_CONTAINER.pattern}|annotations?|groundtruth|thumbnails|previews|visuali[sz]ations|"
    "unlabell?ed|unsorted|outputs?|results|predictions|augmented|duplicates|samples|examples"
)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _is_split(name: str) -> bool:
    """Whether a name says nothing but a split, as `Test Set` and `val2017` do."""
    return _SPLIT.fullmatch(_FILLER.sub("", _letters(name))) is not None


def split_names(names: Collection[str]) -> list[str]:
    """The names that differ only in a split, such as `seg_train` and `seg_test`.

    The classes `bullet_train` and `test_tube` differ in more than that.
    """
    by_rest: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        letters = _letters(name)
        for word in _SPLIT.finditer(letters):
            rest = _FILLER.sub("", letters[: word.start()] + letters[word.end() :])
            by_rest[rest][name] = _SPLIT_KIND.get(word[0], word[0])
    found = {name for kinds in by_rest.values() if len(set(kinds.values())) > 1 for name in kinds}
    return [name for name in names if name in found]


def wrapper_depth(paths: Sequence[str]) -> int:
    """How many leading folders, such as YOLO's `images/`, hold every path and name no class."""
    first, last = min(paths).split("/")[:-1], max(paths).split("/")[:-1]
    for depth, (name, other) in enumerate(zip(first, last, strict=False)):
        # A lone `train` with images in it may be the vehicle.
        is_split = _is_split(name) and (name.lower() != "train" or len(first) > depth + 1)
        if name != other or not (is_split or _CONTAINER.fullmatch(_letters(name))):
            return depth
    return min(len(first), len(last))


def is_export_folder(name: str) -> bool:
    """Whether tools give this name to a folder that is not a class."""
    is_split = _is_split(name) and name.lower() not in ("train", "valid", "eval", "dev")
    return is_split or _NOT_A_CLASS.fullmatch(_letters(name)) is not None


def other_folders(subfolders: Mapping[str, Collection[str]]) -> list[str]:
    """Those that are not classes: by name, or because they hold classes themselves.

    `subfolders` has the names within each folder, with '' for images that lie directly in it.
    """
    return [
        name
        for name, inside in subfolders.items()
        if is_export_folder(name)
        or sum(each in subfolders for each in set(inside) - {name}) > 1
        or (_names_a_split(name) and "" not in inside)
    ]


def _names_a_split(name: str) -> bool:
    return any(_SPLIT.fullmatch(word) for word in re.split(r"[\W_0-9]+", name.lower()))


def classes_may_lie_deeper(subfolders: Mapping[str, Collection[str]]) -> bool:
    """Whether folders repeat the same subfolders, as `fold1/cat` and `fold2/cat` do.

    `cat/day` and `dog/day` have that shape too, so the names or the counts must also suggest it.
    """
    nested = {name: set(inside) for name, inside in subfolders.items() if "" not in inside}
    if not 2 <= len(nested) <= 20:
        return False
    shared = max((one & other for one, other in combinations(nested.values(), 2)), key=len)
    if len(shared) < 2 or split_names(shared):
        return False
    if any(_SUGGESTS_A_SPLIT.fullmatch(_letters(name)) for name in nested):
        return True
    are_numbered = len({re.sub("[0-9]+", "", name) for name in shared} - {""}) == 1  # batch1, ...
    return len(shared) > len(subfolders) and not are_numbered
