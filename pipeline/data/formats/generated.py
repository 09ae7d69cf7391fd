"""Built-in sets that need no download: synthetic noise, photo patches and digits."""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from pipeline.data.formats import Format
from pipeline.data.formats.arrays import ArrayImages
from pipeline.data.options import Options
from pipeline.data.source import Indices, Shape, Source

Floats = NDArray[np.float32]

_VERSION = 1
"""Part of the fingerprint. Raise it when a generator changes, so that stored scores are redone."""


def _gaussian(rng: Generator, shape: Shape) -> Floats:
    """N(0, 0.5²), clipped to [−1, 1]."""
    return (0.5 * rng.standard_normal((*shape, 3), np.float32)).clip(-1, 1)


def _rademacher(rng: Generator, shape: Shape) -> Floats:
    """−1 or 1, with equal chances."""
    return np.where(rng.random((*shape, 3), np.float32) < 0.5, np.float32(-1), np.float32(1))


def _blobs(rng: Generator, shape: Shape) -> Floats:
    """Generate random blobs in [−1, 1].

    Bernoulli(0.7) noise is blurred with σ = 1.5, across channels too. Values under 0.75 become 0.
    """
    from scipy.ndimage import gaussian_filter

    dots = (rng.random((*shape, 3), np.float32) < 0.7).astype(np.float32)
    blurred: Floats = gaussian_filter(dots, 1.5, mode="nearest")
    return np.asarray(2 * np.where(blurred < 0.75, 0, blurred) - 1, np.float32)


def _noise(rng: Generator) -> Image.Image:
    """Generate a Gaussian noise image, as in Xia and Bouganis (2022), A.1.

    Pixels are N(0.5, σ²), with σ the square of a standard normal draw. The image has a random size,
    and is then resized to 256×256.
    """
    sigma, side = rng.standard_normal() ** 2, int(rng.integers(2, 257))
    values = 0.5 + sigma * rng.standard_normal((side, side, 3), np.float32)
    picture = Image.fromarray(np.rint(255 * values.clip(0, 1)).astype(np.uint8))
    return picture.resize((256, 256), Image.Resampling.LANCZOS)


@cache
def _photos() -> list[Image.Image]:
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(photo) for photo in load_sample_images().images]


def _photo_patch(rng: Generator) -> Image.Image:
    """A square of 32 to 192 pixels from one of scikit-learn's two photos."""
    photo, side = _photos()[rng.integers(2)], int(rng.integers(32, 193))
    left, top = (int(rng.integers(length - side + 1)) for length in photo.size)
    return photo.crop((left, top, left + side, top + side))


_INPUTS: dict[str, Callable[[Generator, Shape], Floats]] = {
    "gaussian": _gaussian,
    "rademacher": _rademacher,
    "blobs": _blobs,
}
_PICTURES = {"noise": _noise, "photo-patches": _photo_patch}


class _GeneratedImages(Source):
    """A synthetic set. Each sample has its own seed, so it is the same for any count or batch."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._seed = name, options.seed
        self._count = options.count or (10_000 if name == "noise" else 2_000)

    def __len__(self) -> int:
        return self._count

    def origin(self, index: int) -> str:
        return f"{self._name}[{index}]"

    def digest(self, indices: Indices) -> str:
        recipe = f"{self._name} {self._seed} {_VERSION}".encode()
        return hashlib.sha1(recipe + indices.tobytes(), usedforsecurity=False).hexdigest()

    def pictures(self, indices: Indices) -> Iterator[Image.Image]:
        for rng in self._generators(indices):
            if self._name in _PICTURES:
                yield _PICTURES[self._name](rng)
            else:
                levels = np.rint(127.5 * (_INPUTS[self._name](rng, (32, 32)) + 1))
                yield Image.fromarray(levels.astype(np.uint8))

    def inputs(self, indices: Indices, shape: Shape) -> Floats | None:
        if self._name not in _INPUTS:
            return None
        batch = np.empty((len(indices), *shape, 3), np.float32)
        for row, rng in enumerate(self._generators(indices)):
            batch[row] = _INPUTS[self._name](rng, shape)
        return batch

    def _generators(self, indices: Indices) -> Iterator[Generator]:
        stream = zlib.crc32(self._name.encode())
        return (np.random.default_rng([stream, index, self._seed]) for index in indices.tolist())


def _open_digits(name: str, options: Options) -> Source:
    """The 1,797 handwritten digits of scikit-learn, whose levels run from 0 to 16."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    source = ArrayImages(np.rint(digits.images * 255 / 16).astype(np.uint8), "digits", "nhw")
    source.labels = digits.target.astype(np.int64)
    source.classes = tuple("0123456789")
    return source


DIGITS = Format("the built-in digits", _open_digits, built_ins=("digits",))
GENERATED = Format(
    "a generated set", _GeneratedImages, built_ins=(*_INPUTS, *_PICTURES), options=("count",)
)
