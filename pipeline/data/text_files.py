"""Reading text, JSON and TOML files that users write, with size limits and clear errors."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from pipeline.runtime.limits import MAX_TEXT_BYTES, MIB, in_units
from store.errors import UserError

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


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
    """Yield (line number, text) for each non-empty line, without a spreadsheet's additions.

    Those are trailing empty cells, and quotes around the whole line.
    """
    for number, line in enumerate(re.finditer(r".*\n|.+", read_text(path, limit)), 1):
        # Concatenating files leaves a BOM at the start of a line.
        if text := unquoted(line[0].strip().lstrip("\ufeff").rstrip(",;\t ")):
            yield number, text


def unquoted(text: str) -> str:
    """Remove the double quotes that a spreadsheet put around a value."""
    quoted = _QUOTED.fullmatch(text)
    return quoted[1].replace('""', '"').strip() if quoted else text
