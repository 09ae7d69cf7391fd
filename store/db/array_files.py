"""Checksummed NumPy files: plain arrays, columns of scores, and nearest training images."""

import io
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from store.db.files import (
    DamagedFileError,
    atomic_write,
    checksum_footer,
    key,
    raise_as_damaged,
    read_checked,
    read_json,
    read_unverified,
    write_checked,
    write_json,
)
from store.records import RunRecord
from store.stats.metrics import Values

FLOATS = ("<f4", "<f8")
_MOST_HEADER_BYTES = 4096


def save_array(path: Path, array: NDArray[Any]) -> None:
    """Write a .npy file atomically, with a checksum footer."""
    # Through memory, since NumPy's own writer hides that the disk is full.
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    write_checked(path, buffer.getbuffer())


def load_array(path: Path, shape: tuple[int | None, ...], types: tuple[str, ...]) -> NDArray[Any]:
    """Read a .npy file and verify its checksum, shape (None is any length) and dtype."""
    with raise_as_damaged(path):
        return _array_in(read_checked(path, _writable_bytes), shape, types)


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write a .npz file atomically, with a checksum footer."""
    # Not through memory, since fitted state can be large.
    with atomic_write(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)
        file.flush()
        file.write(checksum_footer([zlib.crc32(_mapped(partial))]))


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Verify and read a .npz file."""
    read_checked(path, _mapped)
    with raise_as_damaged(path), np.load(path) as arrays:
        return dict(arrays)


class ColumnWriter:
    """Writes a (names, samples) float64 .npy file, one chunk of samples at a time."""

    def __init__(self, file: BinaryIO, samples: int) -> None:
        self._file, self._samples = file, samples
        self.names: list[Any] = []
        self._origin = self._written = 0
        self._checksums: list[int] = []

    def append(self, chunk: Mapping[Any, Values]) -> None:
        """Append the next samples' values. Every chunk must have the same names."""
        if not self._origin:
            self.names, self._checksums = list(chunk), [0] * len(chunk)
            shape = (len(chunk), self._samples)
            header = {"descr": "<f8", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(self._file, header)
            self._origin = self._file.tell()
        # Plain writes: a mapped file would crash the process when the disk is full.
        for row, name in enumerate(self.names):
            values = np.ascontiguousarray(chunk[name], "<f8").data
            self._file.seek(self._origin + 8 * (row * self._samples + self._written))
            self._file.write(values)
            self._checksums[row] = zlib.crc32(values, self._checksums[row])
        self._written += len(chunk[self.names[0]]) if self.names else 0

    def finish(self) -> None:
        self._file.seek(0, io.SEEK_END)
        self._file.write(checksum_footer(self._checksums))


@contextmanager
def write_columns(path: Path, samples: int) -> Iterator[ColumnWriter]:
    """Write a file of columns, and beside it the JSON list of their names."""
    with atomic_write(path) as partial, partial.open("wb") as file:
        writer = ColumnWriter(file, samples)
        yield writer
        writer.finish()
        write_json(path.with_suffix(".json"), writer.names)


class ColumnFile:
    """A memory-mapped file of columns. Each has its own checksum, so it can be read alone."""

    def __init__(self, path: Path, samples: int) -> None:
        self._path = path
        self.names: list[Any] = read_json(path.with_suffix(".json"))
        with raise_as_damaged(path):
            content, self._checksums = read_unverified(path, _mapped)
            self.unverified: Values = _array_in(content, (len(self.names), samples), ("<f8",))
        if len(self._checksums) != len(self.names):
            raise DamagedFileError(path)

    def values(self, place: int) -> Values:
        """Read and verify the column for `names[place]`."""
        values: Values = self.unverified[place]
        if zlib.crc32(values.data) != self._checksums[place]:
            raise DamagedFileError(self._path)
        return values

    def verify(self) -> None:
        for place in range(len(self.names)):
            self.values(place)


@dataclass(frozen=True)
class Neighbours:
    """Each sample's nearest training images: row indices into the fit data, nearest first."""

    rows: NDArray[Any]
    described: Mapping[int, tuple[str, int]]
    """The source name and label of each index that occurs in `rows`."""


def neighbours_path(folder: Path, run: RunRecord) -> Path | None:
    """Return the path of a dataset's neighbours file, or None without fit data or features."""
    fit, first = run.active_fit, run.members[0] if run.members else None
    if not (fit and first):
        return None
    if not first.has_features:
        return None
    deciding = key(first.digest, fit.fingerprint, fit.labels, run.scoring.precision)
    return folder / f"neighbours-{deciding}.npy"


def write_neighbours(path: Path, found: Neighbours) -> None:
    """Save the indices as .npy, and their names and labels as JSON beside it."""
    write_json(path.with_suffix(".json"), [[row, *each] for row, each in found.described.items()])
    save_array(path, found.rows.astype("<i4"))


def read_neighbours(path: Path, samples: int) -> Neighbours:
    """Load what `write_neighbours` saved. Raises `DamagedFileError` if a file is damaged."""
    rows, names = load_array(path, (samples, None), ("<i4",)), path.with_suffix(".json")
    with raise_as_damaged(names):
        status = names.stat()
        return Neighbours(
            rows, _described(names, (status.st_ino, status.st_ctime_ns, status.st_size))
        )


def _writable_bytes(path: Path) -> memoryview:
    return np.fromfile(path, np.uint8).data


def _mapped(path: Path) -> memoryview:
    return np.memmap(path, np.uint8, "r").data


def _array_in(
    content: memoryview, expected: tuple[int | None, ...], types: tuple[str, ...]
) -> NDArray[Any]:
    start = io.BytesIO(content[:_MOST_HEADER_BYTES])
    np.lib.format.read_magic(start)
    shape, by_columns, dtype = np.lib.format.read_array_header_1_0(start)
    values = content[start.tell() :]
    fits = all(want in (None, found) for want, found in zip(expected, shape, strict=True))
    if not fits or dtype.str not in types or len(values) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(values)} bytes of {dtype} shaped {shape}, for {expected}")
    return np.frombuffer(values, dtype).reshape(shape, order="F" if by_columns else "C")


@lru_cache(maxsize=8)
def _described(path: Path, version: object) -> Mapping[int, tuple[str, int]]:
    """Read the names, cached because each page redraw needs them and there may be 50,000."""
    return {row: (name, label) for row, name, label in read_json(path)}
