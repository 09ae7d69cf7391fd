"""Drift tests: compare unlabelled sets with the calibration set by scores, classes and features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.calibration import ComputedScores
from pipeline.progress import Progress
from pipeline.scoring.outputs import stored_features
from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults
from store.analysis.thresholds import CalibrationSplit, resolve_score
from store.analysis.unlabelled import series_in_use, unlabelled_sets
from store.analysis.updates import new_site_advice
from store.display import add_data_command
from store.errors import DataWarning, UserError, plural, unknown
from store.records import CALIBRATION, ID
from store.stats import two_sample
from store.stats.groups import one_per_group
from store.stats.significance import holm

LEVEL = 0.01
TESTS = ("scores", "classes", "features")
_MAX_FEATURE_ROWS = 1000
"""The most images of each set that the feature test uses."""

_FEW_IMAGES = 30


class Observed(NamedTuple):
    """A run's scores, predictions and features for a set of independent images."""

    scores: NDArray[np.float64]
    predictions: NDArray[Any]
    features: NDArray[Any] | None
    """For a sample of at most `_MAX_FEATURE_ROWS` images."""


@dataclass(frozen=True)
class Drift:
    """The result of testing one dataset against the reference set."""

    dataset: str
    samples: int
    p_values: dict[str, float]
    """By test, after Holm's correction."""
    moved: dict[str, str]
    """A description of the change, for each test that rejects."""

    @property
    def p_value(self) -> float:
        return min(self.p_values.values())


@dataclass(frozen=True)
class DriftReport:
    """The drift results of a run's unlabelled sets, in order."""

    run: str
    score: str
    reference: str
    found: list[Drift]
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
    usual = series_in_use(run)
    if score is None and member is None:
        score, member = usual
    stored = ComputedScores(run, resolve_score(run, score or usual.score, member))
    reference = _reference(run, progress)
    old = _observed(stored, reference, progress)
    if old.features is None:
        progress.note("The network has no features, so only scores and classes are tested.")
    found = [
        compare_sets(name, old, _observed(stored, name, progress), run.record.class_names)
        for name in known
        if name in datasets or not datasets
    ]
    advice = _advice(run) if any(each.moved for each in found) else []
    return DriftReport(run.name, stored.detection.score, reference, found, advice)


def _advice(run: RunResults) -> list[str]:
    how, *steps = new_site_advice(run)
    return [
        "Don't recalibrate on the new images: that ends the alarms, but not the classifier's "
        "mistakes on them.",
        "If they are OOD, mark them on the dashboard's Review page.",
        f"If they are normal, as from a new site or camera, the run must learn them. {how}",
        *(f"  {each}" for each in steps),
    ]


def compare_sets(name: str, old: Observed, new: Observed, classes: Sequence[str]) -> Drift:
    """Run the two-sample tests on scores, classes and, if both sets have them, features."""
    counts = [np.bincount(each.predictions, minlength=len(classes)) for each in (old, new)]
    outcomes = {
        "scores": two_sample.ks_test(old.scores, new.scores),
        "classes": two_sample.chi_squared_test(*counts),
    }
    if old.features is not None and new.features is not None:
        outcomes["features"] = two_sample.mmd_test(old.features, new.features)
    corrected = holm(np.array([each.p_value for each in outcomes.values()])).tolist()
    p_values = dict(zip(outcomes, corrected, strict=True))
    words = {
        "scores": _scores_moved(old.scores, new.scores),
        "classes": _classes_moved(counts[0], counts[1], classes),
        "features": "the distribution of the features changed",
    }
    moved = {test: words[test] for test, p_value in p_values.items() if p_value < LEVEL}
    return Drift(name, len(new.scores), p_values, moved)


def _scores_moved(old: NDArray[np.float64], new: NDArray[np.float64]) -> str:
    above = [(new > np.quantile(old, share)).mean() for share in (0.5, 0.95)]
    return (
        f"the scores {'rose' if new.mean() > old.mean() else 'fell'}: {above[0]:.0%} are above the "
        f"old median, and {above[1]:.0%} above the old 95th percentile"
    )


def _classes_moved(old: NDArray[Any], new: NDArray[Any], classes: Sequence[str]) -> str:
    before, after = old / old.sum(), new / new.sum()
    most = np.argsort(-abs(after - before), kind="stable")[:2]
    changes = (f"{classes[each]} from {before[each]:.0%} to {after[each]:.0%}" for each in most)
    return f"the predicted classes changed: {', '.join(changes)}"


def _reference(run: RunResults, progress: Progress) -> str:
    if CALIBRATION not in run.datasets and ID not in run.datasets:
        raise UserError(missing_data_message(run, "has no ID images to test against", CALIBRATION))
    name = CALIBRATION if CALIBRATION in run.datasets else ID
    if name == ID:
        progress.note("The run has no calibration set, so id is the reference.")
    if not run.datasets[name].overlap_checked:
        raise UserError(
            f"{name} shares images with another set of the run, such as the training data, so new "
            "images would differ even without drift. Leave them out first: "
            f"{add_data_command(run.record)}"
        )
    return name


def _observed(stored: ComputedScores, dataset: str, progress: Progress) -> Observed:
    run = stored.run
    rows = np.flatnonzero(one_per_group(run.groups(dataset)))
    if len(rows) < run.counts[dataset].counted:
        progress.note(f"Using one image from each of the {len(rows):,} groups of {dataset!r}.")
    if len(rows) < _FEW_IMAGES:
        progress.warn(
            f"{dataset!r} has {plural(len(rows), 'independent image')}, so only a large drift "
            "would show.",
            DataWarning,
        )
    features, member = None, run.record.members[stored.detection.used(run)[0] - 1]
    if member.network.get("head") is not None:
        some = run.samples(dataset)[rows[CalibrationSplit(_MAX_FEATURE_ROWS).mask(len(rows))]]
        store = run.store
        features = stored_features(store, store.files, run.name, dataset, member.member, some)
    return Observed(stored.scores(dataset)[rows], stored.predictions(dataset)[rows], features)
