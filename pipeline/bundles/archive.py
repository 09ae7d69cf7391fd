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


def load_program(path: Path, device: torch.device) -> torch.nn.Module:
    """The program as a module on a device."""
    with path.open("rb") as file:
        if _has_pickles(path):
            raise UserError(
                f"{path} holds pickled objects, which bundles never load. Export it again, from "
                "networks whose weights are plain tensors."
            )
        with warnings.catch_warnings():
            # Some releases of torch read the weights from a buffer that they then warn of.
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            program = torch.export.load(file)
    if device.type != "cpu":
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(program, device)
    return program.module()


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
