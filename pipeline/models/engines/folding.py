"""Tracing a network into a graph of layers, with BatchNorm folded. It takes a moment."""

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pipeline.models.engines.check import RewriteCheck, check_images
from pipeline.models.engines.graphs import bypass, finished, layer_of, set_layer
from pipeline.models.network import Network, logits_in
from pipeline.models.spec import NetworkSpec
from pipeline.models.variations import DROPOUT_LAYERS

_EXPOSING_MEMORY = ("numpy", "tolist", "data_ptr", "storage", "untyped_storage")


class _Body(nn.Module):
    """Calls a network with its images alone, so that its other arguments keep their defaults."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.body, self._logits_at = copy.deepcopy(network.body), network.spec.logits_at
        self.variation = copy.deepcopy(network.variation)

    def forward(self, images: Tensor) -> Any:
        output = self.variation.run(self.body, images) if self.variation else self.body(images)
        return logits_in(output, self._logits_at)


class _Proxy(fx.Proxy):
    """Stands for a tensor while tracing, and cannot be handed to native code.

    A plain proxy has every attribute, so NumPy or ctypes read it as a buffer and crash.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _EXPOSING_MEMORY:
            raise AttributeError(f"A traced tensor has no {name}")
        return _Attribute(self, name)


class _Attribute(_Proxy, fx.proxy.Attribute):
    """A traced tensor's attribute, such as its `data`."""


class _Tracer(fx.Tracer):
    """Keeps the head as one call, whose input is the features. Masks take dropout's place."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self._head, self._masked = f"body.{spec.head}", spec.masks is not None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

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
        layer, source = layer_of(module, node), node.args[0] if node.args else None
        if not isinstance(source, fx.Node):
            continue
        if type(layer) in (nn.Identity, nn.Dropout, nn.Dropout2d):
            bypass(node, source)
        elif type(layer) is nn.BatchNorm2d and layer.running_mean is not None:
            conv = layer_of(module, source)
            if type(conv) is nn.Conv2d and len(source.users) == 1:
                set_layer(module, source, fuse_conv_bn_eval(conv, layer))
                bypass(node, source)
    return finished(module)


def faithfully_folded(network: Network) -> fx.GraphModule | None:
    """The folded graph, if there is one that gives the network's outputs."""
    check = RewriteCheck(network, check_images(network.spec.preprocess))
    return check.faithful(lambda: folded(network))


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
        over_pixels = spec.embedding == "mean" and isinstance(layer_of(module, head), nn.Conv2d)
        features = given.flatten(2).mean(2) if over_pixels else given.flatten(1)
        logits = traced(head) if spec.ends_in_softmax else logits
    logits = logits.flatten(1)
    if spec.one_logit:
        logits = torch.cat([-logits / 2, logits / 2], 1)
    if spec.keep is not None:
        logits = logits[:, list(spec.keep)]
    return logits.node, features.node
