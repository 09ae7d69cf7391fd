"""Large linear layers on oneDNN, with their weights packed once.

Transformers spend most of their time in these layers. It needs no tracing, so any network can
have it.
"""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.engines.onednn import LARGE_LINEAR, FusedLinear

_SEVERAL = 4
"""A network with fewer such layers has them in its head, where they take no time."""


class _PackedLinear(nn.Linear):
    """Still a linear layer, for the networks that read its weight or hook into it."""

    @cached_property
    def _packed(self) -> Any:
        # The method, since a layer would become a submodule.
        return FusedLinear(self, relu=False).forward

    def forward(self, x: Tensor) -> Any:
        return self._packed(x)


def _large_layers(network: nn.Module) -> list[nn.Linear]:
    # A layer with a hook may have its weight computed anew for each call.
    return [
        layer
        for layer in network.modules()
        if type(layer) is nn.Linear
        and layer.in_features * layer.out_features >= LARGE_LINEAR
        and not layer._forward_pre_hooks
    ]


def worth_packing(network: nn.Module) -> bool:
    """Whether large linear layers are a network's body, and not only its head."""
    return torch.backends.mkldnn.is_available() and len(_large_layers(network)) >= _SEVERAL


def packed(network: nn.Module) -> nn.Module:
    """A copy for float32 inference on the CPU. The caller checks it against the original."""
    # Tensors are shared: inference changes none, and those that are packed cannot be copied.
    owned = [value for layer in network.modules() for value in vars(layer).values()]
    tensors = [*network.parameters(), *(each for each in owned if isinstance(each, Tensor))]
    module = copy.deepcopy(network, {id(each): each for each in tensors})
    for layer in _large_layers(module):
        layer.__class__ = _PackedLinear
    return module
