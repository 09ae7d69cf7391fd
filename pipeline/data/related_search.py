"""Nearest-neighbour search among unit vectors, in time and memory that grow about linearly."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.data.source import Indices

Vectors = NDArray[np.float32]

NEIGHBOURS = 24

_EXACT_UP_TO = 5000
"""Among more vectors the search is approximate: an inverted file (IVF) index, as in FAISS."""
_CELL_SIZE, _PROBES = 400, 4
_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Each query's nearest vectors, the nearest first. Both arrays are (queries, neighbours)."""

    rows: NDArray[np.int32]
    distances: Vectors
    """Euclidean. Infinite where an approximate search found too few."""


def whitened(vectors: Vectors, noise: float) -> Vectors:
    """Decorrelate vectors and scale them to length 1, in place.

    What most of them share then counts little, and what sets one apart counts much. The
    covariance is regularised the more, the fewer vectors there are. A coordinate whose standard
    deviation is below `noise` is not amplified further.
    """
    sample = vectors[:: -(-len(vectors) // 20_000)].astype(np.float64)
    # Shrunk towards zero, or two copies on their own would become opposites.
    mean = sample.sum(0) / (len(sample) + 10)
    sample -= mean
    spread = np.sqrt((sample**2).mean(0) + noise**2)
    sample /= spread
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    ridge = 0.02 + 2 * sample.shape[1] / len(sample)
    transform = (axes / np.sqrt(variances + ridge) / spread[:, None]).astype(np.float32)
    for start in range(0, len(vectors), _BLOCK):
        block = (vectors[start : start + _BLOCK] - mean.astype(np.float32)) @ transform
        vectors[start : start + _BLOCK] = _unit(block)
    return vectors


def nearest(queries: Vectors, among: Vectors | None = None) -> Neighbours:
    """The `NEIGHBOURS` nearest of `among`, or of the other queries, or all if there are fewer."""
    base = queries if among is None else among
    count = min(NEIGHBOURS, len(base) - (among is None))
    rows = np.zeros((len(queries), count), np.int32)
    cosines = np.full((len(queries), count), -np.inf, np.float32)
    for asking, members in _cells(queries, base):
        vectors = base[members].T
        for start in range(0, len(asking), _BLOCK):
            at = asking[start : start + _BLOCK]
            found = queries[at] @ vectors
            if among is None:
                _, here, there = np.intersect1d(at, members, True, return_indices=True)
                found[here, there] = -np.inf
            found = np.hstack([cosines[at], found])
            best = _largest(found, count)
            cosines[at] = np.take_along_axis(found, best, 1)
            kept = np.take_along_axis(rows[at], np.minimum(best, count - 1), 1)
            rows[at] = np.where(best < count, kept, members[np.maximum(best - count, 0)])
    order = (-cosines).argsort(1, kind="stable")
    distances = np.sqrt(np.maximum(2 - 2 * np.take_along_axis(cosines, order, 1), 0))
    return Neighbours(np.take_along_axis(rows, order, 1), distances)


def _cells(queries: Vectors, base: Vectors) -> Iterator[tuple[Indices, Indices]]:
    """Rows of queries, and the rows of `base` to compare them with."""
    if len(base) <= _EXACT_UP_TO:
        yield np.arange(len(queries)), np.arange(len(base))
        return
    centres = _k_means(base[:: _CELL_SIZE // 20], len(base) // _CELL_SIZE)
    probed = _nearest_centres(queries, centres, _PROBES)
    homes = probed[:, :1] if queries is base else _nearest_centres(base, centres, 1)
    by_cell = (_rows_by_cell(cells, len(centres)) for cells in (probed, homes))
    for asking, members in zip(*by_cell, strict=True):
        if len(members):
            # A huge cell holds nearly equal vectors, of which a sample will do.
            yield asking, members[:: -(-len(members) // _EXACT_UP_TO)]


def _k_means(sample: Vectors, count: int) -> Vectors:
    centres = sample[:: len(sample) // count][:count].copy()
    for _ in range(3):
        np.add.at(centres, _nearest_centres(sample, centres, 1)[:, 0], sample)
        centres = _unit(centres)
    return centres


def _nearest_centres(vectors: Vectors, centres: Vectors, count: int) -> Indices:
    found = np.empty((len(vectors), count), np.int64)
    for start in range(0, len(vectors), _BLOCK):
        cosines = vectors[start : start + _BLOCK] @ centres.T
        for rank in range(count):
            found[start : start + _BLOCK, rank] = best = cosines.argmax(1)
            cosines[np.arange(len(best)), best] = -np.inf
    return found


def _rows_by_cell(cells: Indices, count: int) -> list[Indices]:
    ends = np.bincount(cells.ravel(), minlength=count).cumsum()
    return np.split(cells.ravel().argsort(kind="stable") // cells.shape[1], ends[:-1])


def _largest(values: Vectors, count: int) -> Indices:
    return values.argpartition(-count, axis=1)[:, -count:]


def _unit(vectors: Vectors) -> Vectors:
    units: Vectors = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30)
    return units
