"""What makes several members of one network: a fixed view of the image, or fixed dropout masks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline.models.spec import Masks, NetworkSpec, View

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


def variation_of(spec: NetworkSpec) -> Variation | None:
    """How a member differs from the network whose weights it has, if it does."""
    if spec.masks:
        return FixedMasks(spec.masks)
    return FixedView(spec.view, spec.preprocess.shape) if spec.view else None
