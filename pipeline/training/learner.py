"""A method is an objective and an optimiser. This puts them around a network."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.data.preprocess import Preprocess
from pipeline.device import has_bfloat16, in_bfloat16
from pipeline.models.network import Normalise, as_rows, logits_in
from pipeline.models.spec import NetworkSpec
from pipeline.training.objectives import CrossEntropy, Curation, OutlierExposure
from pipeline.training.settings import TrainSettings
from pipeline.training.sgmcmc import SGHMC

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


def returns_logits(spec: NetworkSpec) -> bool:
    """Whether the network itself returns one logit for each class, as the objectives need."""
    changed = spec.keep or spec.ends_in_softmax or spec.activation or spec.one_logit
    return not changed and spec.embedding != "output"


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
        return as_rows(logits_in(output, self.logits_at)).float()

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
