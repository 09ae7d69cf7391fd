"""`RunResults`, the cached view of one run that every analysis starts from."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from store.analysis.summary import Summary, is_tie, repeated_scores, skipped_note, summarise
from store.db.confinement import literal
from store.db.reader import Store
from store.records import ID, NO_LABEL, Level, Role, SampleCounts, Series

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from store.stats.groups import Groups
    from store.stats.metrics import Values


_Vectors = dict[str, dict[int | None, "Values"]]


_IN_NATS = ("entropy", "avg_entropy", "ens_entropy", "mutual_information")


class RunResults:
    """A run's datasets, scores and per-sample results, with caching. Thread-safe.

    Per-sample arrays omit the samples that are excluded from statistics. `samples` gives the
    indices of those that remain.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.record = store.run(name)
        self.datasets = {each.dataset: each for each in store.datasets(name)}
        self.corrupted = {n: e.corruption for n, e in self.datasets.items() if e.corruption}
        """The corrupted copies of `id`, which are shown only where they are asked for."""
        self.info = {each.score: each for each in store.score_info(name)}
        """Each score's description, including the scores that were left out."""
        self.labels = store.score_labels(name)
        """The display name of each score that has values, in display order."""
        self.keys: dict[str, int] = {}
        """Each dataset's key in the store's private tables."""
        self._counted: dict[str, tuple[NDArray[np.int64], Groups]] = {}
        self._classes: dict[str, NDArray[np.int32]] = {}
        self._predictions: dict[tuple[str, int | None], NDArray[np.int32]] = {}
        self._series: dict[str, set[Series]] = {dataset: set() for dataset in self.datasets}
        self._members: dict[str, set[int | None]] = {score: set() for score in self.labels}
        for dataset, key, score, member in store.rows(
            "SELECT dataset, dataset_id, score, member FROM _store.datasets_data "
            f"LEFT JOIN _store.series_data USING (dataset_id) WHERE run_id = {store.run_id(name)}"
        ):
            self.keys[dataset] = key
            if score is not None:
                self._series[dataset].add(Series(score, member))
                self._members[score].add(member)

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.store, self.name)

    @cached_property
    def counts(self) -> dict[str, SampleCounts]:
        return self.store.sample_counts(self.name)

    @cached_property
    def skipped_note(self) -> str | None:
        return skipped_note(self.store, self.name)

    def samples(self, dataset: str) -> "NDArray[np.int64]":
        """Return the indices of the counted samples, ascending."""
        return self._sampling(dataset)[0]

    def groups(self, dataset: str) -> "Groups":
        """Return the group index of each counted sample."""
        return self._sampling(dataset)[1]

    def _sampling(self, dataset: str) -> "tuple[NDArray[np.int64], Groups]":
        from store.stats.groups import renumbered

        if dataset not in self._counted:
            sampling = self.store.sampling(self.name, dataset)
            [samples], groups = sampling.counted.nonzero(), sampling.groups
            self._counted[dataset] = (
                samples,
                renumbered(groups[samples]) if sampling.left_out else groups,
            )
        return self._counted[dataset]

    def counted(self, dataset: str, column: "NDArray[Any]") -> "NDArray[Any]":
        """Drop the excluded samples from an array with one value per sample."""
        return column[self.samples(dataset)] if self.counts[dataset].left_out else column

    @cached_property
    def ranked_scores(self) -> list[str]:
        """All scores: the ensemble's, then the members', each by mean AUROC. `repeats` are last."""
        rows = self.store.rows(
            "SELECT score, count(DISTINCT dataset_id), avg(auroc) FROM _store.metrics_data "
            f"WHERE {self.among(self.datasets)} GROUP BY score"
        )
        # A mean over only some datasets may be of the easy ones, so it ranks after a full one.
        rank = {score: (-datasets, -round(auroc, 12)) for score, datasets, auroc in rows}
        return sorted(
            self.labels,
            key=lambda s: (s in self.repeats, not self.of_ensemble(s), rank.get(s, (0, 0))),
        )

    @cached_property
    def repeats(self) -> dict[str, str]:
        """In a one-member run, maps each ensemble score to the member score that it equals."""
        return repeated_scores(self.record, self.info.values(), self.labels)

    def shown_as(self, score: str) -> str:
        """Return the score to show in place of one of `repeats`, or else the score itself."""
        return self.repeats.get(score, score)

    def of_ensemble(self, score: str) -> bool:
        """Whether the ensemble as a whole has this score."""
        return None in self._members.get(score, ())

    def members(self, score: str) -> list[int]:
        """The members that have a score on any dataset."""
        return sorted(each for each in self._members.get(score, ()) if each is not None)

    def member_score(self, score: str) -> str | None:
        """Return a score's single-member counterpart, if the run has it."""
        if self.members(score):
            return score
        name = self.info[score].member_score if score in self.info else None
        return name if name and self.members(name) else None

    def level(self, score: str) -> Level:
        """Return a score's level: per member, averaged over members, or of the whole ensemble."""
        return self.info[score].level

    def averaged(self, score: str) -> str | None:
        """Return the member score behind an average: "energy" for "avg_energy". Else None."""
        info = self.info.get(score)
        return info.member_score if info and info.level == "average" else None

    def average_of(self, score: str) -> str | None:
        """The average of a member score, if the run has it."""
        return next((name for name in self.labels if self.averaged(name) == score), None)

    def is_constant(self, series: Series) -> bool:
        """Whether a series varies only by rounding, over the ID and all OOD datasets."""
        return series in self._constant

    @cached_property
    def _constant(self) -> set[Series]:
        rows = self.store.rows(
            "SELECT score, member, min(auroc_low), max(auroc_high) FROM _store.metrics_data "
            f"WHERE {self.among(self.datasets)} GROUP BY score, member"
        )
        return {Series(score, member) for score, member, low, high in rows if is_tie(low, high)}

    def has(self, dataset: str, *series: Series) -> bool:
        """Whether a dataset has all of these series."""
        return dataset in self._series and self._series[dataset].issuperset(series)

    def named(self, *roles: Role, having: Iterable[Series] = ()) -> list[str]:
        """List the datasets with these roles (default: any) and series, without corrupted ones."""
        needed = list(having)
        return [
            name
            for name, each in self.datasets.items()
            if (not roles or each.role in roles)
            and self.has(name, *needed)
            and name not in self.corrupted
        ]

    def among(self, datasets: Iterable[str]) -> str:
        """Return a SQL condition that selects the rows of these datasets."""
        keys = sorted(self.keys[name] for name in datasets)
        if not keys:
            return "false"
        # The range lets DuckDB skip other runs' blocks by their minimum and maximum.
        within = f"dataset_id BETWEEN {keys[0]} AND {keys[-1]}"
        if keys[-1] - keys[0] < len(set(keys)):
            return within
        return f"{within} AND dataset_id IN ({', '.join(map(str, keys))})"

    def values(self, series: Series, datasets: Iterable[str]) -> dict[str, "Values"]:
        """Return a series' read-only values in sample order, for each dataset that has it."""
        import numpy as np

        names = tuple(name for name in datasets if self.has(name, series))
        member = "IS NULL" if series.member is None else f"= {series.member}"
        found = _read(self, names, f"score = {literal(series.score)} AND member {member}")
        values = {name: found[name][series.member] for name in names}
        if self.is_constant(series):
            # Make the values exactly equal, as the stored metrics do, so rounding isn't ranked.
            value = self.store.scores(self.name, ID, *series)[0]
            compared = self.named("id", "ood", having=[series])
            values |= {n: np.full(len(v), value) for n, v in values.items() if n in compared}
        return values

    def member_values(self, score: str, datasets: Iterable[str]) -> dict[str, dict[int, "Values"]]:
        """Each member's values of a score, by dataset."""
        names = tuple(datasets)
        found = _read(self, names, f"score = {literal(score)} AND member IS NOT NULL")
        return {
            name: {m: found[name][m] for m in self.members(score) if m in found[name]}
            for name in names
        }

    def classes(self, dataset: str = ID) -> "NDArray[np.int32] | None":
        """Each sample's class, with `NO_LABEL` where unknown; None if no sample has one."""
        if dataset not in self._classes:
            self._classes[dataset] = self.counted(dataset, self.store.labels(self.name, dataset))
        labels = self._classes[dataset]
        return labels.copy() if (labels != NO_LABEL).any() else None

    def predictions(self, member: int | None, dataset: str = ID) -> "NDArray[np.int32] | None":
        """Each sample's predicted class; None where only scores were imported."""
        if (dataset, member) not in self._predictions:
            every = self.store.predictions(self.name, dataset, member)
            self._predictions[dataset, member] = (
                self.counted(dataset, every) if len(every) else every
            )
        found = self._predictions[dataset, member]
        return found.copy() if len(found) else None

    def class_name(self, index: int) -> str:
        names = self.record.class_names
        return names[index] if 0 <= index < len(names) else f"class {index}"


