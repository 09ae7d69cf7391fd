"""Saved thresholds, and the score that each applies to.

`DetectionScore` names a score and its members, and `StoredScores` loads its values. A run has at
most one saved `Threshold` per detection score. Computing one is in `store.analysis.calibration`;
this module stays free of NumPy, since `report` imports it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from store.analysis.run_results import RunResults
from store.db.files import DamagedFileError
from store.db.reader import Store
from store.display import add_data_command, with_remedy
from store.errors import UserError, comma_list, unknown
from store.records import CALIBRATION, ID, Series, now
from store.stats.guarantee import FalseAlarmBound
from store.wording import command, option

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from store.db.writer import Writer
    from store.stats.decisions import Classes
    from store.stats.metrics import Values


@dataclass(frozen=True)
class DetectionScore:
    """The score that a detector uses: of one member, a subset of members, or the ensemble."""

    score: str
    member: int | None = None
    members: tuple[int, ...] | None = None

    @property
    def series(self) -> Series:
        return Series(self.score, self.member)

    @property
    def owner(self) -> str:
        """Its members as text: "member 2", "members 1, 3" or "the ensemble"."""
        if self.members:
            noun = "members" if len(self.members) > 1 else "member"
            return f"{noun} {', '.join(map(str, self.members))}"
        return f"member {self.member}" if self.member else "the ensemble"

    def used(self, run: RunResults) -> list[int]:
        """Return the members that are needed to compute the score."""
        everyone = [each.member for each in run.record.members]
        return [self.member] if self.member else list(self.members or everyone)


def resolve_score(
    run: RunResults, score: str, member: int | None = None, members: Sequence[int] = ()
) -> DetectionScore:
    """Validate a user's choice of score and members, and return its canonical form."""
    _check_score(run, score)
    if member is not None and members:
        raise UserError(
            f"Give {option('member')} for one member or {option('members')} for a subset, not both."
        )
    count, singles = len(run.record.members), run.members(score)
    asked = sorted(members) if member is None else [member]
    if len(set(asked)) < len(asked):
        raise UserError(
            f"{option('members')} names a member twice: {comma_list(members, 20)}. Name each once."
        )
    if beyond := [each for each in asked if not 1 <= each <= count]:
        raise UserError(f"{run.name!r} has no member {beyond[0]}. Name one from 1 to {count}.")
    if singles and len(asked) == 1:
        detection = DetectionScore(score, asked[0])
    elif run.of_ensemble(score):
        detection = DetectionScore(score, None, tuple(asked) if 0 < len(asked) < count else None)
    elif count == 1:
        detection = DetectionScore(score, singles[0])
    else:
        remedy = f"Name one with {option('member')} (1 to {count})"
        if mean := run.average_of(score):
            remedy += f", or take their mean with {option('score', mean)}"
        raise UserError(f"{score!r} is a score of single members. {remedy}.")
    return detection


def check_scored(run: RunResults, detection: DetectionScore, dataset: str) -> None:
    """Raise `UserError` if some of the needed members have not scored the dataset yet."""
    scored = run.datasets[dataset].members
    if run.record.method != "imported-scores" and scored < max(detection.used(run)):
        raise UserError(
            f"Only {scored} of the {len(run.record.members)} members of {run.name!r} have scored "
            f"{dataset!r}. `{add_data_command(run.record)}` adds the others."
        )


def stored_values(run: RunResults, detection: DetectionScore, dataset: str) -> "Values | None":
    """Return every sample's score, or None if a subset's must be computed from the logits."""
    from store.db.evaluation import SubsetScores, average

    check_scored(run, detection, dataset)
    if detection.members is None:
        return run.store.scores(run.name, dataset, *detection.series)
    averaged = run.averaged(detection.score)
    parts = [Series(averaged or "", member) for member in detection.members]
    if averaged and run.has(dataset, *parts):
        return average([run.store.scores(run.name, dataset, *part) for part in parts])
    if averaged or run.record.method == "imported-scores":
        raise UserError(
            f"{detection.score!r} cannot be computed for {detection.owner} alone. Drop "
            f"{option('members')}."
        )
    stored = run.datasets[dataset]
    if stored.subsets is None:
        return None
    try:
        kept = SubsetScores(run.store.files.root / stored.subsets, stored.samples)
        return kept.get(detection.score, detection.members)
    except DamagedFileError as error:
        raise error.of_run(run.name) from error


