"""Small edits of, and questions about, a network's `torch.fx` graph."""

import copy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_conv_bn_weights

from pipeline.models.engines.base import EquivalenceCheck, check_images
from pipeline.models.network import DROPOUT_LAYERS, Network, select_logits
from pipeline.models.spec import NetworkSpec

Shape = tuple[int | str, ...]
"""A size that depends on the batch's is a number of the traced batch, or else a formula."""


def layer_of(module: fx.GraphModule, node: fx.Node) -> Any:
    """The layer that a node calls, if it calls one. A layer with hooks may do anything: None."""
    if node.op != "call_module":
        return None
    layer = module.get_submodule(str(node.target))
    return None if layer._forward_pre_hooks or layer._forward_hooks else layer


def set_layer(module: fx.GraphModule, node: fx.Node, layer: nn.Module) -> None:
    """Give one call its own layer, since others may share the old one."""
    node.op, node.target = "call_module", f"rewritten_{node.name}"
    module.add_module(node.target, layer)


def bypass(node: fx.Node, replacement: fx.Node) -> None:
    """Remove a node, whose users get another's value."""
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def shape_of(node: Any) -> Shape:
    """The shape of a node's value, as it was noted. Empty where that is no tensor."""
    return tuple(node.meta.get("shape", ())) if isinstance(node, fx.Node) else ()


def only_user(node: fx.Node) -> fx.Node | None:
    """The one node that takes this one's value, if there is just one."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def recompile(module: fx.GraphModule) -> fx.GraphModule:
    """An edited graph, ready to run."""
    module.delete_all_unused_submodules()
    module.graph.lint()
    module.recompile()
    return module


_EXPOSING_MEMORY = ("numpy", "tolist", "data_ptr", "storage", "untyped_storage")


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


def trace_and_fold(network: Network) -> fx.GraphModule:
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
    return recompile(module)


def fold_if_equivalent(network: Network) -> fx.GraphModule | None:
    """The folded graph, if there is one that gives the network's outputs."""
    check = EquivalenceCheck(network, check_images(network.spec.preprocess))
    return check.try_rewrite(lambda: trace_and_fold(network))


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


def simplify(module: fx.GraphModule) -> None:
    """Edit the graph, and note its shapes. Raises ValueError where it writes to shared memory."""
    for node in list(module.graph.nodes):
        sizes = node.meta["val"].shape if isinstance(node.meta.get("val"), Tensor) else ()
        node.meta["shape"] = tuple(each if isinstance(each, int) else str(each) for each in sizes)
        _drop_if_idle(node)
    for node in module.graph.nodes:
        _write_anew(node)
    for node in list(module.graph.nodes):
        _compute_if_constant(module, node)
    for node in reversed(list(module.graph.nodes)):
        _select_first(node)
    for node in list(module.graph.nodes):
        _permute_last(module, node)
        _scale_weights(module, node)
        _fold_batch_norm(module, node)
        _convolve_shortcut(module, node)


def constant(module: fx.GraphModule, node: Any) -> Any:
    """The stored value that a node stands for, or None."""
    is_stored = isinstance(node, fx.Node) and node.op == "get_attr"
    return attrgetter(node.target)(module) if is_stored else None


def _stored(module: fx.GraphModule, value: Tensor, before: fx.Node) -> fx.Node:
    name = f"constant_{len(module._buffers)}"
    module.register_buffer(name, value.detach())
    with module.graph.inserting_before(before):
        node = module.graph.get_attr(name)
    node.meta["shape"] = tuple(value.shape)
    return node


