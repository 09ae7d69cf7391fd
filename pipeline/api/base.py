"""What the methods of `Project` and of `Run` share. Each topic's file adds its own to these."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.plain_values import PlainArguments
from pipeline.progress import Progress
from store.db.files import Files
from store.errors import UserError
from store.wording import option

if TYPE_CHECKING:
    from pipeline.api.run import Run
    from store.db.reader import Store

PathLike = str | os.PathLike[str]

DEFAULT_DATABASE = Path("ood.duckdb")


def default_database() -> Path:
    """The store that is meant where none is named."""
    return Path(os.environ.get("OOD_DB") or DEFAULT_DATABASE)


class Handle(PlainArguments):
    """A store's place, and where news of the work goes. It holds nothing open."""

    def __init__(self, database: Path, progress: Progress) -> None:
        if str(database).startswith(":memory:"):
            raise UserError(
                f"A store cannot be kept in memory, since it has a folder of files. Give "
                f"{option('db')} a path; for a throwaway store, one in a temporary folder."
            )
        self._files, self._progress = Files(database), progress

    def _shares_store(self, other: "Handle") -> bool:
        return self._files.database == other._files.database

    def _open(self) -> "Store":
        """The store as it is now."""
        from store.db.reader import Store

        return Store.open(self._files.database)


class ProjectBase(Handle, ABC):
    """A store's runs."""

    @abstractmethod
    def __getitem__(self, run: "str | Run") -> "Run": ...

    @abstractmethod
    def remove(self, run: "str | Run", *, dataset: str | Sequence[str] | None = None) -> None: ...


class RunBase(Handle):
    """One run of a store."""

    def __init__(self, project: ProjectBase, name: str) -> None:
        super().__init__(project._files.database, project._progress)
        self._project = project
        self.name = name
        """The run's name."""
