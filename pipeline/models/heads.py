"""Find the head that produces one of a network's outputs, from the trace of a forward pass.

Each kind of head has a `HeadFinder`, and `find_head` takes the first of `_FINDERS` that matches.
They compare values, not layer names, so one probe serves torchvision, transformers and users' own
networks. Only timm is asked, about the heads that are more than one layer.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.network import FunctionRecorder, as_rows, is_close, mean_pool
from pipeline.models.spec import Activation, Embedding

_TOLERANCE = 1e-4
_RANDOM = ("rand", "randn", "rand_like", "randn_like", "bernoulli", "bernoulli_", "normal_")
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=1),
    "log_softmax": partial(torch.log_softmax, dim=1),
    "sigmoid": torch.sigmoid,
}
_AFFINE = (nn.Linear, nn.BatchNorm1d, nn.Dropout, nn.Identity)
_HEAD_NAMES = re.compile(r"(^|\.)(fc|heads?|classifier|linear|last_linear)(\.\d+)?$")
_PROJECTION_NAMES = re.compile(r"(^|[._])(proj(ect(ion|or))?(_head)?|embed(ding|der)?)(\.\d+)?$")


@dataclass(frozen=True)
class Head:
    """The head that produces one output, as far as it could be found. See `NetworkSpec`."""

    name: str | None = None
    second_name: str | None = None
    embedding: Embedding = "input"
    gives_logits: bool = False
    bypassed: Activation | None = None
    """The final activation, if any. Its input is used as the logits."""
    ends_in_softmax: bool = False
    """That activation directly follows the head."""
    guessed: bool = False
    nonlinear: bool = False
    """The logits are a monotone function of the head's output, but not a linear one."""

    @property
    def is_classifier(self) -> bool:
        """Whether it was found for certain, and is not named as a projection to an embedding."""
        is_certain = self.name is not None and not (self.guessed or self.nonlinear)
        return is_certain and not _PROJECTION_NAMES.search(self.name or "")

    def spec_fields(self) -> dict[str, Any]:
        """Return the `NetworkSpec` fields that describe this head."""
        return {
            "head": self.name,
            "second_head": self.second_name,
            "embedding": self.embedding,
            "head_gives_logits": self.gives_logits,
            "ends_in_softmax": self.ends_in_softmax,
            "activation": None if self.ends_in_softmax else self.bypassed,
        }


# Tracing a forward pass


@dataclass(frozen=True)
class _LayerCall:
    """A layer's input and output in one call, with one row for each image."""

    name: str
    layer: nn.Module
    given: Tensor
    result: Tensor
    averaged: bool
    """The layer works on each pixel or token, and the rows are the means over them."""

    @property
    def embedding(self) -> Embedding:
        return "mean" if self.averaged else "input"


class _TraceRecorder(FunctionRecorder):
    """Also records operations that make the output random or dependent on the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[str] = []
        """The stack of layers that are running, outermost first."""
        self.nondeterministic: dict[str, str] = {}
        """For each kind of such operation, the first layer that uses it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, options = getattr(func, "__name__", ""), kwargs or {}
        layer = self.layers[-1] if self.layers else ""
        if "dropout" in name and options.get("training") and options.get("p"):
            self.nondeterministic.setdefault("dropout", layer)
        elif name == "batch_norm" and options.get("training"):
            self.nondeterministic.setdefault("batch_norm", layer)
        elif name in _RANDOM:
            self.nondeterministic.setdefault("noise", layer)
        return super().__torch_function__(func, types, args, kwargs)


@dataclass(frozen=True)
class Trace:
    """The record of one forward pass."""

    body: nn.Module
    output: Any
    calls: list[_LayerCall]
    """In the order in which they returned."""
    functions: _TraceRecorder

    def linear_calls(self) -> list[_LayerCall]:
        """Return the calls that could be a linear head. A compound head counts as one call."""
        compound = _timm_affine_heads(self.body)
        inside = tuple(f"{call.name}." for call in self.calls if call.layer in compound)
        return [
            call
            for call in self.calls
            if isinstance(call.layer, nn.Linear | nn.Conv2d) or call.layer in compound
            if not call.name.startswith(inside)
        ]

    def calls_shaped(self, rows: Tensor) -> list[_LayerCall]:
        """Return the `linear_calls` whose result has the shape of `rows`, last first."""
        return [call for call in reversed(self.linear_calls()) if call.result.shape == rows.shape]

    def last_call_shaped(self, rows: Tensor) -> _LayerCall | None:
        """Return the last of the `linear_calls`, if its result has the shape of `rows`."""
        last = self.linear_calls()[-1:]
        return last[0] if last and last[0].result.shape == rows.shape else None


