"""ood-pipeline compare"""

import json
import sys
from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import say
from pipeline.commands.options import flag
from pipeline.reports.rows import RowFormat, write_rows
from store.errors import UserError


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
    form: options.Rows = RowFormat.table,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Rank scores by AUROC, and show which are statistically tied with the best."""
    from pipeline.reports import comparison, terminal
    from store.analysis.comparison import compare as rank
    from store.analysis.run_results import RunResults
    from store.db.reader import Store

    if member and all_members:
        raise UserError("--member and --all-members contradict each other. Give one.")
    with Store.open(db) as store:
        scored = [RunResults(store, name) for name in dict.fromkeys(runs)]
        found = rank(scored, dataset or (), score or (), None if all_members else member or [1])
    if form is RowFormat.table:
        sys.stdout.write(terminal.render(comparison.sections(found)))
    elif form is RowFormat.json:
        sys.stdout.write(json.dumps(comparison.record(found), indent=1) + "\n")
    else:
        rows = [
            {"ranking": number} | row
            for number, ranking in enumerate(found.rankings, 1)
            for row in comparison.standing_records(ranking)
        ]
        write_rows(list(rows[0]), [list(row.values()) for row in rows], form, spreadsheet=True)
        for note in found.notes:
            say(note)
