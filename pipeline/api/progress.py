"""Progress bars, notes and warnings for a terminal, a log or a notebook."""

import contextlib
import html
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.progress import Progress, Task
from store.errors import ResultWarning, visible

if TYPE_CHECKING:
    import rich.progress


def say(text: str) -> None:
    """Write a line to stderr, with control characters escaped."""
    sys.stderr.write("\n".join(map(visible, text.split("\n"))) + "\n")
    sys.stderr.flush()


def is_first_rank() -> bool:
    """Whether this is the only process, or the one that prints under torchrun."""
    return os.environ.get("RANK", "0") == "0"


class _Bar(Task):
    def __init__(self, bar: "rich.progress.Progress") -> None:
        self._bar = bar

    def advance(self, steps: int = 1) -> None:
        self._bar.advance(self._bar.task_ids[0], steps)

    def status(self, text: str) -> None:
        self._bar.update(self._bar.task_ids[0], status=visible(text))


class _Lines(Task):
    """Progress as occasional lines, for a log."""

    every_seconds = 30.0

    def __init__(self, description: str, total: int, done: int) -> None:
        self._description, self._total = description, total
        self._done = self._resumed = done
        self._started = self._shown = time.monotonic()
        self._status = ""

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        if time.monotonic() - self._shown > self.every_seconds:
            self._tick()

    def _tick(self) -> None:
        self._redraw(f"{self._done / self._total:.0%}")

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._redraw(text)

    def _redraw(self, text: str) -> None:
        self._shown = time.monotonic()
        if self._resumed < self._done < self._total:
            pace = (self._shown - self._started) / (self._done - self._resumed)
            text += f" ({timedelta(seconds=round(pace * (self._total - self._done)))} left)"
        self._show(text)

    def _show(self, text: str) -> None:
        say(f"{self._description}: {text}")


class _NotebookBar(_Lines):
    """A bar of plain HTML that is redrawn in place, and so needs no widget extension."""

    every_seconds = 0.25

    def __init__(self, description: str, total: int, done: int) -> None:
        super().__init__(description, total, done)
        self._output: Any = sys.modules["IPython.display"].DisplayHandle()
        self._output.display(self._drawn(""), raw=True)

    def _tick(self) -> None:
        self._redraw(self._status)

    def _show(self, text: str) -> None:
        self._output.update(self._drawn(text), raw=True)

    def _drawn(self, text: str) -> dict[str, str]:
        share = self._done / self._total if self._total else 1
        bar = f'<progress value="{share:.4f}"></progress> {share:.0%}'
        page = f"{html.escape(self._description)} {bar} {html.escape(text)}"
        return {
            "text/html": f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>',
            "text/plain": f"{self._description}: {share:.0%} {text}",
        }


class Quiet(Progress):
    """Issues Python warnings, and shows no progress or notes."""

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        if is_first_rank():
            warnings.warn(text, category, stacklevel=_depth_of_caller())


def _depth_of_caller() -> int:
    """Return the `stacklevel` that attributes a warning to the user's own code."""
    ours = os.fspath(Path(__file__).parents[1]) + os.sep
    frame, depth = sys._getframe(1), 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(ours) or frame.f_globals is vars(contextlib)
    ):
        frame, depth = frame.f_back, depth + 1
    return depth


class Terminal(Quiet):
    """Bars with the time left on a terminal, and plain lines elsewhere or under torchrun."""

    @contextmanager
    def task(self, description: str, total: int, done: int = 0) -> Iterator[Task]:
        if not sys.stderr.isatty() or os.environ.get("WORLD_SIZE", "1") != "1":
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
            bar.add_task(visible(description), total=total, completed=done, status="")
            yield _Bar(bar)

    def note(self, text: str) -> None:
        if is_first_rank():
            say(text)


class Notebook(Quiet):
    """Bars in the cell's output. Notes go to stdout, since notebooks paint stderr red."""

    @contextmanager
    def task(self, description: str, total: int, done: int = 0) -> Iterator[Task]:
        bar = _NotebookBar(description, total, done)
        yield bar
        bar._tick()

    def note(self, text: str) -> None:
        sys.stdout.write(text + "\n")
        sys.stdout.flush()


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    ipython: Any = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def python_progress(quiet: bool) -> Progress:
    """Choose the progress display for a notebook or a terminal."""
    if quiet:
        return Quiet()
    return Notebook() if in_notebook() else Terminal()
