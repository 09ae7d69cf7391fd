"""`PatchCache`: spares a second pass of the network over images whose patches come too early.

`auto` needs every image's features to split its data, and only then is there a bank to compare the
patches with. In between they wait in a temporary file of bounded size, which has no name and so
cannot outlive the process. Images past that bound go through the network again.
"""

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.models.predictors import Output, Predictor

MAX_BYTES = 1 << 31
"""Enough for 5,400 images of DINOv2-S at 224 px."""


class PatchCache:
    """Keeps predictors loaded, and their outputs in temporary files under `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._predictors: dict[Hashable, _CachedPredictor] = {}

    def predictor(self, which: Hashable, load: Callable[[], Predictor]) -> Predictor:
        if which not in self._predictors:
            self._predictors[which] = _CachedPredictor(load(), self._folder)
        return self._predictors[which]

    def close(self) -> None:
        while self._predictors:
            self._predictors.popitem()[1].file.close()


class _CachedPredictor:
    """Stores each image's outputs as one record of float32, by the hash of the network's input."""

    def __init__(self, predictor: Predictor, folder: Path) -> None:
        self._predictor, self.preprocess = predictor, predictor.preprocess
        self.thread_safe, self.batch_size = predictor.thread_safe, predictor.batch_size
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._lock, self._end = threading.Lock(), 0
        self._offsets: dict[bytes, int] = {}
        self._shapes: dict[Output, torch.Size] = {}

    def __call__(self, images: Tensor) -> dict[Output, Tensor]:
        keys = [hashlib.sha256(each.tobytes()).digest() for each in images.cpu().numpy()]
        with self._lock:
            if all(each in self._offsets for each in keys):
                return self._read(keys, images.device)
        outputs = self._predictor(images)
        records = torch.cat([each.flatten(1) for each in outputs.values()], 1).cpu().numpy()
        with self._lock:
            self._shapes = {output: each.shape[1:] for output, each in outputs.items()}
            for key, record in zip(keys, records, strict=True):
                if self._end + record.nbytes <= MAX_BYTES:
                    self._write(key, record.tobytes())
        return outputs

    def _write(self, key: bytes, record: bytes) -> None:
        try:
            is_whole = os.pwrite(self.file.fileno(), record, self._end) == len(record)
        except OSError:
            is_whole = False
        if is_whole:
            self._offsets[key], self._end = self._end, self._end + len(record)
        else:  # the disk is full, and the job's own files need the room
            self._offsets, self._end = {}, MAX_BYTES
            self.file.truncate(0)

    def _read(self, keys: list[bytes], device: torch.device) -> dict[Output, Tensor]:
        sizes = [shape.numel() for shape in self._shapes.values()]
        records = np.empty((len(keys), sum(sizes)), np.float32)
        for key, record in zip(keys, records, strict=True):
            os.preadv(self.file.fileno(), [record.data], self._offsets[key])
        columns = torch.from_numpy(records).to(device).split(sizes, 1)
        parts = zip(self._shapes.items(), columns, strict=True)
        return {output: part.reshape(len(keys), *shape) for (output, shape), part in parts}
