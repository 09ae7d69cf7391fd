"""The reader of text files and delimited tables, as editors and spreadsheets save them.

Manifests, lists, class-name files and score tables all go through it. It detects the encoding, the
delimiter and the header row, and keeps line numbers for error messages.
"""

import csv
import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from bs4.dammit import UnicodeDammit
from numpy.typing import NDArray

from pipeline.data.limits import MAX_CELLS, MAX_TEXT_BYTES, MIB, in_units
from store.errors import UserError, listed, unknown
from store.stats.numbers import DecimalMark, is_number, parse_numbers

# In order of priority. Tab is first so that a single column is not split at decimal commas.
_DELIMITERS = "\t;,|"
_HEADER_WITHIN = 50
_END = "\0"  # a sentinel line: `read_text` refuses files that contain it
_SUMMARIES = {"total", "totals", "grandtotal", "sum", "average", "mean"}
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)


# Text files


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a text file in any common encoding, with no BOM and with newlines normalised."""
    try:
        size = path.stat().st_size if path.is_file() else limit  # a pipe states no size
        with path.open("rb") as file:
            data = file.read(size + 1) if size <= limit else b""
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if max(size, len(data)) > limit:
        raise UserError(
            f"{path} is larger than {in_units(limit)}, the limit for this kind of text file. "
            "Check that it is the right file, or split it."
        )
    if not data:
        return ""
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise UserError(f"{path} is not text. Save it as UTF-8 text.")
    return re.sub(r"\r+\n|\r", "\n", text)


def read_json(path: Path, limit: int = MAX_TEXT_BYTES) -> Any:
    """Read a JSON file that a user may have written or edited."""
    text = read_text(path, limit)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Correct it.") from error


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file that a user wrote."""
    try:
        return tomllib.loads(read_text(path, MIB))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and a path with "
            "backslashes needs 'single quotes'."
        ) from error


def read_lines(path: Path, limit: int = MAX_TEXT_BYTES) -> Iterator[tuple[int, str]]:
    """Yield (line number, text) for each non-empty line, without trailing empty cells."""
    for number, line in enumerate(_lines_of(read_text(path, limit)), 1):
        if (kept := _unpadded(line)) and kept != '""':
            yield number, kept


def unquoted(text: str) -> str:
    """Remove the double quotes that a spreadsheet put around a value."""
    quoted = len(text) > 1 and text[0] == text[-1] == '"'
    return text[1:-1].replace('""', '"').strip() if quoted else text


def _lines_of(text: str) -> Iterator[str]:
    """Yield each line with its newline. `StringIO` would copy the text at 4 bytes a character."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _unpadded(line: str) -> str:
    """Strip trailing empty cells, and the BOM that concatenating files leaves in a line."""
    return line.strip().lstrip("\ufeff").rstrip(",;\t ")


# Tables


@dataclass(frozen=True)
class Table:
    """A table's header and columns, with each cell as stripped text."""

    path: Path
    delimiter: str
    header: tuple[str, ...]
    columns: tuple[list[str], ...]
    lines: list[int]
    """The line of the file on which each row ends."""

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, *names: str) -> list[str]:
        """The column names that match any of `names`, in the order of `names`."""
        return [each for name in names for each in self.header if heading(each) == heading(name)]

    def texts(self, name: str) -> list[str]:
        """The cells of one column."""
        matches = [each for each in self.header if each == name] or self.find(name)
        if not matches:
            raise unknown(f"column of {self.path}:", name, filter(None, self.header))
        if len(matches) > 1:
            raise UserError(f"{self.path} has {len(matches)} columns {name!r}. Rename all but one.")
        return self.columns[self.header.index(matches[0])]

    def numbers(self, name: str, decimal: DecimalMark | None = None) -> NDArray[np.float64]:
        """Parse one column as finite numbers, with a decimal point or a decimal comma."""
        return parse_numbers(
            self.texts(name),
            lambda row: f"{self.path}, line {self.lines[row]}, column {name!r}",
            decimal,
            # Semicolons come from the locales in which 1.234 is a thousand.
            doubt_points=self.delimiter == ";",
        )


class NoHeaderError(UserError):
    """No row near the top of a table has one of the expected column names."""


