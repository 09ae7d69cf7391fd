"""The subsets of members that the ensemble-size ablation measures, and their stored scores."""

import itertools
import json
import math
import random
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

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


def read(path: Path) -> dict[tuple[str, Subset], NDArray[np.float64]]:
    """The mapped per-sample scores by name and subset; nothing if the files are gone.

    `path` is a (rows, samples) array, and the JSON beside it lists each row's score and subset.
    """
    try:
        rows = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
        values = np.load(path, mmap_mode="r")
    except FileNotFoundError:
        return {}
    return {(score, tuple(subset)): values[row] for row, (score, subset) in enumerate(rows)}
