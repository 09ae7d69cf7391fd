"""Ordered, prefetching `map` on threads, or in forked processes to avoid the GIL."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from contextvars import copy_context
from itertools import cycle
from typing import IO, Any, TypeVar

import numpy as np

from .errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")

WORKERS_VARIABLE = "OOD_WORKERS"
MANY_IMAGES = 256
"""The number of images from which worker processes are worth their start-up time."""
_MAX_THREADS, _MAX_PROCESSES = 16, 32


def cores() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prefetch(
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int | None = None
) -> Generator[Result, None, None]:
    """`map(work, jobs)` in order, on threads that run a bounded number of jobs ahead."""
    if isinstance(jobs, Sized) and len(jobs) == 1:
        yield from map(work, jobs)  # starting a thread would take longer than one small image
        return
    workers = workers or min(cores(), _MAX_THREADS)
    pool = ThreadPoolExecutor(workers)
    yield from _in_order(pool, (pool.submit(copy_context().run, work, j) for j in jobs), workers)


def _in_order(
    pool: Executor, submitted: Iterator[Future[Result]], workers: int
) -> Generator[Result, None, None]:
    pending: deque[Future[Result]] = deque()
    try:
        for future in submitted:
            pending.append(future)
            if len(pending) >= _queue_length(workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _queue_length(workers: int) -> int:
    return 2 * workers + 1


def decoding_processes() -> int:
    """The number of workers: this rank's share of the cores, or 0 where forking is unsafe."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    if asked := os.environ.get(WORKERS_VARIABLE):
        if not asked.isdecimal():
            raise UserError(f"{WORKERS_VARIABLE} is a whole number from 0, not {asked!r}.")
        return int(asked)
    share = cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return min(max(share, 1), _MAX_PROCESSES)


def prefetch_in_processes(
    work: Callable[[Job], Result], jobs: Iterable[Job], worthwhile: bool = True
) -> Generator[Result, None, None]:
    """Like `prefetch`, in forked processes if `worthwhile` and possible, else on threads.

    `work` may use Pillow and NumPy but not torch, and its side effects are lost. Jobs and results
    are pickled. Arrays are passed through in-memory files, so the size of /dev/shm is no limit.
    """
    workers = decoding_processes() if worthwhile else 0
    if not workers:
        yield from prefetch(work, jobs)
        return
    with ExitStack() as stack:
        slots = [
            stack.enter_context(_shared_file()).fileno() for _ in range(_queue_length(workers))
        ]
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers, context, _init_worker, (work,))
        submitted = (pool.submit(_run_job, job, slot) for job, slot in zip(jobs, cycle(slots)))
        results = _in_order(pool, submitted, workers)
        stack.callback(results.close)
        try:
            for content, slot, sizes in results:
                yield pickle.loads(content, buffers=_read_buffers(slot, sizes))
        except BrokenProcessPool as error:
            raise UserError(
                "A process that decodes images has died, perhaps because it ran out of memory. "
                f"Finished work is kept. Set the environment variable {WORKERS_VARIABLE} below "
                f"{workers}; 0 decodes without processes."
            ) from error


def _shared_file() -> IO[bytes]:
    """An in-memory file, or a temporary one if Python lacks `memfd_create`, as conda's does."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("batch"), "r+b")
    return tempfile.TemporaryFile()


_work: Callable[[Any], Any]


def _init_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # the parent's garbage may hold a GPU's memory, which only the parent can free
    sys.stdout = sys.stderr = None  # one of the parent's threads may have held their locks
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent dies. Otherwise a killed command's workers would keep its locks."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_job(job: Any, slot: int) -> tuple[bytes, int, list[int]]:
    buffers: list[pickle.PickleBuffer] = []
    content = pickle.dumps(_work(job), 5, buffer_callback=buffers.append)
    with open(slot, "wb", closefd=False) as file:
        file.seek(0)
        return content, slot, [file.write(each.raw()) for each in buffers]


def _read_buffers(slot: int, sizes: list[int]) -> list[Any]:
    buffers = [np.empty(size, np.uint8) for size in sizes]
    with open(slot, "rb", closefd=False) as file:
        file.seek(0)
        for each in buffers:
            file.readinto(each.data)
    return buffers