def read_table(
    path: Path,
    known: Collection[str] = (),
    *,
    class_columns: Collection[str] = (),
    is_value: Callable[[str], bool] | None = None,
    limit: int = MAX_TEXT_BYTES,
) -> Table:
    """Read a table with a header, which must have at least one of the `known` names, if any.

    The header is the row near the top with the most known names, then with the most words. It must
    come before any row with a cell that `is_value` accepts. Title rows, blank rows and repeats of
    the header are dropped. A final row of totals is refused, except in `class_columns`, where a
    word such as `average` is a class name.
    """
    text = read_text(path, limit)
    delimiters = _DELIMITERS
    if stated := _SEP_LINE.match(text):
        delimiters, text = stated[1], text[stated.end() :]
    delimiter, header_line, header = _find_header(path, text, delimiters, known, is_value)
    return _parse_rows(path, text, delimiter, header, header_line, class_columns)


def read_headless(path: Path, decimal: DecimalMark | None = None) -> Table:
    """Read a table of numbers with no header, naming its columns column1, column2 and so on.

    A single column is named `value`. Cells may be separated by spaces, as `numpy.savetxt` does.
    """
    titles = title_lines(path)
    text = "\n" * titles + read_text(path).split("\n", titles)[-1]
    top = [unquoted(line) for n, line in islice(read_lines(path), _HEADER_WITHIN) if n > titles]
    # One column, unless it starts with 0 (pandas' default header) or commas may be delimiters.
    if top and is_number(top[0]) and top[0] != "0" and (decimal or "," not in "".join(top)):
        return _parse_rows(
            path, "\n".join(map(_unpadded, text.split("\n"))), "\t", ["value"], 0, ()
        )
    for delimiter in "" if all(map(is_number, top)) else "\t;|, ":
        with suppress(csv.Error):
            first, *below = [cells for _, cells in islice(_rows(text, delimiter), 2)] or [[]]
            if len(first) > 1 and not _may_be_numeric_header(first, below[0] if below else []):
                header = [f"column{at}" for at in range(1, len(first) + 1)]
                return _parse_rows(path, text, delimiter, header, 0, header)
    raise NoHeaderError(f"{path} has no header row. Add a row that names the columns.")


def read_numbered(path: Path, is_value: Callable[[str], bool]) -> Table:
    """Read a manifest with no header, naming its columns 1, 2 and so on.

    It starts at the first row of several cells of which `is_value` accepts one, if there is one.
    """
    text = read_text(path)
    starts = []
    for order, delimiter in enumerate(f"{_DELIMITERS} "):
        with suppress(csv.Error):
            for line, cells in islice(_rows(text[: 2**20], delimiter), _HEADER_WITHIN):
                if len(cells) > 1:
                    starts.append((not any(map(is_value, cells)), order, line, delimiter))
    if not starts:
        raise UserError(f"{path} has only one column. Drop ::column= and ::label-column=.")
    _, _, start, delimiter = min(starts)
    width = 0
    with suppress(csv.Error):  # `_parse_rows` names the line
        for line, cells in islice(_rows(text, delimiter), start + _HEADER_WITHIN):
            width = max(width, len(cells) * (line >= start))
            if width and delimiter == " ":
                break  # a longer row has a space in its path, and is refused
    header = [str(number) for number in range(1, width + 1)]
    return _parse_rows(path, text, delimiter, header, start - 1, header)


def title_lines(path: Path) -> int:
    """Count the title lines above a table that has no header. 0 for any other table.

    A line with one cell cannot be the header of several columns.
    """

    def is_title(line: str) -> bool:
        return not (is_number(line) or set(line.removeprefix("sep=|")) & set(_DELIMITERS))

    top = dict(islice(read_lines(path), _HEADER_WITHIN))
    titles = list(takewhile(lambda number: is_title(top[number]), top))
    lines = list(top.values())[len(titles) :]
    if not titles or all(is_number(unquoted(line)) for line in lines):
        return 0
    for delimiter in _DELIMITERS:
        first, *rows = (line.split(delimiter) for line in lines)
        has_value = any(is_number(cell) and not cell.isdecimal() for cell in map(str.strip, first))
        if has_value and len(first) > 1 and all(len(row) == len(first) for row in rows):
            return titles[-1]
    return 0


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


