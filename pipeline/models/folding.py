"""Rewriting a network for inference: BatchNorm folded, and on the CPU convolutions fused.

These are the rewrites that `torch.compile` makes with freezing, without its minute of compiling
for each member or its need for a C++ compiler. The caller checks the result against the original.
"""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pipeline.models.network import Network, logits_in
from pipeline.models.spec import NetworkSpec
from pipeline.models.variations import DROPOUT_LAYERS


class _Body(nn.Module):
    """Calls a network with its images alone, so that its other arguments keep their defaults."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.body, self._logits_at = copy.deepcopy(network.body), network.spec.logits_at
        self.variation = copy.deepcopy(network.variation)

    def forward(self, images: Tensor) -> Any:
        output = self.variation.run(self.body, images) if self.variation else self.body(images)
        return logits_in(output, self._logits_at)


class _Tracer(fx.Tracer):
    """Keeps the head as one call, whose input is the features. Masks take dropout's place."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self._head, self._masked = f"body.{spec.head}", spec.masks is not None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if self._masked and isinstance(m, DROPOUT_LAYERS):
            return False
        whole = isinstance(m, nn.Linear) or module_qualified_name == self._head
        return whole or super().is_leaf_module(m, module_qualified_name)


def folded(network: Network) -> fx.GraphModule:
    """The network as a graph with each BatchNorm after a convolution folded into it."""
    root = _Body(network)
    module = fx.GraphModule(root, _Tracer(network.spec).trace(root)).eval()
    graph = module.graph
    [output] = graph.find_nodes(op="output")
    with graph.inserting_before(output):
        output.args = (_logits_and_features(module, output.args[0], network.spec),)

    for node in list(graph.nodes):
        layer, source = _layer(module, node), node.args[0] if node.args else None
        if not isinstance(source, fx.Node):
            continue
        if type(layer) in (nn.Identity, nn.Dropout, nn.Dropout2d):
            _bypass(node, source)
        elif type(layer) is nn.BatchNorm2d and layer.running_mean is not None:
            conv = _layer(module, source)
            if type(conv) is nn.Conv2d and len(source.users) == 1:
                _set_layer(module, source, fuse_conv_bn_eval(conv, layer))
                _bypass(node, source)
    return _finished(module)


def _logits_and_features(
    module: fx.GraphModule, result: Any, spec: NetworkSpec
) -> tuple[fx.Node, fx.Node]:
    """Nodes for what `Network` makes of its body's result, in the usual cases."""
    tracer = fx.proxy.GraphAppendingTracer(module.graph)

    def traced(node: Any) -> Any:
        return fx.Proxy(node, tracer)

    logits = traced(result)
    if spec.head is None:
        features = logits[:, :0]
    else:
        head = module.graph.find_nodes(op="call_module", target=f"body.{spec.head}")[-1]
        given = traced(head.args[0])
        over_pixels = spec.embedding == "mean" and isinstance(_layer(module, head), nn.Conv2d)
        features = given.flatten(2).mean(2) if over_pixels else given.flatten(1)
        logits = traced(head) if spec.ends_in_softmax else logits
    logits = logits.flatten(1)
    if spec.one_logit:
        logits = torch.cat([-logits / 2, logits / 2], 1)
    if spec.keep is not None:
        logits = logits[:, list(spec.keep)]
    return logits.node, features.node


class _FusedConv(nn.Module):
    """oneDNN's convolution with weights packed once, and an add and a ReLU in the same pass."""

    def __init__(self, conv: nn.Conv2d, input_shape: list[int], relu: bool) -> None:
        super().__init__()
        self._geometry = [list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups]
        weight = conv.weight.detach().contiguous(memory_format=torch.channels_last)
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(
            weight, *self._geometry, input_shape
        )
        self._bias = None if conv.bias is None else conv.bias.detach()
        self._relu = relu
        self.in_place = False
        """Whether the sum may overwrite what is added, which saves a pass over new memory."""

    def forward(self, x: Tensor, added: Tensor | None = None) -> Any:
        convolve = torch.ops.mkldnn._convolution_pointwise
        layer = (self._weight, self._bias, *self._geometry)
        if added is None:
            return convolve.default(x, *layer, "relu" if self._relu else "none", [], "")
        fused: tuple[Any, ...] = ("add", None, "relu" if self._relu else None, [], "")
        if self.in_place:
            return torch.ops.mkldnn._convolution_pointwise_.binary(added, x, *layer, *fused)
        return convolve.binary(x, added, *layer, *fused)


def fused_for_cpu(graph_module: fx.GraphModule, images: Tensor) -> fx.GraphModule:
    """A folded network with its convolutions fused, tuned for batches like `images`."""
    module = copy.deepcopy(graph_module)
    ShapeProp(module).propagate(images[:2].clone())
    for node in list(module.graph.nodes):
        conv = _layer(module, node)
        if type(conv) is not nn.Conv2d or isinstance(conv.padding, str):
            continue
        if conv.padding_mode != "zeros" or len(node.args) != 1:
            continue
        shape = [len(images), *_shape(node.args[0])[1:]]
        if (add := _only_user(node)) and (added := _other_summand(add, node)):
            # The other summand may be computed later, so the convolution moves to the addition.
            add.prepend(node)
            node.args = (node.args[0], added)
            _bypass(add, node)
        after = _only_user(node)
        relu = after is not None and _is_relu(module, after)
        if after and relu:
            _bypass(after, node)
        _set_layer(module, node, _FusedConv(conv, shape, relu))
    for node in module.graph.nodes:
        if isinstance(layer := _layer(module, node), _FusedConv) and len(node.args) == 2:
            layer.in_place = _spent(module, node.args[1], node)
    return _finished(module)


def _spent(module: fx.GraphModule, added: fx.Node, node: fx.Node) -> bool:
    """Whether nothing needs `added` after `node`. Only convolutions are known to make no views."""
    return added is not node.args[0] and all(
        isinstance(_layer(module, each), _FusedConv) and each <= node
        for each in (added, *added.users)
    )


def _layer(module: fx.GraphModule, node: fx.Node) -> Any:
    return module.get_submodule(str(node.target)) if node.op == "call_module" else None


def _set_layer(module: fx.GraphModule, node: fx.Node, layer: nn.Module) -> None:
    """Give one call its own layer, since others may share the old one."""
    node.target = f"rewritten_{node.name}"
    module.add_module(node.target, layer)


def _bypass(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def _shape(node: Any) -> tuple[int, ...]:
    return tuple(getattr(node.meta.get("tensor_meta"), "shape", ()))


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _other_summand(add: fx.Node, node: fx.Node) -> fx.Node | None:
    if add.target not in (operator.add, torch.add) or add.kwargs or len(node.args) != 1:
        return None
    others = [each for each in add.args if isinstance(each, fx.Node) and each is not node]
    return others[0] if len(others) == 1 and _shape(others[0]) == _shape(node) else None


def _is_relu(module: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        return type(_layer(module, node)) is nn.ReLU
    return node.target in (torch.relu, torch.relu_, nn.functional.relu, "relu", "relu_")


def _finished(module: fx.GraphModule) -> fx.GraphModule:
    module.delete_all_unused_submodules()
    module.graph.lint()
    module.recompile()
    return module
