"""Data augmentation: shifts and flips, resized crops, and the jitter of outliers.

Every random choice comes from a row of uniform numbers for each image, so an image is augmented
alike whichever thread, process or batch it is in. The functions on tensors take their choices as
tensors on the same device, and never wait for that device.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Pixels

Uniforms = NDArray[np.float64]
UNIFORMS = 23
"""Random numbers for each image: a flip, a position, and ten tries at a crop's area and ratio."""
_JITTER_UNIFORMS = 4
"""How many of the last `UNIFORMS` are for jitter: one to apply it or not, and three factors.

A resized crop reads them too, but only after eight failed attempts.
"""
_JITTER_LOW = np.array([1 / 2, 1 / 4, 1 / 2])
_JITTER_HIGH = np.array([8, 4, 2])
"""The ranges of the log-uniform factors of sharpness, saturation and contrast."""


# Shifts and flips


def _padding(height: int, width: int) -> tuple[int, int]:
    return max(1, height // 8), max(1, width // 8)


def random_corners(uniforms: Uniforms, shape: tuple[int, int]) -> Indices:
    """Choose the top and left of each image's crop, for `shift`."""
    return np.asarray(uniforms[:, 1:3] * (2 * np.array(_padding(*shape)) + 1), np.int64)


def random_flips(uniforms: Uniforms) -> NDArray[np.bool_]:
    """Choose half of the images, for `flip`."""
    return uniforms[..., 0] < 0.5


def shift(pixels: Tensor, corners: Tensor, black: Tensor | None = None) -> Tensor:
    """Pad (N, H, W, 3) images by an eighth with zeros or `black`, and crop them to their size."""
    count, height, width, _ = pixels.shape
    top, left = _padding(height, width)
    padded = pixels.new_zeros(count, height + 2 * top, width + 2 * left, 3)
    if black is not None:
        padded[:] = black
    padded[:, top:-top, left:-left] = pixels
    windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    return windows[torch.arange(count, device=pixels.device), corners[:, 0], corners[:, 1]]


def flip(pixels: Tensor, chosen: Tensor) -> Tensor:
    """Mirror the chosen ones of (N, H, W, 3) images."""
    return torch.where(chosen[:, None, None, None], pixels.flip(2), pixels)


# Resized crops


def resized_crop(picture: Image.Image, uniforms: Uniforms, preprocess: Preprocess) -> Pixels:
    """Crop a random box, resize it to the network's input, and perhaps flip it."""
    height, width = preprocess.shape
    resample = Image.Resampling[preprocess.interpolation.upper()]
    picture = preprocess.in_colour_space(picture)
    crop = picture.crop(random_box(*picture.size, uniforms[1:])).resize((width, height), resample)
    if random_flips(uniforms):
        crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(preprocess.in_channels(crop).convert("RGB"))


def random_box(width: int, height: int, uniforms: Uniforms) -> tuple[int, int, int, int]:
    """Choose 8% to 100% of the area at a ratio of 3/4 to 4/3, as `RandomResizedCrop` does."""
    for fraction, shape in uniforms[2:].reshape(-1, 2):
        area, ratio = width * height * (0.08 + 0.92 * fraction), (4 / 3) ** (2 * shape - 1)
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            left, top = (
                int(uniforms[0] * (width - wide + 1)),
                int(uniforms[1] * (height - high + 1)),
            )
            break
    else:
        wide, high = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
        left, top = (width - wide) // 2, (height - high) // 2
    return left, top, left + wide, top + high


# Jitter


def random_jitter(uniforms: Uniforms, fraction: float) -> tuple[Indices, NDArray[np.float32]]:
    """Choose a fraction of the images and their three factors, for `jitter`."""
    uniforms = uniforms[:, -_JITTER_UNIFORMS:]
    rows = np.flatnonzero(uniforms[:, 0] < fraction)
    factors = _JITTER_LOW * (_JITTER_HIGH / _JITTER_LOW) ** uniforms[rows, 1:]
    return rows, factors.astype(np.float32)


def jitter(pixels: Tensor, rows: Tensor, factors: Tensor) -> Tensor:
    """Change the sharpness, saturation and contrast of some rows of (N, H, W, 3) images.

    Outliers come from another source than the labelled images, so a network could recognise them by
    traces of their camera or resizing. Jitter hides those traces.
    """
    if not len(rows):
        return pixels
    images = enhance(pixels[rows].float(), factors)
    if not pixels.is_floating_point():
        images = images.round().clamp(0, 255)
    return pixels.index_put((rows,), images.to(pixels.dtype))


def enhance(images: Tensor, factors: Tensor) -> Tensor:
    """Apply each image's factors of sharpness, saturation and contrast. 1 changes nothing.

    They scale the distance from the image's 3×3 blur, its grey version and its overall mean.
    """
    sharpness, saturation, contrast = factors.T[..., None, None, None]
    padded = pad(images.permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate")
    blurred = avg_pool2d(padded, 3, 1).permute(0, 2, 3, 1)
    images = torch.lerp(blurred, images, sharpness)
    images = torch.lerp(images.mean(-1, keepdim=True), images, saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast)