def trace_forward(body: nn.Module, images: Tensor, head: str | None = None) -> Trace:
    """Run a network, recording calls of `head`, Linear, Conv2d and any layer with 2-D input."""
    calls: list[_LayerCall] = []
    functions = _TraceRecorder()

    def begin(name: str, _layer: nn.Module, _given: Any) -> None:
        functions.layers.append(name)

    def end(name: str, layer: nn.Module, given: tuple[Any, ...], out: Any) -> None:
        functions.layers.pop()
        first: Any = given[0] if given else None
        if not (_has_rows(first, len(images)) and _has_rows(out, len(images))) or first.ndim < 2:
            return
        if first.ndim == 2 or name == head or isinstance(layer, nn.Linear | nn.Conv2d):
            calls.append(_layer_call(name, layer, first, out))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in body.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(partial(begin, name)))
                hooks.enter_context(layer.register_forward_hook(partial(end, name)))
        with functions:
            output = body(images.clone())
    return Trace(body, output, calls, functions)


def _layer_call(name: str, layer: nn.Module, given: Tensor, out: Tensor) -> _LayerCall:
    positions = out.shape[1:-1] if isinstance(layer, nn.Linear) else out.shape[2:]
    is_map = given.ndim > 2 and not isinstance(layer, nn.Linear | nn.Conv2d)
    if given.ndim > 2 and (positions.numel() > 1 or is_map):
        return _LayerCall(
            name, layer, mean_pool(layer, given), mean_pool(layer, out).clone(), averaged=True
        )
    return _LayerCall(name, layer, given.flatten(1).clone(), as_rows(out).clone(), averaged=False)


def _has_rows(value: Any, count: int) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.ndim > 0 and len(value) == count


# Finding the head

HeadFinder = Callable[[Trace, Tensor], Head | None]
"""Given a trace and an output with one row for each image, returns the head or None."""


def find_head(trace: Trace, rows: Tensor, named: str | None = None) -> Head:
    """Find the classification head whose output is `rows`, shaped (images, outputs).

    If the user has `named` a layer, that layer's input is used as the features.
    """
    found = _first_match(_FINDERS, trace, rows)
    if named is None:
        return found
    if named == found.name:
        return replace(found, guessed=False)
    call = next(each for each in reversed(trace.calls) if each.name == named)
    return Head(named, embedding=call.embedding, bypassed=found.bypassed)


def is_backbone(trace: Trace, rows: Tensor, head: Head, output: Tensor) -> bool:
    """Whether an output, flattened as `rows`, is an embedding because the head was removed."""
    has_no_classes = getattr(trace.body, "num_classes", None) == 0
    removed = any(
        isinstance(call.layer, nn.Identity)
        and _HEAD_NAMES.search(call.name)
        and torch.equal(call.result, rows)
        for call in trace.calls
    )
    if head.gives_logits:
        return removed and has_no_classes
    return removed or has_no_classes or (head.name is None and output.ndim > 2)


def may_be_embedding(trace: Trace, rows: Tensor, head: Head) -> bool:
    """Whether an output looks more like an embedding than like logits, without proof of either."""
    if head.name is None:
        return bool(trace.calls)
    if head.bypassed:
        return False
    has_unit_norm = is_close(rows.norm(dim=1), rows.new_ones(len(rows)), _TOLERANCE)
    is_pooled_map = head.guessed and head.embedding == "mean" and not _HEAD_NAMES.search(head.name)
    return has_unit_norm or is_pooled_map or _PROJECTION_NAMES.search(head.name) is not None


def _first_match(finders: Iterable[HeadFinder], trace: Trace, rows: Tensor) -> Head:
    return next((head for find in finders if (head := find(trace, rows))), Head())


def _linear_layer(trace: Trace, rows: Tensor) -> Head | None:
    """The output of a linear layer or a convolution, perhaps averaged over positions."""
    for call in trace.calls_shaped(rows):
        if is_close(call.result, rows, _TOLERANCE):
            return Head(call.name, embedding=call.embedding, gives_logits=True)
    return None


def _activated_layer(trace: Trace, rows: Tensor) -> Head | None:
    """A linear layer directly followed by a softmax or sigmoid."""
    for call in trace.calls_shaped(rows):
        for kind, activation in _ACTIVATIONS.items():
            if not call.averaged and is_close(activation(call.result), rows, _TOLERANCE):
                return Head(call.name, gives_logits=True, bypassed=kind, ends_in_softmax=True)
    return None


def _averaged_layers(trace: Trace, rows: Tensor) -> Head | None:
    """The mean of one head on several views of the image, or of a distilled network's two heads."""
    fitting = trace.calls_shaped(rows)
    last_two = list(dict.fromkeys(call.name for call in fitting))[:2]
    for names in (last_two[:1], last_two[::-1]):
        calls = [call for call in fitting if call.name in names]
        if len(calls) < 2:
            continue
        if is_close(torch.stack([call.result for call in calls]).mean(0), rows, _TOLERANCE):
            same_width = len({call.given.shape for call in calls}) == 1
            second = names[1] if len(names) == 2 else None
            return Head(names[0], second, "mean" if same_width else "joined", gives_logits=True)
    return None


