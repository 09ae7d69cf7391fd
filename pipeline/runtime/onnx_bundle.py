"""Loading a bundle's `detector.onnx`, and running it on onnxruntime."""

import hashlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .bundle import Bundle, Outputs, Pixels
from .errors import UserError
from .limits import MIB
from .manifest import (
    MANIFEST,
    ONNX,
    ONNX_WEIGHTS,
    REBUILD,
    Manifest,
    changed_file_error,
    from_json,
    intact,
    manifest_json,
    read_json,
    read_whole,
)
from .prefetching import cores
from .probe import QUANTISED, Probe
from .session import Session
from .wording import command

PROBABILITIES = "probabilities"
"""The tensor in `detector.onnx` whose argmax is the prediction."""

_BLOCK = 4 * MIB
_LARGE_SIDE, _MAX_WORKERS = 128, 8


def load_bundle(folder: Path, threads: int | None = None) -> "OnnxBundle":
    """Load and verify a bundle that was exported with this runtime."""

    def load(place: Path) -> OnnxBundle:
        manifest = from_json(Manifest, manifest_json(place), place / MANIFEST)
        rebuild = read_json(intact(place, manifest, REBUILD))
        manifest.refuse_edits(rebuild["exported"], place)
        bundle = OnnxBundle(place, manifest, threads)
        bundle.check(rebuild)
        return bundle

    return read_whole(folder, load)


class OnnxBundle(Bundle):
    """A bundle on onnxruntime. Each call runs on `threads`, by default on all the cores."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        threads: int | None = None,
        probabilities: str = PROBABILITIES,
    ) -> None:
        super().__init__(folder, manifest)
        self._threads = threads or _default_threads()
        self._side = max(max(each.shape) for each in manifest.inputs)
        # Callers unpack a classifier's three outputs, so its probabilities are inside the graph.
        inner = {PROBABILITIES: probabilities} if manifest.classes else {}
        inner |= {QUANTISED: QUANTISED} if manifest.precision == "int8" else {}
        self._tensors = {name: name for name in ("prediction", "score", *manifest.patch_outputs)}
        self._tensors |= inner
        model = _ModelFile(folder / ONNX, manifest.files.get(ONNX), list(inner.values()))
        weights = intact(folder, manifest, ONNX_WEIGHTS) if ONNX_WEIGHTS in manifest.files else None
        self._session = Session(model.copy, list(self._tensors.values()), weights)
        try:
            self._session.started(self._threads)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            raise self._version_error(error) from error

    def check(self, rebuild: Mapping[str, Any]) -> None:
        """Compare with `rebuild.json`'s results: in int8, or under another onnxruntime."""
        import onnxruntime

        is_same_version = onnxruntime.__version__ == self._exported_with
        kept = rebuild if self.manifest.precision == "int8" else rebuild["parts"]
        if not kept or (is_same_version and self.manifest.precision != "int8"):
            return
        probe = from_json(Probe, kept["probe"], self.folder / REBUILD)
        try:
            probe.check(self.forward)
        except Exception as error:
            raise (self._cpu_error if is_same_version else self._version_error)(error) from error

    @property
    def batch_size(self) -> int:
        return max(4, min(256, 64 * 32 * 32 // self._side**2))

    def forward(self, inputs: Sequence[NDArray[np.float32]], threads: int | None = None) -> Outputs:
        results = self._session.run(inputs, threads or self._threads)
        outputs = dict(zip(self._tensors, results, strict=True))
        if PROBABILITIES in outputs:
            outputs["confidence"] = outputs.pop(PROBABILITIES).max(-1)
        return outputs

    @contextmanager
    def workers(self, batches: int | None) -> Iterator[tuple[int, Callable[[Pixels], Outputs]]]:
        # Layers on small images split badly, so each core gets whole batches. That takes a second
        # session, whose copy of the weights is worth it for large images only in a server.
        count = self._threads
        if batches is not None:
            is_split = batches >= self._threads and self._side < _LARGE_SIDE
            count = min(self._threads, _MAX_WORKERS) if is_split else 1
        yield count, lambda pixels: self.forward(self.normalised(pixels), self._threads // count)

    @property
    def _exported_with(self) -> str | None:
        return self.manifest.versions.get("onnxruntime")

    def _cpu_error(self, cause: Exception) -> UserError:
        again = command("score", self.manifest.run, precision="float32")
        return UserError(
            f"This CPU does not reproduce the int8 detector {self.folder}: {cause}, so its "
            "threshold would not hold. Run it on a CPU like the one that exported it. For a "
            f"detector that runs on any, go to its store, run `{again}`, and calibrate and export "
            "again."
        )

    def _version_error(self, cause: Exception) -> UserError:
        import onnxruntime

        return UserError(
            f"onnxruntime {onnxruntime.__version__} cannot run {self.folder / ONNX}: "
            f"{str(cause).strip()[:300].rstrip('.')}. Install the version that it was checked "
            f"with: `pip install onnxruntime=={self._exported_with}`."
        )


def _default_threads() -> int:
    """The number of cores, unless the variable that also limits NumPy and torch is set."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return (int(asked) if asked.isdecimal() else 0) or cores()


class _ModelFile:
    """An ONNX file that is verified whenever it is read, and that gets more outputs on the way."""

    def __init__(self, path: Path, checksum: str | None, outputs: Sequence[str]) -> None:
        if not path.is_file():
            raise changed_file_error(path)
        # Kept open, since the folder may be replaced before a forked process starts its session.
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._path, self._checksum = path, checksum
        # Protobuf merges messages that are concatenated. These are `ModelProto.graph.output.name`.
        self._ending = b"".join(_field(7, _field(12, _field(1, each.encode()))) for each in outputs)

    @contextmanager
    def copy(self) -> Iterator[bytes | Path]:
        """Provide the model, and raise afterwards if the file is not the exported one."""
        # Hashing and onnxruntime both release the GIL, so the check delays no first verdict.
        with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
            checksum = pool.submit(self._actual_checksum)
            try:
                yield self._with_outputs(stack)
            finally:
                if checksum.result() != self._checksum:
                    raise changed_file_error(self._path)

    def _with_outputs(self, stack: ExitStack) -> bytes | Path:
        """The model in a temporary file if possible, since bytes take twice the memory to load."""
        try:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), ONNX)
            with path.open("wb") as file:
                file.writelines(chain(self._blocks(), [self._ending]))
        except OSError:  # such as a container's read-only file system
            return b"".join([*map(bytes, self._blocks()), self._ending])
        return path

    def _actual_checksum(self) -> str:
        digest = hashlib.sha256()
        for block in self._blocks():
            digest.update(block)
        return digest.hexdigest()

    def _blocks(self) -> Iterator[mmap.mmap]:
        """Mapped and not read, since threads and forked processes share the file's position."""
        descriptor = self._file.fileno()
        size = os.fstat(descriptor).st_size
        for start in range(0, size, _BLOCK):
            length = min(_BLOCK, size - start)
            with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=start) as block:
                yield block


def _field(number: int, content: bytes) -> bytes:
    """Encode a protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(content)]) + content
