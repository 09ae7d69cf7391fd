"""Text files, as editors and spreadsheets save them."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.data.limits import MAX_TEXT_BYTES, MIB, in_units
from store.errors import UserError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A file's text, with no byte order mark and with every line ending as a newline.

    Unicode is read exactly, and anything else as Windows-1252, which is what Excel and Notepad
    write in western locales. A statistical guess would garble the short files that we get.
    """
    try:
        too_large = path.stat().st_size > limit
        with path.open("rb") as file:
            data = bytearray()
            # A pipe or a device states no size, and one large read would reserve the whole limit.
            while not too_large and (block := file.read(MIB)):
                data += block
                too_large = len(data) > limit
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if too_large:
        raise UserError(
            f"{path} is larger than {in_units(limit)}, the limit for this kind of text file. "
            "Check that it is the right file, or split it."
        )
    marked = [encoding for marks, encoding in _MARKS if data.startswith(marks)]
    for encoding in marked or ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return re.sub(r"\r+\n|\r", "\n", text)
    raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8 text.")


def lines_of(text: str) -> Iterator[str]:
    """Each line with its newline. `StringIO` would copy the text at four bytes a character."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def read_lines(path: Path, limit: int = MAX_TEXT_BYTES) -> Iterator[tuple[int, str]]:
    """The numbered lines that hold something, less the padding that spreadsheets add."""
    for number, line in enumerate(lines_of(read_text(path, limit)), 1):
        # Joining files leaves the byte order mark of each in the middle.
        if (kept := line.strip().lstrip("\ufeff").rstrip(",;\t ")) and kept != '""':
            yield number, kept


def unquoted(text: str) -> str:
    """A value without the double quotes that a spreadsheet put around it."""
    quoted = len(text) > 1 and text[0] == text[-1] == '"'
    return text[1:-1].replace('""', '"').strip() if quoted else text
