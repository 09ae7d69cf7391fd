"""Convert networks to ONNX and run them on onnxruntime. This needs the `onnx` extra."""

import ctypes
import logging
import math
import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.export import ExportedProgram

from pipeline.models.engines.base import Engine
from pipeline.models.engines.graphs import export_program

_PIXELS = 32 * 32 * 32
"""onnxruntime is fastest on about this many pixels at a time, or on one larger image."""

# onnxruntime sends telemetry by default. It reads this variable when first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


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


class Session:
    """An ONNX model, called as a torch module is. It uses as many threads as torch would."""

    def __init__(
        self, content: bytes, outputs: Sequence[str] | None = None, weights: Path | None = None
    ) -> None:
        """`weights` is the model's file of external data, if it has one."""
        # Mapped now, since the file may be moved or replaced before a session starts.
        self._weights = {weights.name: np.memmap(weights, mode="c")} if weights else {}
        self._content, self._outputs, self._lock = content, outputs, threading.Lock()
        self._by_threads: dict[int, tuple[Any, list[str]]] = {}
        _SESSIONS.add(self)

    def __call__(self, *images: Tensor) -> tuple[Tensor, ...]:
        session, names = self.started()
        # NumPy copies, since torch's threads would spin on afterwards, and hold up onnxruntime's.
        arrays = [np.ascontiguousarray(each.numpy()) for each in images]
        # Split evenly with no small remainder: `squeeze()` would drop a lone image's batch axis.
        count = len(arrays[0]) // max(1, _PIXELS // math.prod(arrays[0].shape[2:]))

        def run(inputs: Sequence[NDArray[Any]]) -> Any:
            return session.run(self._outputs, dict(zip(names, inputs, strict=True)))

        if count <= 1:
            return tuple(map(torch.from_numpy, run(arrays)))
        parts = map(run, zip(*(np.array_split(each, count) for each in arrays), strict=True))
        return tuple(torch.from_numpy(np.concatenate(each)) for each in zip(*parts, strict=True))

    def started(self) -> tuple[Any, list[str]]:
        """Return onnxruntime's session for the current thread count, and its input names."""
        import onnxruntime

        with self._lock:
            if (threads := torch.get_num_threads()) not in self._by_threads:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 3
                # Else its idle threads spin, and hold up decoding and other members' sessions.
                options.add_session_config_entry("session.force_spinning_stop", "1")
                for name, data in self._weights.items():
                    options.add_external_initializers_from_files_in_memory(
                        [name], [data], [len(data)]
                    )
                providers = ["CPUExecutionProvider"]
                session = onnxruntime.InferenceSession(self._content, options, providers)
                self._by_threads[threads] = session, [each.name for each in session.get_inputs()]
            return self._by_threads[threads]

    def reset_after_fork(self) -> None:
        """Leak the inherited sessions, since freeing them would wait for the parent's threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._by_threads))
        self._by_threads, self._lock = {}, threading.Lock()


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _SESSIONS:
        session.reset_after_fork()


os.register_at_fork(after_in_child=_after_fork)


class OnnxEngine(Engine):
    """Converts a network to ONNX, which takes seconds, and runs it in float32 on the CPU."""

    form, thread_safe = "onnxruntime", True

    def __init__(self, network: Engine, example: Tensor, batch_size: int) -> None:
        super().__init__()
        content = to_onnx(export_program(network, (example,)), ["images"], ["logits", "features"])
        self._session, self.batch_size = Session(content), batch_size

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = self._session(images)
        return logits, features
