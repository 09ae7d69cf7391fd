"""What a table's other columns say of its images: labels under no usual heading, and groups."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.labels import Labelling, labels_from_array, labels_from_texts, whole_number
from pipeline.data.tables.delimited import heading
from store.errors import UserError, counted, listed, unknown
from store.stats.groups import FOLDER, NONE, VIDEO
from store.stats.numbers import MISSING_NUMBER, is_number

_VIDEOS = ("video", "clip", "sequence")
_SUBJECTS = ("patient", "subject", "lesion", "study")
_NOT_LABELS = {"split", "fold", "kfold", "width", "height", "frame", "id", "index", "idx", ""}
_TRUTHS = {"true": 1, "false": 0, "yes": 1, "no": 0, "": 0}


@dataclass(frozen=True)
class LabelTexts:
    """A label for each row, as text, where empty is none."""

    texts: Sequence[str] | None = None
    classes: tuple[str, ...] | None = None
    """In the order of their columns, if each has one."""
    notes: tuple[str, ...] = ()
    error: str | None = None
    """Why there are no texts though the table has labels. See `Source.label_error`."""
    column: str | None = None
    """The value of `label-column=` that asks for these labels."""

    def labelling(self, where: object) -> Labelling:
        if self.texts is None:
            return None, None
        if self.classes is None:
            return labels_from_texts(self.texts, str(where))
        values = np.array(self.texts, np.dtypes.StringDType())
        return labels_from_array(values, len(values), str(where), self.classes)


def group_column(headings: Sequence[str], together: str | None, where: object) -> str | None:
    """The column that `together=` names, or else one such as `video_id` or `patient`."""
    by_heading = {heading(name): name for name in headings}
    if together in (FOLDER, NONE):
        return None
    if together not in (None, VIDEO):
        if (found := by_heading.get(heading(str(together)))) is None:
            raise unknown(f"column of {where}:", str(together), headings)
        return found
    words = _VIDEOS if together == VIDEO else _SUBJECTS + _VIDEOS
    usual = (word + end for word in words for end in ("id", "name", ""))
    return next((by_heading[name] for name in usual if name in by_heading), None)


def group_keys(cells: Sequence[str]) -> list[str | None]:
    """A group column's cells, with None for a gap: rows marked NA are not one patient."""
    return [None if cell.lower() in MISSING_NUMBER else cell for cell in cells]


def labels_of_columns(
    columns: Mapping[str, Sequence[str]], asked: str | None, where: object
) -> LabelTexts:
    """Labels from one column for each class, or a note if some column may hold them.

    `asked` names those columns, between commas.
    """
    if asked is not None:
        names = [name.strip() for name in asked.split(",")]
        for name in names:
            if name not in columns:
                raise unknown(f"column of {where}:", name, columns)
            if _flags(columns[name]) is None:
                raise UserError(f"The column {name!r} of {where} holds more than 0 and 1.")
        found = _one_hot({name: columns[name] for name in names}, where)
        if found.texts is None:
            raise UserError(found.notes[0])
        return found
    grouping = group_column(list(columns), None, where)
    others = {
        name: cells
        for name, cells in columns.items()
        if heading(name) not in _NOT_LABELS and name != grouping and any(cells)
    }
    flags = {name: cells for name, cells in columns.items() if _flags(cells) is not None}
    flags = {name: cells for name, cells in flags.items() if name in others}
    if len(flags) > 1:
        return _one_hot(flags, where)
    if candidates := [name for name, cells in others.items() if _may_be_labels(cells)]:
        return LabelTexts(
            notes=(
                f"{where} is read without labels, since no column has a usual heading for them. "
                f"They may be in: {listed(candidates, 10)}. Choose with "
                f"::label-column={candidates[0]}, or add ::labels=none.",
            )
        )
    return LabelTexts()


def _flags(cells: Iterable[str]) -> dict[str, int] | None:
    """The 0 or 1 that each distinct cell stands for, unless some cell is neither."""
    found = {}
    for cell in set(cells):
        value = _TRUTHS.get(cell.lower(), whole_number(cell))
        if value is None or value not in (0, 1):
            return None
        found[cell] = value
    return found


def _one_hot(columns: Mapping[str, Sequence[str]], where: object) -> LabelTexts:
    names = tuple(columns)
    values = [(_flags(cells) or {}, cells) for cells in columns.values()]
    marks = np.array([[meaning[cell] for cell in cells] for meaning, cells in values], np.uint8)
    counts = marks.sum(axis=0)
    if several := int((counts > 1).sum()):
        note = (
            f"{where} seems to have a column for each class ({listed(names, 10)}), but marks "
            f"several in {counted(several, 'row')}, so it gives no labels. Name only the classes' "
            "columns, as in ::label-column=cat,dog, or add ::labels=none."
        )
        return LabelTexts(notes=(note,))
    texts = [names[column] if n else "" for column, n in zip(marks.argmax(0), counts, strict=True)]
    if unmarked := int((counts == 0).sum()):
        note = (
            f"The classes of {where} are taken to be its columns {listed(names, 10)}. None is "
            f"marked in {counted(unmarked, 'row')}, which have no label."
        )
        return LabelTexts(texts, names, (note,), column=",".join(names))
    return LabelTexts(texts, names, column=",".join(names))


def _may_be_labels(cells: Sequence[str]) -> bool:
    """Whether the cells are whole numbers or short names, and not measurements or captions."""
    distinct = set(cells) - {""}
    if len(cells) > 20 and len(distinct) > 0.9 * len(cells):
        return False
    return all(
        whole_number(cell) is not None or (not is_number(cell) and len(cell) <= 60)
        for cell in distinct
    )
