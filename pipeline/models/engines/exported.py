"""From a `torch.export` program to a graph of layers, such as tracing gives.

Exporting takes seconds, but also works where tracing fails, and shows all that a network does.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from pipeline.models.engines.graphs import finished, set_layer
from pipeline.models.engines.simplifying import constant, simplify

aten = torch.ops.aten

_FUNCTIONS = {aten.relu.default: torch.relu, aten.add.Tensor: torch.add}


def exported(module: nn.Module, examples: tuple[Tensor, ...]) -> ExportedProgram:
    """The program of a module that takes batches of images, for any batch size."""
    shapes = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch", min=1)
    for each in examples:
        shapes[each] = {0: batch}
    return torch.export.export(module, examples, dynamic_shapes=shapes)


def simplified(program: fx.GraphModule) -> fx.GraphModule:
    """A copy of a program's module without needless work, and with its shapes noted."""
    module = _copy(program)
    simplify(module)
    return _without_unused(module)


def as_layers(simple: fx.GraphModule) -> fx.GraphModule:
    """A copy of a simplified module that calls layers, where their weights are constant."""
    module = _copy(simple)
    for node in module.graph.nodes:
        if node.target in _FUNCTIONS:
            node.target = _FUNCTIONS[node.target]
        elif node.target in _LAYERS and (layer := _layer(module, node)):
            node.args, node.kwargs = node.args[:1], {}
            set_layer(module, node, layer)
    return _without_unused(module)


def _copy(module: fx.GraphModule) -> fx.GraphModule:
    """It shares the tensors, and takes and gives them flat."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph).eval()


def _without_unused(module: fx.GraphModule) -> fx.GraphModule:
    module.graph.eliminate_dead_code()
    return finished(_copy(module))


def _layer(module: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """The layer that does what an operator does, if all but its input is constant."""
    target: Any = node.target
    if any(each.op != "get_attr" for each in node.all_input_nodes[1:]):
        return None
    names = [each.name for each in target._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if given.pop(names[0]) in given.values():
        return None
    tensors = {name: constant(module, v) for name, v in given.items() if isinstance(v, fx.Node)}
    layer = _LAYERS[target](given | tensors)
    for name in ("weight", "bias"):
        value = nn.Parameter(tensors[name], requires_grad=False) if name in tensors else None
        setattr(layer, name, value)
    return layer


def _conv(given: dict[str, Any]) -> nn.Module:
    outputs, inputs, *kernel = given["weight"].shape
    groups = given.get("groups", 1)
    geometry: Any = {n: tuple(given[n]) for n in ("stride", "padding", "dilation") if n in given}
    size: Any = tuple(kernel)
    return nn.Conv2d(inputs * groups, outputs, size, groups=groups, device="meta", **geometry)


def _linear(given: dict[str, Any]) -> nn.Module:
    outputs, inputs = given["weight"].shape
    return nn.Linear(inputs, outputs, device="meta")


def _layer_norm(given: dict[str, Any]) -> nn.Module:
    return nn.LayerNorm(given["normalized_shape"], given.get("eps", 1e-5), device="meta")


_LAYERS = {
    aten.conv2d.default: _conv,
    aten.linear.default: _linear,
    aten.layer_norm.default: _layer_norm,
}
