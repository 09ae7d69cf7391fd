"""Fast float32 layers for the CPU (oneDNN and Winograd), and the passes that swap them in.

These are the rewrites that `torch.compile` makes with freezing, without its minute of compiling for
each member or its need for a C++ compiler. Callers verify the result with `EquivalenceCheck`.
"""

import copy
import math
import operator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from pipeline.models.engines.graphs import (
    Shape,
    bypass,
    layer_of,
    only_user,
    recompile,
    set_layer,
    shape_of,
)

_MIN_LINEAR_WEIGHTS = 1 << 15
"""Smaller linear layers are not worth packing."""

WINOGRAD_MIN_BATCH = 8
"""The batch size at which a ResNet's last stage has enough Winograd tiles, at 224 px."""

_WINOGRAD_MIN_CHANNELS = 128
"""With fewer channels, Winograd's transforms cost more time than the method saves."""
_WINOGRAD_MIN_TILES = 32
"""With fewer tiles, reading Winograd's 4× larger weights costs more than the method saves."""

_WINOGRAD_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
"""Winograd's interpolation points, besides infinity. They give less error than 0, ±1 and ±2."""

_MIN_PACKED_LAYERS = 4
"""With fewer large linear layers, they are all in the head and take almost no time."""


def fuse_layers(graph: fx.GraphModule, batch_size: int) -> fx.GraphModule:
    """Return a copy of a graph with fused layers for that batch size. It needs recorded shapes."""
    module = fx.GraphModule(graph, copy.deepcopy(graph.graph)).eval()
    for node in list(module.graph.nodes):
        layer = layer_of(module, node)
        if not _can_fuse(layer, node):
            continue
        sizes = [size for size in shape_of(node.args[0])[1:] if isinstance(size, int)]
        shape = [batch_size, *sizes]
        if (add := only_user(node)) and (added := _other_summand(add, node)):
            # The other summand may be computed later, so the layer moves to the addition.
            add.prepend(node)
            node.args = (node.args[0], added)
            bypass(add, node)
        after = only_user(node)
        relu = after is not None and _is_relu(module, after)
        if after and relu:
            bypass(after, node)
        if isinstance(layer, nn.Linear):
            set_layer(module, node, _FusedLinear(layer, relu))
        elif _suits_winograd(layer, tuple(shape)):
            set_layer(module, node, WinogradConv(layer, relu))
        else:
            set_layer(module, node, FusedConv(layer, relu))
    for node in module.graph.nodes:
        if isinstance(layer := layer_of(module, node), _FusedLayer) and len(node.args) == 2:
            layer.in_place = _can_overwrite(module, node.args[1], node)
    return recompile(module)


def has_winograd(module: nn.Module) -> bool:
    """Whether any layer uses Winograd's method."""
    return any(isinstance(each, WinogradConv) for each in module.modules())


def worth_packing(network: nn.Module) -> bool:
    """Whether the network has enough large linear layers to gain, as transformers do."""
    return (
        torch.backends.mkldnn.is_available() and len(_large_layers(network)) >= _MIN_PACKED_LAYERS
    )


def pack_linear_layers(network: nn.Module) -> nn.Module:
    """Return a copy whose large linear layers run on oneDNN. This needs no tracing."""
    # Tensors are shared: inference changes none, and those that are packed cannot be copied.
    owned = [value for layer in network.modules() for value in vars(layer).values()]
    tensors = [*network.parameters(), *(each for each in owned if isinstance(each, Tensor))]
    module = copy.deepcopy(network, {id(each): each for each in tensors})
    for layer in _large_layers(module):
        layer.__class__ = _PackedLinear
    return module


class _FusedLayer(nn.Module):
    """Computes `layer(x) + added`, then an optional ReLU, in one pass. `added` is optional."""

    in_place = False
    """Whether the result may overwrite `added`, which saves a pass over new memory."""


class FusedConv(_FusedLayer):
    """A convolution on oneDNN, with packed weights."""

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        self._geometry = [list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups]
        self._packed: tuple[object, Tensor] = (None, conv.weight.detach())
        self._bias = None if conv.bias is None else conv.bias.detach()
        self._relu = relu

    def _weight_for(self, x: Tensor) -> Tensor:
        """The weights in the layout that oneDNN wants for this input, kept until that changes.

        In another layout, one image can take ten times as long.
        """
        wanted, (kept, weight) = (x.shape, torch.get_num_threads()), self._packed
        if kept != wanted:
            dense = weight.to_dense().contiguous(memory_format=torch.channels_last)
            weight = torch.ops.mkldnn._reorder_convolution_weight(dense, *self._geometry, x.shape)
            self._packed = wanted, weight
        return weight

    def forward(self, x: Tensor, added: Tensor | None = None) -> Any:
        convolve = torch.ops.mkldnn._convolution_pointwise
        layer = (self._weight_for(x), self._bias, *self._geometry)
        if added is None:
            return convolve.default(x, *layer, "relu" if self._relu else "none", [], "")
        fused: tuple[Any, ...] = ("add", None, "relu" if self._relu else None, [], "")
        if self.in_place:
            return torch.ops.mkldnn._convolution_pointwise_.binary(added, x, *layer, *fused)
        return convolve.binary(x, added, *layer, *fused)


