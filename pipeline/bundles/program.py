"""`Program`, the module from preprocessed images to prediction, score and verdict.

It is traced with `torch.export`, and saved as a `.pt2` file without Python code or paths.
`refuse_code` verifies that before a file is loaded.
"""

import ast
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.export import ExportedProgram

from pipeline.data.batches import load_pixels
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Source
from pipeline.device import CPU, in_bfloat16, to_device
from pipeline.models.engines.base import check_images
from pipeline.models.engines.graphs import export_program
from pipeline.models.engines.pytorch import TorchEngine
from pipeline.models.members import load_network, member_files, member_head
from pipeline.models.network import Network, Normalise, takes_channels_last
from pipeline.scoring.outputs import by_backbone
from store.db.files import Files
from store.errors import UserError, visible
from store.records import Member
from store.wording import option

NetworkOutputs = list[tuple[Tensor, Tensor]]
"""Each member's logits and features."""

ScoreFunction = Callable[[NetworkOutputs], tuple[Tensor, Tensor]]
"""Maps the members' outputs to the predictions and the scores."""

_SOURCE_METADATA = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast


# The module


class Backbone(nn.Module):
    """One network, and any other members that share its features.

    Each other member is a linear head. If `heads` is empty, they are duplicates of the network.
    """

    def __init__(
        self,
        network: Network,
        heads: Sequence[tuple[Tensor, Tensor]],
        places: Sequence[int],
        channels_last: bool,
        bfloat16: bool,
    ) -> None:
        super().__init__()
        self.network, self.channels_last, self.mixed = network, channels_last, bfloat16
        # Folding layers changes bfloat16's rounding, so fold exactly as scoring did.
        self.folded = TorchEngine(network, True).module if bfloat16 else None
        self.places = list(places)
        """Its members' indices in the detector: first the network's, then each head's."""
        self.weights = nn.ParameterList(weight.float().clone() for weight, _ in heads)
        self.biases = nn.ParameterList(bias.float().clone() for _, bias in heads)

    def forward(self, images: Tensor) -> NetworkOutputs:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # Copy, since a network may modify its input in place.
        images = images.clone(memory_format=layout)
        with in_bfloat16(images.device, self.mixed):
            logits, features = (self.folded or self.network)(images)
        if self.mixed:
            logits, features = logits.float(), features.float()
        heads = zip(self.weights, self.biases, strict=True)
        others = [nn.functional.linear(features, weight, bias) for weight, bias in heads]
        twins = [logits] * (len(self.places) - len(others))
        return [(each, features) for each in (*twins, *others)]


def load_backbones(
    files: Files, run: str, members: Sequence[Member], bfloat16: bool
) -> list[Backbone]:
    """Load stored members, grouped by backbone as in scoring. Shared weights are loaded once."""
    numbers = [member.member for member in members]
    bodies: dict[tuple[str, ...], nn.Module] = {}
    backbones = []
    for first, *others in by_backbone(members):
        network = load_network(files, run, first)
        # Members that differ only in augmentation or dropout masks have the same weight files.
        network.body = bodies.setdefault(tuple(member_files(first)), network.body)
        heads = [member_head(files, run, each) for each in others]
        places = [numbers.index(each.member) for each in (first, *others)]
        # channels_last only speeds up convolutions, so skip the trial pass for transformers.
        convolutions = sum(isinstance(each, nn.Conv2d) for each in network.modules())
        fast = convolutions > 1 and takes_channels_last(network.body, network.spec.preprocess)
        backbones.append(
            Backbone(network, [each for each in heads if each], places, fast, bfloat16)
        )
    return backbones


