"""The program as ONNX, which needs the `onnx` extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor
from torch.export import ExportedProgram

from pipeline.bundles.manifest import ONNX_WEIGHTS
from pipeline.bundles.program import first_line
from pipeline.models.engines.check import RewriteCheck, Runnable
from pipeline.models.engines.exported import exported, simplified
from pipeline.models.engines.onnx import Session, converted_to_onnx, has_onnx
from store.errors import UserError
from store.extras import install_line

if TYPE_CHECKING:
    import onnx_ir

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
        if simple := RewriteCheck(module, *examples).faithful(lambda: simplified(module)):
            program = exported(simple, examples)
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
