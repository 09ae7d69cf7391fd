"""The program as ONNX, which needs the `onnx` extra."""

import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from pipeline.bundles.program import first_line
from store.errors import UserError
from store.wording import option

OUTPUTS = ("prediction", "score", "ood")


def require_onnx() -> None:
    """Refuse before any work if the extra is missing."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("ONNX needs three packages: pip install onnx onnxruntime onnxscript")


def _remedy() -> str:
    return f"Choose another score, or export without {option('onnx', True)}."


def input_names(count: int) -> list[str]:
    """The names of the program's inputs."""
    return ["images"] if count == 1 else [f"images_{place}" for place in range(count)]


def save_onnx(program: ExportedProgram, inputs: int, path: Path) -> None:
    """Convert and write the program, without its notes of the source files."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are of torch's own internals
            converted = torch.onnx.export(
                program, input_names=input_names(inputs), output_names=OUTPUTS, verbose=False
            )
    except Exception as error:  # the converter has an exception for each of its steps
        cause = first_line(error.__cause__ or error)
        raise UserError(f"This detector has no ONNX form: {cause} {_remedy()}") from error
    assert converted is not None
    ClearMetadataAndDocStringPass()(converted.model)
    converted.save(path, external_data=False)


def load_onnx(path: Path) -> Callable[..., tuple[Tensor, ...]]:
    """The file running in onnxruntime, called as the torch program is."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # its exceptions have no common base
        raise UserError(f"onnxruntime cannot run this: {first_line(error)} {_remedy()}") from error

    def run(*images: Tensor) -> tuple[Tensor, ...]:
        arrays: list[Any] = [each.contiguous().numpy() for each in images]
        feed = dict(zip(input_names(len(images)), arrays, strict=True))
        return tuple(map(torch.from_numpy, session.run(OUTPUTS, feed)))

    return run
