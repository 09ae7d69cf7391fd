"""Numbers as spreadsheets write them in any locale, refused where they can be read two ways."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from store.errors import UserError

DecimalMark = Literal[".", ","]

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
_TWO_WAYS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:[eE][-+]?[0-9]+)?")
_NOT_PLAIN = re.compile(r"[^-+0-9.eE]")


def is_number(text: str) -> bool:
    """Whether the text is a number with either decimal mark."""
    return any(grammar.fullmatch(text) for grammar in _GRAMMAR.values())


def parse_numbers(
    texts: Sequence[str],
    place: Callable[[int], str],
    decimal: DecimalMark | None = None,
    doubt_points: bool = False,
) -> NDArray[np.float64]:
    """One column's finite numbers. `place(row)` starts a message about a cell.

    The column shares one decimal mark: `decimal`, else the one that some cell proves. Where no
    cell does, 1,234 is refused, and so is 1.234 with `doubt_points`.
    """
    values = None
    if decimal != "," and not doubt_points and not _NOT_PLAIN.search("".join(texts)):
        with suppress(ValueError):  # the slow path names the cell
            values = np.array(texts, np.float64)
    if values is None:
        cells = [text.replace("\N{MINUS SIGN}", "-") for text in texts]
        mark = decimal or _proven_mark(cells, place, doubt_points)
        for row, cell in enumerate(cells):
            if not _GRAMMAR[mark].fullmatch(cell):
                style = f" with the decimal mark {mark!r}" if is_number(cell) else ""
                fault = f"{cell!r} is not a number{style}" if cell else "the cell is empty"
                raise UserError(f"{place(row)}: {fault}. Mend it, or remove the row.")
        values = np.array([cell.translate(_TO_PYTHON[mark]) for cell in cells], np.float64)
    if not (finite := np.isfinite(values)).all():
        row = int(finite.argmin())
        raise UserError(f"{place(row)}: {texts[row]!r} is too large. Mend it, or remove the row.")
    return values


def _proven_mark(cells: list[str], place: Callable[[int], str], doubt_points: bool) -> str:
    proofs = (
        fits[0]
        for cell in cells
        if len(fits := [mark for mark, rule in _GRAMMAR.items() if rule.fullmatch(cell)]) == 1
    )
    mark = next(proofs, None if doubt_points else ".")
    for row, cell in enumerate(cells):
        # Next to 0,5 the cell 1.234 may be a thousand, or a number that escaped conversion.
        if _TWO_WAYS.fullmatch(cell) and (mark is None or mark not in cell):
            raise UserError(
                f"{place(row)}: {cell!r} may be a fraction or a number in the thousands. "
                "Save the column with four or more decimals and no thousands separator."
            )
    return mark or "."
