"""`Detector`: an exported bundle, in Python."""

import os
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import torch

from pipeline.bundles.detections import Detections
from pipeline.bundles.judging import Verdicts
from pipeline.bundles.loading import Bundle, open_bundle
from pipeline.device import torch_defaults
from pipeline.progress import Progress
from store.errors import DataWarning, ResultWarning, UserError


class _Warnings(Progress):
    """Python's warnings, each time: a later frame in doubt must not pass for want of a repeat."""

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        warnings.warn_explicit(text, category, "Detector", 0)

    def note(self, text: str) -> None:
        """A detector prints nothing, yet its caller must learn of files that were left out."""
        self.warn(text, DataWarning)


class Detector:
    """An exported bundle, which needs no store.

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
        try:
            where = torch.device(device)
        except RuntimeError as error:
            raise UserError(f"The device is cpu, cuda or cuda:N; not {device!r}.") from error
        with torch_defaults(), torch.random.fork_rng([]):
            self._bundle = open_bundle(Path(folder).expanduser(), where, _Warnings(), trust_code)

    @classmethod
    def _of(cls, bundle: Bundle) -> Self:
        """The detector of a bundle that is loaded already."""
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
        """What limits the detector. Loading the bundle issues each as a `DetectorWarning`."""
        return list(self._bundle.manifest.warnings)

    def detect(self, images: Any, *, layout: str | None = None) -> Detections:
        """Classify images, and flag those that are out of distribution.

        Args:
            images: A SOURCE, a Pillow image, an array or tensor of unnormalised RGB pixels, a
                `Dataset` or `DataLoader`, or a list of these. Float tensors from a `Dataset` or
                `DataLoader` are the network's input as they stand.
            layout: Which axis of an array is which, such as `"nchw"`, where its shape leaves a
                doubt.

        Returns:
            Each image's predicted class, score and verdict.

        Example:
            ```python
            detector.detect(["a.jpg", "b.jpg"]).to_frame()
            ```
        """
        verdicts = Verdicts(self._bundle, images, _Warnings(), layout=layout)
        with torch_defaults() if self._bundle.on_torch else nullcontext():
            return verdicts.collect()

    def __repr__(self) -> str:
        manifest = self._bundle.manifest
        limit = "per class" if manifest.class_thresholds else repr(manifest.threshold)
        return (
            f"<Detector of {manifest.run!r}: {manifest.score!r}, threshold {limit}, "
            f"{len(manifest.classes)} classes>"
        )
