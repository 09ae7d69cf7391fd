"""Memory-mapping .npy, .npz and IDX files, so that memory does not grow with the data.

Headers are checked before any data is read. Compressed data is first unpacked into an anonymous
temporary file.
"""

import gzip
import io
import lzma
import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pipeline.runtime.limits import MAX_EXPANSION, MAX_UNPACKED_BYTES, MIB, SMALL_BYTES, in_units
from store.errors import UserError

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPY_HEADER_BYTES = 2**14
_UNCOMPRESSED_REMEDY = "Save it uncompressed (numpy.save, or gunzip), which has no such limit."
_READ_ERRORS = (
    *(OSError, EOFError, ValueError, TypeError, SyntaxError, RuntimeError, OverflowError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, tokenize.TokenError),
)
_DISK_REMEDY = "Free some space there, or set TMPDIR to a larger disk."


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    length: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, data.data, order="F" if self.fortran else "C")


def map_npy(path: Path, limit: int | None = None) -> NDArray[Any]:
    """Memory-map an .npy file. Raises if the array is larger than `limit` bytes."""
    with _reading(path, "an .npy file"), path.open("rb") as file:
        header = _npy_header(file.read(_NPY_HEADER_BYTES), str(path))
        _check_size(header, path.stat().st_size, limit, str(path))
        return _map(path, header, 0)


def npz_keys(path: Path) -> list[str]:
    """The names of the arrays in an .npz archive."""
    with _reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def map_npz(path: Path, key: str, limit: int | None = None) -> NDArray[Any]:
    """Memory-map one array of an .npz archive. Raises if it is larger than `limit` bytes."""
    with _reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive:
        info, where = archive.getinfo(f"{key}.npy"), f"{key!r} in {path}"
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # zipfile unpacks the other methods with no bound on memory.
            raise ValueError("it is compressed by a method that NumPy does not use")
        with archive.open(info) as member:
            header = _npy_header(member.read(_NPY_HEADER_BYTES), where)
            _check_size(header, info.file_size, limit, where)
            if info.compress_type == zipfile.ZIP_STORED:
                return _map(path, header, _data_offset(path, info))
            check_room(path, path.stat().st_size, header.size, _UNCOMPRESSED_REMEDY)
            member.seek(header.length)
            return header.view(spool(_blocks(member, header.size), path))


def map_idx(path: Path, limit: int | None = None) -> NDArray[Any]:
    """Memory-map an IDX file (MNIST's format), gzipped or not, of at most `limit` bytes."""
    with _reading(path, "an IDX file"), path.open("rb") as raw:
        # Browsers unpack downloads without renaming them, so the suffix proves nothing.
        packed = raw.peek(2).startswith(b"\x1f\x8b")
        file = gzip.GzipFile(fileobj=raw) if packed else raw
        zero, code, rank = struct.unpack(">HBB", file.read(4))
        if zero or code not in _IDX_TYPES or not 1 <= rank <= 4:
            raise ValueError("it does not start as one")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        header = _Header(shape, np.dtype(_IDX_TYPES[code]), False, 4 + 4 * rank)
        _check_size(header, None if packed else path.stat().st_size, limit, str(path))
        if not packed:
            return _map(path, header, 0)
        check_room(path, path.stat().st_size, header.size, _UNCOMPRESSED_REMEDY)
        return header.view(spool(_blocks(file, header.size), path))


def spool(blocks: Iterable[bytes], path: Path | str) -> NDArray[np.uint8]:
    """Write blocks to a temporary file and memory-map it. It is deleted with the last view."""
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            try:
                file.write(block)
                file.flush()
            except OSError as error:
                raise UserError(
                    f"Cannot unpack {path} into {tempfile.gettempdir()}: {error.strerror}. "
                    f"{_DISK_REMEDY}"
                ) from error
        if not file.tell():
            return np.empty(0, np.uint8)
        return np.asarray(np.memmap(file, np.uint8, "r"))


def check_room(path: Path | str, packed: int, size: int, remedy: str, written: int = 0) -> None:
    """Raise if unpacking `packed` bytes to `size` would exceed a limit or the free disk space.

    `written` bytes are already on disk.
    """
    claim = f"{path} would unpack to {in_units(size)}"
    if size > MAX_UNPACKED_BYTES:
        raise UserError(f"{claim}, past the limit of {in_units(MAX_UNPACKED_BYTES)}. {remedy}")
    if size > max(SMALL_BYTES, MAX_EXPANSION * packed):
        raise UserError(f"{claim}, past the limit of {MAX_EXPANSION} times its size. {remedy}")
    folder = tempfile.gettempdir()
    if size - written > (free := shutil.disk_usage(folder).free):
        raise UserError(f"{claim}, but {folder} has only {in_units(free)} free. {_DISK_REMEDY}")


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise UserError(
            f"Cannot read {path} as {kind}: {error}. If it is cut short or damaged, copy it again."
        ) from error


def _npy_header(start: bytes, where: str) -> _Header:
    file = io.BytesIO(start)
    first = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise UserError(
            f"{where} holds pickled Python objects, which are never loaded. Save numbers or "
            "plain strings (dtype=str); pictures of different sizes go in a folder."
        )
    if min(shape, default=0) < 0 or not dtype.itemsize:
        raise ValueError(f"its header has the shape {shape} and the type {dtype}")
    return _Header(shape, dtype, fortran, file.tell())


def _check_size(header: _Header, stored: int | None, limit: int | None, where: str) -> None:
    if limit is not None and header.size > limit:
        raise UserError(
            f"{where} takes {in_units(header.size)}, past the limit of {in_units(limit)} for "
            "labels and names. Check that it is the right array, or add ::labels=none."
        )
    if stored is not None and stored != header.length + header.size:
        raise ValueError(
            f"its header promises {header.size:,} bytes for the shape {header.shape}, "
            f"but {stored - header.length:,} follow"
        )


def _map(path: Path, header: _Header, start: int) -> NDArray[Any]:
    if not header.size:
        return np.empty(header.shape, header.dtype)
    return header.view(np.memmap(path, np.uint8, "r", start + header.length, (header.size,)))


def _data_offset(path: Path, info: zipfile.ZipInfo) -> int:
    """The offset of a zip member's data. Only its local header gives that header's length."""
    with path.open("rb") as file:
        file.seek(info.header_offset + 26)
        name, extra = struct.unpack("<HH", file.read(4))
        return file.tell() + int(name) + int(extra)


def _blocks(stream: Any, size: int) -> Iterator[bytes]:
    while size:
        block = stream.read(min(size, MIB))
        if not block:
            raise ValueError(f"it ends {size:,} bytes early")
        size -= len(block)
        yield block
    if stream.read(1):  # reaching the end also verifies the checksum
        raise ValueError("it holds more data than its header says")
