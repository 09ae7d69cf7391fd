"""Reading the inputs of `import-scores`: wide and long tables, and OpenOOD's files."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.array_files import map_npy, map_npz, npz_keys
from pipeline.data.labels import whole_number
from pipeline.data.tables import Categorical, Table
from pipeline.imports.inputs import HEADING, Higher, Input, ScoreImport, column_option, same_name
from pipeline.imports.score_tables import (
    VALUE,
    Layout,
    Rows,
    Values,
    as_vector,
    find_layout,
    from_memory,
    read_csv,
    read_parquet,
)
from pipeline.progress import Progress
from pipeline.runs import check_name
from store.errors import UserError, comma_list, unknown
from store.records import ID, Role
from store.wording import FILE, NAME, Placeholder, command, option

MAX_DATASETS = 1_000
_ROLES: dict[str, Role] = {"id": "id", "ood": "ood", "shift": "shift", "calibration": "calibration"}
_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "wahr", "vrai", "verdadero"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "f", "no", "n", "falsch", "faux", "falso"), False)
_IS_OOD = {"ood": True, "out": True, "id": False, "in": False}
MAX_SERIES = 20_000
"""The limit on (score, member) pairs in one dataset."""
_NO_MEMBER = {"", "null", "none", "nan", "na", "n/a", "<na>", "\\n", "ensemble"}
_CONF = "conf"
MAX_VALUES = 50_000_000
"""The limit on score values in one import, over all of its inputs."""


@dataclass(frozen=True)
class FileDataset:
    """One dataset's scores as read from one file. Members have the names that the file uses."""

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
    labels: Categorical | None = None
    predictions: Mapping[str | None, Categorical] = field(default_factory=dict)

    @property
    def samples(self) -> int:
        return len(next(iter(self.scores.values())))


def read_inputs(job: ScoreImport, progress: Progress) -> list[FileDataset]:
    """Read every dataset in the inputs of an import."""
    datasets, found, values = list[FileDataset](), list[str](), 0
    archives = [file for file in job.inputs if file.path and file.path.suffix.lower() == ".npz"]
    for file in job.inputs:
        if file in archives:
            new = [_read_openood(file, job, progress)]
            found.append(_CONF)
            if len(archives) == len(job.inputs) and job.direction(_CONF, *new[0].higher) == "ood":
                raise UserError(
                    f"In OpenOOD's files, such as {file}, a higher conf means ID. Leave out "
                    f"{option('higher')}; scores that point the other way go in a table."
                )
        else:
            table = _TableReader(file, find_layout(_load_table(file, job), job, progress), job)
            new = list(table.datasets())
            found += table.found
        datasets += new
        values += sum(each.samples * len(each.scores) for each in new)
        if values > MAX_VALUES or len({each.name for each in datasets}) > MAX_DATASETS:
            raise UserError(
                f"With {file}, the files are past the limit of {MAX_VALUES:,} values or "
                f"{MAX_DATASETS:,} datasets for one command. Import them in several."
            )
    stored = dict.fromkeys(score for each in datasets for score, _ in each.scores)
    for score in stored:
        check_name("score", score)
    # A misspelt name in `higher` would leave its score pointing the other way.
    known = dict.fromkeys([*found, *stored])
    for name in [*job.scores, *job.higher]:
        if name is not None and same_name(name, known) is None:
            raise unknown("score in the files:", name, known)
    return datasets


def member_name(text: str) -> str:
    """Normalise a member's name. '' stands for the whole ensemble."""
    number = whole_number(text)
    return str(number) if number is not None else "" if text.lower() in _NO_MEMBER else text


def _load_table(file: Input, job: ScoreImport) -> Table:
    if (path := file.path) is None:
        return from_memory(file.data, str(file))
    with path.open("rb") as opened:
        start = opened.read(6)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return read_parquet(path)
    if start == b"\x93NUMPY":
        return from_memory(map_npy(path), str(path))
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a workbook. Save its sheet of scores as CSV.")
    return read_csv(path, job)


