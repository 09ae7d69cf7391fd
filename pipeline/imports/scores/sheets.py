"""Text tables, Parquet files and bare vectors, all read a column at a time."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from pipeline.data.formats.array_files import map_npy
from pipeline.data.labels import whole_number
from pipeline.data.limits import GIB, MAX_CELLS, in_units
from pipeline.data.tables.delimited import NoHeaderError, Table, read_table
from pipeline.data.tables.numbers import DecimalMark, is_number, parse_numbers
from pipeline.data.tables.text import read_lines, unquoted
from store.errors import UserError

Values = NDArray[np.float64]
Rows = NDArray[np.int64]
Content = Literal["empty", "text", "whole numbers", "numbers"]

MAX_PARQUET_BYTES = GIB
"""Unpacked, of the columns that can be read."""

VALUE = "value"
"""The heading that a bare vector gets."""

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
    def of(cls, texts: Iterable[str]) -> Self:
        index: dict[str, int] = {}
        codes = np.fromiter((index.setdefault(text, len(index)) for text in texts), np.int64)
        return cls(codes, list(index))

    def at(self, row: int) -> str:
        return self.texts[int(self.codes[row])]

    def take(self, rows: Rows) -> "Cells":
        """Some rows, with only the texts that they use."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Cells(codes, [self.texts[code] for code in used.tolist()])

    def respelled(self, texts: Iterable[str]) -> "Cells":
        """With another text for each distinct one. Those that become equal are merged."""
        merged = Cells.of(texts)
        return Cells(merged.codes[self.codes], merged.texts)

    def tolist(self) -> list[str]:
        return [self.texts[code] for code in self.codes.tolist()]


class Sheet(ABC):
    """A table whose columns are addressed by position."""

    path: Path
    header: Sequence[str]
    rows: int
    bare: bool = False
    """It is one vector, with no heading of its own."""

    @abstractmethod
    def line(self, row: int) -> str:
        """Where a row is in the file, in words."""

    @abstractmethod
    def cells(self, column: int) -> Cells: ...

    @abstractmethod
    def numbers(self, column: int, decimal: DecimalMark | None) -> Values:
        """A column's finite numbers."""

    @abstractmethod
    def content(self, column: int) -> Content: ...

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, {self.line(row)}, column {self.header[column]!r}"


def _content(texts: Iterable[str]) -> Content:
    filled = [text for text in texts if text]
    if not filled:
        return "empty"
    step = max(1, len(filled) // 1000)
    numeric = [text for text in filled[::step] if _MEANT_AS_NUMBER.fullmatch(text)]
    if 2 * len(numeric) < len(filled[::step]):
        return "text"
    fractional = (is_number(text) and whole_number(text) is None for text in filled)
    whole = any(whole_number(text) is not None for text in numeric) and not any(fractional)
    return "whole numbers" if whole else "numbers"


class _Text(Sheet):
    def __init__(self, table: Table, bare: bool = False) -> None:
        self._table, self.bare = table, bare
        self.path, self.header, self.rows = table.path, table.header, len(table)

    def line(self, row: int) -> str:
        return f"line {self._table.lines[row]}"

    def cells(self, column: int) -> Cells:
        cells = Cells.of(self._table.columns[column])
        return cells.respelled(map(_text, cells.texts))

    def numbers(self, column: int, decimal: DecimalMark | None) -> Values:
        return self._table.numbers(self.header[column], decimal)

    def content(self, column: int) -> Content:
        return _content(self._table.columns[column])


class _Arrow(Sheet):
    def __init__(self, path: Path, table: pa.Table, bare: bool = False) -> None:
        self._table, self.bare = table.unify_dictionaries(), bare
        self.path, self.header, self.rows = path, table.column_names, len(table)

    def line(self, row: int) -> str:
        return f"row {row + 1}"

    def _is_numeric(self, column: int) -> bool:
        kind = self._table.column(column).type
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))

    def cells(self, column: int) -> Cells:
        values = self._table.column(column)
        if pa.types.is_floating(values.type):
            values = values.cast(pa.float64())
        coded = pc.dictionary_encode(values).combine_chunks()
        texts = [_text(value) for value in coded.dictionary.to_pylist()]
        codes = coded.indices.cast(pa.int64()).fill_null(len(texts)).to_numpy()
        return Cells(codes, [*texts, ""]).respelled([*texts, ""]).take(np.arange(self.rows))

    def numbers(self, column: int, decimal: DecimalMark | None) -> Values:
        if not self._is_numeric(column):
            texts = self.cells(column).tolist()
            return parse_numbers(texts, lambda row: self.place(row, column), decimal)
        values: Values = self._table.column(column).to_numpy().astype(np.float64)
        if not (finite := np.isfinite(values)).all():
            row = int(finite.argmin())
            empty = not self._table.column(column)[row].is_valid
            fault = "the cell is empty" if empty else f"{values[row]} is not a finite number"
            raise UserError(f"{self.place(row, column)}: {fault}. Mend it, or remove the row.")
        return values

    def content(self, column: int) -> Content:
        if not self._is_numeric(column):
            return _content(self.cells(column).texts)
        values = self._table.column(column).drop_null().to_numpy()
        finite = values[np.isfinite(values)]
        if not len(values):
            return "empty"
        return "whole numbers" if len(finite) and (finite == np.rint(finite)).all() else "numbers"


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    # macOS splits the accents in file names, and other systems compose them.
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


