"""Trying a network on a few images, to learn where its logits and its embedding are."""

import pickle
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.models.heads import FoundHead, find_head
from pipeline.models.network import (
    Keys,
    Network,
    agree,
    as_rows,
    logits_in,
    normalised_kind,
    probe_images,
)
from pipeline.models.spec import NetworkSpec
from pipeline.models.tracing import Trace, traced
from store.errors import UserError, listed, unknown
from store.wording import NAME, RUN, SOURCE, Placeholder, command, option

_IMAGES = 3
_RANDOM_TRIALS = 32
"""Passes of a network that draws random numbers, which need not change every output."""
_HEAD_NAMES = re.compile(r"(^|\.)(fc|heads?|classifier|linear|last_linear)(\.\d+)?$")


class InputError(UserError):
    """A network fails on images of the size or the channels that it was given."""


class NoHeadError(UserError):
    """A network is a backbone: it returns an embedding, and no logits."""


@dataclass(frozen=True)
class Findings:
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


def examine(
    body: nn.Module,
    spec: NetworkSpec,
    what: str,
    *,
    classes: int | None = None,
    logits: str | None = None,
    headless: bool = False,
) -> Findings:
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
    is_usual = logits_in(trace.output) is logits_in(trace.output, keys)
    spec = spec.model_copy(update={"logits_at": None if is_usual else keys})
    is_backbone = _is_backbone(body, trace, rows, head, logits_in(trace.output, keys))
    # Layers ran, and none gave this output: an embedding, unless the user counts it as classes.
    is_stated = classes == max(2, rows.shape[1]) or logits or spec.keep
    is_doubtful = not is_backbone and head.name is None and bool(trace.calls) and not is_stated
    if is_backbone or is_doubtful:
        if not headless:
            raise _no_head(spec, what, rows.shape[1], is_doubtful)
        spec = spec.model_copy(update={"head": None, "embedding": "output"})
        return Findings(spec, 0, rows.shape[1])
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
    return Findings(spec, len(spec.keep or range(count)), width, head.bypassed, notes, doubts)


def varying_outputs(what: str, cause: str) -> UserError:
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
        outputs = [logits_in(body(images * gain), spec.logits_at) for gain in (1, 1000)]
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
            if not all(agree(again[:2], first[:2], 1e-5) for again, first in pairs):
                spec = spec.model_copy(update={"varies": _cause(trace)})
                break
    # Dropout alone is let through, since `expand` can give it fixed masks. Scoring refuses it.
    if spec.varies and trace.functions.unsteady.keys() != {"dropout"}:
        raise varying_outputs(what, spec.varies)
    if head := network.head_weights():
        weight, bias = head
        fits = weight.shape[1] == features.shape[1] and agree(
            features.float() @ weight.T + bias, logits
        )
        spec = spec.model_copy(update={"head_gives_logits": fits})
    if not agree(logits, logits[:1].expand_as(logits), 1e-6):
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
