"""ood-pipeline compare"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened, say
from pipeline.commands.options import flag
from pipeline.commands.printing import RowFormat
from pipeline.commands.report import write_document


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One run or several.")],
    score: Annotated[list[str] | None, flag("Only these scores.")] = None,
    dataset: Annotated[list[str] | None, flag("Only these OOD datasets.")] = None,
    member: Annotated[
        list[int] | None, flag("The members that also compete alone. Default: 1.", None, "N")
    ] = None,
    all_members: Annotated[
        bool, typer.Option("--all-members", help="Let every member compete alone.")
    ] = False,
    whole: options.All = False,
    form: options.Rows = RowFormat.table,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Rank scores by AUROC, and show which are statistically tied with the best."""
    with opened(db) as project:
        found = project.compare(
            runs, score=score, dataset=dataset, member=member, all_members=all_members, all=whole
        )
        write_document(found, form)
    if form is RowFormat.csv:
        for note in found.notes:
            say(note)
