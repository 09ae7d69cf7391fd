"""How far scores may move by rounding, and the stored results that a loaded program must give."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .manifest import Manifest, Precision, Shape

Scores = NDArray[np.float64]
Forward = Callable[[Sequence[NDArray[np.float32]]], Mapping[str, NDArray[Any]]]
"""Maps a batch of each network input to named outputs, among them `prediction` and `score`."""


class Tolerance(NamedTuple):
    """How much results may change with the batch size or the runtime."""

    outputs: float
    """Relative to a network's largest output."""
    scores: float
    """Relative to the spread of the ID scores."""


TOLERANCES = {
    "float32": Tolerance(1e-5, 1e-3),
    "bfloat16": Tolerance(2**-8, 0.1),
    "int8": Tolerance(2**-4, 0.15),
}

_NUDGES = np.linspace(-4e-3, 4e-3, 9, dtype=np.float32)
"""Shifts of a network's input, each well below one grey level, under which int8 rounds anew."""
_DEVIATIONS = 8
"""A sound CPU differs by about √2 standard deviations of the scores under those shifts."""


def within_rounding(found: Scores, expected: Scores, spread: float, precision: str) -> bool:
    """Return whether scores agree, relative to their size and the `spread` of the ID scores."""
    slack = TOLERANCES[precision].scores * (spread + abs(expected) / 10)
    return bool((abs(found - expected) <= slack).all())


def relative_difference(found: Scores, expected: Scores, spread: float) -> float:
    """Return the largest difference, relative to the larger of the score's size and `spread`."""
    scale = abs(expected).clip(min=max(spread, float(np.finfo(np.float64).tiny)))
    return float((abs(found - expected) / scale).max())


@dataclass(frozen=True)
class Probe:
    """The exported program's results on two fixed images, which a loaded one must reproduce."""

    shapes: list[Shape]
    predictions: list[int]
    scores: list[float]
    spread: float
    """The spread of the calibration scores, which scales the tolerance."""
    precision: Precision = "float32"
    noise: float = 0.0
    """In int8, how far another CPU's rounding may move the scores. It depends on the score."""

    @classmethod
    def of(cls, forward: Forward, manifest: Manifest, spread: float) -> Self:
        images, noise = [fixed_images(each) for each in manifest.shapes], 0.0
        found = forward(images)
        if manifest.precision == "int8":
            nudged = [forward([each + by for each in images])["score"] for by in _NUDGES]
            noise = _DEVIATIONS * float(np.std(nudged, axis=0, ddof=1).max())
        predictions, scores = found["prediction"].tolist(), found["score"].tolist()
        return cls(manifest.shapes, predictions, scores, spread, manifest.precision, noise)

    def check(self, forward: Forward) -> None:
        """Raise ValueError unless `forward` reproduces the results."""
        found = forward([fixed_images(each) for each in self.shapes])
        expected, is_int8 = np.array(self.scores), self.precision == "int8"
        nearest = expected.clip(found["score"] - self.noise, found["score"] + self.noise)
        if not within_rounding(
            nearest, expected, self.spread, "float32" if is_int8 else self.precision
        ):
            share = relative_difference(found["score"], expected, self.spread)
            raise ValueError(f"its scores differ from the kept ones by a relative {share:.2g}")
        # In int8, another CPU's rounding can change the class of images that belong to none.
        if not is_int8 and found["prediction"].tolist() != self.predictions:
            raise ValueError("its predictions differ from the kept ones")


def fixed_images(shape: Shape) -> NDArray[np.float32]:
    """Return two fixed test images. They are sinusoids, since random numbers vary by version."""
    channels, height, width = shape
    phase = np.arange(2.0 * channels).reshape(2, channels, 1, 1)
    down, across = (np.linspace(0, math.tau, side) for side in (height, width))
    waves = np.sin(down[:, None] * (1 + phase) + phase) * np.cos(2 * across - phase)
    return np.asarray(waves + np.cos(phase), np.float32)
