"""Running the user's own SQL, which reaches the store and the files that it names.

The store's own views get no further, since they may be someone else's.
"""

import glob
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb

from store.db import schema
from store.db.instances import Instance, open_in_memory
from store.db.reader import Store
from store.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

Rows = Iterator[tuple[Any, ...]]

_NAME = re.compile(r"""'((?:[^']|'')+)'|"([^"]+)"|(\w+(?:\.\w+)+)|''""")
"""What may be a file's name: a string, a quoted name, or a bare one such as labels.csv."""
_PATTERN = re.compile(r"[*?[].*\.\w+$")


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
    files, folders = _named_in(query)

    def start(database: Path) -> Instance:
        return Instance(database, open_in_memory([database, *files], folders, Path(spill)))

    try:
        with (
            tempfile.TemporaryDirectory() as spill,
            closing(schema.attach(store.attached, start)[0]) as instance,
        ):
            cursor = schema.without_progress_bar(instance.connection)
            if not cursor.extract_statements(query):
                raise UserError("The query is empty. Try: SELECT * FROM metrics LIMIT 5")
            yield cursor.execute(query)
    except duckdb.Error as error:
        if "read-only" in str(error):
            remedy = "`sql` only reads: keep tables of your own with a DuckDB client."
        elif schema.breaks_confinement(error):
            remedy = (
                "`sql` reaches only the store and the local files that the query itself names, "
                "since a store's views may be someone else's. For more, use a DuckDB client."
            )
        else:
            remedy = "SHOW TABLES lists the views, and DESCRIBE NAME a view's columns."
        raise UserError(f"{error}\n{remedy}") from error


def _named_in(query: str) -> tuple[list[str], list[str]]:
    """The files that a query may read or write, and the new folders that it may write."""
    names = {"".join(each).replace("''", "'") for each in _NAME.findall(query)} - {""}
    files, folders = list(names), []
    for name in names:
        path = os.path.expanduser(name)  # noqa: PTH111  pathlib's raises for any text after a ~
        if _PATTERN.search(name):
            files += glob.glob(path, recursive=True)  # noqa: PTH207
        elif not os.path.lexists(path):
            folders.append(name)
        elif (file := Path(path)).is_file():
            # COPY replaces a file by way of this one.
            files.append(str(file.with_name(f"tmp_{file.name}")))
    return files, folders