def _find_header(
    path: Path,
    text: str,
    delimiters: str,
    known: Collection[str],
    is_value: Callable[[str], bool] | None,
) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line number and its cells."""
    wanted = set(map(heading, known)) - {""}
    candidates = []
    for order, delimiter in enumerate(delimiters):
        with suppress(csv.Error):  # under the wrong delimiter, quotes fall anywhere
            for line, cells in islice(_rows(text[: 2**20], delimiter), _HEADER_WITHIN):
                if is_value and len(cells) > 1 and any(map(is_value, cells)):
                    candidates.append(((0, 0, -line, -order), (delimiter, line, cells)))
                    break
                # Ignore cells that start with another delimiter, such as `,energy` split by tabs.
                whole = [cell for cell in cells if cell and cell[0] not in delimiters]
                hits = len(wanted.intersection(map(heading, whole)))
                words = sum(not is_number(cell) for cell in whole)
                candidates.append(((hits, words, -line, -order), (delimiter, line, cells)))
    if not candidates:
        raise UserError(f"{path} holds no table. Check that it is the right file.")
    (hits, words, _, _), best = max(candidates)
    if not (hits if wanted else words):
        names = f" with one of: {listed(known, 8)}" if wanted else ""
        raise NoHeaderError(
            f"{path} has no header row{names}. Its fullest row is: {listed(best[2])[:200]}. "
            "Add a row that names the columns."
        )
    return best


def _may_be_numeric_header(first: list[str], second: list[str]) -> bool:
    """Whether a first row may be the header 0, 1, 2, ... that pandas gives unnamed columns."""
    numbers = [cell for cell in first if is_number(cell)]
    under = [low for high, low in zip(first, second, strict=False) if is_number(high)]
    above_fractions = all(map(str.isdecimal, numbers)) and not any(map(str.isdecimal, under))
    return above_fractions or numbers == [str(at) for at in range(len(numbers))]


def _parse_rows(
    path: Path,
    text: str,
    delimiter: str,
    header: list[str],
    header_line: int,
    class_columns: Collection[str],
) -> Table:
    if text.count("\n") * len(header) > MAX_CELLS:
        raise UserError(f"{path} is past the limit of {MAX_CELLS:,} cells. Split it.")
    columns: tuple[list[str], ...] = tuple([] for _ in header)
    lines = []
    line = 0
    try:
        for line, cells in _rows(text, delimiter):
            if line <= header_line or cells == header:
                continue
            if len(cells) > len(header):
                raise UserError(
                    f"{path}, line {line}, has {len(cells)} cells under a header of "
                    f"{len(header)}. Put quotes around values that hold {delimiter!r}."
                )
            lines.append(line)
            for column, cell in zip(columns, cells + [""] * len(header), strict=False):
                column.append(cell)
    except csv.Error as error:
        raise UserError(
            f"Cannot read {path} after line {line}: {error}. Check its quotes."
        ) from error
    if not lines:
        raise UserError(f"{path} has no rows under its header. Check that it is complete.")
    table = Table(path, delimiter, tuple(header), columns, lines)
    if word := _summary_word(table, class_columns):
        raise UserError(
            f"{path}, line {lines[-1]}, looks like a summary ({word!r}), which would count as a "
            "sample. Remove the row, or move it up if it is one."
        )
    return table


def _summary_word(table: Table, class_columns: Collection[str]) -> str | None:
    """The word, such as `Total`, that makes the last row a summary and not a sample."""
    for name, column in zip(table.header, table.columns, strict=True):
        word = column[-1]
        if heading(word) not in _SUMMARIES or len(column) == 1 or column.count(word) > 1:
            continue
        others = [cells for cells in table.columns if cells is not column]
        texts = [cells for cells in others if cells[-1] and not is_number(cells[-1])]
        if any(cells.count(cells[-1]) == 1 and heading(cells[-1]) not in _SUMMARIES | {"all", ""}
               for cells in texts):  # fmt: skip
            continue  # the row names a sample of its own
        of_classes = is_class_heading(name) or name in table.find(*class_columns)
        has_gap = any(not cells[-1] and all(cells[:-1]) for cells in others)
        if has_gap or not (texts or of_classes) or any(map(_last_is_total, others)):
            return word
    return None


def _last_is_total(cells: list[str]) -> bool:
    """Whether the last cell of a column of non-integers is the sum or the mean of the others."""
    try:
        values = parse_numbers(cells, str)
    except UserError:
        return False
    above = values[:-1]
    varied = np.ptp(above) > 0 and (above % 1).any()
    return bool(varied and np.isclose(values[-1], [above.sum(), above.mean()], 1e-3).any())


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for each non-blank row, without trailing empty cells."""
    # An unclosed quote would swallow the rows below it, and with them this last line. csv's strict
    # mode notices that too, but it also refuses a space after a closing quote.
    lines = chain(_lines_of(text), [_END])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if row == [_END]:
            return
        if row and row[-1].endswith(_END):
            raise csv.Error("a quote is never closed")
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells
