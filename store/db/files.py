"""The folder beside the database: its paths, atomic writes, locks and checksums.

Files in it are immutable and named by a hash of their inputs, so they also record which work is
finished.

Derived files are a cache. `read_checked` verifies a file on every read, and raises
`DamagedFileError` if it is missing or damaged. `cached` then recomputes it. A file that needs the
images or the networks is recomputed by `pipeline.scoring.repair` instead.

Each file ends in a footer: one CRC-32 per part (most files have one part), the number of parts, and
a marker. Being inside the file, the footer is written atomically with it and survives links and
copies. NumPy ignores it.
"""

import errno
import fcntl
import hashlib
import json
import os
import shlex
import shutil
import struct
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from store.errors import UserError
from store.wording import command

SHARD = 1024
"""Samples in each file of logits, features or thumbnails."""

Value = TypeVar("Value")
_PARTIAL = ".partial"
_THREAD_LOCKS: dict[Path, threading.Lock] = {}
_MARK = b"\x00oodCRC\n"
_FOOTER_END = struct.Struct(f"<I{len(_MARK)}s")


def key(*parts: object) -> str:
    """Return a short, stable hash of JSON values. Users' names reach paths only through this."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def file_checksum(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def array_key(array: Any) -> str:
    """A short hash of an array's values."""
    return hashlib.sha256(array.tobytes()).hexdigest()[:20]


