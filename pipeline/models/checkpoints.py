"""Read checkpoints without running their code, load them strictly into a network, save weights."""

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
from store.db.files import atomic_write
from store.errors import UserError, comma_list, unknown

Weights = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network")
_DEPTH = 4
_UNSAFE_LOAD_ARGUMENTS = "map_location='cpu', weights_only=False"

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


_AUXILIARY = ("aux1", "aux2", "AuxLogits")
"""The heads that GoogLeNet and Inception use in training alone."""
_TRAINING_ONLY = re.compile(r"(?i)n_averaged$|\w*(loss|criteri|metric)\w*\.")
_AVERAGED = re.compile(r"(?i)(?<![a-z])(ema|swa|avg|averaged|teacher|shadow|momentum)")
_WRAPPERS = re.compile(r"^((module|model|net|network)\.)+|(?<=\.)module\.")


def read_checkpoint(path: Path) -> Weights:
    """Return a file's main state dict."""
    return next(iter(read_state_dicts(path).values()))


def read_state_dicts(path: Path) -> dict[str, Weights]:
    """Return every state dict in a safetensors or torch file by key path, the main one first."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint file {path}. Check the path.")
    found = dict(_find_state_dicts(_read(path), ()))
    states = {"/".join(map(str, keys)): each for keys, each in found.items() if each is not None}
    models = [keys for keys, each in found.items() if each is None]
    if models and not any(len(each) > 1 for each in states.values()):
        within = "".join(f"[{key!r}]" for key in models[0])
        raise _pickled_code_error(
            path, "a whole model", f"torch.load({str(path)!r}, {_UNSAFE_LOAD_ARGUMENTS}){within}"
        )
    if not states:
        raise UserError(f"{path} holds no state dict. Save one: torch.save(model.state_dict(), …).")
    return states


def weights_of(network: nn.Module, replaced: Weights | None = None) -> Weights:
    """Return a CPU copy of a network's weights in the stored format, which `load_strictly` loads.

    `replaced` overrides entries of the state dict.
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
    """Hash the names and values of the weights."""
    digest = hashlib.sha256()
    for name, value in sorted(weights.items()):
        digest.update(name.encode())
        digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:20]


def save_weights(weights: Weights, path: Path) -> None:
    """Write a safetensors file atomically."""
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights))


@dataclass(frozen=True)
class CheckpointPart:
    """The weights under one key and prefix of a checkpoint, with the prefix removed."""

    key: str
    prefix: str
    weights: Weights
    outside: tuple[str, ...] = ()
    """The names in the same state dict that lack the prefix."""

    @property
    def name(self) -> str:
        return "/".join(filter(None, [self.key, self.prefix.rstrip(".")])) or "."

    @property
    def is_averaged(self) -> bool:
        return bool(_AVERAGED.search(self.name))


@dataclass(frozen=True)
class LoadReport:
    """What `load_checkpoint` loaded, and what it skipped."""

    part: CheckpointPart
    alternatives: tuple[CheckpointPart, ...]
    """The other complete sets of weights, with other values."""
    training_only: tuple[str, ...]
    """Entries of a loss, of weight averaging or of an auxiliary head."""
    unexplained: tuple[str, ...]
    """Any other entries outside the network's prefix."""


def load_checkpoint(
    network: nn.Module, states: Mapping[str, Weights], what: str, name: str | None = None
) -> LoadReport:
    """Load every weight of a network, or raise an error that names those that don't fit."""
    expected = _expected(network)
    needed, parts = _required_names(expected), matching_parts(network, states)
    if parts[0].weights.keys() != expected.keys():
        renamed = {key: with_installed_names(network, each) for key, each in states.items()}
        parts = matching_parts(network, renamed)
    fitting = [part for part in parts if not _shape_mismatches(part.weights, expected)]
    part = choose_part(parts if name else fitting or parts, name, what)
    copies = tuple(p.prefix for p in parts if p.key == part.key and p is not part and p.prefix)
    extra = [n for n in part.weights if n not in expected]
    if not part.prefix:
        extra = [n for n in extra if not n.startswith(copies)]
    outside = [n for n in part.outside if not n.startswith(copies) and n not in expected]
    training_only = [n for n in extra + outside if _is_training_only(n, network)]
    faults = {
        "Missing": [n for n in expected if n in needed and n not in part.weights],
        "Unexpected": [n for n in extra if n not in training_only],
        "Of another shape": _shape_mismatches(part.weights, expected),
    }
    if any(faults.values()):
        found = " ".join(f"{kind}: {comma_list(names)}." for kind, names in faults.items() if names)
        raise UserError(f"{what} doesn't fit. {found} Name the architecture it was trained with.")
    own = {n: part.weights[n] for n in expected if n in part.weights}
    state = network.state_dict()
    state.update(own)
    network.load_state_dict(state, strict=True)
    alternatives = tuple(
        other for other in fitting if not all(other.weights[n].equal(own[n]) for n in needed)
    )
    unexplained = tuple(n for n in outside if n not in training_only)
    return LoadReport(part, alternatives, tuple(training_only), unexplained)


def load_strictly(network: nn.Module, weights: Weights, what: str) -> None:
    """Load a network from one state dict."""
    load_checkpoint(network, {"": weights}, what)


