"""Which column of a score table is what."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.data.labels import LABEL_HEADINGS
from pipeline.data.tables.delimited import heading
from pipeline.data.tables.numbers import is_number
from pipeline.imports.scores.job import Reading, same_name
from pipeline.imports.scores.sheets import Sheet, read_sheet
from store.errors import UserError, listed, unknown

_HEADINGS = {
    "dataset": ("dataset", "dataset_name", "set", "split"),
    "role": ("role",),
    "is-ood": ("is_ood", "ood", "is_outlier", "outlier", "ood_label"),
    "is-id": ("is_id", "is_ind", "is_inlier", "inlier", "in_distribution"),
    "sample": ("sample", "sample_id", "sample_index", "image_id", "id", "index", "idx"),
    "source": ("source", "path", "file", "filename", "filepath", "image", "image_path"),
    "member": ("member",),
    "label": (*LABEL_HEADINGS, "true_label", "y_true", "gt", "ground_truth"),
    "prediction": ("prediction", "pred", "predicted", "y_pred", "pred_label", "predicted_label"),
}
_NAMING_SCORES = ("score", "score_name", "method", "detector")
# Cells hold these words too, so they prove no header.
_ALSO_CELLS = {"id", "ood", "outlier", "inlier", "in_distribution"}

_SCORE_WORDS = (
    *("score", "value", "conf", "confidence", "uncertainty", "distance"),
    *("msp", "entropy", "energy", "max_logit", "knn", "mahalanobis"),
)
_BOOKKEEPING = re.compile(
    r"(unnamed\d*|indexlevel\d*|level\d|row|rownumber|no|nr|width|height|digest|createdat)?"
    r"|time|timestamp|date|datetime|seconds"
)
_GROUPING = {"run", "model", "seed", "fold", "epoch", "arch", "checkpoint", "method", "detector"}
_GROUPING |= {"split", "set", "network", "temperature", "experiment"}


@dataclass(frozen=True)
class Layout:
    """A table's columns, by position."""

    sheet: Sheet
    parts: Mapping[str, int]
    """In a long table, these include `score` and `value`."""
    scores: Sequence[int]
    """The columns that are each a score, in a wide table."""
    grouping: Sequence[int]
    """Those, such as `seed`, that must not vary within a dataset, or results would be pooled."""
    unused: Sequence[str]


def read_layout(path: Path, reading: Reading) -> Layout:
    """Read a table, and find what each column is for."""
    known = [name for names in _HEADINGS.values() for name in names if name not in _ALSO_CELLS]
    known += [*_NAMING_SCORES, "value", *reading.columns.values()]
    sheet = read_sheet(path, known, [*_SCORE_WORDS, *reading.scores])
    header = sheet.header
    if numeric := [name for name in header if is_number(name) and not name.isdecimal()]:
        raise UserError(
            f"{path} has the number {numeric[0]} where a heading should be. Add a row that names "
            "the columns, such as dataset,score."
        )
    if sheet.bare:
        return Layout(sheet, {}, [0], [], [])
    free = [at for at, name in enumerate(header) if same_name(name, reading.ignored) is None]
    parts = {part: _find(sheet, name) for part, name in reading.columns.items() if name}
    # A column that marks OOD rows by a negative label is still the label.
    taken = [at for part, at in parts.items() if part != "ood-if-negative"]
    free = [at for at in free if at not in taken]
    usual = _HEADINGS | _long_form(sheet, reading, free)
    for part in [part for part in usual if part not in reading.columns]:
        is_long = part in ("score", "value")
        open_ = [at for at in free if is_long or same_name(header[at], [*reading.scores]) is None]
        if (at := _first(sheet, usual[part], open_)) is not None:
            parts[part] = at
    free = [at for at in free if at not in parts.values()]
    if ("score" in parts) != ("value" in parts):
        raise UserError(
            f"{path} needs both a column of score names and one of their values. Give "
            "--column score=HEADING --column value=HEADING, or --score HEADING for a wide table."
        )
    scores = [] if "value" in parts else _score_columns(sheet, reading, free)
    rest = [at for at in free if at not in scores]
    grouping = [at for at in rest if heading(header[at]) in _GROUPING]
    unused = [header[at] for at in rest if at not in grouping and not _is_bookkeeping(header[at])]
    return Layout(sheet, parts, scores, grouping, [] if reading.scores else unused)


def _long_form(sheet: Sheet, reading: Reading, free: list[int]) -> dict[str, tuple[str, ...]]:
    """The headings for the names and the values of scores, if the table is a long one."""
    texts = [at for at in free if heading(sheet.header[at]) in map(heading, _NAMING_SCORES)]
    texts = [at for at in texts if sheet.content(at) == "text"]
    others = [at for at in free if at not in texts]
    named = reading.columns.get("score", _first(sheet, _NAMING_SCORES, texts) is not None)
    value = _first(sheet, ("value", "score"), others)
    if not named or not reading.columns.get("value", value is not None):
        return {}
    names = tuple(sheet.header[at] for at in texts)
    ordered = tuple(name for name in _NAMING_SCORES if same_name(name, names))
    return {"score": ordered, "value": () if value is None else (sheet.header[value],)}


def _find(sheet: Sheet, name: str) -> int:
    found = _first(sheet, [name], range(len(sheet.header)))
    if found is None:
        raise unknown(f"column of {sheet.path}:", name, filter(None, sheet.header))
    return found


def _first(sheet: Sheet, names: Sequence[str], among: Sequence[int]) -> int | None:
    for name in names:
        found = [at for at in among if same_name(sheet.header[at], [name])]
        if len(found) > 1:
            raise UserError(f"{sheet.path} has {len(found)} columns {name!r}. Rename all but one.")
        if found:
            return found[0]
    return None


def _is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.fullmatch(heading(name)) is not None


def _score_columns(sheet: Sheet, reading: Reading, free: list[int]) -> list[int]:
    header = sheet.header
    if reading.scores:
        chosen = [at for at in free if reading.stored_name(header[at]) is not None]
    else:
        chosen = [at for at in free if _is_score(sheet, at, reading)]
    if not chosen:
        wanted = f"of the scores {listed(reading.scores)}" if reading.scores else "score column"
        raise UserError(
            f"{sheet.path} has {'none' if reading.scores else 'no'} {wanted}. Its columns are: "
            f"{listed(filter(None, header), 20)}. Name one with --score HEADING, or add a header."
        )
    for at in chosen:
        if header.count(header[at]) > 1:
            raise UserError(f"{sheet.path} has two columns {header[at]!r}. Rename one.")
    return chosen


def _is_score(sheet: Sheet, column: int, reading: Reading) -> bool:
    name = sheet.header[column]
    stated = same_name(name, [each for each in reading.higher if each is not None])
    if stated or same_name(name, _SCORE_WORDS) or heading(name).endswith("score"):
        return True
    if heading(name) in _GROUPING:
        return False
    content = sheet.content(column)
    if not name and content == "numbers":
        raise UserError(f"Column {column + 1} of {sheet.path} has numbers and no heading. Name it.")
    if _is_bookkeeping(name):
        return False
    if content == "whole numbers":
        raise UserError(
            f"The column {name!r} of {sheet.path} holds only whole numbers, so it may be an index "
            f"or a label. Leave it out with --ignore {name!r}, give its part with --column, or "
            "name the scores with --score."
        )
    return content == "numbers"
