"""Loading a bundle: its program where torch can run that, and else the same detector rebuilt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pipeline.bundles.archive import fold_batch_norms, load_program
from pipeline.bundles.edits import AsExported, check_edits
from pipeline.bundles.manifest import PROGRAM, REBUILD, Manifest, intact, read_manifest
from pipeline.bundles.rebuilding import Rebuild
from pipeline.device import choose_device, own_torch_settings, without_tf32
from pipeline.progress import Progress
from store.errors import UserError

Runnable = Callable[..., Sequence[Tensor]]
"""From a batch for each preprocessing to the predictions, the scores, and perhaps more."""


@dataclass(frozen=True)
class Bundle:
    """A bundle, ready to run on a device."""

    manifest: Manifest
    program: Runnable
    device: torch.device

    def __call__(self, *images: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions and the scores of a batch, on the CPU."""
        with own_torch_settings(), without_tf32(), torch.no_grad():
            prediction, score, *_ = self.program(*(each.to(self.device) for each in images))
        return prediction.cpu(), score.cpu()


def scoring_device(name: str) -> torch.device:
    """The device of that name. `auto` passes over MPS, which lacks float64."""
    device = choose_device(name)
    return choose_device("cpu") if name == "auto" and device.type == "mps" else device


def open_bundle(folder: Path, device: torch.device, progress: Progress) -> Bundle:
    """Load and check a bundle."""
    manifest = read_manifest(folder)
    if device.type == "mps":
        raise UserError("Scores are float64, which MPS lacks. Use the device cpu.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError("This torch finds no cuda device. Use the device cpu.")
    program = load_program(intact(folder, manifest, PROGRAM), device)
    exported = (
        AsExported.of_format_1(folder, program)
        if manifest.format == 1
        else Rebuild.model_validate_json(intact(folder, manifest, REBUILD).read_bytes()).exported
    )
    for warning in check_edits(folder, manifest, exported):
        progress.warn(warning)
    fold_batch_norms(program)
    return Bundle(manifest, program, device)
