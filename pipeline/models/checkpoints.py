"""Reading checkpoints as people save them, without running their code, and writing weights."""

import argparse
import hashlib
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from pipeline.models.hub_weights import in_checkpoint_format
from store.db.files import whole_file
from store.errors import UserError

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
