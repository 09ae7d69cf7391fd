"""Labels as files hold them, turned into class indices and names."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.errors import UserError
from store.records import NO_LABEL
from store.stats.numbers import MISSING, MISSING_NUMBER, is_number

Labelling = tuple[NDArray[np.int64] | None, tuple[str, ...] | None]

LABEL_HEADINGS = (
    *("label", "labels", "class", "class_name", "class_id", "label_name", "label_id"),
    *("fine_label", "category", "target"),
)
"""The names under which a table's column of labels is found without being asked for."""

OOD_MARK = NO_LABEL - 1
"""Stands for a negative label, with which OpenOOD marks OOD images. A gap is `NO_LABEL`."""

# Spreadsheets and pandas write whole numbers as 3.0 or 3,00 once a column has a gap. Three zeros
# are left out: 1.000 may be a thousand.
_WHOLE = re.compile(r"([-+]?[0-9]{1,18})(?:[.,](?:00?|0{4,}))?")
_SCIENTIFIC = re.compile(r"-?[0-9](?:[.,][0-9]+)?[eE][-+][0-9]{2}")  # as numpy.savetxt writes
_SPOILT_NUMBER = re.compile(r"[0-9]|^#.|^-?inf(inity)?$", re.IGNORECASE)


def whole_number(text: str) -> int | None:
    """The number that a label's text stands for, or None for a name."""
    plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if _SCIENTIFIC.fullmatch(plain) and (value := float(plain.replace(",", "."))).is_integer():
        return int(value) if abs(value) < 2**53 else None
    match = _WHOLE.fullmatch(plain)
    return int(match[1]) if match else None


def labels_from_names(names: Sequence[str]) -> Labelling:
    """Indices into the sorted names. An empty name is no label."""
    composed = {name: unicodedata.normalize("NFC", name) for name in set(names) if name}
    if not composed:
        return None, None
    classes = tuple(sorted(set(composed.values())))
    position = {name: index for index, name in enumerate(classes)}
    index = {name: position[form] for name, form in composed.items()}
    return np.array([index.get(name, NO_LABEL) for name in names], np.int64), classes


def labels_from_texts(texts: Sequence[str], where: str) -> Labelling:
    """Bare numbers where every label is one, else names. Empty is no label."""
    distinct = {text for text in set(texts) if text.lower() not in MISSING}
    numbers = {text: number for text in distinct if (number := whole_number(text)) is not None}
    names = sorted(distinct - set(numbers))
    if numbers and all(name.lower() in MISSING_NUMBER for name in names):
        names = []
    spoilt = [name for name in names if _SPOILT_NUMBER.search(name)]
    if spoilt and (all(map(is_number, names)) or len(numbers) > len(names)):
        raise UserError(
            f"{where} has the label {spoilt[0]!r}, which is neither a name nor plainly a whole "
            "number. Write class numbers as digits only, or add ::labels=none."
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
    """Labels from whole numbers, names or one-hot rows, one for each of `count` images."""
    if values.ndim == 2 and values.shape in ((count, 1), (1, count)):
        values = values.ravel()
    elif values.ndim == 2 and values.dtype.kind in "biuf" and _one_hot(values):
        values = values.argmax(axis=1)
    if values.shape != (count,):
        raise UserError(
            f"The labels of {where} have the shape {values.shape}, but there are {count} images. "
            "Give one label for each image, or add ::labels=none."
        )
    if values.dtype.kind in "UST":
        return _named(texts_of(values), where, classes)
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
            f"{where} has the label {labels.max()} but only {len(classes)} class names. "
            "Labels count from 0; mend them or the names."
        )
    return labels, None if classes is None else tuple(classes)


def texts_of(values: NDArray[Any]) -> list[str]:
    """An array's entries as text."""
    return [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    ]


def _check_spelling(names: list[str], where: str) -> None:
    seen: dict[str, str] = {}
    for name in names:
        # Single letters are spared: in sets of characters, a and A are two classes.
        name = unicodedata.normalize("NFC", name)
        other = seen.setdefault(unicodedata.normalize("NFKC", name).lower().rstrip("."), name)
        if other != name and len(name) > 1:
            raise UserError(
                f"{where} has both the labels {other!r} and {name!r}. Spell a class in one way."
            )


def _named(texts: list[str], where: str, classes: Sequence[str] | None) -> Labelling:
    if classes is None:
        return labels_from_texts(texts, where)
    index = {"": NO_LABEL} | {name: number for number, name in enumerate(classes)}
    if strangers := sorted(set(texts) - set(index)):
        raise UserError(f"{where} has the label {strangers[0]!r}. Add it to its class names.")
    return np.array([index[text] for text in texts], np.int64), tuple(classes)


def _one_hot(rows: NDArray[Any]) -> bool:
    return bool(rows.size and ((rows == 0) | (rows == 1)).all() and (rows.sum(axis=1) == 1).all())


def _all_whole(values: NDArray[Any]) -> bool:
    wide = values.astype(np.float64)
    return bool(((np.abs(wide) < 2**53) & (wide == np.rint(wide))).all())