def _read_openood(file: Input, job: ScoreImport, progress: Progress) -> FileDataset:
    """Read OpenOOD's `NAME.npz`: `conf` (higher means ID), `pred` and `label` (-1 is OOD)."""
    keys = npz_keys(file.data)
    if _CONF not in keys:
        as_logits = command("import_logits", job.run, **{file.role or ID: FILE})
        other = f"Use `{as_logits}`" if "logits" in keys else "Save scores as a table"
        raise UserError(
            f"{file} lacks OpenOOD's array 'conf'. It has: {comma_list(keys) or 'none'}. {other}."
        )
    mapped = {key: map_npz(file.data, key) for key in (_CONF, "pred", "label") if key in keys}
    arrays = {key: as_vector(each, f"{key!r} in {file}") for key, each in mapped.items()}
    for key, values in arrays.items():
        if len(values) != len(arrays[_CONF]):
            raise UserError(
                f"{file} has {len(arrays[_CONF])} values in 'conf' and {len(values)} in {key!r}. "
                "Save one of each for every sample."
            )
        bad = (
            ~np.isfinite(values) if key == _CONF else ~(np.abs(values) < 2**31) | (values % 1 != 0)
        )
        if bad.any():
            raise UserError(
                f"{file} has {values[bad.argmax()]} in {key!r} for sample {bad.argmax()}, which "
                f"is no {'finite score' if key == _CONF else 'class'}. Correct it, or remove the "
                "sample."
            )
    if "label" not in keys and (unused := [key for key in keys if key not in mapped]):
        progress.note(f"Of {file}, {comma_list(unused)} is not used. Labels go under 'label'.")
    negative = arrays["label"] < 0 if "label" in arrays else None
    if negative is not None and negative.any() != negative.all():
        raise UserError(
            f"{file} mixes {negative.sum()} OOD samples (label -1) with {(~negative).sum()} "
            "labelled ones. Save each dataset in a file of its own."
        )
    # OpenOOD's MOS evaluator fills `pred` and `label` with 0.0, which would give 100% accuracy.
    if "pred" in arrays and mapped["pred"].dtype.kind == "f" and not arrays["pred"].any():
        arrays = {key: values for key, values in arrays.items() if key == _CONF or values.any()}
    score, conf = job.only_name(_CONF), arrays.pop(_CONF)
    cells = {key: Categorical.of(pa.chunked_array([values])) for key, values in arrays.items()}
    return FileDataset(
        str(file),
        file.dataset,
        file.role,
        None if negative is None else bool(negative.any()),
        {(score, job.member): _higher_is_ood(conf, "id")},
        {score: "id"},
        labels=cells.get("label"),
        predictions={job.member: cells["pred"]} if "pred" in cells else {},
    )


def _higher_is_ood(values: Values, higher: Higher) -> Values:
    """Negate scores where higher means ID. Subtracting from 0 avoids negative zeros."""
    return values if higher == "ood" else 0.0 - values


# Aligning the rows of a table


