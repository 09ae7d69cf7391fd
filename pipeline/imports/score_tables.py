"""Tables of scores: loading them from a file or memory, and working out what each column means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from pipeline.data.labels import LABEL_HEADINGS, whole_number
from pipeline.data.tables import CsvFile, Table, heading, is_class_heading
from pipeline.imports.inputs import HEADING, ScoreImport, as_array, column_option, same_name
from pipeline.progress import Progress
from pipeline.runtime.limits import GIB, MAX_CELLS, in_units
from store.errors import UserError, comma_list
from store.stats.numbers import is_number, looks_numeric
from store.wording import FILE, RUN, command, option

Values = NDArray[np.float64]
Rows = NDArray[np.int64]
MAX_PARQUET_BYTES = GIB
"""The limit on the uncompressed size of the columns that are read."""
VALUE = "value"
"""The name of a score that has no heading."""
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
"""The column names that are recognised by default for each part."""
_SCORE_NAME_HEADINGS = ("score", "score_name", "method", "detector")
# These also occur as cell values, so they don't identify the header row.
_ALSO_VALUES = {"id", "ood", "outlier", "inlier", "in_distribution"}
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


# Loading


def from_memory(data: Any, where: str) -> Table:
    """Load a DataFrame, an Arrow table, a dict of columns, or one vector of scores."""
    if isinstance(data, Mapping):
        arrays = {str(name): as_array(column, where).squeeze() for name, column in data.items()}
        data = {name: list(a) if a.ndim > 1 else np.atleast_1d(a) for name, a in arrays.items()}
    elif not hasattr(data, "columns"):
        return Table(where, pa.table({VALUE: as_vector(as_array(data, where), where)}), False)
    try:
        table = pa.table(data).unify_dictionaries()
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise UserError(
            f"{where} is no table: {error}. Give columns of one length, each of one type."
        ) from error
    _, unread = _plain_columns(where, table.schema, len(table))
    return Table(where, table.drop_columns(unread), unread=unread)


def read_csv(path: Path, job: ScoreImport) -> Table:
    """Load a text table. Its header is found by known column names, and else by its position."""
    file = CsvFile(path)
    parts = [name for names in HEADINGS.values() for name in names if name not in _ALSO_VALUES]
    header = (
        file.find_header([*parts, *_SCORE_NAME_HEADINGS, "value", *job.columns.values()])
        or file.find_header([*_SCORE_WORDS, *job.scores])
        or file.guess_header(job.decimal)
    )
    return file.read(header, [job.columns[p] for p in ("label", "prediction") if p in job.columns])


def read_parquet(path: Path) -> Table:
    """Load a Parquet file, except for its binary and nested columns."""
    try:
        with pq.ParquetFile(path) as file:
            metadata = file.metadata
            names, unread = _plain_columns(str(path), file.schema_arrow, metadata.num_rows)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        size = sum(each.total_uncompressed_size for each in chunks if each.path_in_schema in names)
        if size > MAX_PARQUET_BYTES:
            raise UserError(
                f"{path} unpacks to {in_units(size)}, past the limit of "
                f"{in_units(MAX_PARQUET_BYTES)}. Split it, or drop its long texts."
            )
        # As dictionaries, a long text that is repeated in every row is held once.
        with pq.ParquetFile(path, read_dictionary=names) as file:
            data = file.read(names, use_threads=False).unify_dictionaries()
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise UserError(
            f"Cannot read {path} as Parquet: {error} If it is cut short, copy it again."
        ) from error
    return Table(str(path), data, unread=unread)


def as_vector(values: NDArray[Any], where: str) -> Values:
    """Validate an array with one number for each sample, and return it as 1-D float64."""
    if values.dtype.kind not in "fiu" or values.ndim == 0 or values.size != max(values.shape):
        raise UserError(
            f"{where} holds {values.dtype} shaped {values.shape}, not one number a sample. "
            f"For logits, use `{command('import_logits', RUN, id=FILE)}`."
        )
    if not 0 < values.size <= MAX_CELLS:
        raise UserError(
            f"{where} has {values.size:,} values. It needs one, and the limit is {MAX_CELLS:,}."
        )
    return np.array(values, np.float64).ravel()


def _plain_columns(where: str, schema: pa.Schema, rows: int) -> tuple[list[str], list[str]]:
    """Split the column names into scalar ones and others, such as images and embeddings."""
    unread = [
        each.name
        for each in schema
        if each.type in (pa.binary(), pa.large_binary(), pa.binary_view())
        or pa.types.is_nested(each.type)
        or isinstance(each.type, pa.BaseExtensionType)
    ]
    names = [name for name in schema.names if name not in unread]
    if not rows or not names:
        raise UserError(f"{where} has no rows of plain values. Check that it is the right table.")
    if rows * len(names) > MAX_CELLS:
        raise UserError(f"{where} is past the limit of {MAX_CELLS:,} cells. Split it.")
    return names, unread


# The meaning of the columns


@dataclass(frozen=True)
class Layout:
    """The meaning of a table's columns, by position."""

    table: Table
    parts: Mapping[str, int]
    """The column of each part. In a long table, these include `score` and `value`."""
    scores: Sequence[int]
    """The score columns of a wide table."""
    grouping: Sequence[int] = ()
    """Table such as `seed` that must be constant in a dataset, or results would be pooled."""
    unnamed: bool = False
    """Whether the table has a single score with no column name."""


