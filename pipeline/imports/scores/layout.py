"""Which column of a score table is what."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.data.labels import LABEL_HEADINGS
from pipeline.data.tables.delimited import heading, names_classes
from pipeline.imports.scores.columns import Columns
from pipeline.imports.scores.job import HEADING, ScoreImport, column_option, same_name
from pipeline.progress import Progress
from store.errors import UserError, listed, unknown
from store.stats.numbers import is_number
from store.wording import option

HEADINGS = {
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

    table: Columns
    parts: Mapping[str, int]
    """In a long table, these include `score` and `value`."""
    scores: Sequence[int]
    """The columns that are each a score, in a wide table."""
    grouping: Sequence[int] = ()
    """Those, such as `seed`, that must not vary within a dataset, or results would be pooled."""
    unnamed: bool = False
    """The table has one score, and no heading for it."""


def known_headings(job: ScoreImport) -> tuple[list[str], list[str]]:
    """The headings that show a row to be the header: those of parts, and those of scores."""
    parts = [name for names in HEADINGS.values() for name in names if name not in _ALSO_CELLS]
    return [*parts, *_NAMING_SCORES, "value", *job.columns.values()], [*_SCORE_WORDS, *job.scores]


def find_layout(table: Columns, job: ScoreImport, progress: Progress) -> Layout:
    """Find what each column is for."""
    header = table.header
    if numeric := [name for name in header if is_number(name) and not name.isdecimal()]:
        raise UserError(
            f"{table.where} has the number {numeric[0]} where a heading should be. Add a row that "
            "names the columns, such as dataset,score."
        )
    if table.headless and len(header) == 1:
        return Layout(table, {}, [0], unnamed=True)
    parts = {part: _find(table, name) for part, name in job.columns.items() if name}
    # A column that marks OOD rows by a negative label is still the label.
    taken = [at for part, at in parts.items() if part != "ood-if-negative"]
    free = [at for at, name in enumerate(header) if same_name(name, job.ignored) is None]
    free = [at for at in free if at not in taken]
    for part, names in (HEADINGS | _long_form(table, job, free)).items():
        is_long = part in ("score", "value")
        open_ = [at for at in free if is_long or same_name(header[at], job.scores) is None]
        if part not in job.columns and (at := _first(table, names, open_)) is not None:
            parts[part] = at
    free = [at for at in free if at not in parts.values()]
    if ("score" in parts) != ("value" in parts):
        raise UserError(
            f"{table.where} needs both a column of score names and one of their values. Give "
            f"{option('column', {'score': HEADING, 'value': HEADING})}, or "
            f"{option('score', HEADING)} for a wide table."
        )
    if table.headless and "value" not in parts:
        return _by_content(table, job, parts, free, progress)
    scores = [] if "value" in parts else _score_columns(table, job, free)
    grouping = [at for at in free if at not in scores and heading(header[at]) in _GROUPING]
    rest = [header[at] for at in free if at not in scores and at not in grouping]
    labels = [name for name in [*rest, *table.unread] if names_classes(name)]
    if labels and "label" not in parts and "label" not in job.columns:
        remedy = column_option("label", labels[0]) if labels[0] in rest else "one label a row"
        progress.note(f"{labels[0]!r} of {table.where} is not used. For labels, give {remedy}.")
        rest = [name for name in rest if name != labels[0]]
    unused = [repr(name) for name in rest if not _BOOKKEEPING.fullmatch(heading(name))]
    if unused and not job.scores:
        progress.note(f"These columns of {table.where} are not used: {listed(unused, 12)}.")
    return Layout(table, parts, scores, grouping)


def _by_content(
    table: Columns, job: ScoreImport, parts: dict[str, int], free: list[int], progress: Progress
) -> Layout:
    """With no header, scores are the fractions that vary, and settings those that hardly do."""
    header, texts = table.header, {at: table.cells(at).texts for at in free}
    fractions = [at for at in free if table.content(at) == "numbers"]
    most = max((len(texts[at]) for at in fractions), default=0)
    settings = [at for at in fractions if len(texts[at]) <= max(1, most // 4)]
    named = [at for at in free if same_name(header[at], job.scores)]
    scores = named or [at for at in fractions if at not in settings]
    if not scores:
        raise UserError(
            f"{table.where} has no header row, and no column of fractions that vary. Add a header, "
            f"or choose one of {listed(header, 20)} as in {option('score', header[-1])}."
        )
    for at in free:
        is_paths = all(re.search(r"\.[a-zA-Z]\w+$", text) for text in texts[at])
        part = "source" if is_paths else "dataset" if "id" in texts[at] else None
        if part and part not in job.columns:
            parts.setdefault(part, at)
    read = [f"{header[at]} as the {part}" for part, at in parts.items()]
    read += [f"{header[at]} as a score" for at in scores]
    text = f"{table.where} has no header row. Read: {listed(read, 12)}."
    used = {*parts.values(), *scores, *settings}
    unused = [at for at in free if at not in used and len(texts[at]) > 1]
    # Such a column may tell ID rows from OOD rows, which would otherwise be pooled.
    if few := [header[at] for at in unused if len(texts[at]) < most]:
        raise UserError(
            f"{table.where} has no header row, so the meaning of {listed(few, 12)} is unclear. "
            f"Add a header, or say so, as in {column_option('label', few[0])} or "
            f"{column_option('is-ood', few[0])}, or leave it out with {option('ignore', few)}."
        )
    progress.note(text + (f" Not used: {listed(header[at] for at in unused)}." if unused else ""))
    grouping = [at for at in settings if at not in scores]
    return Layout(table, parts, scores, grouping, unnamed=len(scores) == 1 and not named)


def _long_form(table: Columns, job: ScoreImport, free: list[int]) -> dict[str, tuple[str, ...]]:
    """The headings for the names and the values of scores, if the table is a long one."""
    header = table.header
    texts = [at for at in free if same_name(header[at], _NAMING_SCORES)]
    texts = [at for at in texts if table.content(at) == "text"]
    named = job.columns.get("score", _first(table, _NAMING_SCORES, texts) is not None)
    value = _first(table, ("value", "score"), [at for at in free if at not in texts])
    if not named or not job.columns.get("value", value is not None):
        return {}
    ordered = tuple(name for name in _NAMING_SCORES if _first(table, [name], texts) is not None)
    return {"score": ordered, "value": () if value is None else (header[value],)}


def _find(table: Columns, name: str) -> int:
    if (found := _first(table, [name], range(len(table.header)))) is None:
        raise unknown(f"column of {table.where}:", name, filter(None, table.header))
    return found


def _first(table: Columns, names: Sequence[str], among: Sequence[int]) -> int | None:
    for name in names:
        found = [at for at in among if same_name(table.header[at], [name])]
        if len(found) > 1:
            raise UserError(f"{table.where} has {len(found)} columns {name!r}. Rename all but one.")
        if found:
            return found[0]
    return None


def _score_columns(table: Columns, job: ScoreImport, free: list[int]) -> list[int]:
    header = table.header
    if job.scores:
        chosen = [at for at in free if job.stored_name(header[at]) is not None]
    else:
        chosen = [at for at in free if _is_score(table, at, job)]
    if not chosen:
        wanted = f"none of the scores {listed(job.scores)}" if job.scores else "no score column"
        raise UserError(
            f"{table.where} has {wanted}. Its columns are: {listed(filter(None, header), 20)}. "
            f"Name one with {option('score', HEADING)}, or add a header."
        )
    if twice := [header[at] for at in chosen if header.count(header[at]) > 1]:
        raise UserError(f"{table.where} has two columns {twice[0]!r}. Rename one.")
    return chosen


def _is_score(table: Columns, column: int, job: ScoreImport) -> bool:
    name = table.header[column]
    if same_name(name, [*job.higher, *_SCORE_WORDS]) or heading(name).endswith("score"):
        return True
    if heading(name) in _GROUPING:
        return False
    content = table.content(column)
    if not name and content == "numbers":
        raise UserError(f"Column {column + 1} of {table.where} has numbers and no name. Name it.")
    if _BOOKKEEPING.fullmatch(heading(name)):
        return False
    if content == "whole numbers":
        raise UserError(
            f"The column {name!r} of {table.where} holds only whole numbers, so it may be an index "
            f"or a label. Leave it out with {option('ignore', name)}, give its part as in "
            f"{column_option('label', name)}, or name the scores with {option('score', HEADING)}."
        )
    return content == "numbers"
