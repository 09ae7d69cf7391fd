"""ood-pipeline audit"""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, fields
from itertools import zip_longest
from typing import Annotated

import typer

from pipeline.api.auditing import FindingsError
from pipeline.audit.results import CheckResult, Status
from pipeline.commands import options
from pipeline.commands.console import opened, say
from pipeline.commands.printing import RowFormat, write_rows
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
    status = 0
    with opened(db) as project:
        try:
            table = project[run].audit(strict=strict, stored_only=stored_only)
        except FindingsError as error:
            table, status = error.results, 1
    rows = table.astype(object).where(table.notna(), None).itertuples(index=False)
    results = [CheckResult(*row) for row in rows]
    if form is RowFormat.table:
        write_rows(["status", "check", "subject", "detail"], _condensed(results), form)
    else:
        header = [field.name for field in fields(CheckResult)]
        write_rows(header, map(astuple, results), form, spreadsheet=True)
    counts = Counter(each.status for each in results)
    say(
        f"{counted(counts[Status.FINDING], 'finding')}, {counts[Status.UNCHECKED]} not checked, "
        f"{counts[Status.CLEAN]} clean."
    )
    if status:
        raise typer.Exit(status)


def _condensed(results: Sequence[CheckResult]) -> list[list[str]]:
    """One row for the subjects that a check says the same of, and one for each example."""
    subjects: dict[tuple[str, ...], list[str]] = {}
    for each in results:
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
