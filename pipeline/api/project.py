"""`Project`: a store of runs, with a method for each command."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.api.auto import Automating
from pipeline.api.base import PathLike, default_database
from pipeline.api.dashboard import Serving
from pipeline.api.detecting import Detecting
from pipeline.api.display import html_summary
from pipeline.api.importing import Importing
from pipeline.api.keywords import names, run_name
from pipeline.api.progress import python_progress
from pipeline.api.querying import RUN_COLUMNS, Querying
from pipeline.api.registering import Registering
from pipeline.api.reporting import ProjectReporting
from pipeline.api.run import Run
from pipeline.api.training import Training
from store.errors import counted, listed


class Project(
    Automating, Registering, Training, Importing, ProjectReporting, Detecting, Querying, Serving
):
    """A store of runs. The first run makes its file, which the command line can use as well.

    Args:
        db: The store's DuckDB file. Default: `$OOD_DB`, else `ood.duckdb`.
        quiet: Show no progress and no notes. Warnings are still raised.

    Example:
        ```python
        project = Project("ood.duckdb")
        run = project.train("pets", data="photos", members=5)
        run = project["pets"]
        ```
    """

    def __init__(self, db: PathLike | None = None, *, quiet: bool = False) -> None:
        database = Path(db or default_database())
        super().__init__(database, python_progress(quiet))

    @property
    def db(self) -> Path:
        """The store's file, as an absolute path."""
        return self._files.database

    def __getitem__(self, run: str | Run) -> Run:
        """The run of that name."""
        name = run_name(self, run)
        with self._open() as store:
            store.run_id(name)
        return Run(self, name)

    def __iter__(self) -> Iterator[str]:
        """The runs' names, oldest first."""
        if not self.db.exists():
            return iter(())
        with self._open() as store:
            return iter(store.run_names())

    def __len__(self) -> int:
        """The number of runs."""
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        """True also without runs, so that `project or Project()` never changes the store."""
        return True

    def __contains__(self, run: object) -> bool:
        """Whether it has this run, or one of this name."""
        if isinstance(run, Run):
            return self._shares_store(run) and run.name in self
        return any(name == run for name in self)

    def remove(self, run: str | Run, *, dataset: str | Sequence[str] | None = None) -> None:
        """Delete a run with its weights and results, or some of its datasets.

        Args:
            run: The run, or its name.
            dataset: Only these datasets of the run.
        """
        from pipeline.runs import remove_datasets, remove_run

        name = run_name(self, run)
        if dataset is None:
            remove_run(self._files, name, self._progress)
            self._progress.note(f"Removed the run {name!r}.")
        elif datasets := names(dataset):
            remove_datasets(self._files, name, datasets, self._progress)
            self._progress.note(f"Removed {listed(datasets)} from the run {name!r}.")

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        return f"Project({os.fspath(self.db)!r})"

    def _repr_html_(self) -> str:
        rows = self._run_rows() if self.db.exists() else []
        return html_summary(f"{self.db}: {counted(len(rows), 'run')}", RUN_COLUMNS, rows)
