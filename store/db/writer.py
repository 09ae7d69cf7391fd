"""Writing to a store. `publish` provides a `Writer` on a private copy of the database."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection
from numpy.typing import NDArray

from store.db.confinement import literal
from store.db.evaluation import evaluate, read_rounding, selective_rows
from store.db.files import Files
from store.db.reader import Store
from store.errors import UserError
from store.records import (
    ID,
    NO_LABEL,
    Dataset,
    DatasetRows,
    Epoch,
    Metadata,
    RunRecord,
    ScoreInfo,
    SeenSet,
    Series,
)
from store.run_config import to_json
from store.stats.groups import Sampling, first_samples, groups_of_names

_SEEN_TABLES = ("seen_sets", "seen_images")
_RUN_TABLES = ("members", "epochs", "score_info", *_SEEN_TABLES, "runs")
_DATASET_TABLES = (
    "predictions", "scores", "series", "classification", "selective", "metrics", "ablation",
    "sampling", "datasets",
)  # fmt: skip
_TABLES_KEPT_ON_RESCORE = (
    "thresholds",
    "class_thresholds",
    "samples",
    "skipped",
    "metadata",
    "map",
)
_FEW_BLOCKS = 256
"""64 MiB. In a smaller file, a checkpoint alone may leave a third of the blocks free."""
_BATCH = 1 << 17
_SAME_THRESHOLD = " AND ".join(
    f"c.{column} IS NOT DISTINCT FROM t.{column}"
    for column in ("dataset_id", "score", "member", "members")
)


class Writer(Store):
    """Edits a store. `finish` then computes the metrics that the edits made necessary."""

    def __init__(self, connection: DuckDBPyConnection, files: Files) -> None:
        super().__init__(connection, files)
        self._removed_scores = 0
        self._changed_runs: set[str] = set()

    def insert(self, table: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add rows to one of the small tables."""
        if rows:
            self._append(table, pa.Table.from_pylist(list(rows)))
        if table in ("runs", "datasets"):
            self._forget_catalogue()

    def put_run(self, run: RunRecord, epochs: Sequence[Epoch] | None = None) -> None:
        """Add a run, or update one while keeping its datasets (and its epochs, unless given)."""
        exists = run.run in self.run_names()
        run_id = self.run_id(run.run) if exists else self._next_id("runs", "run_id")
        self._delete(("runs", "members"), f"run_id = {run_id}")
        row = {
            "run_id": run_id,
            "run": run.run,
            "method": run.method,
            "class_names": list(run.class_names),
            "config": json.dumps(to_json(run.settings, run.findings)),
            "scoring": json.dumps(to_json(run.scoring, run.fitting)),
            "experiment": run.experiment,
            "arm": run.arm,
            "created_at": run.created_at,
        }
        members = [vars(each) | {"network": json.dumps(each.network)} for each in run.members]
        self.insert("runs", [row])
        self.insert("members", [member | {"run_id": run_id} for member in members])
        if epochs is not None:
            self._delete(["epochs"], f"run_id = {run_id}")
            self.insert("epochs", [asdict(epoch) | {"run_id": run_id} for epoch in epochs])

    def put_score_info(self, run: str, scores: Sequence[ScoreInfo]) -> None:
        run_id = self.run_id(run)
        self._delete(["score_info"], f"run_id = {run_id}")
        self.insert("score_info", [asdict(info) | {"run_id": run_id} for info in scores])

    def put_dataset(
        self, run: str, dataset: Dataset, rows: DatasetRows, sampling: Sampling | None = None
    ) -> None:
        """Add a dataset, or replace the one with the same name.

        Without `sampling`, all samples count, and groups are inferred from their names.
        """
        _check_rows(dataset, rows)
        if sampling is None:
            assert rows.samples is not None
            rows = replace(rows, samples=(batches := list(rows.samples)))
            groups = groups_of_names(
                [name for each in batches for name in each["source"].to_pylist()]
            )
            sampling = Sampling.independent(dataset.samples) if groups is None else Sampling(groups)
        if dataset.dataset in [each.dataset for each in self.datasets(run)]:
            key = self.dataset_id(run, dataset.dataset)
            self._drop_outdated_thresholds(run, dataset.dataset, rows, sampling)
            if self.dataset(run, dataset.dataset).fingerprint != dataset.fingerprint:
                self._delete(["map"], f"dataset_id = {key}")
            self._clear_dataset(run, dataset.dataset)
        else:
            key = self._next_id("datasets", "dataset_id")
        self._changed_runs.add(run)
        owner = {"dataset_id": key}
        self.insert("datasets", [asdict(dataset) | owner | {"run_id": self.run_id(run)}])
        # Validation data was used for tuning, so its accuracy is not reported.
        classification = () if dataset.role == "validation" else rows.classification
        self.insert("classification", [asdict(each) | owner for each in classification])
        series = [owner | each._asdict() | {"position": i} for i, each in enumerate(rows.scores)]
        self.insert("series", series)
        if rows.samples is not None:
            self._delete(("samples", "skipped", "metadata"), f"dataset_id = {key}")
            self._stream("metadata", key, _metadata_batches(rows.metadata))
            self._stream("samples", key, _with_sample_index(rows.samples, dataset.samples))
            self.insert("skipped", [owner | {"source": s, "reason": r} for s, r in rows.skipped])
        self._stream("sampling", key, _sampling_batches(sampling))
        self._stream("predictions", key, _prediction_batches(rows))
        self._stream("scores", key, _score_batches(rows))
        if classification:
            labels = np.where(sampling.counted, self.labels(run, dataset.dataset), NO_LABEL)
            rounding = read_rounding(self.files.root / dataset.subsets if dataset.subsets else None)
            found = selective_rows(key, labels, rows.predictions, rows.scores, rounding)
            self.insert("selective", list(found))

    def put_seen(self, run: str, seen: SeenSet, images: pa.Table | None) -> None:
        """Add a set that a run has learned from, with its images' digest, source and group_name."""
        run_id = self.run_id(run)
        self.insert("seen_sets", [seen._asdict() | {"run_id": run_id}])
        if images is not None:
            numbered = images.append_column("sample", pa.array(np.arange(len(images))))
            owner = f"{literal(seen.role)} AS role, {literal(seen.fingerprint)} AS fingerprint"
            self._append("seen_images", numbered, f"{run_id} AS run_id, {owner}, *")

    def remove_seen(self, run: str) -> None:
        self._delete(_SEEN_TABLES, f"run_id = {self.run_id(run)}")

    def put_map(self, run: str, places: Mapping[str, Mapping[str, NDArray[Any]]]) -> None:
        """Replace a run's map. `places` has the columns sample, x and y of some datasets."""
        for each in self.datasets(run):
            key = self.dataset_id(run, each.dataset)
            self._delete(["map"], f"dataset_id = {key}")
            if each.dataset in places:
                self._stream("map", key, [pa.record_batch(dict(places[each.dataset]))])

    def remove_threshold(self, row: int) -> None:
        """Remove the threshold with that rowid, and those of its classes."""
        self.rows(
            "DELETE FROM _store.class_thresholds_data c USING _store.thresholds_data t "
            f"WHERE t.rowid = {row} AND {_SAME_THRESHOLD}"
        )
        self._delete(["thresholds"], f"rowid = {row}")

    def remove_dataset(self, run: str, dataset: str) -> None:
        self._remove_datasets(run, [dataset])

    def remove_run(self, run: str) -> None:
        self._remove_datasets(run, [each.dataset for each in self.datasets(run)])
        self._delete(_RUN_TABLES, f"run_id = {self.run_id(run)}")
        self._changed_runs.discard(run)

    def _remove_datasets(self, run: str, datasets: Sequence[str]) -> None:
        for dataset in datasets:
            where = f"dataset_id = {self.dataset_id(run, dataset)}"
            [(count,)] = self.rows(f"DELETE FROM _store.scores_data WHERE {where}")
            self._removed_scores += count
            self._delete(_TABLES_KEPT_ON_RESCORE, where)
            self._clear_dataset(run, dataset)

    def worth_compacting(self) -> bool:
        """After a checkpoint: whether removals have left a third of the file unused.

        Compacting rewrites every row. Until then, later results fill the space.
        """
        if not self._removed_scores:
            return False
        [(kept,)] = self.rows("SELECT count(*) FROM _store.scores_data")
        [(free, blocks)] = self.rows(
            "SELECT free_blocks, total_blocks FROM pragma_database_size() "
            "WHERE database_name = current_database()"
        )
        return bool(2 * self._removed_scores >= kept or 3 * free >= blocks > _FEW_BLOCKS)

    def finish(self) -> None:
        """Compute the metrics that the edits left missing."""
        done = {key for (key,) in self.rows("SELECT DISTINCT dataset_id FROM _store.metrics_data")}
        for run in sorted(self._changed_runs):
            datasets = self.datasets(run)
            outliers = [each for each in datasets if each.role == "ood"]
            missing = [each for each in outliers if self.dataset_id(run, each.dataset) not in done]
            if missing and datasets[0].role == ID:
                metrics, ablation = evaluate(self, run, missing)
                self.insert("metrics", metrics)
                self.insert("ablation", ablation)
        self._changed_runs.clear()

    def _clear_dataset(self, run: str, dataset: str) -> None:
        self._delete(_DATASET_TABLES, f"dataset_id = {self.dataset_id(run, dataset)}")
        if dataset == ID:
            of_run = (
                f"SELECT dataset_id FROM _store.datasets_data WHERE run_id = {self.run_id(run)}"
            )
            self._delete(("metrics", "ablation"), f"dataset_id IN ({of_run})")

    def _drop_outdated_thresholds(
        self, run: str, dataset: str, rows: DatasetRows, sampling: Sampling
    ) -> None:
        """Delete the thresholds whose calibration samples, scores or predictions are changing."""

        def same_scores(series: Series) -> bool:
            return np.array_equal(self.scores(run, dataset, *series), rows.scores[series])

        def same_predictions(member: int | None) -> bool:
            old = self.predictions(run, dataset, member)
            return np.array_equal(old, rows.predictions.get(member, old[:0]))

        kept = {each for each in self.series(run, dataset) if each in rows.scores}
        if not self.sampling(run, dataset).counts_like(sampling):
            kept = set()
        averaged = {i.score: i.member_score for i in self.score_info(run) if i.level == "average"}
        for row, score, member, members, per_class in self.rows(
            "SELECT rowid, score, member, members, "
            f"EXISTS (FROM _store.class_thresholds_data c WHERE {_SAME_THRESHOLD}) "
            f"FROM _store.thresholds_data t WHERE dataset_id = {self.dataset_id(run, dataset)}"
        ):
            holds = (score, member) in kept and same_scores(Series(score, member))
            if members and (score, member) in kept and (score in averaged or not holds):
                # A subset's score is not stored, but follows from those of its own members.
                parts = [each for each in kept if each.member in members]
                if name := averaged.get(score):
                    parts = [each for each in parts if each.score == name]
                holds = {each.member for each in parts} == set(members) and all(
                    map(same_scores, parts)
                )
            if not holds or (per_class and not all(map(same_predictions, members or [member]))):
                self.remove_threshold(row)

    def _next_id(self, table: str, column: str) -> int:
        return int(
            self.rows(f"SELECT coalesce(max({column}), 0) + 1 FROM _store.{table}_data")[0][0]
        )

    def _delete(self, tables: Sequence[str], where: str) -> None:
        self.rows("; ".join(f"DELETE FROM _store.{table}_data WHERE {where}" for table in tables))
        if {"runs", "datasets"} & set(tables):
            self._forget_catalogue()

    def _forget_catalogue(self) -> None:
        vars(self).pop("_catalogue", None)

    def _stream(self, table: str, key: int, batches: Iterable[pa.RecordBatch]) -> None:
        """Insert batches in ordered chunks, to bound memory and let DuckDB skip row groups."""
        held: list[pa.RecordBatch] = []
        for batch in batches:
            held.append(batch)
            if sum(map(len, held)) >= 4 * _BATCH:
                self._append(table, pa.Table.from_batches(held), f"{key} AS dataset_id, *")
                held = []
        if held:
            self._append(table, pa.Table.from_batches(held), f"{key} AS dataset_id, *")

    def _append(self, table: str, rows: pa.Table, columns: str = "*") -> None:
        with self._borrowed() as cursor:
            cursor.register("incoming", rows)
            cursor.execute(
                f"INSERT INTO _store.{table}_data BY NAME SELECT {columns} FROM incoming"
            )
            cursor.unregister("incoming")


