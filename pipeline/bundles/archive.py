"""Saving and loading the `torch.export` program, with no Python code and no paths in it."""

import ast
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from store.errors import UserError, visible
from store.wording import option

_ORIGINS = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast

_LOADED_AS_CODE = re.compile(r"\.pt$|aotinductor/|(^|/)serialized_")
"""The archive's entries that torch unpickles, or loads as native code."""

_NAME, _PATH = r"[\w.+]*", r"[^\"'\\\n\r]*"
_TEXTS = {
    "target": r"(?!.*(custom_autograd|\.from_file|\.save))[\w.]*",
    "as_operator": r"torch\.ops\.\w+\.\w+(\.(?!_)\w+)?",
    "path_name": r"(weight|tensor)_\d+",
    **dict.fromkeys(("parameter_name", "buffer_name", "tensor_constant_name", "fqn"), _PATH),
    # Tuples of tensors. Other containers are restored by importing what they name.
    **dict.fromkeys(
        ("in_spec", "out_spec"),
        r"""([][{}:, \d]|null|"(type|context|children_spec|null|\[]|builtins\.\w+)")*""",
    ),
}
"""What the graph's texts may be, by their key; else `_NAME`. torch pastes them into Python."""
_INERT = {"metadata", "as_string", "as_strings", "guards_code", "torch_version"}
"""Keys whose texts are never run. Guards would be, but only with example inputs: a `.pt` entry."""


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
    """The program as a module on a device. Call `refuse_code` first, unless it is trusted."""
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


def refuse_code(path: Path) -> None:
    """Refuse a program that is more than tensors and tensor operations: loading would run it."""
    if found := next(code_in(path), None):
        raise UserError(
            f"{path} holds pickled objects or code, which loading it would run: "
            f"{visible(found[:80])}. If you trust its author, add {option('trust_code', True)}."
        )


def code_in(path: Path) -> Iterator[str]:
    """The parts of a program's file that loading it would unpickle or run."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            name = entry.filename.lower()
            if entry.file_size and _LOADED_AS_CODE.search(name):
                yield entry.filename
            elif name.endswith("_config.json") or "/models/" in name:
                yield from _unsafe(json.loads(archive.read(entry)), "")


def _unsafe(value: Any, key: str) -> Iterator[str]:
    """The parts of a JSON value, found under `key`, that could run code."""
    if isinstance(value, dict):
        for name, each in value.items():
            if name not in _INERT or key == "config":  # whose keys are the weights' own names
                yield from _unsafe(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _unsafe(each, key)
    elif key == "use_pickle" and value:
        yield "a pickled tensor"
    elif isinstance(value, str) and not (
        _is_arithmetic(value) if key == "expr_str" else re.fullmatch(_TEXTS.get(key, _NAME), value)
    ):
        yield value


def _is_arithmetic(size: str) -> bool:
    """Whether a symbolic size, which SymPy evaluates as Python, only calls SymPy's classes."""
    for node in ast.walk(ast.parse(size, mode="eval")):
        match node:
            case ast.Call(func=ast.Name()) | ast.keyword() | ast.Expression() | ast.Load():
                pass
            case ast.UnaryOp() | ast.USub():
                pass
            case ast.Name(name) if re.fullmatch(r"[A-Z]\w*|floor|ceiling|true|false|\w*oo", name):
                pass
            case ast.Constant(value) if re.fullmatch(r"\w+|[\d.e+-]+", str(value)):
                pass
            case _:
                return False
    return True
