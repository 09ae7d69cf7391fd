"""Keeping a run's thresholds after some of its outputs were rebuilt.

Rebuilt outputs differ from the first ones by rounding. So would the scores that are next derived
from them, and a threshold goes when its scores change at all. The published values stay instead.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from store.analysis.thresholds import saved_thresholds
from store.db.evaluation import read_rounding
from store.db.files import Files
from store.db.reader import Store
from store.records import Dataset, DatasetRows

_RELATIVE = 1e-5
"""How far another batch size or processor moves a score, as a share of its size and its range."""


def _mark(files: Files, run: str) -> Path:
    return files.run_folder(run) / "rebuilt"


def mark_rebuilt(files: Files, run: str) -> None:
    """Remember that a run's files may no longer give its published scores bit for bit."""
    _mark(files, run).touch()


def with_published_scores(
    store: Store, run: str, dataset: Dataset, rows: DatasetRows
) -> DatasetRows:
    """New rows, with the published values where a threshold rests on them and they round alike."""
    if not _mark(store.files, run).exists():
        return rows
    saved = [
        each.detection for each in saved_thresholds(store, run) if each.dataset == dataset.dataset
    ]
    if not saved or store.dataset(run, dataset.dataset).fingerprint != dataset.fingerprint:
        return rows
    assert dataset.subsets is not None
    rounding, scores = read_rounding(store.files.root / dataset.subsets), dict(rows.scores)
    for series in set(store.series(run, dataset.dataset)) & scores.keys():
        if any(series == each.series or series.member in (each.members or ()) for each in saved):
            old = store.scores(run, dataset.dataset, *series)
            slack = max(_RELATIVE * float(np.ptp(old)), rounding.get(series, 0))
            if np.allclose(scores[series], old, _RELATIVE, slack):
                scores[series] = old
    return replace(rows, scores=scores)
