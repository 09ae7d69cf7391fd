"""Parsing labels from text, arrays and table columns into class indices and class names."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.tables import heading
from store.errors import UserError, comma_list, plural, unknown
from store.records import NO_LABEL
from store.stats.groups import FOLDER, NONE, VIDEO
from store.stats.numbers import MISSING, MISSING_NUMBER, is_number

Labelling = tuple[NDArray[np.int64] | None, tuple[str, ...] | None]
"""Class indices and class names. Either is None if absent."""
LABEL_HEADINGS = (
    *("label", "labels", "class", "class_name", "class_id", "label_name", "label_id"),
    *("fine_label", "category", "target"),
)
"""Column names that are recognised as labels by default."""
OOD_MARK = NO_LABEL - 1
"""Replaces any negative label, OpenOOD's mark for OOD images. A missing label is `NO_LABEL`."""
# Spreadsheets and pandas write whole numbers as 3.0 or 3,00 once a column has a gap. Three zeros
# are left out: 1.000 may be a thousand.
_WHOLE = re.compile(r"([-+]?[0-9]{1,18})(?:[.,](?:00?|0{4,}))?")
_SCIENTIFIC = re.compile(r"-?[0-9](?:[.,][0-9]+)?[eE][-+][0-9]{2}")  # as numpy.savetxt writes
_MALFORMED_NUMBER = re.compile(r"[0-9]|^#.|^-?inf(inity)?$", re.IGNORECASE)
_VIDEOS = ("video", "clip", "sequence")
_SUBJECTS = ("patient", "subject", "lesion", "study")
_NOT_LABELS = {"split", "fold", "kfold", "width", "height", "frame", "id", "index", "idx", ""}
_BOOLEANS = {"true": 1, "false": 0, "yes": 1, "no": 0, "": 0}


def whole_number(text: str) -> int | None:
    """Parse a label's text as an integer. None if it is a name."""
    plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if _SCIENTIFIC.fullmatch(plain) and (value := float(plain.replace(",", "."))).is_integer():
        return int(value) if abs(value) < 2**53 else None
    match = _WHOLE.fullmatch(plain)
    return int(match[1]) if match else None


def labels_from_names(names: Sequence[str]) -> Labelling:
    """Encode names as indices into the sorted distinct names. '' becomes `NO_LABEL`."""
    composed = {name: unicodedata.normalize("NFC", name) for name in set(names) if name}
    if not composed:
        return None, None
    classes = tuple(sorted(set(composed.values())))
    position = {name: index for index, name in enumerate(classes)}
    index = {name: position[form] for name, form in composed.items()}
    return np.array([index.get(name, NO_LABEL) for name in names], np.int64), classes


def labels_from_texts(texts: Sequence[str], where: str) -> Labelling:
    """Parse labels as integers if all are, and otherwise as names. '' becomes `NO_LABEL`."""
    distinct = {text for text in set(texts) if text.lower() not in MISSING}
    numbers = {text: number for text in distinct if (number := whole_number(text)) is not None}
    names = sorted(distinct - set(numbers))
    if numbers and all(name.lower() in MISSING_NUMBER for name in names):
        names = []
    malformed = [name for name in names if _MALFORMED_NUMBER.search(name)]
    if malformed and (all(map(is_number, names)) or len(numbers) > len(names)):
        raise UserError(
            f"{where} has the label {malformed[0]!r}, which is neither a name nor a plain "
            "integer. Write class numbers as digits only, or add ::labels=none."
        )
    if names:
        _check_spelling(names, where)
        kept = {text for text in distinct if numbers.get(text, 0) >= 0}
        labels, classes = labels_from_names([text if text in kept else "" for text in texts])
        assert labels is not None
        labels[[numbers.get(text, 0) < 0 for text in texts]] = OOD_MARK
        return labels, classes
    values = np.array([numbers.get(text, np.nan) for text in texts], np.float64)
    return labels_from_array(values, len(texts), where)


def labels_from_array(
    values: NDArray[Any], count: int, where: str, classes: Sequence[str] | None = None
) -> Labelling:
    """Parse `count` labels from an array of integers, names or one-hot rows."""
    if values.ndim == 2 and values.shape in ((count, 1), (1, count)):
        values = values.ravel()
    elif values.ndim == 2 and values.dtype.kind in "biuf" and _is_one_hot(values):
        values = values.argmax(axis=1)
    if values.shape != (count,):
        raise UserError(
            f"The labels of {where} have the shape {values.shape}, but there are {count} images. "
            "Give one label for each image, or add ::labels=none."
        )
    if values.dtype.kind in "UST":
        return _labels_from_strings(texts_of(values), where, classes)
    gaps = np.isnan(values) if values.dtype.kind == "f" else np.zeros(count, bool)
    values = np.where(gaps, 0, values) if gaps.any() else values
    if values.dtype.kind not in "biuf" or not _all_whole(values):
        raise UserError(
            f"The labels of {where} are neither whole numbers nor names. "
            "Save class numbers, or add ::labels=none."
        )
    labels = values.astype(np.int64)
    labels[labels < 0], labels[gaps] = OOD_MARK, NO_LABEL
    if (labels < 0).all():
        return None, None
    if classes is not None and labels.max() >= len(classes):
        raise UserError(
            f"{where} has the label {labels.max()} but only {len(classes)} class names. Labels "
            "count from 0; correct them or the names."
        )
    return labels, None if classes is None else tuple(classes)


def texts_of(values: NDArray[Any]) -> list[str]:
    """An array's entries as a flat list of strings."""
    return [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    ]