def read_sheet(path: Path, *headings: Collection[str]) -> Sheet:
    """Read a file. A text table's header is sought by each group of headings in turn."""
    with path.open("rb") as file:
        start = file.read(6)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return _Arrow(path, _read_parquet(path))
    if start == b"\x93NUMPY":
        return _Arrow(path, pa.table({VALUE: as_vector(map_npy(path), str(path))}), bare=True)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a workbook. Save its sheet of scores as CSV.")
    for known in (*headings, ()):
        try:
            return _Text(read_table(path, known))
        except NoHeaderError as error:
            headless = error
    return _bare_numbers(path, headless)


def as_vector(values: NDArray[Any], where: str) -> Values:
    """An array of one number for each sample, in double precision."""
    if values.dtype.kind not in "fiu" or values.ndim == 0 or values.size != max(values.shape):
        raise UserError(
            f"{where} holds {values.dtype} shaped {values.shape}, not one number a sample. "
            "For logits, use import-logits."
        )
    if not 0 < values.size <= MAX_CELLS:
        raise UserError(
            f"{where} has {values.size:,} values. It needs one, and the limit is {MAX_CELLS:,}."
        )
    return np.array(values, np.float64).ravel()


def _bare_numbers(path: Path, headless: NoHeaderError) -> Sheet:
    """One number a line, as numpy.savetxt writes."""
    lines, texts = [], []
    for line, text in read_lines(path):
        lines.append(line)
        texts.append(unquoted(text))
        # A lone 0 on top is pandas' heading for an unnamed column, and 1,5 may be two columns.
        if not is_number(texts[-1]) or "," in text or texts[0] == "0":
            raise headless
        if len(lines) > MAX_CELLS:
            raise UserError(f"{path} is past the limit of {MAX_CELLS:,} cells. Split it.")
    return _Text(Table(path, "\t", (VALUE,), (texts,), lines), bare=True)


def _read_parquet(path: Path) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            fields = [field for field in file.schema_arrow if _is_plain(field.type)]
            names = [field.name for field in fields]
            _check_size(path, file.metadata, names)
        # As dictionaries, a long text that is repeated in every row is held once.
        with pq.ParquetFile(path, read_dictionary=names) as file:
            return file.read(names, use_threads=False)
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise UserError(
            f"Cannot read {path} as Parquet: {error} If it is cut short, copy it again."
        ) from error


def _is_plain(kind: Any) -> bool:
    """Pictures and embeddings may lie beside the scores, and are never read."""
    binary = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
    return not (binary or pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType))


def _check_size(path: Path, metadata: Any, names: list[str]) -> None:
    if not metadata.num_rows or not names:
        raise UserError(f"{path} has no rows of plain values. Check that it is the right file.")
    if metadata.num_rows * len(names) > MAX_CELLS:
        raise UserError(f"{path} is past the limit of {MAX_CELLS:,} cells. Split it.")
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in names)
    if size > MAX_PARQUET_BYTES:
        raise UserError(
            f"{path} unpacks to {in_units(size)}, past the limit of "
            f"{in_units(MAX_PARQUET_BYTES)}. Split it, or drop its long texts."
        )