def matching_parts(network: nn.Module, states: Mapping[str, Weights]) -> list[CheckpointPart]:
    """Return the parts of a checkpoint that match the most weight names, raw weights before EMA."""
    needed = _required_names(_expected(network))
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
            outside = tuple(name for name in weights if not name.startswith(prefix))
            parts.append(CheckpointPart(key, prefix, inside, outside))
        # Wrappers around single layers, as in DataParallel(model.features).
        bare = {n if n in needed else _WRAPPERS.sub("", n): v for n, v in weights.items()}
        if len(bare) == len(weights) and not any(needed <= p.weights.keys() for p in parts):
            parts.append(CheckpointPart(key, "", bare))
    most = max(len(needed & part.weights.keys()) for part in parts)
    best = [part for part in parts if len(needed & part.weights.keys()) == most]
    return sorted(best, key=lambda part: part.is_averaged)


def choose_part(parts: list[CheckpointPart], name: str | None, what: str) -> CheckpointPart:
    """Return the part called `name` (`ema` means any averaged one), or the first if it is None."""
    if name is None:
        return parts[0]
    named = [part for part in parts if part.name == name.strip().rstrip(".") or part.name == name]
    if not named and name.lower() == "ema":
        named = [part for part in parts if part.is_averaged]
    if not named:
        raise unknown(f"set of weights in {what.rstrip(',')}", name, [p.name for p in parts])
    return named[0]


class _Placeholder:
    """Unpickled in place of an object whose class we refuse to load, such as a trainer's config."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _placeholder_class(name: str, is_dict: bool) -> tuple[type, str]:
    """Return a class to unpickle as `name`. Dicts become OrderedDict, which torch can fill."""
    methods: dict[str, Any] = {"__new__": lambda *_: OrderedDict()} if is_dict else {}
    return type("Inert", (_Placeholder,), methods), name


def _find_state_dicts(
    saved: Any, keys: tuple[Any, ...]
) -> Iterator[tuple[tuple[Any, ...], Weights | None]]:
    """Yield the key path of each nested state dict with its tensors, or None for a whole model."""
    if "_parameters" in getattr(saved, "__dict__", ()):
        yield keys, None
    if isinstance(saved, list | tuple):
        saved = {n: each for n, each in enumerate(saved[:8]) if not isinstance(each, Tensor)}
    if not isinstance(saved, Mapping) or len(keys) > _DEPTH:
        return
    usual = [name for name in _CONTAINERS if name in saved]
    for name in usual:
        yield from _find_state_dicts(saved[name], (*keys, name))
    tensors = {str(n).replace("_orig_mod.", ""): v for n, v in saved.items() if torch.is_tensor(v)}
    if tensors:
        yield keys, tensors
    for name, value in saved.items():
        if name not in usual and not re.match("optim|.*scheduler|callbacks|loops", str(name)):
            yield from _find_state_dicts(value, (*keys, name))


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
            return _load_with_placeholders(path)
    except Exception as error:  # a damaged file can make the unpickler raise anything
        if "TorchScript" in str(error):
            raise _pickled_code_error(
                path, "TorchScript", f"torch.jit.load({str(path)!r})"
            ) from error
        if needed := re.search(r"GLOBAL (\S+)|Can only", str(error)):
            raise UserError(
                f"{path} holds pickled objects ({needed[1] or 'of other classes'}) that cannot be "
                "passed over, and is not loaded. If you trust it, read it with "
                f"torch.load({str(path)!r}, {_UNSAFE_LOAD_ARGUMENTS}), and save the state dict "
                "alone."
            ) from error
        raise UserError(
            f"{path} is not a torch or safetensors checkpoint, or is cut short. Copy it again."
        ) from error


def _load_with_placeholders(path: Path) -> Any:
    """Load a torch file safely, with a placeholder for each class or function that it names."""
    names: list[str] = []
    all_are_dicts = False
    while True:
        placeholders: list[Any] = [
            _placeholder_class(name, all_are_dicts or "dict" in name[-4:].lower()) for name in names
        ]
        try:
            with torch.serialization.safe_globals(placeholders):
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
    """List the classes in a file, to avoid one retry for each. Legacy files have no such list."""
    if not zipfile.is_zipfile(path):
        return [f"builtins.{first}"]
    return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def _pickled_code_error(path: Path, kind: str, loading: str) -> UserError:
    converted = str(path.with_suffix(".weights.pt"))
    return UserError(
        f"{path} holds pickled code ({kind}), and is not loaded. If you trust it, convert it "
        f"where its classes can be imported: torch.save({loading}.state_dict(), {converted!r})"
    )


def _expected(network: nn.Module) -> Weights:
    return {name: value for name, value in network.state_dict().items() if is_weight(value)}


def _required_names(expected: Weights) -> set[str]:
    # Checkpoints from before torch 0.4.1 lack this counter, which inference doesn't use.
    return {name for name in expected if not name.endswith("num_batches_tracked")}


def _shape_mismatches(weights: Weights, expected: Weights) -> list[str]:
    return [
        f"{name} is {tuple(weights[name].shape)} and should be {tuple(value.shape)}"
        for name, value in expected.items()
        if name in weights and weights[name].shape != value.shape
    ]


def _is_training_only(name: str, network: nn.Module) -> bool:
    # A network that has an auxiliary head, and was built without it, has None in its place.
    layer = name.partition(".")[0]
    is_auxiliary = layer in _AUXILIARY and getattr(network, layer, False) is None
    return is_auxiliary or bool(_TRAINING_ONLY.match(name))
