"""Queries over a whole store."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pipeline.api.base import ProjectBase
from store.display import collapse_corrupted

if TYPE_CHECKING:
    import pandas as pd

    from store.db.reader import Store
    from store.sql.query import Rows

RUN_COLUMNS = ("run", "method", "members", "classes", "datasets", "created_at")


class Querying(ProjectBase):
    """SQL, and the list of runs. The command line prints the rows behind each DataFrame."""

    def sql(self, query: str) -> "pd.DataFrame":
        """Query the store's views, read-only.

        Args:
            query: DuckDB's SQL. `SHOW TABLES` lists the views.

        Example:
            ```python
            project.sql("SELECT score, avg(auroc) FROM metrics GROUP BY score ORDER BY 2 DESC")
            ```
        """
        from store.sql.query import query_frame

        with self._open_for(query) as store:
            return query_frame(store, query)

    def runs(self) -> "pd.DataFrame":
        """One row for each run, oldest first."""
        import pandas as pd

        return pd.DataFrame(
            self._run_rows() if self._files.database.exists() else [], columns=RUN_COLUMNS
        )

    @contextmanager
    def _sql_rows(self, query: str) -> Iterator[tuple[list[str], "Rows"]]:
        from store.sql.query import run_query

        with self._open_for(query) as store, run_query(store, query) as result:
            yield result

    def _run_rows(self) -> list[tuple[Any, ...]]:
        with self._open() as store:
            return [
                (
                    run.run,
                    run.method,
                    len(run.members),
                    len(run.class_names),
                    ", ".join(e.dataset for e in collapse_corrupted(store.datasets(run.run))),
                    run.created_at,
                )
                for run in store.runs()
            ]

    def _open_for(self, query: str) -> "Store":
        store = self._open()
        for view in store.displaced_views:
            if re.search(rf"(?<![\w.]){view}\b", query, re.IGNORECASE):
                self._progress.note(f"{view} is your own table. The built-in is _store.{view}.")
        return store
