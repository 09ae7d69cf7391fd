"""Nearest-neighbour search among unit vectors, on all cores and in about linear time and memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from pipeline.data.source import Indices
from pipeline.runtime.prefetching import prefetch

Vectors = NDArray[np.float32]
NEIGHBOURS = 24
_EXACT_UP_TO = 5000
"""Among more vectors the search is approximate: an inverted file (IVF) index, as in FAISS."""
_CELL_SIZE, _PROBES = 400, 4
_BLOCK = 512
_THREAD_POOLS = ThreadpoolController()


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Each query's nearest vectors, the nearest first. Both arrays are (queries, neighbours)."""

    rows: NDArray[np.int32]
    distances: Vectors
    """Euclidean. Infinite where an approximate search found too few."""


def whitened(vectors: Vectors, noise: float) -> Vectors:
    """Whiten and L2-normalise vectors in place, so that what most of them share counts little.

    The covariance is regularised more strongly when there are few vectors. A coordinate whose
    standard deviation is below `noise` is not amplified further.
    """
    sample = vectors[:: -(-len(vectors) // 20_000)].astype(np.float64)
    # Shrink the mean towards zero: centring a set of just two copies would make them opposites.
    mean = sample.sum(0) / (len(sample) + 10)
    sample -= mean
    spread = np.sqrt((sample**2).mean(0) + noise**2)
    sample /= spread
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    ridge = 0.02 + 2 * sample.shape[1] / len(sample)
    transform = (axes / np.sqrt(variances + ridge) / spread[:, None]).astype(np.float32)

    def whiten(block: slice) -> None:
        vectors[block] = _unit((vectors[block] - mean.astype(np.float32)) @ transform)

    _on_all_cores(whiten, _blocks(len(vectors)))
    return vectors


def nearest(queries: Vectors, among: Vectors | None = None) -> Neighbours:
    """Find each query's `NEIGHBOURS` nearest unit vectors in `among`, or in the other queries."""
    base = queries if among is None else among
    count = min(NEIGHBOURS, len(base) - (among is None))
    rows = np.zeros((len(queries), count), np.int32)
    cosines = np.full((len(queries), count), -np.inf, np.float32)

    def compare(job: tuple[Indices, Indices]) -> None:
        at, members = job
        # Each row has the best cosines so far, and then those of this cell's members.
        found = np.empty((len(at), count + len(members)), np.float32)
        found[:, :count] = cosines[at]
        np.matmul(queries[at], base[members].T, out=found[:, count:])
        if among is None:
            places = members.searchsorted(at).clip(max=len(members) - 1)
            own = np.flatnonzero(members[places] == at)
            found[own, count + places[own]] = -np.inf
        best = _largest(found, count)
        cosines[at] = found.take(best)
        candidates = np.empty(found.shape, np.int32)
        candidates[:, :count], candidates[:, count:] = rows[at], members
        rows[at] = candidates.take(best)

    def sort_by_distance(block: slice) -> None:
        order = (-cosines[block]).argsort(1, kind="stable")
        rows[block] = np.take_along_axis(rows[block], order, 1)
        nearest_first = np.take_along_axis(cosines[block], order, 1)
        cosines[block] = np.sqrt(np.maximum(2 - 2 * nearest_first, 0))

    for cells in _probes(queries, base):
        jobs = [(at[block], members) for at, members in cells for block in _blocks(len(at))]
        _on_all_cores(compare, jobs)
    _on_all_cores(sort_by_distance, _blocks(len(queries)))
    return Neighbours(rows, cosines)


def _probes(queries: Vectors, base: Vectors) -> Iterator[list[tuple[Indices, Indices]]]:
    """For each probe, yield each cell's queries and its sorted rows of `base`.

    A probe puts each query in one cell, so its cells can be searched at the same time.
    """
    if len(base) <= _EXACT_UP_TO:
        yield [(np.arange(len(queries)), np.arange(len(base)))]
        return
    centres = _k_means(base[:: _CELL_SIZE // 20], len(base) // _CELL_SIZE)
    probed = _nearest_centres(queries, centres, _PROBES)
    homes = probed if queries is base else _nearest_centres(base, centres, 1)
    members = _rows_by_cell(homes[:, 0], len(centres))
    for cells in probed.T:
        pairs = zip(_rows_by_cell(cells, len(centres)), members, strict=True)
        # A huge cell holds nearly equal vectors, of which a sample will do.
        yield [(at, rows[:: -(-len(rows) // _EXACT_UP_TO)]) for at, rows in pairs if len(rows)]


def _k_means(sample: Vectors, count: int) -> Vectors:
    centres = sample[:: len(sample) // count][:count].copy()
    for _ in range(3):
        np.add.at(centres, _nearest_centres(sample, centres, 1)[:, 0], sample)
        centres = _unit(centres)
    return centres


def _nearest_centres(vectors: Vectors, centres: Vectors, count: int) -> Indices:
    def search(block: Vectors) -> Indices:
        cosines, found = block @ centres.T, np.empty((len(block), count), np.int64)
        for rank in range(count):
            found[:, rank] = best = cosines.argmax(1)
            cosines[np.arange(len(best)), best] = -np.inf
        return found

    cells: Indices = blockwise(search, vectors)
    return cells


def _rows_by_cell(cells: Indices, count: int) -> list[Indices]:
    ends = np.bincount(cells, minlength=count).cumsum()
    return np.split(cells.argsort(kind="stable"), ends[:-1])


def _largest(values: Vectors, count: int) -> Indices:
    """The flat indices of each row's `count` largest values, in any order."""
    # Partitioning the values is three times as fast as `argpartition`, which only ties need.
    places = np.flatnonzero(values >= np.partition(values, -count, axis=1)[:, [-count]])
    if len(places) == len(values) * count:
        return places.reshape(-1, count)
    columns = values.argpartition(-count, axis=1)[:, -count:]
    return columns + np.arange(0, values.size, values.shape[1])[:, None]


def _unit(vectors: Vectors) -> Vectors:
    units: Vectors = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30)
    return units


def blockwise(function: Callable[[NDArray[Any]], NDArray[Any]], rows: NDArray[Any]) -> Any:
    """`function(rows)` with temporary arrays of a bounded size."""
    sample = function(rows[:1])
    result = np.empty((len(rows), *sample.shape[1:]), sample.dtype)

    def fill(block: slice) -> None:
        result[block] = function(rows[block])

    _on_all_cores(fill, _blocks(len(rows)))
    return result


def _on_all_cores(work: Callable[[Any], None], jobs: Sequence[Any]) -> None:
    """Run jobs on threads. BLAS alone would use them for just half of the work."""
    with _THREAD_POOLS.limit(limits=1, user_api="blas"):
        list(prefetch(work, jobs))


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]
