"""Architectures: everything that can build a network, and the lookup from what the user gives.

An ARCH is the text form: `cnn`, `resnet50`, `timm:NAME`, `hf:NAME` or `FILE.py:FUNCTION`.
"""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from pipeline.models.architectures.base import Architecture
from pipeline.models.architectures.hub import ConfigArchitecture, HubArchitecture
from pipeline.models.architectures.libraries import library_architecture
from pipeline.models.architectures.user import (
    FileArchitecture,
    FunctionArchitecture,
    ModuleArchitecture,
    PickledArchitecture,
)
from pipeline.models.huggingface import CONFIG_SUFFIX, HUB
from pipeline.models.structure import STRUCTURE_SUFFIX
from pipeline.models.user_code import is_reference
from store.errors import UserError

__all__ = ["Architecture", "architecture_of", "find_architecture"]


def find_architecture(name: str) -> Architecture:
    """Return the architecture for an ARCH, or for the path of code kept in a run's folder."""
    if is_reference(name):
        return FileArchitecture(name)
    if name.endswith(STRUCTURE_SUFFIX):
        return PickledArchitecture(Path(name))
    if name.startswith(HUB):
        return HubArchitecture(name)
    if name.endswith(CONFIG_SUFFIX):
        return ConfigArchitecture.read(Path(name))
    return library_architecture(name)


def architecture_of(given: str | nn.Module | Callable[..., nn.Module]) -> Architecture:
    """Return the architecture for an ARCH, a live module, or a function that returns a module."""
    if isinstance(given, str):
        return find_architecture(given)
    if isinstance(given, nn.Module):
        return ModuleArchitecture(given)
    if callable(given):
        return FunctionArchitecture(given)
    raise UserError(f"An architecture is a text, a torch.nn.Module or a function, not {given!r}.")
