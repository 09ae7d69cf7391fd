"""Creating a store and its views, and recognising one."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from store.db import comments, vetting
from store.db.files import Files
from store.db.instances import Instance
from store.db.instances import literal as literal
from store.errors import UserError
from store.wording import option

FORMAT = 3

# DuckDB has no class of error for these.
_SIGNS_OF_DAMAGE = ("Corrupt database file", "Could not read enough bytes")

_vetted: dict[Path, object] = {}


class DamagedStoreError(UserError):
    """The database file is cut or garbled."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is damaged, and cannot be rebuilt. Restore it from a backup. Or make its runs "
            f"again: repeat the first command or call with {option('overwrite', True)}, which sets "
            f"this file aside as {path.name}.damaged-N and starts a new store. Keep the folder "
            "beside it, whose finished training and logits are used again."
        )


def shows_damage(error: BaseException | None) -> bool:
    """Whether an error is DuckDB's for a block that is cut or garbled."""
    return isinstance(error, duckdb.Error) and any(each in str(error) for each in _SIGNS_OF_DAMAGE)


def breaks_confinement(error: duckdb.Error) -> bool:
    """Whether an error is DuckDB's for a file or a setting that the instance may not touch."""
    is_locked = "the configuration has been locked" in str(error)
    return is_locked or isinstance(error, duckdb.PermissionException)


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """DuckDB verifies each block as it reads it, so any query may be the first to meet damage."""
    try:
        yield
    except duckdb.Error as error:
        if shows_damage(error):
            raise DamagedStoreError(path) from error
        if breaks_confinement(error):
            raise UserError(
                f"{path} was changed by another program: one of its views or macros tries to reach "
                "other files or settings, and was stopped. Restore it from a backup."
            ) from error
        raise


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
    connection.begin()  # each of some 150 statements would otherwise be flushed to the disk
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
    connection.commit()


def attach(path: Path, start: Callable[[Path], Instance] = Instance) -> tuple[Instance, int]:
    """The store at `path`, attached read-only, and its format. Other files are refused.

    `duckdb.connect(path)` would keep serving a replaced file for as long as any connection to
    that path lives in the process, so the file is attached to an in-memory database.
    """
    # If a writer publishes while DuckDB opens the file, it can read parts of both versions.
    while True:
        before = file_version(path)
        try:
            instance, version = _attach_once(path, start)
        except UserError:
            if file_version(path) == before:
                raise
            continue
        if file_version(path) == before:
            remember_as_vetted(path, before)
            return instance, version
        instance.close()


def file_version(path: Path) -> tuple[int, int, int] | None:
    """A value that changes whenever the store is published; None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def remember_as_vetted(path: Path, version: object) -> None:
    """Spare this version of a store the checks, which take longer than opening it does."""
    _vetted[path] = version


def _attach_once(path: Path, start: Callable[[Path], Instance]) -> tuple[Instance, int]:
    not_ours = UserError(
        f"{path} is not an ood-pipeline store, and was left untouched. Give another {option('db')}."
    )
    if not path.is_file():
        raise not_ours
    if not os.access(path, os.R_OK):
        raise UserError(
            f"You may not read {path}. Change its permissions, or give another {option('db')}."
        )
    vetting.refuse_linked_logs(path)
    instance = start(path)
    connection = instance.connection
    try:
        connection.execute(f"ATTACH {literal(path)} AS store (READ_ONLY, TYPE duckdb)")
        # Asked after attaching, so that it is of the version that was attached, or a later one.
        is_new = _vetted.get(path) != file_version(path) or Path(f"{path}.wal").exists()
        if is_new:
            vetting.refuse_foreign_definitions(connection, path)
        [(version,)] = connection.execute("SELECT format FROM store._store.meta").fetchall()
        if version > FORMAT:
            raise UserError(
                f"{path} has format {version}, and this release reads up to format {FORMAT}. "
                "It was left untouched. Upgrade ood-pipeline."
            )
        if is_new:
            vetting.refuse_outside_paths(connection, path)
        connection.execute("USE store")
    except UserError:
        instance.close()
        raise
    except (duckdb.Error, ValueError, TypeError, KeyError, AttributeError) as error:
        instance.close()
        if isinstance(error, duckdb.ResourceInUseException) or "Could not set lock" in str(error):
            raise held_open(path) from error
        is_other_kind = "not a valid DuckDB" in str(error)
        # Only the folder beside it tells a damaged store from a user's other file.
        if (shows_damage(error) or is_other_kind) and Files(path).root.is_dir():
            raise DamagedStoreError(path) from error
        if shows_damage(error) or (isinstance(error, duckdb.IOException) and not is_other_kind):
            raise UserError(f"Cannot open {path}; it was left untouched. {error}") from error
        raise not_ours from error
    return instance, version


def held_open(path: Path) -> UserError:
    """The error for a file that another program holds read-write."""
    return UserError(
        f"A DuckDB shell or connection has {path} open read-write. Close it, or open it "
        "read-only, and repeat this command: finished work is kept."
    )
