"""Reading all the files of an import."""

from pipeline.imports.scores.job import ImportJob, same_name
from pipeline.imports.scores.layout import read_layout
from pipeline.imports.scores.marks import MAX_DATASETS
from pipeline.imports.scores.openood import CONF, read_openood
from pipeline.imports.scores.pieces import Piece
from pipeline.imports.scores.tables import ScoreTable
from pipeline.progress import Progress
from pipeline.runs import check_name
from store.errors import UserError, listed, unknown

MAX_VALUES = 50_000_000
"""Of one command, over all of its files."""


def read_pieces(job: ImportJob, progress: Progress) -> list[Piece]:
    """What each file says of each of its datasets."""
    reading, pieces, values = job.reading, list[Piece](), 0
    found: list[str] = []
    has_tables = any(file.path.suffix.lower() != ".npz" for file in job.inputs)
    for file in job.inputs:
        if file.path.suffix.lower() == ".npz":
            new = [read_openood(file, reading)]
            found.append(CONF)
            if not has_tables and reading.direction(CONF, *new[0].higher) == "ood":
                raise UserError(
                    f"In OpenOOD's files, such as {file.path}, a higher conf means ID. Leave out "
                    "--higher; scores that point the other way go in a table."
                )
        else:
            layout = read_layout(file.path, reading)
            table = ScoreTable(file, layout, reading)
            new = list(table.pieces())
            found += table.found
            if unused := listed(map(repr, layout.unused), 12):
                progress.warn(f"These columns of {file.path.name} are not used: {unused}.")
        pieces += new
        values += sum(piece.samples * len(piece.scores) for piece in new)
        if values > MAX_VALUES or len({piece.name for piece in pieces}) > MAX_DATASETS:
            raise UserError(
                f"With {file.path}, the files are past the limit of {MAX_VALUES:,} values or "
                f"{MAX_DATASETS:,} datasets for one command. Import them in several."
            )
    stored = list(dict.fromkeys(score for piece in pieces for score, _ in piece.scores))
    for score in stored:
        check_name("score", score)
    # A misspelt SCORE=id would leave its score pointing the other way.
    known = list(dict.fromkeys([*found, *stored]))
    for name in [*reading.scores, *reading.higher]:
        if name is not None and same_name(name, known) is None:
            raise unknown("score in the files:", name, known)
    return pieces
