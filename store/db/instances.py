"""In-memory DuckDB instances to attach a store to.

Starting one takes three times as long as attaching does, and a command opens its store many
times. So one is kept between uses, with nothing attached: it holds no file and no lock.
"""

import atexit
import os
from contextlib import suppress

import duckdb
from duckdb import DuckDBPyConnection

Setting = str | bool | int | float | list[str]

# The store needs no extension, so a file can never make DuckDB fetch one.
SETTINGS: dict[str, Setting] = {
    "autoinstall_known_extensions": False,
    "storage_compatibility_version": "v1.0.0",
}

_idle: list[DuckDBPyConnection] = []


class Instance:
    """An instance for one reader, who attaches a file as `store`."""

    def __init__(self) -> None:
        try:
            self._root = _idle.pop()
        except IndexError:
            self._root = duckdb.connect(":memory:", config=SETTINGS)
        self.connection = self._root.cursor()
        self.reusable = True
        """To be unset before a user's own SQL, which may leave settings and tables behind."""
        self._open = True

    def close(self) -> None:
        """Close the connection with all its cursors, and let go of the file."""
        if not self._open:
            return
        self._open = False
        self.connection.close()
        if self.reusable and not _idle:
            with suppress(duckdb.Error):
                self._root.execute("DETACH store")
                _idle.append(self._root)
                return
        self._root.close()


def _close_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().close()


# A forked process would have the instance without its threads.
os.register_at_fork(before=_close_idle)
atexit.register(_close_idle)
