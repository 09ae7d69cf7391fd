"""Lining up the rows of a long or wide table, so that every series has one sample order."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pipeline.data.labels import whole_number
from pipeline.imports.inputs import Input
from pipeline.imports.scores.columns import VALUE, Cells, Rows, Values
from pipeline.imports.scores.datasets import (
    FileDataset,
    check_filled,
    check_names,
    datasets_of,
    groups,
    oriented,
)
from pipeline.imports.scores.job import HEADING, Higher, ScoreImport, column_option
from pipeline.imports.scores.layout import Layout
from store.errors import UserError, listed
from store.wording import Placeholder, option

MAX_SERIES = 20_000
"""Pairs of a score and a member, in one dataset."""

_NO_MEMBER = {"", "null", "none", "nan", "na", "n/a", "<na>", "\\n", "ensemble"}


def member_name(text: str) -> str:
    """One spelling for a member, and the empty text for the ensemble."""
    number = whole_number(text)
    return str(number) if number is not None else "" if text.lower() in _NO_MEMBER else text


class ScoreTable:
    """One table's datasets."""

    def __init__(self, file: Input, layout: Layout, job: ScoreImport) -> None:
        self._file, self._layout, self._job = file, layout, job
        self._table = table = layout.table
        named = ("sample", "source", "member", "label", "prediction", "score")
        cells = {part: table.cells(at) for part, at in layout.parts.items() if part in named}
        for part in ("sample", "source", "label", "prediction"):
            if part in cells and not any(cells[part].texts):
                del cells[part]
        for part in cells.keys() & {"sample", "source"}:
            check_filled(table, layout.parts[part], cells[part])
        if "score" in cells:
            check_names(table, layout.parts["score"], cells["score"])
        if "member" in cells and job.member is not None:
            raise UserError(f"{file} has a column of members. Leave out {option('member')}.")
        constant = Cells(np.zeros(len(table.data), np.int64), [job.member or ""])
        members = cells.get("member", constant)
        cells["member"] = members.respelled(map(member_name, members.texts))
        self._cells = cells
        self._keys, self._numbered = self._read_keys()
        self._grouping = {at: table.cells(at) for at in layout.grouping}
        self._wide = {table.header[at]: at for at in layout.scores}
        self.found = list(cells["score"].texts if "score" in cells else self._wide)
        """The scores as the file names them."""
        self._wanted = self._read_wanted()

    def _read_keys(self) -> tuple[Rows | None, bool]:
        """What tells the samples apart in each row, and whether it is a number to sort them by."""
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
                f"{table.where} has none of the scores {listed(job.scores)}, only "
                f"{listed(self.found, 20)}. Name those with {option('score', HEADING)}."
            )
        higher = {f: way for f, name in chosen.items() if (way := job.direction(f, name))}
        if unstated := [found for found in chosen if found not in higher]:
            raise UserError(
                f"{table.where} doesn't say which way {listed(map(repr, unstated))} points. Add "
                f"{option('higher', 'ood')} if a higher value means more OOD (as in this tool's "
                f"own exports), or {option('higher', 'id')} if it means more confident; "
                f"{option('higher', {Placeholder('SCORE'): 'id'})} is for one score."
            )
        at = self._wide or dict.fromkeys(chosen, self._layout.parts["value"])
        columns = {each: table.numbers(each, job.decimal) for each in sorted({*at.values()})}
        return {f: (name, higher[f], columns[at[f]]) for f, name in chosen.items()}

    def datasets(self) -> Iterator[FileDataset]:
        """Each dataset, in the order of the file."""
        for dataset, rows in datasets_of(self._file, self._layout):
            if "score" in self._cells:
                scores = self._cells["score"]
                rows = rows[np.array([t in self._wanted for t in scores.texts])[scores.codes[rows]]]
            if len(rows):
                self._check_grouping(dataset.name, rows)
                yield self._filled_in(dataset, rows)

    def _check_grouping(self, dataset: str, rows: Rows) -> None:
        for at, cells in self._grouping.items():
            if len(found := cells.take(rows).texts) > 1:
                name = self._table.header[at]
                raise UserError(
                    f"In {self._table.where}, the column {name!r} varies within {dataset!r}: "
                    f"{listed(found)}. Keep the rows of one, add {column_option('member', name)} "
                    f"or {column_option('dataset', name)}, or pool with {option('ignore', name)}."
                )

    def _filled_in(self, dataset: FileDataset, rows: Rows) -> FileDataset:
        members, scores = self._cells["member"], self._cells.get("score")
        codes = members.codes[rows]
        codes = codes if scores is None else codes + len(members.texts) * scores.codes[rows]
        if len(np.unique(codes)) * (len(self._wanted) if scores is None else 1) > MAX_SERIES:
            raise UserError(
                f"{self._table.where} has more than the limit of {MAX_SERIES:,} pairs of a score "
                "and a member. Check the columns that name them."
            )
        series = self._aligned(dataset.name, rows, groups(rows, codes))
        values, by_member = {}, dict[str | None, list[Rows]]()
        for own in series:
            member = members.at(own[0]) or None
            by_member.setdefault(member, []).append(own)
            for found in self._wanted if scores is None else [scores.at(own[0])]:
                name, higher, column = self._wanted[found]
                values[name, member] = oriented(column[own], higher)
        predictions = {m: self._agreed("prediction", own) for m, own in by_member.items()}
        return replace(
            dataset,
            scores=values,
            higher={name: higher for name, higher, _ in self._wanted.values()},
            names=self._names(series),
            labels=self._agreed("label", series),
            predictions={m: each for m, each in predictions.items() if each and any(each.texts)},
        )

    def _aligned(self, dataset: str, rows: Rows, series: list[Rows]) -> list[Rows]:
        """The rows of each series, in the order of the samples."""
        table, keys = self._table, self._keys
        if keys is None:
            if uneven := [own for own in series if len(own) != len(series[0])]:
                raise UserError(
                    f"In {table.where}, {dataset!r} has {len(series[0])} rows"
                    f"{self._of(series[0])} and {len(uneven[0])}{self._of(uneven[0])}. Give every "
                    "score and member one row for each sample."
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
                    f"{table.where}, {table.line(other)}, repeats {self._sample(one)} of "
                    f"{dataset!r}{self._of(own)} from {table.line(one)}. Remove one, or name the "
                    f"column that tells them apart, as in {column_option('member')}."
                )
            if len(own) < len(distinct):
                row = rows[first[np.isin(distinct, keys[own]).argmin()]]
                raise UserError(
                    f"{table.where} has {self._sample(row)} of {dataset!r} on {table.line(row)}, "
                    f"but no row of it{self._of(own)}. Add the row, or remove the sample."
                )
            aligned.append(own[order])
        return aligned

    def _sample(self, row: int) -> str:
        part = "sample" if "sample" in self._cells else "source"
        return f"the {part} {self._cells[part].at(row)!r}"

    def _of(self, own: Rows) -> str:
        found = {p: self._cells[p].at(own[0]) for p in ("score", "member") if p in self._cells}
        words = " and ".join(f"the {part} {text!r}" for part, text in found.items() if text)
        return f" for {words}" if words else ""

    def _agreed(self, part: str, series: list[Rows]) -> Cells | None:
        """A column that describes samples, and so must agree in all the rows of each."""
        if (cells := self._cells.get(part)) is None:
            return None
        for own in series[1:]:
            if (differs := cells.codes[own] != cells.codes[series[0]]).any():
                one, other = series[0][differs.argmax()], own[differs.argmax()]
                raise UserError(
                    f"{self._table.where} gives one sample the {part} {cells.at(one)!r} on "
                    f"{self._table.line(one)} and {cells.at(other)!r} on "
                    f"{self._table.line(other)}. Mend it, or add {column_option(part, '')}."
                )
        return cells.take(series[0])

    def _names(self, series: list[Rows]) -> list[str] | None:
        if sources := self._agreed("source", series):
            return sources.tolist()
        if self._keys is None:
            return None
        if not self._numbered:
            return self._cells["sample"].take(series[0]).tolist()
        numbers = self._keys[series[0]]
        # A count from 0 or 1 says no more than the order does.
        is_count = numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1
        return None if is_count else [str(number) for number in numbers.tolist()]
