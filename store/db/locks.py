"""Locks that the system releases when their process dies.

They are POSIX record locks, which cluster file systems keep between machines where many keep
`flock` to one. Those belong to a whole process, so its threads take a lock of their own first.
"""

import fcntl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_IN_THIS_PROCESS: dict[Path, threading.Lock] = {}


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the lock of a file, calling `on_wait` first if another has it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    among_threads = _IN_THIS_PROCESS.setdefault(path, threading.Lock())
    if among_threads.locked():
        on_wait()
    with among_threads, path.open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            on_wait()
            fcntl.lockf(file, fcntl.LOCK_EX)
        except OSError as error:
            raise OSError(
                f"The file system of {path.parent} has no POSIX locks ({error.strerror}), so two "
                "commands could damage the store. Keep it on another, or mount this one with locks"
            ) from error
        yield
