"""The interface through which jobs report progress, notes and warnings instead of printing."""

from collections.abc import Iterator
from contextlib import contextmanager

from store.errors import ResultWarning


class Task:
    """One progress bar."""

    def advance(self, steps: int = 1) -> None:
        """Count finished steps."""

    def status(self, text: str) -> None:
        """Show a short status, such as an epoch's loss."""


class Progress:
    """A reporter that shows nothing. Each front end has a subclass that does."""

    @contextmanager
    def task(self, description: str, total: int, done: int = 0) -> Iterator[Task]:
        """Start a task of `total` steps, of which `done` are already finished."""
        yield Task()

    def note(self, text: str) -> None:
        """Report an informational message."""

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        """Warn about a result that is still correct. A wrong result must raise an error instead."""

    def stage(self, text: str) -> None:
        """Announce one of the main stages of a long job."""
        self.note(text)


class Outline(Progress):
    """A reporter that forwards only stages and warnings."""

    def __init__(self, shown: Progress) -> None:
        self._shown = shown

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        self._shown.warn(text, category)

    def stage(self, text: str) -> None:
        self._shown.stage(text)