class _FusedLinear(FusedConv):
    """A linear layer as a 1×1 convolution over one row of pixels.

    That is oneDNN's fastest product with packed weights: with AVX2, its own linear layer is a
    sixth slower. torch's goes to MKL, which reaches half of the rate on AMD's CPUs with AVX-512.
    """

    def __init__(self, linear: nn.Linear, relu: bool) -> None:
        conv = nn.Conv2d(linear.in_features, linear.out_features, 1, device="meta")
        conv.weight = nn.Parameter(linear.weight.detach()[:, :, None, None], requires_grad=False)
        conv.bias = linear.bias
        super().__init__(conv, relu)

    def forward(self, x: Tensor, added: Tensor | None = None) -> Any:
        result = super().forward(_as_pixels(x), None if added is None else _as_pixels(added))
        return result.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _as_pixels(rows: Tensor) -> Tensor:
    return rows.contiguous().view(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)


def _vandermonde(terms: int) -> Tensor:
    """Return the matrix that maps a polynomial's coefficients to its values at the points."""
    rows = [[point**power for power in range(terms)] for point in _WINOGRAD_POINTS]
    return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)


def _suits_winograd(conv: nn.Conv2d, input_shape: Shape) -> bool:
    """Whether Winograd's method is faster for this input. That is established only for AVX2."""
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return False
    images, channels, height, width = map(int, input_shape)
    plain = conv.stride == conv.dilation == conv.padding == (1, 1) and conv.groups == 1
    tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
    wide = min(channels, conv.out_channels) >= _WINOGRAD_MIN_CHANNELS
    return conv.kernel_size == (3, 3) and plain and wide and tiles >= _WINOGRAD_MIN_TILES


class WinogradConv(_FusedLayer):
    """A 3×3 convolution (stride 1, padding 1) by Winograd's F(4×4, 3×3).

    Each 6×6 tile d of the input gives 4×4 outputs as Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A (Lavin & Gray, 2016),
    with a quarter of the multiplications. Summed over the channels, these are 36 matrix products.
    """

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        a, g = _vandermonde(4).T.contiguous(), _vandermonde(3)
        b = torch.linalg.inv(_vandermonde(6)).T.contiguous()
        self._input_transform, self._output_transform = (
            torch.kron(b, b).float(),
            torch.kron(a, a).float(),
        )
        taps = conv.weight.detach().double().permute(2, 3, 1, 0).reshape(9, -1)
        self._weight = (torch.kron(g, g) @ taps).float().view(36, conv.in_channels, -1)
        self._bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias.detach()
        self._relu = relu

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        images, channels, height, width = x.shape
        down, across = math.ceil(height / 4), math.ceil(width / 4)
        margins = (0, 0, 1, 4 * across + 1 - width, 1, 4 * down + 1 - height)
        padded = nn.functional.pad(x.permute(0, 2, 3, 1), margins)
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
        transformed = (self._input_transform @ tiles.reshape(36, -1)).view(36, -1, channels)
        products = torch.bmm(transformed, self._weight)
        outputs = (self._output_transform @ products.view(36, -1)).view(
            4, 4, images, down, across, -1
        )
        whole = x.new_empty(images, down, 4, across, 4, len(self._bias))
        torch.add(outputs.permute(2, 3, 0, 4, 1, 5), self._bias, out=whole)
        result = whole.view(images, 4 * down, 4 * across, -1)[:, :height, :width].contiguous()
        result = result.permute(0, 3, 1, 2)
        if added is not None:
            result += added
        return result.relu_() if self._relu else result


class _PackedLinear(nn.Linear):
    """A packed layer that is still an `nn.Linear`, for networks that read or hook it."""

    @cached_property
    def _packed(self) -> Any:
        # Keep the bound method: the layer itself would be registered as a submodule.
        return _FusedLinear(self, relu=False).forward

    def forward(self, x: Tensor) -> Any:
        return self._packed(x)


def _large_layers(network: nn.Module) -> list[nn.Linear]:
    # A layer with a hook may have its weight computed anew for each call.
    return [
        layer
        for layer in network.modules()
        if type(layer) is nn.Linear
        and layer.in_features * layer.out_features >= _MIN_LINEAR_WEIGHTS
        and not layer._forward_pre_hooks
    ]


def _can_fuse(layer: nn.Module | None, node: fx.Node) -> bool:
    if type(layer) not in (nn.Conv2d, nn.Linear) or len(node.args) != 1:
        return False
    assert isinstance(layer, nn.Conv2d | nn.Linear)
    if layer.weight.dtype != torch.float32:
        return False
    if isinstance(layer, nn.Linear):
        # With only one row for each image, there is too little work to gain anything.
        return layer.weight.numel() >= _MIN_LINEAR_WEIGHTS and len(shape_of(node.args[0])) > 2
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _can_overwrite(module: fx.GraphModule, added: fx.Node, node: fx.Node) -> bool:
    """Whether `added` is unused after `node`, and certainly has no views."""
    makes_new = (_FusedLayer, nn.LayerNorm)
    return added is not node.args[0] and all(
        isinstance(layer_of(module, each), makes_new) and each <= node
        for each in (added, *added.users)
    )


def _other_summand(add: fx.Node, node: fx.Node) -> fx.Node | None:
    if add.target not in (operator.add, torch.add) or add.kwargs or len(node.args) != 1:
        return None
    others = [each for each in add.args if isinstance(each, fx.Node) and each is not node]
    return others[0] if len(others) == 1 and shape_of(others[0]) == shape_of(node) else None


def _is_relu(module: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        return type(layer_of(module, node)) is nn.ReLU
    return node.target in (torch.relu, torch.relu_, nn.functional.relu, "relu", "relu_")
