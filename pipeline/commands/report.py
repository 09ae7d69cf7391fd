"""ood-pipeline report"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from pipeline.api.document import Document, Format
from pipeline.api.reports import Report
from pipeline.commands import options
from pipeline.commands.console import opened, say
from pipeline.commands.options import flag
from pipeline.commands.printing import write_sections
from store.display import METRICS, SELECTIVE_METRICS


def report(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Default: all runs.")
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="The output's format.")] = Format.table,
    experiment: Annotated[
        str | None, flag("Compare this experiment's methods over its repeats.", None, "NAME")
    ] = None,
    metric: Annotated[
        list[str] | None, flag(f"Only these of {', '.join(METRICS | SELECTIVE_METRICS)}.")
    ] = None,
    score: Annotated[list[str] | None, flag("Only these scores.")] = None,
    by: Annotated[
        str | None, flag("Split alarms and metrics by class, or by a metadata key.", None, "KEY")
    ] = None,
    whole: options.All = False,
    figures: Annotated[
        Path | None, flag("Also write the papers' figures here, as SVG and PDF.", None, "FOLDER")
    ] = None,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Say which score is best and how sure that is, and print the scores' metrics."""
    with opened(db) as project:
        if form is Format.csv and not (runs or experiment or figures):
            # One CSV holds one kind of record, so the experiments need not be read.
            runs = list(project)
        found = project.report(
            runs or [],
            experiment=experiment,
            metric=metric,
            score=score,
            by=by,
            all=whole,
            figures=figures,
        )
        write_document(found, form)
    if form is Format.csv and isinstance(found, Report):
        for run, notes in found.notes.items():
            for note in notes:
                say(f"{run}: {note}")


def write_document(found: Document, form: str = Format.table) -> None:
    """Print a report or a comparison."""
    if form == Format.table:
        write_sections(found._sections())
    else:
        sys.stdout.write(found.render(form))
