"""`Bundle`: a loaded detector, which turns encoded images into pixels and pixels into verdicts.

`OnnxBundle` runs one on onnxruntime, and `pipeline.bundles.torch_bundle` on torch.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .decoding import UnreadableError, decode_with_extent
from .drift import DriftReference
from .limits import MAX_PIXELS
from .manifest import CALIBRATION_SCORES, DRIFT, Manifest, intact
from .pixel_range import range_problem

Pixels = Sequence[NDArray[Any]]
"""One (N, H, W, 3) batch for each of the manifest's inputs: uint8, or normalised float32."""

Outputs = dict[str, NDArray[Any]]
"""A batch's results by name: `prediction`, `score`, any `confidence` and `patch_outputs`."""


class Verdict(NamedTuple):
    """The result for one image."""

    source: str
    prediction: int | None
    """None from a detector with no classifier, whose `class_name` is empty."""
    class_name: str
    score: float
    ood: bool
    input: str
    """The source that the image came from."""
    confidence: float | None
    conformal_p: float | None


PLAIN_COLUMNS = Verdict._fields[:-2]
"""The columns that `detect` prints by default."""


class Bundle(ABC):
    """A bundle, ready to run."""

    thread_safe = True
    """Whether several threads may run it at once."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.calibration: NDArray[np.float64] | None = None
        """The calibration scores, in ascending order. None in format 1."""
        self.drift_reference: DriftReference | None = None
        """None in formats 1 and 2."""
        if CALIBRATION_SCORES in manifest.files:
            scores = np.load(intact(folder, manifest, CALIBRATION_SCORES))
            self.calibration = np.asarray(scores, np.float64)
            if DRIFT in manifest.files:
                path = intact(folder, manifest, DRIFT)
                self.drift_reference = DriftReference.load(path, self.calibration, manifest.classes)

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """The batch size to use if the user gives none."""

    @abstractmethod
    def forward(self, inputs: Sequence[NDArray[np.float32]]) -> Outputs:
        """Run the program on a normalised (N, C, H, W) batch of each input."""

    def run(self, pixels: Pixels) -> Outputs:
        """Normalise a batch, and run the program on it."""
        return self.forward(self.normalised(pixels))

    def normalised(self, pixels: Pixels) -> list[NDArray[np.float32]]:
        pairs = zip(self.manifest.inputs, pixels, strict=True)
        return [transform.normalise(each) for transform, each in pairs]

    @contextmanager
    def workers(self, batches: int | None) -> Iterator[tuple[int, Callable[[Pixels], Outputs]]]:
        """Provide the number of threads that should run that many batches, and their `run`.

        A server gives None, for batches without end.
        """
        yield 1, self.run

    def pixels(self, file: IO[bytes], max_pixels: int = MAX_PIXELS) -> list[NDArray[np.uint8]]:
        """Decode an image into (H, W, 3) pixels for each input, or raise `UnreadableError`."""
        inputs = self.manifest.inputs
        picture, extent = decode_with_extent(file, self.manifest.default_range, max_pixels)
        is_strict = all(each.strict_range for each in inputs)
        if extent and is_strict and range_problem("", extent, in_memory=False):
            raise UnreadableError(
                f"has over 8 bits, and values from {extent.low:g} to {extent.high:g}, whose white "
                "level is unclear. Convert it to 8 bits, or export a detector that was calibrated "
                "on such images with their ::range="
            )
        return [each.crop(picture) for each in inputs]

    def verdicts(self, outputs: Outputs, names: Sequence[tuple[str, str]]) -> list[Verdict]:
        """Apply the thresholds to `run`'s outputs. `names` has each `source` and `input`."""
        classes, limits, scores = self.manifest.classes, self.manifest.thresholds, outputs["score"]
        predictions = confidences = p_values = [None] * len(scores)
        if classes:
            predictions = outputs["prediction"].tolist()
        if self.calibration is not None:
            p_values = conformal_p_values(scores, self.calibration).tolist()
            confidences = outputs["confidence"].tolist() if classes else confidences
        rows = zip(names, predictions, scores.tolist(), confidences, p_values, strict=True)
        verdicts = []
        for (source, given), prediction, score, confidence, p_value in rows:
            name = "" if prediction is None else classes[prediction]
            ood = not score < limits[prediction or 0]  # not `>=`, which would accept a NaN
            verdicts.append(
                Verdict(source, prediction, name, score, ood, given, confidence, p_value)
            )
        return verdicts


def conformal_p_values(
    scores: NDArray[np.float64], calibration: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return (1 + calibration scores at or above each score) / (1 + n). Sort `calibration` first.

    >>> conformal_p_values(np.array([0.0, 2.0, 9.0]), np.array([1.0, 2.0, 3.0])).tolist()
    [1.0, 0.75, 0.25]
    """
    at_or_above = len(calibration) - calibration.searchsorted(scores, "left")
    return (1 + at_or_above) / (1 + len(calibration))


def pixel_digest(pixels: NDArray[Any]) -> int:
    """A 64-bit hash of one image's pixels, which tells repeated images."""
    digest = hashlib.sha1(np.ascontiguousarray(pixels).data, usedforsecurity=False)
    return int.from_bytes(digest.digest()[:8], "little")
