"""Parsing of numbers in any locale, such as 1.234,5. Ambiguous numbers are refused."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Literal
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from store.errors import UserError

DecimalMark = Literal[".", ","]

MISSING = frozenset({"", "n/a", "#n/a", "nan", "<na>"})
"""Cells that stand for a missing value, in lower case."""

MISSING_NUMBER = MISSING | {"na", "n.a.", "null", "none", "?", "-", "--", "\N{EM DASH}"}
"""Missing values in a numeric column. In a text column the extra ones may be real values."""

_SPACERS = " '’\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_OTHER = {".": ",", ",": "."}
_GRAMMAR = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_SPACERS}][0-9]{{3}})+)"
        rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in _OTHER.items()
}
_TO_PYTHON = {mark: str.maketrans(mark, ".", other + _SPACERS) for mark, other in _OTHER.items()}
_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:[eE][-+]?[0-9]+)?")
_NUMBER_LIKE = re.compile(
    r"(tensor)?[-+−–('=\[$€£ ]*([.,]?\d[-+\d.,eE%'’\s]*[)\]$€£-]*|nan|inf(inity)?|∞)"
    r"|(?-i:#[#A-Z/0]{3,}[!?]?)",
    re.IGNORECASE,
)
_NOT_PLAIN = re.compile(r"[^-+0-9.eE]")


def is_number(text: str) -> bool:
    """Whether the text is a number with either decimal mark."""
    return bool(_fitting_marks(text))


def looks_numeric(text: str) -> bool:
    """Whether the text is meant as a number, even if malformed, as `(1.5)` and `#DIV/0!` are."""
    return _NUMBER_LIKE.fullmatch(normalize("NFKC", text)) is not None


def parse_numbers(
    texts: Sequence[str],
    place: Callable[[int], str],
    decimal: DecimalMark | None = None,
    doubt_points: bool = False,
) -> NDArray[np.float64]:
    """Parse a column of finite numbers. `place(row)` names a cell in error messages.

    The whole column uses one decimal mark: `decimal`, or else the one that an unambiguous cell
    shows. If no cell shows it, 1,234 is refused, and so is 1.234 with `doubt_points`.
    """
    values = None
    if decimal != "," and not doubt_points and not _NOT_PLAIN.search("".join(texts)):
        # On failure, the slower parser below reports which cell is invalid.
        with suppress(ValueError):
            values = np.array(texts, np.float64)
    if values is None:
        cells = [text.replace("\N{MINUS SIGN}", "-") for text in texts]
        mark = decimal or _infer_decimal_mark(cells, place, doubt_points)
        for row, cell in enumerate(cells):
            if not _GRAMMAR[mark].fullmatch(cell):
                style = f" with the decimal mark {mark!r}" if is_number(cell) else ""
                fault = f"{cell!r} is not a number{style}" if cell else "the cell is empty"
                raise UserError(f"{place(row)}: {fault}. Correct it, or remove the row.")
        values = np.array([cell.translate(_TO_PYTHON[mark]) for cell in cells], np.float64)
    if not (finite := np.isfinite(values)).all():
        row = int(finite.argmin())
        raise UserError(
            f"{place(row)}: {texts[row]!r} is too large. Correct it, or remove the row."
        )
    return values


def plain_numbers(texts: Iterable[str]) -> dict[str, str | None]:
    """Rewrite the texts that are numbers with a decimal point and no thousands separator.

    The texts may come from several files. A number such as 2.685 is read as the other texts use
    its separator, and maps to None if they do not settle that.

    >>> plain_numbers(["1.234,5", "2.685", "cat"])
    {'1.234,5': '1234.5', '2.685': '2685'}
    """
    cells = {text: normalize("NFKC", text).replace("\N{MINUS SIGN}", "-") for text in texts}
    fitting = {text: marks for text, cell in cells.items() if (marks := _fitting_marks(cell))}
    proofs = {text: marks[0] for text, marks in fitting.items() if len(marks) == 1}
    decimal = {mark for text, mark in proofs.items() if mark in text}
    thousands = {_OTHER[mark] for text, mark in proofs.items() if _OTHER[mark] in text}
    in_doubt = {
        text: "," if "," in text else "." for text in fitting if _AMBIGUOUS.fullmatch(cells[text])
    }
    plain: dict[str, str | None] = {}
    for text, marks in fitting.items():
        mark = in_doubt.get(text, marks[0])
        if text not in in_doubt or mark in decimal - thousands:
            plain[text] = cells[text].translate(_TO_PYTHON[mark])
        elif mark in thousands - decimal:
            plain[text] = cells[text].translate(_TO_PYTHON[_OTHER[mark]])
        else:
            plain[text] = None
    return plain


def _fitting_marks(cell: str) -> list[str]:
    """Return the decimal marks under which a cell parses as a number."""
    return [mark for mark, rule in _GRAMMAR.items() if rule.fullmatch(cell)]


def _infer_decimal_mark(cells: list[str], place: Callable[[int], str], doubt_points: bool) -> str:
    proofs = (fits[0] for cell in cells if len(fits := _fitting_marks(cell)) == 1)
    mark = next(proofs, None if doubt_points else ".")
    for row, cell in enumerate(cells):
        # In a column with decimal commas, 1.234 may mean 1234 or an unconverted decimal.
        if _AMBIGUOUS.fullmatch(cell) and (mark is None or mark not in cell):
            raise UserError(
                f"{place(row)}: {cell!r} may be a fraction or a number in the thousands. "
                "Save the column with four or more decimals and no thousands separator."
            )
    return mark or "."
