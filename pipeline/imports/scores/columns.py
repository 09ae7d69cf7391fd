"""Text tables, Parquet files, DataFrames and vectors, all as one table of Arrow columns."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from pipeline.data.labels import whole_number
from pipeline.data.limits import GIB, MAX_CELLS, in_units
from pipeline.data.tables.delimited import Table
from pipeline.imports.inputs import as_array
from store.errors import UserError
from store.stats.numbers import DecimalMark, is_number, parse_numbers
from store.wording import FILE, RUN, command

Values = NDArray[np.float64]
Rows = NDArray[np.int64]

MAX_PARQUET_BYTES = GIB
"""Unpacked, of the columns that can be read."""

VALUE = "value"
"""The name of a score that has no heading."""

# Wider than what parses, so that a spoilt score is refused and not passed over as text.
_MEANT_AS_NUMBER = re.compile(
    r"(tensor)?[-+−–('=\[$€£ ]*([.,]?\d[-+\d.,eE%'’\s]*[)\]$€£-]*|nan|inf(inity)?|∞)|#.+", re.I
)


@dataclass(frozen=True)
class Cells:
    """A column as text: each row's index into the distinct texts. A gap is the empty text."""

    codes: Rows
    texts: Sequence[str]

    @classmethod
    def of(cls, values: Any) -> Self:
        """The cells of an Arrow column."""
        values = values.cast(pa.float64()) if pa.types.is_floating(values.type) else values
        coded = values.dictionary_encode().combine_chunks()
        texts = [*map(_text, coded.dictionary.to_pylist()), ""]
        codes = coded.indices.cast(pa.int64()).fill_null(len(texts) - 1).to_numpy()
        return cls(codes, texts).respelled(texts).take(np.arange(len(codes)))

    def at(self, row: int) -> str:
        return self.texts[int(self.codes[row])]

    def first_row(self, text: str) -> int:
        return int((self.codes == self.texts.index(text)).argmax())

    def take(self, rows: Rows) -> Self:
        """Some rows, with only the texts that they use."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return type(self)(codes, [self.texts[code] for code in used.tolist()])

    def respelled(self, texts: Iterable[str]) -> Self:
        """With another text for each distinct one. Those that become equal are merged."""
        index: dict[str, int] = {}
        codes = np.fromiter((index.setdefault(text, len(index)) for text in texts), np.int64)
        return type(self)(codes[self.codes], list(index))

    def tolist(self) -> list[str]:
        return [self.texts[code] for code in self.codes.tolist()]


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    # macOS splits the accents in file names, and other systems compose them.
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


@dataclass(frozen=True)
class Columns:
    """A table whose columns are addressed by position."""

    where: str
    data: pa.Table
    headless: bool = False
    lines: Sequence[int] = ()
    """Each row's line, in a text file."""
    doubt_points: bool = False
    unread: Sequence[str] = ()
    """The headings of binary and nested columns."""

    @classmethod
    def of_text(cls, table: Table, headless: bool = False) -> Self:
        data = pa.table([pa.array(cells, pa.string()) for cells in table.columns], table.header)
        return cls(str(table.path), data, headless, table.lines, table.delimiter == ";")

    @cached_property
    def header(self) -> list[str]:
        return list(self.data.column_names)

    def line(self, row: int) -> str:
        return f"line {self.lines[row]}" if self.lines else f"row {row + 1}"

    def place(self, row: int, column: int) -> str:
        return f"{self.where}, {self.line(row)}, column {self.header[column]!r}"

    def cells(self, column: int) -> Cells:
        return Cells.of(self.data[column])

    def numbers(self, column: int, decimal: DecimalMark | None) -> Values:
        """A column's finite numbers."""
        values = self.data[column]
        if not _is_numeric(values.type):
            texts = values.to_pylist() if self.lines else self.cells(column).tolist()
            return parse_numbers(
                texts, lambda row: self.place(row, column), decimal, self.doubt_points
            )
        numbers: Values = values.to_numpy().astype(np.float64)
        if not (finite := np.isfinite(numbers)).all():
            row = int(finite.argmin())
            fault = f"{numbers[row]} is not finite" if values[row].is_valid else "the cell is empty"
            raise UserError(f"{self.place(row, column)}: {fault}. Mend it, or remove the row.")
        return numbers

    def content(self, column: int) -> Literal["empty", "text", "whole numbers", "numbers"]:
        """What most of a column's cells are."""
        values = self.data[column].drop_null()
        if _is_numeric(values.type) and len(values):
            finite = values.filter(np.isfinite(values.to_numpy())).to_numpy()
            return "whole numbers" if len(finite) and not (finite % 1).any() else "numbers"
        texts = values.to_pylist() if self.lines else self.cells(column).texts
        if not (filled := [text for text in texts if text]):
            return "empty"
        tried = filled[:: max(1, len(filled) // 1000)]
        numeric = [text for text in tried if _MEANT_AS_NUMBER.fullmatch(text)]
        if 2 * len(numeric) < len(tried):
            return "text"
        fractional = (is_number(text) and whole_number(text) is None for text in filled)
        whole = any(whole_number(text) is not None for text in numeric) and not any(fractional)
        return "whole numbers" if whole else "numbers"


def _is_numeric(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def as_vector(values: NDArray[Any], where: str) -> Values:
    """An array of one number for each sample, in double precision."""
    if values.dtype.kind not in "fiu" or values.ndim == 0 or values.size != max(values.shape):
        raise UserError(
            f"{where} holds {values.dtype} shaped {values.shape}, not one number a sample. "
            f"For logits, use `{command('import_logits', RUN, id=FILE)}`."
        )
    if not 0 < values.size <= MAX_CELLS:
        raise UserError(
            f"{where} has {values.size:,} values. It needs one, and the limit is {MAX_CELLS:,}."
        )
    return np.array(values, np.float64).ravel()


def from_memory(data: Any, where: str) -> Columns:
    """A DataFrame, an Arrow table, a dict of columns, or one vector of scores."""
    if isinstance(data, Mapping):
        arrays = {str(name): as_array(column, where).squeeze() for name, column in data.items()}
        data = {name: list(a) if a.ndim > 1 else np.atleast_1d(a) for name, a in arrays.items()}
    elif not hasattr(data, "columns"):
        return Columns(where, pa.table({VALUE: as_vector(as_array(data, where), where)}), True)
    try:
        table = pa.table(data).unify_dictionaries()
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise UserError(
            f"{where} is no table: {error}. Give columns of one length, each of one type."
        ) from error
    _, unread = _plain_columns(where, table.schema, len(table))
    return Columns(where, table.drop_columns(unread), unread=unread)


def read_parquet(path: Path) -> Columns:
    """The plain columns of a Parquet file."""
    try:
        with pq.ParquetFile(path) as file:
            metadata = file.metadata
            names, unread = _plain_columns(str(path), file.schema_arrow, metadata.num_rows)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        size = sum(each.total_uncompressed_size for each in chunks if each.path_in_schema in names)
        if size > MAX_PARQUET_BYTES:
            raise UserError(
                f"{path} unpacks to {in_units(size)}, past the limit of "
                f"{in_units(MAX_PARQUET_BYTES)}. Split it, or drop its long texts."
            )
        # As dictionaries, a long text that is repeated in every row is held once.
        with pq.ParquetFile(path, read_dictionary=names) as file:
            data = file.read(names, use_threads=False).unify_dictionaries()
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise UserError(
            f"Cannot read {path} as Parquet: {error} If it is cut short, copy it again."
        ) from error
    return Columns(str(path), data, unread=unread)


def _plain_columns(where: str, schema: pa.Schema, rows: int) -> tuple[list[str], list[str]]:
    """The columns to read, and the others: pictures and embeddings may lie beside the scores."""
    unread = [
        each.name
        for each in schema
        if each.type in (pa.binary(), pa.large_binary(), pa.binary_view())
        or pa.types.is_nested(each.type)
        or isinstance(each.type, pa.BaseExtensionType)
    ]
    names = [name for name in schema.names if name not in unread]
    if not rows or not names:
        raise UserError(f"{where} has no rows of plain values. Check that it is the right table.")
    if rows * len(names) > MAX_CELLS:
        raise UserError(f"{where} is past the limit of {MAX_CELLS:,} cells. Split it.")
    return names, unread
