"""A bundle's ONNX file: writing it, and running it on onnxruntime. It needs the `onnx` extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from pipeline.bundles.manifest import ONNX, ONNX_WEIGHTS, Manifest, intact
from pipeline.bundles.program import first_line
from pipeline.data.preprocess import Preprocess
from pipeline.models.engines.base import Runnable, check_images
from pipeline.models.engines.onnx import Session, converted_to_onnx, has_onnx
from store.errors import UserError
from store.wording import install_line

if TYPE_CHECKING:
    import onnx_ir

_OUTPUTS = ("prediction", "score", "ood")
MOST_INLINE_BYTES = 3 << 29
"""An ONNX file is at most 2 GiB, so weights of over 1.5 GiB go into a second file."""


class NoOnnxFormError(Exception):
    """The detector cannot run on onnxruntime. The message is a sentence that says why."""


def require_onnx() -> None:
    """Raise if the `onnx` extra is not installed."""
    if not has_onnx():
        raise UserError(f"ONNX needs three packages: run `{install_line('onnx')}`.")


def save_onnx(program: ExportedProgram, inputs: Sequence[Preprocess], path: Path) -> Runnable:
    """Write the program as ONNX, and return the file loaded in onnxruntime."""
    try:
        converted = converted_to_onnx(program, _input_names(len(inputs)), _OUTPUTS)
    except Exception as error:  # the converter has an exception for each of its steps
        raise NoOnnxFormError(first_line(error.__cause__ or error)) from error
    weights = _write_onnx(converted.model, path)
    session = Session(path.read_bytes(), _OUTPUTS, weights)
    try:
        session.started()
        keeps_nan = _keeps_nan(session, program.module(), list(map(check_images, inputs)))
    except Exception as error:  # its exceptions have no common base
        raise NoOnnxFormError(f"onnxruntime cannot run it: {first_line(error)}") from error
    if not keeps_nan:
        raise NoOnnxFormError("It gives NaN for a blank image, which onnxruntime would hide.")
    return session


def on_onnxruntime(folder: Path, manifest: Manifest) -> Runnable:
    """Load the bundle's ONNX file as a function that returns predictions, scores, confidences.

    It is faster than torch on single images, since oneDNN takes about 0.1 ms to start each layer.
    """
    import onnx

    weights = intact(folder, manifest, ONNX_WEIGHTS) if ONNX_WEIGHTS in manifest.files else None
    model: Any = onnx.load(intact(folder, manifest, ONNX), load_external_data=weights is None)
    if not manifest.classes:  # then the third output is ignored
        return Session(model.SerializeToString(), _OUTPUTS, weights)
    # The prediction is the argmax of the probabilities.
    [argmax] = [node for node in model.graph.node if _OUTPUTS[0] in node.output]
    probabilities = argmax.input[0]
    model.graph.output.append(onnx.ValueInfoProto(name=probabilities))
    session = Session(model.SerializeToString(), [*_OUTPUTS[:2], probabilities], weights)

    def run(*images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        predictions, scores, p = session(*images)
        return predictions, scores, torch.from_numpy(p.numpy().max(-1))

    return run


def _input_names(count: int) -> list[str]:
    """The names of the program's inputs."""
    return ["images"] if count == 1 else [f"images_{place}" for place in range(count)]


def _write_onnx(model: "onnx_ir.Model", path: Path) -> Path | None:
    """Write a model, and return the path of its separate weights file if it needs one."""
    import onnx_ir

    tensors = [each.const_value for each in model.graph.initializers.values()]
    is_large = sum(each.nbytes for each in tensors if each is not None) > MOST_INLINE_BYTES
    onnx_ir.save(model, path, external_data=ONNX_WEIGHTS if is_large else None)
    return path.with_name(ONNX_WEIGHTS) if is_large else None


def _keeps_nan(session: Runnable, original: Runnable, examples: Sequence[Tensor]) -> bool:
    """Return whether the ONNX model gives NaN scores for the same images as the original.

    A NaN score is flagged as OOD, but a fused ReLU or pooling layer can turn it into a number.
    """
    return session(*examples)[1].isnan().equal(original(*examples)[1].isnan())
