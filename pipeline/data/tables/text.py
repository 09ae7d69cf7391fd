"""Text files, as editors and spreadsheets save them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from pipeline.data.limits import MAX_TEXT_BYTES, in_units
from store.errors import UserError


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A file's text, with no byte order mark and with every line ending as a newline."""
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
    """The value of a JSON file that a user may have written or edited."""
    text = read_text(path, limit)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Correct it.") from error


def lines_of(text: str) -> Iterator[str]:
    """Each line with its newline. `StringIO` would copy the text at four bytes a character."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def read_lines(path: Path, limit: int = MAX_TEXT_BYTES) -> Iterator[tuple[int, str]]:
    """The numbered lines that hold something, less the padding that spreadsheets add."""
    for number, line in enumerate(lines_of(read_text(path, limit)), 1):
        if (kept := unpadded(line)) and kept != '""':
            yield number, kept


def unpadded(line: str) -> str:
    """A line without empty cells at its end, and the byte order mark that joining files leaves."""
    return line.strip().lstrip("\ufeff").rstrip(",;\t ")


def unquoted(text: str) -> str:
    """A value without the double quotes that a spreadsheet put around it."""
    quoted = len(text) > 1 and text[0] == text[-1] == '"'
    return text[1:-1].replace('""', '"').strip() if quoted else text
