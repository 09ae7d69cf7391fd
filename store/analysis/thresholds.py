"""The thresholds that `calibrate` saves: at most one for each detection score of a run."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from store.analysis.detection_score import DetectionScore
from store.db.reader import Store
from store.records import now
from store.stats.promise import Promise

if TYPE_CHECKING:
    from store.db.writer import Writer


class ClassThreshold(NamedTuple):
    """The threshold for the samples that are predicted as one class."""

    value: float
    rank: int | None
    """None where the class had too few samples, and so has the overall threshold."""
    samples: int


@dataclass(frozen=True)
class Threshold:
    """A threshold, and how it was set."""

    detection: DetectionScore
    promise: Promise
    dataset: str
    value: float
    rank: int
    samples: int
    """The independent samples that `rank` is among. A group counts once."""
    split_seed: int | None = None
    """Where only some of the dataset served, the seed that picked them."""
    created_at: datetime = field(default_factory=now)
    per_class: tuple[ClassThreshold, ...] = ()
    """One for each class, if it was set per class. These then decide, and not `value`."""

    limits: tuple[str, ...] = ()
    """What the job that set it knew to limit the detector, beyond what the scores show."""

    @property
    def origin(self) -> str:
        """The samples that it was set on, in words."""
        part = "" if self.split_seed is None else f", split off with seed {self.split_seed}"
        return f"{self.samples:,} samples of {self.dataset}{part}"


def saved_thresholds(store: Store, run: str) -> list[Threshold]:
    """A run's thresholds, oldest first."""
    return list(_by_row(store, run).values())


def save_threshold(writer: "Writer", run: str, threshold: Threshold) -> Threshold | None:
    """Save a threshold, and return the one of the same score and members that it replaces."""
    detection, replaced = threshold.detection, None
    for row, old in _by_row(writer, run).items():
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
        "false_alarm": threshold.promise.false_alarm,
        "confidence": threshold.promise.confidence,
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


def _by_row(store: Store, run: str) -> dict[int, Threshold]:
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
        promise, own = Promise(alpha, gamma), tuple(classes.get(detection, ()))
        found[row] = Threshold(
            detection, promise, dataset, value, rank, n, seed, at, own, tuple(limits or ())
        )
    return found
