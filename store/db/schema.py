"""Creating a store, recognising one, and migrating older formats."""

import os
from collections.abc import Callable
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from store.db import comments
from store.errors import UserError

FORMAT = 1

MIGRATIONS: dict[int, Callable[[DuckDBPyConnection], None]] = {}
"""For each older format, the step that takes a database to the next one."""

Setting = str | bool | int | float | list[str]

# The store needs no extension, so a file can never make DuckDB fetch one.
SETTINGS: dict[str, Setting] = {
    "autoinstall_known_extensions": False,
    "storage_compatibility_version": "v1.0.0",
}


def literal(text: object) -> str:
    """Text as a SQL string literal, for the few statements that take no parameters."""
    return "'" + str(text).replace("'", "''") + "'"


def create(connection: DuckDBPyConnection) -> None:
    """Lay out the current format in an empty database."""
    connection.execute(Path(__file__).with_name("schema.sql").read_text(encoding="utf-8"))
    connection.execute(f"INSERT INTO _store.meta VALUES ({FORMAT})")
    for view, meaning in comments.VIEWS.items():
        connection.execute(f"COMMENT ON VIEW {view} IS {literal(meaning)}")
        for column in connection.sql(f"FROM {view}").columns:
            text = comments.COLUMNS.get(f"{view}.{column}") or comments.COLUMNS[column]
            connection.execute(f'COMMENT ON COLUMN {view}."{column}" IS {literal(text)}')
    for macro, meaning in comments.MACROS.items():
        connection.execute(f"COMMENT ON MACRO TABLE {macro} IS {literal(meaning)}")


def attach(path: Path) -> tuple[DuckDBPyConnection, int]:
    """A read-only connection to the store at `path`, and its format. Other files are refused.

    `duckdb.connect(path)` would keep serving a replaced file for as long as any connection to
    that path lives in the process, so the file is attached to a fresh in-memory database.
    """
    not_ours = UserError(
        f"{path} is not an ood-pipeline store, and was left untouched. Give another --db."
    )
    if not path.is_file():
        raise not_ours
    if not os.access(path, os.R_OK):
        raise UserError(f"You may not read {path}. Change its permissions, or give another --db.")
    connection = duckdb.connect(":memory:", config=SETTINGS)
    try:
        connection.execute(f"ATTACH {literal(path)} AS store (READ_ONLY, TYPE duckdb); USE store")
        [(version,)] = connection.execute("SELECT format FROM _store.meta").fetchall()
    except (duckdb.Error, ValueError) as error:
        connection.close()
        if "Could not set lock" in str(error):
            raise held_open(path) from error
        if isinstance(error, duckdb.IOException) and "not a valid DuckDB" not in str(error):
            raise UserError(f"Cannot open {path}; it was left untouched. {error}") from error
        raise not_ours from error
    if version > FORMAT:
        connection.close()
        raise UserError(
            f"{path} has format {version}, and this release reads up to format {FORMAT}. "
            "It was left untouched. Upgrade ood-pipeline."
        )
    return connection, version


def held_open(path: Path) -> UserError:
    """The error for a file that another program holds read-write."""
    return UserError(
        f"Another program, such as a DuckDB shell, has {path} open read-write. Close it (or "
        "reopen it with `duckdb -readonly`) and repeat this command: finished work is kept."
    )


def migrate(connection: DuckDBPyConnection) -> None:
    """Bring a writable copy of a store to the current format."""
    [(version,)] = connection.execute("SELECT format FROM _store.meta").fetchall()
    for step in range(version, FORMAT):
        MIGRATIONS[step](connection)
        connection.execute(f"UPDATE _store.meta SET format = {step + 1}")
