"""Detecting segmentation masks, thumbnails and other derived images in an image folder.

A name alone is not enough, since `mask` and `label` are also classes. A file is a mask if its name
suggests one and its pixels look more like a mask than those of the other files.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import permutations
from pathlib import Path
from statistics import median_low
from typing import NamedTuple, TypeVar

import numpy as np

from .decoding import UnreadableError, decode
from .files import find_file, left_out_note

T = TypeVar("T")
_MASK_WORDS = (
    "mask|label|seg|segmentation|segmap|gt|gtfine|gtcoarse|ground ?truth|anno|annot|annotation|"
    "trimap|matte|superpixel|manual|target"
)
_DERIVED_WORDS = "thumb|thumbnail|preview|overlay|visuali[sz]ation|depth|saliency|heatmap"
_ANY_WORD = re.compile(f"{_MASK_WORDS}|{_DERIVED_WORDS}".replace(" ?", ".?"))
_MARKER = re.compile(rf"\b({_MASK_WORDS}|{_DERIVED_WORDS})s?\b")
_NEVER_PHOTOS = re.compile(rf"({_DERIVED_WORDS}|annotation|ground ?truth|segmentation)s?")
_ROLE = re.compile(rf"{_MARKER.pattern}|\b(image|img|sat|rgb|raw|input|photo)\b| ")
_SAMPLED_FILES = 12
"""How many files of one naming pattern are decoded to decide for all of them."""
_PHOTO, _BLACK_AND_WHITE, _FEW_COLOURS, _FEW_COLOURS_ON_BLACK = range(4)


def without_masks(folder: Path, paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """Drop the files that are masks of, or derived from, the others. Also returns any note."""
    finder = _MaskFinder(folder)
    masks = set(finder.by_name(paths))
    masks |= set(finder.by_shared_stem([path for path in paths if path not in masks]))
    note = left_out_note(folder, masks, "masks or thumbnails")
    notes = [f"{note} To keep them, add ::keep-masks=yes."] if masks else []
    return [path for path in paths if path not in masks], notes


class _Appearance(NamedTuple):
    likeness: int
    """How much an image looks like a mask, from `_PHOTO` to `_FEW_COLOURS_ON_BLACK`."""
    aspect: float


class _MaskFinder:
    def __init__(self, folder: Path) -> None:
        self._appearance_of = cache(lambda path: _appearance(folder, path))

    def by_name(self, paths: Sequence[str]) -> Iterator[str]:
        """Files such as `x_mask.png`, and those in folders such as `ground_truth`."""
        groups = _by_marker(paths)
        if len(groups) < 2:
            return
        typical = {marker: self._typical(files) for marker, files in groups.items()}
        photos = min(groups, key=lambda marker: (typical[marker], bool(marker)))
        keys = cache(lambda: set(map(_pair_key, groups[photos])))
        for marker, files in groups.items():
            is_derived, looks_like_mask = (
                _NEVER_PHOTOS.fullmatch(marker),
                typical[marker] > typical[photos],
            )
            if marker in ("", photos) or not (is_derived or looks_like_mask):
                continue
            paired = _majority([_pair_key(path) in keys() for path in _sample(files)])
            # Numbered files of two classes also pair up, but masks come about one for each photo.
            one_each = len(files) >= 0.75 * len(groups[photos]) or "thumbnail" in marker
            by_pixels = looks_like_mask and (paired or typical[marker] == _FEW_COLOURS_ON_BLACK)
            if by_pixels or (is_derived and paired and one_each):
                yield from files

    def by_shared_stem(self, paths: Sequence[str]) -> Iterator[str]:
        """Files such as `x.png` beside `x.jpg`, unless both are photos."""
        by_stem = defaultdict(list)
        for path in paths:
            stem, dot, suffix = path.rpartition(".")
            if dot and "/" not in suffix:
                by_stem[stem].append((suffix.lower(), path))
        by_suffixes = defaultdict(list)
        for files in by_stem.values():
            for (suffix, path), (other_suffix, other) in permutations(files[:4], 2):
                by_suffixes[suffix, other_suffix].append((path, other))
        for pairs in by_suffixes.values():
            verdicts = [self._is_mask_of(*pair) for pair in _sample(pairs)]
            if all(verdicts):
                yield from (path for path, _ in pairs)
            elif any(verdicts):
                usual = _majority(verdicts)
                yield from (path for path, other in pairs if self._is_mask_of(path, other, usual))

    def _typical(self, paths: Sequence[str]) -> int:
        return median_low(self._appearance_of(path).likeness for path in _sample(paths))

    def _is_mask_of(self, path: str, other: str, usual: bool = False) -> bool:
        """Whether `path` has the aspect ratio of `other` and looks more like a mask.

        With `usual`, it need only look more like a mask than a typical photo does.
        """
        mask, photo = self._appearance_of(path), self._appearance_of(other)
        to_beat = _PHOTO if usual else photo.likeness
        return mask.likeness > to_beat and abs(mask.aspect - photo.aspect) < 0.02 * photo.aspect


def _words_of(name: str) -> str:
    """A name as lower-case words between spaces.

    >>> _words_of("SegmentationClass_2012b")
    'segmentation class 2012 b'
    """
    return " ".join(
        re.findall(r"[0-9]+|[^\W0-9_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))
    ).lower()


def _by_marker(paths: Sequence[str]) -> dict[str, list[str]]:
    """Group paths by the mask word in their name, or else in their nearest folder that has one."""

    @cache
    def of_folder(folder: str) -> str:
        names = (_words_of(name) for name in reversed(folder.split("/")) if _has_word(name))
        return next(filter(_MARKER.search, names), "")

    groups = defaultdict(list)
    for path in paths:
        folder, _, name = path.rpartition("/")
        words = _MARKER.findall(_words_of(name)) if _has_word(name) else []
        groups[words[-1] if words else of_folder(folder)].append(path)
    return groups


def _has_word(name: str) -> bool:
    """A quick filter, so that most names need not be split into words."""
    return _ANY_WORD.search(name.lower()) is not None


def _pair_key(path: str) -> str:
    """The key that matches an image to its mask: equal for `img_7.jpg` and `masks/mask_7.png`."""
    name = path.rpartition("/")[2]
    return _ROLE.sub("", _words_of(name.partition(".")[0]))


def _sample(items: Sequence[T]) -> Sequence[T]:
    return items[:: -(-len(items) // _SAMPLED_FILES)]


def _majority(verdicts: Sequence[bool]) -> bool:
    return 2 * sum(verdicts) > len(verdicts)


def _appearance(folder: Path, name: str) -> _Appearance:
    """Decode a file and rate it. An unreadable one counts as a photo, so that it is reported."""
    if (path := find_file(folder, name)) is None:
        return _Appearance(_PHOTO, 0)
    try:
        with path.open("rb") as file:
            picture = decode(file, reduced=True)
    except (UnreadableError, OSError):
        return _Appearance(_PHOTO, 0)
    rows = np.asarray(picture)[:: max(1, picture.height // 64)]
    colours = rows.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    count = len(np.unique(colours))
    edges = np.count_nonzero(np.diff(colours)) / colours.size
    black, white = rows.max(axis=2) < 16, rows.min(axis=2) >= 240
    if count <= 8 or (count <= 128 and edges < 0.1):
        likeness = _FEW_COLOURS_ON_BLACK if black.any() else _FEW_COLOURS if count > 1 else _PHOTO
    else:  # JPEG compression blurs a mask's two values
        likeness = _BLACK_AND_WHITE if (black | white).mean() >= 0.9 else _PHOTO
    return _Appearance(likeness, picture.width / picture.height)
