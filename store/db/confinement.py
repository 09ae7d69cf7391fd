"""Safe opening of untrusted stores: confined DuckDB instances, and checks of a store's content.

A database holds views and macros, which run with the rights of whoever queries it. So every
instance is confined to the store's own file before it opens one. The `refuse_*` checks cover the
rest: definitions that would change what our own queries mean, and stored paths that Python would
follow out of the store's folder.
"""

import atexit
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection

from store.errors import UserError, comma_list, visible

Setting = str | bool | int | float | list[str]

_SETTINGS: dict[str, Setting] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "storage_compatibility_version": "v1.0.0",
}
_HARMLESS_SETTINGS = [
    "enable_progress_bar", "threads", "memory_limit", "TimeZone", "Calendar", "default_order",
    "default_null_order", "default_collation", "integer_division", "preserve_insertion_order",
    "explain_output",
]  # fmt: skip
# Without the lock, a view could switch on logging or profiling, which write files.
_CONFINED: dict[str, Setting] = {
    "enable_external_access": False,
    "allowed_configs": _HARMLESS_SETTINGS,
    "lock_configuration": True,
}
LOG_SUFFIXES = (".wal", ".wal.checkpoint", ".wal.recovery")
"""Suffixes of the write-ahead log files that DuckDB keeps beside a database."""

_MOST_IDLE = 2
_idle: dict[Path, DuckDBPyConnection] = {}


# Run before `USE store`, while the store's own macros cannot stand in for these functions.
_FOREIGN_DEFINITIONS = """
SELECT 'the view _store.' || view_name FROM duckdb_views()
WHERE database_name = 'store' AND lower(schema_name) = '_store'
  AND regexp_full_match(lower(view_name), 'meta|.*_data')
UNION ALL
SELECT 'an expression in _store.' || table_name FROM duckdb_tables()
WHERE database_name = 'store' AND lower(schema_name) = '_store'
  AND regexp_matches(sql, 'GENERATED ALWAYS|CHECK ?\\(')
UNION ALL
SELECT 'the trigger ' || trigger_name FROM duckdb_triggers()
WHERE database_name = 'store' AND lower(schema_name) = '_store'
UNION ALL
SELECT 'the macro ' || lower(function_name) || ', which hides a built-in function'
FROM duckdb_functions() WHERE database_name = 'system' OR lower(schema_name) IN ('main', '_store')
GROUP BY lower(function_name), function_type LIKE 'table%'
HAVING bool_or(database_name = 'store') AND bool_or(database_name = 'system')
"""


def open_writable(database: Path, **settings: Setting) -> DuckDBPyConnection:
    """Open a read-write connection that is confined to one database."""
    return duckdb.connect(database, config=_SETTINGS | settings | _CONFINED)


def open_in_memory(
    files: Iterable[Path | str], folders: Iterable[Path | str] = (), spill: Path | None = None
) -> DuckDBPyConnection:
    """Start an empty instance that can reach only `files`, `folders` and its `spill` folder."""
    connection = duckdb.connect(config=_SETTINGS | {"temp_directory": os.fspath(spill or "")})
    paths = [f"{file}{suffix}" for file in files for suffix in ("", *LOG_SUFFIXES)]
    return connection.execute(
        f"SET allowed_paths = {_list(paths)}; SET allowed_directories = {_list(folders)}; "
        f"SET allowed_configs = {_list(_HARMLESS_SETTINGS)}; "
        "SET enable_external_access = false; SET lock_configuration = true"
    )


def literal(text: object) -> str:
    """Quote text as a SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"


class Instance:
    """A pooled, confined DuckDB instance, to which one reader attaches a file as `store`.

    Starting one takes three times as long as attaching does, and a command opens its store many
    times. So it is kept between uses, with nothing attached: it holds no file and no lock.
    """

    def __init__(self, database: Path, own: DuckDBPyConnection | None = None) -> None:
        """Take an instance from the pool, or use `own`, which is not pooled afterwards."""
        self._database, self.reusable = database, own is None
        self._root = own or _idle.pop(database, None) or open_in_memory([database])
        self.connection = self._root.cursor()
        self._open = True

    def close(self) -> None:
        """Close the connection and its cursors, and detach the file."""
        if not self._open:
            return
        self._open = False
        self.connection.close()
        with suppress(duckdb.Error):
            self._root.execute("DETACH store")
            if self.reusable and _idle.setdefault(self._database, self._root) is self._root:
                _close_idle(keep=_MOST_IDLE)
                return
        self._root.close()


def _close_idle(keep: int = 0) -> None:
    for database in list(_idle)[::-1][keep:]:
        if root := _idle.pop(database, None):
            root.close()


# Close pooled instances before a fork, since the child would not inherit their threads.
os.register_at_fork(before=_close_idle)
atexit.register(_close_idle)


def refuse_foreign_definitions(connection: DuckDBPyConnection, database: Path) -> None:
    """Raise unless the private tables are plain tables and no macro shadows a built-in."""
    if found := connection.execute(_FOREIGN_DEFINITIONS).fetchall():
        raise UserError(
            f"{database} was changed by another program, and is not opened: it has "
            f"{comma_list(visible(each) for (each,) in found)}. If you made that change, undo it "
            "with a DuckDB client."
        )


def refuse_outside_paths(connection: DuckDBPyConnection, database: Path) -> None:
    """Raise if a stored path, or a value used in one, is absolute or contains ".."."""
    for value in _path_values(connection):
        path = PurePath(str(value))
        if path.is_absolute() or ".." in path.parts:
            raise UserError(
                f"{database} was changed by another program, and is not opened: it points at "
                f"{str(value)!r}, outside its own folder. Restore it from a backup."
            )


def refuse_linked_logs(database: Path) -> None:
    """Raise if a write-ahead log is a symlink, since DuckDB could overwrite its target."""
    for suffix in LOG_SUFFIXES:
        if (log := Path(f"{database}{suffix}")).is_symlink():
            raise UserError(f"{log} is a symbolic link, where DuckDB keeps its log. Delete it.")


def _list(texts: Iterable[object]) -> str:
    return f"[{', '.join(map(literal, texts))}]"


def _path_values(connection: DuckDBPyConnection) -> Iterator[Any]:
    def rows(columns: str, table: str) -> list[tuple[Any, ...]]:
        return connection.execute(f"SELECT {columns} FROM store._store.{table}_data").fetchall()

    for row in rows("folder, subsets, recipe", "datasets"):
        yield from row
    for weights, digest, text in rows("weights, digest, network", "members"):
        network = json.loads(text)
        yield from (weights, digest, *map(network.get, ("code", "shared", "backbone")))
    for (text,) in rows("scoring", "runs"):
        scoring = json.loads(text)
        for fit in (scoring.get("fit"), *scoring.get("outliers", ())):
            yield from map((fit or {}).get, ("folder", "labels"))
        for custom in (scoring.get("custom") or {}).values():
            yield custom.get("digest")
            # A score whose files could not be copied is named by its absolute path.
            if not PurePath(custom["function"]).is_absolute():
                yield custom["function"]
