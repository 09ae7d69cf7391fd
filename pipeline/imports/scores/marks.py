"""The columns that mark which dataset each row of a table belongs to."""

import unicodedata
from collections.abc import Iterator
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from pipeline.data.labels import whole_number
from pipeline.imports.scores.job import Input
from pipeline.imports.scores.layout import Layout
from pipeline.imports.scores.pieces import Piece, Side
from pipeline.imports.scores.sheets import Cells, Rows, Sheet
from store.errors import UserError, listed
from store.records import ID, Role

MAX_DATASETS = 1_000

_TRUTH = dict.fromkeys(("1", "true", "t", "yes", "y", "wahr", "vrai", "verdadero"), True)
_TRUTH |= dict.fromkeys(("0", "false", "f", "no", "n", "falsch", "faux", "falso"), False)
_IS_OOD = {"ood": True, "out": True, "id": False, "in": False}
_FLAGS = ("ood-if-negative", "is-ood", "is-id")


def groups(rows: Rows, codes: Rows) -> list[Rows]:
    """The rows of each code. Both the groups and their rows keep the order of the file."""
    order = codes.argsort(kind="stable")
    parts = np.split(rows[order], np.flatnonzero(np.diff(codes[order])) + 1)
    return sorted(parts, key=lambda part: int(part[0]))


def filled(sheet: Sheet, column: int, cells: Cells) -> Cells:
    """Refuse a column with a gap."""
    if "" in cells.texts:
        row = int((cells.codes == cells.texts.index("")).argmax())
        raise UserError(f"{sheet.place(row, column)}: the cell is empty. Fill it in every row.")
    return cells


def check_spelling(sheet: Sheet, column: int, cells: Cells) -> None:
    """Refuse two spellings of one name, which would split its rows in two."""
    seen: dict[str, str] = {}
    for code, text in enumerate(cells.texts):
        plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")
        if (other := seen.setdefault(plain, text)) != text:
            place = sheet.place(int((cells.codes == code).argmax()), column)
            raise UserError(f"{place}: {text!r} is elsewhere {other!r}. Spell it in one way.")


def datasets_of(file: Input, layout: Layout) -> Iterator[tuple[Piece, Rows]]:
    """Each dataset's rows, and a piece that has its name and role but no scores yet."""
    sheet, parts = layout.sheet, layout.parts
    outlying, roles = _outlying(layout), _roles(layout)
    if "dataset" in parts:
        names = filled(sheet, parts["dataset"], sheet.cells(parts["dataset"]))
        if len(names.texts) > MAX_DATASETS:
            raise UserError(
                f"The column {sheet.header[parts['dataset']]!r} of {file.path} names more than the "
                f"limit of {MAX_DATASETS:,} datasets. Give the right one: --column dataset=HEADING."
            )
        check_spelling(sheet, parts["dataset"], names)
    elif roles is not None and len(roles.texts) > 1:
        names = roles
    elif outlying is not None and outlying.any() and not outlying.all():
        names = Cells(outlying.astype(np.int64), [ID, file.name or "ood"])
        file = Input(file.path, None, file.role)
    else:
        names = Cells(np.zeros(sheet.rows, np.int64), [file.path.stem])
    if len(names.texts) > 1 and (file.name or file.role):
        raise UserError(
            f"{file.path} holds the datasets {listed(names.texts)}, so it takes no one name or "
            "role. Give the file alone, and name its ID set with --id NAME."
        )
    for rows in groups(np.arange(sheet.rows), names.codes):
        name = file.name or names.at(rows[0])
        side: Side | None = None
        role = file.role
        if outlying is not None:
            _check_uniform(sheet, name, rows, outlying)
            side = "out" if outlying[rows[0]] else "in"
        if roles is not None:
            _check_uniform(sheet, name, rows, roles.codes)
            role = role or next(each for each in get_args(Role) if each == roles.at(rows[0]))
        yield Piece(file.path, name, {}, {}, role, side), rows


def _check_uniform(sheet: Sheet, name: str, rows: Rows, marks: NDArray[np.bool] | Rows) -> None:
    if (differs := marks[rows] != marks[rows[0]]).any():
        raise UserError(
            f"{sheet.path} marks the dataset {name!r} in one way on {sheet.line(rows[0])} and in "
            f"another on {sheet.line(rows[differs.argmax()])}. Mend the mark, or add "
            "--column dataset= to split the rows by their marks alone."
        )


def _roles(layout: Layout) -> Cells | None:
    if (column := layout.parts.get("role")) is None:
        return None
    cells = layout.sheet.cells(column)
    cells = cells.respelled(text.lower() for text in cells.texts)
    for code, text in enumerate(cells.texts):
        if text not in get_args(Role):
            raise UserError(
                f"{layout.sheet.place(int((cells.codes == code).argmax()), column)}: {text!r} is "
                f"not one of {listed(get_args(Role))}. Mend it, or add --column role=."
            )
    return cells


def _outlying(layout: Layout) -> NDArray[np.bool] | None:
    """Whether each row is marked as OOD."""
    sheet = layout.sheet
    marks = [_marks(sheet, part, layout.parts[part]) for part in _FLAGS if part in layout.parts]
    for other in marks[1:]:
        if (differs := other != marks[0]).any():
            raise UserError(
                f"{sheet.path}, {sheet.line(int(differs.argmax()))}, is marked as both ID and "
                "OOD. Mend it, or leave one of the columns out with --ignore."
            )
    return marks[0] if marks else None


def _marks(sheet: Sheet, part: str, column: int) -> NDArray[np.bool]:
    cells, meanings = filled(sheet, column, sheet.cells(column)), []
    for code, text in enumerate(cells.texts):
        number = whole_number(text)
        truth = _TRUTH.get(text.lower() if number is None else str(number))
        if part == "ood-if-negative":
            meaning = None if number is None else number < 0
        else:
            meaning = _IS_OOD.get(text.lower()) if truth is None else truth == (part == "is-ood")
        if meaning is None:
            expected = "a whole number" if part == "ood-if-negative" else "true or false, 1 or 0"
            raise UserError(
                f"{sheet.place(int((cells.codes == code).argmax()), column)}: {text!r} is not "
                f"{expected}. Mend it, or if the column is a score, name it with --score."
            )
        meanings.append(meaning)
    return np.array(meanings, bool)[cells.codes]
