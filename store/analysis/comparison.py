"""Ranking of scores within and across runs, with paired significance tests.

`compare` groups the runs that scored the same samples (`Pairing`), tests their scores against each
other (`PairedScores`), and returns a `Ranking` for each group.

The tests of a single run are cached in a file, so that `report` reads no samples and need not
import NumPy, which would add a quarter to its time. A damaged or stale cache is ignored.
"""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults, clear_score_cache
from store.analysis.summary import only_noise_notes
from store.db.files import (
    DamagedFileError,
    Files,
    delete,
    key,
    raise_as_damaged,
    read_json,
    write_json,
)
from store.db.reader import Store
from store.display import add_data_command
from store.errors import UserError, comma_list, unknown
from store.records import ID, Metrics, Role, Series

if TYPE_CHECKING:
    from store.stats.significance import PairedTests, Ranked


_REQUIRED_ROLES: tuple[Role, ...] = ("id", "ood")


_CACHE_VERSION = 1
"""Version of the cache file. Raise it when the layout or the statistics change."""


FEW_SAMPLES = 50
MOST_VALUES = 10_000_000
"""Above this many score values in total, `report` leaves the paired tests to `compare`."""

_FIRST_MEMBER = (1,)


@dataclass(frozen=True)
class Pairing:
    """Runs with the same ID samples, and the OOD datasets that all of them have."""

    runs: list[RunResults]
    datasets: dict[str, list[str]]
    """Each run's own names for those datasets, in matching order."""

    @property
    def names(self) -> list[str]:
        """The datasets as the first run names them."""
        return self.datasets[self.runs[0].name]


class PairedScores:
    """The (run, series) pairs to compare on the datasets of a `Pairing`, loaded lazily."""

    def __init__(self, pairing: Pairing, chosen: Sequence[tuple[str, Series]]) -> None:
        self._pairing, self._chosen = pairing, chosen
        self._runs = {run.name: run for run in pairing.runs}
        self._path = _cache_path(pairing.runs[0].store.files, pairing.runs[0].name)
        stored = {run.name: run.store.metrics(run.name) for run in pairing.runs}
        self.metrics: list[list[Metrics]] = [
            [stored[run][name, series] for name in pairing.datasets[run]] for run, series in chosen
        ]
        """Each series' stored metrics on each OOD dataset."""

    @cached_property
    def ranked(self) -> "list[list[Ranked]]":
        """Each series' sorted scores: on the ID dataset, then on each OOD dataset."""
        import numpy as np

        from store.stats.groups import effective_size
        from store.stats.significance import Ranked

        # A sample that one run leaves out is left out of all, to keep the tests paired.
        rows: dict[tuple[str, str], Any] = {}
        sizes = []
        for names in zip(*map(self._datasets, self._runs), strict=True):
            own = list(zip(self._runs.values(), names, strict=True))
            shared = reduce(np.intersect1d, [run.samples(name) for run, name in own])
            rows |= {(run.name, name): run.samples(name).searchsorted(shared) for run, name in own}
            sizes.append(min(effective_size(run.groups(n)[rows[run.name, n]]) for run, n in own))
        found = []
        for run, series in self._chosen:
            values = self._runs[run].values(series, self._datasets(run))
            paired = [each[rows[run, name]] for name, each in values.items()]
            found.append(list(map(Ranked, paired, sizes)))
        return found

    def tests(self) -> "PairedTests":
        """Rank the series by mean AUROC and test each against the best. Uses the cache."""
        return self._cached() or self._computed()

    def save(self) -> None:
        """Write the tests to the cache file, unless it is up to date."""
        if not self._cached():
            write_json(self._path, {"key": self._key(), "tests": self._computed()})

    def _datasets(self, run: str) -> list[str]:
        return [ID, *self._pairing.datasets[run]]

    def _computed(self) -> "PairedTests":
        from store.stats.significance import paired_aurocs, paired_tests

        on_id, *on_ood = map(list, zip(*self.ranked, strict=True))
        return paired_tests(*paired_aurocs(on_id, on_ood))

    def _cached(self) -> "PairedTests | None":
        with suppress(DamagedFileError, OSError), raise_as_damaged(self._path):
            kept = read_json(self._path)
            if kept["key"] == self._key():
                tests: PairedTests = kept["tests"]
                return tests
        return None

    def _key(self) -> str:
        """Return the cache key: a hash of the samples, the score settings and the AUROCs."""
        datasets = [
            (run.datasets[name].fingerprint, run.datasets[name].recipe)
            for run in self._pairing.runs
            for name in self._datasets(run.name)
        ]
        aurocs = [(m.auroc, m.auroc_low, m.auroc_high) for own in self.metrics for m in own]
        return key(_CACHE_VERSION, self._chosen, datasets, aurocs)


