"""Reading tables, as editors and spreadsheets save them.

`CsvFile` finds a file's delimiter and header among its top rows, and pandas parses the rest.
Manifests, class files and score tables all become a `Table`.
"""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.text_files import read_text
from pipeline.runtime.limits import MAX_CELLS, MAX_TEXT_BYTES, MIB
from store.errors import UserError, unknown
from store.stats.numbers import MISSING_NUMBER, DecimalMark, is_number, looks_numeric, parse_numbers

# In order of priority. Tab is first so that a single column is not split at decimal commas.
_DELIMITERS = "\t;,|"
_HEADER_WITHIN = 50
_SUMMARIES = {"total", "totals", "grandtotal", "sum", "average", "mean"}
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)


@dataclass(frozen=True)
class Categorical:
    """A categorical column: `codes` index into the distinct `texts`. A missing value is ''."""

    codes: NDArray[np.int64]
    texts: Sequence[str]

    @classmethod
    def of(cls, values: Any) -> Self:
        """Encode an Arrow column."""
        values = values.cast(pa.float64()) if pa.types.is_floating(values.type) else values
        coded = values.dictionary_encode().combine_chunks()
        texts = [*map(_category_text, coded.dictionary.to_pylist()), ""]
        codes = coded.indices.cast(pa.int64()).fill_null(len(texts) - 1).to_numpy()
        return cls(codes, texts).map_texts(texts).take(np.arange(len(codes)))

    def at(self, row: int) -> str:
        return self.texts[int(self.codes[row])]

    def first_row(self, text: str) -> int:
        return int((self.codes == self.texts.index(text)).argmax())

    def take(self, rows: NDArray[np.int64]) -> Self:
        """Select rows, and drop the texts that they don't use."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return type(self)(codes, [self.texts[code] for code in used.tolist()])

    def map_texts(self, texts: Iterable[str]) -> Self:
        """Replace each distinct text, and merge those that become equal."""
        index: dict[str, int] = {}
        codes = np.fromiter((index.setdefault(text, len(index)) for text in texts), np.int64)
        return type(self)(codes[self.codes], list(index))

    def tolist(self) -> list[str]:
        return [self.texts[code] for code in self.codes.tolist()]


@dataclass(frozen=True)
class Table:
    """A table from a file or from memory. A column is given by its position or its name."""

    where: str
    """Its name in messages."""
    data: pa.Table
    has_header: bool = True
    lines: Sequence[int] = ()
    """The line on which each row ends, if the table is from a text file."""
    doubt_points: bool = False
    """Whether a point may be a thousands separator, as in semicolon-separated files."""
    unread: Sequence[str] = ()
    """The names of binary and nested columns, which are not loaded."""

    def __len__(self) -> int:
        return len(self.data)

    @cached_property
    def header(self) -> list[str]:
        return list(self.data.column_names)

    def find(self, *names: str) -> list[str]:
        """The column names that match any of `names`, in the order of `names`."""
        return [each for name in names for each in self.header if heading(each) == heading(name)]

    def position(self, column: int | str) -> int:
        """A column's position. Case and punctuation count only if a name matches exactly."""
        if isinstance(column, int):
            return column
        matches = [each for each in self.header if each == column] or self.find(column)
        if not matches:
            raise unknown(f"column of {self.where}:", column, filter(None, self.header))
        if len(matches) > 1:
            raise UserError(
                f"{self.where} has {len(matches)} columns {column!r}. Rename all but one."
            )
        return self.header.index(matches[0])

    def line(self, row: int) -> str:
        """Name a row in a message."""
        return f"line {self.lines[row]}" if len(self.lines) else f"row {row + 1}"

    def place(self, row: int, column: int | str) -> str:
        """Name a cell in a message."""
        return f"{self.where}, {self.line(row)}, column {self.header[self.position(column)]!r}"

    def categorical(self, column: int | str) -> Categorical:
        return Categorical.of(self.data[self.position(column)])

    def texts(self, column: int | str) -> list[str]:
        """A column's cells as stripped text, with '' for a missing value."""
        values = self.data[self.position(column)]
        return values.to_pylist() if len(self.lines) else Categorical.of(values).tolist()

    def is_numeric(self, column: int | str) -> bool:
        """Whether a column has a numeric type. In a text file, none has."""
        kind = self.data[self.position(column)].type
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))

    def numbers(self, column: int | str, decimal: DecimalMark | None = None) -> NDArray[np.float64]:
        """Parse a column as finite numbers, with a decimal point or a decimal comma."""
        if not self.is_numeric(column):
            return parse_numbers(
                self.texts(column), lambda row: self.place(row, column), decimal, self.doubt_points
            )
        values = self.data[self.position(column)]
        numbers: NDArray[np.float64] = values.to_numpy().astype(np.float64)
        if not (finite := np.isfinite(numbers)).all():
            row = int(finite.argmin())
            fault = f"{numbers[row]} is not finite" if values[row].is_valid else "the cell is empty"
            raise UserError(f"{self.place(row, column)}: {fault}. Correct it, or remove the row.")
        return numbers


