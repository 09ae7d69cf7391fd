"""Finding the layer that turns a network's embedding into its logits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.network import agree, as_rows
from pipeline.models.tracing import Call, Trace

_ROUNDING = 1e-4
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=1),
    "log_softmax": partial(torch.log_softmax, dim=1),
    "sigmoid": torch.sigmoid,
}
_AFFINE = (nn.Linear, nn.BatchNorm1d, nn.Dropout, nn.Identity)


@dataclass(frozen=True)
class FoundHead:
    """What is known of how one output of a network comes about."""

    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of the network's spec."""
    bypassed: str | None = None
    """The final activation, whose input counts as the logits."""
    guessed: bool = False
    bent: bool = False
    """The logits are no multiple of the head's output, but rise and fall with it."""
    reads: int | None = None
    """The width of the head's input."""

    @property
    def name(self) -> str | None:
        return self.facts.get("head")


def find_head(body: nn.Module, trace: Trace, rows: Tensor, named: str | None) -> FoundHead:
    """The head behind the output `rows`. With `named`, that layer's input is the embedding."""
    layers = _linear_calls(body, trace)
    found = _linear_head(layers, rows)
    activation = trace.functions.activation
    if found is None and activation and agree(as_rows(activation[2]), rows, _ROUNDING):
        kind, rows = activation[0], as_rows(activation[1])
        found = _linear_head(layers, rows) or _other_head(body, trace, layers, rows)
        found = replace(found, facts=found.facts | {"activation": kind}, bypassed=kind)
    if found is None and _offers_classifier(body) and _is_timms_own(body) and named is None:
        found = FoundHead({"head": "forward_head", "embedding": "timm"})
    found = found or _other_head(body, trace, layers, rows)
    if named is None or named == found.name:
        widths = {call.name: call.given.shape[1] for call in trace.calls}
        guessed = found.guessed and named is None
        return replace(found, guessed=guessed, reads=widths.get(found.name or ""))
    call = next(each for each in reversed(trace.calls) if each.name == named)
    facts = {"head": named, "embedding": "mean" if call.averaged else "input"}
    return FoundHead(facts | {"activation": found.bypassed}, found.bypassed)


def _linear_calls(body: Any, trace: Trace) -> list[Call]:
    """The calls that may be a linear head's. timm's networks name a head of several layers."""
    named = body.get_classifier() if _offers_classifier(body) else ()
    named = named if isinstance(named, tuple) else (named,)
    named += tuple(each for each in body.children() if set(each.children()) & set(named))
    whole = [
        call
        for call in trace.calls
        if any(call.layer is each for each in named)
        if _is_affine(call.layer)
    ]
    inside = tuple(f"{call.name}." for call in whole)
    return [
        call
        for call in trace.calls
        if isinstance(call.layer, nn.Linear | nn.Conv2d) or any(call is each for each in whole)
        if not call.name.startswith(inside)
    ]


def _offers_classifier(body: nn.Module) -> bool:
    return hasattr(body, "get_classifier") and hasattr(body, "pretrained_cfg")


def _is_timms_own(body: Any) -> bool:
    """Whether it is one of timm's own networks that combine several classifiers."""
    has_several = isinstance(body.get_classifier(), tuple | nn.ModuleList)
    return type(body).__module__.startswith("timm.") and bool(body.num_classes) and has_several


def _is_affine(layer: nn.Module) -> bool:
    leaves = [each for each in layer.modules() if not list(each.children())]
    linears = sum(isinstance(each, nn.Linear) for each in leaves)
    is_distilled = linears == 2 and hasattr(layer, "head_dist")
    return (linears == 1 or is_distilled) and all(isinstance(each, _AFFINE) for each in leaves)


def _linear_head(layers: list[Call], rows: Tensor) -> FoundHead | None:
    """A layer whose output the rows are: as it is, averaged, or through an activation."""
    fitting = [call for call in reversed(layers) if call.result.shape == rows.shape]
    for call in fitting:
        if agree(call.result, rows, _ROUNDING):
            embedding = "mean" if call.averaged else "input"
            return FoundHead({"head": call.name, "embedding": embedding, "head_gives_logits": True})
    for call in fitting:
        for kind, activation in _ACTIVATIONS.items():
            if not call.averaged and agree(activation(call.result), rows, _ROUNDING):
                facts = {"head": call.name, "head_gives_logits": True, "ends_in_softmax": True}
                return FoundHead(facts, kind)
    # The two heads of a distilled network, or one head on several views of the image.
    last_two = list(dict.fromkeys(call.name for call in fitting))[:2]
    for names in (last_two[:1], last_two[::-1]):
        calls = [call for call in fitting if call.name in names]
        if len(calls) < 2:
            continue
        if agree(torch.stack([call.result for call in calls]).mean(0), rows, _ROUNDING):
            heads = dict(zip(("head", "second_head"), names, strict=False))
            embedding = "mean" if len({call.given.shape for call in calls}) == 1 else "joined"
            return FoundHead(heads | {"embedding": embedding, "head_gives_logits": True})
    return None


def _other_head(body: nn.Module, trace: Trace, layers: list[Call], rows: Tensor) -> FoundHead:
    """A head whose output is scaled or bent afterwards, or that is no layer of torch's."""
    last = layers[-1] if layers and layers[-1].result.shape == rows.shape else None
    if last and not last.averaged and _monotone(last.result, rows):
        return FoundHead({"head": last.name}, bent=not _proportional(last.result, rows))
    for call in trace.calls:
        is_last_step = call.result.shape == rows.shape and _monotone(call.result, rows)
        if is_last_step and _matrix_of(call.layer, call.given, rows, recurse=False):
            return FoundHead({"head": call.name})
    if product := trace.functions.product:
        vector, result = product
        matrix = _matrix_of(body, vector, rows, recurse=True)
        inside_a_layer = any(torch.equal(call.result, result) for call in layers[-1:])
        if matrix and result.shape == rows.shape and not inside_a_layer:
            facts = {"head": matrix, "embedding": "product"}
            return FoundHead(facts, guessed=not _monotone(result, rows))
    if last and not last.averaged:
        return FoundHead({"head": last.name}, guessed=True)
    if last and isinstance(last.layer, nn.Conv2d) and last.layer.bias is not None:
        return FoundHead({"head": last.name, "embedding": "mean"}, guessed=True)
    return FoundHead()


def _matrix_of(layer: nn.Module, vectors: Tensor, rows: Tensor, recurse: bool) -> str | None:
    """The name of a layer's last tensor that has a vector for each class."""
    sides = sorted([vectors.shape[1], rows.shape[1]])
    tensors = [*layer.named_buffers(recurse=recurse), *layer.named_parameters(recurse=recurse)]
    fitting = [name for name, each in tensors if sorted(each.shape) == sides]
    return fitting[-1] if fitting and len(vectors) == len(rows) else None


def _monotone(before: Tensor, after: Tensor) -> bool:
    """Whether `after` only rises with `before`, or only falls, as with a distance."""
    steps = after.flatten()[before.flatten().argsort()].diff()
    slack = 1e-6 * float(after.nan_to_num(0, 0, 0).abs().max())
    return bool((steps >= -slack).all()) != bool((steps <= slack).all())


def _proportional(before: Tensor, after: Tensor) -> bool:
    before, after = before - before.mean(), after - after.mean()
    return agree(before * (before * after).sum() / before.square().sum(), after)
