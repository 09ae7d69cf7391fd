"""The project that a command works on, which tells of its work on stderr."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.base import default_database
from pipeline.api.progress import Terminal, say
from store.db.files import Files
from store.errors import ResultWarning
from store.wording import Flags, speaking

if TYPE_CHECKING:
    from pipeline.api.project import Project

__all__ = ["Console", "opened", "say"]


class Console(Terminal):
    """A terminal on which warnings are plain lines."""

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        self.note(f"Warning: {text}")


@contextmanager
def opened(db: Path) -> "Iterator[Project]":
    """The project at `db`. Commands in its messages name the store, unless it is the default."""
    from pipeline.api.project import Project

    with speaking(Flags()):
        project = Project(db)
    project._progress = Console()
    with speaking(Flags(None if project.db == Files(default_database()).database else db)):
        yield project