def heading(text: str) -> str:
    """Normalise a column name, so that `File Name`, `file_name` and `filename` are equal."""
    return re.sub(r"[\W_]+", "", text.casefold())


def is_class_heading(name: str) -> bool:
    """Whether a column name suggests labels or predictions."""
    return bool(re.search(r"label|class|categor|target|pred|tru(e|th)|^(gt|y)$", heading(name)))


def cell_text(value: Any) -> str:
    """Format a JSON or Parquet value as it would appear in a CSV cell."""
    if isinstance(value, bool):
        value = int(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def _category_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    # macOS splits the accents in file names, and other systems compose them.
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


# Delimited text


class Header(NamedTuple):
    """Where a file's rows start, how they are delimited, and what their columns are called."""

    delimiter: str
    line: int
    """The last line above the rows."""
    names: list[str]
    in_file: bool = True
    """False if the file has no header row, so that `names` are numbered."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    """Stripped, and without trailing empty cells."""


class CsvFile:
    """A delimited text file. One of three methods gives its `Header`, which `read` takes."""

    def __init__(self, path: Path, limit: int = MAX_TEXT_BYTES) -> None:
        self._path, self._text, self._delimiters = path, read_text(path, limit), f"{_DELIMITERS} "
        if stated := _SEP_LINE.match(self._text):
            self._delimiters, self._text = stated[1], self._text[stated.end() :]

    def find_header(
        self, known: Collection[str], is_data: Callable[[str], object] = lambda cell: False
    ) -> Header | None:
        """The top row with the most `known` names, then the most words. None if none has any.

        It must lie above every row with a cell that `is_data` accepts.
        """
        wanted, best, found = set(map(heading, known)) - {""}, (0, 0, 0), None
        for delimiter in self._delimiters.strip(" "):
            for line, cells in self._top_rows(delimiter):
                if any(map(is_data, cells)):
                    break
                # Under the wrong delimiter, a cell such as `,energy` would still match.
                whole = [cell for cell in cells if cell and cell == cell.strip(_DELIMITERS)]
                hits = len(wanted.intersection(map(heading, whole)))
                rank = hits, sum(not is_number(cell) for cell in whole), -line
                if hits and rank > best:
                    best, found = rank, Header(delimiter, line, cells)
        return found

    def guess_header(self, decimal: DecimalMark | None = None) -> Header:
        """The header of a table of numbers: the fullest row above the first number, if any.

        Without one, the columns are column1, column2 and so on, or `value` if there is only one.
        """
        delimiter, rows = self._guess_rows()
        start = next((at for at, row in enumerate(rows) if any(map(_is_value, row.cells))), 1)
        if start and delimiter != " ":
            line, cells = max(rows[:start], key=lambda row: sum(map(bool, row.cells)))
            return Header(delimiter, line, cells)
        if start or _may_be_misread([row.cells for row in rows], decimal):
            raise UserError(f"{self._path} has no header row. Add a row that names the columns.")
        header = _numbered_header(delimiter, rows, "column")
        return header._replace(names=["value"]) if len(header.names) == 1 else header

    def numbered_header(self, is_data: Callable[[str], object]) -> Header:
        """Name the columns 1, 2 and so on, from the first row with a cell that `is_data` takes."""
        delimiter, rows = self._guess_rows()
        start = next((at for at, row in enumerate(rows) if any(map(is_data, row.cells))), 0)
        return _numbered_header(delimiter, rows[start:], "")

    def read(self, header: Header, class_columns: Collection[str] = ()) -> Table:
        """Parse the rows under a header, except blank ones and repeats of the header.

        A final row of totals is refused. In `class_columns`, a word such as `average` is a class.
        """
        frame, width = self._parse(header), len(header.names)
        if (beyond := (frame.iloc[:, width:] != "").any(axis=1)).any():
            raise UserError(
                f"{self._path}, line {beyond.idxmax()}, has more cells than the header's {width}. "
                f"Put quotes around values that hold {header.delimiter!r}."
            )
        frame = frame.iloc[:, :width]
        is_repeat = (frame == header.names).all(axis=1) & header.in_file
        frame = frame[(frame != "").any(axis=1) & ~is_repeat]
        if frame.empty:
            raise UserError(
                f"{self._path} has no rows under its header. Check that it is complete."
            )
        data = pa.Table.from_pandas(frame, preserve_index=False).rename_columns(header.names)
        # Semicolons come from the locales in which 1.234 is a thousand.
        doubt_points = header.delimiter == ";"
        table = Table(str(self._path), data, header.in_file, frame.index.to_numpy(), doubt_points)
        _refuse_summary_row(table, class_columns if header.in_file else header.names)
        return table

    def _parse(self, header: Header) -> Any:
        """A DataFrame of the stripped cells under a header, indexed by line number."""
        import pandas as pd

        text = "\n" * header.line + (self._text + "\n").split("\n", header.line)[-1]
        # Spreadsheets pad rows with empty cells, which pandas must expect.
        width = max(len(cells) for _, cells in self._split_top(header.delimiter))
        if (lines := text.count("\n")) * width > MAX_CELLS:
            raise UserError(f"{self._path} is past the limit of {MAX_CELLS:,} cells. Split it.")
        try:
            frame = pd.read_csv(
                io.BytesIO(text.encode()),
                sep=r"\s+" if header.delimiter == " " else header.delimiter,
                names=range(width),
                dtype="string[pyarrow]",
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            raise UserError(
                f"Cannot read {self._path}: {str(error).rpartition('C error: ')[2].strip()}. Close "
                f"every quote, and put quotes around values that hold {header.delimiter!r}."
            ) from error
        frame.index += 1
        if len(frame) < lines:  # some quoted cells span several lines
            breaks = frame.apply(lambda column: column.str.count("\n"))
            frame.index += breaks.to_numpy(int).sum(axis=1).cumsum()
        return frame.apply(lambda column: column.str.strip())

    def _split_top(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            io.StringIO(self._text[:MIB]), delimiter=delimiter, skipinitialspace=True
        )
        with suppress(csv.Error):  # under the wrong delimiter, quotes fall anywhere
            for cells in islice(filter(None, reader), _HEADER_WITHIN):
                yield reader.line_num, cells

    def _top_rows(self, delimiter: str) -> Iterator[_Row]:
        for line, cells in self._split_top(delimiter):
            if filled := [at for at, cell in enumerate(cells) if cell.strip()]:
                yield _Row(line, [cell.strip() for cell in cells[: filled[-1] + 1]])

    def _guess_rows(self) -> tuple[str, list[_Row]]:
        """Choose a delimiter without a header's help. Returns it and the top rows, less titles."""
        # Commas come late here, since they may be decimal marks.
        order = sorted(self._delimiters, key=lambda each: ", ".find(each))
        top = {delimiter: list(self._top_rows(delimiter)) for delimiter in order}
        for delimiter, rows in top.items():
            lower = rows[len(rows) // 2 :]
            split = [row for row in rows if len(row.cells) > 1]
            is_common = 2 * sum(len(row.cells) > 1 for row in lower) > len(lower)
            if is_common and not all(is_number(delimiter.join(row.cells)) for row in split):
                return delimiter, list(dropwhile(_is_title, rows))
        single = max(top, key=lambda each: sum(is_number(row.cells[0]) for row in top[each]))
        if not top[single]:
            raise UserError(f"{self._path} holds no table. Check that it is the right file.")
        return single, top[single]


def _is_value(cell: str) -> bool:
    """Whether a cell is a number or marks a missing one, and so cannot be a column name."""
    return looks_numeric(cell) or (cell != "" and cell.lower() in MISSING_NUMBER)


def _is_title(row: _Row) -> bool:
    """Whether a row above several columns is one text, which is no number and no file name."""
    return len(row.cells) == 1 and not re.search(r"^[-+.,\d]+$|\.[a-zA-Z]+$", row.cells[0])


def _numbered_header(delimiter: str, rows: Sequence[_Row], prefix: str) -> Header:
    # Between spaces, a longer row has a space in one of its values, and is refused.
    width = max(len(row.cells) for row in (rows[:1] if delimiter == " " else rows))
    names = [f"{prefix}{number}" for number in range(1, width + 1)]
    return Header(delimiter, rows[0].line - 1, names, in_file=False)


def _may_be_misread(rows: list[list[str]], decimal: DecimalMark | None) -> bool:
    """Whether rows of numbers could be read in two ways if there is no header.

    The first may be a header such as pandas' 0, 1, 2, and `0,53` may be one number or two.
    """
    first, second = rows[0], rows[1] if len(rows) > 1 else []
    if len(first) == 1:
        return first == ["0"] or (not decimal and any("," in cells[0] for cells in rows))
    numbers = [cell for cell in first if is_number(cell)]
    under = [low for high, low in zip(first, second, strict=False) if is_number(high)]
    above_fractions = all(map(str.isdecimal, numbers)) and not any(map(str.isdecimal, under))
    return above_fractions or numbers == [str(at) for at in range(len(numbers))]


def _refuse_summary_row(table: Table, class_columns: Collection[str]) -> None:
    """Raise if a word such as `Total` makes the last row a summary and not a sample."""
    last = [column[-1].as_py() for column in table.data.columns]
    if len(table) == 1 or _SUMMARIES.isdisjoint(map(heading, last)):
        return
    columns = list(map(table.texts, range(len(last))))
    for name, column, word in zip(table.header, columns, last, strict=True):
        if heading(word) not in _SUMMARIES or column.count(word) > 1:
            continue
        others = [cells for cells in columns if cells is not column]
        texts = [cells for cells in others if cells[-1] and not is_number(cells[-1])]
        unique = {heading(cells[-1]) for cells in texts if cells.count(cells[-1]) == 1}
        if unique - _SUMMARIES - {"all", ""}:
            continue  # the row names a sample of its own
        of_classes = is_class_heading(name) or name in table.find(*class_columns)
        has_gap = any(not cells[-1] and all(cells[:-1]) for cells in others)
        if has_gap or not (texts or of_classes) or any(map(_last_is_total, others)):
            raise UserError(
                f"{table.where}, {table.line(-1)}, looks like a summary ({word!r}), which would "
                "count as a sample. Remove the row, or move it up if it is one."
            )


def _last_is_total(cells: list[str]) -> bool:
    """Whether the last cell of a column of non-integers is the sum or the mean of the others."""
    try:
        values = parse_numbers(cells, str)
    except UserError:
        return False
    above = values[:-1]
    varied = np.ptp(above) > 0 and (above % 1).any()
    return bool(varied and np.isclose(values[-1], [above.sum(), above.mean()], 1e-3).any())
