"""The subsets of members that the ensemble-size ablation measures, and their stored scores."""

import itertools
import math
import random
from pathlib import Path

from store.db.array_files import ColumnFile, Values
from store.db.checksums import DamagedFileError, parsing

Subset = tuple[int, ...]

MOST_OF_A_SIZE = 10
"""All subsets of up to 5 members fit in this; larger ensembles get a seeded sample."""


def choose(members: int) -> list[Subset]:
    """Every single member, up to ten subsets of each larger size, and last the whole ensemble."""
    everyone = range(1, members + 1)
    generator = random.Random(0)
    chosen: list[Subset] = []
    for size in everyone:
        if size == 1 or math.comb(members, size) <= MOST_OF_A_SIZE:
            chosen += itertools.combinations(everyone, size)
            continue
        sample: set[Subset] = set()
        while len(sample) < MOST_OF_A_SIZE:
            # Only random() is promised to give the same stream in every Python release.
            shuffled = sorted(everyone, key=lambda _: generator.random())
            sample.add(tuple(sorted(shuffled[:size])))
        chosen += sorted(sample)
    return chosen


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
        chosen = choose(members)[:-1]
        expected = {(score, each) for score, size in sizes for each in chosen if len(each) == size}
        if self._places.keys() != expected or len(expected) != len(self.columns.names):
            raise DamagedFileError(names)

    def get(self, score: str, subset: Subset) -> Values | None:
        """None for a subset that is not among the chosen ones."""
        place = self._places.get((score, subset))
        return None if place is None else self.columns.values(place)
