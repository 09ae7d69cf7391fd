"""Reading a store. A `Store` is a snapshot: open another to see what was published since."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from duckdb import DuckDBPyConnection

from store.db import schema
from store.db.auto_settings import split_folder
from store.db.confinement import Instance, literal
from store.db.files import Files
from store.db.migrations import migrated_copy
from store.db.schema import VIEW_COMMENTS
from store.errors import UserError, unknown
from store.records import (
    NO_LABEL,
    Classification,
    Dataset,
    Epoch,
    Member,
    Metrics,
    RunRecord,
    SampleCounts,
    ScoreInfo,
    SeenSet,
    Series,
)
from store.run_config import config_from_json, scoring_from_json
from store.wording import command, option

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from store.stats.groups import Sampling


class _DatasetRow(NamedTuple):
    dataset_id: int
    values: list[Any]
    """The fields of its `Dataset`."""


class Store:
    """Typed queries over one version of a store. Thread-safe.

    Names are looked up in Python and only integer keys and quoted literals reach the SQL:
    binding a parameter makes DuckDB import pandas, which would double a report's time.
    """

    def __init__(self, connection: DuckDBPyConnection, files: Files) -> None:
        self._connection = connection
        self._instance: Instance | None = None
        self._idle: list[DuckDBPyConnection] = []
        self.files = files
        self.attached = files.database
        """The file that is read: the store's own, or a migrated copy of it."""
        [(self._catalog,)] = connection.execute("SELECT current_database()").fetchall()

    @classmethod
    def open(cls, path: Path, start: Callable[[Path], Instance] = Instance) -> Self:
        """Open a store read-only. One of an older format is read through a migrated copy.

        `start` provides the DuckDB instance that the file is attached to.
        """
        files = Files(path)
        if not files.database.exists() and (files.root / "runs").is_dir():
            raise UserError(
                f"There is no store at {path}, only its folder {files.root.name}. Put the file "
                "back. Or repeat the commands that made its runs, which use the folder's finished "
                "work again."
            )
        if not files.database.exists():
            raise UserError(
                f"There is no store at {path}. Give another {option('db')}, or make one with "
                f"`{command('demo')}`, `train` or `register`."
            )
        seen, readable = schema.file_version(files.database), files.database
        instance, found = schema.attach(readable, start)
        if found < schema.FORMAT:
            instance.close()
            with schema.translating_errors(files.database):
                readable = migrated_copy(files.database, files.root, seen)
            instance, _ = schema.attach(readable, start)
        store = cls(instance.connection, files)
        store.attached, store._instance = readable, instance
        return store

    def close(self) -> None:
        (self._instance or self._connection).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close()
        if error and (
            schema.is_corruption_error(error) or schema.is_corruption_error(error.__cause__)
        ):
            raise schema.DamagedStoreError(self.files.database) from error

    def cursor(self) -> DuckDBPyConnection:
        """Return a new cursor for one thread: a shared connection mixes up concurrent results."""
        cursor = schema.without_progress_bar(self._connection.cursor())
        return cursor.execute(f'USE "{self._catalog}"')

    @contextmanager
    def _borrowed(self) -> Iterator[DuckDBPyConnection]:
        """Borrow a cursor from the pool: creating one takes as long as a small query."""
        try:
            cursor = self._idle.pop()
        except IndexError:
            cursor = self.cursor()
        with ExitStack() as closing, schema.translating_errors(self.files.database):
            yield closing.enter_context(cursor)
            closing.pop_all()
            self._idle.append(cursor)

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        with self._borrowed() as cursor:
            return cursor.execute(query).fetchall()

    def arrays(self, query: str) -> "dict[str, NDArray[Any]]":
        with self._borrowed() as cursor:
            return dict(cursor.execute(query).fetchnumpy())

    @cached_property
    def _catalogue(self) -> dict[str, tuple[int, dict[str, _DatasetRow]]]:
        """Each run's run_id and its datasets' rows, in one query, since nearly all need them."""
        runs: dict[str, tuple[int, dict[str, _DatasetRow]]] = {}
        for run, run_id, dataset_id, *values in self.rows(
            f"SELECT run, run_id, dataset_id, {_columns(Dataset)} FROM _store.runs_data "
            "LEFT JOIN _store.datasets_data USING (run_id) ORDER BY run_id, "
            "list_position(['id', 'calibration', 'ood', 'shift'], role), dataset_id"
        ):
            _, datasets = runs.setdefault(run, (run_id, {}))
            if dataset_id is not None:
                datasets[values[0]] = _DatasetRow(dataset_id, values)
        return runs

    @cached_property
    def displaced_views(self) -> list[str]:
        """The public views that are in `_store` because a user's table already had their name."""
        rows = self.rows(
            "SELECT view_name FROM duckdb_views() "
            "WHERE database_name = current_database() AND schema_name = '_store'"
        )
        return [name for (name,) in rows if name in VIEW_COMMENTS]

    def run_names(self) -> list[str]:
        return list(self._catalogue)

    def run_id(self, run: str) -> int:
        if run not in (runs := self._catalogue):
            raise unknown("run", run, runs, "" if runs else "The store has no runs.")
        return runs[run][0]

    def dataset_id(self, run: str, dataset: str) -> int:
        return self._dataset_row(run, dataset).dataset_id

    def _dataset_row(self, run: str, dataset: str) -> _DatasetRow:
        self.run_id(run)
        known = self._catalogue[run][1]
        if dataset not in known:
            raise unknown("dataset", dataset, known, "" if known else "The run has none yet.")
        return known[dataset]

    def run(self, run: str) -> RunRecord:
        where = f"WHERE run_id = {self.run_id(run)}"
        [(method, classes, config, scoring, experiment, arm, created_at)] = self.rows(
            "SELECT method, class_names, config, scoring, experiment, arm, created_at "
            f"FROM _store.runs_data {where}"
        )
        names = [field.name for field in fields(Member)]
        members = []
        for row in self.rows(
            f"SELECT {_columns(Member)} FROM _store.members_data {where} ORDER BY 1"
        ):
            values = dict(zip(names, row, strict=True))
            members.append(Member(**values | {"network": json.loads(values["network"])}))
        settings, findings = config_from_json(json.loads(config))
        scoring_settings, fitting = scoring_from_json(json.loads(scoring))
        if settings.data:
            settings = replace(settings, data=self._relocated(run, settings.data))
        if fit := fitting.fit:
            fitting = replace(fitting, fit=replace(fit, source=self._relocated(run, fit.source)))
        return RunRecord(
            run, method, classes, members, settings=settings, findings=findings,
            scoring=scoring_settings, fitting=fitting, experiment=experiment, arm=arm,
            created_at=created_at,
        )  # fmt: skip

    def _relocated(self, run: str, source: str) -> str:
        """Update a SOURCE that names a file in the store, which may have moved or been copied."""
        found = re.search(r"::only=(.*/(runs/\w+/split/[\w-]+\.json))(?=::|$)", source)
        found = found or re.match(r"(.*/(runs/\w+/split/[\w-]+\.sources))(?=::|$)", source)
        if not found:
            return source
        places = split_folder(self.files, run) / Path(found[2]).name, self.files.root / found[2]
        return source.replace(found[1], next((str(at) for at in places if at.exists()), found[1]))

    def runs(self) -> list[RunRecord]:
        return [self.run(name) for name in self.run_names()]

    def epochs(self, run: str) -> list[Epoch]:
        query = (
            f"SELECT {_columns(Epoch)} FROM _store.epochs_data WHERE run_id = {self.run_id(run)}"
        )
        return [Epoch(*row) for row in self.rows(f"{query} ORDER BY chain, epoch")]

    def datasets(self, run: str) -> list[Dataset]:
        """A run's datasets: id, calibration, the OOD and shift sets, then the rest as added."""
        self.run_id(run)
        return [self.dataset(run, name) for name in self._catalogue[run][1]]

    def dataset(self, run: str, dataset: str) -> Dataset:
        record = Dataset(*self._dataset_row(run, dataset).values)
        return replace(record, source=self._relocated(run, record.source))

    def series(self, run: str, dataset: str | None = None) -> list[Series]:
        """The score and member pairs of one dataset, or of any of the run's, in display order."""
        only = "" if dataset is None else f"AND dataset_id = {self.dataset_id(run, dataset)}"
        rows = self.rows(
            "SELECT score, member FROM _store.series_data "
            "JOIN _store.datasets_data USING (dataset_id) "
            f"WHERE run_id = {self.run_id(run)} {only} GROUP BY ALL ORDER BY max(position), 1, 2"
        )
        return [Series(*row) for row in rows]

    def score_info(self, run: str) -> list[ScoreInfo]:
        where = f"WHERE run_id = {self.run_id(run)} ORDER BY rowid"
        rows = self.rows(f"SELECT {_columns(ScoreInfo)} FROM _store.score_info_data {where}")
        return [ScoreInfo(*row) for row in rows]

    def score_labels(self, run: str) -> dict[str, str]:
        """Return the display label of each of the run's scores, in display order."""
        known = {info.score: info.label for info in self.score_info(run)}
        return {score: known.get(score, score) for score, _ in self.series(run)}

    def scores(
        self, run: str, dataset: str, score: str, member: int | None = None
    ) -> "NDArray[np.float64]":
        """One score of every sample, in sample order."""
        where = f"score = {literal(score)} AND {_is_member(member)}"
        values = self._vector("scores", "value", run, dataset, where)
        if not len(values):
            members = [each for name, each in self.series(run, dataset) if name == score]
            if not members:
                raise unknown("score", score, dict(self.series(run, dataset)))
            if members == [None]:
                raise UserError(f"{score!r} belongs to the ensemble, so it takes no member.")
            raise UserError(
                f"{score!r} is a score of single members. Name one from 1 to {len(members)}, "
                f"or take their average, 'avg_{score}'."
            )
        return values

    def all_scores(self, run: str, dataset: str) -> "NDArray[np.float64]":
        """Every score of a dataset: a row for each of its `series`, a column for each sample."""
        values = self.arrays(
            "SELECT value FROM _store.scores_data v JOIN _store.series_data s "
            "ON v.dataset_id = s.dataset_id AND v.score = s.score "
            "AND v.member IS NOT DISTINCT FROM s.member "
            f"WHERE v.dataset_id = {self.dataset_id(run, dataset)} ORDER BY position, sample"
        )["value"]
        return values.reshape(-1, self.dataset(run, dataset).samples)

    def predictions(self, run: str, dataset: str, member: int | None = None) -> "NDArray[np.int32]":
        """The predicted class of every sample; empty where only scores were imported."""
        return self._vector("predictions", "prediction", run, dataset, _is_member(member))

    def labels(self, run: str, dataset: str) -> "NDArray[np.int32]":
        """The class of every sample, with `NO_LABEL` where it is unknown."""
        return self._vector("samples", f"coalesce(label, {NO_LABEL})", run, dataset)

    def sources(self, run: str, dataset: str) -> Iterator[str]:
        """Yield each sample's source name, such as its file path, in sample order."""
        where = f"WHERE dataset_id = {self.dataset_id(run, dataset)} ORDER BY sample"
        with schema.translating_errors(self.files.database), self.cursor() as cursor:
            cursor.execute(f"SELECT source FROM _store.samples_data {where}")
            while rows := cursor.fetchmany(4096):
                yield from (source for (source,) in rows)

    def metadata(self, run: str, dataset: str) -> dict[str, list[str]]:
        """Return each metadata key's value for every sample, with "" where it is missing."""
        count = self.dataset(run, dataset).samples
        found: dict[str, list[str]] = {}
        for key, sample, value in self.rows(
            "SELECT key, sample, value FROM _store.metadata_data "
            f"WHERE dataset_id = {self.dataset_id(run, dataset)}"
        ):
            if key not in found:
                found[key] = [""] * count
            found[key][sample] = value
        return found

    def digests(self, run: str, dataset: str) -> "NDArray[np.uint64]":
        """The pixel hash of every sample; empty for imported results."""
        return self._vector("samples", "digest", run, dataset, "digest IS NOT NULL")

    def sampling(self, run: str, dataset: str) -> "Sampling":
        """A dataset's groups, and the samples that are left out of its statistics."""
        import numpy as np

        from store.stats.groups import Sampling, renumbered

        count = self.dataset(run, dataset).samples
        rows = self.rows(
            "SELECT sample, group_id, group_name, left_out FROM _store.sampling_data "
            f"WHERE dataset_id = {self.dataset_id(run, dataset)}"
        )
        if not rows:
            return Sampling.independent(count)
        groups, names = np.arange(count), [""] * count
        for sample, group, name, _ in rows:
            groups[sample], names[sample] = group, name or ""
        left_out = {sample: why for sample, _, _, why in rows if why}
        return Sampling(renumbered(groups), left_out, names if any(names) else None)

    def sample_counts(self, run: str) -> dict[str, SampleCounts]:
        """Return each dataset's number of counted samples, groups and excluded samples."""
        found = {
            each.dataset: SampleCounts(each.samples, each.samples, {})
            for each in self.datasets(run)
        }
        for dataset, why, samples, groups in self.rows(
            "SELECT dataset, left_out, count(*), count(DISTINCT group_id) "
            "FROM _store.sampling_data JOIN _store.datasets_data USING (dataset_id) "
            f"WHERE run_id = {self.run_id(run)} GROUP BY ALL ORDER BY ALL"
        ):
            counted, independent, left_out = found[dataset]
            if why:
                counted, groups, left_out = counted - samples, 0, left_out | {why: samples}
            found[dataset] = SampleCounts(counted, independent - samples + groups, left_out)
        return found

    def seen_sets(self, run: str) -> list[SeenSet]:
        """Return the sets of images that a run has learned from."""
        rows = self.rows(
            f"SELECT {', '.join(SeenSet._fields)} FROM _store.seen_sets_data "
            f"WHERE run_id = {self.run_id(run)} ORDER BY rowid"
        )
        sets = map(SeenSet._make, rows)
        return [
            each._replace(source=each.source and self._relocated(run, each.source)) for each in sets
        ]

    def seen_images(self, run: str, seen: SeenSet) -> "dict[str, NDArray[Any]]":
        """Return the digest, source and group_name of a set's images. Empty if they are unknown."""
        return self.arrays(
            "SELECT digest, coalesce(source, '') AS source, coalesce(group_name, '') AS group_name "
            f"FROM _store.seen_images_data WHERE run_id = {self.run_id(run)} "
            f"AND role = {literal(seen.role)} AND fingerprint = {literal(seen.fingerprint)} "
            "ORDER BY sample"
        )

    def _vector(
        self, table: str, column: str, run: str, dataset: str, where: str = "true"
    ) -> "NDArray[Any]":
        found = self.arrays(
            f"SELECT sample, {column} AS value FROM _store.{table}_data "
            f"WHERE dataset_id = {self.dataset_id(run, dataset)} AND {where}"
        )
        sample, value = found["sample"], found["value"]
        # Rows are stored in order, so this check is cheaper than ORDER BY and as safe.
        return value if (sample[1:] > sample[:-1]).all() else value[sample.argsort()]

    def metrics(self, run: str) -> dict[tuple[str, Series], Metrics]:
        """The metrics by OOD dataset and series."""
        rows = self.rows(
            f"SELECT dataset, score, member, {_columns(Metrics)} FROM _store.metrics_data "
            f"JOIN _store.datasets_data USING (dataset_id) WHERE run_id = {self.run_id(run)}"
        )
        return {(row[0], Series(*row[1:3])): Metrics(*row[3:]) for row in rows}

    def classification(self, run: str, dataset: str) -> list[Classification]:
        self.dataset_id(run, dataset)
        return self.classifications(run).get(dataset, [])

    def classifications(self, run: str) -> dict[str, list[Classification]]:
        """Return each labelled dataset's errors: the members', then the ensemble's."""
        found: dict[str, list[Classification]] = {}
        for dataset, *values in self.rows(
            f"SELECT dataset, {_columns(Classification)} FROM _store.classification_data "
            "JOIN (SELECT dataset_id, dataset, run_id FROM _store.datasets_data) "
            f"USING (dataset_id) WHERE run_id = {self.run_id(run)} ORDER BY member NULLS LAST"
        ):
            found.setdefault(dataset, []).append(Classification(*values))
        return found

    def skipped(self, run: str, dataset: str) -> list[tuple[str, str]]:
        where = f"WHERE dataset_id = {self.dataset_id(run, dataset)} ORDER BY rowid"
        return self.rows(f"SELECT source, reason FROM _store.skipped_data {where}")


