"""Handles Ctrl-C without a traceback."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

INTERRUPTED = 130


@contextmanager
def quiet_interrupts() -> Iterator[None]:
    """The first Ctrl-C unwinds the command and exits 130. A second one ends it at once.

    Libraries turn a KeyboardInterrupt into errors of their own, or drop it in a finaliser, so this
    watches for the signal itself.
    """
    earlier, earlier_hook = signal.getsignal(signal.SIGINT), sys.unraisablehook
    if earlier is signal.SIG_IGN or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = threading.Event()

    def interrupt(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    def unraisable(failure: Any) -> None:
        if pressed.is_set():
            os._exit(INTERRUPTED)
        earlier_hook(failure)

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = unraisable
    try:
        yield
    except BaseException:
        if not pressed.is_set():
            raise
    finally:
        sys.unraisablehook = earlier_hook
        signal.signal(signal.SIGINT, earlier)
    if pressed.is_set():
        sys.exit(INTERRUPTED)
