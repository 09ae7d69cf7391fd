"""Finds and opens a store's database."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from store.db.reader import Store

DEFAULT_DATABASE = Path("ood.duckdb")


def default_database() -> Path:
    """Return `$OOD_DB`, or else `ood.duckdb`."""
    return Path(os.environ.get("OOD_DB") or DEFAULT_DATABASE)


def open_store(database: Path) -> "Store":
    """Open the store's current version for reading. Only now is DuckDB imported."""
    from store.db.reader import Store

    return Store.open(database)
