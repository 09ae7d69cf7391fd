"""ood-pipeline gate"""

import sys
from typing import Annotated

import typer

from pipeline.commands import options, score_options
from pipeline.commands.console import opened, say
from pipeline.commands.options import flag
from pipeline.commands.pipes import ignoring_closed_pipe
from pipeline.commands.printing import RowFormat, write_rows

_BOUND = "METRIC=VALUE"


def gate(
    run: options.RunName,
    score: score_options.Score,
    least: Annotated[
        list[str] | None, typer.Option("--min", metavar=_BOUND, help="Such as auroc=0.9.")
    ] = None,
    most: Annotated[
        list[str] | None, typer.Option("--max", metavar=_BOUND, help="Such as fpr95_id_pos=0.4.")
    ] = None,
    dataset: Annotated[list[str] | None, flag("Only these OOD datasets. Default: all.")] = None,
    mean: Annotated[
        bool, typer.Option("--mean", help="Bound the datasets' mean instead of each one.")
    ] = False,
    member: score_options.Member = None,
    form: options.Rows = RowFormat.table,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """For CI: exit 1 if a metric is worse than its bound, and 2 if it cannot be checked."""
    from pipeline.api.gate_result import COLUMNS, rows

    with opened(db) as project:
        result = project[run].gate(
            score, min=least, max=most, dataset=dataset, mean=mean, member=member
        )
    with ignoring_closed_pipe():
        write_rows(COLUMNS, rows(result), form)
    with ignoring_closed_pipe(sys.stderr):
        say(result.summary)
    if not result:
        raise typer.Exit(1)
