"""How the core tells of its work without printing. The command line supplies the bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from store.errors import ResultWarning


class Task:
    """One stretch of work."""

    def advance(self, steps: int = 1) -> None:
        """Count finished steps."""

    def status(self, text: str) -> None:
        """Say where the work stands, such as an epoch's loss."""


class Progress:
    """Takes news of the work and shows none of it."""

    @contextmanager
    def task(self, description: str, total: int, done: int = 0) -> Iterator[Task]:
        """Work of `total` steps, of which `done` were finished earlier."""
        yield Task()

    def note(self, text: str) -> None:
        """Something that the user will want to know."""

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        """Something worth knowing about a correct result. A wrong one is an error instead."""

    def stage(self, text: str) -> None:
        """The start of one of a long job's main parts."""
        self.note(text)


class Outline(Progress):
    """Passes on only the stages of the work, and its warnings."""

    def __init__(self, shown: Progress) -> None:
        self._shown = shown

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        self._shown.warn(text, category)

    def stage(self, text: str) -> None:
        self._shown.stage(text)
