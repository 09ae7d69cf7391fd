"""Printing for commands whose exit status is their result, and must outlast their reader."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def ignoring_closed_pipe(stream: TextIO | None = None) -> Iterator[None]:
    """Leave the block if the reader of a stream (default: stdout) has gone, as `head` does."""
    stream = stream or sys.stdout
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would then fail with a status of its own.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        os.close(nowhere)
