"""Convert networks to ONNX and run them on onnxruntime. This needs the `onnx` extra."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from pipeline.models.engines.base import Engine
from pipeline.models.engines.graphs import export_program
from pipeline.runtime.session import Session

_OPSET = 20
"""Fixed, since a stored int8 network and the detector that it joins must have the same."""


def has_onnx() -> bool:
    """Whether the `onnx` extra is installed."""
    return all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))


def to_onnx(program: ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    """Convert a program to a serialised ONNX model."""
    return bytes(converted_to_onnx(program, inputs, outputs).model_proto.SerializeToString())


def converted_to_onnx(
    program: ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]
) -> "torch.onnx.ONNXProgram":
    """Convert a program to ONNX, without metadata such as source paths."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they concern torch's internals
        converted = torch.onnx.export(
            program,
            input_names=inputs,
            output_names=outputs,
            opset_version=_OPSET,
            custom_translation_table={torch.ops.aten.logsumexp.default: _logsumexp},
            verbose=False,
        )
    assert converted is not None
    ClearMetadataAndDocStringPass()(converted.model)
    return converted


def _logsumexp(values: Any, dim: Sequence[int], keepdim: bool = False) -> Any:
    """Spell out logsumexp, since onnxruntime's own underflows in a row that starts with −inf."""
    from onnxscript import opset18

    op: Any = opset18
    axes = op.Constant(value_ints=list(dim))
    top = op.ReduceMax(values, axes)
    top = op.Where(op.IsInf(top), op.CastLike(op.Constant(value_float=0.0), top), top)
    result = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(values, top)), axes)), top)
    return result if keepdim else op.Squeeze(result, axes)


class TensorSession:
    """An ONNX model, called as a torch module is. It uses as many threads as torch would."""

    def __init__(
        self, content: bytes, outputs: Sequence[str] | None = None, weights: Path | None = None
    ) -> None:
        self._session = Session(lambda: nullcontext(content), outputs, weights)

    def __call__(self, *images: Tensor) -> tuple[Tensor, ...]:
        # NumPy copies, since torch's threads would spin on afterwards, and hold up onnxruntime's.
        outputs = self._session.run([each.numpy() for each in images], torch.get_num_threads())
        return tuple(map(torch.from_numpy, outputs))


class OnnxEngine(Engine):
    """Converts a network to ONNX, which takes seconds, and runs it in float32 on the CPU."""

    form, thread_safe = "onnxruntime", True

    def __init__(self, network: Engine, example: Tensor, batch_size: int) -> None:
        super().__init__()
        content = to_onnx(export_program(network, (example,)), ["images"], [])
        self._session, self.batch_size = TensorSession(content), batch_size

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self._session(images)