def _check_rows(dataset: Dataset, rows: DatasetRows) -> None:
    for values in (*rows.scores.values(), *rows.predictions.values()):
        if values.shape != (dataset.samples,):
            raise ValueError(f"{dataset.dataset!r} has {dataset.samples} samples: {values.shape}")
    for (score, member), values in rows.scores.items():
        if not (finite := np.isfinite(values)).all():
            sample, owner = int(finite.argmin()), f"member {member}" if member else "the ensemble"
            raise UserError(
                f"The score {score!r} of {owner} is {values[sample]} for sample {sample} of "
                f"{dataset.dataset!r}. Scores must be finite; nothing was stored."
            )


def _with_sample_index(
    batches: Iterable[pa.RecordBatch], expected: int
) -> Iterator[pa.RecordBatch]:
    start = 0
    for batch in batches:
        yield batch.append_column("sample", pa.array(np.arange(start, start + len(batch))))
        start += len(batch)
    if start != expected:
        raise ValueError(f"Expected {expected} samples, and got {start}.")


def _batches(member: int | None, **columns: NDArray[Any]) -> Iterator[pa.RecordBatch]:
    count = len(next(iter(columns.values())))
    for start in range(0, count, _BATCH):
        sample = np.arange(start, min(start + _BATCH, count), dtype=np.int32)
        owner = pa.repeat(pa.scalar(member, pa.int32()), len(sample))
        values = {name: column[start : start + _BATCH] for name, column in columns.items()}
        yield pa.record_batch({"member": owner, "sample": sample, **values})


