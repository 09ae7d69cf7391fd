"""ood-pipeline sql"""

import sys
from itertools import islice
from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened, say
from pipeline.commands.printing import RowFormat, write_rows

TABLE_ROWS = 10_000


def sql(
    query: Annotated[str, typer.Argument(help="The SQL, or - to read it from stdin.")],
    form: options.Rows = RowFormat.table,
    spreadsheet: options.Spreadsheet = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Query the store's views, read-only. Start with: SHOW TABLES."""

    text = sys.stdin.read().removeprefix("\ufeff") if query == "-" else query
    with opened(db) as project, project._sql_rows(text) as (header, rows):
        if not header:
            return
        if form is not RowFormat.table:
            write_rows(header, rows, form, spreadsheet)
            return
        write_rows(header, islice(rows, TABLE_ROWS), form)
        if next(rows, None) is not None:
            say(f"These are only the first {TABLE_ROWS:,} rows. --format csv gives them all.")
