"""Running the user's own SQL, with the user's own rights."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import duckdb

from store.db.reader import Store
from store.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

Rows = Iterator[tuple[Any, ...]]


@contextmanager
def run_query(store: Store, query: str) -> Iterator[tuple[list[str], Rows]]:
    """A read-only query's column names, and its rows as they come."""
    with _executed(store, query) as cursor:
        names = [column[0] for column in cursor.description or ()]
        batches = iter(lambda: cursor.fetchmany(4096), [])
        # The first rows come before any output, so that most errors leave stdout empty.
        first = next(batches, []) if names else []
        yield names, chain(first, chain.from_iterable(batches))


def query_frame(store: Store, query: str) -> "pd.DataFrame":
    """A read-only query's whole result."""
    with _executed(store, query) as cursor:
        return cursor.df()


@contextmanager
def _executed(store: Store, query: str) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with store.users_cursor() as cursor:
            if not cursor.extract_statements(query):
                raise UserError("The query is empty. Try: SELECT * FROM metrics LIMIT 5")
            yield cursor.execute(query)
    except duckdb.Error as error:
        if "read-only" in str(error):
            remedy = "`sql` only reads: keep tables of your own with a DuckDB client."
        else:
            remedy = "SHOW TABLES lists the views, and DESCRIBE NAME a view's columns."
        raise UserError(f"{error}\n{remedy}") from error