def _check_spelling(names: list[str], where: str) -> None:
    seen: dict[str, str] = {}
    for name in names:
        # Single letters are exempt: in character datasets, a and A are different classes.
        name = unicodedata.normalize("NFC", name)
        other = seen.setdefault(unicodedata.normalize("NFKC", name).lower().rstrip("."), name)
        if other != name and len(name) > 1:
            raise UserError(
                f"{where} has both the labels {other!r} and {name!r}. Spell a class in one way."
            )


def _labels_from_strings(texts: list[str], where: str, classes: Sequence[str] | None) -> Labelling:
    if classes is None:
        return labels_from_texts(texts, where)
    index = {"": NO_LABEL} | {name: number for number, name in enumerate(classes)}
    if unknown_names := sorted(set(texts) - set(index)):
        raise UserError(f"{where} has the label {unknown_names[0]!r}. Add it to its class names.")
    return np.array([index[text] for text in texts], np.int64), tuple(classes)


def _is_one_hot(rows: NDArray[Any]) -> bool:
    return bool(rows.size and ((rows == 0) | (rows == 1)).all() and (rows.sum(axis=1) == 1).all())


def _all_whole(values: NDArray[Any]) -> bool:
    wide = values.astype(np.float64)
    return bool(((np.abs(wide) < 2**53) & (wide == np.rint(wide))).all())


# Label and group columns of tables


@dataclass(frozen=True)
class LabelTexts:
    """A table's labels before parsing: one string for each row, with '' for no label."""

    texts: Sequence[str] | None = None
    classes: tuple[str, ...] | None = None
    """The class names in column order, if the table has one column for each class."""
    notes: tuple[str, ...] = ()
    error: str | None = None
    """Why the table's labels cannot be used. It becomes `Source.label_error`."""
    column: str | None = None
    """The value of `label-column=` that selects these labels."""

    def labelling(self, where: object) -> Labelling:
        """Parse the texts into class indices and names."""
        if self.texts is None:
            return None, None
        if self.classes is None:
            return labels_from_texts(self.texts, str(where))
        values = np.array(self.texts, np.dtypes.StringDType())
        return labels_from_array(values, len(values), str(where), self.classes)


def group_column(headings: Sequence[str], together: str | None, where: object) -> str | None:
    """The column that `together=` names, or by default one such as `video_id` or `patient`."""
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
    """A group column's cells, with None where missing: rows marked NA are not one patient."""
    return [None if cell.lower() in MISSING_NUMBER else cell for cell in cells]


def labels_of_columns(
    columns: Mapping[str, Sequence[str]], asked: str | None, together: str | None, where: object
) -> LabelTexts:
    """Read labels from one-hot columns, or return a note if another column may hold labels.

    `asked` is a comma-separated list of the one-hot columns, or None to detect them. The
    column of groups, which `together` may name, holds no labels.
    """
    if asked is not None:
        names = [name.strip() for name in asked.split(",")]
        for name in names:
            if name not in columns:
                raise unknown(f"column of {where}:", name, columns)
            if _as_flags(columns[name]) is None:
                raise UserError(f"The column {name!r} of {where} holds more than 0 and 1.")
        found = _labels_from_one_hot({name: columns[name] for name in names}, where)
        if found.texts is None:
            raise UserError(found.notes[0])
        return found
    usual = group_column(list(columns), None, where)
    groupings = {heading(name) for name in (usual, together) if name}
    others = {
        name: cells
        for name, cells in columns.items()
        if heading(name) not in _NOT_LABELS | groupings and any(cells)
    }
    flags = {name: cells for name, cells in columns.items() if _as_flags(cells) is not None}
    flags = {name: cells for name, cells in flags.items() if name in others}
    if len(flags) > 1:
        return _labels_from_one_hot(flags, where)
    if candidates := [name for name, cells in others.items() if _may_be_labels(cells)]:
        return LabelTexts(
            notes=(
                f"{where} is read without labels, since no column has a usual heading for them. "
                f"They may be in: {comma_list(candidates, 10)}. Choose with "
                f"::label-column={candidates[0]}, or add ::labels=none.",
            )
        )
    return LabelTexts()


def _as_flags(cells: Iterable[str]) -> dict[str, int] | None:
    """Map each distinct cell to 0 or 1. None if some cell is neither."""
    found = {}
    for cell in set(cells):
        value = _BOOLEANS.get(cell.lower(), whole_number(cell))
        if value is None or value not in (0, 1):
            return None
        found[cell] = value
    return found


def _labels_from_one_hot(columns: Mapping[str, Sequence[str]], where: object) -> LabelTexts:
    names = tuple(columns)
    values = [(_as_flags(cells) or {}, cells) for cells in columns.values()]
    marks = np.array([[meaning[cell] for cell in cells] for meaning, cells in values], np.uint8)
    counts = marks.sum(axis=0)
    if several := int((counts > 1).sum()):
        note = (
            f"{where} seems to have a column for each class ({comma_list(names, 10)}), but marks "
            f"several in {plural(several, 'row')}, so it gives no labels. Name only the classes' "
            "columns, as in ::label-column=cat,dog, or add ::labels=none."
        )
        return LabelTexts(notes=(note,))
    texts = [names[column] if n else "" for column, n in zip(marks.argmax(0), counts, strict=True)]
    if unmarked := int((counts == 0).sum()):
        note = (
            f"The classes of {where} are taken to be its columns {comma_list(names, 10)}. None is "
            f"marked in {plural(unmarked, 'row')}, which have no label."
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
