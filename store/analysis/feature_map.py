"""The stored map of a run's features."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis.gaps import require_scores
from store.analysis.run_results import RunResults
from store.analysis.samples import Box, SampleList
from store.errors import UserError
from store.records import Series
from store.stats.metrics import Values
from store.wording import command


class Places(NamedTuple):
    """Where some of a dataset's samples lie on the map."""

    samples: NDArray[Any]
    x: Values
    y: Values
    rows: NDArray[Any]
    """Their indices among the samples that count."""


@lru_cache(maxsize=1)
def stored_map(run: RunResults) -> dict[str, Places]:
    """The places in each dataset that is on the map. There must be one."""
    rows = run.store.arrays(
        "SELECT dataset_id, sample, x::DOUBLE AS x, y::DOUBLE AS y FROM _store.map_data "
        f"WHERE {run.among(run.datasets)}"
    )
    found = {}
    for name in run.datasets:
        own = np.flatnonzero(rows["dataset_id"] == run.keys[name])
        if len(own := own[np.isin(rows["sample"][own], run.samples(name))]):
            samples, x, y = (rows[column][own] for column in ("sample", "x", "y"))
            found[name] = Places(samples, x, y, run.samples(name).searchsorted(samples))
    if found:
        return found
    if run.record.method.startswith("imported"):
        raise UserError(f"The run {run.name} was imported, so it has no features to map.")
    require_scores(run)
    raise UserError(f"The run {run.name} has no map yet. Next: `{command('map', run.name)}`.")


def missing_from_map(run: RunResults) -> str | None:
    """A note, if datasets were added or changed after the map was made."""
    if lacking := [name for name in run.named() if name not in stored_map(run)]:
        return f"Not on the map: {', '.join(lacking)}. `{command('map', run.name)}` makes it anew."
    return None


def in_box(run: RunResults, series: Series, datasets: list[str], box: Box) -> SampleList:
    """The mapped samples in a box, highest score first."""
    values, keys = run.values(series, datasets), {}
    for name, scores in values.items():
        _, x, y, rows = stored_map(run)[name]
        inside = rows[box.holds(x, y)]
        keys[name] = np.full(len(scores), np.nan)
        keys[name][inside] = -scores[inside]
    return SampleList(values, keys)
