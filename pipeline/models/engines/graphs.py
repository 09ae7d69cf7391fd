"""Turn a network into a `torch.fx` graph and optimise it. There are two routes:

- `trace_and_fold` uses symbolic tracing. It is instant, but fails on some networks.
- `export_program`, `simplify_graph` and `to_layer_graph` use `torch.export`. That takes seconds,
  but works on more networks and exposes every ATen operator.

Callers verify the result with `EquivalenceCheck`.
"""

import copy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_conv_bn_weights

from pipeline.models.engines.base import EquivalenceCheck, check_images
from pipeline.models.network import DROPOUT_LAYERS, Network, class_columns, select_logits
from pipeline.models.spec import NetworkSpec

Shape = tuple[int | str, ...]
"""A batch-dependent size is the traced number or, in an exported graph, a formula."""


_EXPOSING_MEMORY = ("numpy", "tolist", "data_ptr", "storage", "untyped_storage")


aten = torch.ops.aten

_ON_EACH_TOKEN = (
    aten.linear.default,
    aten.layer_norm.default,
    aten.gelu.default,
    aten.relu.default,
    aten.silu.default,
    aten.add.Tensor,
    aten.mul.Tensor,
)


_FUNCTIONS = {aten.relu.default: torch.relu, aten.add.Tensor: torch.add}


def trace_and_fold(network: Network) -> fx.GraphModule:
    """Trace a network, and fold each BatchNorm into the convolution before it."""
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
    return recompile(module)


def fold_if_equivalent(network: Network) -> fx.GraphModule | None:
    """Return `trace_and_fold(network)` if it reproduces the network's outputs, else None."""
    check = EquivalenceCheck(network, check_images(network.spec.preprocess))
    return check.try_rewrite(lambda: trace_and_fold(network))


def export_program(module: nn.Module, examples: tuple[Tensor, ...]) -> ExportedProgram:
    """Export a module with `torch.export`, with a dynamic batch size."""
    shapes = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch", min=1)
    for each in examples:
        shapes[each] = {0: batch}
    return torch.export.export(module, examples, dynamic_shapes=shapes)


def simplify_graph(program: fx.GraphModule) -> fx.GraphModule:
    """Return a simplified copy of an exported program's module, with shapes recorded."""
    module = _copy_graph(program)
    _simplify_in_place(module)
    return _without_unused(module)


def to_layer_graph(simple: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of a simplified graph that calls `nn` layers instead of ATen operators."""
    module = _copy_graph(simple)
    for node in module.graph.nodes:
        if node.target in _FUNCTIONS:
            node.target = _FUNCTIONS[node.target]
        elif node.target in _LAYERS and (layer := _layer_for(module, node)):
            node.args, node.kwargs = node.args[:1], {}
            set_layer(module, node, layer)
    return _without_unused(module)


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
        features = logits[:, :0]
    else:
        head = module.graph.find_nodes(op="call_module", target=f"body.{spec.head}")[-1]
        given = traced(head.args[0])
        over_pixels = spec.embedding == "mean" and isinstance(layer_of(module, head), nn.Conv2d)
        features = given.flatten(2).mean(2) if over_pixels else given.flatten(1)
        logits = traced(head) if spec.ends_in_softmax else logits
    columns: Any = class_columns(logits.flatten(1), spec)
    return columns.node, features.node


def _simplify_in_place(module: fx.GraphModule) -> None:
    """Apply all simplifications and record shapes. Raises ValueError on writes to shared memory."""
    for node in list(module.graph.nodes):
        sizes = node.meta["val"].shape if isinstance(node.meta.get("val"), Tensor) else ()
        node.meta["shape"] = tuple(each if isinstance(each, int) else str(each) for each in sizes)
        _remove_no_op(node)
    for node in module.graph.nodes:
        _make_out_of_place(node)
    for node in list(module.graph.nodes):
        _fold_constant(module, node)
    for node in reversed(list(module.graph.nodes)):
        _select_token_early(node)
    for node in list(module.graph.nodes):
        _delay_permute(module, node)
        _fold_scale(module, node)
        _fold_batch_norm(module, node)
        _convolve_shortcut(module, node)


def _constant_value(module: fx.GraphModule, node: Any) -> Any:
    """Return the tensor that a `get_attr` node refers to, or None for any other node."""
    is_stored = isinstance(node, fx.Node) and node.op == "get_attr"
    return attrgetter(node.target)(module) if is_stored else None


def _add_constant(module: fx.GraphModule, value: Tensor, before: fx.Node) -> fx.Node:
    name = f"constant_{len(module._buffers)}"
    module.register_buffer(name, value.detach())
    with module.graph.inserting_before(before):
        node = module.graph.get_attr(name)
    node.meta["shape"] = tuple(value.shape)
    return node


def _add_call(before: fx.Node, shape: Any, target: Any, *arguments: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta["shape"] = tuple(shape)
    return node


def _remove_no_op(node: fx.Node) -> None:
    """Remove input assertions, and operators that return their input unchanged."""
    if node.target in (aten._assert_tensor_metadata.default, "_guards_fn"):
        node.graph.erase_node(node)
    elif _is_identity(node):
        bypass(node, node.all_input_nodes[0])


def _is_identity(node: Any) -> bool:
    if node.target in (aten.dropout.default, aten.dropout_.default):
        return not node.args[2]
    if node.target == aten.slice.Tensor:
        return shape_of(node) == shape_of(node.args[0])
    if node.target == aten.to.dtype and not node.kwargs:
        return bool(node.args[1:] == (node.args[0].meta["val"].dtype,))
    return False


def _make_out_of_place(node: fx.Node) -> None:
    """Turn an operator such as `add_` into `add`, so that nodes can be moved and merged."""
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


def _fold_constant(module: fx.GraphModule, node: fx.Node) -> None:
    """Precompute an operator with constant inputs, such as a position embedding's resize."""
    tags = getattr(node.target, "tags", None)
    if tags is None or torch.Tag.nondeterministic_seeded in tags:
        return
    if all(each.op == "get_attr" for each in node.all_input_nodes):
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda each: _constant_value(module, each)
        )
        if isinstance(value := node.target(*args, **kwargs), Tensor):  # type: ignore[operator]
            bypass(node, _add_constant(module, value, node))


