"""Keeping a run's thresholds after some of its outputs were rebuilt.

Rebuilt outputs differ from the first ones by rounding. So would the scores that are next derived
from them, and a threshold goes when its scores change at all. The published values stay instead.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.scores.settings import ScoreSettings
from store.analysis.thresholds import saved_thresholds
from store.db.evaluation import read_rounding
from store.db.files import Files
from store.db.reader import Store
from store.display import average_name
from store.records import Dataset, DatasetRows, RunRecord

_RELATIVE = 1e-5
"""How far another batch size or processor moves a score, as a share of its size and its range."""


def _mark(files: Files, run: str) -> Path:
    return files.run_folder(run) / "rebuilt"


def mark_rebuilt(files: Files, run: str) -> None:
    """Remember that a run's files may no longer give its published scores bit for bit."""
    _mark(files, run).touch()


def with_published_scores(
    store: Store, run: RunRecord, dataset: Dataset, rows: DatasetRows
) -> DatasetRows:
    """New rows, with the published values where a threshold rests on them and they round alike."""
    name, title = run.run, dataset.dataset
    if not _mark(store.files, name).exists():
        return rows
    saved = [each.detection for each in saved_thresholds(store, name) if each.dataset == title]
    if not saved or store.dataset(name, title).fingerprint != dataset.fingerprint:
        return rows
    assert dataset.subsets is not None
    rounding, scores = read_rounding(store.files.root / dataset.subsets), dict(rows.scores)
    moved = _of_another_version(store, run)
    for series in set(store.series(name, title)) & scores.keys():
        is_used = any(series == e.series or series.member in (e.members or ()) for e in saved)
        if is_used and series.score not in moved:
            old = store.scores(name, title, *series)
            slack = max(_RELATIVE * float(np.ptp(old)), rounding.get(series, 0))
            if np.allclose(scores[series], old, _RELATIVE, slack):
                scores[series] = old
    return replace(rows, scores=scores)


def _of_another_version(store: Store, run: RunRecord) -> set[str]:
    """The scores that the run is about to move. However little they change, none stays behind."""
    versions = {n: s.version for n, s in ScoreSettings.model_validate(run.scoring).built_in.items()}
    versions |= {average_name(name): version for name, version in versions.items()}
    published = [each for each in store.score_info(run.run) if each.version]
    return {each.score for each in published if each.version != versions.get(each.score)}
