"""A member's network: from normalised images to logits and features."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline.data.preprocess import Preprocess
from pipeline.models.spec import Masks, NetworkSpec, View
from pipeline.models.structure import copy_of

Result = TypeVar("Result")

DROPOUT_LAYERS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)

_OF_CHANNELS = {"dropout1d", "dropout2d", "dropout3d", "feature_dropout", "feature_alpha_dropout"}
_DROPOUTS = {"dropout", "alpha_dropout", *_OF_CHANNELS}
_SELU_FLOOR = -1.7580993408473766
"""What alpha dropout puts in a dropped unit's place (Klambauer et al., 2017)."""


class DropoutCall(NamedTuple):
    """One call of a dropout function."""

    values: Tensor
    rate: float
    of_channels: bool
    alpha: bool


class ReplacingDropout(TorchFunctionMode):
    """Hands every dropout of a positive rate, by a layer or by a function, to `replace`."""

    def __init__(self, replace: Callable[[DropoutCall], Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name not in _DROPOUTS:
            return func(*args, **(kwargs or {}))
        given = dict(zip(("input", "p"), args, strict=False)) | (kwargs or {})
        values, rate = given["input"], float(given.get("p", 0.5))
        if not rate:
            return values
        return self._replace(DropoutCall(values, rate, name in _OF_CHANNELS, "alpha" in name))


class Variation(nn.Module):
    """A change to how a network runs. It has no weights of its own."""

    def run(self, network: Callable[[Tensor], Result], images: Tensor) -> Result:
        raise NotImplementedError


class FixedView(Variation):
    """Moves and mirrors the network's input. What comes in at the edge is its reflection."""

    rows: Tensor
    columns: Tensor

    def __init__(self, view: View, shape: Sequence[int]) -> None:
        super().__init__()
        rows, columns = _moved(shape[0], view.down), _moved(shape[1], view.right)
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("columns", columns.flip(0) if view.mirror else columns, False)

    def run(self, network: Callable[[Tensor], Result], images: Tensor) -> Result:
        return network(images.index_select(2, self.rows).index_select(3, self.columns))


def _moved(side: int, by: int) -> Tensor:
    padded = np.pad(np.arange(side), abs(by), "reflect")
    return torch.tensor(padded[abs(by) - by :][:side])


class _Mask(nn.Module):
    scale: Tensor
    shift: Tensor | None

    def __init__(self, kept: Tensor, rate: float, alpha: bool) -> None:
        super().__init__()
        scale, shift = kept / (1 - rate) if rate < 1 else kept, None
        if alpha and rate < 1:
            gain = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
            scale, shift = gain * kept, gain * _SELU_FLOOR * (1 - kept - rate)
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("shift", shift, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return values * self.scale if self.shift is None else values * self.scale + self.shift


class FixedMasks(Variation):
    """Gives each dropout, in the order of the calls, one mask for all images."""

    def __init__(self, masks: Masks) -> None:
        super().__init__()
        self.masks = nn.ModuleList()
        for place, site in enumerate(masks.sites):
            # Raw bits, the only stream that NumPy promises never to change.
            bits = np.random.PCG64([*masks.seed, place]).random_raw(site.shape)
            kept = torch.tensor((bits >> 11) * 2.0**-53 >= site.rate, dtype=torch.float32)
            self.masks.append(_Mask(kept, site.rate, site.alpha))

    def run(self, network: Callable[[Tensor], Result], images: Tensor) -> Result:
        waiting = list(self.masks)

        def masked(call: DropoutCall) -> Any:
            if not waiting:
                raise RuntimeError("The network calls dropout more often than it has masks")
            return waiting.pop(0)(call.values)

        with ReplacingDropout(masked):
            result = network(images)
        if waiting:
            raise RuntimeError("The network calls dropout less often than it has masks")
        return result


def make_variation(spec: NetworkSpec) -> Variation | None:
    """How a member differs from the network whose weights it has, if it does."""
    if spec.masks:
        return FixedMasks(spec.masks)
    return FixedView(spec.view, spec.preprocess.shape) if spec.view else None


Keys = tuple[str | int, ...]

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "einsum", "cdist", "cosine_similarity")
_ACTIVATIONS = {
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "sigmoid": "sigmoid",
    "sigmoid_": "sigmoid",
    "special_expit": "sigmoid",
}


class Normalise(nn.Module):
    """(N, H, W, 3) pixels to channels-last network inputs. Floats are inputs already."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocess: Preprocess) -> None:
        super().__init__()
        self.channels = 1 if preprocess.grey else 3
        # Repeated along a row, so that the arithmetic vectorises over more than three values.
        _, width = preprocess.shape
        mean = torch.tensor(preprocess.mean, dtype=torch.float64).repeat(width, 1)
        std = torch.tensor(preprocess.std, dtype=torch.float64).repeat(width, 1)
        self.register_buffer("scale", (1 / (255 * std)).float(), persistent=False)
        self.register_buffer("shift", (-mean / std).float(), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        if not pixels.is_floating_point():
            pixels = pixels.float().mul_(self.scale).add_(self.shift)
        return pixels[..., : self.channels].contiguous().permute(0, 3, 1, 2)


def select_logits(output: Any, at: Sequence[str | int] | None = None) -> Any:
    """The logits in what a network returns: under the keys `at`, else `logits` or the first."""
    if at is None:
        if isinstance(output, dict) and "logits" in output:
            return output["logits"]
        return output[0] if isinstance(output, tuple | list) else output
    for step in at:
        indexed = isinstance(step, int) or isinstance(output, Mapping)
        output = output[step] if indexed else getattr(output, str(step))
    return output


def named_tensors(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tensor]]:
    """Every tensor in a network's output, with the keys that lead to it."""
    if isinstance(value, Tensor):
        yield keys, value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = [(name, each) for name, each in value.items() if isinstance(name, str | int)]
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif is_dataclass(value) or isinstance(value, SimpleNamespace):
        items = vars(value).items()
    for name, each in items:
        yield from named_tensors(each, (*keys, name))


def as_rows(values: Tensor) -> Tensor:
    """One row for each image."""
    return values[:, None] if values.ndim == 1 else values.flatten(1)


def mean_pool(layer: nn.Module, values: Tensor) -> Tensor:
    """A layer's input or output, averaged over its pixels or tokens."""
    if values.ndim == 2:
        return values
    if isinstance(layer, nn.Linear):
        return values.flatten(1, -2).mean(1)
    return values.flatten(2).mean(2)


class FunctionRecorder(TorchFunctionMode):
    """Sees what no hook does: a forward's last matrix product, and its last softmax or sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self.product: tuple[Tensor, Tensor] | None = None
        """Its first operand, as it was before any `normalize`, and its result."""
        self.activation: tuple[Any, Tensor, Tensor] | None = None
        """Its name, its input and its result."""
        self._before_normalising: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        first = next((each for each in args if isinstance(each, Tensor)), None)
        if first is not None and name in _ACTIVATIONS:
            first = first.clone()
        result = func(*args, **(kwargs or {}))
        if first is None:
            return result
        if name == "normalize":
            self._before_normalising.append((result, first))
        elif name in _PRODUCTS and result.ndim == 2 and first.ndim > 1:
            first = next((raw for unit, raw in self._before_normalising if unit is first), first)
            self.product = first.flatten(1), result.clone()
        elif name in _ACTIVATIONS:
            self.activation = _ACTIVATIONS[name], first, result
        return result


class Network(nn.Module):
    """A network that returns its logits and its features. Either may have no columns."""

    def __init__(self, body: nn.Module, spec: NetworkSpec) -> None:
        super().__init__()
        self.body, self.spec, self.variation = body, spec, make_variation(spec)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.variation:
            return self.variation.run(self._outputs, images)
        return self._outputs(images)

    def _outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        spec, functions = self.spec, FunctionRecorder()
        if spec.embedding == "timm":
            body: Any = self.body
            maps = body.forward_features(images)
            features = body.forward_head(maps, pre_logits=True)
            return _class_columns(body.forward_head(maps), spec), features
        calls: list[tuple[nn.Module, Tensor, Tensor]] = []

        def record(layer: nn.Module, given: tuple[Tensor, ...], out: Tensor) -> None:
            # An activation may overwrite the head's output.
            calls.append((layer, given[0], out.clone() if spec.ends_in_softmax else out))

        with ExitStack() as watching:
            for head in self._heads():
                watching.enter_context(head.register_forward_hook(record))
            if spec.activation or spec.embedding == "product":
                watching.enter_context(functions)
            logits = as_rows(select_logits(self.body(images), spec.logits_at))
        if spec.embedding == "output":
            return logits[:, :0], logits
        if spec.ends_in_softmax:
            logits = as_rows(calls[-1][2])
        elif functions.activation and spec.activation:
            logits = as_rows(functions.activation[1])
        if functions.product and spec.embedding == "product":
            features = functions.product[0]
        elif spec.embedding == "mean":
            features = torch.stack([mean_pool(layer, given) for layer, given, _ in calls]).mean(0)
        elif spec.embedding == "joined":
            features = torch.cat([mean_pool(layer, given) for layer, given, _ in calls], 1)
        else:
            features = calls[-1][1].flatten(1) if calls else logits[:, :0]
        return _class_columns(logits, spec), features

    def _heads(self) -> list[nn.Module]:
        names = [] if self.spec.embedding == "product" else [self.spec.head, self.spec.second_head]
        return [self.body.get_submodule(name) for name in names if name is not None]

    def head_weights(self) -> tuple[Tensor, Tensor] | None:
        """The w and b for which logits = features · wᵀ + b, if there are such."""
        if not self.spec.head_gives_logits:
            return None
        with torch.no_grad():
            weights, biases = zip(*map(_affine_map, self._heads()), strict=True)
        if self.spec.embedding == "joined":
            weight = torch.cat(weights, 1) / len(weights)
        else:
            weight = torch.stack(weights).mean(0)
        return class_rows(weight, torch.stack(biases).mean(0), self.spec)


def _affine_map(head: Any) -> tuple[Tensor, Tensor]:
    if isinstance(head, nn.Linear):
        # A normalised weight is set only by a call.
        head(head.weight.new_zeros(1, head.in_features))
    if isinstance(head, nn.Linear | nn.Conv2d):
        bias = torch.zeros(len(head.weight)) if head.bias is None else head.bias
        return head.weight.detach().flatten(1).float(), bias.detach().float()
    # Such as BatchNorm and a linear layer in one: its columns are its answers to unit vectors.
    width = next(each for each in head.modules() if isinstance(each, nn.Linear)).in_features
    answers = copy_of(head).double()(torch.eye(width + 1, width, dtype=torch.float64))
    return (answers[:-1] - answers[-1]).T.float().contiguous(), answers[-1].float()


def _class_columns(logits: Tensor, spec: NetworkSpec) -> Tensor:
    if spec.one_logit:
        # Half to each class, so that scores of the logits' size treat the two alike.
        logits = torch.cat([-logits / 2, logits / 2], 1)
    return logits if spec.keep is None else logits[:, list(spec.keep)]


def class_rows(weight: Tensor, bias: Tensor, spec: NetworkSpec) -> tuple[Tensor, Tensor]:
    """A head's weights, with one row for each class of the run."""
    return _class_columns(weight.T, spec).T.contiguous(), _class_columns(bias[None], spec)[0]


def probe_images(preprocess: Preprocess, count: int = 2) -> Tensor:
    """Seeded, smooth images to try a network on."""
    channels, generator = 1 if preprocess.grey else 3, torch.Generator().manual_seed(0)
    coarse = torch.randn(count, channels, 8, 8, generator=generator)
    return nn.functional.interpolate(coarse, preprocess.shape, mode="bilinear")


def probe_outputs(body: nn.Module, spec: NetworkSpec) -> tuple[float, ...]:
    """A few logits and features of fixed images, by which to know a network again.

    The store keeps these values, so the images follow from a formula that must not change.
    """
    channels = 1 if spec.preprocess.grey else 3
    steps = torch.arange(2 * channels * 64, dtype=torch.float64).reshape(2, channels, 8, 8)
    coarse = steps.square().sin() * torch.tensor([1.0, 3.0]).view(2, 1, 1, 1)
    images = nn.functional.interpolate(coarse.float(), spec.preprocess.shape, mode="bilinear")
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        logits, features = Network(body, spec)(images)
    values = torch.cat([logits[:, :8], features[:, :4]], 1).nan_to_num(0, 0, 0)
    return tuple(float(f"{each:.6g}") for each in values.flatten().tolist())


def is_close(one: Any, other: Any, tolerance: float = 1e-3) -> bool:
    """Whether two arrays are the same, to a share of their largest finite value."""
    one, other = torch.as_tensor(one).double(), torch.as_tensor(other).double()
    if one.shape != other.shape or not one.numel():
        return bool(one.shape == other.shape)
    largest = float(other.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, 0, tolerance * largest)


def takes_grey(body: nn.Module) -> bool:
    """Whether the network's first convolution has one input channel."""
    first = next((each for each in body.modules() if isinstance(each, nn.Conv2d)), None)
    return first is not None and first.in_channels == 1


def takes_channels_last(body: nn.Module, preprocess: Preprocess) -> bool:
    """Whether the network gives the same outputs in that layout, as tried on a copy.

    One that flattens with `view` fails in it, and native code may misread such an input.
    """
    images = probe_images(preprocess)
    try:
        trial = copy.deepcopy(body).eval()
        with torch.no_grad():
            expected = trial(images.clone())
            nn.utils.convert_conv2d_weight_memory_format(trial, torch.channels_last)
            found = trial(images.contiguous(memory_format=torch.channels_last))
    except Exception:  # the user's own __deepcopy__ and forward may raise anything
        return False
    pairs = zip(named_tensors(found), named_tensors(expected), strict=True)
    return all(is_close(ours, theirs) for (_, ours), (_, theirs) in pairs)


def normalised_kind(rows: Tensor) -> str | None:
    """What the rows are, if all are probabilities or their logs instead of logits."""
    rows = rows.double()
    # Loosely, since they may be in percent, rounded for printing, or computed in bfloat16.
    for whole, slack in ((1, 0.05), (100, 0.5)):
        within = bool(((rows >= 0) & (rows <= 1.01 * whole)).all())
        if within and float((rows.sum(-1) - whole).abs().mean()) < slack:
            return "probabilities"
    return "log-probabilities" if bool((rows.logsumexp(-1).abs() < 0.02).all()) else None
