"""A bundle's program: the `DetectorModule`, traced with `torch.export` into a `.pt2` file.

The file holds no Python code or paths, and `refuse_code` verifies that before one is loaded.
"""

import ast
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from pipeline.bundles.module import DetectorModule
from pipeline.data.preprocess import Preprocess
from pipeline.models.engines.base import EquivalenceCheck, Runnable, batch_size_for, check_images
from pipeline.models.engines.graphs import export_program, fold_program
from pipeline.models.engines.kernels import WINOGRAD_MIN_BATCH, fuse_layers
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.probe import Forward
from store.errors import UserError, visible
from store.wording import option

_SOURCE_METADATA = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast


def traced(module: DetectorModule) -> ExportedProgram:
    """Trace the detector with `torch.export`, for any batch size.

    Call the score once first. It computes its fitted state on first use, which cannot be traced.
    """
    try:
        return export_program(module, tuple(map(check_images, module.inputs)))
    except Exception as error:  # tracing runs the user's own code, which may raise anything
        raise UserError(
            f"torch.export cannot trace this detector: {first_line(error)} Networks and custom "
            "scores must use torch operations alone, and branch neither on a tensor's values nor "
            "on the batch size."
        ) from error


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, shortened and ending in a full stop."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".") + "."


def save_program(program: ExportedProgram, path: Path) -> None:
    """Save the program without its example inputs and stack traces."""
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                for name in _SOURCE_METADATA:
                    node.meta.pop(name, None)
    program.example_inputs = None
    # Fitted state is often a view, and torch would save the whole of the underlying storage.
    for name, value in program.constants.items():
        if isinstance(value, torch.Tensor):
            program.constants[name] = value.clone(memory_format=torch.contiguous_format)
    # Through memory, since torch's own writer reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    path.write_bytes(buffer.getbuffer())


def load_program(path: Path, device: torch.device) -> fx.GraphModule:
    """Load a `.pt2` file onto a device. Call `refuse_code` first, unless the file is trusted."""
    with path.open("rb") as file, warnings.catch_warnings():
        # Some releases of torch read the weights from a buffer that they then warn of.
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        program = torch.export.load(file)
    if device.type != "cpu":
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(program, device)
        for node in program.graph.find_nodes(op="call_function", target=_AUTOCAST):
            node.update_arg(0, device.type)
    module: fx.GraphModule = program.module()
    return module


def default_batch_size(manifest: Manifest, device: torch.device) -> int:
    """Return the batch size to use if the user gives none."""
    side = max(max(each.shape) for each in manifest.inputs)
    return max(batch_size_for(side, device), WINOGRAD_MIN_BATCH)


def optimised(program: fx.GraphModule, manifest: Manifest, device: torch.device) -> fx.GraphModule:
    """Return the program with fused (CPU) or folded layers, if that gives the same results.

    This is done at load time, since a rebuild reads the unfused weights from the file.
    """
    images = (check_images(Preprocess.of(each)).to(device) for each in manifest.inputs)
    check = EquivalenceCheck(program, *images)

    def fused() -> fx.GraphModule:
        return fuse_layers(fold_program(program), default_batch_size(manifest, device))

    best = check.try_rewrite(fused) if device.type == "cpu" else None
    return best or check.try_rewrite(lambda: fold_program(program)) or program


def on_arrays(program: Runnable) -> Forward:
    """Wrap a program on the CPU as a function of NumPy arrays."""

    def forward(inputs: Sequence[Any]) -> dict[str, Any]:
        predictions, scores, *_ = program(*map(torch.from_numpy, inputs))
        return {"prediction": predictions.numpy(), "score": scores.numpy()}

    return forward


def output_confidence(module: fx.GraphModule, manifest: Manifest) -> None:
    """Replace the module's third output, the verdict, with the predicted class's probability.

    The file's outputs are a public interface, so this is done after loading. `Detector` computes
    the verdicts itself, and ignores this output if there are no classes.
    """
    if not manifest.classes:
        return
    output = module.graph.output_node()
    prediction, score, _, *patch_distances = output.all_input_nodes
    # The prediction is the argmax of the probabilities.
    with module.graph.inserting_before(output):
        top = module.graph.call_function(torch.ops.aten.amax.default, (prediction.args[0], [-1]))
    output.args = ((prediction, score, top, *patch_distances),)
    module.recompile()


# Detecting code in the file


_LOADED_AS_CODE = re.compile(r"\.pt$|aotinductor/|(^|/)serialized_")
"""The archive's entries that torch unpickles, or loads as native code."""

_NAME, _PATH = r"[\w.+]*", r"[^\"'\\\n\r]*"

_ALLOWED_STRINGS = {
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
"""The allowed pattern of each string in the graph, by JSON key. The default is `_NAME`.

torch pastes these strings into generated Python code.
"""

_INERT_KEYS = {"metadata", "as_string", "as_strings", "guards_code", "torch_version"}
"""Keys whose strings never run. Guards run only with example inputs, a refused `.pt` entry."""


def refuse_code(path: Path) -> None:
    """Raise if loading a `.pt2` file would unpickle objects or run code."""
    if found := next(code_in(path), None):
        raise UserError(
            f"{path} holds pickled objects or code, which loading it would run: "
            f"{visible(found[:80])}. If you trust its author, add {option('trust_code', True)}."
        )


def code_in(path: Path) -> Iterator[str]:
    """Yield the parts of a `.pt2` file that loading would unpickle or run."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            name = entry.filename.lower()
            if entry.file_size and _LOADED_AS_CODE.search(name):
                yield entry.filename
            elif name.endswith("_config.json") or "/models/" in name:
                yield from _unsafe_parts(json.loads(archive.read(entry)), "")


def _unsafe_parts(value: Any, key: str) -> Iterator[str]:
    """Yield the strings in a JSON value, found under `key`, that could run code."""
    if isinstance(value, dict):
        for name, each in value.items():
            # Under "config" the keys are parameter names, so none of them is exempt.
            if name not in _INERT_KEYS or key == "config":
                yield from _unsafe_parts(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _unsafe_parts(each, key)
    elif key == "use_pickle" and value:
        yield "a pickled tensor"
    elif isinstance(value, str) and not (
        _is_arithmetic(value)
        if key == "expr_str"
        else re.fullmatch(_ALLOWED_STRINGS.get(key, _NAME), value)
    ):
        yield value


def _is_arithmetic(size: str) -> bool:
    """Return whether a symbolic size, which SymPy passes to eval, only calls SymPy's classes."""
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
