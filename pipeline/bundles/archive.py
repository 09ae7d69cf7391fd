"""Saving and loading the `torch.export` program, with no pickle and no paths in it."""

import io
import json
import warnings
import zipfile
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.nn.utils.fusion import fuse_conv_bn_weights

from store.errors import UserError

_ORIGINS = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")


def save_program(program: ExportedProgram, path: Path) -> None:
    """Write the program, without its example inputs and its notes of the source files."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                for name in _ORIGINS:
                    node.meta.pop(name, None)
    program.example_inputs = None
    # Fitted state is often transposed or a slice, and torch would save all that it is a view of.
    for name, value in program.constants.items():
        if isinstance(value, torch.Tensor):
            program.constants[name] = value.clone(memory_format=torch.contiguous_format)
    # Through memory, since torch's own writer reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    path.write_bytes(buffer.getbuffer())


def load_program(path: Path, device: torch.device) -> torch.fx.GraphModule:
    """The program as a module on a device."""
    with path.open("rb") as file:
        if _has_pickles(path):
            raise UserError(
                f"{path} holds pickled objects, which a program never may. Export it again, from "
                "networks whose weights are plain tensors."
            )
        with warnings.catch_warnings():
            # Some releases of torch read the weights from a buffer that they then warn of.
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            program = torch.export.load(file)
    if device.type != "cpu":
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(program, device)
    module: torch.fx.GraphModule = program.module()
    return module


def fold_batch_norms(module: torch.fx.GraphModule) -> None:
    """Merge each BatchNorm into the convolution before it, which is faster and equal to rounding.

    The file keeps the networks' own weights, so that a rebuild can read them from it.
    """
    aten = torch.ops.aten

    def stored(node: Any) -> Any:
        return None if node is None else attrgetter(node.target)(module)

    for norm in module.graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        conv, scale, shift, mean, variance, training, _, epsilon = norm.args[:8]
        if training or conv.target != aten.conv2d.default or len(conv.users) > 1 or conv.kwargs:
            continue
        images, weight, bias = (*conv.args, None)[:3]
        parts = (weight, bias, mean, variance, scale, shift)
        if any(each is not None and each.op != "get_attr" for each in parts):
            continue
        weight, bias, mean, variance, scale, shift = map(stored, parts)
        merged = fuse_conv_bn_weights(weight, bias, mean, variance, epsilon, scale, shift)
        names = f"{conv.name}_folded_weight", f"{conv.name}_folded_bias"
        for name, value in zip(names, merged, strict=True):
            module.register_buffer(name, value.detach())
        with module.graph.inserting_before(conv):
            conv.args = (images, *map(module.graph.get_attr, names), *conv.args[3:])
        norm.replace_all_uses_with(conv)
        module.graph.erase_node(norm)
    module.recompile()


def give_confidence(module: torch.fx.GraphModule) -> None:
    """Make the third output the predicted class's probability, in place of the verdict.

    The file's outputs are fixed for those who run it themselves. `Detector` gives its own verdicts.
    """
    output = module.graph.output_node()
    prediction, score, _ = output.all_input_nodes
    # The prediction is the argmax of the probabilities.
    with module.graph.inserting_before(output):
        top = module.graph.call_function(torch.ops.aten.amax.default, (prediction.args[0], [-1]))
    output.args = ((prediction, score, top),)
    module.recompile()


def _has_pickles(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        payloads = [
            payload
            for entry in entries
            if entry.filename.endswith(("_weights_config.json", "_constants_config.json"))
            for payload in json.loads(archive.read(entry))["config"].values()
        ]
    pickled = any(entry.filename.endswith(".pt") and entry.file_size for entry in entries)
    return pickled or any(payload["use_pickle"] for payload in payloads)
