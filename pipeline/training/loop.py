"""The one training loop. Each epoch's randomness follows from its seed, so resuming is exact."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.data.batches import in_batches
from pipeline.data.classes import Labels
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Source
from pipeline.device import (
    has_bfloat16,
    in_bfloat16,
    out_of_memory,
    to_device,
    warn_of_slow_bfloat16,
)
from pipeline.distributed import Subgroup
from pipeline.models.checkpoints import weights_of
from pipeline.models.network import Normalise, as_rows, select_logits, takes_channels_last
from pipeline.progress import Progress, Task
from pipeline.training.checkpoints import ChainJournal
from pipeline.training.loaders import (
    DICE,
    JITTER_DICE,
    BatchDraw,
    CropFeed,
    Feed,
    ResizedCropFeed,
    jittered,
)
from pipeline.training.objectives import CrossEntropy, Curation, OutlierExposure, with_head_times
from pipeline.training.optimisers import SGHMC, Schedule
from pipeline.training.plan import TrainingPlan
from pipeline.training.settings import TrainSettings
from store.errors import UserError
from store.records import Epoch
from store.wording import option

_NEW_HEAD_RATE = 10.0
"""A new head's step size over that of the published weights below it."""
_CHANNEL_BLOCK = 16
"""The most channels that oneDNN's float32 kernels take at once: 8 with AVX2, 16 with AVX-512."""


def make_objective(settings: TrainSettings) -> nn.Module:
    """The method's loss."""
    if settings.method == "oe":
        return OutlierExposure(settings.outlier_weight)
    if settings.method == "bayes-oe":
        return Curation(
            settings.annotators,
            settings.outlier_weight,
            settings.undef_bias,
            settings.scaled_output,
        )
    return CrossEntropy()


def mixed_precision(settings: TrainSettings, device: torch.device) -> bool:
    """Whether to compute in bfloat16: by default on the GPUs that have it in hardware."""
    if settings.precision in ("float32", "bfloat16") or settings.frozen:
        return settings.precision == "bfloat16"
    return (device.type == "cuda" or settings.precision == "fastest") and has_bfloat16(device)


class Learner(nn.Module):
    """From a batch of pixels to its loss and its count of right predictions."""

    def __init__(
        self, body: nn.Module, preprocess: Preprocess, settings: TrainSettings, bfloat16: bool
    ) -> None:
        super().__init__()
        self.body, self.mixed = body, bfloat16
        self.normalise = Normalise(preprocess)
        self.objective = make_objective(settings)
        self.channels_last = True
        self.logits_at: tuple[str | int, ...] | None = None
        self._keeps_statistics = settings.pretrained

    def train(self, mode: bool = True) -> Self:
        """Published BatchNorm statistics stay, since small batches would spoil them."""
        super().train(mode)
        if self._keeps_statistics:
            for layer in self.body.modules():
                if getattr(layer, "running_var", None) is not None:
                    layer.eval()
        return self

    def logits(self, *pixels: Tensor, buffers: dict[str, Tensor] | None = None) -> Tensor:
        """The network's outputs, with any `buffers` in the place of its own."""
        # Labelled images and outliers share one pass, so that BatchNorm sees them together.
        parts = [self.normalise(each) for each in pixels]
        images = torch.cat(parts) if len(parts) > 1 else parts[0]
        images = images if self.channels_last else images.contiguous()
        with in_bfloat16(images.device, self.mixed):
            output = functional_call(self.body, buffers, images) if buffers else self.body(images)
        return as_rows(select_logits(output, self.logits_at)).float()

    def forward(self, labels: Tensor, *pixels: Tensor) -> tuple[Tensor, Tensor]:
        labelled, outliers = self.logits(*pixels).tensor_split([len(labels)])
        return self.objective(labelled, labels, outliers), (labelled.argmax(-1) == labels).sum()

    @property
    def undef_bias(self) -> float | None:
        """The curation likelihood's c, for the method that has one."""
        return self.objective.bias.item() if isinstance(self.objective, Curation) else None


