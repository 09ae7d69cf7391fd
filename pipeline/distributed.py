"""Coordination between the processes of a job: several under torchrun, otherwise one."""

import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipeline.progress import Progress
from pipeline.runs import lock_run
from store.db.files import Files
from store.errors import UserError

Item = TypeVar("Item")

# A rank with less to do waits for the others, and one member can train for days.
_WORLD_TIMEOUT = timedelta(days=30)
# A subgroup's ranks take each step together, but one may be slow to load the data.
_SUBGROUP_TIMEOUT = timedelta(hours=2)
_JOIN_TIMEOUT = timedelta(minutes=30)

_ONE_PROCESS_VARIABLE = "OOD_ONE_PROCESS"
_RENDEZVOUS_COUNT = itertools.count()


@dataclass(frozen=True)
class Subgroup:
    """The ranks that train one chain together, with DistributedDataParallel."""

    rank: int = 0
    size: int = 1
    group: Any = None


@dataclass(frozen=True)
class ProcessGroup:
    """All ranks of a job, seen from this process. Rank 0 holds the locks and writes the store."""

    rank: int = 0
    size: int = 1
    groups: list[Any] = field(default_factory=list)
    """The torch process groups that we created: that of all ranks, then this rank's subgroups."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: Item) -> list[Item]:
        """Wait for all ranks, and return each one's value in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.groups[0])
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def broadcast(self, compute: Callable[[], Item]) -> Item:
        """Call `compute` on rank 0 only, and return its result on every rank.

        Use it for whatever reads or writes shared files, which ranks could see in different states.
        """
        results: list[Any] = self.all_gather(compute() if self.is_main else None)
        result: Item = results[0]
        return result

    def split(self, jobs: Sequence[Item]) -> list[Item]:
        """Return this rank's share of the jobs. Each job goes to exactly one rank."""
        return list(jobs[self.rank :: self.size])

    def assign_chains(
        self, chains: Sequence[int], device: torch.device
    ) -> tuple[list[int], Subgroup]:
        """Return the chains that this rank trains, and the ranks that it trains them with.

        With more ranks than chains, each chain gets a subgroup of several ranks.
        """
        if not chains or self.size <= len(chains):
            return self.split(chains), Subgroup()
        subgroups = [list(range(start, self.size, len(chains))) for start in range(len(chains))]
        backend = "nccl" if device.type == "cuda" else "gloo"
        groups = [dist.new_group(ranks, _SUBGROUP_TIMEOUT, backend) for ranks in subgroups]
        place, index = divmod(self.rank, len(chains))
        self.groups.append(groups[index])
        return [chains[index]], Subgroup(place, len(subgroups[index]), groups[index])

    @contextmanager
    def lock_run(self, files: Files, run: str, progress: Progress) -> Iterator[None]:
        """Lock a run against other commands until all ranks have left the block."""
        with ExitStack() as stack:
            if self.is_main:
                stack.enter_context(lock_run(files, run, progress))
            self.barrier()
            yield
            self.barrier()


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Join the ranks that torchrun started, or yield a group of one. Every rank must call this.

    We communicate in torch process groups of our own. The caller's default group is left as it
    was, and if there was none, none remains.
    """
    # Only a launcher sets both; a cluster may set WORLD_SIZE for its own purposes.
    launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ
    if not launched or os.environ.get(_ONE_PROCESS_VARIABLE):
        yield ProcessGroup()
        return
    # Optimisers import this module, whose default arguments keep any existing group alive. Gloo's
    # threads would then outlive the interpreter, and now and then abort a finished job.
    import_module("torch.distributed.nn")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = _rendezvous(rank, size)
    with ExitStack() as undo:
        undo.callback(gc.collect)  # DistributedDataParallel holds its group in a reference cycle
        if not dist.is_initialized():
            undo.callback(setattr, sys, "excepthook", sys.excepthook)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=_WORLD_TIMEOUT
            )
            undo.callback(dist.destroy_process_group)
        groups = [dist.new_group(backend="gloo", timeout=_WORLD_TIMEOUT)]
        undo.callback(_destroy, groups)
        yield ProcessGroup(dist.get_rank(), dist.get_world_size(), groups)


@cache
def _launcher_store() -> Any:
    """The key-value store in which ranks find each other. It lasts as long as the process."""
    store, _, _ = next(dist.rendezvous("env://", timeout=_JOIN_TIMEOUT))  # type: ignore[attr-defined]
    return store


def _rendezvous(rank: int, size: int) -> Any:
    """Wait for all ranks, and return a fresh namespace in their key-value store."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"ood-pipeline/{attempt}/{next(_RENDEZVOUS_COUNT)}"
    store = dist.PrefixStore(prefix, _launcher_store())  # type: ignore[attr-defined]
    store.set(f"rank {rank}", "here")
    try:
        store.wait([f"rank {each}" for each in range(size)], _JOIN_TIMEOUT)
    except dist.DistStoreError as error:
        raise UserError(
            f"Rank {rank} waited {_JOIN_TIMEOUT} for the other ranks. Make the same calls on every "
            f"rank, or set the environment variable {_ONE_PROCESS_VARIABLE}=1 where one rank is to "
            "work alone."
        ) from error
    return store


def _destroy(groups: list[Any]) -> None:
    while groups:
        dist.destroy_process_group(groups.pop())