class Networks(nn.Module):
    """A detector's members. It takes one (N, C, H, W) float32 batch for each of `inputs`."""

    def __init__(self, backbones: Sequence[Backbone]) -> None:
        super().__init__()
        self.backbones = list(backbones)
        self._registered = nn.ModuleList(backbones)
        self.inputs: list[Preprocess] = list(
            dict.fromkeys(each.network.spec.preprocess for each in backbones)
        )
        self._input_of = [self.inputs.index(each.network.spec.preprocess) for each in backbones]
        self.eval().requires_grad_(False)

    def examples(self) -> tuple[Tensor, ...]:
        """Return a batch of synthetic images for each input."""
        return tuple(check_images(each) for each in self.inputs)

    def input_places(self) -> list[int]:
        """Return the index of the input that each member takes."""
        pairs = zip(self.backbones, self._input_of, strict=True)
        found = {place: at for backbone, at in pairs for place in backbone.places}
        return [found[place] for place in range(len(found))]

    def forward(self, *images: Tensor) -> NetworkOutputs:
        found: dict[int, tuple[Tensor, Tensor]] = {}
        for backbone, at in zip(self._registered, self._input_of, strict=True):
            found.update(zip(backbone.places, backbone(images[at]), strict=True))  # type: ignore[arg-type]
        return [found[place] for place in range(len(found))]


class Program(nn.Module):
    """The whole detector. Returns each image's predicted class, score and OOD verdict."""

    threshold: Tensor
    class_thresholds: Tensor | None

    def __init__(
        self,
        networks: Networks,
        score: ScoreFunction,
        threshold: float,
        class_thresholds: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.networks, self._score = networks, score
        # Tensors, since a Python number would reach ONNX rounded to float32.
        limits = torch.tensor(class_thresholds, dtype=torch.float64) if class_thresholds else None
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float64))
        self.register_buffer("class_thresholds", limits)
        self.eval()

    def forward(self, *images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prediction, score = self._score(self.networks(*images))
        limits = self.class_thresholds
        limit = self.threshold if limits is None else limits[prediction]
        # Not `>=`, which would accept a score that is NaN.
        return prediction, score, ~(score < limit)


def traced(program: Program) -> torch.export.ExportedProgram:
    """Trace the program with `torch.export`, for any batch size.

    Call the score once first. It computes its fitted state on first use, which cannot be traced.
    """
    try:
        return export_program(program, program.networks.examples())
    except Exception as error:  # tracing runs the user's own code, which may raise anything
        raise UserError(
            f"torch.export cannot trace this detector: {first_line(error)} Networks and custom "
            "scores must use torch operations alone, and branch neither on a tensor's values nor "
            "on the batch size."
        ) from error


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, shortened and ending in a full stop."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".") + "."


# Its inputs


def network_inputs(source: Source, indices: Indices, inputs: Sequence[Preprocess]) -> list[Tensor]:
    """Load some samples as one normalised (N, C, H, W) batch for each preprocessing."""
    pixels = load_pixels(source, indices, inputs)
    return [normalised([own], each, CPU) for each, own in zip(inputs, pixels, strict=True)]


def normalised(
    parts: Sequence[NDArray[Any]], preprocess: Preprocess, device: torch.device
) -> Tensor:
    """Concatenate and normalise decoded pixels into a network's input on `device`."""
    normalise = _normaliser(preprocess, device)
    if device.type != "cpu":
        return torch.cat([normalise(to_device(each, device)) for each in parts])
    # Use NumPy, since torch's threads keep spinning afterwards and slow down onnxruntime's.
    scale, shift = normalise.scale.numpy(), normalise.shift.numpy()
    inputs = [each if each.dtype.kind == "f" else each * scale + shift for each in parts]
    batch = np.ascontiguousarray(np.concatenate(inputs)[..., : normalise.channels])
    return torch.from_numpy(batch.transpose(0, 3, 1, 2))


@cache
def _normaliser(preprocess: Preprocess, device: torch.device) -> Normalise:
    with CPU:  # whatever the caller's default device is
        return Normalise(preprocess).to(device)


# Its file


def save_program(program: ExportedProgram, path: Path) -> None:
    """Save the program without its example inputs and stack traces."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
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


def load_program(path: Path, device: torch.device) -> torch.fx.GraphModule:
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
    module: torch.fx.GraphModule = program.module()
    return module


def output_confidence(module: torch.fx.GraphModule) -> None:
    """Replace the module's third output, the verdict, with the predicted class's probability.

    The file's outputs are a public interface, so this is done after loading. `Detector` computes
    the verdicts itself.
    """
    output = module.graph.output_node()
    prediction, score, _ = output.all_input_nodes
    # The prediction is the argmax of the probabilities.
    with module.graph.inserting_before(output):
        top = module.graph.call_function(torch.ops.aten.amax.default, (prediction.args[0], [-1]))
    output.args = ((prediction, score, top),)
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
