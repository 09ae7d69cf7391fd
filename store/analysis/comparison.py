"""Ranking scores within and across runs, with what the samples can and cannot tell apart."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from store.analysis.generated_noise import noise_alone
from store.analysis.next_steps import adding
from store.analysis.paired_scores import PairedScores, kept_path
from store.analysis.pairing import Pairing, pair_runs
from store.analysis.run_results import RunResults, forget
from store.db.files import delete
from store.db.reader import Store
from store.errors import UserError, listed, unknown
from store.records import ID, Series

FEW_SAMPLES = 50
MOST_VALUES = 10_000_000
"""Of all candidates together. A report with more leaves the paired tests to `compare`."""

_FIRST_MEMBER = (1,)


class Interval(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Candidate:
    """A score that could be shipped, and what it costs."""

    run: str
    series: Series
    label: str
    members: int
    seconds_per_image: float | None
    """The members' measured forward passes, without the score's own arithmetic."""
    is_alone: bool = False
    """Whether its run has no other member."""


@dataclass(frozen=True)
class Standing:
    """One candidate's means over the OOD datasets, and its paired difference from the best."""

    candidate: Candidate
    auroc: Interval
    difference: Interval
    p_value: float
    p_corrected: float
    tied: bool
    fpr: dict[str, Interval]


@dataclass(frozen=True)
class HeldOut:
    """How the candidate that is best on the other OOD datasets does on this one."""

    dataset: str
    chosen: Candidate
    auroc: float
    best: Candidate
    best_auroc: float
    held: bool
    """Whether the chosen one is tied with this dataset's own best."""


@dataclass(frozen=True)
class Ranking:
    """The candidates of runs that saw the same samples, best first."""

    runs: list[str]
    datasets: list[str]
    standings: list[Standing]
    held_out: list[HeldOut]

    def title(self, candidate: Candidate) -> str:
        """A candidate in words, with its member, and with its run if there are several."""
        member = candidate.series.member
        title = f"{candidate.label}, member {member}" if member else candidate.label
        return f"{candidate.run}: {title}" if len(self.runs) > 1 else title

    @property
    def tied(self) -> list[Standing]:
        return [each for each in self.standings if each.tied]

    @property
    def cheapest(self) -> Standing:
        """Of those tied with the best, the fastest; by members where a time is missing."""
        timed = all(each.candidate.seconds_per_image for each in self.tied)
        return min(
            self.tied,
            key=lambda each: (timed and each.candidate.seconds_per_image) or each.candidate.members,
        )


@dataclass(frozen=True)
class Comparison:
    """One ranking for each group of paired runs."""

    rankings: list[Ranking]
    notes: list[str]


def compare(
    runs: Sequence[RunResults],
    datasets: Sequence[str] = (),
    scores: Sequence[str] = (),
    members: Sequence[int] | None = _FIRST_MEMBER,
    with_fprs: bool = True,
) -> Comparison:
    """Rank the ensembles' scores and those of some `members` (None for all) by mean AUROC."""
    pairings, notes = pair_runs(runs, datasets)
    known = dict.fromkeys(score for run in runs for score in run.labels)
    for score in scores:
        if score not in known:
            raise unknown("score", score, known)
    most = max(len(run.record.members) for run in runs)
    if beyond := [member for member in members or () if not 1 <= member <= max(most, 1)]:
        raise UserError(f"There is no member {beyond[0]}. Members count from 1 to {most}.")
    rankings = []
    for pairing in pairings:
        candidates, left_out = _candidates(pairing, scores, members)
        notes += left_out
        rankings.append(_rank(pairing, candidates, with_fprs))
        first = pairing.runs[0]
        notes += noise_alone(first.datasets[name] for name in pairing.datasets[first.name])
    if any(len(pairing.runs) > 1 for pairing in pairings):
        notes.append(
            "The tests are of these trained networks. They don't show that one way of training "
            "beats another, which takes repeated runs."
        )
    return Comparison(rankings, notes)


def is_quick(runs: Sequence[RunResults], scores: Sequence[str] = ()) -> bool:
    """Whether the paired tests of some scores, or of all, take at most a few seconds."""
    values = sum(
        run.datasets[name].samples * len(scores or run.labels)
        for run in runs
        for name in run.named("id", "ood")
    )
    return values <= MOST_VALUES


