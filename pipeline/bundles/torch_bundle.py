"""Running a bundle on torch: its `.pt2` program, or else the detector rebuilt from its weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from pipeline.bundles import old_formats
from pipeline.bundles.program import (
    default_batch_size,
    first_line,
    load_program,
    optimised,
    output_confidence,
    refuse_code,
)
from pipeline.bundles.rebuild import Parts, Rebuild, rebuild_module
from pipeline.data.preprocess import Preprocess
from pipeline.device import (
    GPU_FEEDERS,
    HostCopy,
    on_device_thread,
    pinned,
    torch_defaults,
    unusable_gpu,
    upload,
    use_device,
    warn_of_slow_bfloat16,
    without_tf32,
)
from pipeline.models.engines.base import Cores, Runnable, split_cores
from pipeline.models.network import Normalise
from pipeline.progress import Progress
from pipeline.runtime.bundle import Bundle, Outputs, Pixels
from pipeline.runtime.manifest import PROGRAM, REBUILD, TENSORS, Manifest, intact, manifest_json
from store.errors import DetectorWarning, PerformanceWarning, UserError, comma_list
from store.wording import option

_OUTPUTS = ("prediction", "score", "confidence")
_REMEDY = "Install that version of torch, or export again."


class TorchBundle(Bundle):
    """A bundle on torch. `program` has the outputs of `DetectorModule.predict`."""

    def __init__(
        self, folder: Path, manifest: Manifest, program: Runnable, device: torch.device
    ) -> None:
        super().__init__(folder, manifest)
        self._program, self._device = program, device
        self._normalisers = [Normalise(Preprocess.of(each)).to(device) for each in manifest.inputs]

    @property
    def batch_size(self) -> int:
        return default_batch_size(self.manifest, self._device)

    def forward(self, inputs: Sequence[NDArray[np.float32]]) -> Outputs:
        return self._outputs(inputs, [nn.Identity()] * len(inputs))

    def run(self, pixels: Pixels) -> Outputs:
        if self._device.type == "cpu":
            return super().run(pixels)
        return self._outputs(pixels, self._normalisers)  # bytes are quicker to copy than floats

    @contextmanager
    def workers(self, batches: int | None) -> Iterator[tuple[int, Callable[[Pixels], Outputs]]]:
        on_cpu = self._device.type == "cpu"
        is_enough = batches is None or batches >= torch.get_num_threads()
        with split_cores(on_cpu and self.thread_safe and is_enough) as split:
            cores = split if on_cpu else Cores(GPU_FEEDERS, threads=1)

            def run(pixels: Pixels) -> Outputs:
                cores.set_threads()
                use_device(self._device)
                return self.run(pixels)

            yield cores.workers, run

    def _outputs(self, arrays: Sequence[NDArray[Any]], steps: Sequence[nn.Module]) -> Outputs:
        """Copy each array to the device, apply its step there, and run the program."""
        device, names = self._device, (*_OUTPUTS, *self.manifest.patch_outputs)
        tensors = [pinned(each, device) for each in arrays]

        def launch() -> HostCopy[str]:
            exact = without_tf32() if device.type == "cuda" else nullcontext()
            with torch_defaults(), exact, torch.no_grad():
                pairs = zip(steps, tensors, strict=True)
                results = self._program(*(step(upload(each, device)) for step, each in pairs))
                return HostCopy(dict(zip(names, results, strict=True)), device)

        return on_device_thread(device, launch).wait()


def load_on_torch(
    folder: Path, manifest: Manifest, name: str, progress: Progress, trust_code: bool
) -> TorchBundle:
    """Load a bundle whose program was verified, on the device of that name."""
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"The device is cpu, cuda or cuda:N; not {name!r}.") from error
    if device.type == "mps":
        raise UserError("Scores are float64, which MPS lacks. Use the device cpu.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"{unusable_gpu() or 'This torch finds no cuda device.'} Use the device cpu."
        )
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())  # other threads have their own
    with torch_defaults(), torch.random.fork_rng([]):
        bundle = _load(folder, manifest, device, progress, trust_code)
    if manifest.precision == "bfloat16":
        warn_of_slow_bfloat16(device, progress)
    return bundle


def _load(
    folder: Path, manifest: Manifest, device: torch.device, progress: Progress, trust_code: bool
) -> TorchBundle:
    rebuild = Rebuild.read(folder, manifest) if REBUILD in manifest.files else None
    parts, written_by = rebuild.parts if rebuild else None, manifest.versions.get("torch")
    try:
        if not trust_code:
            refuse_code(folder / PROGRAM)
        program = load_program(folder / PROGRAM, device)
        if rebuild is None:  # in format 1, only the program tells what was exported
            exported = old_formats.exported_in_format_1(program)
            for text in old_formats.edit_warnings(manifest_json(folder), manifest.shapes, exported):
                progress.warn(text, DetectorWarning)
        fast = optimised(program, manifest, device)
        output_confidence(fast, manifest)
        bundle = TorchBundle(folder, manifest, fast, device)
        # The export checked this file only on the CPU, and only with its own version of torch.
        if parts and (device.type != "cpu" or written_by != metadata.version("torch")):
            parts.probe.check(bundle.forward)
    except (UserError, Warning, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # torch has no specific exception for a version mismatch
        failure = (
            f"torch {torch.__version__} cannot load {folder / PROGRAM}, written by torch "
            f"{written_by}, on {device}: {first_line(error)}"
        )
        if parts is None:
            cause = rebuild.obstacle if rebuild else "format 1 keeps no parts"
            raise UserError(f"{failure} It cannot be rebuilt: {cause}. {_REMEDY}") from error
        if parts.runs and not trust_code:
            raise UserError(
                f"{failure} Rebuilding it would run the bundle's own Python code: "
                f"{comma_list(parts.runs)}. If you trust its author, add "
                f"{option('trust_code', True)}."
            ) from error
        bundle = _rebuild(folder, manifest, parts, device, failure)
        progress.warn(
            f"{failure} It was rebuilt from its weights, and reproduces the results stored in the "
            "bundle.",
            PerformanceWarning,
        )
    return bundle


def _rebuild(
    folder: Path, manifest: Manifest, parts: Parts, device: torch.device, failure: str
) -> TorchBundle:
    for name in (TENSORS, *parts.code):
        intact(folder, manifest, name)
    try:
        module = rebuild_module(folder.resolve(), parts, manifest).to(device)
        bundle = TorchBundle(folder, manifest, module.predict, device)
        bundle.thread_safe = False  # a network's Python code may not be
        parts.probe.check(bundle.forward)
    except Exception as error:  # building runs other libraries' and the user's own code
        raise UserError(f"{failure} Rebuilding it failed: {first_line(error)} {_REMEDY}") from error
    return bundle
