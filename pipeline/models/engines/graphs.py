"""Turn a network or an exported program into a `torch.fx` graph of layers, and fold BatchNorm.

Callers verify the result with `EquivalenceCheck`.
"""

import copy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pipeline.models.network import DROPOUT_LAYERS, Network, class_columns, select_logits
from pipeline.models.spec import NetworkSpec

aten = torch.ops.aten

Shape = tuple[int | str, ...]
"""A batch-dependent size is the traced number or, in an exported graph, a formula."""

_EXPOSING_MEMORY = ("numpy", "tolist", "data_ptr", "storage", "untyped_storage")
_ASSERTIONS = (aten._assert_tensor_metadata.default, "_guards_fn")
_FUNCTIONS = {aten.relu.default: torch.relu, aten.add.Tensor: torch.add}


def trace_and_fold(network: Network) -> fx.GraphModule:
    """Trace a network symbolically, and fold its BatchNorms. This fails on some networks."""
    root = _Body(network)
    module = fx.GraphModule(root, _Tracer(network.spec).trace(root)).eval()
    [output] = module.graph.find_nodes(op="output")
    with module.graph.inserting_before(output):
        output.args = (_logits_and_features(module, output.args[0], network.spec),)
    return _fold_batch_norms(module)


def export_program(module: nn.Module, examples: tuple[Tensor, ...]) -> ExportedProgram:
    """Export a module with `torch.export`, with a dynamic batch size."""
    shapes = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch", min=1)
    for each in examples:
        shapes[each] = {0: batch}
    return torch.export.export(module, examples, dynamic_shapes=shapes)


def fold_program(program: fx.GraphModule) -> fx.GraphModule:
    """Copy an exported program as a graph of layers with shapes recorded, and fold its BatchNorms.

    The copy shares the program's tensors, and takes and returns flat tuples.
    """
    module = _copy_graph(program)
    for node in list(module.graph.nodes):
        sizes = node.meta["val"].shape if isinstance(node.meta.get("val"), Tensor) else ()
        node.meta["shape"] = tuple(each if isinstance(each, int) else str(each) for each in sizes)
        if node.target in _ASSERTIONS:
            module.graph.erase_node(node)
    for node in module.graph.nodes:
        _make_out_of_place(node)
    for node in module.graph.nodes:
        if node.target in _FUNCTIONS:
            node.target = _FUNCTIONS[node.target]
        elif node.target in _LAYERS and (layer := _layer_for(module, node)):
            node.args, node.kwargs = node.args[:1], {}
            set_layer(module, node, layer)
    _fold_batch_norms(module).graph.eliminate_dead_code()
    # Copy again, to free the weights from before folding.
    return _copy_graph(module)


def record_shapes(module: fx.GraphModule, images: Tensor) -> None:
    """Record each node's shape in a traced graph, by running it on two of the images."""
    ShapeProp(module).propagate(images[:2].clone())
    for node in module.graph.nodes:
        node.meta["shape"] = tuple(getattr(node.meta.get("tensor_meta"), "shape", ()))


# Editing a graph


def layer_of(module: fx.GraphModule, node: fx.Node) -> Any:
    """Return the layer that a node calls. None if it calls none, or the layer has hooks."""
    if node.op != "call_module":
        return None
    layer = module.get_submodule(str(node.target))
    return None if layer._forward_pre_hooks or layer._forward_hooks else layer


def set_layer(module: fx.GraphModule, node: fx.Node, layer: nn.Module) -> None:
    """Make a node call a new layer. Other nodes that share the old layer are unaffected."""
    node.op, node.target = "call_module", f"rewritten_{node.name}"
    module.add_module(node.target, layer)


def bypass(node: fx.Node, replacement: fx.Node) -> None:
    """Remove a node, and connect its users to `replacement`."""
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def shape_of(node: Any) -> Shape:
    """Return the recorded shape of a node's value, or () if it is not a tensor."""
    return tuple(node.meta.get("shape", ())) if isinstance(node, fx.Node) else ()


