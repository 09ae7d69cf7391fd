"""Every command, in the order of `--help`. A handler calls one method and prints its result.

A command's flags are declared in the request class of that method, in `pipeline.api`, and arrive
here as `**arguments`. Only the flags that shape the output are declared here.
"""

import json
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import astuple, fields
from enum import StrEnum
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.api.progress import is_first_rank, say
from pipeline.api.project import RUN_COLUMNS, Project
from pipeline.api.project_requests import DetectRequest
from pipeline.api.reports import Format, Report
from pipeline.api.results import FindingsError
from pipeline.api.run import Run
from pipeline.commands.builder import Command
from pipeline.commands.output import (
    write_document,
    write_rows,
    write_sections,
)
from pipeline.reports.tables import RowFormat
from pipeline.runtime.rows import ignoring_closed_pipe
from store import wording
from store.errors import plural, wrapped

if TYPE_CHECKING:
    from pipeline.audit.results import CheckResult

COMMANDS: dict[str, Command] = {}

TABLE_ROWS = 10_000
"""The most rows that `sql` prints as a table."""

_MAKE, _READ, _SHIP, _KEEP = "Make runs", "Read results", "Deploy a detector", "Manage the store"
_FORMAT = typer.Option("--format", help="Output format.")

_RunName = Annotated[str, typer.Argument(metavar="RUN", help="Name of the run.")]
_Rows = Annotated[RowFormat, _FORMAT]
_Spreadsheet = Annotated[
    bool, typer.Option("--spreadsheet", help="In CSV, put ' before text that looks like a formula.")
]


class _CalibrationFormat(StrEnum):
    table = "table"
    json = "json"


