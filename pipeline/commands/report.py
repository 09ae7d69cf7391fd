"""ood-pipeline report"""

import json
import sys
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import say
from pipeline.commands.options import flag
from store.display import METRICS
from store.errors import UserError, unknown

if TYPE_CHECKING:
    from store.analysis.experiments import Experiment
    from store.analysis.summary import Summary

HEADLINE = ("auroc", "fpr95_id_pos", "fpr95_ood_pos")


class Format(StrEnum):
    """The report's formats."""

    table = "table"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    latex = "latex"
    html = "html"


def report(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Default: all runs.")
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="The output's format.")] = Format.table,
    experiment: Annotated[
        str | None, flag("Compare this experiment's methods over its repeats.", None, "NAME")
    ] = None,
    metric: Annotated[list[str] | None, flag(f"Only these of {', '.join(METRICS)}.")] = None,
    score: Annotated[list[str] | None, flag("Only these scores.")] = None,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Print each score's metrics on each OOD dataset, and the error on ID."""
    from store.analysis.experiments import experiment_names, summarise_experiment
    from store.analysis.summary import summarise
    from store.db.reader import Store

    for name in metric or ():
        if name not in METRICS:
            raise unknown("metric", name, METRICS)
    if experiment and runs:
        raise UserError("Give runs or --experiment, not both.")
    with Store.open(db) as store:
        if not store.run_names():
            raise UserError(f"{db} has no runs. Make one with `train`, `register` or `demo`.")
        names = [] if experiment else list(dict.fromkeys(runs or store.run_names()))
        # One CSV holds one kind of record, so experiments join it only when asked for.
        others = [] if runs or form is Format.csv else experiment_names(store)
        summaries = [summarise(store, name) for name in names]
        experiments = [
            summarise_experiment(store, n) for n in ([experiment] if experiment else others)
        ]
        if score:
            summaries = _only(summaries, experiments, score)
        if form is Format.html:
            from pipeline.reports import html

            sys.stdout.write(html.render(store, summaries, experiments, metric or HEADLINE))
        else:
            print_report(summaries, experiments, form, metric, score or [])


def _only(
    summaries: "list[Summary]", experiments: "list[Experiment]", scores: list[str]
) -> "list[Summary]":
    known = [row.score for summary in summaries for row in summary.rows]
    known += [at[0] for each in experiments for arm in each.arms for at in arm.metrics]
    for name in scores:
        if name not in known:
            raise unknown("score", name, dict.fromkeys(known))
    return [replace(s, rows=[row for row in s.rows if row.score in scores]) for s in summaries]


def print_report(
    summaries: "list[Summary]",
    experiments: "list[Experiment]",
    form: Format = Format.table,
    metrics: list[str] | None = None,
    scores: list[str] | None = None,
) -> None:
    """Write the tables of some runs and experiments to stdout."""
    from pipeline.reports import data, markup, rows, sections, terminal

    if form in (Format.csv, Format.json):
        wanted = metrics or list(METRICS)
        of_runs = [record for each in summaries for record in data.run_records(each, wanted)]
        of_experiments = [
            record
            for each in experiments
            for record in data.experiment_records(each, wanted, scores or ())
        ]
        if form is Format.json:
            notes = {each.run.run: each.notes for each in summaries}
            whole = {"runs": of_runs, "experiments": of_experiments, "notes": notes}
            sys.stdout.write(json.dumps(whole, indent=1) + "\n")
            return
        for each in summaries:
            for note in each.notes:
                say(f"{each.run.run}: {note}")
        header = data.RUN_COLUMNS if summaries else data.EXPERIMENT_COLUMNS
        values = [list(record.values()) for record in (of_runs if summaries else of_experiments)]
        rows.write_rows(header, values, rows.RowFormat.csv, spreadsheet=True)
        return
    shown = metrics or HEADLINE
    laid_out = [sections.run_section(each, shown) for each in summaries]
    laid_out += [sections.experiment_section(each, shown, scores or ()) for each in experiments]
    render = {Format.markdown: markup.markdown, Format.latex: markup.latex}.get(form)
    sys.stdout.write((render or terminal.render)(laid_out))
