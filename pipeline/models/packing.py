"""Large linear layers on oneDNN, with their weights packed once.

Transformers spend most of their time in these layers. torch gives them to MKL, which runs at
about half of oneDNN's rate on AMD's CPUs. It needs no tracing, so any network can have it.
"""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

_LARGE = 1 << 16
"""The weights from which a layer is worth packing."""
_SEVERAL = 4
"""A network with fewer such layers has them in its head, where they take no time."""


class _PackedLinear(nn.Linear):
    """Still a linear layer, for the networks that read its weight or hook into it."""

    @cached_property
    def _packed(self) -> Any:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), None)

    def forward(self, x: Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, "none", [], "")


def _large_layers(network: nn.Module) -> list[nn.Linear]:
    # A layer with a hook may have its weight computed anew for each call.
    return [
        layer
        for layer in network.modules()
        if type(layer) is nn.Linear
        and layer.in_features * layer.out_features >= _LARGE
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