def run_list(store: Store) -> list[tuple[str, str, str | None, str, int, int, int]]:
    """List each run's name, method, architectures, date, and member, class and dataset counts."""
    return store.rows(
        "SELECT run, method, archs, strftime(created_at, '%Y-%m-%d %H:%M'), coalesce(members, 0), "
        "len(class_names), (SELECT count(*) FROM _store.datasets_data d WHERE d.run_id = r.run_id) "
        "FROM _store.runs_data r LEFT JOIN (SELECT run_id, count(*) AS members, "
        "string_agg(DISTINCT arch, ', ' ORDER BY arch) AS archs FROM _store.members_data "
        "GROUP BY run_id) USING (run_id) ORDER BY run_id"
    )


def dataset_names(store: Store) -> list[str]:
    """Every dataset's name but id and calibration, oldest first and corrupted last."""
    rows = store.rows(
        "SELECT dataset FROM _store.datasets_data WHERE role NOT IN ('id', 'calibration') "
        "GROUP BY dataset ORDER BY bool_and(starts_with(source, 'corrupt:')), min(dataset_id)"
    )
    return [name for (name,) in rows]


def score_names(store: Store) -> list[str]:
    """The name of every score in the store, oldest first."""
    rows = store.rows(
        "SELECT score FROM _store.series_data GROUP BY score "
        "ORDER BY min(dataset_id::BIGINT * 1000000 + position)"
    )
    return [name for (name,) in rows]


