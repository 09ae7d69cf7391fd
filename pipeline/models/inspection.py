"""One forward pass of a network, with what its layers were given and gave."""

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
        return named_tensors(self.output)


class _Functions(FunctionRecorder):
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
        return Call(
            name, layer, mean_pool(layer, given), mean_pool(layer, out).clone(), averaged=True
        )
    return Call(name, layer, given.flatten(1).clone(), as_rows(out).clone(), averaged=False)


def _has_rows(value: Any, count: int) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.ndim > 0 and len(value) == count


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
    if found is None and activation and is_close(as_rows(activation[2]), rows, _ROUNDING):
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
        if is_close(call.result, rows, _ROUNDING):
            embedding = "mean" if call.averaged else "input"
            return FoundHead({"head": call.name, "embedding": embedding, "head_gives_logits": True})
    for call in fitting:
        for kind, activation in _ACTIVATIONS.items():
            if not call.averaged and is_close(activation(call.result), rows, _ROUNDING):
                facts = {"head": call.name, "head_gives_logits": True, "ends_in_softmax": True}
                return FoundHead(facts, kind)
    # The two heads of a distilled network, or one head on several views of the image.
    last_two = list(dict.fromkeys(call.name for call in fitting))[:2]
    for names in (last_two[:1], last_two[::-1]):
        calls = [call for call in fitting if call.name in names]
        if len(calls) < 2:
            continue
        if is_close(torch.stack([call.result for call in calls]).mean(0), rows, _ROUNDING):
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
    return is_close(before * (before * after).sum() / before.square().sum(), after)


_IMAGES = 3
_RANDOM_TRIALS = 32
"""Passes of a network that draws random numbers, which need not change every output."""
_HEAD_NAMES = re.compile(r"(^|\.)(fc|heads?|classifier|linear|last_linear)(\.\d+)?$")


class InputError(UserError):
    """A network fails on images of the size or the channels that it was given."""


class NoHeadError(UserError):
    """A network is a backbone: it returns an embedding, and no logits."""


@dataclass(frozen=True)
class Inspection:
    """What trying a network showed."""

    spec: NetworkSpec
    classes: int
    width: int
    """The embedding's, or 0 where there is none."""
    bypassed: str | None = None
    """The final activation, whose input counts as the logits."""
    notes: tuple[str, ...] = ()
    """What was chosen for a network with an unusual head."""
    doubts: tuple[str, ...] = ()
    """Signs that its weights are untrained, to warn of."""


