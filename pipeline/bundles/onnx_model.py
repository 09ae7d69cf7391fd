"""Writing a bundle's ONNX files, and loading them to be checked. It needs the `onnx` extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor
from torch.export import ExportedProgram

from pipeline.bundles.checks import Preprocessor
from pipeline.bundles.module import DetectorModule
from pipeline.bundles.program import first_line
from pipeline.data.preprocess import Preprocess
from pipeline.models.engines.base import Runnable, check_images
from pipeline.models.engines.int8 import PLACEHOLDER_DOMAIN, Int8Engine
from pipeline.models.engines.onnx import TensorSession, converted_to_onnx, has_onnx
from pipeline.runtime.manifest import ONNX_WEIGHTS, Manifest, numbered
from pipeline.runtime.onnx_bundle import PROBABILITIES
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


def save_onnx(
    program: ExportedProgram, module: DetectorModule, manifest: Manifest, path: Path
) -> Runnable:
    """Write the program of `module` as ONNX, and return the file loaded in onnxruntime."""
    from pipeline.models.engines.quantisation import embed

    inputs = list(map(Preprocess.of, manifest.inputs))
    outputs = *_OUTPUTS, *manifest.patch_outputs
    try:
        converted = converted_to_onnx(program, numbered("images", len(inputs)), outputs)
    except Exception as error:  # the converter has an exception for each of its steps
        raise NoOnnxFormError(first_line(error.__cause__ or error)) from error
    engines = [each for each in module.modules() if isinstance(each, Int8Engine)]
    embed(converted.model, PLACEHOLDER_DOMAIN, {each.name: each.model for each in engines})
    argmax = converted.model.graph.outputs[0].producer()
    if argmax is not None and argmax.op_type == "ArgMax" and (probabilities := argmax.inputs[0]):
        probabilities.name = PROBABILITIES
    weights = _write_onnx(converted.model, path)
    session = TensorSession(path.read_bytes(), outputs, weights)
    try:
        keeps_nan = _keeps_nan(session, module, list(map(check_images, inputs)))
    except Exception as error:  # its exceptions have no common base
        raise NoOnnxFormError(f"onnxruntime cannot run it: {first_line(error)}") from error
    if not keeps_nan:
        raise NoOnnxFormError("It gives NaN for a blank image, which onnxruntime would hide.")
    return session


def save_preprocess_onnx(inputs: Sequence[Preprocess], path: Path) -> Preprocessor:
    """Write `preprocess.onnx`, and return the file loaded in onnxruntime."""
    import onnxruntime

    from pipeline.bundles.preprocess_onnx import INPUT, preprocess_model

    names = numbered("images", len(inputs))
    path.write_bytes(preprocess_model(dict(zip(names, inputs, strict=True))))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda image: session.run(None, {INPUT: image})


def _write_onnx(model: "onnx_ir.Model", path: Path) -> Path | None:
    """Write a model, and return the path of its separate weights file if it needs one."""
    import onnx_ir

    tensors = [each.const_value for graph in model.graphs() for each in graph.initializers.values()]
    is_large = sum(each.nbytes for each in tensors if each is not None) > MOST_INLINE_BYTES
    onnx_ir.save(model, path, external_data=ONNX_WEIGHTS if is_large else None)
    return path.with_name(ONNX_WEIGHTS) if is_large else None


def _keeps_nan(session: Runnable, original: Runnable, examples: Sequence[Tensor]) -> bool:
    """Return whether the ONNX model gives NaN scores for the same images as the original.

    A NaN score is flagged as OOD, but a fused ReLU or pooling layer can turn it into a number.
    """
    return session(*examples)[1].isnan().equal(original(*examples)[1].isnan())
