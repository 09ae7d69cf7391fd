"""Architectures defined by the user's own code: a FILE.py, a live module or a function."""

import inspect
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
    Structure,
    copy_of,
    load_structure,
    structure_digest,
    structure_of,
    unwrapped,
)
from pipeline.models.user_code import UserFunction
from store.db.files import key
from store.errors import UserError


class FileArchitecture(Architecture):
    """A FILE.py:FUNCTION that returns a network. It may take `num_classes`."""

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
        # Load the file again, since its function may return the same cached network each time.
        network, again = self.build(None), FileArchitecture(self.name).build(None)
        pairs = zip(network.parameters(), again.parameters(), strict=True)
        if not all(one.equal(other) for one, other in pairs):
            raise UserError(
                f"{self.name} returns random weights. Make it load its trained weights before it "
                f"returns the network. Only `register` also takes {self.name}=CHECKPOINT."
            )
        return network


class LiveArchitecture(Architecture):
    """An architecture given as a Python object, which a run stores as a pickled `Structure`."""

    def structure(self, outputs: int | None) -> Structure:
        raise NotImplementedError


class ModuleArchitecture(LiveArchitecture):
    """A snapshot of a live module. `build` returns copies of it, weights included."""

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
        """Names of the parameters with `requires_grad=False` in the original module."""
        self.base: Architecture | None = None
        """The network that this one is with a new head, if any."""

    @cached_property
    def digest(self) -> str:
        return structure_digest(self._structure)

    @property
    def backbone_digest(self) -> str:
        return self.base.backbone_digest if self.base else self.digest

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
    """A class or function that returns a network. It may take `num_classes`."""

    def __init__(self, function: Callable[..., nn.Module]) -> None:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        super().__init__(f"module:{name}")
        self._function = function

    @cached_property
    def digest(self) -> str:
        # The function may require a number of outputs. Any fixed number will do for the hash.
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
    """A live module read back from a run's folder."""

    def __init__(self, path: Path) -> None:
        name, self._structure = load_structure(path)
        super().__init__(name)
        self._path = path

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


def _call_builder(
    call: Callable[..., Any], function: Callable[..., Any], outputs: int | None, name: str
) -> nn.Module:
    """Call a user's `function` through `call`, and validate the network that it returns."""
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
