"""Parquet and Arrow files of encoded images, as Hugging Face `datasets` stores them."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from pipeline.data.array_files import check_room, spool
from pipeline.data.formats import Format
from pipeline.data.formats.images import EncodedImages
from pipeline.data.labels import (
    LABEL_HEADINGS,
    Labelling,
    group_column,
    group_keys,
    labels_from_array,
    labels_of_columns,
)
from pipeline.data.options import Options
from pipeline.data.source import Indices, Source
from pipeline.data.tables import cell_text, heading
from pipeline.runtime.limits import (
    MAX_CELLS,
    MAX_EXPANSION,
    MAX_ROW_GROUP_BYTES,
    MAX_SAMPLES,
    MIB,
    SMALL_BYTES,
    in_units,
)
from store.errors import UserError, comma_list, unknown

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val)(?![a-z])")
_SHARD = re.compile(r"([^/]+)-[0-9]+-of-[0-9]+[^/]*$")
_SAVED_SPLIT = re.compile(r"([^/]+)/data-[0-9]+-of-[0-9]+\.arrow$")
_SIZE_REMEDY = "Narrow it with ::sample= or ::part=, or unpack the images into a folder."


class ParquetImages(EncodedImages):
    """The rows of some Parquet or Arrow files.

    Parquet can only be read a row group at a time, so `check` copies the encoded bytes of the
    chosen rows to a temporary file, where any thread can reach any row.
    """

    def __init__(self, root: Path, names: list[str], options: Options) -> None:
        self._root, self._names = root, names
        self._columns: list[str] = []
        counts = []
        for name in names:
            with _open_shard(root / name) as shard:
                schema = shard.schema
                self._columns.append(_image_column(schema, options.column, root / name))
                counts.append(shard.rows)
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
            self.labels, self.classes = self._read_labels(options, schema)
        if grouping := group_column(schema.names, options.together, where):
            self.group_column = grouping
            self.group_keys = group_keys(self._texts(grouping))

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
                check_room(self._where, packed, end, _SIZE_REMEDY, written=end)
                checked = end
            yield data

    def _cells(self, wanted: Any) -> Iterator[tuple[int, bytes]]:
        for name, column, start in zip(self._names, self._columns, self._starts, strict=False):
            with _open_shard(self._root / name) as shard:
                own = wanted[start : start + shard.rows]
                for first, cells in shard.slices(column, own):
                    for row in np.flatnonzero(own[first : first + len(cells)]).tolist():
                        cell = cells[row].as_py()
                        data = cell["bytes"] if isinstance(cell, dict) else cell
                        yield int(start + first + row), data or b""

    def _texts(self, column: str) -> list[str]:
        texts: list[str] = []
        for name in self._names:
            with _open_shard(self._root / name) as shard:
                has_it = column in shard.schema.names
                cells = shard.column(column).to_pylist() if has_it else [None] * shard.rows
                texts += map(cell_text, cells)
        return texts

    def _read_labels(self, options: Options, schema: Any) -> Labelling:
        asked = options.label_column
        several = asked is not None and "," in asked and asked not in schema.names
        parts, namings = [], set()
        shards = [] if several else self._names
        for name in shards:
            with _open_shard(self._root / name) as shard:
                column = _label_column(shard.schema, asked, self._root / name)
                namings.add((column, _class_names(shard.schema, column)))
                if column is not None:
                    parts.append(_label_values(shard.column(column)))
        if len(namings) > 1 or len({part.dtype.kind == "T" for part in parts}) > 1:
            raise UserError(
                f"The files in {self._where} differ in their labels or class names. "
                "Give one data set's files, or add ::labels=none."
            )
        if parts:
            classes = namings.pop()[1]
            return labels_from_array(np.concatenate(parts), len(self), str(self._where), classes)
        plain = [f.name for f in schema if not (_holds_bytes(f.type) or pa.types.is_nested(f.type))]
        columns = {name: self._texts(name) for name in plain}
        found = labels_of_columns(columns, asked, options.together, self._where)
        self.label_notes = found.notes
        return found.labelling(self._where)


def shards_of_split(folder: Path, paths: list[str], split: str | None) -> list[str]:
    """Select one split's files, which the hub names like `test-00000-of-00002` or `test/0000`."""
    splits: dict[str, list[str]] = {}
    for path in paths:
        match = _SAVED_SPLIT.search(path) or _SHARD.search(path) or _SPLIT_WORD.search(path.lower())
        splits.setdefault(match[1] if match else "other", []).append(path)
    if split == "all" or (split is None and len(splits) == 1):
        return paths
    if split is None:
        raise UserError(
            f"{folder} holds the splits {comma_list(splits)}. "
            "Choose one with ::split=NAME, or add ::split=all."
        )
    if split not in splits:
        raise unknown(f"split of {folder}:", split, splits)
    return splits[split]


