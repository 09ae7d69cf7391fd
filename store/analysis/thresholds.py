"""The thresholds that `calibrate` saves: at most one for each choice of a run."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

from store.analysis.detection_score import DetectionScore
from store.db.reader import Store
from store.records import now
from store.stats.guarantee import Promise

if TYPE_CHECKING:
    from store.db.writer import Writer


@dataclass(frozen=True)
class Threshold:
    """A threshold, and how it was set."""

    choice: DetectionScore
    promise: Promise
    dataset: str
    value: float
    rank: int
    samples: int
    split_seed: int | None = None
    """Where only some of the dataset served, the seed that picked them."""
    created_at: datetime = field(default_factory=now)

    @property
    def origin(self) -> str:
        """The samples that it was set on, in words."""
        part = "" if self.split_seed is None else f", split off with seed {self.split_seed}"
        return f"{self.samples:,} samples of {self.dataset}{part}"


def saved_thresholds(store: Store, run: str) -> list[Threshold]:
    """A run's thresholds, oldest first."""
    return list(_by_row(store, run).values())


def save_threshold(writer: "Writer", run: str, threshold: Threshold) -> Threshold | None:
    """Save a threshold, and return the one of the same choice that it replaces."""
    choice, replaced = threshold.choice, None
    for row, old in _by_row(writer, run).items():
        if old.choice == choice:
            writer.rows(f"DELETE FROM _store.thresholds_data WHERE rowid = {row}")
            replaced = old
    values = {
        "dataset_id": writer.dataset_id(run, threshold.dataset),
        "score": choice.score,
        "member": choice.member,
        "members": choice.members and list(choice.members),
        "threshold": threshold.value,
        "rank": threshold.rank,
        "samples": threshold.samples,
        "false_alarm": threshold.promise.false_alarm,
        "confidence": threshold.promise.confidence,
        "split_seed": threshold.split_seed,
        "created_at": threshold.created_at,
    }
    writer.insert("thresholds", [values])
    return replaced


def _by_row(store: Store, run: str) -> dict[int, Threshold]:
    rows = store.rows(
        "SELECT t.rowid, score, member, t.members, false_alarm, confidence, dataset, threshold, "
        "rank, t.samples, split_seed, created_at FROM _store.thresholds_data t "
        f"JOIN _store.datasets_data USING (dataset_id) WHERE run_id = {store.run_id(run)} "
        "ORDER BY created_at, 1"
    )
    return {
        row: Threshold(
            DetectionScore(score, one, some and tuple(some)), Promise(alpha, gamma), *rest
        )
        for row, score, one, some, alpha, gamma, *rest in rows
    }
