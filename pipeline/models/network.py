"""`Network`, which maps normalised images to logits and features, and checks on its outputs."""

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

_CHANNEL_DROPOUTS = {
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "feature_dropout",
    "feature_alpha_dropout",
}
_DROPOUTS = {"dropout", "alpha_dropout", *_CHANNEL_DROPOUTS}
_SELU_FLOOR = -1.7580993408473766
"""The value that alpha dropout gives a dropped unit (Klambauer et al., 2017)."""


Keys = tuple[str | int, ...]

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "einsum", "cdist", "cosine_similarity")
_ACTIVATIONS = {
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "sigmoid": "sigmoid",
    "sigmoid_": "sigmoid",
    "special_expit": "sigmoid",
}


class Network(nn.Module):
    """Wraps a module so that it returns (logits, features). Either may have zero columns."""

    def __init__(self, body: nn.Module, spec: NetworkSpec) -> None:
        super().__init__()
        self.body, self.spec, self.variation = body, spec, _make_variation(spec)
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
            return class_columns(body.forward_head(maps), spec), features
        calls: list[tuple[nn.Module, Tensor, Tensor]] = []

        def record(layer: nn.Module, given: tuple[Tensor, ...], out: Tensor) -> None:
            # An activation may overwrite the head's output.
            calls.append((layer, given[0], out.clone() if spec.ends_in_softmax else out))

        with ExitStack() as hooks:
            for head in self._heads():
                hooks.enter_context(head.register_forward_hook(record))
            if spec.activation or spec.embedding == "product":
                hooks.enter_context(functions)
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
        return class_columns(logits, spec), features

    def _heads(self) -> list[nn.Module]:
        names = [] if self.spec.embedding == "product" else [self.spec.head, self.spec.second_head]
        return [self.body.get_submodule(name) for name in names if name is not None]

    def head_weights(self) -> tuple[Tensor, Tensor] | None:
        """Return (w, b) with logits = features · wᵀ + b, or None if the head is not affine."""
        if not self.spec.head_gives_logits:
            return None
        with torch.no_grad():
            weights, biases = zip(*map(_affine_map, self._heads()), strict=True)
        if self.spec.embedding == "joined":
            weight = torch.cat(weights, 1) / len(weights)
        else:
            weight = torch.stack(weights).mean(0)
        return class_rows(weight, torch.stack(biases).mean(0), self.spec)


class Normalise(nn.Module):
    """Converts (N, H, W, 3) pixels to channels-last NCHW inputs. Floats are not rescaled."""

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
    """Pick the logits from a network's output: by the path `at`, else `logits`, else the first."""
    if at is None:
        if isinstance(output, dict) and "logits" in output:
            return output["logits"]
        return output[0] if isinstance(output, tuple | list) else output
    for step in at:
        indexed = isinstance(step, int) or isinstance(output, Mapping)
        output = output[step] if indexed else getattr(output, str(step))
    return output


def named_tensors(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tensor]]:
    """Yield each tensor in a nested output, with its path of keys."""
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
    """Reshape to (images, values)."""
    return values[:, None] if values.ndim == 1 else values.flatten(1)


def mean_pool(layer: nn.Module, values: Tensor) -> Tensor:
    """Average a layer's input or output over its pixels or tokens."""
    if values.ndim == 2:
        return values
    if isinstance(layer, nn.Linear):
        return values.flatten(1, -2).mean(1)
    return values.flatten(2).mean(2)


def class_columns(logits: Tensor, spec: NetworkSpec) -> Tensor:
    """Map raw outputs to one column for each of the run's classes."""
    if not spec.has_logits:
        return logits[:, :0]
    if spec.one_logit:
        # Split evenly, so that scores that depend on logit magnitude treat both classes alike.
        logits = torch.cat([-logits / 2, logits / 2], 1)
    if spec.keep is None:
        return logits
    # By slices of consecutive columns: a list of indices would be copied to a GPU, which waits.
    runs = np.split(spec.keep, np.flatnonzero(np.diff(spec.keep) != 1) + 1)
    return torch.cat([logits[:, int(run[0]) : int(run[-1]) + 1] for run in runs], 1)


def class_rows(weight: Tensor, bias: Tensor, spec: NetworkSpec) -> tuple[Tensor, Tensor]:
    """Map a head's weight and bias to one row for each of the run's classes."""
    return class_columns(weight.T, spec).T.contiguous(), class_columns(bias[None], spec)[0]


def probe_images(preprocess: Preprocess, count: int = 2) -> Tensor:
    """Return seeded, smooth test images."""
    channels, generator = 1 if preprocess.grey else 3, torch.Generator().manual_seed(0)
    coarse = torch.randn(count, channels, 8, 8, generator=generator)
    return nn.functional.interpolate(coarse, preprocess.shape, mode="bilinear")


