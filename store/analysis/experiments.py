"""Each method's mean ± standard error over an experiment's repeats (Wang & Aitchison, Table 1)."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from store.analysis.summary import Column, ood_columns
from store.db.confinement import literal
from store.db.files import key
from store.db.reader import Store
from store.display import METRICS, average_name
from store.errors import UserError, comma_list, unknown
from store.records import ID, Dataset, RunRecord, Series, tuned_settings
from store.wording import FILE, command

TOTAL = "ens_entropy"
PARTS = {
    TOTAL: "Total uncertainty",
    "avg_entropy": "Aleatoric part",
    "mutual_information": "Epistemic part",
}


@dataclass(frozen=True)
class Estimate:
    """A mean over repeated runs, and its standard error if there are several."""

    mean: float
    error: float | None


@dataclass(frozen=True)
class Arm:
    """The runs of one method, which differ only in their seed."""

    name: str
    method: str
    runs: list[str]
    accuracy: Estimate | None
    metrics: dict[tuple[str, Column, str], Estimate]
    """By score, column and metric. Absent if a run lacks it, or only some runs tuned it."""
    nats: dict[tuple[str, str], Estimate]
    """The mean of each part of the uncertainty over a dataset, by score and dataset."""


@dataclass(frozen=True)
class Experiment:
    """The results of an experiment, by method."""

    name: str
    columns: list[Column]
    datasets: list[str]
    arms: list[Arm]

    def estimates(self, arm: Arm, score: str, metric: str) -> dict[int, Estimate]:
        """Return an arm's estimates, by column index."""
        found = (arm.metrics.get((score, column, metric)) for column in self.columns)
        return {place: each for place, each in enumerate(found) if each}

    def best(self, score: str, column: Column, metric: str) -> float | None:
        found = [arm.metrics.get((score, column, metric)) for arm in self.arms]
        pick = max if METRICS[metric].higher_is_better else min
        return pick((each.mean for each in found if each), default=None)


def experiment_names(store: Store) -> list[str]:
    """The experiments that have a scored run."""
    return list(dict.fromkeys(row[0] for row in _scored_runs(store)))


def summarise_experiment(store: Store, name: str) -> Experiment:
    """Build an `Experiment` from the stored metrics of its runs."""
    runs: dict[tuple[str, str], list[str]] = {}
    for experiment, arm, method, run in _scored_runs(store):
        if experiment == name:
            runs.setdefault((arm, method), []).append(run)
    if not runs:
        remedy = f"`{command('experiment', FILE)}` runs one."
        raise unknown("experiment", name, experiment_names(store), remedy)
    records = [store.run(run) for own in runs.values() for run in own]
    stored = [(run, each) for run in records for each in _counted_datasets(store, run)]
    tuned_on = {each.dataset for _, each in stored if each.role == "validation"}
    stored = [(run, each) for run, each in stored if each.dataset not in tuned_on]
    _refuse_stale(name, stored)
    datasets = {each.dataset: each for _, each in stored}
    columns = ood_columns(list(datasets.values()))
    arms = []
    for (arm, method), own in runs.items():
        groups = _group_repeats(store, own)
        for group in groups:
            seeds = comma_list(store.run(run).settings.seed for run in group)
            title = arm if len(groups) == 1 else f"{arm} (as set for seed {seeds})"
            arms.append(_arm(store, title, method, group, columns))
    return Experiment(name, columns, list(datasets), arms)


def _mean_over_repeats(values: Sequence[float]) -> Estimate:
    """Return the mean and its standard error."""
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return Estimate(statistics.fmean(values), error)


def _scored_runs(store: Store) -> list[tuple[str, str, str, str]]:
    return store.rows(
        "SELECT experiment, arm, method, run FROM _store.runs_data r WHERE experiment IS NOT NULL "
        "AND EXISTS (FROM _store.datasets_data d WHERE d.run_id = r.run_id) ORDER BY run_id"
    )


def _counted_datasets(store: Store, run: RunRecord) -> list[Dataset]:
    """Return a run's datasets, except corrupted copies and those not in the experiment's file."""
    unlisted = run.findings.unlisted
    return [e for e in store.datasets(run.run) if not e.corruption and e.dataset not in unlisted]


