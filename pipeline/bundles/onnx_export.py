"""The program as ONNX, which needs the `onnx` extra."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from torch.export import ExportedProgram

from pipeline.bundles.program import first_line
from pipeline.models.engines.check import RewriteCheck, Runnable
from pipeline.models.engines.exported import exported, simplified
from pipeline.models.engines.onnx import Session, has_onnx, to_onnx
from store.errors import UserError
from store.extras import install_line

OUTPUTS = ("prediction", "score", "ood")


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
        content = to_onnx(program, input_names(len(examples)), OUTPUTS)
    except Exception as error:  # the converter has an exception for each of its steps
        raise NoOnnxFormError(first_line(error.__cause__ or error)) from error
    path.write_bytes(content)
    session = Session(path.read_bytes(), OUTPUTS)
    try:
        session.started()
        keeps_nan = _keeps_nan(session, module, examples)
    except Exception as error:  # its exceptions have no common base
        raise NoOnnxFormError(f"onnxruntime cannot run it: {first_line(error)}") from error
    if not keeps_nan:
        raise NoOnnxFormError("It gives NaN for a blank image, which onnxruntime would hide.")
    return session


def _keeps_nan(session: Runnable, original: Runnable, examples: Sequence[Tensor]) -> bool:
    """A fused ReLU or pooling can turn NaN, which is always flagged, into a sound-looking score."""
    return session(*examples)[1].isnan().equal(original(*examples)[1].isnan())
