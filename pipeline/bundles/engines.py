"""Running a bundle's program fast. Each way is checked, and else the program runs as it is."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from pipeline.bundles.manifest import ONNX, ONNX_WEIGHTS, Manifest, intact
from pipeline.bundles.program import first_line
from pipeline.models.engines.base import EquivalenceCheck, Runnable, batch_size_for, check_images
from pipeline.models.engines.graphs import export_program, simplify_graph, to_layer_graph
from pipeline.models.engines.kernels import WINOGRAD_MIN_BATCH, fuse_layers
from pipeline.models.engines.onnx import Session, converted_to_onnx, has_onnx
from store.errors import UserError
from store.wording import install_line

if TYPE_CHECKING:
    import onnx_ir


def default_batch_size(manifest: Manifest, device: torch.device) -> int:
    """How many images the program gets at a time, unless the user says."""
    side = max(max(each.shape) for each in manifest.inputs)
    return max(batch_size_for(side, device), WINOGRAD_MIN_BATCH)


def tuned(program: fx.GraphModule, manifest: Manifest, device: torch.device) -> fx.GraphModule:
    """The program without needless work, and on the CPU with fused layers.

    The file keeps the networks' own weights, so that a rebuild can read them from it.
    """
    check = EquivalenceCheck(program, *(check_images(each).to(device) for each in manifest.inputs))

    def with_fused_layers() -> fx.GraphModule:
        return fuse_layers(
            to_layer_graph(simplify_graph(program)), default_batch_size(manifest, device)
        )

    best = check.try_rewrite(with_fused_layers) if device.type == "cpu" else None
    return best or check.try_rewrite(lambda: simplify_graph(program)) or program


def on_onnxruntime(folder: Path, manifest: Manifest) -> Runnable:
    """The bundle's ONNX file, giving predictions, scores and confidences.

    oneDNN takes about 0.1 ms to start each layer, so this is the faster on single images.
    """
    import onnx

    weights = intact(folder, manifest, ONNX_WEIGHTS) if ONNX_WEIGHTS in manifest.files else None
    model: Any = onnx.load(intact(folder, manifest, ONNX), load_external_data=weights is None)
    # The prediction is the argmax of the probabilities.
    [argmax] = [node for node in model.graph.node if OUTPUTS[0] in node.output]
    probabilities = argmax.input[0]
    model.graph.output.append(onnx.ValueInfoProto(name=probabilities))
    session = Session(model.SerializeToString(), [*OUTPUTS[:2], probabilities], weights)

    def run(*images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        predictions, scores, p = session(*images)
        return predictions, scores, torch.from_numpy(p.numpy().max(-1))

    return run


OUTPUTS = ("prediction", "score", "ood")
MOST_INLINE_BYTES = 3 << 29
"""An ONNX file is at most 2 GiB, so weights of over 1.5 GiB go into a second file."""


class NoOnnxFormError(Exception):
    """A detector cannot be run by onnxruntime. The text is a sentence that says why."""


def require_onnx() -> None:
    """Refuse before any work if the extra is missing."""
    if not has_onnx():
        raise UserError(f"ONNX needs three packages: run `{install_line('onnx')}`.")


def input_names(count: int) -> list[str]:
    """The names of the program's inputs."""
    return ["images"] if count == 1 else [f"images_{place}" for place in range(count)]


def save_onnx(program: ExportedProgram, examples: tuple[Tensor, ...], path: Path) -> Runnable:
    """Convert and write the program, and return the file running in onnxruntime.

    Needless work is taken out where it can be.
    """
    module = program.module()
    try:
        if simple := EquivalenceCheck(module, *examples).try_rewrite(
            lambda: simplify_graph(module)
        ):
            program = export_program(simple, examples)
        converted = converted_to_onnx(program, input_names(len(examples)), OUTPUTS)
    except Exception as error:  # the converter has an exception for each of its steps
        raise NoOnnxFormError(first_line(error.__cause__ or error)) from error
    weights = _write(converted.model, path)
    session = Session(path.read_bytes(), OUTPUTS, weights)
    try:
        session.started()
        keeps_nan = _keeps_nan(session, module, examples)
    except Exception as error:  # its exceptions have no common base
        raise NoOnnxFormError(f"onnxruntime cannot run it: {first_line(error)}") from error
    if not keeps_nan:
        raise NoOnnxFormError("It gives NaN for a blank image, which onnxruntime would hide.")
    return session


def _write(model: "onnx_ir.Model", path: Path) -> Path | None:
    """Write a model, and return the file of its weights if they need one."""
    import onnx_ir

    tensors = [each.const_value for each in model.graph.initializers.values()]
    is_large = sum(each.nbytes for each in tensors if each is not None) > MOST_INLINE_BYTES
    onnx_ir.save(model, path, external_data=ONNX_WEIGHTS if is_large else None)
    return path.with_name(ONNX_WEIGHTS) if is_large else None


def _keeps_nan(session: Runnable, original: Runnable, examples: Sequence[Tensor]) -> bool:
    """A fused ReLU or pooling can turn NaN, which is always flagged, into a sound-looking score."""
    return session(*examples)[1].isnan().equal(original(*examples)[1].isnan())
