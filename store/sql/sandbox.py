"""Running a visitor's SQL so that it cannot write, reach other files, or exhaust the server.

A read-only connection still reads and writes other files, so each query gets a locked-down
process of its own: see `sandbox_worker`.
"""

import io
import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from store.db.confinement import LOG_SUFFIXES
from store.errors import UserError
from store.spreadsheet import to_csv
from store.sql import sandbox_worker
from store.wording import Placeholder, command


@dataclass(frozen=True)
class Limits:
    """Resource limits of one query."""

    rows: int = 200_000
    result_bytes: int = 64 << 20
    memory_bytes: int = 1 << 30
    seconds: float = 20


@dataclass(frozen=True)
class Result:
    """A query's rows, and whether there were more than the limit."""

    table: pa.Table
    truncated: bool

    def head(self, rows: int) -> pa.Table:
        """Return the first rows for display. Numbers that JavaScript would round become text."""
        table = self.table.slice(0, rows)
        for place, column in enumerate(table.columns):
            name, is_list = table.column_names[place], pa.types.is_list(column.type)
            values = column.combine_chunks().flatten() if is_list else column
            wide = values.type in (pa.int64(), pa.uint64())
            rounded = wide and any(abs(each) > 2**53 for each in values.drop_null().to_pylist())
            # In a list, a decimal would lose its point.
            if rounded or (is_list and pa.types.is_decimal(values.type)):
                kind = pa.list_(pa.string()) if is_list else pa.string()
                table = table.set_column(place, name, column.cast(kind))
        return table

    def csv(self) -> str:
        columns = [column.to_pylist() for column in self.table.columns]
        return to_csv(self.table.column_names, zip(*columns, strict=True))

    def parquet(self) -> bytes:
        from pyarrow import parquet

        file = io.BytesIO()
        parquet.write_table(self.table, file)
        return file.getvalue()


class Sandbox:
    """Runs each query in a fresh process, and starts the next one early. Thread-safe."""

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self._spare: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._running = threading.BoundedSemaphore(2)

    def run(self, database: Path, query: str) -> Result:
        """Run one SELECT. Other statements, and exceeded limits, raise `UserError`."""
        limits = self.limits
        request = {
            "database": os.fspath(database),
            "files": [f"{database}{suffix}" for suffix in ("", *LOG_SUFFIXES)],
            "query": query,
            "rows": limits.rows + 1,
            "bytes": limits.result_bytes,
            "memory": limits.memory_bytes,
            "seconds": limits.seconds,
        }
        with self._running, self._take() as worker:
            try:
                output, _ = worker.communicate(json.dumps(request).encode(), limits.seconds)
            except subprocess.TimeoutExpired:
                raise UserError(
                    f"The query was stopped after {limits.seconds:g} seconds. {_remedy()}"
                ) from None
            finally:
                worker.kill()
                self._prepare()
        if worker.returncode == sandbox_worker.REFUSED:
            raise UserError(_explained(output.decode(errors="replace")))
        if worker.returncode:
            raise UserError(
                "The query's process ended without an answer, most likely because it ran out of "
                "memory. " + _remedy()
            )
        table = pa.ipc.open_stream(output).read_all()
        return Result(table.slice(0, limits.rows), table.num_rows > limits.rows)

    def close(self) -> None:
        """Kill the spare process."""
        with self._lock:
            spare, self._spare = self._spare, None
        if spare:
            with spare:
                spare.kill()

    def _take(self) -> subprocess.Popen[bytes]:
        with self._lock:
            spare, self._spare = self._spare, None
        return spare if spare and spare.poll() is None else _start()

    def _prepare(self) -> None:
        with self._lock:
            self._spare = self._spare or _start()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", sandbox_worker.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Each BLAS thread reserves memory that would count against the limit.
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
    )


def _remedy() -> str:
    return f"Narrow it, or run it without limits: `{command('sql', Placeholder('QUERY'))}`."


def _explained(message: str) -> str:
    if "single SELECT" in message:
        return "Only one SELECT statement at a time can run here: the store is read-only."
    if message.startswith("Permission Error"):
        return "A query here can read only the store, and no other file or address."
    # DuckDB's excerpt of the statement would show the wrapper around the user's text.
    return message.partition("\n\nLINE 1: FROM query(")[0]
