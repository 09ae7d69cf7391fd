"""The processes of one job: one as a rule, several under torchrun."""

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
from pipeline.runs import owning
from store.db.files import Files
from store.errors import UserError

Item = TypeVar("Item")

# A rank with less to do waits for the others, and one member can train for days.
_WORLD_TIMEOUT = timedelta(days=30)
# A team's ranks take each step together, but one may be slow to load the data.
_TEAM_TIMEOUT = timedelta(hours=2)
_JOIN_TIMEOUT = timedelta(minutes=30)

_ALONE = "OOD_ONE_PROCESS"
_MEETINGS = itertools.count()


@dataclass(frozen=True)
class Team:
    """The ranks that train one chain together."""

    rank: int = 0
    size: int = 1
    group: Any = None


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. The first rank holds the locks and publishes."""

    rank: int = 0
    size: int = 1
    groups: list[Any] = field(default_factory=list)
    """Our process groups: that of all ranks, and then this rank's teams."""

    @property
    def first(self) -> bool:
        return self.rank == 0

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value, once all have come this far."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.groups[0])
        return values

    def wait(self) -> None:
        self.gather(None)

    def agree(self, decide: Callable[[], Item]) -> Item:
        """The first rank's answer, so that no rank acts on its own view of a changing folder."""
        answers: list[Any] = self.gather(decide() if self.first else None)
        answer: Item = answers[0]
        return answer

    def share(self, jobs: Sequence[Item]) -> list[Item]:
        """This rank's jobs: every job goes to exactly one rank."""
        return list(jobs[self.rank :: self.size])

    def deal(self, chains: Sequence[int], device: torch.device) -> tuple[list[int], Team]:
        """This rank's chains, and its team: where ranks outnumber chains, they share one."""
        if not chains or self.size <= len(chains):
            return self.share(chains), Team()
        teams = [list(range(start, self.size, len(chains))) for start in range(len(chains))]
        backend = "nccl" if device.type == "cuda" else "gloo"
        groups = [dist.new_group(ranks, _TEAM_TIMEOUT, backend) for ranks in teams]
        place, index = divmod(self.rank, len(chains))
        self.groups.append(groups[index])
        return [chains[index]], Team(place, len(teams[index]), groups[index])

    @contextmanager
    def owning(self, files: Files, run: str, progress: Progress) -> Iterator[None]:
        """Hold a run against other commands, for all ranks."""
        with ExitStack() as stack:
            if self.first:
                stack.enter_context(owning(files, run, progress))
            self.wait()
            yield
            self.wait()


@contextmanager
def join_world() -> Iterator[World]:
    """Join the ranks that torchrun started, if it started any. Every rank must do so.

    We talk in groups of our own. A process group of the caller's is left as it was, and where
    there was none, none remains.
    """
    # Only a launcher sets both; a cluster may set WORLD_SIZE for its own purposes.
    launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ
    if not launched or os.environ.get(_ALONE):
        yield World()
        return
    # Optimisers import this module, whose default arguments keep any existing group alive. Gloo's
    # threads would then outlive the interpreter, and now and then abort a finished job.
    import_module("torch.distributed.nn")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = _meet(rank, size)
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
        yield World(dist.get_rank(), dist.get_world_size(), groups)


@cache
def _launcher_store() -> Any:
    """The key-value store in which ranks find each other. It lasts as long as the process."""
    store, _, _ = next(dist.rendezvous("env://", timeout=_JOIN_TIMEOUT))  # type: ignore[attr-defined]
    return store


def _meet(rank: int, size: int) -> Any:
    """Wait for all ranks, and return a part of their store that no earlier meeting has used."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"ood-pipeline/{attempt}/{next(_MEETINGS)}"
    store = dist.PrefixStore(prefix, _launcher_store())  # type: ignore[attr-defined]
    store.set(f"rank {rank}", "here")
    try:
        store.wait([f"rank {each}" for each in range(size)], _JOIN_TIMEOUT)
    except dist.DistStoreError as error:
        raise UserError(
            f"Rank {rank} waited {_JOIN_TIMEOUT} for the other ranks. Make the same calls on every "
            f"rank, or set the environment variable {_ALONE}=1 where one rank is to work alone."
        ) from error
    return store


def _destroy(groups: list[Any]) -> None:
    while groups:
        dist.destroy_process_group(groups.pop())
