"""The subsets of members that the ensemble-size ablation measures, and their stored scores."""

import itertools
import math
import random
from pathlib import Path

from store.db.array_files import ColumnFile
from store.db.checksums import DamagedFileError, parsing
from store.stats.metrics import Values

Subset = tuple[int, ...]

_ALL_UP_TO = 5
_MOST_CHAINS = 16
_SAMPLED = 10


def choose(members: int, nested: bool = True) -> list[Subset]:
    """Every single member, subsets of each larger size, and last the whole ensemble.

    Up to five members, those are all subsets. Runs of the first release are not `nested`.
    """
    everyone, generator = range(1, members + 1), random.Random(0)

    def shuffled() -> list[int]:
        # Only random() is promised to give the same stream in every Python release.
        return sorted(everyone, key=lambda _: generator.random())

    chains = _chains(shuffled()) if nested else []
    chosen: list[Subset] = []
    for size in everyone:
        if size == 1 or members <= _ALL_UP_TO or math.comb(members, size) <= _SAMPLED:
            chosen += itertools.combinations(everyone, size)
            continue
        sample = {tuple(sorted(chain[:size])) for chain in chains}
        while not nested and len(sample) < _SAMPLED:
            sample.add(tuple(sorted(shuffled()[:size])))
        chosen += sorted(sample)
    return chosen


def _chains(order: list[int]) -> list[list[int]]:
    """Orders in which to add the members: rotations of one, so that no size favours any."""
    count = min(len(order), _MOST_CHAINS)
    starts = [turn * len(order) // count for turn in range(count)]
    return [order[start:] + order[:start] for start in starts]


class SubsetScores:
    """A dataset's per-sample scores by name and subset, each checked as it is read.

    `path` is a (rows, samples) array, and the JSON beside it lists each row's score and subset.
    """

    def __init__(self, path: Path, samples: int, members: int) -> None:
        self.columns = ColumnFile(path, samples)
        names = path.with_suffix(".json")
        with parsing(names):
            rows = enumerate(self.columns.names)
            self._places = {(score, tuple(subset)): row for row, (score, subset) in rows}
        # All that can be asked of a list without a checksum: a score has all subsets of a size.
        sizes = {(score, len(subset)) for score, subset in self._places}
        expected = (
            {(score, each) for each in chosen for score, size in sizes if len(each) == size}
            for chosen in (choose(members, nested)[:-1] for nested in (True, False))
        )
        if set(self._places) not in expected or len(self._places) != len(self.columns.names):
            raise DamagedFileError(names)

    def get(self, score: str, subset: Subset) -> Values | None:
        """None for a subset that is not among the chosen ones."""
        place = self._places.get((score, subset))
        return None if place is None else self.columns.values(place)
