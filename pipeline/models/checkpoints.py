"""Reading checkpoints as people save them, without running their code, and writing weights."""

import argparse
import hashlib
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from pipeline.models.huggingface import in_checkpoint_format, with_installed_names
from store.db.files import whole_file
from store.errors import UserError, listed, unknown

Weights = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network")
_DEPTH = 4
_TRUSTING = "map_location='cpu', weights_only=False"

# Plain data that training scripts save beside the weights. None of it runs code when loaded.
_PLAIN_DATA: list[Any] = [
    argparse.Namespace, PosixPath, defaultdict, dict, list, np.dtype, np.ndarray,
    *(type(np.dtype(code)) for code in "?bBhilefd"),
    *(
        (made.__reduce__()[0], f"{module}.multiarray.{name}")
        for made, name in [(np.float64(0), "scalar"), (np.zeros(0), "_reconstruct")]
        for module in ("numpy.core", "numpy._core")
    ),
]  # fmt: skip


class _Inert:
    """Stands in for an object of a class that is not loaded, such as a trainer's settings."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _stand_in(name: str, is_dict: bool) -> tuple[type, str]:
    """A class to unpickle in the place of `name`. torch fills only its own kinds of dictionary."""
    methods: dict[str, Any] = {"__new__": lambda *_: OrderedDict()} if is_dict else {}
    return type("Inert", (_Inert,), methods), name


def read_checkpoint(path: Path) -> Weights:
    """The weights of a file that holds one state dict, or the usual one of several."""
    return next(iter(read_state_dicts(path).values()))


def read_state_dicts(path: Path) -> dict[str, Weights]:
    """Every state dict in a safetensors or torch file, by its keys. The usual one is first."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint file {path}. Check the path.")
    found = dict(_entries(_read(path), ()))
    states = {"/".join(map(str, keys)): each for keys, each in found.items() if each is not None}
    models = [keys for keys, each in found.items() if each is None]
    if models and not any(len(each) > 1 for each in states.values()):
        within = "".join(f"[{key!r}]" for key in models[0])
        raise _holds_code(path, "a whole model", f"torch.load({str(path)!r}, {_TRUSTING}){within}")
    if not states:
        raise UserError(f"{path} holds no state dict. Save one: torch.save(model.state_dict(), …).")
    return states


def _entries(saved: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Weights | None]]:
    """The state dicts within what was saved, and None for each pickled model."""
    if "_parameters" in getattr(saved, "__dict__", ()):
        yield keys, None
    if isinstance(saved, list | tuple):
        saved = {n: each for n, each in enumerate(saved[:8]) if not isinstance(each, Tensor)}
    if not isinstance(saved, Mapping) or len(keys) > _DEPTH:
        return
    usual = [name for name in _CONTAINERS if name in saved]
    for name in usual:
        yield from _entries(saved[name], (*keys, name))
    tensors = {str(n).replace("_orig_mod.", ""): v for n, v in saved.items() if torch.is_tensor(v)}
    if tensors:
        yield keys, tensors
    for name, value in saved.items():
        if name not in usual and not re.match("optim|.*scheduler|callbacks|loops", str(name)):
            yield from _entries(value, (*keys, name))


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with (
            torch.serialization.safe_globals(_PLAIN_DATA),
            warnings.catch_warnings(action="ignore"),
        ):
            return _unpickled(path)
    except Exception as error:  # a damaged file can make the unpickler raise anything
        if "TorchScript" in str(error):
            raise _holds_code(path, "TorchScript", f"torch.jit.load({str(path)!r})") from error
        if needed := re.search(r"GLOBAL (\S+)|Can only", str(error)):
            raise UserError(
                f"{path} holds pickled objects ({needed[1] or 'of other classes'}) that cannot be "
                "passed over, and is not loaded. If you trust it, read it with "
                f"torch.load({str(path)!r}, {_TRUSTING}), and save the state dict alone."
            ) from error
        raise UserError(
            f"{path} is not a torch or safetensors checkpoint, or is cut short. Copy it again."
        ) from error


def _unpickled(path: Path) -> Any:
    """A torch file, with an inert stand-in for each class or function that it names."""
    names: list[str] = []
    all_are_dicts = False
    while True:
        stand_ins: list[Any] = [
            _stand_in(name, all_are_dicts or "dict" in name[-4:].lower()) for name in names
        ]
        try:
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            needed = re.search(r"GLOBAL (\S+) was not an allowed", str(error))
            if needed and needed[1] not in names:
                names += [needed[1], *_classes_in(path, needed[1])]
            elif names and not all_are_dicts:
                all_are_dicts = True
            else:
                raise


def _classes_in(path: Path, first: str) -> list[str]:
    """All that a file names, which saves reading it once for each. Old files don't tell."""
    if not zipfile.is_zipfile(path):
        return [f"builtins.{first}"]
    return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def _holds_code(path: Path, kind: str, loading: str) -> UserError:
    converted = str(path.with_suffix(".weights.pt"))
    return UserError(
        f"{path} holds pickled code ({kind}), and is not loaded. If you trust it, convert it "
        f"where its classes can be imported: torch.save({loading}.state_dict(), {converted!r})"
    )


def weights_of(network: nn.Module, replaced: Weights | None = None) -> Weights:
    """A copy of the network's state on the CPU, as it is stored. `load_strictly` loads it.

    `replaced` has entries to take in place of those of the state dict.
    """
    state = {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in (network.state_dict() | (replaced or {})).items()
        if is_weight(value)
    }
    return in_checkpoint_format(network, state)


def is_weight(value: Any) -> bool:
    """Whether an entry of a state dict is a plain tensor, unlike a layer's extra state."""
    return isinstance(value, Tensor) and not value.is_quantized and value.layout == torch.strided


def weights_digest(weights: Weights) -> str:
    """A hash of the names and the values."""
    digest = hashlib.sha256()
    for name, value in sorted(weights.items()):
        digest.update(name.encode())
        digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:20]


def save_weights(weights: Weights, path: Path) -> None:
    """Write a safetensors file, whole or not at all."""
    with whole_file(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights))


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
