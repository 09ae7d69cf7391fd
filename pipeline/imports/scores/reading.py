"""Reading all the inputs of an import."""

import re
from pathlib import Path

from pipeline.data.formats.array_files import map_npy
from pipeline.data.tables.delimited import (
    NoHeaderError,
    Table,
    read_headless,
    read_table,
    title_lines,
)
from pipeline.imports.inputs import Input
from pipeline.imports.scores.alignment import ScoreTable
from pipeline.imports.scores.columns import Columns, from_memory, read_parquet
from pipeline.imports.scores.datasets import MAX_DATASETS, FileDataset
from pipeline.imports.scores.job import ScoreImport, same_name
from pipeline.imports.scores.layout import find_layout, known_headings
from pipeline.imports.scores.openood import CONF, read_openood
from pipeline.progress import Progress
from pipeline.runs import check_name
from store.errors import UserError, unknown
from store.stats.numbers import is_number
from store.wording import option

MAX_VALUES = 50_000_000
"""Of one import, over all of its inputs."""


def read_inputs(job: ScoreImport, progress: Progress) -> list[FileDataset]:
    """What each input says of each of its datasets."""
    datasets, found, values = list[FileDataset](), list[str](), 0
    archives = [file for file in job.inputs if file.path and file.path.suffix.lower() == ".npz"]
    for file in job.inputs:
        if file in archives:
            new = [read_openood(file, job, progress)]
            found.append(CONF)
            if len(archives) == len(job.inputs) and job.direction(CONF, *new[0].higher) == "ood":
                raise UserError(
                    f"In OpenOOD's files, such as {file}, a higher conf means ID. Leave out "
                    f"{option('higher')}; scores that point the other way go in a table."
                )
        else:
            table = ScoreTable(file, find_layout(_read_columns(file, job), job, progress), job)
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


def _read_columns(file: Input, job: ScoreImport) -> Columns:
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
    return _read_text(path, job)


def _read_text(path: Path, job: ScoreImport) -> Columns:
    """The header is sought by each group of known headings in turn, and then by its words."""
    if title_lines(path):
        return Columns.of_text(read_headless(path, job.decimal), headless=True)
    classes = [job.columns[part] for part in ("label", "prediction") if job.columns.get(part)]
    for known in (*known_headings(job), ()):
        try:
            table = read_table(path, known, class_columns=classes)
        except NoHeaderError:
            continue
        if known or not _header_is_a_sample(table):
            return Columns.of_text(table)
    return Columns.of_text(read_headless(path, job.decimal), headless=True)


def _header_is_a_sample(table: Table) -> bool:
    """Whether the row that was taken for a header holds a score."""
    header = table.header
    if len(header) == 1 and not is_number(table.columns[0][0]):  # the rows were never split
        return any(map(is_number, re.split(r"[\s;|,]", header[0])))
    if any(re.fullmatch("nan|-?inf", h) or (is_number(h) and not h.isdecimal()) for h in header):
        return True
    # Whole numbers may be headings, unless a path or a value from below stands beside them.
    return any(map(str.isdecimal, header)) and any(
        name in cells or re.search(r"\.\w+$", name)
        for name, cells in zip(header, table.columns, strict=True)
        if name and not name.isdecimal()
    )
