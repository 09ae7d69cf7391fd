"""Files of per-sample values, written a chunk at a time and read back as mapped rows."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from store.db.files import whole_file

Values = NDArray[np.float64]


class ColumnWriter:
    """Fills a (names, samples) float64 .npy file from left to right."""

    def __init__(self, file: BinaryIO, samples: int) -> None:
        self._file, self._samples = file, samples
        self.names: list[Any] = []
        self._origin = self._written = 0

    def append(self, chunk: Mapping[Any, Values]) -> None:
        """The next samples' values. Every chunk has the same names."""
        if not self._origin:
            self.names = list(chunk)
            shape = (len(chunk), self._samples)
            header = {"descr": "<f8", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(self._file, header)
            self._origin = self._file.tell()
        # Plain writes: a mapped file would crash the process when the disk is full.
        for row, name in enumerate(self.names):
            self._file.seek(self._origin + 8 * (row * self._samples + self._written))
            self._file.write(np.ascontiguousarray(chunk[name], "<f8").data)
        self._written += len(chunk[self.names[0]]) if self.names else 0


@contextmanager
def write_columns(path: Path, samples: int) -> Iterator[ColumnWriter]:
    """Write a file of columns, and beside it the JSON list of their names."""
    with whole_file(path) as partial, partial.open("wb") as file:
        writer = ColumnWriter(file, samples)
        yield writer
        write_json(path.with_suffix(".json"), writer.names)


def read_columns(path: Path) -> dict[str, Values]:
    """Each named row of a file of columns, mapped."""
    return dict(zip(read_json(path.with_suffix(".json")), np.load(path, "r"), strict=True))


def write_json(path: Path, value: Any) -> None:
    """Write a small JSON file, whole or not at all."""
    with whole_file(path) as partial:
        partial.write_text(json.dumps(value), encoding="utf-8")


def read_json(path: Path) -> Any:
    """Read a small JSON file."""
    return json.loads(path.read_text(encoding="utf-8"))
