"""The one training loop. Each epoch's randomness follows from its seed, so resuming is exact."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from pipeline.device import to_device
from pipeline.distributed import Subgroup
from pipeline.models.checkpoints import weights_of
from pipeline.progress import Progress, Task
from pipeline.training.feeds import DICE, BatchDraw, Feed
from pipeline.training.jitter import JITTER_DICE, jittered
from pipeline.training.journal import ChainJournal
from pipeline.training.learner import (
    Learner,
    backward_mode,
    make_optimiser,
    settled_statistics,
    untrained_norms,
)
from pipeline.training.scaled_output import with_head_times
from pipeline.training.schedule import Schedule
from pipeline.training.settings import TrainSettings
from pipeline.training.validation import Validator
from store.errors import UserError
from store.records import Epoch
from store.wording import option


class DivergedError(UserError):
    """A chain's loss or weights stopped being finite."""


@dataclass(frozen=True)
class Stream:
    """Images to draw batches from."""

    feed: Feed
    samples: int
    batch_size: int
    jitter: float = 0.0
    """The share of the images whose sharpness, saturation and contrast are changed."""

    def batches(self, steps: Sequence[BatchDraw]) -> Iterator[Tensor]:
        """The augmented pixels of each step."""
        for step, pixels in zip(steps, self.feed.batches(steps), strict=True):
            # A crop reads these last dice only after eight failed tries.
            yield jittered(pixels, step.dice[:, -JITTER_DICE:], self.jitter)

    def steps(self, count: int, rng: np.random.Generator, subgroup: Subgroup) -> list[BatchDraw]:
        """This rank's part of `count` batches, from as many shuffles as they need."""
        needed = count * self.batch_size
        shuffles = [rng.permutation(self.samples) for _ in range(math.ceil(needed / self.samples))]
        order = np.concatenate(shuffles)[:needed].reshape(count, self.batch_size)
        dice = rng.random((count, self.batch_size, DICE))
        mine = slice(subgroup.rank, None, subgroup.size)
        return [BatchDraw(order[step, mine], dice[step, mine]) for step in range(count)]


@dataclass(frozen=True)
class Course:
    """What all chains of a training share."""

    settings: TrainSettings
    labels: NDArray[np.int64]
    streams: Mapping[str, Stream]
    """`data`, and then `outliers` if the method has any."""
    device: torch.device
    compile: bool = False
    head: str | None = None
    """The layer that gives the network's output."""
    validator: Validator | None = None

    @property
    def steps_per_epoch(self) -> int:
        """Whole batches only: the shuffle leaves out other samples in every epoch."""
        return self.streams["data"].samples // self.streams["data"].batch_size


class Chain:
    """One network's way through the schedule."""

    def __init__(
        self, course: Course, learner: Learner, seed: int, journal: ChainJournal, subgroup: Subgroup
    ) -> None:
        self._course, self._seed, self._journal, self._subgroup = course, seed, journal, subgroup
        self._schedule = Schedule(course.settings)
        self._new_norms = untrained_norms(learner.body)
        self._learner = learner.to(course.device).train()
        if learner.channels_last:
            nn.utils.convert_conv2d_weight_memory_format(learner, torch.channels_last)
        self._backward_mode = backward_mode(learner.body, course.device)
        self._noise = torch.Generator(course.device)
        self._optimiser: Optimizer = make_optimiser(
            learner, course.settings, len(course.labels), self._noise, course.head
        )
        self._history = journal.restore(learner, self._optimiser)
        self._forward: nn.Module = learner
        if subgroup.size > 1:
            # A static graph allows for weights that never reach the loss, such as a second head's.
            self._forward = nn.parallel.DistributedDataParallel(
                learner, process_group=subgroup.group, static_graph=True
            )
        if course.compile:
            self._forward.compile()

    def train(self, description: str, progress: Progress) -> None:
        """Go on to the last epoch, saving the state after each one."""
        epochs, steps = self._course.settings.epochs, self._course.steps_per_epoch
        with progress.task(description, epochs * steps, len(self._history) * steps) as task:
            if self._history:
                task.status(f"resumes after epoch {len(self._history)}")
            for number in range(len(self._history) + 1, epochs + 1):
                epoch = self._epoch(number, task)
                status = f"loss {epoch.loss:.3f}, accuracy {epoch.accuracy:.1%}"
                if self._course.validator and self._subgroup.rank == 0:
                    right = self._course.validator.accuracy(self._learner, self._new_norms)
                    epoch = replace(epoch, validation_accuracy=right)
                    status += f", validation {right:.1%}"
                self._history.append(epoch)
                if self._subgroup.rank == 0:
                    self._save(number)
                task.status(f"epoch {number}/{epochs}, {status}")

    def _save(self, epoch: int) -> None:
        if self._schedule.gives_draw(epoch):
            body = self._learner.body
            weights = weights_of(body, settled_statistics(body, self._new_norms))
            if (settings := self._course.settings).scaled_output:
                weights = with_head_times(weights, self._course.head, 1 / settings.annotators)
            self._journal.save_draw(weights, epoch)
        if epoch == self._course.settings.epochs:
            self._journal.finish(self._history)
        else:
            self._journal.save(self._learner, self._optimiser, self._history)

    def _epoch(self, number: int, task: Task) -> Epoch:
        course, subgroup, started = self._course, self._subgroup, time.perf_counter()
        rng = np.random.default_rng([self._seed, number])
        # Dropout differs between a subgroup's ranks; the sampler's noise must not.
        torch.manual_seed(int(rng.integers(2**62)) + subgroup.rank)
        self._noise.manual_seed(int(rng.integers(2**62)))
        count = course.steps_per_epoch
        streams = list(course.streams.values())
        plans = [stream.steps(count, rng, subgroup) for stream in streams]
        feeds = [each.batches(plan) for each, plan in zip(streams, plans, strict=True)]
        totals = torch.zeros(2, device=course.device)
        for index, (step, *pixels) in enumerate(zip(plans[0], *feeds, strict=True)):
            rate = self._schedule.learning_rate(number, index / count)
            for group in self._optimiser.param_groups:
                group.update(
                    lr=rate * group["rate"], temperature=self._schedule.temperature(number)
                )
            labels = to_device(course.labels[step.indices], course.device)
            loss, right = self._forward(labels, *pixels)
            self._optimiser.zero_grad()
            with self._backward_mode:
                loss.backward()
            self._optimiser.step()
            totals += torch.stack([loss.detach(), right])
            task.advance()
        state = self._learner.state_dict().values()
        if not torch.stack([value.isfinite().all() for value in state]).all():
            totals[0] = math.nan
        if subgroup.size > 1:
            dist.all_reduce(totals, group=subgroup.group)
        loss_sum, right_sum = totals.tolist()
        if not math.isfinite(loss_sum):
            raise DivergedError(
                f"Chain {self._journal.chain} diverged in epoch {number}: its loss or weights are "
                f"not finite. Lower {option('learning_rate')} from "
                f"{course.settings.learning_rate:g}."
            )
        return Epoch(
            chain=self._journal.chain,
            epoch=number,
            loss=loss_sum / (count * subgroup.size),
            accuracy=right_sum / (count * streams[0].batch_size),
            learning_rate=self._schedule.learning_rate(number, 0),
            seconds=time.perf_counter() - started,
            undef_bias=self._learner.undef_bias,
        )
