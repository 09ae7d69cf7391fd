"""Find a network's logits, head and features by running it on a few test images.

`inspect_network` traces one forward pass, finds the head behind each output, chooses the output
that holds the logits, and verifies the result against the network.
"""

import pickle
import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.models.network import (
    FunctionRecorder,
    Keys,
    Network,
    as_rows,
    is_close,
    mean_pool,
    named_tensors,
    normalised_kind,
    probe_images,
    select_logits,
)
from pipeline.models.spec import NetworkSpec
from store.errors import UserError, listed, unknown
from store.wording import NAME, RUN, SOURCE, Placeholder, command, option

_RANDOM = ("rand", "randn", "rand_like", "randn_like", "bernoulli", "bernoulli_", "normal_")


_TOLERANCE = 1e-4
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=1),
    "log_softmax": partial(torch.log_softmax, dim=1),
    "sigmoid": torch.sigmoid,
}
_AFFINE = (nn.Linear, nn.BatchNorm1d, nn.Dropout, nn.Identity)


_IMAGES = 3
_RANDOM_TRIALS = 32
"""Passes to compare if a network draws random numbers, which may change outputs only rarely."""
_HEAD_NAMES = re.compile(r"(^|\.)(fc|heads?|classifier|linear|last_linear)(\.\d+)?$")