def _metadata_batches(metadata: Metadata) -> Iterator[pa.RecordBatch]:
    for name, texts in metadata.items():
        known = {sample: text for sample, text in enumerate(texts) if text}
        if known:
            keys = pa.repeat(name, len(known))
            yield pa.record_batch({"key": keys, "sample": [*known], "value": [*known.values()]})


def _sampling_batches(sampling: Sampling) -> Iterator[pa.RecordBatch]:
    first = first_samples(sampling.groups)
    names = sampling.names or [""] * len(first)
    has_row = (np.bincount(first)[first] > 1) | ~sampling.counted | np.array(list(map(bool, names)))
    samples = np.flatnonzero(has_row).tolist()
    if samples:
        yield pa.record_batch(
            {
                "sample": samples,
                "group_id": first[has_row],
                "group_name": pa.array([names[each] or None for each in samples], pa.string()),
                "left_out": pa.array(map(sampling.left_out.get, samples), pa.string()),
            }
        )


def _prediction_batches(rows: DatasetRows) -> Iterator[pa.RecordBatch]:
    for member, prediction in rows.predictions.items():
        known = {"confidence": rows.confidences[member]} if rows.confidences else {}
        yield from _batches(member, prediction=prediction, **known)


def _score_batches(rows: DatasetRows) -> Iterator[pa.RecordBatch]:
    for (score, member), values in rows.scores.items():
        for batch in _batches(member, value=np.asarray(values, np.float64)):
            yield batch.append_column("score", pa.repeat(score, len(batch)))
