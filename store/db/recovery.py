"""Making room for a new store where the database file is damaged."""

from itertools import count
from pathlib import Path

from store.db import schema
from store.db.files import Files
from store.db.reader import Store


def set_aside_if_damaged(files: Files) -> Path | None:
    """Rename a damaged database, and return its new path. Its folder stays, to be used again."""
    live = files.database
    if not live.exists() or _is_whole(live):
        return None
    with files.lock("publish"):
        # Another command may have been first.
        if not live.exists() or _is_whole(live):
            return None
        names = (f"{live.name}.damaged-{number}" for number in count(1))
        aside = next(path for path in map(live.with_name, names) if not path.exists())
        if (log := Path(f"{live}.wal")).exists():
            log.rename(f"{aside}.wal")
        return live.rename(aside)


def _is_whole(database: Path) -> bool:
    """DuckDB verifies a block when it reads it, so this reads every column of our tables."""
    try:
        with Store.open(database) as store:
            for (table,) in store.rows(
                "SELECT table_name FROM duckdb_tables() "
                "WHERE database_name = current_database() AND schema_name = '_store'"
            ):
                store.rows(f'SELECT max(hash(COLUMNS(*))) FROM _store."{table}"')
    except schema.DamagedStoreError:
        return False
    return True
