"""The program as ONNX, which needs the `onnx` extra."""

from pathlib import Path

from torch import Tensor
from torch.export import ExportedProgram

from pipeline.bundles.program import first_line
from pipeline.models.engines.check import RewriteCheck, Runnable
from pipeline.models.engines.exported import exported, simplified
from pipeline.models.engines.onnx import Session, has_onnx, to_onnx
from store.errors import UserError
from store.wording import option

OUTPUTS = ("prediction", "score", "ood")


def require_onnx() -> None:
    """Refuse before any work if the extra is missing."""
    if not has_onnx():
        raise UserError("ONNX needs three packages: pip install onnx onnxruntime onnxscript")


def _remedy() -> str:
    return f"Choose another score, or export without {option('onnx', True)}."


def input_names(count: int) -> list[str]:
    """The names of the program's inputs."""
    return ["images"] if count == 1 else [f"images_{place}" for place in range(count)]


def save_onnx(program: ExportedProgram, examples: tuple[Tensor, ...], path: Path) -> None:
    """Convert and write the program, without needless work where that can be taken out."""
    module = program.module()
    try:
        if simple := RewriteCheck(module, *examples).faithful(lambda: simplified(module)):
            program = exported(simple, examples)
        content = to_onnx(program, input_names(len(examples)), OUTPUTS)
    except Exception as error:  # the converter has an exception for each of its steps
        cause = first_line(error.__cause__ or error)
        raise UserError(f"This detector has no ONNX form: {cause} {_remedy()}") from error
    path.write_bytes(content)


def load_onnx(path: Path) -> Runnable:
    """The file running in onnxruntime, called as the torch program is."""
    session = Session(path.read_bytes(), OUTPUTS)
    try:
        session.started()
    except Exception as error:  # its exceptions have no common base
        raise UserError(f"onnxruntime cannot run this: {first_line(error)} {_remedy()}") from error
    return session
