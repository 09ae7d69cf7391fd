"""Running an ONNX model on onnxruntime, on the CPU."""

import ctypes
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PIXELS = 32 * 32 * 32
"""onnxruntime is fastest on about this many pixels at a time, or on one larger image."""

# onnxruntime sends telemetry by default. It reads this variable when first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

ModelSource = Callable[[], AbstractContextManager[bytes | Path]]
"""Provides a serialised model, or its file, for as long as a session takes to start."""


class Session:
    """An ONNX model that takes (N, C, H, W) batches. Threads and forked processes may share it."""

    def __init__(
        self, model: ModelSource, outputs: Sequence[str] | None = None, weights: Path | None = None
    ) -> None:
        """`weights` is the model's file of external data, if it has one."""
        # Mapped now, since the file may be moved or replaced before a session starts.
        self._weights = {weights.name: np.memmap(weights, mode="c")} if weights else {}
        self._model, self._outputs, self._lock = model, outputs, threading.Lock()
        self._by_threads: dict[int, tuple[Any, list[str]]] = {}
        _SESSIONS.add(self)

    def run(self, images: Sequence[NDArray[Any]], threads: int) -> list[NDArray[Any]]:
        """Return the outputs for one batch of each input, computed on that many threads."""
        session, names = self.started(threads)
        arrays = [np.ascontiguousarray(each) for each in images]
        # Split evenly with no small remainder: `squeeze()` would drop a lone image's batch axis.
        count = len(arrays[0]) // max(1, _PIXELS // math.prod(arrays[0].shape[2:]))

        def run(inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
            return list(session.run(self._outputs, dict(zip(names, inputs, strict=True))))

        if count <= 1:
            return run(arrays)
        parts = map(run, zip(*(np.array_split(each, count) for each in arrays), strict=True))
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def started(self, threads: int) -> tuple[Any, list[str]]:
        """Return onnxruntime's session for that many threads, and its input names."""
        import onnxruntime

        with self._lock:
            if threads not in self._by_threads:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 3
                # Else its idle threads spin, and hold up decoding and other members' sessions.
                options.add_session_config_entry("session.force_spinning_stop", "1")
                for name, data in self._weights.items():
                    options.add_external_initializers_from_files_in_memory(
                        [name], [data], [len(data)]
                    )
                with self._model() as model:
                    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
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


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)