def inspect_network(
    body: nn.Module,
    spec: NetworkSpec,
    what: str,
    *,
    classes: int | None = None,
    logits: str | None = None,
    headless: bool = False,
) -> Inspection:
    """Try a network, and fill in its spec.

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
    trace = _trial(body, images[:_IMAGES], spec, what)
    if spec.head is not None and all(call.name != spec.head for call in trace.calls):
        raise UserError(f"{spec.head} of {what} doesn't get the images. Mend {option('head')}.")
    outputs = _outputs(trace, what)
    heads = {keys: find_head(body, trace, rows, spec.head) for keys, rows in outputs.items()}
    keys = _choose(outputs, heads, None if spec.keep else classes, logits, what)
    rows, head = outputs[keys], heads[keys]
    if rows.isnan().any() or rows.isposinf().any():
        raise UserError(f"{what} gives NaN or infinite logits, so it has diverged. Leave it out.")
    is_usual = select_logits(trace.output) is select_logits(trace.output, keys)
    spec = spec.model_copy(update={"logits_at": None if is_usual else keys})
    is_backbone = _is_backbone(body, trace, rows, head, select_logits(trace.output, keys))
    # Layers ran, and none gave this output: an embedding, unless the user counts it as classes.
    is_stated = classes == max(2, rows.shape[1]) or logits or spec.keep
    is_doubtful = not is_backbone and head.name is None and bool(trace.calls) and not is_stated
    if is_backbone or is_doubtful:
        if not headless:
            raise _no_head(spec, what, rows.shape[1], is_doubtful)
        spec = spec.model_copy(update={"head": None, "embedding": "output"})
        return Inspection(spec, 0, rows.shape[1])
    exact = head.bypassed or head.facts.get("head_gives_logits")
    if not exact and rows.shape[1] > 1 and (kind := normalised_kind(rows)):
        raise UserError(f"{what} returns {kind}, not logits. Remove its final softmax.")
    if not exact and (head.name is None or head.bent) and _stays_in_unit_range(body, spec, images):
        raise UserError(f"{what} returns values from 0 to 1, not logits. Remove its final sigmoid.")
    count = max(2, rows.shape[1])
    if spec.keep and max(spec.keep) >= count:
        raise UserError(f"{what} has {count} outputs, counted from 0. Mend {option('outputs')}.")
    spec = spec.model_copy(update=head.facts | {"one_logit": rows.shape[1] == 1})
    spec, width, doubts = _confirmed(body, spec, images, trace, what)
    notes = _notes(head, width, what)
    if spec.varies:
        notes += (f"{what} can be expanded by dropout, but not scored, since {spec.varies}.",)
    return Inspection(spec, len(spec.keep or range(count)), width, head.bypassed, notes, doubts)


def nondeterminism_error(what: str, cause: str) -> UserError:
    """The error for a network whose scores would depend on chance or on the batch."""
    remedy = "Make it deterministic in eval mode, and give it again."
    if "dropout" in cause:
        remedy = (
            "Call dropout with training=self.training, and give it again. For Monte Carlo "
            f"dropout, `expand` a run of it with {option('by', 'dropout')}."
        )
    return UserError(f"{what} gives one image varying scores, since {cause}. {remedy}")


def _no_head(spec: NetworkSpec, what: str, width: int, is_doubtful: bool) -> NoHeadError:
    arch = Placeholder("MODULE") if spec.arch.startswith("module:") else spec.arch
    steps, stated = spec.preprocess, {}
    if not spec.arch.startswith(("hf:", "timm:")):
        known = {"size": steps.size_text, "mean": steps.mean, "std": steps.std}
        stated = known | {name: Placeholder(name.upper()) for name in steps.unknown}
    otherwise = f" If they are logits, name their classes with {option('classes')}."
    loading = ", whose function must then load its weights" if ".py:" in spec.arch else ""
    return NoHeadError(
        f"{what} has no classifier head: it returns an embedding of {width} values, and no "
        f"logits.{otherwise if is_doubtful else ''} Give a classifier, or train heads on this "
        f"backbone{loading}: {command('train', RUN, data=SOURCE, arch=arch, frozen=True, **stated)}"
    )


def _trial(body: nn.Module, images: Tensor, spec: NetworkSpec, what: str) -> Trace:
    body.eval()
    try:
        return traced(body, images, spec.head)
    except Exception as error:  # the user's own forward may raise anything
        raise InputError(
            f"{what} cannot take images of {spec.preprocess.size_text} px: "
            f"{str(error).strip().rstrip('.') or type(error).__name__}. Give its "
            f"{option('size')}, as one side or as HEIGHTxWIDTH."
        ) from error


def _outputs(trace: Trace, what: str) -> dict[Keys, Tensor]:
    """The tensors of the output that have a row of numbers for each image."""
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


def _choose(
    outputs: dict[Keys, Tensor],
    heads: dict[Keys, FoundHead],
    classes: int | None,
    named: str | None,
    what: str,
) -> Keys:
    """The output that is the logits. Where several may be, the user has to name one."""
    texts = {_key_text(keys): keys for keys in outputs}
    if named is not None:
        if named not in texts:
            raise unknown(f"output of {what}", named, filter(None, texts))
        return texts[named]
    widths = {keys: rows.shape[1] for keys, rows in outputs.items()}
    signs: list[Callable[[Keys], object]] = [
        lambda keys: keys[-1:] == ("logits",),
        lambda keys: classes is not None and max(2, widths[keys]) == classes,
        lambda keys: not re.search("aux|feat|emb|proj|hidden", _key_text(keys).lower()),
        lambda keys: heads[keys].name and not heads[keys].guessed,
        lambda keys: "logit" in _key_text(keys).lower(),
        # An embedding may be a linear layer's output too, but then it goes into another.
        lambda keys: all(heads[other].reads != widths[keys] for other in outputs.keys() - {keys}),
        lambda keys: not heads[keys].bypassed,
    ]
    left = list(outputs)
    for sign in signs:
        left = [keys for keys in left if sign(keys)] or left
    if all(torch.equal(outputs[keys], outputs[left[0]]) for keys in left[1:]):
        return left[0]
    shown = listed(f"{_key_text(keys)} ({widths[keys]} wide)" for keys in left)
    raise UserError(
        f"{what} has several outputs that may be its logits: {shown}. Have it return them alone "
        "or under the key `logits`, or name one to `register`, as in "
        f"{option('logits', _key_text(left[0]))}."
    )


def _is_backbone(
    body: nn.Module, trace: Trace, rows: Tensor, head: FoundHead, output: Tensor
) -> bool:
    if getattr(body, "num_classes", None) == 0 and not head.facts.get("head_gives_logits"):
        return True
    removed = any(
        isinstance(call.layer, nn.Identity)
        and _HEAD_NAMES.search(call.name)
        and torch.equal(call.result, rows)
        for call in trace.calls
    )
    if head.facts.get("head_gives_logits"):
        return removed and getattr(body, "num_classes", None) == 0
    return removed or (head.name is None and output.ndim > 2)


def _stays_in_unit_range(body: nn.Module, spec: NetworkSpec, images: Tensor) -> bool:
    """Whether the outputs lie from 0 to 1 even for extreme images, as a sigmoid's do."""
    with torch.no_grad():
        outputs = [select_logits(body(images * gain), spec.logits_at) for gain in (1, 1000)]
    return all(bool(((each >= 0) & (each <= 1)).all() and each.any()) for each in outputs)


