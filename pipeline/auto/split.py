"""Stratified train/calibration/test split that keeps each group of related images together."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.data.classes import Labels
from pipeline.data.source import Indices
from store.records import CALIBRATION, ID, NO_LABEL
from store.stats.groups import Groups
from store.stats.guarantee import FalseAlarmBound

Parts = NDArray[np.int64]
"""Each image's index in `PARTS`, or `LEFT_OUT`."""

TRAINING = "training"
PARTS = (TRAINING, CALIBRATION, ID)
LEFT_OUT = -1
_TRAINING, _CALIBRATION, _TEST = range(3)

_CALIBRATION_SHARE = 0.25
_AMPLE_CALIBRATION = 8
"""Calibration takes its largest share until it has this many times the guarantee's minimum."""
_MAX_HELD_OUT = 5000
"""The most groups in the test split, and in the calibration split unless it needs more."""


@dataclass(frozen=True, eq=False)
class Split:
    """The part and the group of each image of a source."""

    parts: Parts
    groups: Groups

    def rows(self, part: str) -> Indices:
        return np.flatnonzero(self.parts == PARTS.index(part))

    def group_count(self, part: str | None = None) -> int:
        """Count the groups in one part, or in all."""
        rows = np.flatnonzero(self.parts != LEFT_OUT) if part is None else self.rows(part)
        return len(np.unique(self.groups[rows]))

    def separates(self, groups: Groups) -> bool:
        """Whether some group has images in two parts."""
        pairs = np.unique(np.stack([groups, self.parts])[:, self.parts != LEFT_OUT], axis=1)
        return len(np.unique(pairs[0])) < len(pairs[0])


def _largest_shares(classes: int) -> tuple[float, float]:
    """Return the shares of calibration and test.

    With one class there is no head to train and no accuracy to measure, so calibration gets more.
    """
    return (0.4, 0.15) if classes > 1 else (0.45, 0.08)


