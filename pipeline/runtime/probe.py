"""How far scores may move by rounding, and the stored results that a loaded program must give."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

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

QUANTISED = "quantised"
"""The tensor in an int8 `detector.onnx` that has its networks' features, and any int8 logits."""

_NUDGE, _TRIALS = 4e-3, 9
"""Noise of this size, well below one grey level, makes int8 round anew, as another CPU would."""
_DEVIATIONS = 8
"""A sound CPU's scores differ by about √2 standard deviations of those of the trials."""
_DISTANCES = 3
"""A sound CPU's features are about as far from the kept ones as those of the trials are."""


def within_rounding(found: Scores, expected: Scores, spread: float, precision: str) -> bool:
    """Return whether scores agree, relative to their size and the `spread` of the ID scores."""
    slack = TOLERANCES[precision].scores * (spread + abs(expected) / 10)
    return bool((abs(found - expected) <= slack).all())


def relative_difference(found: Scores, expected: Scores, spread: float) -> float:
    """Return the largest difference, relative to the larger of the score's size and `spread`."""
    scale = abs(expected).clip(min=max(spread, float(np.finfo(np.float64).tiny)))
    return float((abs(found - expected) / scale).max())


def relative_distance(found: ArrayLike, expected: ArrayLike) -> float:
    """Return the distance between two versions of a network's output, relative to its norm."""
    ours, theirs = _unmasked(found), _unmasked(expected)
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _unmasked(outputs: ArrayLike) -> NDArray[np.float64]:
    """Put 0 for each logit of −inf, which masks a class."""
    values = np.asarray(outputs).astype(np.float64)
    return np.where(np.isneginf(values), 0, values)


@dataclass(frozen=True)
class Int8Results:
    """An int8 detector's features of the test images, and how far a sound CPU may be off.

    Scores alone would not show a faulty CPU: a test image is OOD, with sound features or garbage.
    """

    features: list[list[float]]
    max_distance: float
    """The largest `relative_distance` from `features`."""
    max_score_difference: float

    @classmethod
    def of(cls, forward: Forward, images: Sequence[NDArray[np.float32]]) -> Self:
        features, generator = _unmasked(forward(images)[QUANTISED]), np.random.default_rng(0)

        def nudged(batch: NDArray[np.float32]) -> NDArray[np.float32]:
            return (batch + generator.uniform(-_NUDGE, _NUDGE, batch.shape)).astype(np.float32)

        trials = [forward(list(map(nudged, images))) for _ in range(_TRIALS)]
        distance = np.max([relative_distance(each[QUANTISED], features) for each in trials])
        deviation = np.std([each["score"] for each in trials], axis=0, ddof=1).max()
        return cls(features.tolist(), _DISTANCES * float(distance), _DEVIATIONS * float(deviation))


@dataclass(frozen=True)
class Probe:
    """The exported program's results on two fixed images, which a loaded one must reproduce."""

    shapes: list[Shape]
    predictions: list[int]
    scores: list[float]
    spread: float
    """The spread of the calibration scores, which scales the tolerance."""
    precision: Precision = "float32"
    int8: Int8Results | None = None

    @classmethod
    def of(cls, forward: Forward, manifest: Manifest, spread: float) -> Self:
        images = [fixed_images(each) for each in manifest.shapes]
        found = forward(images)
        int8 = Int8Results.of(forward, images) if manifest.precision == "int8" else None
        predictions, scores = found["prediction"].tolist(), found["score"].tolist()
        return cls(manifest.shapes, predictions, scores, spread, manifest.precision, int8)

    def check(self, forward: Forward) -> None:
        """Raise ValueError unless `forward` reproduces the results."""
        found = forward([fixed_images(each) for each in self.shapes])
        scores, expected = found["score"], np.array(self.scores)
        if self.int8:
            distance = relative_distance(found[QUANTISED], self.int8.features)
            if not distance <= self.int8.max_distance:
                raise ValueError(f"its features differ from the kept ones by {distance:.0%}")
            # The score itself is computed in floating point, which adds its own rounding.
            slack = self.int8.max_score_difference
            nearest = expected.clip(scores - slack, scores + slack)
            agree = within_rounding(nearest, expected, self.spread, "float32")
        else:
            agree = within_rounding(scores, expected, self.spread, self.precision)
        if not agree:
            share = relative_difference(scores, expected, self.spread)
            raise ValueError(f"its scores differ from the kept ones by a relative {share:.2g}")
        # In int8, another CPU's rounding can change the class of images that belong to none.
        if not self.int8 and found["prediction"].tolist() != self.predictions:
            raise ValueError("its predictions differ from the kept ones")


def fixed_images(shape: Shape) -> NDArray[np.float32]:
    """Return two fixed test images. They are sinusoids, since random numbers vary by version."""
    channels, height, width = shape
    phase = np.arange(2.0 * channels).reshape(2, channels, 1, 1)
    down, across = (np.linspace(0, math.tau, side) for side in (height, width))
    waves = np.sin(down[:, None] * (1 + phase) + phase) * np.cos(2 * across - phase)
    return np.asarray(waves + np.cos(phase), np.float32)
