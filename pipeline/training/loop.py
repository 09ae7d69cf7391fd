"""The training loop, which every method shares.

A step never waits for the device: losses are summed there, and read at the end of the epoch.
"""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices
from pipeline.device import has_bfloat16, in_bfloat16
from pipeline.distributed import Subgroup
from pipeline.models.checkpoints import weights_of
from pipeline.models.network import Normalise, as_rows, select_logits, takes_channels_last
from pipeline.progress import Progress, Task
from pipeline.training.batches import TrainingBatches, epoch_randomness
from pipeline.training.checkpoints import ChainCheckpoints
from pipeline.training.objectives import Curation, make_objective, scale_head
from pipeline.training.optimisers import Schedule, make_optimiser
from pipeline.training.plan import TrainingPlan
from pipeline.training.seen import LeakCheck
from pipeline.training.settings import TrainSettings
from store.errors import UserError
from store.records import Epoch
from store.wording import option

_CHANNEL_BLOCK = 16
"""The most channels that oneDNN's float32 kernels take at once: 8 with AVX2, 16 with AVX-512."""


@dataclass(frozen=True)
class TrainCompute:
    """The device and speed options of a training. They change its result only by rounding."""

    device: torch.device
    compile: bool = False
    cache_decoded: bool = False


class DivergedError(UserError):
    """A chain's loss or weights became NaN or infinite."""


