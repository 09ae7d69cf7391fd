"""ood-pipeline drift"""

from typing import Annotated

import typer

from pipeline.commands import options, score_options
from pipeline.commands.console import opened
from pipeline.commands.options import flag
from pipeline.commands.pipes import ignoring_closed_pipe
from pipeline.commands.printing import RowFormat, write_rows, write_sections


def drift(
    run: options.RunName,
    dataset: Annotated[list[str] | None, flag("Only these unlabelled sets.")] = None,
    score: Annotated[str | None, flag("Default: the one calibrated last.", None, "NAME")] = None,
    member: score_options.Member = None,
    fail_on_drift: Annotated[
        bool, typer.Option("--fail-on-drift", help="Exit 1 if any set has drifted.")
    ] = False,
    form: options.Rows = RowFormat.table,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Test each unlabelled set against the calibration set, and say what moved."""
    from pipeline.api.drift_result import COLUMNS, rows

    with opened(db) as project:
        result = project[run].drift(dataset=dataset, score=score, member=member)
    with ignoring_closed_pipe():
        if form is RowFormat.table:
            write_sections(result._sections())
        else:
            write_rows(COLUMNS, rows(result), form, spreadsheet=True)
    if fail_on_drift and result.drifted:
        raise typer.Exit(1)
