"""Which samples depend on each other, such as the frames of one video."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_VIDEO_TYPES = "mp4 m4v mov avi mkv webm mpg mpeg wmv flv ogv mts m2ts 3gp"
VIDEO_SUFFIXES = frozenset(f".{word}" for word in _VIDEO_TYPES.split())

Groups = NDArray[np.int64]
"""A number for each sample, counted from 0. Samples with the same number belong together."""

VIDEO, FOLDER, NONE = "video", "folder", "none"
"""The values of `together=` that are not the name of a column."""

_SUFFIX = "|".join(sorted(suffix[1:] for suffix in VIDEO_SUFFIXES))
_FRAME_NAMES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(.+\.(?:{_SUFFIX}))\[[0-9]+\]",  # clip.mp4[7]
        r".* \(group (.*)\)",  # as `with_group` writes
        rf"(.+[._](?:{_SUFFIX}))[-_ ./#]+(?:frame|f)?[-_ ]?[0-9]+\.\w+",  # clip.mp4_0007.jpg
        r"((?:.*[^a-z])?frame)[-_ ]?[0-9]+\.\w+",  # clip/frame_0007.jpg, clip_frame7.jpg
        # video3/0007.jpg, clip_12_0007.jpg
        r"((?:.*[^a-z])?(?:video|vid|clip|seq|sequence)[-_ ]?[0-9]+)[-_/][a-z_]*[0-9]+\.\w+",
    )
]
_LAST_NUMBER = re.compile(r"(.*?)[0-9]+\.\w+")


def with_group(origin: str, group: object) -> str:
    """The name of a sample in memory, in which the store keeps its group."""
    return f"{origin} (group {group})"


def is_video_frame(name: str) -> bool:
    """Whether a sample's name is that of a frame in a video file."""
    return _FRAME_NAMES[0].fullmatch(name) is not None


def numbered_groups(keys: Sequence[object]) -> Groups | None:
    """Groups from a key for each sample, where None stands alone. None if no two share one."""
    numbers: dict[object, int] = {}
    groups = [
        numbers.setdefault((row,) if key is None else str(key), len(numbers))
        for row, key in enumerate(keys)
    ]
    return np.array(groups, np.int64) if len(numbers) < len(keys) else None


def groups_of_names(names: Sequence[str], together: str | None = None) -> Groups | None:
    """The groups that the samples' names show, or None if all stand alone.

    Unless told, only names that plainly are frames count. Under `together=video`, so do any that
    differ just in their last number.
    """
    if together == NONE:
        return None
    if together == FOLDER:
        return numbered_groups([name.rpartition("/")[0] for name in names])
    patterns = [*_FRAME_NAMES, _LAST_NUMBER] if together == VIDEO else _FRAME_NAMES
    hint = re.compile("" if together else rf"(?i)frame|vid|clip|seq|group|{_SUFFIX}")
    keys = []
    for name in names:
        # The hint spares a million plain names the slower patterns.
        matches = (pattern.fullmatch(name) for pattern in (patterns if hint.search(name) else ()))
        keys.append(next((match[1] for match in matches if match), None))
    return numbered_groups(keys)