class Trainer:
    """Trains one chain, from its last checkpoint if it has one.

    Args:
        plan: The settings, data and network.
        batches: The plan's images.
        leaks: Gives the validation images to use, or refuses them before an epoch is saved.
        checkpoints: The chain's folder.
        compute: The device to train on.
        subgroup: The ranks that share each batch of this chain.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        batches: TrainingBatches,
        leaks: LeakCheck,
        checkpoints: ChainCheckpoints,
        compute: TrainCompute,
        subgroup: Subgroup,
    ) -> None:
        self._plan, self._settings = plan, plan.settings
        self._batches, self._leaks = batches, leaks
        self._checkpoints, self._device, self._subgroup = checkpoints, compute.device, subgroup
        self._schedule = Schedule(plan.settings)

        body, preprocess = plan.initial_network(checkpoints.chain), plan.spec.preprocess
        model = NetworkWithLoss(
            body,
            preprocess,
            plan.settings,
            bfloat16=uses_bfloat16(plan.settings, compute.device),
            channels_last=takes_channels_last(body, preprocess),
            logits_at=plan.spec.logits_at,
        )
        self._new_batch_norms = _untrained_batch_norms(body)
        self._model = model.to(compute.device).train()
        if model.channels_last:
            nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
        self._backward_mode = _onednn_workaround(body, compute.device)
        self._noise = torch.Generator(compute.device)
        self._optimiser = make_optimiser(
            body, model.objective, plan.settings, len(plan.data.labels), self._noise, plan.spec.head
        )
        self._history = checkpoints.restore(model, self._optimiser)

        self._forward: nn.Module = model
        if subgroup.size > 1:
            # A static graph allows for weights that never reach the loss, such as a second head's.
            self._forward = nn.parallel.DistributedDataParallel(
                model, process_group=subgroup.group, static_graph=True
            )
        if compute.compile:
            self._forward.compile()

    def train(self, description: str, progress: Progress) -> None:
        """Train the remaining epochs, and save a checkpoint after each."""
        epochs, steps = self._settings.epochs, self._batches.steps_per_epoch
        is_main = self._subgroup.rank == 0
        with progress.task(description, epochs * steps, len(self._history) * steps) as task:
            if self._history:
                task.status(f"resumes after epoch {len(self._history)}")
            for number in range(len(self._history) + 1, epochs + 1):
                epoch = self._train_epoch(number, task)
                status = f"loss {epoch.loss:.3f}, accuracy {epoch.accuracy:.1%}"
                rows = self._leaks.finish(task).validation_rows
                if rows is not None and is_main:
                    accuracy = self._validation_accuracy(rows)
                    epoch = replace(epoch, validation_accuracy=accuracy)
                    status += f", validation {accuracy:.1%}"
                self._history.append(epoch)
                if is_main:
                    self._save(number)
                task.status(f"epoch {number}/{epochs}, {status}")

    def _train_epoch(self, number: int, task: Task) -> Epoch:
        started, chain, subgroup = time.perf_counter(), self._checkpoints.chain, self._subgroup
        randomness = epoch_randomness(self._plan.seed(chain), number)
        # Dropout must differ between the ranks of a subgroup, and the sampler's noise must not.
        torch.manual_seed(randomness.dropout_seed + subgroup.rank)
        self._noise.manual_seed(randomness.noise_seed)

        count, totals = self._batches.steps_per_epoch, torch.zeros(2, device=self._device)
        for index, (labels, pixels) in enumerate(self._batches.epoch(chain, number)):
            rate = self._schedule.learning_rate(number, index / count)
            temperature = self._schedule.temperature(number)
            for group in self._optimiser.param_groups:
                group.update(lr=rate * group["rate"], temperature=temperature)
            loss, correct = self._forward(labels, *pixels)
            self._optimiser.zero_grad()
            with self._backward_mode:
                loss.backward()
            self._optimiser.step()
            totals += torch.stack([loss.detach(), correct])
            task.advance()

        state = self._model.state_dict().values()
        if not torch.stack([value.isfinite().all() for value in state]).all():
            # The all-reduce spreads this NaN, so every rank sees the divergence.
            totals[0] = math.nan
        if subgroup.size > 1:
            dist.all_reduce(totals, group=subgroup.group)
        total_loss, total_correct = totals.tolist()
        if not math.isfinite(total_loss):
            raise DivergedError(
                f"Chain {chain} diverged in epoch {number}: its loss or weights are not finite. "
                f"Lower {option('learning_rate')} from {self._settings.learning_rate:g}."
            )
        return Epoch(
            chain=chain,
            epoch=number,
            loss=total_loss / (count * subgroup.size),
            accuracy=total_correct / (count * self._batches.batch_size),
            learning_rate=self._schedule.learning_rate(number, 0),
            seconds=time.perf_counter() - started,
            undef_bias=self._model.undef_bias,
        )

    @torch.no_grad()
    def _validation_accuracy(self, rows: Indices) -> float:
        """Measure the network as it would be saved now, without affecting the training."""
        validation = self._plan.data.validation
        assert validation is not None
        statistics = _debiased_statistics(self._model.body, self._new_batch_norms)
        buffers = {name: value.to(self._device) for name, value in statistics.items()}
        self._model.eval()
        predictions = [
            self._model.logits(pixels, buffers=buffers).argmax(-1)
            for pixels in self._batches.validation(rows)
        ]
        self._model.train()
        found = torch.cat(predictions).cpu().numpy()[: len(rows)]
        return float((found == validation.labels[rows]).mean())

    def _save(self, epoch: int) -> None:
        if self._schedule.saves_snapshot(epoch):
            body = self._model.body
            weights = weights_of(body, _debiased_statistics(body, self._new_batch_norms))
            if self._settings.scaled_output:
                weights = scale_head(weights, self._plan.spec.head, 1 / self._settings.annotators)
            self._checkpoints.save_snapshot(weights, epoch)
        if epoch == self._settings.epochs:
            self._checkpoints.finish(self._history)
        else:
            self._checkpoints.save(self._model, self._optimiser, self._history)


class NetworkWithLoss(nn.Module):
    """Maps a batch of pixels to its loss and its number of correct predictions.

    The network and the loss are one module, so that DDP and checkpoints cover the parameters of
    both. The names of the submodules are keys in those checkpoints.
    """

    def __init__(
        self,
        body: nn.Module,
        preprocess: Preprocess,
        settings: TrainSettings,
        bfloat16: bool,
        channels_last: bool = True,
        logits_at: tuple[str | int, ...] | None = None,
    ) -> None:
        super().__init__()
        self.body = body
        self.normalise = Normalise(preprocess)
        self.objective = make_objective(settings)
        self.autocast, self.channels_last, self.logits_at = bfloat16, channels_last, logits_at
        self._freezes_batch_norm = settings.pretrained

    def forward(self, labels: Tensor, *pixels: Tensor) -> tuple[Tensor, Tensor]:
        labelled, outliers = self.logits(*pixels).tensor_split([len(labels)])
        return self.objective(labelled, labels, outliers), (labelled.argmax(-1) == labels).sum()

    def logits(self, *pixels: Tensor, buffers: dict[str, Tensor] | None = None) -> Tensor:
        """Run the network, with any `buffers` replacing its own."""
        # Labelled images and outliers share one pass, so that BatchNorm sees them together.
        parts = [self.normalise(each) for each in pixels]
        images = torch.cat(parts) if len(parts) > 1 else parts[0]
        images = images if self.channels_last else images.contiguous()
        with in_bfloat16(images.device, self.autocast):
            output = functional_call(self.body, buffers, images) if buffers else self.body(images)
        return as_rows(select_logits(output, self.logits_at)).float()

    def train(self, mode: bool = True) -> Self:
        """Set train or eval mode. Frozen BatchNorm layers always stay in eval mode.

        Small batches would degrade their pretrained running statistics.
        """
        super().train(mode)
        if self._freezes_batch_norm:
            for layer in self.body.modules():
                if getattr(layer, "running_var", None) is not None:
                    layer.eval()
        return self

    @property
    def undef_bias(self) -> float | None:
        """The bias c of the curation likelihood, or None for other losses."""
        return self.objective.bias.item() if isinstance(self.objective, Curation) else None


def uses_bfloat16(settings: TrainSettings, device: torch.device) -> bool:
    """Whether to train in mixed precision: by default, on GPUs with bfloat16 hardware."""
    if settings.precision in ("float32", "bfloat16") or settings.frozen:
        return settings.precision == "bfloat16"
    return (device.type == "cuda" or settings.precision == "fastest") and has_bfloat16(device)


def _untrained_batch_norms(body: nn.Module) -> list[str]:
    """Return the BatchNorm layers whose running statistics are still their initial 0 and 1."""
    return [
        name
        for name, layer in body.named_modules()
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
        and layer.momentum
        and layer.running_mean is not None
        and layer.running_var is not None
        and bool((layer.running_mean == 0).all() and (layer.running_var == 1).all())
    ]


def _debiased_statistics(body: nn.Module, norms: list[str]) -> dict[str, Tensor]:
    """Return those layers' running statistics with Adam-style bias correction.

    After t steps the initial 0 and 1 still have the weight (1 − momentum)^t, which is enough to
    ruin a network that trained only briefly.
    """
    debiased = {}
    for name in norms:
        layer: Any = body.get_submodule(name)
        if steps := int(layer.num_batches_tracked):
            remainder = (1 - layer.momentum) ** steps
            variance = (layer.running_var.cpu() - remainder).clamp(min=0)
            debiased[f"{name}.running_mean"] = layer.running_mean.cpu() / (1 - remainder)
            debiased[f"{name}.running_var"] = variance / (1 - remainder)
    return debiased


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


def _onednn_workaround(body: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """Return the context to call `backward` in. It also covers networks that pick their layout."""
    if device.type == "cpu" and any(map(_is_narrow_pointwise, body.parameters())):
        return _ContiguousPointwiseGradients()  # type: ignore[no-untyped-call]
    return nullcontext()