class StoredScores:
    """Loads one detection score, and the matching predictions, from the store.

    A subclass with access to the logits overrides `subset_scores` and `subset_predictions`.
    """

    def __init__(self, run: RunResults, detection: DetectionScore) -> None:
        self.run, self.detection = run, detection
        self._scores: dict[str, Values] = {}

    def scores(self, dataset: str) -> "Values":
        """Return the score of each counted sample."""
        return self.run.counted(dataset, self.all_scores(dataset))

    def values(self, datasets: Iterable[str]) -> "dict[str, Values]":
        """Return the scores that a chart shows, for each of these datasets that has them."""
        series = self.detection.series
        if self.detection.members is None:
            return self.run.values(series, datasets)
        return {name: self.scores(name) for name in datasets if self.run.has(name, series)}

    def all_scores(self, dataset: str) -> "Values":
        """Return the score of every sample, including the excluded ones."""
        if dataset not in self._scores:
            found = stored_values(self.run, self.detection, dataset)
            self._scores[dataset] = self.subset_scores(dataset) if found is None else found
        return self._scores[dataset]

    def predictions(self, dataset: str) -> "Classes":
        """Return each counted sample's predicted class. Raises `UserError` without them."""
        if not self.run.record.has_classifier:
            raise UserError(
                f"The run {self.run.name!r} has no classes, so one threshold serves all images. "
                f"Leave out {option('per_class', True)}."
            )
        found = self.known_predictions(dataset)
        if found is None and self.detection.members and self.run.record.has_networks:
            raise UserError(
                f"Thresholds per class of {self.detection.owner} need their logits, which only "
                f"commands read, such as `{command('report', self.run.name, by='class')}`."
            )
        if found is None or not 0 <= found.min() <= found.max() < len(self.run.record.class_names):
            raise UserError(
                f"Thresholds per class need each sample's predicted class, and {dataset!r} lacks "
                f"that of {self.detection.owner}. Import it, or drop {option('per_class', True)}."
            )
        return found

    def known_predictions(self, dataset: str) -> "Classes | None":
        """Return each counted sample's predicted class, or None if there are none."""
        if self.detection.members is None or not self.run.record.has_classifier:
            return self.run.predictions(self.detection.member, dataset)
        every = self.subset_predictions(dataset)
        return None if every is None else self.run.counted(dataset, every)

    def subset_scores(self, dataset: str) -> "Values":
        """Compute the scores of a member subset that the store does not hold."""
        line = command("calibrate", self.run.name, **vars(self.detection))
        raise UserError(f"This threshold needs the members' logits, which only `{line}` reads.")

    def subset_predictions(self, dataset: str) -> "Classes | None":
        """Compute the predictions of a member subset, or return None if that is impossible."""
        return None


class ClassThreshold(NamedTuple):
    """The threshold for the samples that are predicted as one class."""

    value: float
    rank: int | None
    """None where the class had too few samples, and so has the overall threshold."""
    samples: int


@dataclass(frozen=True)
class Threshold:
    """A calibrated threshold, with its guarantee and the data that it was set on."""

    detection: DetectionScore
    alarm_bound: FalseAlarmBound
    dataset: str
    value: float
    rank: int
    samples: int
    """Number of independent calibration samples. A group counts once."""
    split_seed: int | None = None
    """Seed of the split, if only part of the dataset was used for calibration."""
    created_at: datetime = field(default_factory=now)
    per_class: tuple[ClassThreshold, ...] = ()
    """Per-class thresholds, if any. They then apply instead of `value`."""

    limits: tuple[str, ...] = ()
    """Warnings from the job that set it, which the scores alone would not reveal."""

    @property
    def origin(self) -> str:
        """The calibration data as text, such as "500 samples of calibration"."""
        part = "" if self.split_seed is None else f", split off with seed {self.split_seed}"
        return f"{self.samples:,} samples of {self.dataset}{part}"


def saved_thresholds(store: Store, run: str) -> list[Threshold]:
    """A run's thresholds, oldest first."""
    return list(_thresholds_by_rowid(store, run).values())


_SAVED: WeakKeyDictionary[RunResults, list[Threshold]] = WeakKeyDictionary()


def thresholds_of(run: RunResults) -> list[Threshold]:
    """Return `saved_thresholds`, cached for this snapshot of the run."""
    if run not in _SAVED:
        _SAVED[run] = saved_thresholds(run.store, run.name)
    return _SAVED[run]


def detection_in_use(run: RunResults) -> DetectionScore:
    """Return the score that was calibrated last, or else a default that needs no OOD data."""
    if saved := thresholds_of(run):
        return saved[-1].detection
    usual = [run.shown_as(name) for name in ("avg_fused", "avg_energy") if name in run.labels]
    score = (usual or run.ranked_scores)[0]
    return DetectionScore(score, None if run.of_ensemble(score) else run.members(score)[0])


def saved_detector(run: RunResults) -> Threshold:
    """Return the threshold that was saved last. Raises `UserError` if the run has none."""
    if saved := thresholds_of(run):
        return saved[-1]
    step = calibrate_command(run, detection_in_use(run))
    raise UserError(f"The run {run.name} has no saved threshold yet. Next: `{step}`.")


