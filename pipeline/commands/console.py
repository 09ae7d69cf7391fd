"""Progress, notes and warnings, all on stderr."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from pipeline.progress import Progress, Task

if TYPE_CHECKING:
    import rich.progress

_LOG_EVERY_SECONDS = 30


def say(text: str) -> None:
    """Write one line to stderr."""
    sys.stderr.write(text + "\n")
    sys.stderr.flush()


class _Bar(Task):
    def __init__(self, bar: "rich.progress.Progress") -> None:
        self._bar = bar

    def advance(self, steps: int = 1) -> None:
        self._bar.advance(self._bar.task_ids[0], steps)

    def status(self, text: str) -> None:
        self._bar.update(self._bar.task_ids[0], status=text)


class _Lines(Task):
    """What a bar shows, as occasional lines for a log."""

    def __init__(self, description: str, total: int, done: int) -> None:
        self._description, self._total = description, total
        self._done = self._resumed = done
        self._started = self._logged = time.monotonic()

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        if time.monotonic() - self._logged > _LOG_EVERY_SECONDS:
            self.status(f"{self._done / self._total:.0%}")

    def status(self, text: str) -> None:
        self._logged = time.monotonic()
        if self._done > self._resumed:
            pace = (self._logged - self._started) / (self._done - self._resumed)
            text += f" ({timedelta(seconds=round(pace * (self._total - self._done)))} left)"
        say(f"{self._description}: {text}")


class Console(Progress):
    """Bars with the time left on a terminal, and plain lines elsewhere or under torchrun."""

    def __init__(self) -> None:
        self._first = os.environ.get("RANK", "0") == "0"
        self._bars = sys.stderr.isatty() and os.environ.get("WORLD_SIZE", "1") == "1"

    @contextmanager
    def task(self, description: str, total: int, done: int = 0) -> Iterator[Task]:
        if not self._bars:
            yield _Lines(description, total, done)
            return
        import rich.console
        from rich import progress

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=rich.console.Console(stderr=True),
        ) as bar:
            bar.add_task(description, total=total, completed=done, status="")
            yield _Bar(bar)

    def note(self, text: str) -> None:
        if self._first:
            say(text)

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")
