"""Six ways to degrade an image, of the kinds in Hendrycks & Dietterich (2019).

The strengths are this project's own, so results do not compare with theirs. They apply to the
pixels that a network sees, after resizing and cropping.
"""

import io
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from pipeline.data.source import Pixels
from store.corruptions import Corruption

VERSION = 1
"""Part of a corrupted set's fingerprint. Raise it when any pixel changes."""


def _rounded(levels: NDArray[np.floating]) -> Pixels:
    return np.asarray(np.rint(levels).clip(0, 255), np.uint8)


def _scale(pixels: Pixels) -> float:
    """What a length at 32 pixels is multiplied by. In full proportion, little would be left."""
    return math.sqrt(min(pixels.shape[:2]) / 32)


def _noise(pixels: Pixels, deviation: float, seed: int) -> Pixels:
    # RandomState's values, unlike Generator's, are the same in every NumPy release.
    normal = np.random.RandomState(np.random.PCG64(seed)).standard_normal(pixels.shape)
    return _rounded(pixels + 255 * deviation * normal)


def _blur(pixels: Pixels, deviation: float, seed: int) -> Pixels:
    blur = ImageFilter.GaussianBlur(deviation * _scale(pixels))
    return np.asarray(Image.fromarray(pixels).filter(blur))


def _jpeg(pixels: Pixels, quality: float, seed: int) -> Pixels:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=int(quality))
    return np.asarray(Image.open(file))


def _brightness(pixels: Pixels, added: float, seed: int) -> Pixels:
    return _rounded(pixels + np.float64(255 * added))


def _contrast(pixels: Pixels, kept: float, seed: int) -> Pixels:
    mean = pixels.mean((0, 1))
    return _rounded(mean + kept * (pixels - mean))


def _pixelation(pixels: Pixels, growth: float, seed: int) -> Pixels:
    picture, block = Image.fromarray(pixels), 1 + growth * _scale(pixels)
    width, height = (max(1, int(side / block)) for side in picture.size)
    coarse = picture.resize((width, height), Image.Resampling.BOX)
    return np.asarray(coarse.resize(picture.size, Image.Resampling.NEAREST))


_STRENGTHS: dict[str, tuple[Callable[[Pixels, float, int], Pixels], tuple[float, ...]]] = {
    "noise": (_noise, (0.02, 0.04, 0.07, 0.11, 0.16)),
    "blur": (_blur, (0.4, 0.6, 0.8, 1.1, 1.5)),
    "jpeg": (_jpeg, (75, 50, 30, 17, 8)),
    "brightness": (_brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "contrast": (_contrast, (0.7, 0.5, 0.35, 0.2, 0.1)),
    "pixelation": (_pixelation, (0.15, 0.35, 0.6, 1, 1.65)),
}


def corrupt(pixels: Pixels, corruption: Corruption, seed: int) -> Pixels:
    """A degraded copy of one image, shaped (height, width, 3) or, if grey, (height, width)."""
    change, strengths = _STRENGTHS[corruption.name]
    return change(pixels, strengths[corruption.severity - 1], seed)
