"""Which samples of a dataset count in its statistics, and which of them are related."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.stats.groups import Groups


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
