"""Parquet files with encoded images, as the Hugging Face hub holds them."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.formats.encoded import EncodedImages
from pipeline.data.labels import LABEL_HEADINGS, Labelling, labels_from_array
from pipeline.data.limits import (
    MAX_EXPANSION,
    MAX_ROW_GROUP_BYTES,
    MAX_SAMPLES,
    MIB,
    SMALL_BYTES,
    in_units,
)
from pipeline.data.options import Options
from pipeline.data.source import Indices
from pipeline.data.spooling import check_room, spool
from pipeline.data.tables.delimited import heading
from store.errors import UserError, listed, unknown

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val)(?![a-z])")
_SHARD = re.compile(r"([^/]+)-[0-9]+-of-[0-9]+[^/]*$")
_NARROW = "Narrow it with ::sample= or ::part=, or unpack the images into a folder."


def shards_of_split(folder: Path, paths: list[str], split: str | None) -> list[str]:
    """The files of one split, which the hub names `test-00000-of-00002` or `test/0000`."""
    splits: dict[str, list[str]] = {}
    for path in paths:
        match = _SHARD.search(path) or _SPLIT_WORD.search(path.lower())
        splits.setdefault(match[1] if match else "other", []).append(path)
    if split == "all" or (split is None and len(splits) == 1):
        return paths
    if split is None:
        raise UserError(
            f"{folder} holds the splits {listed(splits)}. "
            "Choose one with ::split=NAME, or add ::split=all."
        )
    if split not in splits:
        raise unknown(f"split of {folder}:", split, splits)
    return splits[split]


class ParquetImages(EncodedImages):
    """The rows of some Parquet files.

    Parquet can only be read a row group at a time, so `check` copies the encoded bytes of the
    chosen rows to a temporary file, where any thread can reach any row.
    """

    def __init__(self, root: Path, names: list[str], options: Options) -> None:
        self._root, self._names = root, names
        self._columns: list[str] = []
        counts = []
        for name in names:
            with _reading(root / name) as file:
                _check_sizes(file.metadata, root / name)
                self._columns.append(_image_column(file.schema_arrow, options.column, root / name))
                counts.append(file.metadata.num_rows)
        where = root / names[0] if len(names) == 1 else root
        if not 0 < sum(counts) <= MAX_SAMPLES:
            raise UserError(
                f"{where} has {sum(counts):,} rows. A source needs at least one, and the limit "
                f"is {MAX_SAMPLES:,}."
            )
        self._starts = np.cumsum([0, *counts])
        self._spans = np.zeros((len(self), 2), np.int64)
        self._bytes = np.empty(0, np.uint8)
        super().__init__(where, options.range)
        if options.labels is None:
            self.labels, self.classes = self._read_labels(options.label_column)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def origin(self, index: int) -> str:
        shard = int(np.searchsorted(self._starts, index, "right")) - 1
        return f"{self._names[shard]}[{index - self._starts[shard]}]"

    def open(self, index: int) -> IO[bytes]:
        start, stop = self._spans[index]
        return io.BytesIO(self._bytes[start:stop].tobytes())

    def check(self, indices: Indices, decode: bool) -> dict[int, str]:
        self._bytes = spool(self._copy(indices), self._where)
        return super().check(indices, decode)

    def _copy(self, indices: Indices) -> Iterator[bytes]:
        wanted = np.zeros(len(self), bool)
        wanted[indices] = True
        packed = sum((self._root / name).stat().st_size for name in self._names)
        end = checked = 0
        for index, data in self._cells(wanted):
            self._spans[index] = end, end + len(data)
            end += len(data)
            if end > checked + SMALL_BYTES:
                # Headers don't bound this: a dictionary stores a repeated image only once.
                check_room(self._where, packed, end, _NARROW, written=end)
                checked = end
            yield data

    def _cells(self, wanted: Any) -> Iterator[tuple[int, bytes]]:
        for name, column, start in zip(self._names, self._columns, self._starts, strict=False):
            with _reading(self._root / name) as file:
                for group in range(file.num_row_groups):
                    first, start = start, start + file.metadata.row_group(group).num_rows
                    if not wanted[first:start].any():
                        continue
                    for batch in file.iter_batches(16, [group], [column], use_threads=False):
                        cells = batch.column(0)
                        for row in np.flatnonzero(wanted[first : first + len(cells)]).tolist():
                            cell = cells[row].as_py()
                            data = cell["bytes"] if isinstance(cell, dict) else cell
                            yield int(first + row), data or b""
                        first += len(cells)

    def _read_labels(self, asked: str | None) -> Labelling:
        parts, namings = [], set()
        for name in self._names:
            with _reading(self._root / name) as file:
                column = _label_column(file.schema_arrow, asked, self._root / name)
                namings.add((column, _class_names(file.schema_arrow, column)))
                if column is not None:
                    parts.append(_label_values(file.read([column]).column(0)))
        if len(namings) > 1 or len({part.dtype.kind == "T" for part in parts}) > 1:
            raise UserError(
                f"The files in {self._where} differ in their labels or class names. "
                "Give one data set's files, or add ::labels=none."
            )
        if not parts:
            return None, None
        classes = namings.pop()[1]
        return labels_from_array(np.concatenate(parts), len(self), str(self._where), classes)


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot read {path} as Parquet: {error} If it is cut short, or only a Git LFS "
            "pointer, fetch it again."
        ) from error


def _check_sizes(metadata: Any, path: Path) -> None:
    limit = min(MAX_ROW_GROUP_BYTES, max(SMALL_BYTES, MAX_EXPANSION * path.stat().st_size))
    for number in range(metadata.num_row_groups):
        if (size := metadata.row_group(number).total_byte_size) > limit:
            raise UserError(
                f"A row group of {path} unpacks to {in_units(size)}, past the limit of "
                f"{in_units(limit)}. Write the file again with a smaller row_group_size."
            )


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return bool(kind in (pa.binary(), pa.large_binary(), pa.binary_view()))


def _image_column(schema: Any, asked: str | None, path: Path) -> str:
    found: list[str] = [field.name for field in schema if _holds_bytes(field.type)]
    if not found:
        raise UserError(
            f"{path} has no column of encoded images; it has: {listed(schema.names, 20)}. "
            "If it lists paths, save it as CSV."
        )
    if asked is not None and asked not in found:
        raise unknown(f"image column of {path}:", asked, found)
    if asked is None and len(found) > 1:
        raise UserError(f"{path} has images in {listed(found)}. Choose with ::column=NAME.")
    return asked or found[0]


def _label_column(schema: Any, asked: str | None, path: Path) -> str | None:
    if asked is not None and asked not in schema.names:
        raise unknown(f"column of {path}:", asked, schema.names)
    usual = (n for name in LABEL_HEADINGS for n in schema.names if heading(n) == heading(name))
    return asked or next(usual, None)


def _class_names(schema: Any, column: str | None) -> tuple[str, ...] | None:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(map(str, features[column]["names"]))
    except (KeyError, TypeError, ValueError):
        return None


def _label_values(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return np.array([text or "" for text in column.to_pylist()], np.dtypes.StringDType())
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.int8())
    return column.to_numpy()  # gaps come out as NaN, which is no label
