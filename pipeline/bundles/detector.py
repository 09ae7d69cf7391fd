"""`Detector`, which runs a bundle on new images, and its result type.

The runtime's `Verdicts` streams one result per image. The `detect` command prints that stream, and
`Detector` collects it into `Detections`.
"""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.bundles.loading import open_bundle
from pipeline.progress import Progress
from pipeline.runtime.bundle import Bundle, Verdict
from pipeline.runtime.drift import DriftStatus
from pipeline.runtime.drift_check import DriftCheck
from pipeline.runtime.heatmap_results import HeatmapFiles, Heatmaps
from pipeline.runtime.inputs import ImageFileInput, Input, NotImageFilesError, list_images
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.rows import write_json
from pipeline.runtime.verdicts import Alarms, Verdicts
from store.errors import DataWarning, ResultWarning
from store.stats.excess import EXCESS_LEVEL

if TYPE_CHECKING:
    import pandas as pd

_ROWS_SHOWN = 10

BUILT_IN_NAMES = (
    "blobs", "cifar10", "cifar100", "digits", "dtd", "fashionmnist", "gaussian", "mnist", "noise",
    "photopatches", "places365", "rademacher", "svhn",
)  # fmt: skip
"""A folder of such a name is ambiguous. Copied, since `pipeline.data.spec` is slow to import."""


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The result of `Detector.detect`, with one entry for each image, in input order."""

    source: list[str]
    prediction: NDArray[np.int64] | None
    """None if the detector has no classes, and each `class_name` is then empty."""
    class_name: list[str]
    score: NDArray[np.float64]
    ood: NDArray[np.bool_]
    p_value: float
    """The probability of at least this many alarms if all images were in-distribution."""
    input: list[str]
    """The source that each image came from."""
    confidence: NDArray[np.float64] | None
    """The probability of the predicted class. None with no classes, or in format 1."""
    conformal_p: NDArray[np.float64] | None
    """The probability that an ID image scores at least as high. None from a bundle of format 1."""
    heatmaps: Heatmaps | None
    """If asked for: each image's map as an array, or drawn on it with `heatmaps.overlay(index)`."""
    _alarms: Alarms
    _drift: DriftCheck

    @classmethod
    def _of(cls, verdicts: Verdicts, drift: DriftCheck, with_heatmaps: bool) -> Self:
        """Consume the iterator, and return all verdicts as columns."""
        heatmaps = Heatmaps(verdicts) if with_heatmaps else None
        found, bundle = list(verdicts), verdicts.bundle
        drift.finish(verdicts)
        alarms, complete = verdicts.alarms(), bundle.calibration is not None
        classes, confidences = bundle.manifest.classes, [each.confidence for each in found]
        return cls(
            [each.source for each in found],
            np.array([each.prediction for each in found], np.int64) if classes else None,
            [each.class_name for each in found],
            np.array([each.score for each in found], np.float64),
            np.array([each.ood for each in found], np.bool_),
            alarms.p_value,
            [each.input for each in found],
            np.array(confidences, np.float64) if complete and classes else None,
            np.array([each.conformal_p for each in found], np.float64) if complete else None,
            heatmaps,
            alarms,
            drift,
        )

    @property
    def excess(self) -> bool:
        """Whether significantly more images were flagged than the guarantee allows."""
        return self.p_value < EXCESS_LEVEL

    @property
    def drift(self) -> DriftStatus | None:
        """The drift test of these images, or of the stream in `state`. None in formats 1 and 2."""
        return self._drift.status

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with one row for each image."""
        import pandas as pd

        return pd.DataFrame({name: getattr(self, name) for name in Verdict._fields})

    def to_json(self) -> str:
        """Return the rows as a JSON list of objects, at full precision."""
        file = io.StringIO()
        write_json(file, Verdict._fields, self._rows())
        return file.getvalue()

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        columns = (getattr(self, name) for name in Verdict._fields)
        lists = (each.tolist() if isinstance(each, np.ndarray) else each for each in columns)
        return zip(*(each or [None] * len(self) for each in lists), strict=True)

    def __len__(self) -> int:
        return len(self.source)

    def _summary(self) -> str:
        return f"{self._drift} {self._alarms}"

    def __repr__(self) -> str:
        return f"{self.to_frame().to_string(max_rows=_ROWS_SHOWN)}\n{self._summary()}"

    def _repr_html_(self) -> str:
        from html import escape

        table, summary = self.to_frame().to_html(max_rows=_ROWS_SHOWN), escape(self._summary())
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{summary}</p></div>'


class Detector:
    """Classifies images and flags those that are out of distribution, using an exported bundle.

    On the CPU, a bundle with an ONNX form runs on onnxruntime, and torch is not imported.

    Args:
        folder: The folder that `Run.export` wrote.
        device: `cpu`, `cuda` or `cuda:N`.
        trust_code: Run the bundle's own Python code, if this version of torch cannot load its
            program and rebuilding needs that code.

    Example:
        ```python
        found = Detector("detector").detect("photos")
        found.source, found.class_name, found.score, found.ood
        ```
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, device: str = "cpu", trust_code: bool = False
    ) -> None:
        place = Path(folder).expanduser()
        self._bundle = open_bundle(place, str(device), _PythonWarnings(), trust_code)

    @classmethod
    def _of(cls, bundle: Bundle) -> Self:
        """Wrap a bundle that is already loaded."""
        detector = cls.__new__(cls)
        detector._bundle = bundle
        return detector

    @property
    def classes(self) -> list[str]:
        """The class names that predictions index."""
        return list(self._bundle.manifest.classes)

    @property
    def threshold(self) -> float:
        """An image is flagged when its score is at or above this, unless its class has its own."""
        return self._bundle.manifest.threshold

    @property
    def class_thresholds(self) -> dict[str, float] | None:
        """The threshold for each predicted class, if the score was calibrated per class."""
        limits = self._bundle.manifest.class_thresholds
        return dict(zip(self.classes, limits, strict=True)) if limits else None

    @property
    def warnings(self) -> list[str]:
        """The detector's known limitations. Loading issues each as a `DetectorWarning`."""
        return list(self._bundle.manifest.warnings)

    def detect(
        self,
        images: Any,
        *,
        layout: str | None = None,
        state: str | os.PathLike[str] | None = None,
        heatmaps: bool | str | os.PathLike[str] = False,
    ) -> Detections:
        """Classify images, and flag those that are out of distribution.

        Args:
            images: A SOURCE, a Pillow image, an array or tensor of unnormalised RGB pixels, a
                `Dataset` or `DataLoader`, or a list of these. Float tensors from a `Dataset` or
                `DataLoader` are passed to the network unchanged.
            layout: The order of an array's axes, such as `"nchw"`, if its shape is ambiguous.
            state: Test for drift over all images so far, kept in this file.
            heatmaps: Also return where each image is anomalous, if the score uses patches. A new
                or empty folder also gets the maps as pictures.

        Returns:
            Each image's predicted class, score and verdict, and the result of the `drift` test.

        Example:
            ```python
            detector.detect(["a.jpg", "b.jpg"]).to_frame()
            ```
        """
        inputs = open_inputs(images, self._bundle.manifest, _PythonWarnings(), layout=layout)
        verdicts = Verdicts(self._bundle, inputs)
        if isinstance(heatmaps, str | os.PathLike):
            HeatmapFiles(verdicts, heatmaps)
        return Detections._of(verdicts, DriftCheck(self._bundle, state), bool(heatmaps))

    def __repr__(self) -> str:
        manifest = self._bundle.manifest
        limit = "per class" if manifest.class_thresholds else repr(manifest.threshold)
        return (
            f"<Detector of {manifest.run!r}: {manifest.score!r}, threshold {limit}, "
            f"{len(manifest.classes) or 'no'} classes>"
        )


