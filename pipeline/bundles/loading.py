"""Loading a bundle: on onnxruntime if possible, else its `.pt2`, else rebuilt from weights."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.bundles import old_formats
from pipeline.bundles.folder import read_whole
from pipeline.bundles.manifest import (
    CALIBRATION_SCORES,
    ONNX,
    PROGRAM,
    REBUILD,
    TENSORS,
    Manifest,
    intact,
    raw_manifest,
    read_manifest,
)
from pipeline.bundles.onnx_model import on_onnxruntime
from pipeline.bundles.program import (
    first_line,
    load_program,
    optimised,
    output_confidence,
    refuse_code,
)
from pipeline.bundles.rebuild import Parts, Rebuild, rebuild_module
from pipeline.device import CPU, unusable_gpu, warn_of_slow_bfloat16, without_tf32
from pipeline.models.engines.base import Runnable, check_images
from pipeline.models.engines.onnx import has_onnx
from pipeline.progress import Progress
from store.errors import DetectorWarning, PerformanceWarning, UserError, comma_list
from store.wording import option

_REMEDY = "Install that version of torch, or export again."


@dataclass(frozen=True)
class Bundle:
    """A bundle, ready to run on a device."""

    manifest: Manifest
    program: Runnable
    device: torch.device
    calibration: NDArray[np.float64] | None
    """The calibration scores, in ascending order. None in format 1."""
    edits: Sequence[str] = ()
    """Warnings about edits to `bundle.json`, which formats 1 and 2 allow."""
    rebuilt_because: str | None = None
    """If the bundle was rebuilt, why its program failed to load."""
    on_torch: bool = True
    """False if it runs on onnxruntime, where torch's settings have no effect."""

    @property
    def thread_safe(self) -> bool:
        """False for a rebuilt bundle, since a network's Python code may not be thread-safe."""
        return self.rebuilt_because is None

    def __call__(self, *images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a batch's predictions, scores and confidences, as CPU tensors."""
        if not self.on_torch:
            prediction, score, confidence = self.program(*images)
            return prediction, score, confidence
        exact = without_tf32() if self.device.type == "cuda" else nullcontext()
        with exact, torch.no_grad():
            prediction, score, confidence = self.program(*(each.to(self.device) for each in images))
        return prediction.cpu(), score.cpu(), confidence.cpu()


def open_bundle(
    folder: Path, device: torch.device, progress: Progress, trust_code: bool = False
) -> Bundle:
    """Load and verify a bundle, and issue its warnings. Its code runs only with `trust_code`."""
    if device.type == "mps":
        raise UserError("Scores are float64, which MPS lacks. Use the device cpu.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"{unusable_gpu() or 'This torch finds no cuda device.'} Use the device cpu."
        )
    bundle = read_whole(folder, lambda place: _load(place, device, trust_code))
    for warning in (*bundle.manifest.warnings, *bundle.edits):
        progress.warn(warning, DetectorWarning)
    if bundle.rebuilt_because:
        progress.warn(
            f"{bundle.rebuilt_because} It was rebuilt from its weights, and reproduces the results "
            "stored in the bundle.",
            PerformanceWarning,
        )
    if bundle.manifest.precision == "bfloat16":
        warn_of_slow_bfloat16(device, progress)
    return bundle


def on_onnx(folder: Path, manifest: Manifest, calibration: NDArray[np.float64] | None) -> Bundle:
    """Load the bundle on onnxruntime, without checking its results."""
    return Bundle(manifest, on_onnxruntime(folder, manifest), CPU, calibration, on_torch=False)


def _load(folder: Path, device: torch.device, trust_code: bool) -> Bundle:
    manifest, edits = read_manifest(folder), []
    path, rebuild = intact(folder, manifest, PROGRAM), None
    if manifest.format > 1 or REBUILD in manifest.files:
        rebuild = Rebuild.read(folder, manifest)
        edits = _edit_warnings(folder, manifest, rebuild.exported)
    parts, written_by = rebuild.parts if rebuild else None, manifest.versions.get("torch")
    try:
        if not trust_code:
            refuse_code(path)
        if rebuild and (quick := _from_onnx(folder, manifest, parts, device)):
            return replace(quick, edits=edits)
        program = load_program(path, device)
        if rebuild is None:
            edits = _edit_warnings(folder, manifest, old_formats.exported_in_format_1(program))
        fast = optimised(program, manifest, device)
        output_confidence(fast, manifest)
        bundle = Bundle(manifest, fast, device, _calibration_scores(folder, manifest))
        # The export checked this file only on the CPU, and only with its own version of torch.
        if parts and (device.type != "cpu" or written_by != metadata.version("torch")):
            parts.probe.check(bundle)
    except (UserError, Warning, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # torch has no specific exception for a version mismatch
        failure = (
            f"torch {torch.__version__} cannot load {path}, written by torch {written_by}, on "
            f"{device}: {first_line(error)}"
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
    return replace(bundle, edits=edits)


def _calibration_scores(folder: Path, manifest: Manifest) -> NDArray[np.float64] | None:
    if CALIBRATION_SCORES not in manifest.files:
        return None
    return np.asarray(np.load(intact(folder, manifest, CALIBRATION_SCORES)), np.float64)


def _from_onnx(
    folder: Path, manifest: Manifest, parts: Parts | None, device: torch.device
) -> Bundle | None:
    """Load the bundle on onnxruntime. Returns None if that fails or gives other results."""
    if device.type != "cpu" or ONNX not in manifest.files or not has_onnx():
        return None
    calibration = _calibration_scores(folder, manifest)
    try:
        bundle = on_onnx(folder, manifest, calibration)
        if parts:
            parts.probe.check(bundle)
        else:  # there are no stored results, but the export checked this file
            bundle(*map(check_images, manifest.inputs))
    except Exception:  # onnxruntime's errors have no common base; fall back to torch
        return None
    return bundle


def _edit_warnings(folder: Path, manifest: Manifest, exported: old_formats.Json) -> list[str]:
    if manifest.format <= 2:
        return old_formats.edit_warnings(raw_manifest(folder) or {}, manifest.shapes, exported)
    manifest.refuse_edits(exported, folder)
    return []


def _rebuild(
    folder: Path, manifest: Manifest, parts: Parts, device: torch.device, failure: str
) -> Bundle:
    for name in (TENSORS, *parts.code):
        intact(folder, manifest, name)
    calibration = _calibration_scores(folder, manifest)
    try:
        module = rebuild_module(folder.resolve(), parts, manifest).to(device)
        bundle = Bundle(manifest, module.predict, device, calibration, rebuilt_because=failure)
        parts.probe.check(bundle)
    except Exception as error:  # building runs other libraries' and the user's own code
        raise UserError(f"{failure} Rebuilding it failed: {first_line(error)} {_REMEDY}") from error
    return bundle