def _confirmed(
    body: nn.Module, spec: NetworkSpec, images: Tensor, trace: Trace, what: str
) -> tuple[NetworkSpec, int, tuple[str, ...]]:
    """The spec as the network bears it out, the embedding's width, and warnings."""
    network, before = Network(body, spec), _random_states()
    with torch.no_grad():
        logits, features = network(images[:_IMAGES].clone())
        for _ in range(1 if _random_states() == before else _RANDOM_TRIALS):
            # The last image is another, so that the others' results show any effect of the batch.
            pairs = zip(network(images[[0, 1, _IMAGES]]), (logits, features), strict=True)
            if not all(is_close(again[:2], first[:2], 1e-5) for again, first in pairs):
                spec = spec.model_copy(update={"varies": _cause(trace)})
                break
    # Dropout alone is let through, since `expand` can give it fixed masks. Scoring refuses it.
    if spec.varies and trace.functions.unsteady.keys() != {"dropout"}:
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
    """The states of the global generators of torch, NumPy and Python."""
    numpy_state = np.random.get_state()  # noqa: NPY002
    return pickle.dumps([torch.get_rng_state().numpy(), numpy_state, random.getstate()])


def _cause(trace: Trace) -> str:
    texts = {
        "dropout": "dropout stays on in eval mode, which makes it random",
        "batch_norm": "BatchNorm uses no running statistics, but those of each batch",
        "noise": "it draws random numbers even in eval mode",
    }
    causes = [
        f"{texts[kind]} (in {layer or 'its forward'})"
        for kind, layer in trace.functions.unsteady.items()
    ]
    return ", and ".join(causes) or "it is random, or mixes the images of a batch"


def _notes(head: FoundHead, width: int, what: str) -> tuple[str, ...]:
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
    elif head.bent:
        note = f"The logits of {what} are the output of {head.name} after a function such as ReLU."
    else:
        return ()
    return (note,)
