"""The processes of one command: one as a rule, several under torchrun."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipeline.progress import Progress
from pipeline.runs import owning
from store.db.files import Files

Item = TypeVar("Item")

# A rank with less to do waits for the others, and one member can train for days.
_PATIENCE = timedelta(days=30)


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

    @property
    def first(self) -> bool:
        return self.rank == 0

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value, once all have come this far."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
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
        groups = [dist.new_group(ranks, backend=backend) for ranks in teams]
        place, index = divmod(self.rank, len(chains))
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
    """Join the ranks that torchrun started, if it started any."""
    # Only a launcher sets both; a cluster may set WORLD_SIZE for its own purposes.
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield World()
        return
    # Optimisers import this module, whose default arguments keep any existing group alive. Gloo's
    # threads would then outlive the interpreter, and now and then abort a finished job.
    import_module("torch.distributed.nn")
    dist.init_process_group("gloo", timeout=_PATIENCE)
    yield World(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
    gc.collect()  # DistributedDataParallel holds its team's group in a reference cycle