def _behind_activation(trace: Trace, rows: Tensor) -> Head | None:
    """Match a final softmax or sigmoid, and find the head that produces its input."""
    if trace.functions.activation is None:
        return None
    kind, given, result = trace.functions.activation
    if not is_close(as_rows(result), rows, _TOLERANCE):
        return None
    others = (each for each in _FINDERS if each is not _behind_activation)
    return replace(_first_match(others, trace, as_rows(given)), bypassed=kind)


def _monotone_layer(trace: Trace, rows: Tensor) -> Head | None:
    """The last linear layer, followed by a temperature or a function such as tanh."""
    last = trace.last_call_shaped(rows)
    if last and not last.averaged and _is_monotone(last.result, rows):
        return Head(last.name, nonlinear=not _is_proportional(last.result, rows))
    return None


def _class_matrix_layer(trace: Trace, rows: Tensor) -> Head | None:
    """A layer of the user's own that holds one vector for each class, such as a cosine head."""
    for call in trace.calls:
        is_last_step = call.result.shape == rows.shape and _is_monotone(call.result, rows)
        if is_last_step and _class_matrix_name(call.layer, call.given, rows, recurse=False):
            return Head(call.name)
    return None


def _matrix_product(trace: Trace, rows: Tensor) -> Head | None:
    """A product with one vector for each class, outside any layer."""
    if trace.functions.product is None:
        return None
    vector, result = trace.functions.product
    matrix = _class_matrix_name(trace.body, vector, rows, recurse=True)
    inside_a_layer = any(torch.equal(call.result, result) for call in trace.linear_calls()[-1:])
    if matrix and result.shape == rows.shape and not inside_a_layer:
        return Head(matrix, embedding="product", guessed=not _is_monotone(result, rows))
    return None


def _last_layer(trace: Trace, rows: Tensor) -> Head | None:
    """A guess: the last linear layer, whose output is changed in some other way."""
    last = trace.last_call_shaped(rows)
    if last is None:
        return None
    if not last.averaged or (isinstance(last.layer, nn.Conv2d) and last.layer.bias is not None):
        return Head(last.name, embedding=last.embedding, guessed=True)
    return None


def _class_matrix_name(
    layer: nn.Module, vectors: Tensor, rows: Tensor, recurse: bool
) -> str | None:
    """Return the name of the layer's last parameter or buffer with one vector for each class."""
    sides = sorted([vectors.shape[1], rows.shape[1]])
    tensors = [*layer.named_buffers(recurse=recurse), *layer.named_parameters(recurse=recurse)]
    fitting = [name for name, each in tensors if sorted(each.shape) == sides]
    return fitting[-1] if fitting and len(vectors) == len(rows) else None


def _is_monotone(before: Tensor, after: Tensor) -> bool:
    """Whether `after` is an increasing or a decreasing function of `before`."""
    steps = after.flatten()[before.flatten().argsort()].diff()
    slack = 1e-6 * float(after.nan_to_num(0, 0, 0).abs().max())
    return bool((steps >= -slack).all()) != bool((steps <= slack).all())


def _is_proportional(before: Tensor, after: Tensor) -> bool:
    before, after = before - before.mean(), after - after.mean()
    return is_close(before * (before * after).sum() / before.square().sum(), after)


# timm's own description of its heads


def _timm_classifiers(body: Any) -> Any:
    """Return what `get_classifier` gives, or None for a network without timm's interface."""
    is_timm = hasattr(body, "get_classifier") and hasattr(body, "pretrained_cfg")
    return body.get_classifier() if is_timm else None


def _timm_affine_heads(body: nn.Module) -> list[nn.Module]:
    """Return timm's classifiers and their parents that are affine, such as BatchNorm + Linear."""
    found = _timm_classifiers(body)
    classifiers = set(found if isinstance(found, tuple) else [found])
    parents = [each for each in body.children() if set(each.children()) & classifiers]
    return [e for e in (*classifiers, *parents) if isinstance(e, nn.Module) and _is_affine(e)]


def _timm_pre_logits(trace: Trace, rows: Tensor) -> Head | None:
    """Match a timm network with several classifiers, whose features are its pre-logits."""
    has_several = isinstance(_timm_classifiers(trace.body), tuple | nn.ModuleList)
    if has_several and type(trace.body).__module__.startswith("timm.") and trace.body.num_classes:
        return Head("forward_head", embedding="timm")
    return None


def _is_affine(layer: nn.Module) -> bool:
    leaves = [each for each in layer.modules() if not list(each.children())]
    linears = sum(isinstance(each, nn.Linear) for each in leaves)
    is_distilled = linears == 2 and hasattr(layer, "head_dist")
    return (linears == 1 or is_distilled) and all(isinstance(each, _AFFINE) for each in leaves)


_FINDERS: tuple[HeadFinder, ...] = (
    _linear_layer,
    _activated_layer,
    _averaged_layers,
    _behind_activation,
    _timm_pre_logits,
    _monotone_layer,
    _class_matrix_layer,
    _matrix_product,
    _last_layer,
)
"""From the most certain to the least."""
