"""Creating a store and its views, and recognising one."""

import os
import re
from contextlib import suppress
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from store.db import comments
from store.errors import UserError
from store.wording import option

FORMAT = 2

Setting = str | bool | int | float | list[str]

# The store needs no extension, so a file can never make DuckDB fetch one.
SETTINGS: dict[str, Setting] = {
    "autoinstall_known_extensions": False,
    "storage_compatibility_version": "v1.0.0",
}


def literal(text: object) -> str:
    """Text as a SQL string literal, for the few statements that take no parameters."""
    return "'" + str(text).replace("'", "''") + "'"


def without_progress_bar(connection: DuckDBPyConnection) -> DuckDBPyConnection:
    """The connection, which an interactive Python would give a progress bar of DuckDB's own."""
    # A notebook without ipywidgets has none, and refuses even to switch it off.
    with suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false")
    return connection


def _sql(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def create(connection: DuckDBPyConnection) -> None:
    """Lay out the current format in an empty database."""
    connection.execute(_sql("schema.sql"))
    connection.execute(f"INSERT INTO _store.meta VALUES ({FORMAT})")
    create_views(connection)


def create_views(connection: DuckDBPyConnection) -> None:
    """Make the public views and macros. Where a user's table has a view's name, it keeps it."""
    taken = connection.execute(
        "SELECT lower(table_name) FROM information_schema.tables "
        "WHERE table_catalog = current_database() AND table_schema = 'main'"
    ).fetchall()
    places = {view: f"_store.{view}" if (view,) in taken else view for view in comments.VIEWS}
    connection.execute(
        re.sub(r"(?<=CREATE VIEW )\w+", lambda view: places[view[0]], _sql("views.sql"))
    )
    for view, meaning in comments.VIEWS.items():
        place = places[view]
        connection.execute(f"COMMENT ON VIEW {place} IS {literal(meaning)}")
        for column in connection.sql(f"FROM {place}").columns:
            text = comments.COLUMNS.get(f"{view}.{column}") or comments.COLUMNS[column]
            connection.execute(f'COMMENT ON COLUMN {place}."{column}" IS {literal(text)}')
    for macro, meaning in comments.MACROS.items():
        connection.execute(f"COMMENT ON MACRO TABLE {macro} IS {literal(meaning)}")


def attach(path: Path) -> tuple[DuckDBPyConnection, int]:
    """A read-only connection to the store at `path`, and its format. Other files are refused.

    `duckdb.connect(path)` would keep serving a replaced file for as long as any connection to
    that path lives in the process, so the file is attached to a fresh in-memory database.
    """
    not_ours = UserError(
        f"{path} is not an ood-pipeline store, and was left untouched. Give another {option('db')}."
    )
    if not path.is_file():
        raise not_ours
    if not os.access(path, os.R_OK):
        raise UserError(
            f"You may not read {path}. Change its permissions, or give another {option('db')}."
        )
    connection = duckdb.connect(":memory:", config=SETTINGS)
    try:
        connection.execute(f"ATTACH {literal(path)} AS store (READ_ONLY, TYPE duckdb); USE store")
        [(version,)] = connection.execute("SELECT format FROM _store.meta").fetchall()
    except (duckdb.Error, ValueError) as error:
        connection.close()
        if isinstance(error, duckdb.ResourceInUseException) or "Could not set lock" in str(error):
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
        f"A DuckDB shell or connection has {path} open read-write. Close it, or open it "
        "read-only, and repeat this command: finished work is kept."
    )