def saved_threshold(stored: StoredScores) -> Threshold | None:
    """Return the saved threshold of a score, or of its duplicate in a one-member run."""
    run, wanted = stored.run, stored.detection
    for each in reversed(thresholds_of(run)):
        repeats = run.repeats and run.shown_as(each.detection.score) == run.shown_as(wanted.score)
        if each.detection == wanted or repeats:
            return each
    return None


def save_threshold(writer: "Writer", run: str, threshold: Threshold) -> Threshold | None:
    """Save a threshold, and return the one of the same score and members that it replaces."""
    detection, replaced = threshold.detection, None
    for row, old in _thresholds_by_rowid(writer, run).items():
        if old.detection == detection:
            writer.remove_threshold(row)
            replaced = old
    owner = {
        "dataset_id": writer.dataset_id(run, threshold.dataset),
        "score": detection.score,
        "member": detection.member,
        "members": detection.members and list(detection.members),
    }
    overall = {
        "threshold": threshold.value,
        "rank": threshold.rank,
        "samples": threshold.samples,
        "false_alarm": threshold.alarm_bound.false_alarm,
        "confidence": threshold.alarm_bound.confidence,
        "split_seed": threshold.split_seed,
        "created_at": threshold.created_at,
        "limits": list(threshold.limits) or None,
    }
    classes = [
        owner | {"class": index, "threshold": value, "rank": rank, "samples": samples}
        for index, (value, rank, samples) in enumerate(threshold.per_class)
    ]
    writer.insert("thresholds", [owner | overall])
    writer.insert("class_thresholds", classes)
    return replaced


class CalibrationSplit(NamedTuple):
    """How many samples of `id` to calibrate on, and the seed that picks them."""

    samples: int
    seed: int = 0

    def mask(self, total: int) -> "NDArray[np.bool_]":
        """Return a mask of the calibration samples among `total` samples."""
        import numpy as np

        # A bit generator's raw stream, unlike `permutation`, is the same in every NumPy release.
        order = np.random.PCG64(self.seed).random_raw(total).argsort(kind="stable")
        picked = np.zeros(total, np.bool_)
        picked[order[: self.samples]] = True
        return picked


def default_split(run: RunResults) -> CalibrationSplit | None:
    """Return a split of half of `id` if the run has no calibration dataset, and else None."""
    if CALIBRATION in run.datasets or ID not in run.datasets:
        return None
    return CalibrationSplit(run.counts[ID].counted // 2)


def calibrate_command(
    run: RunResults, detection: DetectionScore, alarm_bound: FalseAlarmBound | None = None
) -> str:
    """Return the command that saves a threshold, or that adds the data which it needs first."""
    split, needed = default_split(run), (alarm_bound or FalseAlarmBound()).samples_needed
    counts = run.counts.get(ID if split else CALIBRATION)
    if counts is None or counts.groups // (2 if split else 1) < needed:
        return add_data_command(run.record, CALIBRATION, overwrite=CALIBRATION in run.datasets)
    options: dict[str, Any] = vars(detection) | (vars(alarm_bound) if alarm_bound else {})
    if split:
        options |= {"split": split.samples, "seed": split.seed}
    return command("calibrate", run.name, **options)


def _check_score(run: RunResults, score: str) -> None:
    if not run.labels:
        raise UserError(
            f"The run {run.name!r} has no scores yet. `{add_data_command(run.record, 'id')}` "
            "adds them."
        )
    if score not in run.labels:
        info = run.info.get(run.averaged(score) or score)
        if info and info.left_out:
            reason = with_remedy(info.left_out)
            raise UserError(f"{score!r} is among the scores left out of {run.name!r}. {reason}")
        raise unknown("score", score, run.labels)


def _thresholds_by_rowid(store: Store, run: str) -> dict[int, Threshold]:
    of_run = f"JOIN _store.datasets_data USING (dataset_id) WHERE run_id = {store.run_id(run)}"
    classes: dict[DetectionScore, list[ClassThreshold]] = {}
    for score, member, members, *rest in store.rows(
        "SELECT score, member, t.members, threshold, rank, t.samples "
        f"FROM _store.class_thresholds_data t {of_run} ORDER BY class"
    ):
        detection = DetectionScore(score, member, members and tuple(members))
        classes.setdefault(detection, []).append(ClassThreshold(*rest))
    found = {}
    for row, score, member, members, alpha, gamma, dataset, *overall, limits in store.rows(
        "SELECT t.rowid, score, member, t.members, false_alarm, confidence, dataset, threshold, "
        f"rank, t.samples, split_seed, created_at, limits FROM _store.thresholds_data t "
        f"{of_run} ORDER BY created_at, 1"
    ):
        detection = DetectionScore(score, member, members and tuple(members))
        value, rank, n, seed, at = overall
        alarm_bound, own = FalseAlarmBound(alpha, gamma), tuple(classes.get(detection, ()))
        found[row] = Threshold(
            detection, alarm_bound, dataset, value, rank, n, seed, at, own, tuple(limits or ())
        )
    return found