class _TableReader:
    """Reads a table's datasets, and puts every (score, member) series in one sample order."""

    def __init__(self, file: Input, layout: Layout, job: ScoreImport) -> None:
        self._file, self._layout, self._job = file, layout, job
        self._table = table = layout.table
        named = ("sample", "source", "member", "label", "prediction", "score")
        cells = {part: table.categorical(at) for part, at in layout.parts.items() if part in named}
        for part in ("sample", "source", "label", "prediction"):
            if part in cells and not any(cells[part].texts):
                del cells[part]
        for part in cells.keys() & {"sample", "source"}:
            _check_filled(table, layout.parts[part], cells[part])
        if "score" in cells:
            _check_names(table, layout.parts["score"], cells["score"])
        if "member" in cells and job.member is not None:
            raise UserError(f"{file} has a column of members. Leave out {option('member')}.")
        constant = Categorical(np.zeros(len(table), np.int64), [job.member or ""])
        members = cells.get("member", constant)
        cells["member"] = members.map_texts(map(member_name, members.texts))
        self._cells = cells
        self._keys, self._numbered = self._read_keys()
        self._grouping = {at: table.categorical(at) for at in layout.grouping}
        self._wide = {table.header[at]: at for at in layout.scores}
        self.found = list(cells["score"].texts if "score" in cells else self._wide)
        """The scores as the file names them."""
        self._wanted = self._read_wanted()

    def _read_keys(self) -> tuple[Rows | None, bool]:
        """Each row's sample key, if any, and whether the keys are numbers to sort by."""
        cells = self._cells.get("sample", self._cells.get("source"))
        if cells is None:
            return None, False
        if "sample" in self._cells and all(whole_number(t) is not None for t in cells.texts):
            return np.array(list(map(whole_number, cells.texts)), np.int64)[cells.codes], True
        return cells.codes, False

    def _read_wanted(self) -> dict[str, tuple[str, Higher, Values]]:
        """The stored name, the direction and the column of values of each score that is wanted."""
        table, job = self._table, self._job
        names = {found: job.stored_name(found) for found in self.found}
        if self._layout.unnamed:
            names = {self.found[0]: job.only_name(VALUE)}
        chosen = {found: name for found, name in names.items() if name is not None}
        if not chosen:
            raise UserError(
                f"{table.where} has none of the scores {comma_list(job.scores)}, only "
                f"{comma_list(self.found, 20)}. Name those with {option('score', HEADING)}."
            )
        higher = {f: way for f, name in chosen.items() if (way := job.direction(f, name))}
        if unstated := [found for found in chosen if found not in higher]:
            raise UserError(
                f"{table.where} doesn't say which way {comma_list(map(repr, unstated))} points. "
                f"Add {option('higher', 'ood')} if a higher value means more OOD (as in this "
                f"tool's own exports), or {option('higher', 'id')} if it means more confident; "
                f"{option('higher', {Placeholder('SCORE'): 'id'})} is for one score."
            )
        at = self._wide or dict.fromkeys(chosen, self._layout.parts["value"])
        columns = {each: table.numbers(each, job.decimal) for each in sorted({*at.values()})}
        return {f: (name, higher[f], columns[at[f]]) for f, name in chosen.items()}

    def datasets(self) -> Iterator[FileDataset]:
        """Each dataset, in the order of the file."""
        for dataset, rows in _split_datasets(self._file, self._layout):
            if "score" in self._cells:
                scores = self._cells["score"]
                rows = rows[np.array([t in self._wanted for t in scores.texts])[scores.codes[rows]]]
            if len(rows):
                self._check_grouping(dataset.name, rows)
                yield self._with_scores(dataset, rows)

    def _check_grouping(self, dataset: str, rows: Rows) -> None:
        for at, cells in self._grouping.items():
            if len(found := cells.take(rows).texts) > 1:
                name = self._table.header[at]
                raise UserError(
                    f"In {self._table.where}, the column {name!r} varies within {dataset!r}: "
                    f"{comma_list(found)}. Keep the rows of one, add "
                    f"{column_option('member', name)} or {column_option('dataset', name)}, or pool "
                    f"with {option('ignore', name)}."
                )

    def _with_scores(self, dataset: FileDataset, rows: Rows) -> FileDataset:
        members, scores = self._cells["member"], self._cells.get("score")
        codes = members.codes[rows]
        codes = codes if scores is None else codes + len(members.texts) * scores.codes[rows]
        if len(np.unique(codes)) * (len(self._wanted) if scores is None else 1) > MAX_SERIES:
            raise UserError(
                f"{self._table.where} has more than the limit of {MAX_SERIES:,} pairs of a score "
                "and a member. Check the columns that name them."
            )
        series = self._aligned(dataset.name, rows, _group_rows(rows, codes))
        values, by_member = {}, dict[str | None, list[Rows]]()
        for own in series:
            member = members.at(own[0]) or None
            by_member.setdefault(member, []).append(own)
            for found in self._wanted if scores is None else [scores.at(own[0])]:
                name, higher, column = self._wanted[found]
                values[name, member] = _higher_is_ood(column[own], higher)
        predictions = {m: self._per_sample("prediction", own) for m, own in by_member.items()}
        return replace(
            dataset,
            scores=values,
            higher={name: higher for name, higher, _ in self._wanted.values()},
            names=self._names(series),
            labels=self._per_sample("label", series),
            predictions={m: each for m, each in predictions.items() if each and any(each.texts)},
        )

    def _aligned(self, dataset: str, rows: Rows, series: list[Rows]) -> list[Rows]:
        """The rows of each series, in the order of the samples."""
        table, keys = self._table, self._keys
        if keys is None:
            if uneven := [own for own in series if len(own) != len(series[0])]:
                raise UserError(
                    f"In {table.where}, {dataset!r} has {len(series[0])} rows"
                    f"{self._describe_series(series[0])} and {len(uneven[0])}"
                    f"{self._describe_series(uneven[0])}. Give every score and member one row for "
                    "each sample."
                )
            return series
        distinct, first = np.unique(keys[rows], return_index=True)
        order = np.arange(len(first)) if self._numbered else first.argsort()
        aligned = []
        for own in series:
            own = own[keys[own].argsort(kind="stable")]
            if (twice := keys[own[1:]] == keys[own[:-1]]).any():
                one, other = own[twice.argmax() : twice.argmax() + 2]
                raise UserError(
                    f"{table.where}, {table.line(other)}, repeats {self._describe_sample(one)} of "
                    f"{dataset!r}{self._describe_series(own)} from {table.line(one)}. Remove one, "
                    f"or name the column that tells them apart, as in {column_option('member')}."
                )
            if len(own) < len(distinct):
                row = rows[first[np.isin(distinct, keys[own]).argmin()]]
                raise UserError(
                    f"{table.where} has {self._describe_sample(row)} of {dataset!r} on "
                    f"{table.line(row)}, but no row of it{self._describe_series(own)}. Add the "
                    "row, or remove the sample."
                )
            aligned.append(own[order])
        return aligned

    def _describe_sample(self, row: int) -> str:
        part = "sample" if "sample" in self._cells else "source"
        return f"the {part} {self._cells[part].at(row)!r}"

    def _describe_series(self, own: Rows) -> str:
        found = {p: self._cells[p].at(own[0]) for p in ("score", "member") if p in self._cells}
        words = " and ".join(f"the {part} {text!r}" for part, text in found.items() if text)
        return f" for {words}" if words else ""

    def _per_sample(self, part: str, series: list[Rows]) -> Categorical | None:
        """One value for each sample from a column on which all rows of a sample must agree."""
        if (cells := self._cells.get(part)) is None:
            return None
        for own in series[1:]:
            if (differs := cells.codes[own] != cells.codes[series[0]]).any():
                one, other = series[0][differs.argmax()], own[differs.argmax()]
                raise UserError(
                    f"{self._table.where} gives one sample the {part} {cells.at(one)!r} on "
                    f"{self._table.line(one)} and {cells.at(other)!r} on "
                    f"{self._table.line(other)}. Correct it, or add {column_option(part, '')}."
                )
        return cells.take(series[0])

    def _names(self, series: list[Rows]) -> list[str] | None:
        if sources := self._per_sample("source", series):
            return sources.tolist()
        if self._keys is None:
            return None
        if not self._numbered:
            return self._cells["sample"].take(series[0]).tolist()
        numbers = self._keys[series[0]]
        # Consecutive numbers from 0 or 1 are only row numbers, so they are not kept as names.
        is_count = numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1
        return None if is_count else [str(number) for number in numbers.tolist()]


