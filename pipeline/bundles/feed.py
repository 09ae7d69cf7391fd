"""From what a user has, files or images in memory, to the inputs of a bundle's program."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.bundles.manifest import Manifest
from pipeline.data.batches import load_pixels
from pipeline.data.normalisation import check_inputs
from pipeline.data.pixel_range import PixelRange
from pipeline.data.preprocess import Preprocess
from pipeline.data.references import data_ref
from pipeline.data.source import Indices, Source
from pipeline.device import CPU, to_device
from pipeline.models.network import Normalise
from pipeline.progress import Progress
from store.errors import DataWarning, UserError, listed


class OpenedInput(NamedTuple):
    """One of the things that a user gave, opened."""

    name: str
    source: Source
    in_memory: bool

    def origin(self, index: int) -> str:
        """Where a sample comes from. A lone image in memory needs no index."""
        return self.name if self.in_memory and len(self.source) == 1 else self.source.origin(index)


def network_inputs(source: Source, indices: Indices, inputs: Sequence[Preprocess]) -> list[Tensor]:
    """Some samples as a normalised (N, C, H, W) batch for each preprocessing."""
    pixels = load_pixels(source, indices, inputs)
    return [normalised([own], each, CPU) for each, own in zip(inputs, pixels, strict=True)]


def normalised(
    parts: Sequence[NDArray[Any]], preprocess: Preprocess, device: torch.device
) -> Tensor:
    """The decoded pixels of a batch's parts, as a network's input on a device."""
    normalise = _normalise(preprocess, device)
    if device.type != "cpu":
        return torch.cat([normalise(to_device(each, device)) for each in parts])
    # With NumPy, since torch's threads would spin on afterwards, and hold up onnxruntime's.
    scale, shift = normalise.scale.numpy(), normalise.shift.numpy()
    inputs = [each if each.dtype.kind == "f" else each * scale + shift for each in parts]
    batch = np.ascontiguousarray(np.concatenate(inputs)[..., : normalise.channels])
    return torch.from_numpy(batch.transpose(0, 3, 1, 2))


@cache
def _normalise(preprocess: Preprocess, device: torch.device) -> Normalise:
    with CPU:  # whatever the caller's default device is
        return Normalise(preprocess).to(device)


def open_inputs(
    images: Any, manifest: Manifest, progress: Progress, layout: str | None, skip_unreadable: bool
) -> list[OpenedInput]:
    """Open a source, or each one in a list, by the bundle's pixel range."""
    named: list[tuple[str | None, Any]] = [(None, images)]
    if isinstance(images, list | tuple) and all(map(_stands_alone, images)):
        named = [(f"images[{place}]", each) for place, each in enumerate(images)]
    references = [data_ref(each, name=name, layout=layout, originals=False) for name, each in named]
    pixel_range = PixelRange.parse(manifest.pixel_range) if manifest.pixel_range else None
    inputs = []
    for (_, given), reference in zip(named, references, strict=True):
        source = reference.open(skip_unreadable=skip_unreadable, default_range=pixel_range)
        name = os.fspath(given) if isinstance(given, str | os.PathLike) else reference.name
        if source.is_random:
            raise UserError(
                f"{name} gives other images each time it is read, so the guarantee does not cover "
                "its verdicts. Remove the random augmentation from its transform."
            )
        for note in source.notes:
            progress.note(note)
        for warning in (*source.warnings, *check_inputs(source, manifest.inputs)):
            progress.warn(warning, DataWarning)
        if source.skipped:
            origins = listed(origin for origin, _ in source.skipped)
            progress.warn(
                f"{name} leaves out {len(source.skipped)} unreadable: {origins}.", DataWarning
            )
        inputs.append(OpenedInput(name, source, reference.in_memory))
    return inputs


def _stands_alone(item: Any) -> bool:
    """Whether an item of a list is a source, and not labels or an (image, label) pair."""
    return not isinstance(item, list | tuple | range) and getattr(item, "ndim", 2) >= 2
