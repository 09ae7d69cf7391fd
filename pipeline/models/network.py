"""A member's network: from normalised images to logits and features."""

import copy
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from pipeline.data.preprocess import Preprocess
from store.errors import UserError, unknown


class NetworkSpec(BaseModel):
    """How to rebuild a member around its weights. The store keeps it as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: str
    code: str | None = None
    """The store's copy of a FILE.py:FUNCTION, relative to the run's folder."""
    outputs: int | None
    """The number of outputs to build the architecture with."""
    preprocess: Preprocess
    keep: tuple[int, ...] | None = None
    """The outputs that count, where not all do."""
    head: str | None = None
    """The linear layer whose input is the features."""
    head_gives_logits: bool = False
    ends_in_softmax: bool = False
    """The network returns probabilities or their logs, so the head's output serves instead."""


class Normalise(nn.Module):
    """(N, H, W, 3) pixels to channels-last network inputs. Floats are inputs already."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocess: Preprocess) -> None:
        super().__init__()
        self.channels = 1 if preprocess.grey else 3
        # Repeated along a row, so that the arithmetic vectorises over more than three values.
        mean = torch.tensor(preprocess.mean, dtype=torch.float64).repeat(preprocess.size, 1)
        std = torch.tensor(preprocess.std, dtype=torch.float64).repeat(preprocess.size, 1)
        self.register_buffer("scale", (1 / (255 * std)).float(), persistent=False)
        self.register_buffer("shift", (-mean / std).float(), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        if not pixels.is_floating_point():
            pixels = pixels.float().mul_(self.scale).add_(self.shift)
        return pixels[..., : self.channels].contiguous().permute(0, 3, 1, 2)


def logits_in(output: Any) -> Any:
    """The logits in what a network returns: itself, its `logits`, or its first item."""
    if isinstance(output, dict) and "logits" in output:
        return output["logits"]
    return output[0] if isinstance(output, tuple | list) else output


class Network(nn.Module):
    """A network that returns its logits and its features; without a head, zero features."""

    def __init__(self, body: nn.Module, spec: NetworkSpec) -> None:
        super().__init__()
        self.body, self.spec = body, spec
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.spec.head is None:
            logits = logits_in(self.body(images))
            features = logits[:, :0]
        else:
            seen: list[Tensor] = []
            head = self.body.get_submodule(self.spec.head)
            with head.register_forward_hook(lambda _, given, out: seen.extend([given[0], out])):
                logits = logits_in(self.body(images))
            features = seen[-2].flatten(1)
            if self.spec.ends_in_softmax:
                logits = seen[-1]
        return logits if self.spec.keep is None else logits[:, list(self.spec.keep)], features

    def head_weights(self) -> tuple[Tensor, Tensor] | None:
        """The w and b for which logits = features · wᵀ + b, if there are such."""
        if self.spec.head is None or not self.spec.head_gives_logits:
            return None
        head = self.body.get_submodule(self.spec.head)
        assert isinstance(head, nn.Linear)
        with torch.no_grad():
            head(torch.zeros(1, head.in_features))  # a normalised weight is set only by a call
        bias = torch.zeros_like(head.weight[:, 0]) if head.bias is None else head.bias
        rows = slice(None) if self.spec.keep is None else list(self.spec.keep)
        return head.weight.detach()[rows], bias.detach()[rows]


def probe_images(preprocess: Preprocess, count: int = 2) -> Tensor:
    """Seeded, smooth images to try a network on."""
    channels, generator = 1 if preprocess.grey else 3, torch.Generator().manual_seed(0)
    coarse = torch.randn(count, channels, 8, 8, generator=generator)
    return nn.functional.interpolate(coarse, preprocess.size, mode="bilinear")


def takes_grey(body: nn.Module) -> bool:
    """Whether the network's first convolution has one input channel."""
    first = next((each for each in body.modules() if isinstance(each, nn.Conv2d)), None)
    return first is not None and first.in_channels == 1


def takes_channels_last(body: nn.Module, preprocess: Preprocess) -> bool:
    """Whether the network runs in that layout: one that flattens with `view` does not."""
    trial = copy.deepcopy(body).eval()
    nn.utils.convert_conv2d_weight_memory_format(trial, torch.channels_last)
    try:
        with torch.no_grad():
            trial(probe_images(preprocess).contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


def normalised_kind(rows: Tensor) -> str | None:
    """What the rows are, if all are probabilities or their logs instead of logits."""
    rows = rows.double()
    # Loosely, since they may be in percent, rounded for printing, or computed in bfloat16.
    for whole, slack in ((1, 0.05), (100, 0.5)):
        within = bool(((rows >= 0) & (rows <= 1.01 * whole)).all())
        if within and float((rows.sum(-1) - whole).abs().mean()) < slack:
            return "probabilities"
    return "log-probabilities" if bool((rows.logsumexp(-1).abs() < 0.02).all()) else None


def examine(body: nn.Module, spec: NetworkSpec, what: str) -> tuple[NetworkSpec, int]:
    """Try a network on two images: its spec with the head filled in, and its class count."""
    linear = {name: each for name, each in body.named_modules() if isinstance(each, nn.Linear)}
    if spec.head is not None and spec.head not in linear:
        raise unknown(f"linear layer of {spec.arch}", spec.head, linear)
    output, calls = _trial(body, linear, spec.preprocess, what)
    if spec.keep and max(spec.keep) >= output.shape[1]:
        raise UserError(f"{what} has {output.shape[1]} outputs, counted from 0. Mend --outputs.")
    if spec.head is not None and spec.head not in calls:
        raise UserError(f"{spec.head} of {what} doesn't get one vector an image. Mend --head.")
    exact = [name for name, out in calls.items() if _same(out, output)]
    head = spec.head or next(reversed(exact or list(calls)), None)
    facts = {"head": head, "head_gives_logits": head in exact}
    if head not in exact and (kind := normalised_kind(output)):
        if head is None or not (
            _same(calls[head].softmax(-1), output) or _same(calls[head].log_softmax(-1), output)
        ):
            raise UserError(f"{what} returns {kind}, not logits. Remove its final softmax.")
        facts |= {"head_gives_logits": True, "ends_in_softmax": True}
    return spec.model_copy(update=facts), len(spec.keep) if spec.keep else output.shape[1]


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-6)


def _trial(
    body: nn.Module, linear: dict[str, nn.Linear], preprocess: Preprocess, what: str
) -> tuple[Tensor, dict[str, Tensor]]:
    """The network's output, and that of each linear layer in the order of their last calls."""
    calls: dict[str, Tensor] = {}
    names = {layer: name for name, layer in linear.items()}

    def record(layer: Any, given: tuple[Tensor, ...], out: Tensor) -> None:
        calls.pop(names[layer], None)
        if given and given[0].numel() == 2 * layer.in_features:
            calls[names[layer]] = out.flatten(1).clone()

    hooks = [layer.register_forward_hook(record) for layer in linear.values()]
    try:
        with torch.no_grad():
            output = logits_in(body.eval()(probe_images(preprocess)))
    except Exception as error:  # the user's own forward may raise anything
        raise UserError(
            f"{what} cannot take images of {preprocess.size} px: {error}. Give its --size."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    if (
        not isinstance(output, Tensor)
        or output.ndim != 2
        or len(output) != 2
        or output.shape[1] < 2
    ):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UserError(
            f"{what} must return logits shaped (images, classes), with at least 2 classes; "
            f"for 2 images it returned {found}."
        )
    if output.isnan().any() or output.isposinf().any():
        raise UserError(f"{what} gives NaN or infinite logits, so it has diverged. Leave it out.")
    return output, calls
