"""Which runs saw the very same samples, and so can be compared sample by sample."""

from collections.abc import Sequence
from dataclasses import dataclass

from store.analysis.gaps import next_step
from store.analysis.run_results import RunResults
from store.errors import UserError, listed, unknown
from store.records import ID, Role

_NEEDED: tuple[Role, ...] = ("id", "ood")


@dataclass(frozen=True)
class Pairing:
    """Runs with the same ID samples, and the OOD datasets that all of them have."""

    runs: list[RunResults]
    datasets: dict[str, list[str]]
    """Each run's own names for those datasets, in one order."""

    @property
    def names(self) -> list[str]:
        """The datasets as the first run names them."""
        return self.datasets[self.runs[0].name]


def pair_runs(
    runs: Sequence[RunResults], datasets: Sequence[str] = ()
) -> tuple[list[Pairing], list[str]]:
    """Groups of runs that pair on some `datasets`, or on any; and what kept others apart."""
    ood_sets = _ood_sets(runs, datasets)
    groups: list[list[RunResults]] = []
    notes = []

    def shared(group: list[RunResults]) -> list[str]:
        first, *others = (ood_sets[run.name] for run in group)
        return [key for key in first if all(key in other for other in others)]

    for run in runs:
        alike = [group for group in groups if _id_set(group[0]) == _id_set(run)]
        if home := next((group for group in alike if shared([*group, run])), None):
            home.append(run)
            continue
        if groups:
            notes.append(_apart(run, (alike or groups)[0], bool(alike)))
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


def _id_set(run: RunResults) -> str:
    return run.datasets[ID].fingerprint


def _ood_sets(runs: Sequence[RunResults], wanted: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each run, the names of its chosen OOD datasets by their fingerprints."""
    for run in runs:
        if ID not in run.datasets or not run.named("ood"):
            missing = [role for role in _NEEDED if not run.named(role)]
            lack = "needs an ID and an OOD dataset to be compared"
            raise UserError(next_step(run, lack, *missing))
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
            raise UserError(f"The run {run.name!r} has none of {listed(wanted)}. Leave it out.")
    return found


def _apart(run: RunResults, others: list[RunResults], same_id: bool) -> str:
    why = "their ID samples differ, or are in another order"
    if same_id:
        why = "they have no OOD dataset of the same samples"
    remedy = "Score both on the same sources to pair them."
    if any(each.record.method.startswith("imported") for each in (run, *others)):
        why, remedy = "imported results don't show which images they came from", ""
    return (
        f"{run.name!r} is not paired with {listed(repr(each.name) for each in others)}: {why}. "
        f"It is ranked apart, and no difference between them is tested. {remedy}"
    ).strip()
