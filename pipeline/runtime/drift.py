"""Drift from a bundle alone: its calibration data, which images count, and the test of one batch.

`drift_stream` has the test for a stream. Both compare the scores and the predicted classes of new
images with those of the calibration images.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .errors import plural
from .two_sample import LEVEL, Column, holm

NO_DRIFT_REFERENCE = (
    "This bundle is from an earlier release, and lacks the calibration data that a drift test "
    "needs. Export it again."
)

_SIDE = 8
OBSERVATION = np.dtype(
    [("digest", "<u8"), ("score", "<f8"), ("prediction", "<i8"), ("thumbnail", "u1", 3 * _SIDE**2)]
)
Observations = NDArray[np.void]
"""One `OBSERVATION` for each image."""

_RECENT = 64
"""An image is compared with at least this many before it, to find the frames of one scene."""
_MIN_CONTRAST = 2.0
"""The standard deviation, in grey levels, below which a thumbnail shows no scene to compare."""
_MAX_FRAME_DISTANCE = 0.15


@dataclass(frozen=True)
class DriftStatus:
    """The result of a drift test, of one batch or of a stream so far."""

    p_value: float
    """Corrected for testing both scores and classes, and in a stream for reading it at any time."""
    images: int
    """The number of images in the test. Repeats and the frames of one scene count once."""
    moved: Mapping[str, str]
    """A description of the change, under "scores" and "classes", for each test that rejects."""
    since: str | None = None
    """In a stream that has drifted, the estimated time of the change, in ISO 8601."""
    since_image: int | None = None
    """The same moment as a number among `images`, counted from 1."""

    @property
    def drifted(self) -> bool:
        """Whether the images differ from the calibration images, at the 1% level."""
        return bool(self.moved)

    def to_dict(self) -> dict[str, Any]:
        """Return all fields, and `drifted`, as JSON values."""
        return {"drifted": self.drifted, **vars(self), "moved": dict(self.moved)}

    def __str__(self) -> str:
        chance = "< 1e-99" if self.p_value < 1e-99 else f"= {self.p_value:.2g}"
        tested = f"{plural(self.images, 'independent image')} (p {chance})"
        if not self.drifted:
            return f"No drift found in {tested}."
        since = f", since about {self.since} (image {self.since_image:,})" if self.since else ""
        return f"Drift in {tested}{since}: {'; '.join(self.moved.values())}."


@dataclass(frozen=True, eq=False)
class DriftReference:
    """What a bundle keeps of its calibration images, one from each group of related ones."""

    scores: NDArray[np.float64]
    predictions: NDArray[Any]
    """In any order. Like `classes`, it is empty for a detector with no classifier."""
    classes: Sequence[str]
    frame_distance: float = 0.0
    """New images that are closer than this show one scene. See `frame_distance`."""

    def save(self, path: Path) -> None:
        """Write what the bundle's other files lack."""
        counts = np.bincount(self.predictions, minlength=len(self.classes)).tolist()
        fields = {"class_counts": counts, "frame_distance": self.frame_distance}
        path.write_text(json.dumps(fields), encoding="utf-8")

    @classmethod
    def load(cls, path: Path, scores: NDArray[np.float64], classes: Sequence[str]) -> Self:
        fields = json.loads(path.read_bytes())
        counts = np.array(fields["class_counts"], np.int64)
        predictions = np.repeat(np.arange(len(counts)), counts)
        return cls(scores, predictions, classes, fields["frame_distance"])

    def columns(self, scores: NDArray[np.float64], predictions: NDArray[Any]) -> dict[str, Column]:
        """Pair the calibration values with those of new images, by the name of the test."""
        columns = {"scores": Column(self.scores, scores)}
        if len(self.classes) > 1:
            columns["classes"] = Column(self.predictions, predictions, self.classes)
        return columns


def observe(image: NDArray[Any], digest: int, score: float, prediction: int | None) -> Observations:
    """Summarise one image for a drift test. `image` is the network's input, as (H, W, 3)."""
    score = math.inf if math.isnan(score) else score
    return np.array([(digest, score, prediction or 0, thumbnail(image))], OBSERVATION)


