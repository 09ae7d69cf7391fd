"""The steps from each older format of the store to the next. A released step never changes."""

import shutil
import tempfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from duckdb import DuckDBPyConnection

from store.db import schema
from store.db.confinement import open_writable
from store.db.migrations import format_2, format_3

MIGRATIONS: dict[int, Callable[[DuckDBPyConnection, Path], None]] = {
    1: format_2.upgrade,
    2: format_3.upgrade,
}
"""For each older format, the step to the next one. It drops the views that its format had."""


def migrate(connection: DuckDBPyConnection, root: Path) -> None:
    """Bring a writable copy of a store to the current format. It only reads its folder `root`."""
    [(version,)] = connection.execute("SELECT format FROM _store.meta").fetchall()
    if version == schema.FORMAT:
        return
    for step in range(version, schema.FORMAT):
        MIGRATIONS[step](connection, root)
    schema.create_views(connection)
    connection.execute(f"UPDATE _store.meta SET format = {schema.FORMAT}")


def migrated_copy(database: Path, root: Path, version: object) -> Path:
    """Return the path of a temporary migrated copy of a store, cached per file `version`."""
    return Path(_copy(database, root, version).name, "migrated.duckdb")


@lru_cache(maxsize=2)
def _copy(database: Path, root: Path, version: object) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    copy = shutil.copyfile(database, Path(folder.name, "migrated.duckdb"))
    with open_writable(copy) as connection:
        migrate(connection, root)
    return folder
