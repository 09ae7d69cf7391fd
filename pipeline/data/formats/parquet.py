"""Parquet and Arrow files with encoded images, as Hugging Face's hub and library hold them."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from pipeline.data.formats.columns import group_column, group_keys, labels_of_columns
from pipeline.data.formats.encoded import EncodedImages
from pipeline.data.formats.manifests import cell_text
from pipeline.data.formats.shards import open_shard
from pipeline.data.labels import LABEL_HEADINGS, Labelling, labels_from_array
from pipeline.data.limits import MAX_SAMPLES, SMALL_BYTES
from pipeline.data.options import Options
from pipeline.data.source import Indices
from pipeline.data.spooling import check_room, spool
from pipeline.data.tables.delimited import heading
from store.errors import UserError, listed, unknown

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val)(?![a-z])")
_SHARD = re.compile(r"([^/]+)-[0-9]+-of-[0-9]+[^/]*$")
_SAVED_SPLIT = re.compile(r"([^/]+)/data-[0-9]+-of-[0-9]+\.arrow$")
_NARROW = "Narrow it with ::sample= or ::part=, or unpack the images into a folder."


def shards_of_split(folder: Path, paths: list[str], split: str | None) -> list[str]:
    """The files of one split, which the hub names `test-00000-of-00002` or `test/0000`."""
    splits: dict[str, list[str]] = {}
    for path in paths:
        match = _SAVED_SPLIT.search(path) or _SHARD.search(path) or _SPLIT_WORD.search(path.lower())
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
    """The rows of some Parquet or Arrow files.

    Parquet can only be read a row group at a time, so `check` copies the encoded bytes of the
    chosen rows to a temporary file, where any thread can reach any row.
    """

    def __init__(self, root: Path, names: list[str], options: Options) -> None:
        self._root, self._names = root, names
        self._columns: list[str] = []
        counts = []
        for name in names:
            with open_shard(root / name) as shard:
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
            self.labels, self.classes = self._read_labels(options.label_column, schema)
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
                check_room(self._where, packed, end, _NARROW, written=end)
                checked = end
            yield data

    def _cells(self, wanted: Any) -> Iterator[tuple[int, bytes]]:
        for name, column, start in zip(self._names, self._columns, self._starts, strict=False):
            with open_shard(self._root / name) as shard:
                own = wanted[start : start + shard.rows]
                for first, cells in shard.slices(column, own):
                    for row in np.flatnonzero(own[first : first + len(cells)]).tolist():
                        cell = cells[row].as_py()
                        data = cell["bytes"] if isinstance(cell, dict) else cell
                        yield int(start + first + row), data or b""

    def _texts(self, column: str) -> list[str]:
        texts: list[str] = []
        for name in self._names:
            with open_shard(self._root / name) as shard:
                has_it = column in shard.schema.names
                cells = shard.column(column).to_pylist() if has_it else [None] * shard.rows
                texts += map(cell_text, cells)
        return texts

    def _read_labels(self, asked: str | None, schema: Any) -> Labelling:
        several = asked is not None and "," in asked and asked not in schema.names
        parts, namings = [], set()
        shards = [] if several else self._names
        for name in shards:
            with open_shard(self._root / name) as shard:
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
        found = labels_of_columns({name: self._texts(name) for name in plain}, asked, self._where)
        self.label_notes = found.notes
        return found.labelling(self._where)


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
