"""Putting a graph's convolutions and large linear layers on fused layers, for the CPU.

These are the rewrites that `torch.compile` makes with freezing, without its minute of compiling
for each member or its need for a C++ compiler. The caller checks the result against the original.
"""

import copy
import operator

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp

from pipeline.models.engines.graphs import (
    bypass,
    finished,
    layer_of,
    only_user,
    set_layer,
    shape_of,
)
from pipeline.models.engines.onednn import LARGE_LINEAR, FusedConv, FusedLayer, FusedLinear
from pipeline.models.engines.winograd import WinogradConv, suits_winograd


def note_shapes(module: fx.GraphModule, images: Tensor) -> None:
    """Run a traced graph, which knows no shapes, on two of the images."""
    ShapeProp(module).propagate(images[:2].clone())
    for node in module.graph.nodes:
        node.meta["shape"] = tuple(getattr(node.meta.get("tensor_meta"), "shape", ()))


def fused(graph: fx.GraphModule, batch_size: int) -> fx.GraphModule:
    """A copy of a graph whose shapes are noted, tuned for batches of that size."""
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
            set_layer(module, node, FusedLinear(layer, relu))
        elif suits_winograd(layer, tuple(shape)):
            set_layer(module, node, WinogradConv(layer, relu))
        else:
            set_layer(module, node, FusedConv(layer, relu))
    for node in module.graph.nodes:
        if isinstance(layer := layer_of(module, node), FusedLayer) and len(node.args) == 2:
            layer.in_place = _spent(module, node.args[1], node)
    return finished(module)


def has_winograd(module: nn.Module) -> bool:
    """Whether any layer suited it."""
    return any(isinstance(each, WinogradConv) for each in module.modules())


def _can_fuse(layer: nn.Module | None, node: fx.Node) -> bool:
    if type(layer) not in (nn.Conv2d, nn.Linear) or len(node.args) != 1:
        return False
    assert isinstance(layer, nn.Conv2d | nn.Linear)
    if layer.weight.dtype != torch.float32:
        return False
    if isinstance(layer, nn.Linear):
        # One row an image is too little work to gain.
        return layer.weight.numel() >= LARGE_LINEAR and len(shape_of(node.args[0])) > 2
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _spent(module: fx.GraphModule, added: fx.Node, node: fx.Node) -> bool:
    """Whether nothing needs `added` after `node`. Only some layers are known to make no views."""
    makes_new = (FusedLayer, nn.LayerNorm)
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