def _command(
    method: Callable[..., Any], panel: str, **options: Any
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a handler as the command that has the method's name and arguments."""

    def register(handler: Callable[..., None]) -> Callable[..., None]:
        command = Command(method, handler, panel, **options)
        COMMANDS[command.name] = command
        return handler

    return register


@_command(Project.auto, _MAKE)
def _auto(project: Project, **arguments: Any) -> None:
    result = project.auto(**arguments)
    if is_first_rank():
        sys.stdout.write(f"{result!r}\n")


@_command(Project.demo, _MAKE)
def _demo(project: Project, **arguments: Any) -> None:
    open_app = arguments.pop("open")
    write_document(project.demo(**arguments))
    say(f"\nExplore it in the dashboard: {wording.command('app')}")
    if open_app and sys.stdin.isatty() and sys.stdout.isatty():
        _app(project, port=None, host=None, no_browser=False)


@_command(Project.train, _MAKE)
def _train(project: Project, **arguments: Any) -> None:
    project.train(**arguments)


@_command(Project.register, _MAKE)
def _register(project: Project, classes: str | None, **arguments: Any) -> None:
    project.register(classes=classes or None, **arguments)


@_command(Run.expand, _MAKE)
def _expand(project: Project, run: _RunName, **arguments: Any) -> None:
    project[run].expand(**arguments)


@_command(Run.score, _MAKE)
def _score(project: Project, run: _RunName, **arguments: Any) -> None:
    from pipeline.data.in_memory import SeparateSources

    for role in ("ood", "shift", "unlabelled"):
        arguments[role] = SeparateSources(arguments[role] or [])
    project[run].score(**arguments)


@_command(Project.experiment, _MAKE)
def _experiment(project: Project, **arguments: Any) -> None:
    report = project.experiment(**arguments)
    if is_first_rank():
        write_document(report)


@_command(Run.rescore, _MAKE)
def _rescore(project: Project, run: _RunName, **arguments: Any) -> None:
    project[run].rescore(**arguments)


@_command(Run.tune, _MAKE)
def _tune(project: Project, run: _RunName, form: _Rows = RowFormat.table, **arguments: Any) -> None:
    result = project[run].tune(**arguments)
    if form is RowFormat.table:
        write_sections(result._sections())
    else:
        write_rows(*result._records(), form, spreadsheet=True)


@_command(Project.import_logits, _MAKE)
def _import_logits(project: Project, **arguments: Any) -> None:
    """Score logits and features that were computed elsewhere.

    A dataset is an .npy file of logits shaped (samples, classes) or (members, samples, classes),
    or an .npz file with `logits` and optionally `labels`, `classes` and `features`. Any one .npz
    file can also hold the last linear layer's `weight` and `bias`.
    """
    project.import_logits(**arguments)


@_command(Project.import_scores, _MAKE)
def _import_scores(project: Project, **arguments: Any) -> None:
    project.import_scores(**arguments)


@_command(Project.report, _READ)
def _report(
    project: Project,
    runs: list[str] | None,
    form: Annotated[Format, _FORMAT] = Format.table,
    **arguments: Any,
) -> None:
    if form is Format.csv and not (runs or arguments["experiment"] or arguments["figures"]):
        # The CSV would hold only the runs' rows, so don't spend time on the experiments.
        runs = list(project)
    report = project.report(runs or [], **arguments)
    write_document(report, form)
    if form is Format.csv and isinstance(report, Report):
        for run, notes in report.notes.items():
            for note in notes:
                say(f"{run}: {note}")


@_command(Project.compare, _READ)
def _compare(
    project: Project, runs: list[str], form: _Rows = RowFormat.table, **arguments: Any
) -> None:
    comparison = project.compare(runs, **arguments)
    write_document(comparison, form)
    if form is RowFormat.csv:
        for note in comparison.notes:
            say(note)


@_command(Run.drift, _READ)
def _drift(
    project: Project,
    run: _RunName,
    fail_on_drift: bool,
    form: _Rows = RowFormat.table,
    **arguments: Any,
) -> None:
    result = project[run].drift(**arguments)
    with ignoring_closed_pipe():
        if form is RowFormat.table:
            write_sections(result._sections())
        else:
            write_rows(*result._records(), form, spreadsheet=True)
    if fail_on_drift and result.drifted:
        raise typer.Exit(1)


@_command(Run.map, _READ)
def _map(project: Project, run: _RunName, **arguments: Any) -> None:
    project[run].map(**arguments)


@_command(Project.app, _READ)
def _app(project: Project, **arguments: Any) -> None:
    """Explore the store in a browser."""
    from pipeline.api.dashboard import server_command

    words = server_command(project.db, project._progress, **arguments)
    sys.stdout.flush()
    sys.stderr.flush()
    # Replacing this process frees its memory, and lets the server receive Ctrl-C.
    os.execv(sys.executable, words)


# A query may start with a `--` comment, which would otherwise be taken for an option.
@_command(Project.sql, _READ, context_settings={"ignore_unknown_options": True})
def _sql(
    project: Project, query: str, form: _Rows = RowFormat.table, spreadsheet: _Spreadsheet = False
) -> None:
    """Query the store's views, read-only. Give - to read the query from stdin."""
    from store.sql.query import run_query

    text = sys.stdin.read().removeprefix("\ufeff") if query == "-" else query
    with project._open_for(text) as store, run_query(store, text) as (header, rows):
        if not header:
            return
        if form is not RowFormat.table:
            write_rows(header, rows, form, spreadsheet)
            return
        write_rows(header, islice(rows, TABLE_ROWS), form)
        if next(rows, None) is not None:
            say(f"These are only the first {TABLE_ROWS:,} rows. --format csv gives them all.")


@_command(Run.calibrate, _SHIP)
def _calibrate(
    project: Project,
    run: _RunName,
    form: Annotated[_CalibrationFormat, _FORMAT] = _CalibrationFormat.table,
    **arguments: Any,
) -> None:
    from pipeline.reports import calibration

    result = project[run].calibrate(**arguments)
    if form is _CalibrationFormat.json:
        sys.stdout.write(json.dumps(result.to_dict(), indent=1) + "\n")
    else:
        write_sections([calibration.section(run, result._calibration)])


@_command(Run.export, _SHIP)
def _export(project: Project, run: _RunName, **arguments: Any) -> None:
    project[run].export(**arguments)


@_command(Project.detect, _SHIP, uses_store=False)
def _detect(
    project: Project,
    form: _Rows = RowFormat.table,
    spreadsheet: _Spreadsheet = False,
    all_columns: Annotated[
        bool, typer.Option("--all", help="Also print the columns confidence and conformal_p.")
    ] = False,
    **arguments: Any,
) -> None:
    from pipeline.runtime.bundle import PLAIN_COLUMNS, Verdict

    request = DetectRequest(**arguments)
    columns = Verdict._fields if all_columns else PLAIN_COLUMNS
    with project._verdicts(request) as (verdicts, drift):
        rows = (each[: len(columns)] for each in verdicts)
        writes = request.state or request.html or request.heatmaps
        needs_all = request.fail_on_excess or request.fail_on_drift or writes
        with ignoring_closed_pipe() if needs_all else nullcontext():
            write_rows(columns, rows, form, spreadsheet)
        # The exit status must cover all the images, even if the reader left early.
        deque(rows, maxlen=0)
        drift.finish(verdicts)
        alarms = verdicts.alarms()
    with ignoring_closed_pipe(sys.stderr):
        say(str(drift))
        say(str(alarms))
    if (request.fail_on_excess and alarms.excess) or (request.fail_on_drift and drift.drifted):
        raise typer.Exit(1)


@_command(Project.serve, _SHIP, uses_store=False)
def _serve(project: Project, **arguments: Any) -> None:
    project.serve(**arguments).wait(say)


@_command(Run.gate, _SHIP)
def _gate(project: Project, run: _RunName, form: _Rows = RowFormat.table, **arguments: Any) -> None:
    """For CI: exit 1 if a metric is worse than its bound, and 2 if it cannot be checked."""
    result = project[run].gate(**arguments)
    with ignoring_closed_pipe():
        write_rows(*result._records(), form)
    with ignoring_closed_pipe(sys.stderr):
        say(result.summary)
    if not result:
        raise typer.Exit(1)


@_command(Run.audit, _READ)
def _audit(
    project: Project, run: _RunName, form: _Rows = RowFormat.table, **arguments: Any
) -> None:
    from pipeline.audit.results import CheckResult, Status

    try:
        table, failed = project[run].audit(**arguments), False
    except FindingsError as error:
        table, failed = error.results, True
    rows = table.astype(object).where(table.notna(), None).itertuples(index=False)
    results = [CheckResult(*row) for row in rows]
    if form is RowFormat.table:
        write_rows(["status", "check", "subject", "detail"], _audit_rows(results), form)
    else:
        header = [field.name for field in fields(CheckResult)]
        write_rows(header, map(astuple, results), form, spreadsheet=True)
    counts = Counter(each.status for each in results)
    say(
        f"{plural(counts[Status.FINDING], 'finding')}, {counts[Status.UNCHECKED]} not checked, "
        f"{counts[Status.CLEAN]} clean."
    )
    if failed:
        raise typer.Exit(1)


@_command(Project.runs, _KEEP)
def _runs(project: Project, form: _Rows = RowFormat.table) -> None:
    write_rows(RUN_COLUMNS, project._run_rows(), form, spreadsheet=True)


@_command(Project.remove, _KEEP)
def _remove(project: Project, **arguments: Any) -> None:
    project.remove(**arguments)


def _audit_rows(results: "Sequence[CheckResult]") -> list[list[str]]:
    """Lay out the audit's table: subjects with the same result share a row, and text wraps."""
    subjects: dict[tuple[str, ...], list[str]] = {}
    for each in results:
        alike = (each.status, each.check, each.detail, *each.examples)
        subjects.setdefault(alike, []).append(each.subject)
    rows: list[list[str]] = []
    for (status, check, detail, *examples), names in subjects.items():
        lines = wrapped("; ".join(names), 30)
        details = wrapped(detail, 60) + [f"  {example}" for example in examples]
        rows += map(list, zip_longest([status], [check], lines, details, fillvalue=""))
    return rows
