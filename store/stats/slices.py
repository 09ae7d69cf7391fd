"""The AUROC of each part of a dataset against other datasets, with DeLong's interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.stats.groups import Groups
from store.stats.metrics import Z95, Sorted, Values
from store.stats.sampling import effective_sizes


class SliceAurocs(NamedTuple):
    """One entry a slice. A slice of one sample or group has NaN for its interval."""

    auroc: Values
    low: Values
    high: Values


def slice_aurocs(
    values: Values,
    slices: NDArray[np.int64],
    groups: Groups,
    others: Sequence[Sorted],
    is_ood: bool,
) -> SliceAurocs:
    """Each slice's mean AUROC against the `others`. Slices count from 0, and none is empty."""
    effective = effective_sizes(groups, slices)
    order = np.lexsort((values, slices))
    values, slices = values[order], slices[order]
    sizes = np.bincount(slices)

    def means(each: Values) -> Values:
        return np.asarray(np.bincount(slices, each) / sizes)

    # For each sample: how many of its own slice score below it, and how many tie with it.
    starts = np.r_[True, (values[1:] != values[:-1]) | (slices[1:] != slices[:-1])]
    tie = starts.cumsum() - 1
    below = np.flatnonzero(starts)[tie] - (sizes.cumsum() - sizes)[slices]
    tied = np.bincount(tie)[tie]
    # Searching for ascending values is several times faster.
    ascending = values.argsort()
    placements, of_others = np.zeros(len(values)), np.zeros(len(sizes))
    for other in others:
        ends = np.empty((2, len(values)))
        ends[0, ascending] = other.values.searchsorted(values[ascending], "left")
        ends[1, ascending] = other.values.searchsorted(values[ascending], "right")
        above, equal = 1 - ends[1] / len(other), (ends[1] - ends[0]) / len(other)
        placements += (above + equal / 2) / len(others)
        # The variance of the other set's placements, from its mean over the slice's pairs.
        squares = means((2 * below + tied) * above + (below + tied / 4) * equal) / sizes
        of_others += (squares - means(above + equal / 2) ** 2) / max(1, other.effective_size - 1)
    auroc = means(placements)
    own = means((placements - auroc[slices]) ** 2) / np.where(effective > 1, effective - 1, np.nan)
    margin = Z95 * np.sqrt((own + of_others / len(others) ** 2).clip(0))
    auroc = 1 - auroc if is_ood else auroc
    return SliceAurocs(auroc, (auroc - margin).clip(0, 1), (auroc + margin).clip(0, 1))