class _PythonWarnings(Progress):
    """Issues Python warnings, bypassing their deduplication so that every bad input is reported."""

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        warnings.warn_explicit(text, category, "Detector", 0)

    def note(self, text: str) -> None:
        """Warn instead of printing, so that the caller learns of skipped files."""
        self.warn(text, DataWarning)


def open_inputs(
    images: Any,
    manifest: Manifest,
    progress: Progress,
    *,
    layout: str | None = None,
    skip_unreadable: bool = False,
) -> list[Input]:
    """Open and check a source or a list of sources, so that errors come before any verdict."""
    named: list[tuple[str | None, Any]] = [(None, images)]
    if isinstance(images, list | tuple) and all(map(_is_source, images)):
        named = [(f"images[{place}]", each) for place, each in enumerate(images)]
    inputs = []
    for name, given in named:
        opened: Input | None = _image_files(given, manifest, skip_unreadable)
        if opened is None:
            from pipeline.bundles.sources import SourceInput

            opened = SourceInput(given, name, manifest, layout, skip_unreadable)
        for note in opened.notes:
            progress.note(note)
        for warning in opened.warnings:
            progress.warn(warning, DataWarning)
        inputs.append(opened)
    return inputs


def _image_files(given: Any, manifest: Manifest, skip_unreadable: bool) -> ImageFileInput | None:
    """Open an image file or a plain folder of images. Returns None for any other source."""
    if not isinstance(given, str | os.PathLike):
        return None
    text = os.fspath(given)
    if re.sub("^builtin:|[-_]", "", text.lower()) not in BUILT_IN_NAMES:
        with suppress(NotImageFilesError):
            if (listing := list_images(text)).metadata is None:
                return ImageFileInput(text, listing, manifest, skip_unreadable)
    return None


def _is_source(item: Any) -> bool:
    """Return whether a list item is a source, and not labels or an (image, label) pair."""
    return not isinstance(item, list | tuple | range) and getattr(item, "ndim", 2) >= 2
