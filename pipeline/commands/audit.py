"""ood-pipeline audit"""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, fields
from itertools import zip_longest
from typing import Annotated

import typer

from pipeline.audit.outcomes import Outcome, Status
from pipeline.commands import options
from pipeline.commands.console import Console, say
from pipeline.reports.rows import RowFormat, write_rows
from store.errors import counted


def audit(
    run: options.RunName,
    form: options.Rows = RowFormat.table,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 if there are findings.")] = False,
    stored_only: Annotated[
        bool, typer.Option("--stored-only", help="Open no source: quick, with fewer checks.")
    ] = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Look for leaks between splits, duplicates, bad files, twin members and size shortcuts."""
    from pipeline.audit.job import audit_run
    from store.db.reader import Store

    with Store.open(db) as store:
        outcomes = audit_run(store, run, not stored_only, Console())
    if form is RowFormat.table:
        write_rows(["status", "check", "subject", "detail"], _condensed(outcomes), form)
    else:
        header = [field.name for field in fields(Outcome)]
        write_rows(header, map(astuple, outcomes), form, spreadsheet=True)
    counts = Counter(each.status for each in outcomes)
    say(
        f"{counted(counts[Status.FINDING], 'finding')}, {counts[Status.UNCHECKED]} not checked, "
        f"{counts[Status.CLEAN]} clean."
    )
    if strict and counts[Status.FINDING]:
        raise typer.Exit(1)


def _condensed(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """One row for the subjects that a check says the same of, and one for each example."""
    subjects: dict[tuple[str, ...], list[str]] = {}
    for each in outcomes:
        alike = (each.status, each.check, each.detail, *each.examples)
        subjects.setdefault(alike, []).append(each.subject)
    rows: list[list[str]] = []
    for (status, check, detail, *examples), names in subjects.items():
        lines = _wrapped("; ".join(names), 30)
        details = _wrapped(detail, 60) + [f"  {example}" for example in examples]
        rows += map(list, zip_longest([status], [check], lines, details, fillvalue=""))
    return rows


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
