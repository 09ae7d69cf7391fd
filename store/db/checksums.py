"""Files that end in checksums of their own content, so that damage is noticed when they are read.

The ending is one CRC-32 for each part of the file, their number, and a mark. Most files are one
part. Being inside the file, it is written in the same atomic step, and follows links and copies.
NumPy ignores it. Files of store format 1 have none, and their readers check size and header.
"""

import json
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from store.db.files import whole_file
from store.errors import UserError
from store.wording import command

_MARK = b"\x00oodCRC\n"
_LAST = struct.Struct(f"<I{len(_MARK)}s")


class DamagedFileError(UserError):
    """A file beside the database is cut, garbled or missing."""

    def __init__(self, path: Path, remedy: str = "") -> None:
        self.path = path
        super().__init__(f"{path} is {'damaged' if path.exists() else 'missing'}. {remedy}".strip())

    def of_run(self, run: str) -> "DamagedFileError":
        """The same error, with the command that rebuilds the files of that run."""
        remedy = (
            f"Keep the store's folder beside the database, or rebuild it: {command('score', run)}"
        )
        if self.path.exists():
            remedy = f"Rebuild it: {command('score', run)}"
        return DamagedFileError(self.path, remedy)


def ending(checksums: Sequence[int]) -> bytes:
    """What follows the content of a file whose parts have these CRC-32s."""
    return struct.pack(f"<{len(checksums)}I", *checksums) + _LAST.pack(len(checksums), _MARK)


def split_ending(whole: memoryview) -> tuple[memoryview, tuple[int, ...] | None]:
    """A file's content, and its parts' checksums if it has any."""
    if len(whole) < _LAST.size:
        return whole, None
    count, mark = _LAST.unpack(whole[-_LAST.size :])
    length = len(whole) - _LAST.size - 4 * count
    if mark != _MARK or length < 0:
        return whole, None
    return whole[:length], struct.unpack_from(f"<{count}I", whole, length)


def verified(whole: memoryview, path: Path) -> memoryview:
    """The content of a file of one part."""
    content, checksums = split_ending(whole)
    if checksums is not None and checksums != (zlib.crc32(content),):
        raise DamagedFileError(path)
    return content


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Take any failure to make sense of a file for damage."""
    try:
        yield
    except (UserError, PermissionError, MemoryError):
        raise
    except Exception as error:  # a parser of garbled bytes can raise almost anything
        raise DamagedFileError(path) from error


def is_intact(read: Callable[..., object], *arguments: Any) -> bool:
    """Whether a reader of stored files finds them whole."""
    try:
        read(*arguments)
    except DamagedFileError:
        return False
    return True


def write_checked(path: Path, content: bytes | memoryview) -> None:
    """Write a file with its checksum, whole or not at all."""
    with whole_file(path) as partial, partial.open("wb") as file:
        file.write(content)
        file.write(ending([zlib.crc32(content)]))


def read_checked(path: Path) -> memoryview:
    """The content that `write_checked` wrote."""
    with parsing(path):
        return verified(memoryview(path.read_bytes()), path)


def write_json(path: Path, value: Any) -> None:
    """Write a small JSON file with its checksum."""
    write_checked(path, json.dumps(value).encode())


def read_json(path: Path) -> Any:
    """Read a small JSON file."""
    with parsing(path):
        return json.loads(bytes(read_checked(path)))
