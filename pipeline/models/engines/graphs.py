"""Small edits of, and questions about, a network's `torch.fx` graph."""

from typing import Any

from torch import fx, nn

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


def finished(module: fx.GraphModule) -> fx.GraphModule:
    """An edited graph, ready to run."""
    module.delete_all_unused_submodules()
    module.graph.lint()
    module.recompile()
    return module