def batch_drift(reference: DriftReference, counted: Observations) -> DriftStatus:
    """Run the two-sample tests on a batch of independent images, with Holm's correction."""
    if not len(counted):
        return DriftStatus(1.0, 0, {})
    columns = reference.columns(counted["score"], counted["prediction"])
    corrected = holm(np.array([each.p_value() for each in columns.values()]))
    p_values = dict(zip(columns, corrected.tolist(), strict=True))
    moved = {name: columns[name].describe() for name, p in p_values.items() if p < LEVEL}
    return DriftStatus(min(p_values.values()), len(counted), moved)


# Repeated images and frames


class RepeatFilter:
    """Lets no image count twice, in bounded memory.

    It keeps the `capacity` smallest pixel hashes that it has seen, and an image counts if its hash
    joins them. At first that is every new image. Once the set is full it is a random sample of
    them, and a hash that was dropped is too large ever to return (bottom-k sampling).
    """

    def __init__(self, frame_distance: float, capacity: int) -> None:
        self._frame_distance, self._capacity = frame_distance, capacity
        self.digests = np.empty(0, np.uint64)
        self.thumbnails = np.empty((0, 3 * _SIDE**2), np.uint8)

    def select(self, observations: Observations) -> Observations:
        """Return the observations that count, in the order of their hashes.

        That order is random, so a batch that was sorted by class no longer is.
        """
        chunks = np.split(observations["thumbnail"], range(_RECENT, len(observations), _RECENT))
        rows = np.flatnonzero(np.concatenate([self._new_scenes(each) for each in chunks]))
        digests, first = np.unique(observations["digest"][rows], return_index=True)
        places = self.digests.searchsorted(digests)
        is_new = places == self.digests.searchsorted(digests, "right")
        digests, places, rows = digests[is_new], places[is_new], rows[first[is_new]]
        self.digests = np.insert(self.digests, places, digests)[: self._capacity]
        counted: Observations = observations[rows[places + np.arange(len(places)) < self._capacity]]
        return counted

    def _new_scenes(self, thumbnails: NDArray[np.uint8]) -> NDArray[np.bool_]:
        known = np.concatenate([self.thumbnails, thumbnails])
        earlier = np.tri(len(thumbnails), len(known), len(self.thumbnails) - 1, np.bool_)
        self.thumbnails = known[-_RECENT:]
        repeats = earlier & (_distances(thumbnails, known) < self._frame_distance)
        return np.asarray(~repeats.any(1))


def thumbnail(image: NDArray[Any]) -> NDArray[np.uint8]:
    """Average an (H, W, 3) image down to 8x8, flattened. Normalised tensors give a blank one."""
    if image.dtype != np.uint8:
        return np.zeros(3 * _SIDE**2, np.uint8)
    small = Image.fromarray(image).resize((_SIDE, _SIDE), Image.Resampling.BOX)
    return np.frombuffer(small.tobytes(), np.uint8)


def frame_distance(thumbnails: Iterable[NDArray[np.uint8]]) -> float:
    """Return the distance below which two images show one scene, given unrelated ones.

    It is half of the distance at which only 5% of these have a neighbour, so that distinct photos
    which all look alike, as on a production line, are not taken for frames.
    """
    rows = np.array([*thumbnails], np.uint8).reshape(-1, 3 * _SIDE**2)
    distances = _distances(rows, rows)
    np.fill_diagonal(distances, np.inf)
    nearest = distances.min(1, initial=np.inf)
    if not np.isfinite(nearest).any():
        return 0.0
    return min(_MAX_FRAME_DISTANCE, float(np.quantile(nearest[np.isfinite(nearest)], 0.05)) / 2)


def _distances(these: NDArray[np.uint8], those: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Root mean square differences, relative to the contrast of each of `these`."""
    one, other = these.astype(np.float64), those.astype(np.float64)
    # Not a matrix product, for which BLAS would start threads beside the network's.
    squares = (one**2).sum(1)[:, None] + (other**2).sum(1) - 2 * np.einsum("ik,jk->ij", one, other)
    contrast = np.sqrt(one.reshape(len(one), _SIDE**2, 3).var(1).mean(1))[:, None]
    relative = np.sqrt(squares / one.shape[1]) / contrast.clip(_MIN_CONTRAST)
    return np.where(contrast < _MIN_CONTRAST, np.inf, relative)