def score_families(store: Store) -> dict[str, str]:
    """Map every score, oldest first, to the member score that it averages, or else to itself."""
    averages = dict(
        store.rows("SELECT score, member_score FROM _store.score_info_data WHERE level = 'average'")
    )
    return {name: averages.get(name, name) for name in score_names(store)}


def clear_score_cache() -> None:
    """Drop the cached scores, and with them any reference to a replaced store."""
    _score_cache.cache_clear()


def score_title(run: RunResults, score: str) -> str:
    """Return a score's label, with "(single)" for a member score."""
    return run.labels[score] + ("" if run.of_ensemble(score) else " (single)")


def series_title(run: RunResults, series: Series) -> str:
    """Return a score's label, with the member's number for a member score."""
    return run.labels[series.score] + (f", member {series.member}" if series.member else "")


def axis_title(run: RunResults, series: Series) -> str:
    """Return `series_title`, with the unit if the score has one."""
    in_nats = series.score in _IN_NATS and run.record.method != "imported-scores"
    return series_title(run, series) + (" (nats)" if in_nats else "")


@lru_cache(maxsize=12)
def _score_cache(run: RunResults, where: str) -> _Vectors:
    """Return the mutable cache for one run and score. Only the most recent few are kept."""
    return {}


def _read(run: RunResults, datasets: Sequence[str], where: str) -> _Vectors:
    held = _score_cache(run, where)
    if missing := [name for name in datasets if name not in held]:
        held.update(_query(run, missing, where))
    return held


def _query(run: RunResults, datasets: Sequence[str], where: str) -> _Vectors:
    """Load many score vectors in one query, which costs little more than loading one."""
    import numpy as np

    found = run.store.arrays(
        "SELECT dataset_id, coalesce(member, 0) AS member, sample, value "
        f"FROM _store.scores_data WHERE {run.among(datasets)} AND {where}"
    )
    if not _in_order(found):
        order = np.lexsort((found["sample"], found["member"], found["dataset_id"]))
        found = {name: column[order] for name, column in found.items()}
    names = {run.keys[name]: name for name in datasets}
    values = found["value"]
    values.flags.writeable = False
    vectors: _Vectors = {name: {} for name in datasets}
    for start in np.flatnonzero(found["sample"] == 0):
        name = names[found["dataset_id"][start]]
        member = int(found["member"][start]) or None
        vectors[name][member] = run.counted(
            name, values[start : start + run.datasets[name].samples]
        )
    return vectors


def _in_order(found: Mapping[str, "NDArray[Any]"]) -> bool:
    """Whether each vector's rows are contiguous and in sample order."""
    sample, key, member = found["sample"], found["dataset_id"], found["member"]
    follows = (sample[1:] == sample[:-1] + 1) & (key[1:] == key[:-1]) & (member[1:] == member[:-1])
    return bool((sample[:1] == 0).all() and (follows | (sample[1:] == 0)).all())
