"""Which samples depend on each other, such as the frames of one video."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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


@dataclass(frozen=True, eq=False)
class Sampling:
    """The groups of a dataset's samples, and the samples that are left out of its statistics."""

    groups: Groups
    """Each sample's group. Related images, such as copies or a video's frames, share one."""

    left_out: Mapping[int, str] = field(default_factory=dict)
    """By sample, why it does not count, such as "also in the training data"."""

    names: Sequence[str] | None = None
    """Each sample's value in a group column such as `patient_id`, or '' for none."""

    @classmethod
    def independent(cls, samples: int) -> "Sampling":
        """Every sample counts, and is a group of its own."""
        return cls(np.arange(samples))

    @property
    def counted(self) -> NDArray[np.bool_]:
        """True for the samples that are not left out."""
        counted = np.ones(len(self.groups), np.bool_)
        counted[list(self.left_out)] = False
        return counted

    def counts_like(self, other: "Sampling") -> bool:
        """Whether both give the same statistics."""
        return self.left_out.keys() == other.left_out.keys() and np.array_equal(
            first_samples(self.groups), first_samples(other.groups)
        )


def first_samples(groups: NDArray[Any]) -> Groups:
    """For each sample, the index of the first sample of its group."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return first[inverse]


def renumbered(groups: Groups) -> Groups:
    """The same groups, numbered from 0 in the order in which they first occur."""
    return np.unique(first_samples(groups), return_inverse=True)[1]


def effective_size(groups: Groups) -> float:
    """Kish's effective sample size, if the samples of a group add nothing to one another.

    It is the number of groups where they are equally large, and less where a few dominate.

    >>> effective_size(np.array([0, 0, 1, 1]))
    2.0
    """
    sizes = np.bincount(groups)
    return len(groups) ** 2 / int(sizes @ sizes)


def effective_sizes(groups: Groups, parts: NDArray[np.int64]) -> NDArray[np.float64]:
    """`effective_size` of each part of a dataset. Parts count from 0, and none is empty."""
    totals, count = np.bincount(parts), int(groups.max(initial=0)) + 1
    if np.bincount(groups).max(initial=0) <= 1:
        return totals.astype(np.float64)
    cells, sizes = np.unique(parts * count + groups, return_counts=True)
    return np.asarray(totals**2 / np.bincount(cells // count, sizes**2))


def one_per_group(groups: Groups) -> NDArray[np.bool_]:
    """True for one sample of each group, picked by a fixed seed and blind to the scores."""
    # A bit generator's raw stream, unlike `permutation`, is the same in every NumPy release.
    order = np.random.PCG64(0).random_raw(len(groups)).argsort(kind="stable")
    picked = np.zeros(len(order), np.bool_)
    picked[order[np.unique(groups[order], return_index=True)[1]]] = True
    return picked