class _ContiguousPointwiseGradients(TorchDispatchMode):
    """Computes the gradients of strided 1×1 convolutions of few channels in the default layout.

    In channels-last, oneDNN overruns a buffer for their weight gradient, and so crashes, hangs or
    gives wrong values (uxlfoundation/oneDNN#6035). The gradient of their input is not affected.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution_backward.default:
            _, _, weight, _, stride, *_ = args
            if _is_narrow_pointwise(weight) and max(stride) > 1:
                # `contiguous` would keep the strides of a 1×1 weight, which select the layout.
                tensors = [each.clone(memory_format=torch.contiguous_format) for each in args[:3]]
                args = (*tensors, *args[3:])
        return func(*args, **(kwargs or {}))


def _is_narrow_pointwise(weight: Tensor) -> bool:
    is_pointwise = weight.ndim > 2 and weight.shape[2:].numel() == 1
    return is_pointwise and min(weight.shape[:2]) < _CHANNEL_BLOCK


def backward_mode(body: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """The block to call `backward` in. It also covers a network that picks its own layout."""
    if device.type == "cpu" and any(map(_is_narrow_pointwise, body.parameters())):
        return _ContiguousPointwiseGradients()  # type: ignore[no-untyped-call]
    return nullcontext()


def make_optimiser(
    learner: Learner,
    settings: TrainSettings,
    data_size: int,
    noise: torch.Generator,
    head: str | None = None,
) -> Optimizer:
    """The method's optimiser or sampler. A group's `rate` multiplies the scheduled step size."""
    by_rate: dict[float, list[nn.Parameter]] = {}
    for name, param in learner.body.named_parameters():
        is_new = settings.pretrained and name.startswith(f"{head}.")
        if param.requires_grad:
            by_rate.setdefault(_NEW_HEAD_RATE if is_new else 1.0, []).append(param)
    groups = [
        {"params": weights, "rate": rate, "weight_decay": settings.weight_decay}
        for rate, weights in by_rate.items()
    ]
    if own := list(learner.objective.parameters()):
        # c has a flat prior: weight decay would pull it back to 0, where it does much worse.
        groups.append({"params": own, "rate": settings.undef_bias_rate, "weight_decay": 0.0})
    if settings.samples_posterior:
        return SGHMC(groups, settings.learning_rate, data_size, settings.friction, generator=noise)
    if settings.optimiser == "adamw":
        return torch.optim.AdamW(groups, settings.learning_rate, foreach=True)
    nesterov = settings.nesterov and settings.momentum > 0
    return torch.optim.SGD(
        groups, settings.learning_rate, settings.momentum, nesterov=nesterov, foreach=True
    )


def untrained_norms(body: nn.Module) -> list[str]:
    """The BatchNorm layers whose running statistics are still the 0 and 1 that they start with."""
    return [
        name
        for name, layer in body.named_modules()
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
        and layer.momentum
        and layer.running_mean is not None
        and layer.running_var is not None
        and bool((layer.running_mean == 0).all() and (layer.running_var == 1).all())
    ]


def settled_statistics(body: nn.Module, norms: list[str]) -> dict[str, Tensor]:
    """BatchNorm's running statistics without what is left in them of their starting 0 and 1.

    After t steps that is (1 − momentum)^t, enough to ruin a network that trained only briefly.
    """
    settled = {}
    for name in norms:
        layer: Any = body.get_submodule(name)
        if steps := int(layer.num_batches_tracked):
            left = (1 - layer.momentum) ** steps
            variance = (layer.running_var.cpu() - left).clamp(min=0)
            settled[f"{name}.running_mean"] = layer.running_mean.cpu() / (1 - left)
            settled[f"{name}.running_var"] = variance / (1 - left)
    return settled


@dataclass(frozen=True)
class Validator:
    """The validation images, preprocessed as for scoring."""

    feed: CropFeed
    labels: Labels
    batch_size: int
    rows: Indices
    """The images that count."""

    def accuracy(self, learner: Learner, new_norms: list[str]) -> float:
        """Of the network as it would be saved now."""
        parts = [self.rows[each] for each in in_batches(0, len(self.rows), self.batch_size)]
        steps = [BatchDraw(indices, np.zeros((len(indices), DICE))) for indices in parts]
        settled = settled_statistics(learner.body, new_norms)
        predictions = []
        learner.eval()
        with torch.no_grad():
            for pixels in self.feed.batches(steps):
                statistics = {name: value.to(pixels.device) for name, value in settled.items()}
                predictions.append(learner.logits(pixels, buffers=statistics).argmax(-1).cpu())
        learner.train()
        return float((torch.cat(predictions).numpy() == self.labels[self.rows]).mean())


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
        self._course, self._seed, self._journal, self._team = course, seed, journal, subgroup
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
                if self._course.validator and self._team.rank == 0:
                    right = self._course.validator.accuracy(self._learner, self._new_norms)
                    epoch = replace(epoch, validation_accuracy=right)
                    status += f", validation {right:.1%}"
                self._history.append(epoch)
                if self._team.rank == 0:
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
        course, subgroup, started = self._course, self._team, time.perf_counter()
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


@dataclass(frozen=True)
class TrainCompute:
    """How a training is computed. None of it changes the result beyond rounding."""

    device: torch.device
    compile: bool = False
    cache_decoded: bool = False


def plan_course(
    recipe: TrainingPlan, compute: TrainCompute, scratch: Path, progress: Progress
) -> Course:
    """What the chains share: the labelled images and the outliers, ready to give batches."""
    settings, preprocess, data = recipe.settings, recipe.spec.preprocess, recipe.data
    scratch.mkdir(parents=True, exist_ok=True)

    def feed(source: Source) -> Feed:
        if settings.augment == "resized-crop":
            cache = scratch if compute.cache_decoded else None
            return ResizedCropFeed(source, preprocess, compute.device, cache)
        augment = settings.augment or "none"
        return CropFeed(source, preprocess, augment, compute.device, scratch, progress)

    samples = len(data.labelled)
    streams = {"data": Stream(feed(data.labelled), samples, min(settings.batch_size, samples))}
    if outliers := data.outliers:
        streams["outliers"] = Stream(
            feed(outliers), len(outliers), settings.outlier_batch_size, settings.outlier_jitter
        )
    validator = None
    if held_out := data.validation:
        images = CropFeed(held_out.source, preprocess, "none", compute.device, scratch, progress)
        rows = np.arange(len(held_out.labels))
        validator = Validator(images, held_out.labels, settings.batch_size, rows)
    head = recipe.spec.head
    return Course(settings, data.labels, streams, compute.device, compute.compile, head, validator)


def train_chains(
    run: str,
    recipe: TrainingPlan,
    course: Course,
    journals: list[ChainJournal],
    subgroup: Subgroup,
    progress: Progress,
) -> list[str]:
    """Train the chains one after another, and return the messages of those that diverged."""
    settings, preprocess, device = recipe.settings, recipe.spec.preprocess, course.device
    bfloat16 = mixed_precision(settings, device)
    if bfloat16:
        warn_of_slow_bfloat16(device, progress)
    sizes = [stream.batch_size for stream in course.streams.values()]
    if sizes[0] < 2 * subgroup.size or min(sizes) < subgroup.size:
        raise UserError(
            f"Batches of {min(sizes)} are too small to share among {subgroup.size} ranks."
        )
    kind = "Chain" if settings.samples_posterior else "Member"
    faults = []
    for journal in journals:
        body = recipe.body(journal.chain)
        learner = Learner(body, preprocess, settings, bfloat16)
        learner.channels_last = takes_channels_last(body, preprocess)
        learner.logits_at = recipe.spec.logits_at
        try:
            chain = Chain(course, learner, recipe.seed(journal.chain), journal, subgroup)
            chain.train(f"{kind} {journal.chain} of {run}", progress)
        except DivergedError as error:
            faults.append(str(error))
        except RuntimeError as error:
            if not out_of_memory(error):
                raise
            raise UserError(
                f"A batch of {settings.batch_size} doesn't fit on {device}. Lower "
                f"{option('batch_size')}, or share each batch among more GPUs with torchrun."
            ) from error
    return faults