def find_run(database: Path, run: str) -> RunRecord | None:
    """Return a run, or None if the run or the store does not exist yet."""
    if not Files(database).database.exists():
        return None
    with Store.open(database) as store:
        return store.run(run) if run in store.run_names() else None


def set_aside_if_damaged(files: Files) -> Path | None:
    """Rename a damaged database, and return its new path. Its folder stays, to be used again."""
    live = files.database
    if not live.exists() or _is_readable(live):
        return None
    with files.lock("publish"):
        # Check again under the lock: another process may have renamed it already.
        if not live.exists() or _is_readable(live):
            return None
        names = (f"{live.name}.damaged-{number}" for number in count(1))
        aside = next(path for path in map(live.with_name, names) if not path.exists())
        if (log := Path(f"{live}.wal")).exists():
            log.rename(f"{aside}.wal")
        return live.rename(aside)


def _columns(record: type[Any]) -> str:
    return ", ".join(field.name for field in fields(record))


def _is_member(member: int | None) -> str:
    return "member IS NULL" if member is None else f"member = {int(member)}"


def _is_readable(database: Path) -> bool:
    """Read every column of our tables, since DuckDB verifies a block only when it reads it."""
    try:
        with Store.open(database) as store:
            for (table,) in store.rows(
                "SELECT table_name FROM duckdb_tables() "
                "WHERE database_name = current_database() AND schema_name = '_store'"
            ):
                store.rows(f'SELECT max(hash(COLUMNS(*))) FROM _store."{table}"')
    except schema.DamagedStoreError:
        return False
    return True