def _call(before: fx.Node, shape: Any, target: Any, *arguments: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta["shape"] = tuple(shape)
    return node


def _drop_if_idle(node: fx.Node) -> None:
    """Checks of the inputs, and operators that give their input back."""
    if node.target in (aten._assert_tensor_metadata.default, "_guards_fn"):
        node.graph.erase_node(node)
    elif _changes_nothing(node):
        bypass(node, node.all_input_nodes[0])


def _changes_nothing(node: Any) -> bool:
    if node.target in (aten.dropout.default, aten.dropout_.default):
        return not node.args[2]
    if node.target == aten.slice.Tensor:
        return shape_of(node) == shape_of(node.args[0])
    if node.target == aten.to.dtype and not node.kwargs:
        return bool(node.args[1:] == (node.args[0].meta["val"].dtype,))
    return False


def _write_anew(node: fx.Node) -> None:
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


def _compute_if_constant(module: fx.GraphModule, node: fx.Node) -> None:
    """Such as position embeddings, which a transformer resizes in every pass."""
    tags = getattr(node.target, "tags", None)
    if tags is None or torch.Tag.nondeterministic_seeded in tags:
        return
    if all(each.op == "get_attr" for each in node.all_input_nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: constant(module, each))
        if isinstance(value := node.target(*args, **kwargs), Tensor):  # type: ignore[operator]
            bypass(node, _stored(module, value, node))


def _select_first(node: fx.Node) -> None:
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
        one = _call(node, shape_of(each)[::2], aten.select.int, each, *users[0].args[1:])
        node.replace_input_with(each, one)
    node.meta["shape"] = shape[::2]
    for each in users:
        bypass(each, node)


def _permute_last(module: fx.GraphModule, node: fx.Node) -> None:
    """Move a sum or product ahead of a `permute`, next to the linear layer that can take it in."""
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
    if (value := constant(module, other)) is not None:
        moved = _stored(module, value.permute(back), node)
    else:
        moved = _call(node, [shape_of(other)[n] for n in back], aten.permute.default, other, back)
    inner = _call(node, shape_of(source), node.target, source, moved)
    node.target, node.args = aten.permute.default, (inner, order)
    module.graph.erase_node(permute)
    _scale_weights(module, inner)


def _scale_weights(module: fx.GraphModule, node: fx.Node) -> None:
    """Fold a constant factor for each output of a linear layer into its weights."""
    if node.target != aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return
    linear, factor = node.all_input_nodes[0], constant(module, node.args[1])
    if linear.target != aten.linear.default or factor is None or not only_user(linear):
        return
    weight, bias = (constant(module, each) for each in (*linear.args, None)[1:3])
    if weight is None or bias is None or shape_of(node) != shape_of(linear):
        return
    if factor.numel() != len(weight) or factor.shape[-1:] != bias.shape:
        return
    scaled = weight * factor.reshape(-1, 1), bias * factor.flatten()
    linear.args = (linear.args[0], *(_stored(module, each, linear) for each in scaled))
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
    values = [constant(module, each) for each in parts]
    if any(part is not None and value is None for part, value in zip(parts, values, strict=True)):
        return
    assert isinstance(epsilon, float)
    merged = fuse_conv_bn_weights(*values[:4], epsilon, *values[4:])  # type: ignore[call-arg]
    conv.args = (conv.args[0], *(_stored(module, each, conv) for each in merged), *conv.args[3:])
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
        node.args = (source, _stored(module, weight, node), None, stride)


_FUNCTIONS = {aten.relu.default: torch.relu, aten.add.Tensor: torch.add}


def export_program(module: nn.Module, examples: tuple[Tensor, ...]) -> ExportedProgram:
    """The program of a module that takes batches of images, for any batch size."""
    shapes = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch", min=1)
    for each in examples:
        shapes[each] = {0: batch}
    return torch.export.export(module, examples, dynamic_shapes=shapes)


def simplify_graph(program: fx.GraphModule) -> fx.GraphModule:
    """A copy of a program's module without needless work, and with its shapes noted."""
    module = _copy(program)
    simplify(module)
    return _without_unused(module)


def to_layer_graph(simple: fx.GraphModule) -> fx.GraphModule:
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
    return recompile(_copy(module))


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