def _refuse_stale(experiment: str, stored: Sequence[tuple[RunRecord, Dataset]]) -> None:
    """Refuse results from before a run got more members, or before a dataset's images changed."""
    if behind := dict.fromkeys(run.run for run, e in stored if e.members < len(run.members)):
        commands = " and ".join(f"`{command('score', run)}`" for run in behind)
        raise UserError(
            f"The results of {comma_list(behind)} were computed before members were added, so they "
            f"do not represent their method in {experiment!r}. Update them with {commands}."
        )
    first: dict[tuple[Any, str], tuple[RunRecord, Dataset]] = {}
    for run, dataset in stored:
        other, theirs = first.setdefault((run.settings.seed, dataset.dataset), (run, dataset))
        if theirs.fingerprint != dataset.fingerprint:
            again = command("experiment", FILE, overwrite=theirs.source != dataset.source or None)
            raise UserError(
                f"{other.run} and {run.run} were scored on different images as "
                f"{dataset.dataset!r}, so they cannot be compared. Replace that dataset with the "
                f"one in the experiment's file: `{again}`."
            )


def _group_repeats(store: Store, runs: list[str]) -> list[list[str]]:
    """Group an arm's runs by their settings, which differ if only some seeds were rerun."""
    groups: list[tuple[dict[Any, Any], list[str]]] = []
    for run in runs:
        facts = _shared_by_repeats(store, store.run(run))
        for known, group in groups:
            if all(known.get(name, value) == value for name, value in facts.items()):
                known |= facts
                group.append(run)
                break
        else:
            groups.append((facts, [run]))
    return [group for _, group in groups]


def _shared_by_repeats(store: Store, run: RunRecord) -> dict[Any, Any]:
    """Return the settings and data that two runs must share to be pooled as repeats."""
    facts: dict[Any, Any] = {
        "training": _training_of_repeats(run),
        "parent's arm": (run.settings.init or "").rpartition("/")[0],
    }
    ancestor, seen = run, {run.run}
    while (name := ancestor.settings.init) and name in store.run_names() and name not in seen:
        inputs, ancestor = ancestor.findings.inputs, store.run(name)
        digests = [member.digest for member in ancestor.members]
        if not inputs or all(key(digests[: n + 1]) != inputs.init for n in range(len(digests))):
            facts["ancestor", len(seen)] = "replaced since"
            break
        facts["ancestor", len(seen)] = _training_of_repeats(ancestor)
        seen.add(name)
    # A score or a setting that only some runs have does not keep them apart.
    scoring, tuned = run.scoring, tuned_settings(run)
    facts["scoring"] = replace(scoring, versions={}, values={}, pinned={}, subsets=())
    facts |= {("setting", name): v for name, v in scoring.values.items() if name not in tuned}
    facts |= {("version", score): version for score, version in scoring.versions.items()}
    return facts | {("dataset", e.dataset): e.fingerprint for e in _counted_datasets(store, run)}


def _training_of_repeats(run: RunRecord) -> tuple[object, ...]:
    """Return what repeats of a training must share. Their seeds and `init` runs may differ."""
    settings, found = run.settings, run.findings
    return (
        {name: v for name, v in settings.hyperparameters.items() if name not in found.at_default},
        (settings.members, settings.chains, found.bfloat16),
        found.inputs and replace(found.inputs, init=None),
    )


def _partly_tuned(runs: list[RunRecord]) -> set[str]:
    """Return the scores with a setting that differs between runs because only some tuned it."""
    in_all = set.intersection(*(set(tuned_settings(run)) for run in runs))
    return {
        average_name(score)
        for run in runs
        for score, settings in run.fitting.tuned.items()
        for name in settings.keys() - in_all
        if len({each.scoring.values.get(name) for each in runs}) > 1
    }


def _arm(store: Store, name: str, method: str, runs: list[str], columns: list[Column]) -> Arm:
    stored = [store.metrics(run) for run in runs]
    mixed = _partly_tuned([store.run(run) for run in runs])
    scores = [s for s, member in store.series(runs[0]) if member is None and s not in mixed]
    metrics = {}
    for score, column in product(scores, columns):
        cells = [(dataset, Series(score)) for dataset in column.datasets]
        if not all(cell in run for run in stored for cell in cells):
            continue
        for metric in METRICS:
            metrics[score, column, metric] = _mean_over_repeats(
                [statistics.fmean(getattr(run[cell], metric) for cell in cells) for run in stored]
            )
    chosen = f"run IN ({', '.join(map(literal, runs))}) AND member IS NULL"
    errors = store.rows(f"SELECT error FROM classification WHERE {chosen} AND dataset = '{ID}'")
    accuracy = (
        _mean_over_repeats([1 - error for (error,) in errors]) if len(errors) == len(runs) else None
    )
    means = store.rows(
        "SELECT score, dataset, list(mean) FROM (SELECT score, dataset, run, avg(value) AS mean "
        f"FROM scores WHERE {chosen} AND score IN {tuple(PARTS)} GROUP BY ALL) GROUP BY ALL"
    )
    nats = {
        (s, dataset): _mean_over_repeats(each)
        for s, dataset, each in means
        if len(each) == len(runs)
    }
    return Arm(name, method, runs, accuracy, metrics, nats)