def read_records(path: Path) -> list[dict[str, Any]]:
    """Read a small table as one dict for each row."""
    with _open_shard(path) as shard:
        if shard.rows * len(shard.schema.names) > MAX_CELLS:
            raise UserError(f"{path} is past the limit of {MAX_CELLS:,} cells. Split it.")
        return list(pa.table({n: shard.column(n) for n in shard.schema.names}).to_pylist())


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return bool(kind in (pa.binary(), pa.large_binary(), pa.binary_view()))


def _image_column(schema: Any, asked: str | None, path: Path) -> str:
    found: list[str] = [field.name for field in schema if _holds_bytes(field.type)]
    if not found:
        raise UserError(
            f"{path} has no column of encoded images; it has: {comma_list(schema.names, 20)}. "
            "If it lists paths, save it as CSV."
        )
    if asked is not None and asked not in found:
        raise unknown(f"image column of {path}:", asked, found)
    if asked is None and len(found) > 1:
        raise UserError(f"{path} has images in {comma_list(found)}. Choose with ::column=NAME.")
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


# Reading one file


class _Shard(Protocol):
    """An open Parquet or Arrow file."""

    schema: Any
    rows: int

    def column(self, name: str) -> Any:
        """A whole column."""

    def slices(self, name: str, wanted: NDArray[np.bool_]) -> Iterator[tuple[int, Any]]:
        """Yield (first row, values) for chunks of a column that cover the wanted rows."""


class _ParquetShard:
    def __init__(self, file: Any) -> None:
        self._file, self.schema, self.rows = file, file.schema_arrow, file.metadata.num_rows

    def column(self, name: str) -> Any:
        return self._file.read([name]).column(0)

    def slices(self, name: str, wanted: NDArray[np.bool_]) -> Iterator[tuple[int, Any]]:
        stop = 0
        for group in range(self._file.num_row_groups):
            first, stop = stop, stop + self._file.metadata.row_group(group).num_rows
            if wanted[first:stop].any():
                for batch in self._file.iter_batches(16, [group], [name], use_threads=False):
                    yield first, batch.column(0)
                    first += len(batch)


class _ArrowShard:
    def __init__(self, mapped: Any) -> None:
        is_stream = mapped.read(6) != b"ARROW1"
        mapped.seek(0)
        self._table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(mapped).read_all()
        self._table.validate()
        self.schema, self.rows = self._table.schema, self._table.num_rows

    def column(self, name: str) -> Any:
        return self._table.column(name)

    def slices(self, name: str, wanted: NDArray[np.bool_]) -> Iterator[tuple[int, Any]]:
        yield 0, self.column(name)  # it is mapped, and takes no memory


@contextmanager
def _open_shard(path: Path) -> Iterator[_Shard]:
    """Open a file. Read errors inside the `with` block become a `UserError`."""
    is_arrow = path.suffix.lower() == ".arrow"
    try:
        if is_arrow:
            with pa.memory_map(str(path)) as mapped:
                yield _ArrowShard(mapped)
        else:
            with pq.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
                _check_sizes(file.metadata, path)
                yield _ParquetShard(file)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot read {path} as {'Arrow' if is_arrow else 'Parquet'}: {error} If it is cut "
            "short, or only a Git LFS pointer, fetch it again."
        ) from error


def _check_sizes(metadata: Any, path: Path) -> None:
    limit = min(MAX_ROW_GROUP_BYTES, max(SMALL_BYTES, MAX_EXPANSION * path.stat().st_size))
    for number in range(metadata.num_row_groups):
        if (size := metadata.row_group(number).total_byte_size) > limit:
            raise UserError(
                f"A row group of {path} unpacks to {in_units(size)}, past the limit of "
                f"{in_units(limit)}. Write the file again with a smaller row_group_size."
            )


def _open_file(path: Path, options: Options) -> Source:
    return ParquetImages(path.parent, [path.name], options)


PARQUET = Format(
    "a Parquet or Arrow file",
    _open_file,
    (".parquet", ".pq", ".arrow"),
    options=("column", "label-column"),
)
