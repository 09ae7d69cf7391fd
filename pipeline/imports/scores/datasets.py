"""Splitting a table's rows into datasets, by the columns that name or mark them."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pipeline.data.labels import whole_number
from pipeline.imports.inputs import Input
from pipeline.imports.scores.columns import Cells, Columns, Rows, Values
from pipeline.imports.scores.job import HEADING, Higher, column_option
from pipeline.imports.scores.layout import Layout
from store.errors import UserError, listed
from store.records import ID, Role
from store.wording import NAME, option

MAX_DATASETS = 1_000

_ROLES: dict[str, Role] = {"id": "id", "ood": "ood", "shift": "shift", "calibration": "calibration"}
_TRUTH = dict.fromkeys(("1", "true", "t", "yes", "y", "wahr", "vrai", "verdadero"), True)
_TRUTH |= dict.fromkeys(("0", "false", "f", "no", "n", "falsch", "faux", "falso"), False)
_IS_OOD = {"ood": True, "out": True, "id": False, "in": False}


@dataclass(frozen=True)
class FileDataset:
    """What one file says of one dataset. Members have the file's own names."""

    where: str
    name: str
    role: Role | None
    marked_ood: bool | None
    """None where the file doesn't mark its samples as ID or OOD."""
    scores: Mapping[tuple[str, str | None], Values] = field(default_factory=dict)
    """By score and member, with higher meaning more OOD."""
    higher: Mapping[str, Higher] = field(default_factory=dict)
    """What a higher value of each score meant in the file."""
    names: Sequence[str] | None = None
    labels: Cells | None = None
    predictions: Mapping[str | None, Cells] = field(default_factory=dict)

    @property
    def samples(self) -> int:
        return len(next(iter(self.scores.values())))


def oriented(values: Values, higher: Higher) -> Values:
    """The values with higher meaning more OOD. Subtracting from 0 makes no negative zero."""
    return values if higher == "ood" else 0.0 - values


def groups(rows: Rows, codes: Rows) -> list[Rows]:
    """The rows of each code. Both the groups and their rows keep the order of the file."""
    order = codes.argsort(kind="stable")
    parts = np.split(rows[order], np.flatnonzero(np.diff(codes[order])) + 1)
    return sorted(parts, key=lambda part: int(part[0]))


def check_filled(table: Columns, column: int, cells: Cells) -> None:
    """Refuse a column with a gap."""
    if "" in cells.texts:
        place = table.place(cells.first_row(""), column)
        raise UserError(f"{place}: the cell is empty. Fill it in every row.")


def check_names(table: Columns, column: int, cells: Cells) -> None:
    """Refuse a gap, and two spellings of one name, which would split its rows in two."""
    check_filled(table, column, cells)
    seen: dict[str, str] = {}
    for text in cells.texts:
        plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")
        if (other := seen.setdefault(plain, text)) != text:
            place = table.place(cells.first_row(text), column)
            raise UserError(f"{place}: {text!r} is elsewhere {other!r}. Spell it in one way.")


def datasets_of(file: Input, layout: Layout) -> Iterator[tuple[FileDataset, Rows]]:
    """Each dataset, with its name and role but no scores yet, and its rows."""
    table, parts, given = layout.table, layout.parts, file.name
    is_ood, roles = _is_ood(layout), _roles(layout)
    if "dataset" in parts:
        names = table.cells(parts["dataset"])
        if len(names.texts) > MAX_DATASETS:
            raise UserError(
                f"The column {table.header[parts['dataset']]!r} of {file} names more than the "
                f"limit of {MAX_DATASETS:,} datasets. Give another: {column_option('dataset')}."
            )
        check_names(table, parts["dataset"], names)
    elif roles is not None and len(roles.texts) > 1:
        names = roles
    elif is_ood is not None and is_ood.any() and not is_ood.all():
        names, given = Cells(is_ood.astype(np.int64), [ID, given or "ood"]), None
    else:
        names = Cells(np.zeros(len(table.data), np.int64), [file.dataset])
    if len(names.texts) > 1 and (given or file.role):
        raise UserError(
            f"{file} holds the datasets {listed(names.texts)}, so it takes no one name or role. "
            f"Give it alone, and name its ID set with {option('id', NAME)}."
        )
    for rows in groups(np.arange(len(table.data)), names.codes):
        name = given or names.at(rows[0])
        for marks in (is_ood, roles.codes if roles else None):
            if marks is not None and (differs := marks[rows] != marks[rows[0]]).any():
                raise UserError(
                    f"{file} marks the dataset {name!r} in one way on {table.line(rows[0])} and in "
                    f"another on {table.line(rows[differs.argmax()])}. Mend the mark, or add "
                    f"{column_option('dataset', '')} to split the rows by their marks alone."
                )
        role = file.role or (_ROLES[roles.at(rows[0])] if roles else None)
        marked = None if is_ood is None else bool(is_ood[rows[0]])
        yield FileDataset(str(file), name, role, marked), rows


def _roles(layout: Layout) -> Cells | None:
    if (column := layout.parts.get("role")) is None:
        return None
    cells = layout.table.cells(column)
    cells = cells.respelled(text.lower() for text in cells.texts)
    if strangers := [text for text in cells.texts if text not in _ROLES]:
        raise UserError(
            f"{layout.table.place(cells.first_row(strangers[0]), column)}: {strangers[0]!r} is not "
            f"one of {listed(_ROLES)}. Mend it, or add {column_option('role', '')}."
        )
    return cells


def _is_ood(layout: Layout) -> NDArray[np.bool] | None:
    """Whether each row is marked as OOD."""
    table, found = layout.table, None
    for part in sorted(layout.parts.keys() & {"ood-if-negative", "is-ood", "is-id"}, reverse=True):
        cells = table.cells(column := layout.parts[part])
        check_filled(table, column, cells)
        meanings = [_means_ood(part, text) for text in cells.texts]
        if None in meanings:
            text = cells.texts[meanings.index(None)]
            expected = "a whole number" if part == "ood-if-negative" else "true or false, 1 or 0"
            raise UserError(
                f"{table.place(cells.first_row(text), column)}: {text!r} is not {expected}. Mend "
                f"it, or if the column is a score, name it with {option('score', HEADING)}."
            )
        marks = np.array(meanings, bool)[cells.codes]
        if found is not None and (differs := marks != found).any():
            raise UserError(
                f"{table.where}, {table.line(int(differs.argmax()))}, is marked as both ID and "
                f"OOD. Mend it, or leave one of the columns out with {option('ignore', HEADING)}."
            )
        found = marks
    return found


def _means_ood(part: str, text: str) -> bool | None:
    number = whole_number(text)
    if part == "ood-if-negative":
        return None if number is None else number < 0
    truth = _TRUTH.get(text.lower() if number is None else str(number))
    return _IS_OOD.get(text.lower()) if truth is None else truth == (part == "is-ood")