def only_user(node: fx.Node) -> fx.Node | None:
    """Return the node's consumer if it has exactly one."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def recompile(module: fx.GraphModule) -> fx.GraphModule:
    """Clean up and recompile an edited graph."""
    module.delete_all_unused_submodules()
    module.graph.lint()
    module.recompile()
    return module


def _fold_batch_norms(module: fx.GraphModule) -> fx.GraphModule:
    """Merge each BatchNorm into the convolution before it, and remove layers that do nothing."""
    for node in list(module.graph.nodes):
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
    return recompile(module)


# Symbolic tracing


class _Body(nn.Module):
    """Calls a network with its images alone, so that its other arguments keep their defaults."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.body, self._logits_at = copy.deepcopy(network.body), network.spec.logits_at
        self.variation = copy.deepcopy(network.variation)

    def forward(self, images: Tensor) -> Any:
        output = self.variation.run(self.body, images) if self.variation else self.body(images)
        return select_logits(output, self._logits_at)


class _Proxy(fx.Proxy):
    """A tracing proxy that cannot be passed to native code.

    A plain proxy has every attribute, so NumPy or ctypes read it as a buffer and crash.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _EXPOSING_MEMORY:
            raise AttributeError(f"A traced tensor has no {name}")
        return _Attribute(self, name)


class _Attribute(_Proxy, fx.proxy.Attribute):
    """A traced tensor's attribute, such as its `data`."""


class _Tracer(fx.Tracer):
    """Keeps the head as one node, whose input is the features. Traces into masked dropout."""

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


def _logits_and_features(
    module: fx.GraphModule, result: Any, spec: NetworkSpec
) -> tuple[fx.Node, fx.Node]:
    """Add nodes that compute `Network`'s logits and features, for the common kinds of head."""
    tracer = fx.proxy.GraphAppendingTracer(module.graph)

    def traced(node: Any) -> Any:
        return fx.Proxy(node, tracer)

    logits = traced(result)
    if spec.head is None:
        features = logits.flatten(1) if spec.embedding == "output" else logits[:, :0]
    else:
        head = module.graph.find_nodes(op="call_module", target=f"body.{spec.head}")[-1]
        given = traced(head.args[0])
        over_pixels = spec.embedding == "mean" and isinstance(layer_of(module, head), nn.Conv2d)
        features = given.flatten(2).mean(2) if over_pixels else given.flatten(1)
        logits = traced(head) if spec.ends_in_softmax else logits
    columns: Any = class_columns(logits.flatten(1), spec)
    return columns.node, features.node


# From ATen operators to layers


def _copy_graph(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph).eval()


def _make_out_of_place(node: fx.Node) -> None:
    """Turn an operator such as `add_` into `add`, or raise ValueError if that is unsafe."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return
    written: Any = node.args[0]
    made_by = getattr(written.target, "_schema", None)
    is_own = made_by and not any(each.alias_info for each in made_by.returns)
    name = schema.name.removeprefix("aten::")
    if not (name.endswith("_") and is_own and only_user(written)):
        raise ValueError(f"{name} writes to memory that may be shared")
    node.target = getattr(getattr(aten, name[:-1]), schema.overload_name or "default")


def _layer_for(module: fx.GraphModule, node: Any) -> nn.Module | None:
    """Return the layer equivalent to an operator, if all its other arguments are constant."""
    if any(each.op != "get_attr" for each in node.all_input_nodes[1:]):
        return None
    names = [each.name for each in node.target._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if given.pop(names[0]) in given.values():
        return None
    if node.target == aten.batch_norm.default and (given["training"] or len(shape_of(node)) != 4):
        return None
    given = dict(fx.map_arg(given, lambda each: attrgetter(str(each.target))(module)))
    layer = _LAYERS[node.target](given)
    for name in ("weight", "bias"):
        value = given.get(name)
        setattr(layer, name, None if value is None else nn.Parameter(value, requires_grad=False))
    return layer.eval()


def _make_conv(given: dict[str, Any]) -> nn.Module:
    outputs, inputs, *kernel = given["weight"].shape
    groups = given.get("groups", 1)
    geometry: Any = {n: tuple(given[n]) for n in ("stride", "padding", "dilation") if n in given}
    size: Any = tuple(kernel)
    return nn.Conv2d(inputs * groups, outputs, size, groups=groups, device="meta", **geometry)


def _make_linear(given: dict[str, Any]) -> nn.Module:
    outputs, inputs = given["weight"].shape
    return nn.Linear(inputs, outputs, device="meta")


def _make_batch_norm(given: dict[str, Any]) -> nn.Module:
    layer = nn.BatchNorm2d(len(given["running_mean"]), given["eps"])
    layer.running_mean, layer.running_var = given["running_mean"], given["running_var"]
    return layer


_LAYERS = {
    aten.conv2d.default: _make_conv,
    aten.linear.default: _make_linear,
    aten.batch_norm.default: _make_batch_norm,
}
