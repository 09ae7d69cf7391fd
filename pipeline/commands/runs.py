"""ood-pipeline runs"""

from pipeline.api.querying import RUN_COLUMNS
from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.printing import RowFormat, write_rows


def runs(
    form: options.Rows = RowFormat.table, db: options.Database = options.DEFAULT_DATABASE
) -> None:
    """List the store's runs."""
    with opened(db) as project:
        write_rows(RUN_COLUMNS, project._run_rows(), form, spreadsheet=True)
