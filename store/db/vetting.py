"""Checking that a store, which may be someone else's, holds only data and stays in its folder.

Confinement (see `instances`) keeps a store's SQL from other files. These checks cover the rest:
definitions that would change what our own queries mean, and paths that Python would follow.
"""

import json
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from duckdb import DuckDBPyConnection

from store.db.instances import LOG_SUFFIXES
from store.errors import UserError, listed, visible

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


def refuse_foreign_definitions(connection: DuckDBPyConnection, database: Path) -> None:
    """The private tables must be plain tables, and built-in functions must be DuckDB's own."""
    if found := connection.execute(_FOREIGN_DEFINITIONS).fetchall():
        raise UserError(
            f"{database} was changed by another program, and is not opened: it has "
            f"{listed(visible(each) for (each,) in found)}. If you made that change, undo it with "
            "a DuckDB client."
        )


def refuse_outside_paths(connection: DuckDBPyConnection, database: Path) -> None:
    """Every stored path, and every value that becomes part of one, must stay in the folder."""
    for value in _path_values(connection):
        path = PurePath(str(value))
        if path.is_absolute() or ".." in path.parts:
            raise UserError(
                f"{database} was changed by another program, and is not opened: it points at "
                f"{str(value)!r}, outside its own folder. Restore it from a backup."
            )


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
        yield from map((scoring.get("fit") or {}).get, ("folder", "labels"))
        for custom in (scoring.get("custom") or {}).values():
            yield custom.get("digest")
            # A score whose files could not be copied is named by its absolute path.
            if not PurePath(custom["function"]).is_absolute():
                yield custom["function"]


def refuse_linked_logs(database: Path) -> None:
    """DuckDB would read, cut or overwrite the file that a link in its log's place leads to."""
    for suffix in LOG_SUFFIXES:
        if (log := Path(f"{database}{suffix}")).is_symlink():
            raise UserError(f"{log} is a symbolic link, where DuckDB keeps its log. Delete it.")