def probe_outputs(body: nn.Module, spec: NetworkSpec) -> tuple[float, ...]:
    """Return a few logits and features for fixed images, to recognise the network later.

    These values are stored, so the formula for the images must never change.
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
    """Whether two arrays are equal to within `tolerance` times the largest magnitude in `other`."""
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
    """Test on a copy whether the network gives the same outputs in channels-last layout.

    A network that flattens with `view` fails in that layout, and native code may misread it.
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
    """Return "probabilities" or "log-probabilities" if the rows look like those, else None."""
    rows = rows.double()
    # Loosely, since they may be in percent, rounded for printing, or computed in bfloat16.
    for whole, slack in ((1, 0.05), (100, 0.5)):
        within = bool(((rows >= 0) & (rows <= 1.01 * whole)).all())
        if within and float((rows.sum(-1) - whole).abs().mean()) < slack:
            return "probabilities"
    return "log-probabilities" if bool((rows.logsumexp(-1).abs() < 0.02).all()) else None


class FunctionRecorder(TorchFunctionMode):
    """Records a forward pass's last matrix product and last softmax or sigmoid.

    These may be plain function calls, which module hooks do not see.
    """

    def __init__(self) -> None:
        super().__init__()
        self.product: tuple[Tensor, Tensor] | None = None
        """The first operand (before any `normalize`) and the result of the last product."""
        self.activation: tuple[Any, Tensor, Tensor] | None = None
        """The name, input and result of the last activation."""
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


class DropoutCall(NamedTuple):
    """One call of a dropout function."""

    values: Tensor
    rate: float
    of_channels: bool
    alpha: bool


class ReplacingDropout(TorchFunctionMode):
    """Context in which `replace` is called instead of any dropout with a positive rate."""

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
        return self._replace(DropoutCall(values, rate, name in _CHANNEL_DROPOUTS, "alpha" in name))


def _affine_map(head: Any) -> tuple[Tensor, Tensor]:
    if isinstance(head, nn.Linear):
        # weight_norm computes the weight only during a call.
        head(head.weight.new_zeros(1, head.in_features))
    if isinstance(head, nn.Linear | nn.Conv2d):
        bias = torch.zeros(len(head.weight)) if head.bias is None else head.bias
        return head.weight.detach().flatten(1).float(), bias.detach().float()
    # A compound head, such as BatchNorm + Linear: recover the matrix from unit vectors.
    width = next(each for each in head.modules() if isinstance(each, nn.Linear)).in_features
    responses = copy_of(head).double()(torch.eye(width + 1, width, dtype=torch.float64))
    return (responses[:-1] - responses[-1]).T.float().contiguous(), responses[-1].float()


class _Variation(nn.Module):
    """A weightless change to the forward pass, which turns one network into another member."""

    def run(self, network: Callable[[Tensor], Result], images: Tensor) -> Result:
        raise NotImplementedError


class _FixedView(_Variation):
    """Shifts the input with reflection padding, and optionally flips it."""

    rows: Tensor
    columns: Tensor

    def __init__(self, view: View, shape: Sequence[int]) -> None:
        super().__init__()
        rows, columns = (
            _shifted_indices(shape[0], view.down),
            _shifted_indices(shape[1], view.right),
        )
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("columns", columns.flip(0) if view.mirror else columns, False)

    def run(self, network: Callable[[Tensor], Result], images: Tensor) -> Result:
        return network(images.index_select(2, self.rows).index_select(3, self.columns))


def _shifted_indices(side: int, by: int) -> Tensor:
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


class _FixedMasks(_Variation):
    """Replaces each dropout call with a fixed mask, which is the same for all images."""

    def __init__(self, masks: Masks) -> None:
        super().__init__()
        self.masks = nn.ModuleList()
        for place, site in enumerate(masks.sites):
            # Raw bits, the only stream that NumPy promises never to change.
            bits = np.random.PCG64([*masks.seed, place]).random_raw(site.shape)
            kept = torch.tensor((bits >> 11) * 2.0**-53 >= site.rate, dtype=torch.float32)
            self.masks.append(_Mask(kept, site.rate, site.alpha))

    def run(self, network: Callable[[Tensor], Result], images: Tensor) -> Result:
        unused = list(self.masks)

        def masked(call: DropoutCall) -> Any:
            if not unused:
                raise RuntimeError("The network calls dropout more often than it has masks")
            return unused.pop(0)(call.values)

        with ReplacingDropout(masked):
            result = network(images)
        if unused:
            raise RuntimeError("The network calls dropout less often than it has masks")
        return result


def _make_variation(spec: NetworkSpec) -> _Variation | None:
    """Return the fixed masks or view that the spec asks for, if any."""
    if spec.masks:
        return _FixedMasks(spec.masks)
    return _FixedView(spec.view, spec.preprocess.shape) if spec.view else None