def _group_rows(rows: Rows, codes: Rows) -> list[Rows]:
    """Split rows by their code. Both the groups and their rows keep the order of the file."""
    order = codes.argsort(kind="stable")
    parts = np.split(rows[order], np.flatnonzero(np.diff(codes[order])) + 1)
    return sorted(parts, key=lambda part: int(part[0]))


def _check_filled(table: Table, column: int, cells: Categorical) -> None:
    """Raise if a column has an empty cell."""
    if "" in cells.texts:
        place = table.place(cells.first_row(""), column)
        raise UserError(f"{place}: the cell is empty. Fill it in every row.")


def _check_names(table: Table, column: int, cells: Categorical) -> None:
    """Raise for an empty cell, or for two spellings of one name, which would split its rows."""
    _check_filled(table, column, cells)
    seen: dict[str, str] = {}
    for text in cells.texts:
        plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")
        if (other := seen.setdefault(plain, text)) != text:
            place = table.place(cells.first_row(text), column)
            raise UserError(f"{place}: {text!r} is elsewhere {other!r}. Spell it in one way.")


# Splitting a table into datasets


def _split_datasets(file: Input, layout: Layout) -> Iterator[tuple[FileDataset, Rows]]:
    """Yield each dataset, with its name and role but no scores yet, and its rows."""
    table, parts, given = layout.table, layout.parts, file.name
    is_ood, roles = _is_ood(layout), _roles(layout)
    if "dataset" in parts:
        names = table.categorical(parts["dataset"])
        if len(names.texts) > MAX_DATASETS:
            raise UserError(
                f"The column {table.header[parts['dataset']]!r} of {file} names more than the "
                f"limit of {MAX_DATASETS:,} datasets. Give another: {column_option('dataset')}."
            )
        _check_names(table, parts["dataset"], names)
    elif roles is not None and len(roles.texts) > 1:
        names = roles
    elif is_ood is not None and is_ood.any() and not is_ood.all():
        names, given = Categorical(is_ood.astype(np.int64), [ID, given or "ood"]), None
    else:
        names = Categorical(np.zeros(len(table), np.int64), [file.dataset])
    if len(names.texts) > 1 and (given or file.role):
        raise UserError(
            f"{file} holds the datasets {comma_list(names.texts)}, so it takes no one name or "
            f"role. Give it alone, and name its ID set with {option('id', NAME)}."
        )
    for rows in _group_rows(np.arange(len(table)), names.codes):
        name = given or names.at(rows[0])
        for marks in (is_ood, roles.codes if roles else None):
            if marks is not None and (differs := marks[rows] != marks[rows[0]]).any():
                raise UserError(
                    f"{file} marks the dataset {name!r} in one way on {table.line(rows[0])} and "
                    f"in another on {table.line(rows[differs.argmax()])}. Correct the mark, or "
                    f"add {column_option('dataset', '')} to split the rows by their marks alone."
                )
        role = file.role or (_ROLES[roles.at(rows[0])] if roles else None)
        marked = None if is_ood is None else bool(is_ood[rows[0]])
        yield FileDataset(str(file), name, role, marked), rows


