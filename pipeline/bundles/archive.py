"""Saving and loading the `torch.export` program, with no pickle and no paths in it."""

import io
import json
import warnings
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram

from store.errors import UserError

_ORIGINS = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast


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
    refuse_pickles(path)
    with path.open("rb") as file, warnings.catch_warnings():
        # Some releases of torch read the weights from a buffer that they then warn of.
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        program = torch.export.load(file)
    if device.type != "cpu":
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(program, device)
        for node in program.graph.find_nodes(op="call_function", target=_AUTOCAST):
            node.update_arg(0, device.type)
    module: torch.fx.GraphModule = program.module()
    return module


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


def refuse_pickles(path: Path) -> None:
    """A pickle would run code as it is loaded."""
    if _has_pickles(path):
        raise UserError(
            f"{path} holds pickled objects, which a program never may. Export it again, from "
            "networks whose weights are plain tensors."
        )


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
