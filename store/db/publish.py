"""Publishing by copy and atomic rename, which neither blocks readers nor is blocked by them.

A DuckDB file admits many readers or one writer, never both. So a writer edits a private copy
and renames it over the live file; a reader keeps the version that it opened.
"""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import duckdb

from store.db import schema
from store.db.confinement import Setting, literal, open_in_memory, open_writable
from store.db.files import Files, delete, keep_access, sync
from store.db.migrations import migrate
from store.db.writer import Writer

# DuckDB would otherwise cache all that it writes, and memory would grow with the samples.
_WRITING: dict[str, Setting] = {"memory_limit": "192MB", "threads": 2}


@contextmanager
def publish(database: Path) -> Iterator[Writer]:
    """Edit the store, or create it. All edits land together when the block ends, or none does."""
    files = Files(database)
    live = files.database
    if live.exists():
        schema.attach(live)[0].close()
    scratch = live.with_name(f".{live.name}.publishing")
    with files.lock("publish"), ExitStack() as stack:
        delete(scratch)
        scratch.mkdir()
        stack.callback(delete, scratch)
        draft = scratch / "draft.duckdb"
        exists = live.exists()
        if exists:
            stack.enter_context(_locked_copy(live, draft))
        with _disk_errors(live), schema.translating_errors(live):
            if not exists:
                write_empty_store(draft)
            with open_writable(draft, **_WRITING) as connection:
                migrate(schema.without_progress_bar(connection), files.root)
                writer = Writer(connection, files)
                yield writer
                writer.finish()
                # Closing would hide a failed checkpoint, and the edits would be lost.
                connection.execute("CHECKPOINT")
                compact = writer.worth_compacting()
            if compact:
                draft = _compacted(draft)
        if exists:
            keep_access(live, draft)
        sync(draft)
        schema.remember_as_vetted(live, schema.file_version(draft))
        draft.replace(live)
        sync(live.parent)


def write_empty_store(path: Path) -> None:
    """Create a database with the current format's tables and views, and no runs."""
    with open_writable(path, **_WRITING) as connection:
        schema.create(schema.without_progress_bar(connection))
        connection.execute("CHECKPOINT")


@contextmanager
def _locked_copy(live: Path, draft: Path) -> Iterator[None]:
    """Copy the live file, and keep read-write clients out of it until the block ends."""
    if live.with_name(live.name + ".wal").exists():
        _checkpoint_log(live)
    with live.open("rb") as source:
        try:
            fcntl.lockf(source, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise schema.file_in_use_error(live) from error
        # Copy from this descriptor: closing any other one on the file would release the lock.
        with draft.open("wb") as target:
            shutil.copyfileobj(source, target, 1 << 22)
        yield


def _checkpoint_log(live: Path) -> None:
    """Checkpoint a killed client's write-ahead log, which would make the new file unopenable."""
    try:
        with open_writable(live) as connection:
            connection.execute("CHECKPOINT")
    except duckdb.IOException as error:
        raise OSError(
            f"{live}.wal holds another client's unsaved changes, and they cannot be merged while "
            "the file is open. Close the programs that use it and repeat this command: finished "
            f"work is kept. {error}"
        ) from error


def _compacted(draft: Path) -> Path:
    """Copy the database, with users' own tables, to reclaim space: DuckDB never shrinks a file."""
    compact = draft.with_name("compact.duckdb")
    try:
        with open_in_memory([draft, compact], spill=draft.with_name("spill")) as connection:
            schema.without_progress_bar(connection).execute(
                f"ATTACH {literal(draft)} AS draft (READ_ONLY); "
                f"ATTACH {literal(compact)} AS compact; "
                "COPY FROM DATABASE draft TO compact; CHECKPOINT compact"
            )
    except duckdb.Error:
        # A full disk, or a user's object that won't copy, must not stop a removal.
        return draft
    # Delete it now: if this process is killed after publishing, nothing would clean it up.
    draft.unlink()
    return compact


@contextmanager
def _disk_errors(live: Path) -> Iterator[None]:
    try:
        yield
    except (duckdb.IOException, duckdb.FatalException, duckdb.TransactionException) as error:
        raise OSError(f"Could not write the new version of {live}: {error}") from error
