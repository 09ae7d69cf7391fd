"""A run's rows of a public view, as a DataFrame."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np

from store.db import schema
from store.db.reader import Store
from store.errors import UserError, unknown

if TYPE_CHECKING:
    import pandas as pd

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


def view_frame(store: Store, view: str, run: str, narrowing: Mapping[str, Any]) -> "pd.DataFrame":
    """The rows whose columns have the given values: one value or several, with None for NULL."""
    store.run_id(run)
    place = f"_store.{view}" if view in store.displaced_views else view
    conditions = [f"run = {schema.literal(run)}"]
    with schema.naming_damage(store.files.database), store.cursor() as cursor:
        columns = cursor.sql(f"FROM {place}").columns
        values: list[Any] = []
        for column, given in narrowing.items():
            if column not in columns:
                raise unknown(f"column of {view}", column, columns)
            wanted = _wanted(column, given)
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


def _wanted(column: str, given: Any) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    values = list(given) if several else [given]
    values = [each.item() if isinstance(each, np.generic) else each for each in values]
    if several and column == "members" and all(isinstance(each, int) for each in values):
        return [sorted(values)]  # one subset, not several values
    return values


def _check_known(store: Store, run: str, column: str, wanted: list[Any]) -> None:
    """A misspelt name would otherwise give an empty table, and a mean of NaN."""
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
