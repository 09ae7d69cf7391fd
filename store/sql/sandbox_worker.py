"""The process that runs one untrusted query: a JSON request on stdin, an Arrow stream on stdout.

It is run by its path and imports nothing of the project. It waits with its libraries loaded, so
that a query doesn't pay for them, and exits if its parent goes first.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import duckdb
import pyarrow as pa

REFUSED = 3
"""The exit status when stdout holds an error message instead of a table."""

# Browsers, CSV and Parquet each fail on some of the other types, which therefore become text.
_PORTABLE = frozenset(
    "BOOLEAN TINYINT SMALLINT INTEGER BIGINT UTINYINT USMALLINT UINTEGER UBIGINT HUGEINT "  # noqa: SIM905
    "FLOAT DOUBLE DECIMAL VARCHAR".split()
)
_ERRORS_WITH_POSITION = (
    duckdb.ParserException,
    duckdb.BinderException,
    duckdb.CatalogException,
    duckdb.ConversionException,
)


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _limit_resources(request: dict[str, Any]) -> None:
    # DuckDB's own limit misses some allocations, so an OS limit backs it up.
    memory = 2 * request["memory"] + (1 << 30)
    for kind, most in (
        (resource.RLIMIT_DATA, memory),
        (resource.RLIMIT_FSIZE, 0),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
            resource.setrlimit(kind, (most, most))
    # The parent kills a slow query first; this ends one whose parent has died.
    signal.alarm(int(request["seconds"]) + 5)


def _run_query(connection: duckdb.DuckDBPyConnection, request: dict[str, Any]) -> pa.Table:
    connection.execute(
        f"SET memory_limit = '{request['memory']}B'; "
        f"SET allowed_paths = [{', '.join(map(_literal, request['files']))}]; "
        "SET enable_external_access = false; SET lock_configuration = true; "
        f"ATTACH {_literal(request['database'])} AS store (READ_ONLY, TYPE duckdb); USE store"
    )
    # query() admits one SELECT and nothing else, and inside a literal the text cannot end it.
    result = connection.sql(f"FROM query({_literal(request['query'])}) LIMIT {request['rows']}")
    columns = []
    for place, (name, kind) in enumerate(zip(result.columns, result.types, strict=True), 1):
        portable = str(kind).removesuffix("[]").partition("(")[0] in _PORTABLE
        quoted = name.replace('"', '""')
        columns.append(f'#{place}{"" if portable else "::VARCHAR"} AS "{quoted}"')
    table = result.project(", ".join(columns)).to_arrow_table()
    if table.nbytes > request["bytes"]:
        raise duckdb.InvalidInputException(
            f"The result is larger than {request['bytes'] >> 20} MB. Select less."
        )
    return table


def _error_with_position(
    connection: duckdb.DuckDBPyConnection, query: str, error: Exception
) -> Exception:
    """Rerun the unwrapped query, so that DuckDB's error points at the user's own line."""
    if not isinstance(error, _ERRORS_WITH_POSITION) or "single SELECT" in str(error):
        return error
    try:
        [statement] = connection.extract_statements(query)
        if statement.type == duckdb.StatementType.SELECT:
            connection.execute(query)
    except (duckdb.Error, ValueError) as again:
        return again if type(again) is type(error) else error
    return error


def main() -> int:
    """Answer one request."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": "",
        "threads": 2,
    }
    connection = duckdb.connect(":memory:", config=settings)
    connection.execute("SET enable_progress_bar = false")
    connection.sql("SELECT 1").to_arrow_table()
    if not (text := sys.stdin.buffer.read()):
        return 0
    request = json.loads(text)
    _limit_resources(request)
    try:
        table = _run_query(connection, request)
    except (duckdb.Error, pa.ArrowException, OSError, MemoryError) as error:
        message = str(_error_with_position(connection, request["query"], error)) or "Out of memory."
        sys.stdout.buffer.write(message.encode(errors="replace")[:4000])
        return REFUSED
    with pa.ipc.new_stream(sys.stdout.buffer, table.schema) as stream:
        stream.write_table(table)
    return 0


if __name__ == "__main__":
    import os

    status = main()
    sys.stdout.flush()
    os._exit(status)  # tearing down the interpreter would take longer than most queries
