"""One forward pass of a network, with what its layers were given and gave."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.network import Functions, Keys, as_rows, pooled, tensors_in

_RANDOM = ("rand", "randn", "rand_like", "randn_like", "bernoulli", "bernoulli_", "normal_")


@dataclass(frozen=True)
class Call:
    """One call of a layer, with a row for each image."""

    name: str
    layer: nn.Module
    given: Tensor
    result: Tensor
    averaged: bool
    """The layer works on each pixel or token, and the rows are the means over them."""


@dataclass(frozen=True)
class Trace:
    """What a forward pass showed."""

    output: Any
    calls: list[Call]
    """In the order in which they ended."""
    functions: "_Functions"

    def tensors(self) -> Iterator[tuple[Keys, Tensor]]:
        """Every tensor in the output, with the keys that lead to it."""
        return tensors_in(self.output)


class _Functions(Functions):
    """Also notes the steps that make an image's result depend on chance or on its batch."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[str] = []
        """The layers whose forward is running, outermost first."""
        self.unsteady: dict[str, str] = {}
        """Each kind of such a step, and the first layer that takes it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, options = getattr(func, "__name__", ""), kwargs or {}
        layer = self.layers[-1] if self.layers else ""
        if "dropout" in name and options.get("training") and options.get("p"):
            self.unsteady.setdefault("dropout", layer)
        elif name == "batch_norm" and options.get("training"):
            self.unsteady.setdefault("batch_norm", layer)
        elif name in _RANDOM:
            self.unsteady.setdefault("noise", layer)
        return super().__torch_function__(func, types, args, kwargs)


def traced(body: nn.Module, images: Tensor, head: str | None = None) -> Trace:
    """Run a network. Calls on vectors are kept, and all of `head`, convolutions and linears."""
    calls: list[Call] = []
    functions = _Functions()

    def begin(name: str, _layer: nn.Module, _given: Any) -> None:
        functions.layers.append(name)

    def end(name: str, layer: nn.Module, given: tuple[Any, ...], out: Any) -> None:
        functions.layers.pop()
        first = given[0] if given else None
        if not all(_has_rows(each, len(images)) for each in (first, out)) or first.ndim < 2:  # type: ignore[union-attr]
            return
        assert first is not None
        if first.ndim == 2 or name == head or isinstance(layer, nn.Linear | nn.Conv2d):
            calls.append(_call(name, layer, first, out))

    with ExitStack() as watching, torch.no_grad():
        for name, layer in body.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                watching.enter_context(layer.register_forward_pre_hook(partial(begin, name)))
                watching.enter_context(layer.register_forward_hook(partial(end, name)))
        with functions:
            output = body(images.clone())
    return Trace(output, calls, functions)


def _call(name: str, layer: nn.Module, given: Tensor, out: Tensor) -> Call:
    positions = out.shape[1:-1] if isinstance(layer, nn.Linear) else out.shape[2:]
    is_map = given.ndim > 2 and not isinstance(layer, nn.Linear | nn.Conv2d)
    if given.ndim > 2 and (positions.numel() > 1 or is_map):
        return Call(name, layer, pooled(layer, given), pooled(layer, out).clone(), averaged=True)
    return Call(name, layer, given.flatten(1).clone(), as_rows(out).clone(), averaged=False)


def _has_rows(value: Any, count: int) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.ndim > 0 and len(value) == count