def find_layout(table: Table, job: ScoreImport, progress: Progress) -> Layout:
    """Work out the meaning of each column, from the options, its name and its content."""
    header = table.header
    if numeric := [name for name in header if is_number(name) and not name.isdecimal()]:
        raise UserError(
            f"{table.where} has the number {numeric[0]} where a heading should be. Add a row that "
            "names the columns, such as dataset,score."
        )
    if not table.has_header and len(header) == 1:
        return Layout(table, {}, [0], unnamed=True)
    parts = {part: table.position(name) for part, name in job.columns.items() if name}
    # A column that marks OOD rows by a negative label is still the label.
    taken = [at for part, at in parts.items() if part != "ood-if-negative"]
    free = [at for at, name in enumerate(header) if same_name(name, job.ignored) is None]
    free = [at for at in free if at not in taken]
    for part, names in (HEADINGS | _long_form(table, job, free)).items():
        is_long = part in ("score", "value")
        candidates = [at for at in free if is_long or same_name(header[at], job.scores) is None]
        if part not in job.columns and (at := _first_column(table, names, candidates)) is not None:
            parts[part] = at
    free = [at for at in free if at not in parts.values()]
    if ("score" in parts) != ("value" in parts):
        raise UserError(
            f"{table.where} needs both a column of score names and one of their values. Give "
            f"{option('column', {'score': HEADING, 'value': HEADING})}, or "
            f"{option('score', HEADING)} for a wide table."
        )
    if not table.has_header and "value" not in parts:
        return _layout_without_header(table, job, parts, free, progress)
    scores = [] if "value" in parts else _score_columns(table, job, free)
    grouping = [at for at in free if at not in scores and heading(header[at]) in _GROUPING]
    rest = [header[at] for at in free if at not in scores and at not in grouping]
    labels = [name for name in [*rest, *table.unread] if is_class_heading(name)]
    if labels and "label" not in parts and "label" not in job.columns:
        remedy = column_option("label", labels[0]) if labels[0] in rest else "one label a row"
        progress.note(f"{labels[0]!r} of {table.where} is not used. For labels, give {remedy}.")
        rest = [name for name in rest if name != labels[0]]
    unused = [repr(name) for name in rest if not _BOOKKEEPING.fullmatch(heading(name))]
    if unused and not job.scores:
        progress.note(f"These columns of {table.where} are not used: {comma_list(unused, 12)}.")
    return Layout(table, parts, scores, grouping)


