"""ood-pipeline runs"""

from pipeline.commands import options
from pipeline.reports.rows import RowFormat, write_rows


def runs(
    form: options.Rows = RowFormat.table, db: options.Database = options.DEFAULT_DATABASE
) -> None:
    """List the store's runs."""
    from store.db.reader import Store

    with Store.open(db) as store:
        rows = [
            (
                run.run,
                run.method,
                len(run.members),
                len(run.class_names),
                ", ".join(each.dataset for each in store.datasets(run.run)),
                run.created_at,
            )
            for run in store.runs()
        ]
    header = ["run", "method", "members", "classes", "datasets", "created_at"]
    write_rows(header, rows, form, spreadsheet=True)