class InputError(UserError):
    """The network fails on images of the given size or number of channels."""


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_network`."""

    spec: NetworkSpec
    classes: int
    width: int
    """The number of features, or 0 if there are none."""
    bypassed: str | None = None
    """The final activation, if any. Its input is used as the logits."""
    notes: tuple[str, ...] = ()
    """Messages that explain the choices made for an unusual head."""
    warnings: tuple[str, ...] = ()
    """Messages about signs that the weights are untrained."""


def inspect_network(
    body: nn.Module,
    spec: NetworkSpec,
    what: str,
    *,
    classes: int | None = None,
    logits: str | None = None,
    headless: bool = False,
) -> Inspection:
    """Run a network on test images, and fill in its spec's head, logits and features.

    Args:
        body: The network. It is put in eval mode.
        spec: Its preprocessing, and the head and the outputs if the user named them.
        what: Its name in messages.
        classes: The number of classes, if known, which helps to tell several outputs apart.
        logits: The key or the position of the logits in the output, such as `1` or `out.cls`.
        headless: Accept a backbone, whose output is then the embedding.
    """
    layers = [name for name, _ in body.named_modules() if name]
    if spec.head is not None and spec.head not in layers:
        raise unknown(f"layer of {spec.arch}", spec.head, layers[::-1])
    images = probe_images(spec.preprocess, _IMAGES + 1)
    trace = _trace_or_explain(body, images[:_IMAGES], spec, what)
    if spec.head is not None and all(call.name != spec.head for call in trace.calls):
        raise UserError(f"{spec.head} of {what} doesn't get the images. Correct {option('head')}.")
    outputs = _candidate_outputs(trace, what)
    heads = {keys: _find_head(body, trace, rows, spec.head) for keys, rows in outputs.items()}
    keys = _choose_logits(outputs, heads, None if spec.keep else classes, logits, what)
    rows, head = outputs[keys], heads[keys]
    if rows.isnan().any() or rows.isposinf().any():
        raise UserError(f"{what} gives NaN or infinite logits, so it has diverged. Leave it out.")
    is_usual = select_logits(trace.output) is select_logits(trace.output, keys)
    spec = spec.model_copy(update={"logits_at": None if is_usual else keys})
    is_backbone = _is_backbone(body, trace, rows, head, select_logits(trace.output, keys))
    # If no layer produced this output, it is an embedding, unless the user says otherwise.
    is_stated = classes == max(2, rows.shape[1]) or logits or spec.keep
    is_doubtful = not is_backbone and head.name is None and bool(trace.calls) and not is_stated
    if is_backbone or is_doubtful:
        if not headless:
            raise _no_head_error(spec, what, rows.shape[1], is_doubtful)
        spec = spec.model_copy(update={"head": None, "embedding": "output"})
        return Inspection(spec, 0, rows.shape[1])
    exact = head.bypassed or head.spec_fields.get("head_gives_logits")
    if not exact and rows.shape[1] > 1 and (kind := normalised_kind(rows)):
        raise UserError(f"{what} returns {kind}, not logits. Remove its final softmax.")
    if (
        not exact
        and (head.name is None or head.nonlinear)
        and _stays_in_unit_range(body, spec, images)
    ):
        raise UserError(f"{what} returns values from 0 to 1, not logits. Remove its final sigmoid.")
    count = max(2, rows.shape[1])
    if spec.keep and max(spec.keep) >= count:
        raise UserError(f"{what} has {count} outputs, counted from 0. Correct {option('outputs')}.")
    spec = spec.model_copy(update=head.spec_fields | {"one_logit": rows.shape[1] == 1})
    spec, width, warnings = _verify_spec(body, spec, images, trace, what)
    notes = _head_notes(head, width, what)
    if spec.varies:
        notes += (f"{what} can be expanded by dropout, but not scored, since {spec.varies}.",)
    return Inspection(spec, len(spec.keep or range(count)), width, head.bypassed, notes, warnings)


def nondeterminism_error(what: str, cause: str) -> UserError:
    """Return the error for a network whose outputs are random or batch-dependent."""
    remedy = "Make it deterministic in eval mode, and give it again."
    if "dropout" in cause:
        remedy = (
            "Call dropout with training=self.training, and give it again. For Monte Carlo "
            f"dropout, `expand` a run of it with {option('by', 'dropout')}."
        )
    return UserError(f"{what} gives one image varying scores, since {cause}. {remedy}")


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
class _Trace:
    """The record of one forward pass."""

    output: Any
    calls: list[_LayerCall]
    """In the order in which they returned."""
    functions: _TraceRecorder

    def tensors(self) -> Iterator[tuple[Keys, Tensor]]:
        """Yield each tensor in the output, with its path of keys."""
        return named_tensors(self.output)


def _trace_or_explain(body: nn.Module, images: Tensor, spec: NetworkSpec, what: str) -> _Trace:
    body.eval()
    try:
        return _trace(body, images, spec.head)
    except Exception as error:  # the user's own forward may raise anything
        raise InputError(
            f"{what} cannot take images of {spec.preprocess.size_text} px: "
            f"{str(error).strip().rstrip('.') or type(error).__name__}. Give its "
            f"{option('size')}, as one side or as HEIGHTxWIDTH."
        ) from error


def _trace(body: nn.Module, images: Tensor, head: str | None = None) -> _Trace:
    """Run a network, recording calls of `head`, Linear, Conv2d and any layer with 2-D input."""
    calls: list[_LayerCall] = []
    functions = _TraceRecorder()

    def begin(name: str, _layer: nn.Module, _given: Any) -> None:
        functions.layers.append(name)

    def end(name: str, layer: nn.Module, given: tuple[Any, ...], out: Any) -> None:
        functions.layers.pop()
        first = given[0] if given else None
        if not all(_has_rows(each, len(images)) for each in (first, out)) or first.ndim < 2:  # type: ignore[union-attr]
            return
        assert first is not None
        if first.ndim == 2 or name == head or isinstance(layer, nn.Linear | nn.Conv2d):
            calls.append(_layer_call(name, layer, first, out))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in body.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(partial(begin, name)))
                hooks.enter_context(layer.register_forward_hook(partial(end, name)))
        with functions:
            output = body(images.clone())
    return _Trace(output, calls, functions)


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


@dataclass(frozen=True)
class _Head:
    """The head that produces one output of a network, as far as it could be found."""

    spec_fields: dict[str, Any] = field(default_factory=dict)
    """The fields of `NetworkSpec` that describe it."""
    bypassed: str | None = None
    """The final activation, if any. Its input is used as the logits."""
    guessed: bool = False
    nonlinear: bool = False
    """The logits are a monotone function of the head's output, but not a linear one."""
    input_width: int | None = None
    """The number of features that go into the head."""

    @property
    def name(self) -> str | None:
        return self.spec_fields.get("head")


def _find_head(body: nn.Module, trace: _Trace, rows: Tensor, named: str | None) -> _Head:
    """Find the head that produces `rows`. If a layer is `named`, its input is the features."""
    layers = _linear_calls(body, trace)
    found = _linear_head(layers, rows)
    activation = trace.functions.activation
    if found is None and activation and is_close(as_rows(activation[2]), rows, _TOLERANCE):
        kind, rows = activation[0], as_rows(activation[1])
        found = _linear_head(layers, rows) or _nonlinear_head(body, trace, layers, rows)
        found = replace(found, spec_fields=found.spec_fields | {"activation": kind}, bypassed=kind)
    if found is None and _has_timm_interface(body) and _is_timm_multihead(body) and named is None:
        found = _Head({"head": "forward_head", "embedding": "timm"})
    found = found or _nonlinear_head(body, trace, layers, rows)
    if named is None or named == found.name:
        widths = {call.name: call.given.shape[1] for call in trace.calls}
        guessed = found.guessed and named is None
        return replace(found, guessed=guessed, input_width=widths.get(found.name or ""))
    call = next(each for each in reversed(trace.calls) if each.name == named)
    spec_fields = {"head": named, "embedding": "mean" if call.averaged else "input"}
    return _Head(spec_fields | {"activation": found.bypassed}, found.bypassed)


def _linear_calls(body: Any, trace: _Trace) -> list[_LayerCall]:
    """Return the calls that could be a linear head, including timm's multi-layer heads."""
    named = body.get_classifier() if _has_timm_interface(body) else ()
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


def _has_timm_interface(body: nn.Module) -> bool:
    return hasattr(body, "get_classifier") and hasattr(body, "pretrained_cfg")


def _is_timm_multihead(body: Any) -> bool:
    """Whether it is one of timm's own networks that combine several classifiers."""
    has_several = isinstance(body.get_classifier(), tuple | nn.ModuleList)
    return type(body).__module__.startswith("timm.") and bool(body.num_classes) and has_several


def _is_affine(layer: nn.Module) -> bool:
    leaves = [each for each in layer.modules() if not list(each.children())]
    linears = sum(isinstance(each, nn.Linear) for each in leaves)
    is_distilled = linears == 2 and hasattr(layer, "head_dist")
    return (linears == 1 or is_distilled) and all(isinstance(each, _AFFINE) for each in leaves)


def _linear_head(layers: list[_LayerCall], rows: Tensor) -> _Head | None:
    """Find a layer whose output equals `rows`: directly, averaged or after an activation."""
    fitting = [call for call in reversed(layers) if call.result.shape == rows.shape]
    for call in fitting:
        if is_close(call.result, rows, _TOLERANCE):
            embedding = "mean" if call.averaged else "input"
            return _Head({"head": call.name, "embedding": embedding, "head_gives_logits": True})
    for call in fitting:
        for kind, activation in _ACTIVATIONS.items():
            if not call.averaged and is_close(activation(call.result), rows, _TOLERANCE):
                spec_fields = {
                    "head": call.name,
                    "head_gives_logits": True,
                    "ends_in_softmax": True,
                }
                return _Head(spec_fields, kind)
    # The two heads of a distilled network, or one head on several views of the image.
    last_two = list(dict.fromkeys(call.name for call in fitting))[:2]
    for names in (last_two[:1], last_two[::-1]):
        calls = [call for call in fitting if call.name in names]
        if len(calls) < 2:
            continue
        if is_close(torch.stack([call.result for call in calls]).mean(0), rows, _TOLERANCE):
            heads = dict(zip(("head", "second_head"), names, strict=False))
            embedding = "mean" if len({call.given.shape for call in calls}) == 1 else "joined"
            return _Head(heads | {"embedding": embedding, "head_gives_logits": True})
    return None


def _nonlinear_head(
    body: nn.Module, trace: _Trace, layers: list[_LayerCall], rows: Tensor
) -> _Head:
    """Find a head whose output is transformed afterwards, or which is a bare matrix product."""
    last = layers[-1] if layers and layers[-1].result.shape == rows.shape else None
    if last and not last.averaged and _is_monotone(last.result, rows):
        return _Head({"head": last.name}, nonlinear=not _is_proportional(last.result, rows))
    for call in trace.calls:
        is_last_step = call.result.shape == rows.shape and _is_monotone(call.result, rows)
        if is_last_step and _class_matrix_name(call.layer, call.given, rows, recurse=False):
            return _Head({"head": call.name})
    if product := trace.functions.product:
        vector, result = product
        matrix = _class_matrix_name(body, vector, rows, recurse=True)
        inside_a_layer = any(torch.equal(call.result, result) for call in layers[-1:])
        if matrix and result.shape == rows.shape and not inside_a_layer:
            spec_fields = {"head": matrix, "embedding": "product"}
            return _Head(spec_fields, guessed=not _is_monotone(result, rows))
    if last and not last.averaged:
        return _Head({"head": last.name}, guessed=True)
    if last and isinstance(last.layer, nn.Conv2d) and last.layer.bias is not None:
        return _Head({"head": last.name, "embedding": "mean"}, guessed=True)
    return _Head()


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


# Choosing the logits and verifying the result


def _no_head_error(spec: NetworkSpec, what: str, width: int, is_doubtful: bool) -> UserError:
    arch = Placeholder("MODULE") if spec.arch.startswith("module:") else spec.arch
    steps, stated = spec.preprocess, {}
    if not spec.arch.startswith(("hf:", "timm:")):
        known = {"size": steps.size_text, "mean": steps.mean, "std": steps.std}
        stated = known | {name: Placeholder(name.upper()) for name in steps.unknown}
    otherwise = f" If they are logits, name their classes with {option('classes')}."
    loading = ", whose function must then load its weights" if ".py:" in spec.arch else ""
    return UserError(
        f"{what} has no classifier head: it returns an embedding of {width} values, and no "
        f"logits.{otherwise if is_doubtful else ''} Give a classifier, or train heads on this "
        f"backbone{loading}: {command('train', RUN, data=SOURCE, arch=arch, frozen=True, **stated)}"
    )


def _candidate_outputs(trace: _Trace, what: str) -> dict[Keys, Tensor]:
    """Return the output tensors that have one row of floats for each image."""
    outputs = {
        keys: as_rows(each).float()
        for keys, each in trace.tensors()
        if each.is_floating_point() and each.shape[:1] == (_IMAGES,)
        if each.numel() and each.shape[2:].numel() == 1
    }
    if not outputs:
        shapes = listed(tuple(each.shape) for _, each in trace.tensors())
        raise UserError(
            f"{what} must return logits shaped (images, classes); for {_IMAGES} images it "
            f"returned {shapes or type(trace.output).__name__}."
        )
    return outputs


def _key_text(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _choose_logits(
    outputs: dict[Keys, Tensor],
    heads: dict[Keys, _Head],
    classes: int | None,
    named: str | None,
    what: str,
) -> Keys:
    """Choose the output that holds the logits. Raise if it is ambiguous."""
    texts = {_key_text(keys): keys for keys in outputs}
    if named is not None:
        if named not in texts:
            raise unknown(f"output of {what}", named, filter(None, texts))
        return texts[named]
    widths = {keys: rows.shape[1] for keys, rows in outputs.items()}
    filters: list[Callable[[Keys], object]] = [
        lambda keys: keys[-1:] == ("logits",),
        lambda keys: classes is not None and max(2, widths[keys]) == classes,
        lambda keys: not re.search("aux|feat|emb|proj|hidden", _key_text(keys).lower()),
        lambda keys: heads[keys].name and not heads[keys].guessed,
        lambda keys: "logit" in _key_text(keys).lower(),
        # An embedding may come from a linear layer too, but then it feeds another head.
        lambda keys: all(
            heads[other].input_width != widths[keys] for other in outputs.keys() - {keys}
        ),
        lambda keys: not heads[keys].bypassed,
    ]
    remaining = list(outputs)
    for matches in filters:
        remaining = [keys for keys in remaining if matches(keys)] or remaining
    if all(torch.equal(outputs[keys], outputs[remaining[0]]) for keys in remaining[1:]):
        return remaining[0]
    shown = listed(f"{_key_text(keys)} ({widths[keys]} wide)" for keys in remaining)
    raise UserError(
        f"{what} has several outputs that may be its logits: {shown}. Have it return them alone "
        "or under the key `logits`, or name one to `register`, as in "
        f"{option('logits', _key_text(remaining[0]))}."
    )


def _is_backbone(body: nn.Module, trace: _Trace, rows: Tensor, head: _Head, output: Tensor) -> bool:
    if getattr(body, "num_classes", None) == 0 and not head.spec_fields.get("head_gives_logits"):
        return True
    removed = any(
        isinstance(call.layer, nn.Identity)
        and _HEAD_NAMES.search(call.name)
        and torch.equal(call.result, rows)
        for call in trace.calls
    )
    if head.spec_fields.get("head_gives_logits"):
        return removed and getattr(body, "num_classes", None) == 0
    return removed or (head.name is None and output.ndim > 2)


def _stays_in_unit_range(body: nn.Module, spec: NetworkSpec, images: Tensor) -> bool:
    """Whether the outputs lie from 0 to 1 even for extreme images, as a sigmoid's do."""
    with torch.no_grad():
        outputs = [select_logits(body(images * gain), spec.logits_at) for gain in (1, 1000)]
    return all(bool(((each >= 0) & (each <= 1)).all() and each.any()) for each in outputs)


def _verify_spec(
    body: nn.Module, spec: NetworkSpec, images: Tensor, trace: _Trace, what: str
) -> tuple[NetworkSpec, int, tuple[str, ...]]:
    """Check determinism and the head. Return the corrected spec, feature width and warnings."""
    network, before = Network(body, spec), _random_states()
    with torch.no_grad():
        logits, features = network(images[:_IMAGES].clone())
        for _ in range(1 if _random_states() == before else _RANDOM_TRIALS):
            # Swap the last image: if the others' outputs change, they depend on the batch.
            pairs = zip(network(images[[0, 1, _IMAGES]]), (logits, features), strict=True)
            if not all(is_close(again[:2], first[:2], 1e-5) for again, first in pairs):
                spec = spec.model_copy(update={"varies": _nondeterminism_cause(trace)})
                break
    # Dropout alone is allowed, since `expand` can give it fixed masks. Scoring refuses it.
    if spec.varies and trace.functions.nondeterministic.keys() != {"dropout"}:
        raise nondeterminism_error(what, spec.varies)
    if head := network.head_weights():
        weight, bias = head
        fits = weight.shape[1] == features.shape[1] and is_close(
            features.float() @ weight.T + bias, logits
        )
        spec = spec.model_copy(update={"head_gives_logits": fits})
    if not is_close(logits, logits[:1].expand_as(logits), 1e-6):
        return spec, features.shape[1], ()
    constant = (
        f"{what} gives the same logits for different images, so its scores will be constant or "
        "rounding noise. Check that it has its trained weights."
    )
    return spec, features.shape[1], (constant,)


def _random_states() -> bytes:
    """Return the states of the global generators of torch, NumPy and Python."""
    numpy_state = np.random.get_state()  # noqa: NPY002
    return pickle.dumps([torch.get_rng_state().numpy(), numpy_state, random.getstate()])


def _nondeterminism_cause(trace: _Trace) -> str:
    texts = {
        "dropout": "dropout stays on in eval mode, which makes it random",
        "batch_norm": "BatchNorm uses no running statistics, but those of each batch",
        "noise": "it draws random numbers even in eval mode",
    }
    causes = [
        f"{texts[kind]} (in {layer or 'its forward'})"
        for kind, layer in trace.functions.nondeterministic.items()
    ]
    return ", and ".join(causes) or "it is random, or mixes the images of a batch"


def _head_notes(head: _Head, width: int, what: str) -> tuple[str, ...]:
    name_it = option("head", NAME)
    if head.name is None:
        note = (
            f"No layer of {what} is seen to give its logits, so scores of features are left out. "
            f"{name_it} names the layer whose input is the embedding."
        )
    elif head.guessed:
        note = (
            f"The features of {what} are the {width} inputs of {head.name}, whose output is "
            f"changed before it is returned. {name_it} names another layer."
        )
    elif head.nonlinear:
        note = f"The logits of {what} are the output of {head.name} after a function such as ReLU."
    else:
        return ()
    return (note,)