def held_out_sizes(groups: int, classes: int, alarm_bound: FalseAlarmBound) -> tuple[int, int]:
    """Return the numbers of calibration and test groups. Each class keeps one for training."""
    largest, share = _largest_shares(classes)
    test = min(max(1, int(share * groups)), _MAX_HELD_OUT, max(1, (groups - classes) // 3))
    most = min(max(1, int(largest * groups)), groups - classes - test)
    usual = min(int(_CALIBRATION_SHARE * groups), _MAX_HELD_OUT)
    wanted = max(usual, _AMPLE_CALIBRATION * alarm_bound.samples_needed)
    return alarm_bound.efficient_size(min(wanted, most)), test


def groups_needed(classes: int, alarm_bound: FalseAlarmBound) -> int:
    """Return the smallest number of groups whose calibration part is enough for the guarantee."""
    needed = alarm_bound.samples_needed
    counts = range(math.ceil(needed / _largest_shares(classes)[0]) + 2 * classes + 4)
    return bisect_left(counts, needed, key=lambda n: held_out_sizes(n, classes, alarm_bound)[0])


def split_images(
    labels: Labels,
    stated: Groups | None,
    found: Groups,
    seed: int,
    alarm_bound: FalseAlarmBound,
    earlier: Parts | None = None,
) -> Split:
    """Split the labelled images. With too few for the guarantee, calibration gets what it can.

    Args:
        labels: Images without one are left out.
        stated: The groups that the source states, such as videos.
        found: Groups detected from the pixels and features. They don't merge stated groups, or
            one title frame would join all videos. Calibration and test drop such repeats instead.
        seed: Decides the split.
        promise: The guarantee, which decides the size of the calibration part.
        earlier: Each image's part in earlier runs, or `LEFT_OUT` for a new image. Test images
            stay so. New images get their share of calibration, so that it represents all images.
    """
    groups, labelled = joined_groups(stated, found), labels != NO_LABEL
    earlier_part = np.full(groups.max() + 1, LEFT_OUT)
    if earlier is not None:
        np.maximum.at(earlier_part, groups, earlier)
    trained, new, calibrated, tested = (
        _shuffled_by_class(groups[rows], labels[rows], seed)
        for part in (_TRAINING, LEFT_OUT, _CALIBRATION, _TEST)
        for rows in [labelled & (earlier_part[groups] == part)]
    )
    order = np.concatenate([trained, new, calibrated, tested])
    pinned = _one_group_of_each_class(order, groups[labelled], labels[labelled])
    new_share = len(new) / len(order)
    new, old, tested = (
        each[~np.isin(each, pinned)]
        for each in (new[::-1], np.concatenate([calibrated, trained[::-1]]), tested)
    )
    wanted, test = held_out_sizes(len(order), len(pinned), alarm_bound)
    new_tests, new = np.split(new, [round(test * new_share)])

    def split_with(calibration: int) -> Split:
        part_of_group = np.full(len(earlier_part), _TRAINING)
        if calibration > 0:
            from_new = min(len(new), max(round(calibration * new_share), calibration - len(old)))
            part_of_group[np.r_[new[:from_new], old[: calibration - from_new]]] = _CALIBRATION
            part_of_group[np.r_[tested, new_tests]] = _TEST
        parts = np.where(labelled, part_of_group[groups], LEFT_OUT)
        parts[_repeats(parts, groups, found)] = LEFT_OUT
        return Split(parts, groups)

    # Calibration drops repeats, which may be whole groups, so it may have to take more.
    sizes = range(wanted, max(wanted, int(_largest_shares(len(pinned))[0] * len(order))))
    extra = bisect_left(sizes, wanted, key=lambda size: split_with(size).group_count(CALIBRATION))
    return split_with(wanted + extra)


def _shuffled_by_class(groups: Groups, labels: Labels, seed: int) -> Indices:
    """Shuffle the groups so that any slice is stratified. A group has its first image's label."""
    numbers, first = np.unique(groups, return_index=True)
    _, classes, sizes = np.unique(labels[first], return_inverse=True, return_counts=True)
    # A bit generator's raw stream, unlike `permutation`, is the same in every NumPy release.
    raw = np.random.PCG64(seed).random_raw(len(numbers) + len(sizes))
    sort_keys, offsets = np.split(raw / 2.0**64, [len(numbers)])
    ranks = np.lexsort((sort_keys, classes)).argsort() - (sizes.cumsum() - sizes)[classes]
    shuffled: Indices = numbers[
        ((ranks + offsets[classes]) / sizes[classes]).argsort(kind="stable")
    ]
    return shuffled


def _one_group_of_each_class(order: Indices, groups: Groups, labels: Labels) -> Indices:
    """Return, for each class, the first group in `order` that has an image of it."""
    places = np.zeros(groups.max() + 1, np.int64)
    places[order] = np.arange(len(order))
    rows = places[groups].argsort(kind="stable")
    return np.unique(groups[rows[np.unique(labels[rows], return_index=True)[1]]])


def joined_groups(stated: Groups | None, found: Groups) -> Groups:
    """Return each image's stated group if that has other images, and else its detected group."""
    keys = found
    if stated is not None:
        keys = np.where(np.bincount(stated)[stated] > 1, -1 - stated, found)
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    # Numbered as they first occur, so that the numbers depend on the images' order alone.
    groups: Groups = first.argsort().argsort()[places]
    return groups


def _repeats(parts: Parts, groups: Groups, found: Groups) -> Indices:
    """Return the calibration and test images that are near-duplicates of another group's image.

    The first occurrence, by split and then by index, is not returned.
    """
    rows = parts.argsort(kind="stable")[(parts == LEFT_OUT).sum() :]
    _, first, places = np.unique(found[rows], return_index=True, return_inverse=True)
    is_repeat = groups[rows] != groups[rows[first]][places]
    repeats: Indices = rows[is_repeat & (parts[rows] != _TRAINING)]
    return repeats
