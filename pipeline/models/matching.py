"""Finding a network's own weights among all that a checkpoint holds, and loading them strictly."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from pipeline.models.checkpoints import Weights, is_weight
from pipeline.models.hub_weights import with_installed_names
from store.errors import UserError, listed, unknown

_AUXILIARY = ("aux1", "aux2", "AuxLogits")
"""The heads that GoogLeNet and Inception use in training alone."""
_OF_TRAINING = re.compile(r"(?i)n_averaged$|\w*(loss|criteri|metric)\w*\.")
_AVERAGED = re.compile(r"(?i)(?<![a-z])(ema|swa|avg|averaged|teacher|shadow|momentum)")
_WRAPPERS = re.compile(r"^((module|model|net|network)\.)+|(?<=\.)module\.")


@dataclass(frozen=True)
class CheckpointPart:
    """The weights under one key and one prefix of a checkpoint, named as the network names them."""

    key: str
    prefix: str
    weights: Weights
    beside: tuple[str, ...] = ()
    """The other entries of the same state dict."""

    @property
    def name(self) -> str:
        return "/".join(filter(None, [self.key, self.prefix.rstrip(".")])) or "."

    @property
    def is_averaged(self) -> bool:
        return bool(_AVERAGED.search(self.name))


@dataclass(frozen=True)
class Match:
    """What was loaded from a checkpoint, and what was left."""

    part: CheckpointPart
    alternatives: tuple[CheckpointPart, ...]
    """The other complete sets of weights, with other values."""
    of_training: tuple[str, ...]
    """Entries of a loss, of weight averaging or of an auxiliary head."""
    strangers: tuple[str, ...]
    """Entries beside the network that nothing explains."""


def _expected(network: nn.Module) -> Weights:
    return {name: value for name, value in network.state_dict().items() if is_weight(value)}


def _needed(expected: Weights) -> set[str]:
    # Checkpoints from before torch 0.4.1 lack this counter, which inference doesn't use.
    return {name for name in expected if not name.endswith("num_batches_tracked")}


def parts_for(network: nn.Module, states: Mapping[str, Weights]) -> list[CheckpointPart]:
    """The parts of a checkpoint that have the most of a network's names, the likeliest first."""
    needed = _needed(_expected(network))
    parts = []
    for key, weights in states.items():
        prefixes = dict.fromkeys(
            name[: dot.end()]
            for name in weights
            for dot in re.finditer(r"\.", name)
            if name[dot.end() :] in needed
        )
        for prefix in ["", *prefixes]:
            inside = {n.removeprefix(prefix): v for n, v in weights.items() if n.startswith(prefix)}
            beside = tuple(name for name in weights if not name.startswith(prefix))
            parts.append(CheckpointPart(key, prefix, inside, beside))
        # Wrappers around single layers, as in DataParallel(model.features).
        bare = {n if n in needed else _WRAPPERS.sub("", n): v for n, v in weights.items()}
        if len(bare) == len(weights) and not any(needed <= p.weights.keys() for p in parts):
            parts.append(CheckpointPart(key, "", bare))
    most = max(len(needed & part.weights.keys()) for part in parts)
    best = [part for part in parts if len(needed & part.weights.keys()) == most]
    return sorted(best, key=lambda part: part.is_averaged)


def choose_part(parts: list[CheckpointPart], name: str | None, what: str) -> CheckpointPart:
    """The part of that name, `ema` for the averaged one, or else the first."""
    if name is None:
        return parts[0]
    named = [part for part in parts if part.name == name.strip().rstrip(".") or part.name == name]
    if not named and name.lower() == "ema":
        named = [part for part in parts if part.is_averaged]
    if not named:
        raise unknown(f"set of weights in {what.rstrip(',')}", name, [p.name for p in parts])
    return named[0]


def load_checkpoint(
    network: nn.Module, states: Mapping[str, Weights], what: str, name: str | None = None
) -> Match:
    """Load every weight of a network, or raise an error that names those that don't fit."""
    expected = _expected(network)
    needed, parts = _needed(expected), parts_for(network, states)
    if parts[0].weights.keys() != expected.keys():
        renamed = {key: with_installed_names(network, each) for key, each in states.items()}
        parts = parts_for(network, renamed)
    fitting = [part for part in parts if not _misshapen(part.weights, expected)]
    part = choose_part(parts if name else fitting or parts, name, what)
    copies = tuple(p.prefix for p in parts if p.key == part.key and p is not part and p.prefix)
    extra = [n for n in part.weights if n not in expected]
    if not part.prefix:
        extra = [n for n in extra if not n.startswith(copies)]
    beside = [n for n in part.beside if not n.startswith(copies) and n not in expected]
    of_training = [n for n in extra + beside if _is_of_training(n, network)]
    faults = {
        "Missing": [n for n in expected if n in needed and n not in part.weights],
        "Unexpected": [n for n in extra if n not in of_training],
        "Of another shape": _misshapen(part.weights, expected),
    }
    if any(faults.values()):
        found = " ".join(f"{kind}: {listed(names)}." for kind, names in faults.items() if names)
        raise UserError(f"{what} doesn't fit. {found} Name the architecture it was trained with.")
    own = {n: part.weights[n] for n in expected if n in part.weights}
    state = network.state_dict()
    state.update(own)
    network.load_state_dict(state, strict=True)
    alternatives = tuple(
        other for other in fitting if not all(other.weights[n].equal(own[n]) for n in needed)
    )
    strangers = tuple(n for n in beside if n not in of_training)
    return Match(part, alternatives, tuple(of_training), strangers)


def load_strictly(network: nn.Module, weights: Weights, what: str) -> None:
    """Load a network from one state dict."""
    load_checkpoint(network, {"": weights}, what)


def _misshapen(weights: Weights, expected: Weights) -> list[str]:
    return [
        f"{name} is {tuple(weights[name].shape)} and should be {tuple(value.shape)}"
        for name, value in expected.items()
        if name in weights and weights[name].shape != value.shape
    ]


def _is_of_training(name: str, network: nn.Module) -> bool:
    # A network that has an auxiliary head, and was built without it, has None in its place.
    layer = name.partition(".")[0]
    is_auxiliary = layer in _AUXILIARY and getattr(network, layer, False) is None
    return is_auxiliary or bool(_OF_TRAINING.match(name))
