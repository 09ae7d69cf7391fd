"""From what a user has, files or images in memory, to the inputs of a bundle's program."""

import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from pipeline.data.batches import load_batch
from pipeline.data.decoding import UnreadableError, decode
from pipeline.data.formats.arrays import ArrayImages
from pipeline.data.opening import open_source
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Pixels, Source
from pipeline.data.spec import parse_source
from pipeline.models.network import Normalise
from store.errors import UserError


def network_inputs(source: Source, indices: Indices, inputs: Sequence[Preprocess]) -> list[Tensor]:
    """Some samples as a normalised (N, C, H, W) batch for each preprocessing."""
    pixels = load_batch(source, indices, inputs).pixels
    return [Normalise(each)(torch.tensor(own)) for each, own in zip(inputs, pixels, strict=True)]


def as_source(given: Any, name: str, layout: str | None) -> Source:
    """A SOURCE's text or path, a Pillow image, or an array or tensor of images."""
    if isinstance(given, str | os.PathLike):
        return open_source(parse_source(os.fspath(given)))
    if isinstance(given, Image.Image):
        given, layout = _pixels(given, name), "hwc"
    if isinstance(given, Tensor):
        given = (given.float() if given.dtype == torch.bfloat16 else given).numpy(force=True)
    if not isinstance(given, np.ndarray):
        raise UserError(
            f"{name} is a {type(given).__name__}. Give a path, a Pillow image, an array of "
            "images, or a list of these."
        )
    if layout is None and given.ndim in (2, 3):
        # In memory, three axes that end in the colours are one image, as OpenCV and imageio give.
        given = given[..., None] if given.ndim == 2 else given
        layout = "hwc" if given.shape[2] in (1, 3, 4) else None
    if layout not in (None, "nhwc", "nchw", "nhw", "hwc", "chw"):
        raise UserError(f"layout is nhwc, nchw, nhw, hwc or chw; not {layout!r}.")
    try:
        return _InMemory(ArrayImages(given, name, layout), name)
    except UserError as error:
        raise UserError(str(error).replace("::layout=", "layout=")) from error


def _pixels(picture: Image.Image, name: str) -> Pixels:
    """The pixels that the picture would give as a file."""
    try:
        picture = ImageOps.exif_transpose(picture)
        if picture.mode != "RGB" or picture.has_transparency_data:
            # Through the files' decoder, which knows 16 bits and transparency.
            buffer = io.BytesIO()
            picture.save(buffer, "PNG" if picture.has_transparency_data else "TIFF")
            picture = decode(buffer)
    except (OSError, UnreadableError) as error:
        raise UserError(f"The picture {name} cannot be read: {error}. Leave it out.") from error
    return np.asarray(picture)


class _InMemory(Source):
    def __init__(self, images: ArrayImages, name: str) -> None:
        self._images, self.name = images, name

    def __len__(self) -> int:
        return len(self._images)

    @property
    def fingerprint(self) -> str:
        return self._images.digest(np.arange(len(self)))

    def origin(self, index: int) -> str:
        return self._images.origin(index) if len(self) > 1 else self.name

    def pictures(self, indices: Indices) -> Iterator[Image.Image]:
        return self._images.pictures(indices)

    def array(self, indices: Indices) -> Pixels:
        return self._images.array(indices)
