"""Read-only SQL for users: ad-hoc queries, views as DataFrames, and example queries.

A query can reach the store and the files that its own text names, and nothing else. That also
confines the store's views, which may come from an untrusted source.
"""

import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import duckdb

from store.db import schema
from store.db.confinement import Instance, literal, open_in_memory
from store.db.reader import Store
from store.errors import UserError, unknown
from store.records import Series

if TYPE_CHECKING:
    import pandas as pd


Rows = Iterator[tuple[Any, ...]]

_NAME = re.compile(r"""'((?:[^']|'')+)'|"([^"]+)"|(\w+(?:\.\w+)+)|''""")
"""Matches possible file names: a string, a quoted identifier, or a bare labels.csv."""
_PATTERN = re.compile(r"[*?[].*\.\w+$")


_SORTED_BY = (
    "dataset",
    "score",
    "size",
    "members",
    "member",
    "chain",
    "epoch",
    "class",
    "sample",
    "key",
)


@contextmanager
def open_for_query(path: Path, query: str) -> Iterator[Store]:
    """Open a store for one query of the user's, which may also reach the files that it names."""
    files, folders = _paths_named_in(query)

    def start(database: Path) -> Instance:
        return Instance(database, open_in_memory([database, *files], folders, Path(spill)))

    with tempfile.TemporaryDirectory() as spill, Store.open(path, start) as store:
        yield store


@contextmanager
def run_query(store: Store, query: str) -> Iterator[tuple[list[str], Rows]]:
    """Run a read-only query. Yield its column names and an iterator over its rows."""
    with _executed(store, query) as cursor:
        names = [column[0] for column in cursor.description or ()]
        batches = iter(lambda: cursor.fetchmany(4096), [])
        # The first rows come before any output, so that most errors leave stdout empty.
        first = next(batches, []) if names else []
        yield names, chain(first, chain.from_iterable(batches))


def query_frame(store: Store, query: str) -> "pd.DataFrame":
    """Run a read-only query and return the result as a DataFrame."""
    with _executed(store, query) as cursor:
        return cursor.df()


def view_frame(store: Store, view: str, run: str, narrowing: Mapping[str, Any]) -> "pd.DataFrame":
    """Return one run's rows of a public view as a DataFrame.

    `narrowing` filters by column. Each value is a single value or a list, and None matches NULL.
    """
    store.run_id(run)
    place = f"_store.{view}" if view in store.displaced_views else view
    conditions = [f"run = {literal(run)}"]
    with schema.translating_errors(store.files.database), store.cursor() as cursor:
        columns = cursor.sql(f"FROM {place}").columns
        values: list[Any] = []
        for column, given in narrowing.items():
            if column not in columns:
                raise unknown(f"column of {view}", column, columns)
            wanted = _filter_values(column, given)
            _check_known(store, run, column, wanted)
            tests = [f'"{column}" IS NOT DISTINCT FROM ?'] * len(wanted)
            conditions.append(f"({' OR '.join(tests) or 'false'})")
            values += wanted
        order = ", ".join(f'"{name}"' for name in _SORTED_BY if name in columns) or "run"
        query = f"FROM {place} WHERE {' AND '.join(conditions)} ORDER BY {order}"
        try:
            return cursor.execute(query, values).df()
        except (duckdb.ConversionException, duckdb.BinderException) as error:
            raise UserError(f"Cannot narrow {view} by {dict(narrowing)}: {error}") from error


class Field(NamedTuple):
    """A column of a view."""

    name: str
    kind: str
    meaning: str


def view_columns(store: Store) -> dict[str, list[Field]]:
    """Return the columns of each public view, and of each table that the user added."""
    found: dict[str, list[Field]] = {}
    for view, name, kind, meaning in store.rows(
        "SELECT table_name, column_name, data_type, comment FROM duckdb_columns() "
        "WHERE database_name = current_database() AND schema_name = 'main' AND NOT internal "
        "ORDER BY table_name, column_index"
    ):
        found.setdefault(view, []).append(Field(name, kind, meaning or ""))
    return found


