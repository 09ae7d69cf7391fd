"""Architectures from Python objects: a live module, a function that makes one, a stored one."""

import hashlib
import json
import sys
import uuid
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.models.architectures import (
    STRUCTURE,
    Architecture,
    built_by,
    find_architecture,
)
from pipeline.models.checkpoints import weights_digest, weights_of
from pipeline.models.dependencies import files_read, modules_imported
from pipeline.models.libraries import timm_preprocess
from pipeline.models.structure import Structure, copy_of, structure_of, unwrapped
from store.db.files import key, whole_file
from store.errors import UserError, listed

MAX_STRUCTURE = 1 << 30
"""The bytes that a module may take besides its weights."""

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_IN_THIS_PROCESS: dict[str, Structure] = {}
"""The structures that could not be stored, by their file's name."""

Trial = Callable[[nn.Module], object]


class Live(Architecture):
    """An architecture that a run keeps as a pickled structure, since no text names it."""

    def structure(self, outputs: int | None) -> Structure:
        raise NotImplementedError


class FromModule(Live):
    """A module as it was when given. Every network that is built is a copy, with its weights."""

    def __init__(self, module: nn.Module, float32: bool = True) -> None:
        module = unwrapped(module)
        super().__init__(f"module:{type(module).__name__}")
        tensors = [*module.parameters(), *module.buffers()]
        if any(nn.parameter.is_lazy(each) or each.is_meta for each in tensors):
            raise UserError(
                f"{self.name} has lazy layers or is on the meta device, and so has no weights "
                "yet. Load its weights first."
            )
        try:
            self._module = copy_of(module, float32)
        except Exception as error:  # pickling runs the user's own __getstate__ and __setstate__
            raise UserError(
                f"{self.name} cannot be copied ({type(error).__name__}: {error}). Save its state "
                "dict, and give FILE.py:FUNCTION=CHECKPOINT."
            ) from error
        self._module.eval()
        self._module.requires_grad_(True)
        self._structure = structure_of(self._module)
        self.frozen = {n for n, each in module.named_parameters() if not each.requires_grad}
        """The parameters that took no gradient in the module that was given."""

    @cached_property
    def digest(self) -> str:
        return _digest(self._structure)

    @property
    def identity(self) -> str:
        return key(self.digest, weights_digest(weights_of(self._module)))

    def structure(self, outputs: int | None) -> Structure:
        return self._structure

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        self.refuse_dropout(dropout)
        return copy_of(self._module)

    def pretrained(self) -> nn.Module:
        return self.build(None)

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        if config := vars(self._module).get("pretrained_cfg"):
            return timm_preprocess(config)
        if type(self._module).__module__.startswith("torchvision."):
            size = getattr(self._module, "image_size", 224)
            usual = {"size": size, "resize": 256 if size == 224 else size}
            if hasattr(self._module, "image_size"):
                usual["unknown"] = ("mean", "std")
            return super().preprocess() | usual
        return super().preprocess()


class FromFunction(Live):
    """A class or a function that makes a network, of no argument or of `num_classes`."""

    def __init__(self, function: Callable[..., nn.Module]) -> None:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        super().__init__(f"module:{name}")
        self._function = function

    @cached_property
    def digest(self) -> str:
        # A function may need the number of outputs, and any will do to tell its versions apart.
        return _digest(self.structure(2))

    def structure(self, outputs: int | None) -> Structure:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            network = self.build(outputs)
        network.eval()
        return structure_of(network)

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        self.refuse_dropout(dropout)
        # A copy, since the function may return the caller's own module, or layers of it.
        made = built_by(self._function, self._function, outputs, self.name)
        return copy_of(unwrapped(made), float32=True)


class FromStructure(Live):
    """A structure in a run's folder."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"The stored module {path} is missing. Register it again.")
        header, _, pickled = path.read_bytes().partition(b"\n")
        try:
            facts = json.loads(header)
            super().__init__(facts["name"])
            obstacle, python, checksum = facts["obstacle"], facts["python"], facts["checksum"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"The stored module {path} is damaged. Register it again.") from error
        self._path = path
        if obstacle and path.name not in _IN_THIS_PROCESS:
            raise UserError(
                f"{self.name} could not be stored, since {obstacle}, so only the process that "
                "gave it can run it. In Python, register the same modules under the same name "
                "again: the run keeps its results."
            )
        if checksum != hashlib.sha256(pickled).hexdigest():
            raise UserError(f"The stored module {path} is damaged. Register it again.")
        if python not in (None, _PYTHON):
            raise UserError(
                f"{self.name} was stored as code of Python {python}, and this is {_PYTHON}. Use "
                f"Python {python}, or register it again."
            )
        self._structure = _IN_THIS_PROCESS[path.name] if obstacle else Structure(pickled)

    @property
    def digest(self) -> str:
        return self._path.stem

    def structure(self, outputs: int | None) -> Structure:
        return self._structure

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        self.refuse_dropout(dropout)
        try:
            return self._structure.build()
        except Exception as error:  # unpickling imports, and runs the user's own code
            raise UserError(
                f"The stored {self.name} cannot be loaded ({type(error).__name__}: {error}). "
                "Install the packages that it was made with, or register it again."
            ) from error


def architecture_of(given: str | nn.Module | Callable[..., nn.Module]) -> Architecture:
    """The architecture of an ARCH, of a live module, or of a function that makes one."""
    if isinstance(given, str):
        return find_architecture(given)
    if isinstance(given, nn.Module):
        return FromModule(given)
    if callable(given):
        return FromFunction(given)
    raise UserError(f"An architecture is a text, a torch.nn.Module or a function, not {given!r}.")


def _digest(structure: Structure) -> str:
    # What is held is not in the bytes, and may be all that tells two modules apart.
    held = uuid.uuid4().hex if structure.held else None
    return key(hashlib.sha256(structure.pickled).hexdigest(), held)


def obstacle_to_storing(structure: Structure, trial: Trial) -> str | None:
    """Why another process could not run a structure. `trial` runs a network once."""
    if structure.held:
        kinds = listed(sorted({type(each).__qualname__ for each in structure.held}))
        return f"it holds what cannot be pickled ({kinds})"
    if len(structure.pickled) > MAX_STRUCTURE:
        return f"it refers to over {MAX_STRUCTURE >> 30} GiB of data besides its weights"
    network = structure.build()
    with modules_imported() as imported, files_read() as read:
        trial(network)
    if needed := imported | structure.imports:
        return f"it imports {listed(sorted(needed))} while it runs, which is not installed"
    return f"it reads {listed(sorted(read))} while it runs" if read else None


def save_structure(structure: Structure, name: str, obstacle: str | None, path: Path) -> None:
    """Write a structure. With an obstacle, write that, and keep the structure in this process."""
    assert path.suffix == STRUCTURE
    pickled = structure.pickled
    if obstacle:
        _IN_THIS_PROCESS[path.name], pickled = structure, b""
    facts = {
        "name": name,
        "obstacle": obstacle,
        # Bytecode belongs to one version of Python.
        "python": _PYTHON if b"CodeType" in pickled else None,
        "checksum": hashlib.sha256(pickled).hexdigest(),
    }
    with whole_file(path) as partial:
        partial.write_bytes(json.dumps(facts).encode() + b"\n" + pickled)
