"""Loading a bundle of any format: on onnxruntime if possible, and only otherwise on torch."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.bundles import old_formats
from pipeline.progress import Progress
from pipeline.runtime.bundle import Bundle
from pipeline.runtime.manifest import (
    MANIFEST,
    ONNX,
    PROGRAM,
    REBUILD,
    Manifest,
    from_json,
    intact,
    manifest_json,
    read_json,
    read_whole,
)
from pipeline.runtime.onnx_bundle import PROBABILITIES, OnnxBundle, load_bundle
from store.errors import DetectorWarning, UserError
from store.wording import install_line, option


def open_bundle(
    folder: Path,
    device: str,
    progress: Progress,
    trust_code: bool = False,
    threads: int | None = None,
) -> Bundle:
    """Load and verify a bundle, and issue its warnings. Its code runs only with `trust_code`.

    `threads` is the number that onnxruntime gives to each call.
    """

    def load(place: Path) -> tuple[Bundle, list[str]]:
        manifest = read_manifest(place)
        if manifest.precision == "int8":
            return _load_int8(place, device, threads), []
        edits, rebuild = [], None
        if manifest.format > 1 or REBUILD in manifest.files:
            rebuild = read_json(intact(place, manifest, REBUILD))
            edits = _edit_warnings(place, manifest, rebuild["exported"])
        # Hashing releases the GIL, so the program is verified while the ONNX file loads.
        with ThreadPoolExecutor(1) as pool:
            verified = pool.submit(intact, place, manifest, PROGRAM)
            bundle = _on_onnxruntime(place, manifest, rebuild, threads) if device == "cpu" else None
            verified.result()
        if bundle:
            return bundle, edits
        from pipeline.bundles.torch_bundle import load_on_torch

        return load_on_torch(place, manifest, device, progress, trust_code), edits

    bundle, edits = read_whole(folder, load)
    for warning in (*bundle.manifest.warnings, *edits):
        progress.warn(warning, DetectorWarning)
    return bundle


@contextmanager
def job_device(folder: Path, name: str, progress: Progress) -> Iterator[str]:
    """Resolve a command's `device` for a bundle. torch is imported only if it may be used."""
    has_program = (folder / PROGRAM).exists()  # which a bundle in int8 has not
    may_use_gpu = name != "cpu" and (name != "auto" or (has_program and _may_have_gpu()))
    if not may_use_gpu and (folder / ONNX).exists():
        yield "cpu"
        return
    import torch

    from pipeline.device import choose_device, float64_device, own_torch_settings

    with own_torch_settings():
        device = choose_device(name, progress)
        # Its search would be repeated for each check of the bundle, and each size of request.
        torch.backends.cudnn.benchmark = False
        yield str(float64_device(device) if name == "auto" else device)


def read_manifest(folder: Path) -> Manifest:
    """Read and validate `bundle.json`, upgrading it if it has an earlier format."""
    found = manifest_json(folder)
    if found.get("format") in (1, 2):
        found = old_formats.upgraded_manifest(found, folder / MANIFEST)
    return from_json(Manifest, found, folder / MANIFEST)


def has_onnxruntime() -> bool:
    """Whether onnxruntime is installed. Running a bundle needs no other part of the extra."""
    return find_spec("onnxruntime") is not None


def _may_have_gpu() -> bool:
    """Whether torch might find a GPU: NVIDIA's, AMD's, or one under WSL."""
    if "torch" in sys.modules:
        return True  # asking it costs nothing
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    found = (any(Path("/dev").glob(pattern)) for pattern in ("nvidia[0-9]*", "kfd", "dxg"))
    return not is_hidden and any(found)


def _torch_threads() -> int | None:
    """Return torch's thread count if it is imported, since its users limit a process that way."""
    return torch.get_num_threads() if (torch := sys.modules.get("torch")) else None


def _load_int8(folder: Path, device: str, threads: int | None) -> OnnxBundle:
    """Load a bundle that has no torch program to fall back on."""
    problem = f"{folder} is an int8 detector, which runs on onnxruntime and the CPU alone."
    if device != "cpu":
        raise UserError(f"{problem} Give {option('device', 'cpu')}.")
    if not has_onnxruntime():
        raise UserError(f"{problem} Install it: `{install_line('onnx')}`.")
    return load_bundle(folder, threads or _torch_threads())


def _on_onnxruntime(
    folder: Path, manifest: Manifest, rebuild: dict[str, Any] | None, threads: int | None
) -> OnnxBundle | None:
    """Load the bundle on onnxruntime. Returns None if that fails or gives other results."""
    if rebuild is None or ONNX not in manifest.files or not has_onnxruntime():
        return None
    try:
        name = old_formats.probabilities_name(folder) if manifest.format <= 2 else PROBABILITIES
        bundle = OnnxBundle(folder, manifest, threads or _torch_threads(), name)
        bundle.check(rebuild)
    except UserError:
        return None
    return bundle


def _edit_warnings(folder: Path, manifest: Manifest, exported: old_formats.Json) -> list[str]:
    if manifest.format <= 2:
        return old_formats.edit_warnings(manifest_json(folder), manifest.shapes, exported)
    manifest.refuse_edits(exported, folder)
    return []