def _select_token_early(node: fx.Node) -> None:
    """Where one token of (N, tokens, width) is all that is used, compute only that one.

    A transformer reads its class token, so most of its last block is never needed.
    """
    shape, users = shape_of(node), list(node.users)
    if node.target not in _ON_EACH_TOKEN or len(shape) != 3 or not users:
        return
    if any(each.target != aten.select.int or each.args[1:] != users[0].args[1:] for each in users):
        return
    if users[0].args[1] != 1 or (
        node.target == aten.layer_norm.default and node.args[1] != [shape[2]]
    ):
        return
    is_linear = node.target == aten.linear.default
    operands = node.all_input_nodes[:1] if is_linear else node.all_input_nodes
    of_tokens = [each for each in operands if len(shape_of(each)) > 1]
    if any(shape_of(each)[:2] != shape[:2] or len(shape_of(each)) != 3 for each in of_tokens):
        return
    for each in of_tokens:
        one = _add_call(node, shape_of(each)[::2], aten.select.int, each, *users[0].args[1:])
        node.replace_input_with(each, one)
    node.meta["shape"] = shape[::2]
    for each in users:
        bypass(each, node)


def _delay_permute(module: fx.GraphModule, node: fx.Node) -> None:
    """Move a sum or product before a `permute`, so that it can fuse with the linear layer."""
    if node.target not in (aten.add.Tensor, aten.mul.Tensor) or node.kwargs:
        return
    if len(node.all_input_nodes) != 2:
        return
    permute, other = node.all_input_nodes
    if permute.target != aten.permute.default or not only_user(permute):
        return
    source, order = permute.all_input_nodes[0], permute.args[1]
    assert isinstance(order, list)
    fits = shape_of(node) == shape_of(permute) and len(shape_of(other)) == len(order)
    if source.target != aten.linear.default or not fits:
        return
    back = sorted(range(len(order)), key=lambda axis: order[axis] % len(order))
    if (value := _constant_value(module, other)) is not None:
        moved = _add_constant(module, value.permute(back), node)
    else:
        moved = _add_call(
            node, [shape_of(other)[n] for n in back], aten.permute.default, other, back
        )
    inner = _add_call(node, shape_of(source), node.target, source, moved)
    node.target, node.args = aten.permute.default, (inner, order)
    module.graph.erase_node(permute)
    _fold_scale(module, inner)


def _fold_scale(module: fx.GraphModule, node: fx.Node) -> None:
    """Fold a constant factor for each output of a linear layer into its weights."""
    if node.target != aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return
    linear, factor = node.all_input_nodes[0], _constant_value(module, node.args[1])
    if linear.target != aten.linear.default or factor is None or not only_user(linear):
        return
    weight, bias = (_constant_value(module, each) for each in (*linear.args, None)[1:3])
    if weight is None or bias is None or shape_of(node) != shape_of(linear):
        return
    if factor.numel() != len(weight) or factor.shape[-1:] != bias.shape:
        return
    scaled = weight * factor.reshape(-1, 1), bias * factor.flatten()
    linear.args = (linear.args[0], *(_add_constant(module, each, linear) for each in scaled))
    bypass(node, linear)


