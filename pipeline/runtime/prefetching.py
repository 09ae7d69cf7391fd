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
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import (
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, suppress
from contextvars import copy_context
from itertools import cycle, islice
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
    workers = workers or _threads()
    with ThreadPoolExecutor(workers) as pool:
        yield from _in_order((pool.submit(copy_context().run, work, j) for j in jobs), workers)


def _in_order(
    submitted: Iterator[Future[Result]], workers: int, cancel: bool = True
) -> Generator[Result, None, None]:
    """Yield the results. Once this generator has ended or is closed, none of its jobs runs."""
    pending: deque[Future[Result]] = deque()
    try:
        for future in submitted:
            pending.append(future)
            if len(pending) >= _queue_length(workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in [each for each in pending if not (cancel and each.cancel())]:
            # `futures.wait` would never return for a job that its pool's shutdown has cancelled.
            with suppress(CancelledError):
                future.exception()


def _threads() -> int:
    return min(cores(), _MAX_THREADS)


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
    """Like `prefetch`, in forked `Workers` if `worthwhile` and possible, else on threads."""
    if not (worthwhile and decoding_processes()):
        yield from prefetch(work, jobs)
        return
    with closing(Workers([work])) as workers:
        yield from workers.map(work, jobs)


class Workers:
    """A pool that lasts until it is closed: forked processes if possible, else threads.

    Jobs and results are pickled. Arrays are passed through in-memory files, so the size of /dev/shm
    is no limit.

    Args:
        functions: All that `map` will be given. Processes inherit them as they are now. They may
            use Pillow and NumPy but not torch, and their side effects are lost.
        fork: Whether processes are safe for these functions, and worth their start-up time.
        maps: How many calls of `map` may be in progress at once.
    """

    def __init__(
        self, functions: Sequence[Callable[[Any], Any]], fork: bool = True, maps: int = 1
    ) -> None:
        self._functions = functions
        self._processes = decoding_processes() if fork else 0
        self._pool: Executor
        with ExitStack() as stack:
            if self._processes:
                length = _queue_length(self._processes)
                self._free_slots = [
                    [stack.enter_context(_shared_file()).fileno() for _ in range(length)]
                    for _ in range(maps)
                ]
                context = multiprocessing.get_context("fork")
                self._pool = ProcessPoolExecutor(
                    self._processes, context, _init_worker, (functions,)
                )
            else:
                self._pool = ThreadPoolExecutor(_threads())
            stack.callback(self._pool.shutdown, cancel_futures=True)
            self._pool.submit(int)  # forks now, before the caller starts any threads
            self._resources = stack.pop_all()

    def map(
        self, work: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Generator[Result, None, None]:
        """`map(work, jobs)` in order, a bounded number of jobs ahead."""
        submit = self._pool.submit
        if not self._processes:
            yield from _in_order((submit(copy_context().run, work, j) for j in jobs), _threads())
            return
        function, slots = self._functions.index(work), self._free_slots.pop()
        submitted = (submit(_run_job, function, job, slot) for job, slot in zip(jobs, cycle(slots)))
        try:
            # In Python 3.11, a cancelled job keeps a broken pool from stopping its other workers.
            with closing(_in_order(submitted, self._processes, cancel=False)) as results:
                for content, slot, sizes in results:
                    yield pickle.loads(content, buffers=_read_buffers(slot, sizes))
        except BrokenProcessPool as error:
            raise UserError(
                "A process that decodes images has died, perhaps because it ran out of memory. "
                f"Finished work is kept. Set the environment variable {WORKERS_VARIABLE} below "
                f"{self._processes}; 0 decodes without processes."
            ) from error
        finally:
            self._free_slots.append(slots)

    def close(self) -> None:
        """Stop the workers."""
        self._resources.close()


class BackgroundIterator(Iterator[Result]):
    """Runs a generator on a thread of its own, which starts at once and stays two items ahead."""

    def __init__(self, items: Generator[Result, None, None]) -> None:
        self._items, self._thread = items, ThreadPoolExecutor(1)
        self._pending = deque([self._submit(), self._submit()])

    def _submit(self) -> Future[list[Result]]:
        return self._thread.submit(copy_context().run, lambda: list(islice(self._items, 1)))

    def __next__(self) -> Result:
        self._pending.append(self._submit())
        if not (found := self._pending.popleft().result()):
            raise StopIteration
        return found[0]

    def close(self) -> None:
        """Stop the thread, and close the generator."""
        self._thread.shutdown(cancel_futures=True)
        self._items.close()


def _shared_file() -> IO[bytes]:
    """An in-memory file, or a temporary one if Python lacks `memfd_create`, as conda's does."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("batch"), "r+b")
    return tempfile.TemporaryFile()


_functions: Sequence[Callable[[Any], Any]]


def _init_worker(functions: Sequence[Callable[[Any], Any]]) -> None:
    global _functions
    _functions = functions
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


def _run_job(function: int, job: Any, slot: int) -> tuple[bytes, int, list[int]]:
    buffers: list[pickle.PickleBuffer] = []
    content = pickle.dumps(_functions[function](job), 5, buffer_callback=buffers.append)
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
