"""Dealing labelled images to training, calibration and test, by class and without leaks.

What is dealt is a unit: a video or another group, an image with its copies, or a lone image.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.data.classes import Labels
from pipeline.data.source import Indices
from store.records import CALIBRATION, ID, NO_LABEL
from store.stats.groups import Groups

TRAINING = "training"
PARTS = (TRAINING, CALIBRATION, ID)
LEFT_OUT = -1

_CALIBRATION_SHARE, _MOST_CALIBRATION_SHARE, _TEST_SHARE = 0.25, 0.4, 0.15
_PLENTY = 5000
"""A held-out part gains next to nothing from more units than this."""


@dataclass(frozen=True, eq=False)
class Split:
    """Where each image of a source goes."""

    parts: NDArray[np.int64]
    """Each image's place in `PARTS`, or `LEFT_OUT`."""
    units: Groups
    copies: Groups

    def rows(self, part: str) -> Indices:
        return np.flatnonzero(self.parts == PARTS.index(part))

    def unit_count(self, part: str | None = None) -> int:
        """The units of one part, or of all."""
        rows = np.flatnonzero(self.parts != LEFT_OUT) if part is None else self.rows(part)
        return len(np.unique(self.units[rows]))


def held_out_sizes(units: int, classes: int, needed: int) -> tuple[int, int]:
    """How many units calibrate, and how many test. Each class keeps one to train on.

    Calibration takes more than its share to come nearer to `needed`.
    """
    test = min(max(1, int(_TEST_SHARE * units)), _PLENTY, max(1, (units - classes) // 3))
    most = min(max(1, int(_MOST_CALIBRATION_SHARE * units)), units - classes - test)
    usual = min(int(_CALIBRATION_SHARE * units), _PLENTY)
    return min(max(usual, needed), most), test


def units_needed(classes: int, needed: int) -> int:
    """The fewest units of which `needed` calibrate."""
    counts = range(math.ceil(needed / _MOST_CALIBRATION_SHARE) + 2 * classes + 4)
    return bisect_left(counts, needed, key=lambda units: held_out_sizes(units, classes, needed)[0])


def shuffled_by_class(units: Groups, labels: Labels, seed: int) -> tuple[Indices, Labels]:
    """The units in a seeded order whose every stretch has the classes in proportion; and theirs.

    A unit of several classes counts for that of its first image.
    """
    numbers, first = np.unique(units, return_index=True)
    _, classes, sizes = np.unique(labels[first], return_inverse=True, return_counts=True)
    # A bit generator's raw stream, unlike `permutation`, is the same in every NumPy release.
    raw = np.random.PCG64(seed).random_raw(len(numbers) + len(sizes))
    lots, offsets = np.split(raw / 2.0**64, [len(numbers)])
    ranks = np.lexsort((lots, classes)).argsort() - (sizes.cumsum() - sizes)[classes]
    order = ((ranks + offsets[classes]) / sizes[classes]).argsort(kind="stable")
    return numbers[order], labels[first][order]


def deal(labels: Labels, groups: Groups | None, copies: Groups, seed: int, needed: int) -> Split:
    """Split the labelled images, with `needed` units to calibrate on if there are enough.

    With too few units, a held-out part is empty.
    """
    labelled = np.flatnonzero(labels != NO_LABEL)
    units = _units(groups, copies)
    order, _ = shuffled_by_class(units[labelled], labels[labelled], seed)
    places = np.zeros(units.max() + 1, np.int64)
    places[order] = np.arange(len(order))
    by_place = labelled[places[units[labelled]].argsort(kind="stable")]
    first_of_class = by_place[np.unique(labels[by_place], return_index=True)[1]]
    free = order[~np.isin(order, units[first_of_class])][::-1]
    calibration, test = held_out_sizes(len(order), len(order) - len(free), needed)

    part_of_unit = np.zeros(len(places), np.int64)
    if calibration > 0:
        part_of_unit[free[:calibration]] = PARTS.index(CALIBRATION)
        part_of_unit[free[calibration : calibration + test]] = PARTS.index(ID)
    parts = np.where(labels == NO_LABEL, LEFT_OUT, part_of_unit[units])
    parts[_repeats(parts, groups, copies)] = LEFT_OUT
    return Split(parts, units, copies)


def _units(groups: Groups | None, copies: Groups) -> Groups:
    """Each image's unit: its group if others share that, and else its set of copies."""
    keys = copies
    if groups is not None:
        keys = np.where(np.bincount(groups)[groups] > 1, -1 - groups, copies)
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    # Numbered as they first occur, so that the numbers depend on the images' order alone.
    units: Groups = first.argsort().argsort()[places]
    return units


def _repeats(parts: NDArray[np.int64], groups: Groups | None, copies: Groups) -> list[int]:
    """The held-out images that copy one of another group, which an earlier part or row has.

    A guarantee counts independent images, and one picture can be in two videos.
    """
    owners: dict[int, int] = {}
    repeats = []
    for row in parts.argsort(kind="stable").tolist():
        if parts[row] == LEFT_OUT:
            continue
        group = row if groups is None else int(groups[row])
        if owners.setdefault(int(copies[row]), group) != group and PARTS[parts[row]] != TRAINING:
            repeats.append(row)
    return repeats
