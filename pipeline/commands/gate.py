"""ood-pipeline gate"""

from typing import Annotated

import typer

from pipeline.commands import options, score_options
from pipeline.commands.console import say
from pipeline.commands.options import flag
from pipeline.reports.rows import RowFormat, write_rows
from store.errors import UserError

COLUMNS = ("dataset", "metric", "value", "must_be", "bound", "passed")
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
    from store.analysis.detection_score import choose
    from store.analysis.gate import Bound, check_bounds
    from store.analysis.run_results import RunResults
    from store.db.reader import Store

    bounds = [Bound(*_parse(text), is_minimum=True) for text in least or ()]
    bounds += [Bound(*_parse(text), is_minimum=False) for text in most or ()]
    with Store.open(db) as store:
        scored = RunResults(store, run)
        checks = check_bounds(scored, choose(scored, score, member), bounds, dataset or (), mean)
    rows = [
        (c.dataset, b.metric, c.value, ">=" if b.is_minimum else "<=", b.value, c.passed)
        for c in checks
        for b in [c.bound]
    ]
    write_rows(COLUMNS, rows, form)
    failed = sum(not check.passed for check in checks)
    say(f"{'Failed' if failed else 'Passed'} {failed or len(checks)} of {len(checks)} checks.")
    if failed:
        raise typer.Exit(1)


def _parse(text: str) -> tuple[str, float]:
    metric, _, value = text.partition("=")
    try:
        return metric.strip(), float(value)
    except ValueError as error:
        raise UserError(f"A bound is {_BOUND}, such as auroc=0.9; not {text!r}.") from error
