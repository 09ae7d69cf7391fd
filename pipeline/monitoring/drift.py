"""The `drift` job: run the tests of `store.analysis.drift` on a run's unlabelled sets."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.progress import Progress
from pipeline.scoring.outputs import with_repair_hint
from store.analysis import drift
from store.analysis.run_results import RunResults
from store.analysis.thresholds import StoredScores, detection_in_use, resolve_score
from store.analysis.unlabelled import unlabelled_sets
from store.errors import DataWarning, unknown
from store.records import ID


@dataclass(frozen=True)
class DriftReport:
    """The drift results of a run's unlabelled sets, in order."""

    run: str
    score: str
    reference: str
    found: list[drift.Drift]
    advice: list[str]
    """What to do about the drift, if there is any. Each command is a line of its own."""


def find_drift(
    run: RunResults,
    datasets: Sequence[str],
    score: str | None,
    member: int | None,
    progress: Progress,
) -> DriftReport:
    """Test the named unlabelled sets for drift, or all of them if none is named."""
    known = unlabelled_sets(run)
    for name in datasets:
        if name not in known:
            raise unknown("unlabelled dataset", name, known)
    usual = detection_in_use(run).series
    if score is None and member is None:
        score, member = usual
    stored = StoredScores(run, resolve_score(run, score or usual.score, member))
    reference = drift.reference_dataset(run)
    if reference == ID:
        progress.note("The run has no calibration set, so id is the reference.")
    old, classes = _observed(stored, reference, progress), run.record.class_names
    if old.features is None:
        progress.note("The network has no features, so only scores and classes are tested.")
    found = [
        drift.compare_sets(name, old, _observed(stored, name, progress), classes)
        for name in known
        if name in datasets or not datasets
    ]
    advice = drift.drift_advice(run) if any(each.moved for each in found) else []
    return DriftReport(run.name, stored.detection.score, reference, found, advice)


def _observed(stored: StoredScores, dataset: str, progress: Progress) -> drift.Observed:
    run = stored.run
    counted, groups, _ = run.counts[dataset]
    if groups < counted:
        progress.note(f"Using one image from each of the {groups:,} groups of {dataset!r}.")
    if warning := drift.few_images_warning(run, dataset):
        progress.warn(warning, DataWarning)
    with with_repair_hint(run.record, run.datasets[dataset]):
        return drift.observe(stored, dataset)
