"""The rows of the `selective` view: for each labelled dataset, and each series with predictions."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection
from numpy.typing import NDArray

from store.db import schema
from store.db.evaluation import Row, only_rounding
from store.records import NO_LABEL, Series
from store.stats.metrics import Values
from store.stats.selective import selective_metrics


def selective_rows(
    key: int,
    labels: NDArray[Any],
    predictions: Mapping[int | None, NDArray[Any]],
    scores: Mapping[Series, Values],
    rounding: Mapping[Series, float],
) -> Iterator[Row]:
    """A member's score is judged by that member's mistakes, and the ensemble's by its own."""
    known = labels != NO_LABEL
    if not known.any():
        return
    wrong = {owner: (found != labels)[known] for owner, found in predictions.items()}
    for series, every in scores.items():
        if series.member not in wrong:
            continue
        values = np.asarray(every if known.all() else every[known], np.float64)
        if only_rounding(float(values.min()), float(values.max()), rounding.get(series, 0)):
            values = np.zeros(len(values))
        aurc, error_auroc = selective_metrics(values, wrong[series.member])
        yield {"dataset_id": key, **series._asdict(), "aurc": aurc, "error_auroc": error_auroc}


def fill_selective(connection: DuckDBPyConnection) -> None:
    """Work out the rows of a store of format 1, which kept none."""
    rows: list[Row] = []
    for key, samples, names in connection.execute(
        "SELECT dataset_id, samples, list(DISTINCT score) FROM _store.datasets_data "
        "JOIN _store.series_data USING (dataset_id) "
        "WHERE dataset_id IN (SELECT dataset_id FROM _store.classification_data) GROUP BY ALL"
    ).fetchall():
        own = f"WHERE dataset_id = {key}"
        labelled = f"0, sample, coalesce(label, {NO_LABEL}) FROM _store.samples_data {own}"
        labels = _by_member(connection, labelled, samples)[None]
        predicted = f"coalesce(member, 0), sample, prediction FROM _store.predictions_data {own}"
        predictions = _by_member(connection, predicted, samples)
        for name in names:
            scored = f"coalesce(member, 0), sample, value FROM _store.scores_data {own}"
            found = _by_member(connection, f"{scored} AND score = {schema.literal(name)}", samples)
            scores = {Series(name, member): values for member, values in found.items()}
            rows += selective_rows(key, labels, predictions, scores, {})
    if rows:
        connection.register("incoming", pa.Table.from_pylist(rows))
        connection.execute("INSERT INTO _store.selective_data BY NAME FROM incoming")
        connection.unregister("incoming")


def _by_member(
    connection: DuckDBPyConnection, selection: str, samples: int
) -> dict[int | None, NDArray[Any]]:
    """Each member's vector, from the columns member (0 for the ensemble), sample and value."""
    member, sample, value = map(
        np.asarray, connection.execute(f"SELECT {selection}").fetchnumpy().values()
    )
    counts = np.bincount(member)
    table = np.empty((len(counts), samples), value.dtype)
    table[member, sample] = value
    return {int(each) or None: table[each] for each in np.flatnonzero(counts)}