def shard_count(samples: int) -> int:
    """Return the number of shards needed for that many samples."""
    return -(-samples // SHARD)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}{_PARTIAL}")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def keep_access(live: Path, draft: Path) -> None:
    """Copy the owner, group, mode and ACL of `live` to `draft`, as far as permitted."""
    status = live.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(PermissionError):
            os.chown(draft, owner, group)
    shutil.copystat(live, draft)
    os.utime(draft)


def delete(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Files:
    """The folder `NAME.files` of the database `NAME`."""

    def __init__(self, database: Path) -> None:
        self.database = database.expanduser().resolve()
        self.root = self.database.with_name(self.database.name + ".files")

    def run_folder(self, run: str) -> Path:
        return self.root / "runs" / key(run)

    def relative(self, path: Path) -> str:
        """Return a path relative to the folder. The database stores these, so a store can move."""
        return path.relative_to(self.root).as_posix()

    @property
    def protected(self) -> Path | None:
        """The write-protected file or folder that prevents changes to the store, if any."""
        for path in (self.database, self.database.parent, self.root):
            # Check the mode bits too, since `os.access` always lets root write.
            if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
                return path
        return None

    @contextmanager
    def lock(self, name: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Hold a named lock for changing the store. Raises if the store is write-protected."""
        if path := self.protected:
            raise UserError(
                f"{path} is write-protected, so the store was left as it is. Make it writable "
                f"(chmod u+w {shlex.quote(str(path))}), or work on a copy."
            )
        self._refuse_linked_folders()
        with locked(self.root / "locks" / f"{name}.lock", on_wait):
            yield

    @contextmanager
    def lock_run(self, run: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Lock a run for writing, and delete the partial files that a killed command left."""
        with self.lock(key(run), on_wait):
            for partial in list(self.run_folder(run).rglob(f"*{_PARTIAL}")):
                delete(partial)
            yield

    def _refuse_linked_folders(self) -> None:
        """Reject symlinks that would let a write or a delete escape the store's folder."""
        for folder, names, files in os.walk(self.root):
            locks = [name for name in files if name.endswith(".lock")]
            for path in (Path(folder, name) for name in (*names, *locks)):
                if path.is_symlink() and not path.resolve().is_relative_to(self.root.resolve()):
                    raise UserError(
                        f"{path} is a link to {path.resolve()}, outside the store's folder, so "
                        "the store was left as it is. Replace the link with what it leads to. To "
                        f"keep the files on another disk, make {self.root.name} itself the link."
                    )


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold an exclusive lock on a file. `on_wait` is called first if the lock is taken.

    This is a POSIX record lock: the system releases it when the process dies, and cluster file
    systems honour it across machines, which many do not for `flock`. It belongs to the whole
    process, so threads take a `threading.Lock` first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    among_threads = _THREAD_LOCKS.setdefault(path, threading.Lock())
    if among_threads.locked():
        on_wait()
    with among_threads, path.open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            on_wait()
            fcntl.lockf(file, fcntl.LOCK_EX)
        except OSError as error:
            raise OSError(
                f"The file system of {path.parent} has no POSIX locks ({error.strerror}), so two "
                "commands could damage the store. Keep it on another, or mount this one with locks"
            ) from error
        yield


# The cache of derived files


class DamagedFileError(UserError):
    """A file beside the database is truncated, corrupt or missing."""

    def __init__(self, path: Path, remedy: str = "") -> None:
        self.path = path
        super().__init__(f"{path} is {'damaged' if path.exists() else 'missing'}. {remedy}".strip())

    def of_run(self, run: str) -> "DamagedFileError":
        """Return this error with the command that rebuilds the run's files as its remedy."""
        remedy = (
            f"Keep the store's folder beside the database, or rebuild it: {command('score', run)}"
        )
        if self.path.exists():
            remedy = f"Rebuild it: {command('score', run)}"
        return DamagedFileError(self.path, remedy)


@contextmanager
def raise_as_damaged(path: Path) -> Iterator[None]:
    """Turn any failure to parse the file inside this block into a `DamagedFileError`."""
    try:
        yield
    except (UserError, PermissionError, MemoryError):
        raise
    except Exception as error:  # a parser of garbled bytes can raise almost anything
        raise DamagedFileError(path) from error


def is_intact(read: Callable[..., object], *arguments: Any) -> bool:
    """Whether `read(*arguments)` succeeds without a `DamagedFileError`."""
    try:
        read(*arguments)
    except DamagedFileError:
        return False
    return True


def cached(
    path: Path,
    read: Callable[[Path], Value],
    compute: Callable[[], Value],
    write: Callable[[Path, Any], None] | None,
) -> Value:
    """Read a derived file. If it is missing or damaged, compute its value and write it again.

    Nothing is written if `write` or the value is None, or the store is read-only.
    """
    with suppress(DamagedFileError):
        return read(path)
    value = compute()
    try:
        if write and value is not None:
            write(path, value)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
    return value


def checksum_footer(checksums: Sequence[int]) -> bytes:
    """Build the footer for a file whose parts have these CRC-32s."""
    return struct.pack(f"<{len(checksums)}I", *checksums) + _FOOTER_END.pack(len(checksums), _MARK)


def write_checked(path: Path, content: bytes | memoryview) -> None:
    """Write a file atomically, with a checksum footer."""
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.write(content)
        file.write(checksum_footer([zlib.crc32(content)]))


def _file_bytes(path: Path) -> memoryview:
    return memoryview(path.read_bytes())


def read_checked(path: Path, load: Callable[[Path], memoryview] = _file_bytes) -> memoryview:
    """Read and verify a file that `write_checked` wrote. `load` may memory-map it instead."""
    content, checksums = read_unverified(path, load)
    if checksums != (zlib.crc32(content),):
        raise DamagedFileError(path)
    return content


def read_unverified(
    path: Path, load: Callable[[Path], memoryview]
) -> tuple[memoryview, tuple[int, ...]]:
    """Return a file's content and its parts' checksums, for a reader that verifies only some."""
    with raise_as_damaged(path):
        whole = load(path) if path.exists() else memoryview(b"")
        if whole[-len(_MARK) :] != _MARK:
            from store.db.migrations import old_files  # which imports DuckDB

            return old_files.content_and_checksums(path, whole)
        count, _ = _FOOTER_END.unpack(whole[-_FOOTER_END.size :])
        footer = 4 * count + _FOOTER_END.size
        return whole[:-footer], struct.unpack(f"<{count}I", whole[-footer : -_FOOTER_END.size])


def write_json(path: Path, value: Any) -> None:
    """Write a small JSON file with its checksum."""
    write_checked(path, json.dumps(value).encode())


def read_json(path: Path) -> Any:
    """Read a small JSON file."""
    with raise_as_damaged(path):
        return json.loads(bytes(read_checked(path)))
