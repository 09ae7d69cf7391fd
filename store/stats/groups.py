"""Groups of dependent samples, such as a video's frames, and the effective sample size.

Intervals, tests and guarantees count each group once. `Sampling` holds a dataset's groups and the
samples that are excluded from its statistics.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

_VIDEO_TYPES = "mp4 m4v mov avi mkv webm mpg mpeg wmv flv ogv mts m2ts 3gp"
VIDEO_SUFFIXES = frozenset(f".{word}" for word in _VIDEO_TYPES.split())

Groups = NDArray[np.int64]
"""A group index for each sample, counted from 0."""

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
    """Append a group to the name of an in-memory sample, which is how the store keeps it."""
    return f"{origin} (group {group})"


def numbered_groups(keys: Sequence[object]) -> Groups | None:
    """Turn one key per sample into group indices. Return None if no two samples share a key.

    A sample whose key is None is its own group.
    """
    numbers: dict[object, int] = {}
    groups = [
        numbers.setdefault((row,) if key is None else str(key), len(numbers))
        for row, key in enumerate(keys)
    ]
    return np.array(groups, np.int64) if len(numbers) < len(keys) else None


def groups_of_names(names: Sequence[str], together: str | None = None) -> Groups | None:
    """Infer groups from file names. Return None if all samples are independent.

    By default only names that are clearly video frames are grouped. With `together="video"`, so are
    names that differ only in their last number.
    """
    if together == NONE:
        return None
    if together == FOLDER:
        return numbered_groups([name.rpartition("/")[0] for name in names])
    patterns = [*_FRAME_NAMES, _LAST_NUMBER] if together == VIDEO else _FRAME_NAMES
    hint = re.compile("" if together else rf"(?i)frame|vid|clip|seq|group|{_SUFFIX}")
    keys = []
    for name in names:
        # A cheap keyword search first, so that most names skip the slow patterns.
        matches = (pattern.fullmatch(name) for pattern in (patterns if hint.search(name) else ()))
        keys.append(next((match[1] for match in matches if match), None))
    return numbered_groups(keys)


@dataclass(frozen=True, eq=False)
class Sampling:
    """A dataset's groups, and the samples that are excluded from its statistics."""

    groups: Groups
    """Each sample's group. Related images, such as copies or a video's frames, share one."""

    left_out: Mapping[int, str] = field(default_factory=dict)
    """Reason for exclusion by sample index, such as "also in the training data"."""

    names: Sequence[str] | None = None
    """Each sample's value in a group column such as `patient_id`, or '' for none."""

    @classmethod
    def independent(cls, samples: int) -> "Sampling":
        """Return a sampling in which every sample counts and is its own group."""
        return cls(np.arange(samples))

    @property
    def counted(self) -> NDArray[np.bool_]:
        """Mask of the samples that are not excluded."""
        counted = np.ones(len(self.groups), np.bool_)
        counted[list(self.left_out)] = False
        return counted

    def counts_like(self, other: "Sampling") -> bool:
        """Whether both have the same groups and exclusions, and so give the same statistics."""
        return self.left_out.keys() == other.left_out.keys() and np.array_equal(
            first_samples(self.groups), first_samples(other.groups)
        )


def first_samples(groups: NDArray[Any]) -> Groups:
    """For each sample, the index of the first sample of its group."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return first[inverse]


def renumbered(groups: Groups) -> Groups:
    """Renumber groups from 0, in order of first occurrence."""
    return np.unique(first_samples(groups), return_inverse=True)[1]


def effective_size(groups: Groups) -> float:
    """Kish's effective sample size, assuming perfect correlation within each group.

    It is the number of groups where they are equally large, and less where a few dominate.

    >>> effective_size(np.array([0, 0, 1, 1]))
    2.0
    """
    sizes = np.bincount(groups)
    return len(groups) ** 2 / int(sizes @ sizes)


def effective_sizes(groups: Groups, parts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return `effective_size` for each part of a dataset. Parts count from 0; none is empty."""
    totals, count = np.bincount(parts), int(groups.max(initial=0)) + 1
    if np.bincount(groups).max(initial=0) <= 1:
        return totals.astype(np.float64)
    cells, sizes = np.unique(parts * count + groups, return_counts=True)
    return np.asarray(totals**2 / np.bincount(cells // count, sizes**2))


def one_per_group(groups: Groups) -> NDArray[np.bool_]:
    """Return a mask of one random sample per group. The seed is fixed and scores play no part."""
    # A bit generator's raw stream, unlike `permutation`, is the same in every NumPy release.
    order = np.random.PCG64(0).random_raw(len(groups)).argsort(kind="stable")
    picked = np.zeros(len(order), np.bool_)
    picked[order[np.unique(groups[order], return_index=True)[1]]] = True
    return picked
