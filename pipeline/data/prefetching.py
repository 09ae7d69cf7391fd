"""Working ahead of a loop: on threads, or in processes where Python's lock would hold them back."""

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

from store.errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")

WORKERS_VARIABLE = "OOD_WORKERS"
MANY_IMAGES = 256
"""From this many, decoding is worth starting processes for."""
_MOST_THREADS, _MOST_PROCESSES = 16, 32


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
    workers = workers or min(cores(), _MOST_THREADS)
    pool = ThreadPoolExecutor(workers)
    yield from _in_order(pool, (pool.submit(copy_context().run, work, j) for j in jobs), workers)


def _in_order(
    pool: Executor, submitted: Iterator[Future[Result]], workers: int
) -> Generator[Result, None, None]:
    pending: deque[Future[Result]] = deque()
    try:
        for future in submitted:
            pending.append(future)
            if len(pending) >= _ahead(workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _ahead(workers: int) -> int:
    return 2 * workers + 1


def decoding_processes() -> int:
    """How many to start: this rank's share of the cores, and none where forking is not safe."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    if asked := os.environ.get(WORKERS_VARIABLE):
        if not asked.isdecimal():
            raise UserError(f"{WORKERS_VARIABLE} is a whole number from 0, not {asked!r}.")
        return int(asked)
    share = cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return min(max(share, 1), _MOST_PROCESSES)


def prefetch_in_processes(
    work: Callable[[Job], Result], jobs: Iterable[Job], worthwhile: bool = True
) -> Generator[Result, None, None]:
    """`prefetch` in forked processes, if that is `worthwhile` and possible, and else on threads.

    `work` may use Pillow and NumPy, but not torch, and what it changes is lost. Jobs and results
    are pickled. The results' arrays go through files in memory, which /dev/shm does not limit.
    """
    workers = decoding_processes() if worthwhile else 0
    if not workers:
        yield from prefetch(work, jobs)
        return
    with ExitStack() as stack:
        slots = [stack.enter_context(_slot()).fileno() for _ in range(_ahead(workers))]
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers, context, _become_worker, (work,))
        submitted = (pool.submit(_do, job, slot) for job, slot in zip(jobs, cycle(slots)))
        results = _in_order(pool, submitted, workers)
        stack.callback(results.close)
        try:
            for content, slot, sizes in results:
                yield pickle.loads(content, buffers=_read(slot, sizes))
        except BrokenProcessPool as error:
            raise UserError(
                "A process that decodes images has died, perhaps for want of memory. Finished work "
                f"is kept. Set the environment variable {WORKERS_VARIABLE} below {workers}; "
                "0 decodes without processes."
            ) from error


def _slot() -> IO[bytes]:
    """A file in memory, or a temporary one where Python was built without those, as conda's is."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("batch"), "r+b")
    return tempfile.TemporaryFile()


_work: Callable[[Any], Any]


def _become_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # the parent's garbage may hold a GPU's memory, which only the parent can free
    sys.stdout = sys.stderr = None  # one of the parent's threads may have held their locks
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A killed command's workers would live on, and hold its locks."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _do(job: Any, slot: int) -> tuple[bytes, int, list[int]]:
    buffers: list[pickle.PickleBuffer] = []
    content = pickle.dumps(_work(job), 5, buffer_callback=buffers.append)
    with open(slot, "wb", closefd=False) as file:
        file.seek(0)
        return content, slot, [file.write(each.raw()) for each in buffers]


def _read(slot: int, sizes: list[int]) -> list[Any]:
    buffers = [np.empty(size, np.uint8) for size in sizes]
    with open(slot, "rb", closefd=False) as file:
        file.seek(0)
        for each in buffers:
            file.readinto(each.data)
    return buffers
