"""Reading checkpoints as people save them, and loading them strictly."""

import argparse
import hashlib
import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from pipeline.models.architectures import Architecture
from store.db.files import whole_file
from store.errors import UserError, listed

Weights = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network")
_PREFIXES = ("module.", "model.", "net.", "network.")
_AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")
"""The heads that torchvision's GoogLeNet and Inception use in training alone."""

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


def read_checkpoint(path: Path) -> Weights:
    """The weights in a safetensors or torch file, read without running any of its code."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint file {path}. Check the path.")
    saved = _read(path)
    while isinstance(saved, Mapping):
        inner = next((saved[n] for n in _CONTAINERS if isinstance(saved.get(n), Mapping)), None)
        if inner is None:
            break
        saved = inner
    if not isinstance(saved, Mapping) or not saved:
        raise UserError(f"{path} holds no state dict. Save one: torch.save(model.state_dict(), …).")
    if others := [name for name, value in saved.items() if not isinstance(value, Tensor)]:
        raise UserError(
            f"{path} has entries that are not weights ({listed(others)}), and none named "
            f"{listed(_CONTAINERS, 2)}. Save the state dict alone, or under 'state_dict'."
        )
    return {str(name).replace("_orig_mod.", ""): value for name, value in saved.items()}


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
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can make the unpickler raise anything
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if "TorchScript" in str(error) or (isinstance(error, pickle.UnpicklingError) and needed):
            raise UserError(
                f"{path} holds pickled code ({needed[1] if needed else 'TorchScript'}), such as "
                "a whole model, and is not loaded. If you trust it, convert it: "
                "torch.save(torch.load(PATH, weights_only=False).state_dict(), NEW_PATH)."
            ) from error
        raise UserError(
            f"{path} is not a torch or safetensors checkpoint, or is cut short. Copy it again."
        ) from error


def _unwrapped(weights: Weights, expected: set[str]) -> Weights:
    """The weights under whichever stripping of wrappers' prefixes fits the network best."""
    forms = [weights]
    while prefix := next((p for p in _PREFIXES if any(n.startswith(p) for n in forms[-1])), None):
        stripped = {name.removeprefix(prefix): value for name, value in forms[-1].items()}
        if len(stripped) < len(weights):
            break
        forms.append(stripped)
    best = max(reversed(forms), key=lambda form: len(expected & form.keys()))
    return {n: v for n, v in best.items() if n in expected or not n.startswith(_AUXILIARY)}


def count_outputs(architecture: Architecture, weights: Weights) -> int | None:
    """The number of outputs that the weights have, where the architecture can be told one."""
    marker = 1237
    try:
        state = architecture.build(marker).state_dict()
    except UserError:
        return None
    weights = _unwrapped(weights, set(state))
    for name, value in state.items():
        if value.ndim and len(value) == marker and name in weights and weights[name].ndim:
            return len(weights[name])
    return None


def load_strictly(network: nn.Module, weights: Weights, what: str) -> None:
    """Load every weight, or raise an error that names those that don't fit."""
    expected = network.state_dict()
    weights = _unwrapped(weights, set(expected))
    # Checkpoints from before torch 0.4.1 lack this counter, which inference doesn't use.
    weights = {n: v for n, v in expected.items() if n.endswith(".num_batches_tracked")} | weights
    faults = {
        "Missing": [name for name in expected if name not in weights],
        "Unexpected": [name for name in weights if name not in expected],
        "Of another shape": [
            f"{name} is {tuple(weights[name].shape)} and should be {tuple(value.shape)}"
            for name, value in expected.items()
            if name in weights and weights[name].shape != value.shape
        ],
    }
    if any(faults.values()):
        found = " ".join(f"{kind}: {listed(names)}." for kind, names in faults.items() if names)
        raise UserError(f"{what} doesn't fit. {found} Name the architecture it was trained with.")
    network.load_state_dict(weights, strict=True)


def weights_of(network: nn.Module) -> Weights:
    """A copy of the network's state on the CPU."""
    return {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in network.state_dict().items()
    }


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
