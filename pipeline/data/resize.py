"""`Transform.crop` for a batch of images on a torch device, with the very pixels of Pillow's.

Pillow resizes the width and then the height. Each pass is a weighted sum with 22-bit fixed-point
weights, rounded to 8 bits. Those sums need up to 32 bits, so they are done in int32 as in Pillow:
float32 and TF32 would round them, and float64 is slow or missing on most GPUs.
"""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.data.source import Shape
from pipeline.device import to_device
from pipeline.runtime.transform import MAX_SIDE, Transform

_BITS = 22
_MAX_PIXEL_RATIO = 1.5
"""Enough for images of 256 px and an input of 224."""
_CHUNK_PIXELS = 128 * 224 * 224
"""Bounds the memory for the int32 sums."""


def can_resize(transform: Transform, shape: Shape) -> bool:
    """Whether `resize_and_crop` should take images of this height and width.

    They must be little larger than the network's input. Every byte for the device passes through
    the one main process, so larger images are better shrunk by the many decoding workers.
    """
    (height, width), (rows, columns) = shape, transform.shape
    high, wide = transform.framing.resized(height, width)
    is_small = height * width <= _MAX_PIXEL_RATIO * rows * columns
    is_plain = high >= rows and wide >= columns and not (transform.grey or transform.bgr)
    # Some versions of Pillow start with the height if it shrinks by far more than the width.
    width_first = height - high <= max(width - wide, 0)
    return is_small and is_plain and width_first and max(*shape, high, wide) <= MAX_SIDE


def resize_and_crop(pixels: Tensor, transform: Transform) -> Tensor:
    """Resize and crop (N, H, W, 3) uint8 images, whose size `can_resize` accepts."""
    framing, (rows, columns) = transform.framing, transform.shape
    high, wide = framing.resized(*pixels.shape[1:3])
    chunks = list(pixels.split(max(1, _CHUNK_PIXELS // (rows * columns))))
    for axis, resized, kept in ((2, wide, columns), (1, high, rows)):
        window = slice(start := framing.margin(resized - kept), start + kept)
        chunks = [_resample(e, axis, resized, window, transform.interpolation) for e in chunks]
    return torch.cat(chunks)


def _resample(pixels: Tensor, axis: int, resized: int, window: slice, interpolation: str) -> Tensor:
    """Resize one axis, and keep the `window` of it."""
    if pixels.shape[axis] == resized:
        return pixels.narrow(axis, window.start, window.stop - window.start)
    taps, weights = _filter(pixels.shape[axis], resized, interpolation, pixels.device)
    along_axis = (-1, *[1] * (3 - axis))
    terms = (
        pixels.index_select(axis, tap[window]) * weight[window].view(along_axis)
        for tap, weight in zip(taps, weights, strict=True)
    )
    total: Tensor = next(terms) + 2 ** (_BITS - 1)
    for term in terms:
        total += term
    return total.bitwise_right_shift(_BITS).clamp(0, 255).to(torch.uint8)


@lru_cache(maxsize=16)
def _filter(
    size: int, resized: int, interpolation: str, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the source pixels of each resized pixel, and their weights. Both are (taps, resized).

    Pillow rounds 32-bit pixels as it rounds its weights, so a resized identity matrix holds them.
    """
    identity = Image.fromarray(np.eye(size, dtype=np.int32) << _BITS)
    matrix = np.asarray(identity.resize((resized, size), Image.Resampling[interpolation.upper()]))
    taps = np.argsort(matrix == 0, axis=0)[: np.count_nonzero(matrix, axis=0).max()]
    return to_device(taps, device), to_device(np.take_along_axis(matrix, taps, 0), device)