def _layout_without_header(
    table: Table, job: ScoreImport, parts: dict[str, int], free: list[int], progress: Progress
) -> Layout:
    """Take non-integer columns as scores if they vary, and as settings if they hardly do."""
    header, texts = table.header, {at: table.categorical(at).texts for at in free}
    fractions = [at for at in free if _content(table, at) == "numbers"]
    most = max((len(texts[at]) for at in fractions), default=0)
    settings = [at for at in fractions if len(texts[at]) <= max(1, most // 4)]
    named = [at for at in free if same_name(header[at], job.scores)]
    scores = named or [at for at in fractions if at not in settings]
    if not scores:
        raise UserError(
            f"{table.where} has no header row, and no column of fractions that vary. Add a header, "
            f"or choose one of {comma_list(header, 20)} as in {option('score', header[-1])}."
        )
    for at in free:
        is_paths = all(re.search(r"\.[a-zA-Z]\w+$", text) for text in texts[at])
        part = "source" if is_paths else "dataset" if "id" in texts[at] else None
        if part and part not in job.columns:
            parts.setdefault(part, at)
    read = [f"{header[at]} as the {part}" for part, at in parts.items()]
    read += [f"{header[at]} as a score" for at in scores]
    text = f"{table.where} has no header row. Read: {comma_list(read, 12)}."
    used = {*parts.values(), *scores, *settings}
    unused = [at for at in free if at not in used and len(texts[at]) > 1]
    # Such a column may tell ID rows from OOD rows, which would otherwise be pooled.
    if few := [header[at] for at in unused if len(texts[at]) < most]:
        raise UserError(
            f"{table.where} has no header row, so the meaning of {comma_list(few, 12)} is unclear. "
            f"Add a header, or say so, as in {column_option('label', few[0])} or "
            f"{column_option('is-ood', few[0])}, or leave it out with {option('ignore', few)}."
        )
    progress.note(
        text + (f" Not used: {comma_list(header[at] for at in unused)}." if unused else "")
    )
    grouping = [at for at in settings if at not in scores]
    return Layout(table, parts, scores, grouping, unnamed=len(scores) == 1 and not named)


def _long_form(table: Table, job: ScoreImport, free: list[int]) -> dict[str, tuple[str, ...]]:
    """The candidate column names for `score` and `value`. Empty for a wide table."""
    header = table.header
    texts = [at for at in free if same_name(header[at], _SCORE_NAME_HEADINGS)]
    texts = [at for at in texts if _content(table, at) == "text"]
    named = job.columns.get("score", _first_column(table, _SCORE_NAME_HEADINGS, texts) is not None)
    value = _first_column(table, ("value", "score"), [at for at in free if at not in texts])
    if not named or not job.columns.get("value", value is not None):
        return {}
    ordered = tuple(
        name for name in _SCORE_NAME_HEADINGS if _first_column(table, [name], texts) is not None
    )
    return {"score": ordered, "value": () if value is None else (header[value],)}


def _first_column(table: Table, names: Sequence[str], among: Sequence[int]) -> int | None:
    for name in names:
        found = [at for at in among if same_name(table.header[at], [name])]
        if len(found) > 1:
            raise UserError(f"{table.where} has {len(found)} columns {name!r}. Rename all but one.")
        if found:
            return found[0]
    return None


def _score_columns(table: Table, job: ScoreImport, free: list[int]) -> list[int]:
    header = table.header
    if job.scores:
        chosen = [at for at in free if job.stored_name(header[at]) is not None]
    else:
        chosen = [at for at in free if _is_score(table, at, job)]
    if not chosen:
        wanted = f"none of the scores {comma_list(job.scores)}" if job.scores else "no score column"
        raise UserError(
            f"{table.where} has {wanted}. Its columns are: {comma_list(filter(None, header), 20)}. "
            f"Name one with {option('score', HEADING)}, or add a header."
        )
    if twice := [header[at] for at in chosen if header.count(header[at]) > 1]:
        raise UserError(f"{table.where} has two columns {twice[0]!r}. Rename one.")
    return chosen


def _is_score(table: Table, column: int, job: ScoreImport) -> bool:
    name = table.header[column]
    if same_name(name, [*job.higher, *_SCORE_WORDS]) or heading(name).endswith("score"):
        return True
    if heading(name) in _GROUPING:
        return False
    content = _content(table, column)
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


def _content(table: Table, column: int) -> Literal["empty", "text", "whole numbers", "numbers"]:
    """Classify a column by what most of its cells hold."""
    if table.is_numeric(column) and len(values := table.data[column].drop_null().to_numpy()):
        finite = values[np.isfinite(values)]
        return "whole numbers" if len(finite) and not (finite % 1).any() else "numbers"
    if not (filled := list(filter(None, table.texts(column)))):
        return "empty"
    tried = filled[:: max(1, len(filled) // 1000)]
    numeric = list(filter(looks_numeric, tried))
    if 2 * len(numeric) < len(tried):
        return "text"
    fractional = (is_number(text) and whole_number(text) is None for text in filled)
    whole = any(whole_number(text) is not None for text in numeric) and not any(fractional)
    return "whole numbers" if whole else "numbers"
