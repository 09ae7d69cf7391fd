"""Architectures from Python objects: a live module, a function that makes one, a stored one."""

import hashlib
import inspect
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.architectures.base import Architecture
from pipeline.models.architectures.libraries import timm_preprocess
from pipeline.models.checkpoints import weights_digest, weights_of
from pipeline.models.structure import (
    _IN_THIS_PROCESS,
    _PYTHON,
    Structure,
    copy_of,
    structure_digest,
    structure_of,
    unwrapped,
)
from pipeline.models.user_code import UserFunction
from store.db.files import key
from store.errors import UserError


class LiveArchitecture(Architecture):
    """An architecture that a run keeps as a pickled structure, since no text names it."""

    def structure(self, outputs: int | None) -> Structure:
        raise NotImplementedError


class ModuleArchitecture(LiveArchitecture):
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
        return structure_digest(self._structure)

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


class FunctionArchitecture(LiveArchitecture):
    """A class or a function that makes a network, of no argument or of `num_classes`."""

    def __init__(self, function: Callable[..., nn.Module]) -> None:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        super().__init__(f"module:{name}")
        self._function = function

    @cached_property
    def digest(self) -> str:
        # A function may need the number of outputs, and any will do to tell its versions apart.
        return structure_digest(self.structure(2))

    def structure(self, outputs: int | None) -> Structure:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            network = self.build(outputs)
        network.eval()
        return structure_of(network)

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        self.refuse_dropout(dropout)
        # A copy, since the function may return the caller's own module, or layers of it.
        made = _call_builder(self._function, self._function, outputs, self.name)
        return copy_of(unwrapped(made), float32=True)


class PickledArchitecture(LiveArchitecture):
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


class FileArchitecture(Architecture):
    """FILE.py:FUNCTION. It is passed the number of outputs if it has a parameter for that."""

    def __init__(self, name: str) -> None:
        self.code = UserFunction.load(name)
        super().__init__(f"{self.code.path}:{self.code.name}")

    @property
    def digest(self) -> str:
        return self.code.digest

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        self.refuse_dropout(dropout)
        return _call_builder(self.code, self.code.function, outputs, self.name)

    def pretrained(self) -> nn.Module:
        # The file is run again, since its function may return one network that it made earlier.
        network, again = self.build(None), FileArchitecture(self.name).build(None)
        pairs = zip(network.parameters(), again.parameters(), strict=True)
        if not all(one.equal(other) for one, other in pairs):
            raise UserError(f"{self.name} returns random weights. Give {self.name}=CHECKPOINT.")
        return network


def _call_builder(
    call: Callable[..., Any], function: Callable[..., Any], outputs: int | None, name: str
) -> nn.Module:
    """The network of a user's function, which `call` calls."""
    parameters = inspect.signature(function).parameters
    names = [each for each in ("num_classes", "n_classes", "classes") if each in parameters]
    network = call(**({names[0]: outputs} if names and outputs else {}))
    if not isinstance(network, nn.Module):
        raise UserError(f"{name} must return a torch.nn.Module, not {type(network)}.")
    if any(map(nn.parameter.is_lazy, network.parameters())):
        raise UserError(f"{name} has lazy layers. Give each its number of inputs.")
    for layer in network.modules():
        # weight_norm leaves a computed weight, which cannot be copied while it has a graph.
        if isinstance(weight := vars(layer).get("weight"), Tensor):
            layer.weight = weight.detach()
    return network