def _fold_batch_norm(module: fx.GraphModule, node: fx.Node) -> None:
    """Merge a BatchNorm into the convolution before it."""
    if node.target != aten.batch_norm.default:
        return
    conv: Any = node.args[0]
    scale, shift, mean, variance, training, _, epsilon = node.args[1:8]
    if training or conv.target != aten.conv2d.default or not only_user(conv) or conv.kwargs:
        return
    parts = (*(*conv.args, None)[1:3], mean, variance, scale, shift)
    values = [_constant_value(module, each) for each in parts]
    if any(part is not None and value is None for part, value in zip(parts, values, strict=True)):
        return
    assert isinstance(epsilon, float)
    merged = fuse_conv_bn_weights(*values[:4], epsilon, *values[4:])  # type: ignore[call-arg]
    conv.args = (
        conv.args[0],
        *(_add_constant(module, each, conv) for each in merged),
        *conv.args[3:],
    )
    bypass(node, conv)


def _convolve_shortcut(module: fx.GraphModule, node: Any) -> None:
    """Turn a shortcut that skips pixels and adds empty channels into a 1×1 convolution.

    onnxruntime would otherwise leave its fast layout for the rest of that stage of a ResNet.
    """
    if node.target != aten.pad.default or node.kwargs or len(shape_of(node)) != 4:
        return
    source, margins, *filling = node.args
    if len(margins) != 6 or any(margins[:4]) or not set(filling) <= {"constant", None, 0}:
        return
    strides: dict[int, int] = {}
    while source.target == aten.slice.Tensor and len(source.args) == 5:
        whole, axis, start, stop, step = source.args
        if axis not in {2, 3} - strides.keys() or start or (stop is not None and stop < 2**62):
            break
        source, strides[axis] = whole, step
    channels, dtype = shape_of(source)[1], node.meta["val"].dtype
    if strides and dtype == torch.float32 and isinstance(channels, int):
        identity = torch.eye(channels, device=node.meta["val"].device)
        weight = torch.nn.functional.pad(identity, (0, 0, *margins[4:]))[:, :, None, None]
        stride = [strides.get(2, 1), strides.get(3, 1)]
        node.target = aten.conv2d.default
        node.args = (source, _add_constant(module, weight, node), None, stride)


def _copy_graph(module: fx.GraphModule) -> fx.GraphModule:
    """Copy a graph, sharing its tensors. The copy takes and returns flat tuples."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph).eval()


def _without_unused(module: fx.GraphModule) -> fx.GraphModule:
    module.graph.eliminate_dead_code()
    return recompile(_copy_graph(module))


def _layer_for(module: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """Return the layer equivalent to an operator, if all its other arguments are constant."""
    target: Any = node.target
    if any(each.op != "get_attr" for each in node.all_input_nodes[1:]):
        return None
    names = [each.name for each in target._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if given.pop(names[0]) in given.values():
        return None
    tensors = {
        name: _constant_value(module, v) for name, v in given.items() if isinstance(v, fx.Node)
    }
    layer = _LAYERS[target](given | tensors)
    for name in ("weight", "bias"):
        value = nn.Parameter(tensors[name], requires_grad=False) if name in tensors else None
        setattr(layer, name, value)
    return layer


def _make_conv(given: dict[str, Any]) -> nn.Module:
    outputs, inputs, *kernel = given["weight"].shape
    groups = given.get("groups", 1)
    geometry: Any = {n: tuple(given[n]) for n in ("stride", "padding", "dilation") if n in given}
    size: Any = tuple(kernel)
    return nn.Conv2d(inputs * groups, outputs, size, groups=groups, device="meta", **geometry)


def _make_linear(given: dict[str, Any]) -> nn.Module:
    outputs, inputs = given["weight"].shape
    return nn.Linear(inputs, outputs, device="meta")


def _make_layer_norm(given: dict[str, Any]) -> nn.Module:
    return nn.LayerNorm(given["normalized_shape"], given.get("eps", 1e-5), device="meta")


_LAYERS = {
    aten.conv2d.default: _make_conv,
    aten.linear.default: _make_linear,
    aten.layer_norm.default: _make_layer_norm,
}