class Interval(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Candidate:
    """A score in a ranking, with its inference cost."""

    run: str
    series: Series
    label: str
    members: int
    seconds_per_image: float | None
    """Measured forward-pass time of its members, without computing the score."""
    is_alone: bool = False
    """Whether its run has only one member."""


@dataclass(frozen=True)
class Standing:
    """A row of a ranking: a candidate's mean metrics, and its paired difference from the best."""

    candidate: Candidate
    auroc: Interval
    difference: Interval
    p_value: float
    p_corrected: float
    tied: bool
    fpr: dict[str, Interval]


@dataclass(frozen=True)
class HeldOut:
    """Leave-one-dataset-out check: how the best score on the other OOD sets does on this one."""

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
        """Return a candidate's label, with its member, and its run if there are several."""
        member = candidate.series.member
        title = f"{candidate.label}, member {member}" if member else candidate.label
        return f"{candidate.run}: {title}" if len(self.runs) > 1 else title

    @property
    def tied(self) -> list[Standing]:
        return [each for each in self.standings if each.tied]

    @property
    def cheapest(self) -> Standing:
        """The fastest candidate tied with the best or, without timings, the fewest members."""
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
    pairings, notes = _pair_runs(runs, datasets)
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
        notes += only_noise_notes(first.datasets[name] for name in pairing.datasets[first.name])
    if any(len(pairing.runs) > 1 for pairing in pairings):
        notes.append(
            "The tests compare these particular networks. To compare training methods, run an "
            "experiment with several seeds."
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


def cache_paired_tests(store: Store, name: str) -> None:
    """Precompute and cache a run's paired tests, so that its reports read no samples.

    That only saves time, so a folder that cannot be written to is no error.
    """
    run = RunResults(store, name)
    with suppress(OSError):
        try:
            if is_quick([run]):
                [pairing], _ = _pair_runs([run])
                candidates, _ = _candidates(pairing, (), _FIRST_MEMBER)
                _paired(pairing, candidates).save()
        except UserError:
            # The run cannot be compared yet. Its report will say why.
            delete(_cache_path(store.files, name))
        finally:
            clear_score_cache()


def _pair_runs(
    runs: Sequence[RunResults], datasets: Sequence[str] = ()
) -> tuple[list[Pairing], list[str]]:
    """Group the runs that scored the same samples. Also return notes on what was not paired."""
    ood_sets = _ood_sets(runs, datasets)
    groups: list[list[RunResults]] = []
    notes = []

    def shared(group: list[RunResults]) -> list[str]:
        first, *others = (ood_sets[run.name] for run in group)
        return [key for key in first if all(key in other for other in others)]

    for run in runs:
        alike = [group for group in groups if _id_fingerprint(group[0]) == _id_fingerprint(run)]
        if home := next((group for group in alike if shared([*group, run])), None):
            home.append(run)
            continue
        if groups:
            notes.append(_unpaired_note(run, (alike or groups)[0], bool(alike)))
        groups.append([run])
    pairings = []
    for group in groups:
        keys = shared(group)
        names = {run.name: [ood_sets[run.name][key] for key in keys] for run in group}
        pairings.append(Pairing(group, names))
        for run in group:
            for name in run.named("ood"):
                key = run.datasets[name].fingerprint
                if name in names[run.name] or (datasets and name not in datasets):
                    continue
                why = "not every run has scored the same samples"
                if run.counts[name].groups < 2:
                    why = "it is one group of related images, which gives no interval"
                elif key in keys:
                    why = f"it has the same samples as {ood_sets[run.name][key]!r}"
                notes.append(f"Left out: {name!r} of {run.name!r}, since {why}.")
    return pairings, notes


def _id_fingerprint(run: RunResults) -> str:
    return run.datasets[ID].fingerprint


def _ood_sets(runs: Sequence[RunResults], wanted: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each run, the names of its chosen OOD datasets by their fingerprints."""
    for run in runs:
        if ID not in run.datasets or not run.named("ood"):
            missing = [role for role in _REQUIRED_ROLES if not run.named(role)]
            lack = "needs an ID and an OOD dataset to be compared"
            raise UserError(missing_data_message(run, lack, *missing))
    every = [run.datasets[name] for run in runs for name in run.named("ood")]
    known = dict.fromkeys(each.dataset for each in every)
    for name in wanted:
        if name not in known:
            raise unknown("OOD dataset", name, known)
    keys = {each.fingerprint for each in every if each.dataset in wanted}
    if not wanted:
        own = [(run.datasets[n], run.counts[n]) for run in runs for n in run.named("ood")]
        keys = {
            each.fingerprint for each, counts in own if counts.groups > 1 or counts.counted == 1
        }
        keys = keys or {each.fingerprint for each in every}
    found: dict[str, dict[str, str]] = {run.name: {} for run in runs}
    for run in runs:
        for name in sorted(run.named("ood"), key=lambda name: name not in wanted):
            if (key := run.datasets[name].fingerprint) in keys:
                found[run.name].setdefault(key, name)
        if not found[run.name]:
            raise UserError(f"The run {run.name!r} has none of {comma_list(wanted)}. Leave it out.")
    return found


def _unpaired_note(run: RunResults, others: list[RunResults], same_id: bool) -> str:
    why = "their ID samples differ, or are in another order"
    if same_id:
        why = "they have no OOD dataset of the same samples"
    remedy = "Score both on the same sources to pair them."
    if any(each.record.method.startswith("imported") for each in (run, *others)):
        why, remedy = "imported results don't show which images they came from", ""
    return (
        f"{run.name!r} is not paired with {comma_list(repr(each.name) for each in others)}: {why}. "
        f"It is ranked separately, and no difference between them is tested. {remedy}"
    ).strip()


def _cache_path(files: Files, run: str) -> Path:
    """Return the path of a run's cached paired tests."""
    return files.run_folder(run) / "paired_tests.json"


def _candidates(
    pairing: Pairing, scores: Sequence[str], members: Sequence[int] | None
) -> tuple[list[Candidate], list[str]]:
    """Return the selected scores that every dataset has, and notes on those left out."""
    candidates, notes = [], []
    for run in pairing.runs:
        names = [ID, *pairing.datasets[run.name]]
        notes += _check_comparable(run, names)
        wanted = _selected_series(run, scores, members)
        whole = [each for each in wanted if all(run.has(name, each) for name in names)]
        if not whole:
            raise UserError(
                f"The run {run.name!r} has none of the chosen scores on all of "
                f"{comma_list(names)}. Choose other scores, members or datasets."
            )
        if lacking := dict.fromkeys(each.score for each in wanted if each not in whole):
            notes.append(f"Left out: {comma_list(lacking)} of {run.name!r}, which some sets lack.")
        candidates += [_candidate(run, series) for series in whole]
    return candidates, notes


def _check_comparable(run: RunResults, names: list[str]) -> list[str]:
    notes = []
    smallest = min(names, key=lambda name: run.counts[name].groups)
    if (groups := run.counts[smallest].groups) < 2:
        what = "sample" if run.counts[smallest].counted == 1 else "group of related images"
        raise UserError(
            f"{smallest!r} of {run.name!r} has one {what}, which gives no interval. Score more "
            "images, or compare on other datasets."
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
            f"`{add_data_command(run.record)}` adds the others."
        )
    return notes


def _selected_series(
    run: RunResults, scores: Sequence[str], members: Sequence[int] | None
) -> list[Series]:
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
    from store.stats.significance import fpr_intervals

    on_id, *on_ood = paired.ranked[index]
    return {
        name: Interval(statistics.fmean(getattr(m, name) for m in paired.metrics[index]), *ends)
        for name, ends in fpr_intervals(on_id, on_ood).items()
    }
