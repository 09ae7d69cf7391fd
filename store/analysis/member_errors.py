"""Each member as a detector of its own, on one OOD dataset (Xia & Bouganis, section 4.1)."""

import numpy as np

from store.analysis.ensembles import error_overlap
from store.analysis.gaps import next_step
from store.analysis.run_results import RunResults
from store.errors import UserError
from store.records import ID, Series


def _members(run: RunResults, score: str, dataset: str) -> list[int]:
    """The members that have a score both on ID and on a dataset."""
    own = {member: Series(score, member) for member in run.members(score)}
    return [m for m, series in own.items() if run.has(ID, series) and run.has(dataset, series)]


def comparable(run: RunResults) -> dict[str, list[str]]:
    """The member scores that two or more members have, each with the OOD datasets where they do."""
    found = {
        score: datasets
        for score in run.labels
        if (datasets := [name for name in run.named("ood") if len(_members(run, score, name)) > 1])
    }
    if not found:
        lack = "has no score from two or more members on both ID and OOD data"
        raise UserError(next_step(run, lack))
    return found


class MemberErrors:
    """The members' scores, shaped (members, samples), and how their errors overlap."""

    def __init__(self, run: RunResults, score: str, dataset: str) -> None:
        self.run, self.score, self.dataset = run, score, dataset
        self.members = _members(run, score, dataset)
        values = run.member_values(score, [ID, dataset])
        self.on_id = np.array([values[ID][member] for member in self.members])
        self.on_ood = np.array([values[dataset][member] for member in self.members])
        self.false_alarms, self.misses = error_overlap(self.on_id, self.on_ood)