def keep_paired_tests(store: Store, name: str) -> None:
    """Do the slow part of a run's own comparison now, so that its reports read no samples.

    That only saves time, so a folder that cannot be written to is no error.
    """
    run = RunResults(store, name)
    with suppress(OSError):
        try:
            if is_quick([run]):
                [pairing], _ = pair_runs([run])
                candidates, _ = _candidates(pairing, (), _FIRST_MEMBER)
                _paired(pairing, candidates).keep()
        except UserError:  # it cannot be compared yet, which its report will say
            delete(kept_path(store.files, name))
        finally:
            forget()


def _candidates(
    pairing: Pairing, scores: Sequence[str], members: Sequence[int] | None
) -> tuple[list[Candidate], list[str]]:
    """Those that every dataset has, and notes on the rest."""
    candidates, notes = [], []
    for run in pairing.runs:
        names = [ID, *pairing.datasets[run.name]]
        notes += _check(run, names)
        wanted = _wanted(run, scores, members)
        whole = [each for each in wanted if all(run.has(name, each) for name in names)]
        if not whole:
            raise UserError(
                f"The run {run.name!r} has none of the chosen scores on all of "
                f"{listed(names)}. Choose other scores, members or datasets."
            )
        if lacking := dict.fromkeys(each.score for each in wanted if each not in whole):
            notes.append(f"Left out: {listed(lacking)} of {run.name!r}, which some sets lack.")
        candidates += [_candidate(run, series) for series in whole]
    return candidates, notes


def _check(run: RunResults, names: list[str]) -> list[str]:
    notes = []
    smallest = min(names, key=lambda name: run.counts[name].groups)
    if (groups := run.counts[smallest].groups) < 2:
        what = "sample" if run.counts[smallest].counted == 1 else "group of related images"
        raise UserError(
            f"{smallest!r} of {run.name!r} has one {what}, which gives no interval. "
            "Score more, or compare on other datasets."
        )
    if groups < FEW_SAMPLES:
        notes.append(
            f"{smallest!r} of {run.name!r} has only {groups} independent samples: "
            "the intervals and p-values are rough."
        )
    scored, members = min(run.datasets[name].members for name in names), len(run.record.members)
    if scored < members and run.record.method != "imported-scores":
        raise UserError(
            f"Only {scored} of the {members} members of {run.name!r} have been scored. "
            f"`{adding(run.record)}` adds the others."
        )
    return notes


def _wanted(run: RunResults, scores: Sequence[str], members: Sequence[int] | None) -> list[Series]:
    found = [
        series
        for series in run.store.series(run.name)
        if (not scores or series.score in scores)
        and (series.member is None or members is None or series.member in members)
    ]
    if len(run.record.members) > 1 or run.record.method == "imported-scores":
        return found
    # An ensemble of one repeats its member's scores under other names.
    singles = {series.score for series in found if series.member}
    return [each for each in found if each.member or run.member_score(each.score) not in singles]


def _candidate(run: RunResults, series: Series) -> Candidate:
    used = [each for each in run.record.members if series.member in (None, each.member)]
    times = [each.seconds_per_image for each in used if each.seconds_per_image is not None]
    seconds = sum(times) if times and len(times) == len(used) else None
    return Candidate(
        run.name,
        series,
        run.labels[series.score],
        max(1, len(used)),
        seconds,
        len(run.record.members) == 1,
    )


def _paired(pairing: Pairing, candidates: list[Candidate]) -> PairedScores:
    return PairedScores(pairing, [(each.run, each.series) for each in candidates])


def _rank(pairing: Pairing, candidates: list[Candidate], with_fprs: bool) -> Ranking:
    paired = _paired(pairing, candidates)
    tests = paired.tests()
    standings = [
        Standing(
            candidates[place["index"]],
            Interval(*place["auroc"]),
            Interval(*place["difference"]),
            place["p_value"],
            place["p_corrected"],
            place["tied"],
            _fprs(paired, place["index"]) if with_fprs else {},
        )
        for place in tests["places"]
    ]
    held_out = [
        HeldOut(
            pairing.names[position],
            candidates[row["chosen"]],
            row["auroc"],
            candidates[row["best"]],
            row["best_auroc"],
            row["held"],
        )
        for position, row in enumerate(tests["left_out"])
    ]
    return Ranking([run.name for run in pairing.runs], pairing.names, standings, held_out)


def _fprs(paired: PairedScores, index: int) -> dict[str, Interval]:
    from store.stats.bootstrap import fpr_intervals

    on_id, *on_ood = paired.ranked[index]
    return {
        name: Interval(statistics.fmean(getattr(m, name) for m in paired.metrics[index]), *ends)
        for name, ends in fpr_intervals(on_id, on_ood).items()
    }
