"""Find a network's logits, head and features by running it on a few test images.

`inspect_network` traces one forward pass, finds the head behind each output (see `heads`), chooses
the output that holds the logits, and verifies the result against the network.
"""

import pickle
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.models.heads import (
    Head,
    Trace,
    find_head,
    is_backbone,
    may_be_embedding,
    trace_forward,
)
from pipeline.models.network import (
    Keys,
    Network,
    as_rows,
    is_close,
    named_tensors,
    normalised_kind,
    probe_images,
    select_logits,
)
from pipeline.models.spec import NetworkSpec
from store.errors import UserError, comma_list, unknown
from store.wording import NAME, RUN, SOURCE, Placeholder, command, option

NO_HEAD = "none"
"""The value of the option `head` that asks for a network's features alone."""

_IMAGES = 3
_RANDOM_TRIALS = 32
"""Passes to compare if a network draws random numbers, which may change outputs only rarely."""


class InputError(UserError):
    """The network fails on images of the given size or number of channels."""


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_network`."""

    spec: NetworkSpec
    classes: int
    """0 if it has no logits."""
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
        spec: Its preprocessing, and the head and the outputs if the user named them. Without
            `has_logits`, its features are a classifier's input, or else its output.
        what: Its name in messages.
        classes: The number of classes, if known, which helps to tell several outputs apart.
        logits: The key or the position of the logits in the output, such as `1` or `out.cls`.
        headless: Take an output that may be either logits or an embedding as an embedding.
    """
    layers = [name for name, _ in body.named_modules() if name]
    if spec.head is not None and spec.head not in layers:
        raise unknown(f"layer of {spec.arch}", spec.head, layers[::-1])
    images = probe_images(spec.preprocess, _IMAGES + 1)
    trace = _trace_or_explain(body, images[:_IMAGES], spec, what)
    if spec.head is not None and all(call.name != spec.head for call in trace.calls):
        raise UserError(f"{spec.head} of {what} doesn't get the images. Correct {option('head')}.")
    outputs = _candidate_outputs(trace, what)
    heads = {keys: find_head(trace, rows, spec.head) for keys, rows in outputs.items()}
    keys = _choose_logits(trace, outputs, heads, None if spec.keep else classes, logits, what)
    rows, head = outputs[keys], heads[keys]
    if rows.isnan().any() or rows.isposinf().any():
        raise UserError(f"{what} gives NaN or infinite logits, so it has diverged. Leave it out.")
    is_usual = select_logits(trace.output) is select_logits(trace.output, keys)
    spec = spec.model_copy(update={"logits_at": None if is_usual else keys})
    has_no_head = is_backbone(trace, rows, head, select_logits(trace.output, keys))
    if has_no_head and (classes or spec.keep):
        raise UserError(
            f"{what} has no classifier head: it returns an embedding of {rows.shape[1]} values, "
            f"and no logits. Leave out {option('outputs' if spec.keep else 'classes')} to score "
            f"its features alone, or {_training_remedy(spec)}"
        )
    is_stated = classes == max(2, rows.shape[1]) or logits or spec.keep or spec.head
    is_doubtful = not is_stated and may_be_embedding(trace, rows, head)
    if has_no_head or not spec.has_logits or (is_doubtful and headless):
        dropped = head if head.is_classifier and not (has_no_head or is_doubtful) else None
        fields = (dropped or Head(embedding="output")).spec_fields()
        spec = spec.model_copy(update=fields | {"has_logits": False, "head_gives_logits": False})
        spec, width, warnings = _verify_spec(body, spec, images, trace, what)
        return Inspection(spec, 0, width, None, _dropout_notes(spec, what), warnings)
    if is_doubtful:
        raise UserError(
            f"{what} returns {rows.shape[1]} values that may be an embedding and not logits, since "
            "no classifier head produces them. If they are logits, name their classes with "
            f"{option('classes')}. If they are an embedding, add {option('head', NO_HEAD)} to "
            f"score it, or {_training_remedy(spec)}"
        )
    exact = head.bypassed or head.gives_logits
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
    spec = spec.model_copy(update=head.spec_fields() | {"one_logit": rows.shape[1] == 1})
    spec, width, warnings = _verify_spec(body, spec, images, trace, what)
    notes = _head_notes(head, width, what) + _dropout_notes(spec, what)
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


def _trace_or_explain(body: nn.Module, images: Tensor, spec: NetworkSpec, what: str) -> Trace:
    body.eval()
    try:
        return trace_forward(body, images, spec.head)
    except Exception as error:  # the user's own forward may raise anything
        raise InputError(
            f"{what} cannot take images of {spec.preprocess.size_text} px: "
            f"{str(error).strip().rstrip('.') or type(error).__name__}. Give its "
            f"{option('size')}, as one side or as HEIGHTxWIDTH."
        ) from error


def _training_remedy(spec: NetworkSpec) -> str:
    """Return the end of a message, which says how to make a classifier of a backbone."""
    arch = Placeholder("MODULE") if spec.arch.startswith("module:") else spec.arch
    steps, stated = spec.preprocess, {}
    if not spec.arch.startswith(("hf:", "timm:")):
        known = {"size": steps.size_text, "mean": steps.mean, "std": steps.std}
        stated = known | {name: Placeholder(name.upper()) for name in steps.unknown}
    loading = ", whose function must then load its weights" if ".py:" in spec.arch else ""
    training = command("train", RUN, data=SOURCE, arch=arch, frozen=True, **stated)
    return f"train heads on this backbone{loading}: {training}"


def _candidate_outputs(trace: Trace, what: str) -> dict[Keys, Tensor]:
    """Return the output tensors that have one row of floats for each image."""
    outputs = {
        keys: as_rows(each).float()
        for keys, each in named_tensors(trace.output)
        if each.is_floating_point() and each.shape[:1] == (_IMAGES,)
        if each.numel() and each.shape[2:].numel() == 1
    }
    if not outputs:
        shapes = comma_list(tuple(each.shape) for _, each in named_tensors(trace.output))
        raise UserError(
            f"{what} must return logits shaped (images, classes); for {_IMAGES} images it "
            f"returned {shapes or type(trace.output).__name__}."
        )
    return outputs


def _key_text(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _choose_logits(
    trace: Trace,
    outputs: dict[Keys, Tensor],
    heads: dict[Keys, Head],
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
    input_widths = {call.name: call.given.shape[1] for call in trace.calls}
    takes = {keys: input_widths.get(head.name or "") for keys, head in heads.items()}
    filters: list[Callable[[Keys], object]] = [
        lambda keys: keys[-1:] == ("logits",),
        lambda keys: classes is not None and max(2, widths[keys]) == classes,
        lambda keys: not re.search("aux|feat|emb|proj|hidden", _key_text(keys).lower()),
        lambda keys: heads[keys].name and not heads[keys].guessed,
        lambda keys: "logit" in _key_text(keys).lower(),
        # An embedding may come from a linear layer too, but then it feeds another head.
        lambda keys: all(takes[other] != widths[keys] for other in outputs.keys() - {keys}),
        lambda keys: not heads[keys].bypassed,
    ]
    remaining = list(outputs)
    for matches in filters:
        remaining = [keys for keys in remaining if matches(keys)] or remaining
    if all(torch.equal(outputs[keys], outputs[remaining[0]]) for keys in remaining[1:]):
        return remaining[0]
    shown = comma_list(f"{_key_text(keys)} ({widths[keys]} wide)" for keys in remaining)
    raise UserError(
        f"{what} has several outputs that may be its logits: {shown}. Have it return them alone "
        "or under the key `logits`, or name one to `register`, as in "
        f"{option('logits', _key_text(remaining[0]))}."
    )


def _stays_in_unit_range(body: nn.Module, spec: NetworkSpec, images: Tensor) -> bool:
    """Whether the outputs lie from 0 to 1 even for extreme images, as a sigmoid's do."""
    with torch.no_grad():
        outputs = [select_logits(body(images * gain), spec.logits_at) for gain in (1, 1000)]
    return all(bool(((each >= 0) & (each <= 1)).all() and each.any()) for each in outputs)


def _verify_spec(
    body: nn.Module, spec: NetworkSpec, images: Tensor, trace: Trace, what: str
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
    kind, rows = ("logits", logits) if spec.has_logits else ("features", features)
    if not is_close(rows, rows[:1].expand_as(rows), 1e-6):
        return spec, features.shape[1], ()
    constant = (
        f"{what} gives the same {kind} for different images, so its scores will be constant or "
        "rounding noise. Check that it has its trained weights."
    )
    return spec, features.shape[1], (constant,)


def _random_states() -> bytes:
    """Return the states of the global generators of torch, NumPy and Python."""
    numpy_state = np.random.get_state()  # noqa: NPY002
    return pickle.dumps([torch.get_rng_state().numpy(), numpy_state, random.getstate()])


def _nondeterminism_cause(trace: Trace) -> str:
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


def _dropout_notes(spec: NetworkSpec, what: str) -> tuple[str, ...]:
    note = f"{what} can be expanded by dropout, but not scored, since {spec.varies}."
    return (note,) if spec.varies else ()


def _head_notes(head: Head, width: int, what: str) -> tuple[str, ...]:
    name_it = option("head", NAME)
    if head.name is None:
        note = (
            f"No layer of {what} was found to produce its logits, so scores of features are left "
            f"out. {name_it} names the layer whose input is the embedding."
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