def example_queries(run: str, dataset: str, series: Series) -> dict[str, str]:
    """Return example queries by title, for one run, OOD dataset and score."""
    of_run, of_dataset, score = map(literal, (run, dataset, series.score))
    member = "member IS NULL" if series.member is None else f"member = {series.member}"
    of_member = "" if series.member is None else f", of_member := {series.member}"
    return {
        "Scores ranked by mean AUROC": f"""\
SELECT score, member IS NULL AS ensemble, avg(auroc) AS auroc,
       avg(fpr95_id_pos) AS fpr95_id_pos, avg(fpr95_ood_pos) AS fpr95_ood_pos
FROM metrics
WHERE run = {of_run}
GROUP BY ALL
ORDER BY auroc DESC""",
        "Quantiles of a score in each dataset": f"""\
SELECT dataset, count(*) AS samples, quantile_cont(value, 0.05) AS q05,
       median(value) AS median, quantile_cont(value, 0.95) AS q95
FROM counted_scores
WHERE run = {of_run} AND score = {score} AND {member}
GROUP BY dataset
ORDER BY median""",
        "The most OOD-looking ID images": f"""\
SELECT sample, source, label, value
FROM scores JOIN samples USING (run, dataset, sample)
WHERE run = {of_run} AND dataset = 'id' AND score = {score} AND {member}
ORDER BY value DESC
LIMIT 50""",
        "Images that the members disagree on": f"""\
SELECT dataset, sample, count(DISTINCT prediction) AS classes,
       list(prediction ORDER BY member) AS predictions
FROM predictions
WHERE run = {of_run} AND dataset IN ('id', {of_dataset}) AND member IS NOT NULL
GROUP BY dataset, sample
ORDER BY classes DESC, dataset, sample
LIMIT 50""",
        "AUROC by ensemble size": f"""\
SELECT score, size, avg(auroc) AS mean, min(auroc) AS lowest, max(auroc) AS highest
FROM ablation
WHERE run = {of_run} AND dataset = {of_dataset}
GROUP BY score, size
ORDER BY score, size""",
        "A whole ROC curve": f"FROM roc_points({of_run}, {of_dataset}, {score}{of_member})",
        "Counts at a threshold": f"FROM threshold_counts({of_run}, {score}, 0.5{of_member})",
    }


@contextmanager
def _executed(store: Store, query: str) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with store.cursor() as cursor:
            if not cursor.extract_statements(query):
                raise UserError("The query is empty. Try: SELECT * FROM metrics LIMIT 5")
            yield cursor.execute(query)
    except duckdb.Error as error:
        if "read-only" in str(error):
            remedy = "`sql` only reads: keep tables of your own with a DuckDB client."
        elif schema.is_confinement_error(error):
            remedy = (
                "`sql` reaches only the store and the local files that the query itself names, "
                "since a store's views may be someone else's. For more, use a DuckDB client."
            )
        else:
            remedy = "SHOW TABLES lists the views, and DESCRIBE NAME a view's columns."
        raise UserError(f"{error}\n{remedy}") from error


def _paths_named_in(query: str) -> tuple[list[str], list[str]]:
    """Return the files that a query may read or write, and the new folders that it may create."""
    names = {"".join(each).replace("''", "'") for each in _NAME.findall(query)} - {""}
    files, folders = list(names), []
    for name in names:
        path = os.path.expanduser(name)  # noqa: PTH111  pathlib's raises for any text after a ~
        if _PATTERN.search(name):
            files += glob.glob(path, recursive=True)  # noqa: PTH207
        elif not os.path.lexists(path):
            folders.append(name)
        elif (file := Path(path)).is_file():
            # DuckDB's COPY writes to this temporary file when it overwrites an existing one.
            files.append(str(file.with_name(f"tmp_{file.name}")))
    return files, folders


def _filter_values(column: str, given: Any) -> list[Any]:
    import numpy as np  # not at the top, to keep the `sql` command's start quick

    several = isinstance(given, Iterable) and not isinstance(given, str)
    values = list(given) if several else [given]
    values = [each.item() if isinstance(each, np.generic) else each for each in values]
    if several and column == "members" and all(isinstance(each, int) for each in values):
        return [sorted(values)]  # one subset, not several values
    return values


def _check_known(store: Store, run: str, column: str, wanted: list[Any]) -> None:
    """Reject unknown datasets, scores and members, which would silently give an empty table."""
    for value in wanted:
        if column == "dataset":
            store.dataset_id(run, str(value))
        elif column == "score":
            known = [info.score for info in store.score_info(run)]
            if value not in known and value not in store.score_labels(run):
                raise unknown("score", str(value), known)
        elif column == "member" and value is not None:
            count = len(store.run(run).members)
            if value not in range(1, count + 1):
                raise UserError(
                    f"{run!r} has no member {value!r}. Name one from 1 to {count}, or None for "
                    "the ensemble."
                )