def _roles(layout: Layout) -> Categorical | None:
    if (column := layout.parts.get("role")) is None:
        return None
    cells = layout.table.categorical(column)
    cells = cells.map_texts(text.lower() for text in cells.texts)
    if invalid := [text for text in cells.texts if text not in _ROLES]:
        raise UserError(
            f"{layout.table.place(cells.first_row(invalid[0]), column)}: {invalid[0]!r} is not "
            f"one of {comma_list(_ROLES)}. Correct it, or add {column_option('role', '')}."
        )
    return cells


def _is_ood(layout: Layout) -> NDArray[np.bool] | None:
    """Whether each row is marked as OOD."""
    table, found = layout.table, None
    for part in sorted(layout.parts.keys() & {"ood-if-negative", "is-ood", "is-id"}, reverse=True):
        cells = table.categorical(column := layout.parts[part])
        _check_filled(table, column, cells)
        meanings = [_means_ood(part, text) for text in cells.texts]
        if None in meanings:
            text = cells.texts[meanings.index(None)]
            expected = "a whole number" if part == "ood-if-negative" else "true or false, 1 or 0"
            raise UserError(
                f"{table.place(cells.first_row(text), column)}: {text!r} is not {expected}. "
                "Correct it, or if the column is a score, name it with "
                f"{option('score', HEADING)}."
            )
        marks = np.array(meanings, bool)[cells.codes]
        if found is not None and (differs := marks != found).any():
            raise UserError(
                f"{table.where}, {table.line(int(differs.argmax()))}, is marked as both ID and "
                "OOD. Correct it, or leave one of the columns out with "
                f"{option('ignore', HEADING)}."
            )
        found = marks
    return found


def _means_ood(part: str, text: str) -> bool | None:
    number = whole_number(text)
    if part == "ood-if-negative":
        return None if number is None else number < 0
    truth = _BOOLEANS.get(text.lower() if number is None else str(number))
    return _IS_OOD.get(text.lower()) if truth is None else truth == (part == "is-ood")
