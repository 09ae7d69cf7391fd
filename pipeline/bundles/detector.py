"""`Detector`, which runs a bundle on new images, and its result types.

`Verdicts` streams one result per image. The `detect` command prints that stream, and `Detector`
collects it into `Detections`.
"""

import heapq
import io
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.bundles.loading import Bundle, open_bundle
from pipeline.bundles.manifest import Manifest
from pipeline.bundles.module import normalised
from pipeline.bundles.program import default_batch_size
from pipeline.data.batches import load_pixels
from pipeline.data.normalisation import check_inputs
from pipeline.data.pixel_range import PixelRange
from pipeline.data.prefetching import MANY_IMAGES, prefetch, prefetch_in_processes
from pipeline.data.references import data_ref
from pipeline.data.source import Indices, Source
from pipeline.device import torch_defaults, use_device
from pipeline.models.engines.base import split_cores
from pipeline.progress import Progress
from pipeline.scoring.outputs import make_thumbnails
from store.db.originals import pixel_digest
from store.errors import DataWarning, ResultWarning, UserError, comma_list
from store.stats.decisions import EXCESS_LEVEL, conformal_p_values, excess_p_value
from store.stats.groups import one_per_group

if TYPE_CHECKING:
    import pandas as pd

_ROWS_SHOWN = 10
_GALLERY_SIZE = 500
_BatchParts = list[tuple[int, Indices]]
"""One batch, as pairs of a source's index and the indices of some of its samples."""

_Decoded = tuple[_BatchParts, list[list[NDArray[Any]]]]
"""A batch, with each part's pixels for each of the program's inputs."""


class Verdict(NamedTuple):
    """The result for one image."""

    source: str
    prediction: int | None
    """None if the detector has no classes, and `class_name` is then empty."""
    class_name: str
    score: float
    ood: bool
    input: str
    """The source that the image came from."""
    confidence: float | None
    conformal_p: float | None


PLAIN_COLUMNS = Verdict._fields[:-2]
"""The columns that `detect` prints by default."""


class Alarms(NamedTuple):
    """The number of flagged images, and a test of whether it exceeds the guarantee."""

    flagged: int
    images: int
    false_alarm: float
    p_value: float
    independent: int
    """The number of images in the test: one for each video or group, and no duplicates."""

    @property
    def excess(self) -> bool:
        return self.p_value < EXCESS_LEVEL

    def __str__(self) -> str:
        chance = "< 1e-99" if self.p_value < 1e-99 else f"= {self.p_value:.2g}"
        text = (
            f"Flagged {self.flagged:,} of {self.images:,} "
            f"({self.flagged / max(1, self.images):.2%}): {'more' if self.excess else 'no more'} "
            f"than the guarantee of {100 * self.false_alarm:.10g}% false alarms explains "
            f"(p {chance})."
        )
        if self.independent < self.images:
            text += (
                " That test counts each video, group or repeated image once: "
                f"{self.independent:,} in all."
            )
        if self.excess:
            text += " Some images are OOD, or the ID images have drifted."
        return text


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
    _alarms: Alarms

    @property
    def excess(self) -> bool:
        """Whether significantly more images were flagged than the guarantee allows."""
        return self.p_value < EXCESS_LEVEL

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with one row for each image."""
        import pandas as pd

        return pd.DataFrame({name: getattr(self, name) for name in Verdict._fields})

    def to_json(self) -> str:
        """Return the rows as a JSON list of objects, at full precision."""
        from pipeline.reports.tables import write_json

        file = io.StringIO()
        write_json(file, Verdict._fields, self.to_frame().itertuples(index=False))
        return file.getvalue()

    def __len__(self) -> int:
        return len(self.source)

    def _summary(self) -> str:
        return str(self._alarms)

    def __repr__(self) -> str:
        return f"{self.to_frame().to_string(max_rows=_ROWS_SHOWN)}\n{self._summary()}"

    def _repr_html_(self) -> str:
        from html import escape

        table, summary = self.to_frame().to_html(max_rows=_ROWS_SHOWN), escape(self._summary())
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{summary}</p></div>'


class Detector:
    """Classifies images and flags those that are out of distribution, using an exported bundle.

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
            self._bundle = open_bundle(
                Path(folder).expanduser(), where, _PythonWarnings(), trust_code
            )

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

    def detect(self, images: Any, *, layout: str | None = None) -> Detections:
        """Classify images, and flag those that are out of distribution.

        Args:
            images: A SOURCE, a Pillow image, an array or tensor of unnormalised RGB pixels, a
                `Dataset` or `DataLoader`, or a list of these. Float tensors from a `Dataset` or
                `DataLoader` are passed to the network unchanged.
            layout: The order of an array's axes, such as `"nchw"`, if its shape is ambiguous.

        Returns:
            Each image's predicted class, score and verdict.

        Example:
            ```python
            detector.detect(["a.jpg", "b.jpg"]).to_frame()
            ```
        """
        verdicts = Verdicts(self._bundle, images, _PythonWarnings(), layout=layout)
        with torch_defaults() if self._bundle.on_torch else nullcontext():
            return verdicts.collect()

    def __repr__(self) -> str:
        manifest = self._bundle.manifest
        limit = "per class" if manifest.class_thresholds else repr(manifest.threshold)
        return (
            f"<Detector of {manifest.run!r}: {manifest.score!r}, threshold {limit}, "
            f"{len(manifest.classes) or 'no'} classes>"
        )


class Verdicts:
    """A single-use iterator over the verdict of each image, in input order.

    All sources are opened up front, so that errors come before the first verdict. Only a few
    batches are decoded ahead.
    """

    def __init__(
        self,
        bundle: Bundle,
        images: Any,
        progress: Progress,
        *,
        layout: str | None = None,
        skip_unreadable: bool = False,
        batch_size: int | None = None,
        gallery: bool = False,
    ) -> None:
        self._bundle, self._manifest = bundle, bundle.manifest
        self._inputs = _open_inputs(images, self._manifest, progress, layout, skip_unreadable)
        self._sources = [each.source for each in self._inputs]
        self._batch_size = batch_size or default_batch_size(self._manifest, bundle.device)
        self._counter = _AlarmCounter(self._manifest)
        self._gallery = _Gallery() if gallery else None
        # For each source, the samples that represent their group in the test for excess alarms.
        self._tested = [
            None if each.groups is None else one_per_group(each.groups) for each in self._sources
        ]

    def __iter__(self) -> Iterator[Verdict]:
        classes, limits = self._manifest.classes, self._manifest.thresholds
        for parts, columns in self._computed():
            samples = [(at, index) for at, own in parts for index in own.tolist()]
            for (at, index), digest, prediction, score, *more in zip(
                samples, *columns, strict=True
            ):
                name, origin = self._inputs[at].name, self._inputs[at].origin(index)
                # Not `>=`, which would accept a score that is NaN.
                ood = not score < limits[prediction or 0]
                class_name = classes[prediction] if classes else ""
                verdict = Verdict(origin, prediction, class_name, score, ood, name, *more)
                tested = self._tested[at]
                self._counter.add(verdict, digest, tested is None or tested[index])
                if self._gallery:
                    self._gallery.add(verdict, at, index)
                yield verdict

    def _computed(self) -> Iterator[tuple[_BatchParts, list[list[Any]]]]:
        """Yield each batch with its result columns. On a CPU, batches may run one per core."""
        images, batches = sum(map(len, self._sources)), _batches(self._sources, self._batch_size)
        if images <= self._batch_size:
            yield from (self._compute(self._decode(parts)) for parts in batches)
            return
        bundle, forkable = self._bundle, all(each.forkable for each in self._sources)
        decoded = prefetch_in_processes(self._decode, batches, forkable and images >= MANY_IMAGES)
        enough = images >= self._batch_size * torch.get_num_threads()
        side_by_side = enough and bundle.thread_safe and bundle.device.type == "cpu"
        with closing(decoded), split_cores(side_by_side) as cores:

            def compute(batch: _Decoded) -> tuple[_BatchParts, list[list[Any]]]:
                cores.set_threads()
                use_device(bundle.device)
                return self._compute(batch)

            yield from prefetch(compute, decoded, cores.workers)

    def _decode(self, parts: _BatchParts) -> _Decoded:
        inputs = self._manifest.inputs
        return parts, [load_pixels(self._sources[at], own, inputs) for at, own in parts]

    def _compute(self, batch: _Decoded) -> tuple[_BatchParts, list[list[Any]]]:
        parts, pixels = batch
        images = [
            normalised([each[place] for each in pixels], preprocess, self._bundle.device)
            for place, preprocess in enumerate(self._manifest.inputs)
        ]
        digests = [pixel_digest(image) for part in pixels for image in part[0]]
        return parts, [digests, *self._columns(images)]

    def _columns(self, images: list[Tensor]) -> list[list[Any]]:
        """Return a batch's predictions, scores, confidences and conformal p-values."""
        predictions, scores, confidences = (each.numpy() for each in self._bundle(*images))
        blank = [None] * len(scores)
        if self._bundle.calibration is None:
            return [predictions.tolist(), scores.tolist(), blank, blank]
        p_values = conformal_p_values(scores, self._bundle.calibration)
        if not self._manifest.classes:
            return [blank, scores.tolist(), blank, p_values.tolist()]
        return [each.tolist() for each in (predictions, scores, confidences, p_values)]

    def gallery(self) -> str:
        """Return an HTML page of the most anomalous images so far: flagged first, then by score."""
        from pipeline.reports import html

        preprocess, tiles = self._manifest.inputs[0], []
        for verdict, at, index in self._gallery.ranked() if self._gallery else ():
            source = self._sources[at]
            [pixels] = load_pixels(source, np.array([index]), [preprocess])
            tiles.append((verdict, *make_thumbnails(pixels, source, preprocess)))
        return html.gallery(detector=self._manifest, alarms=self.alarms(), tiles=tiles)

    def alarms(self) -> Alarms:
        """Test the verdicts so far against the false-alarm guarantee."""
        return self._counter.result()

    def collect(self) -> Detections:
        """Consume the iterator, and return all verdicts as columns."""
        found = list(self)
        alarms, complete = self.alarms(), self._bundle.calibration is not None
        classes, confidences = self._manifest.classes, [each.confidence for each in found]
        return Detections(
            [each.source for each in found],
            np.array([each.prediction for each in found], np.int64) if classes else None,
            [each.class_name for each in found],
            np.array([each.score for each in found], np.float64),
            np.array([each.ood for each in found], np.bool_),
            alarms.p_value,
            [each.input for each in found],
            np.array(confidences, np.float64) if complete and classes else None,
            np.array([each.conformal_p for each in found], np.float64) if complete else None,
            alarms,
        )


class _AlarmCounter:
    """Counts alarms, and tests them against the guarantee."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._images = self._alarms = 0
        # The remaining counts are of independent images only. The two counters are by class.
        self._digests: set[int] = set()
        self._seen: Counter[int | None] = Counter()
        self._flagged: Counter[int | None] = Counter()
        self._above_overall = 0

    def add(self, verdict: Verdict, digest: int, represents_group: bool) -> None:
        """Count a verdict. The test takes one image of each group, and no duplicates."""
        self._images += 1
        self._alarms += verdict.ood
        if represents_group and digest not in self._digests:
            self._digests.add(digest)
            self._seen[verdict.prediction] += 1
            self._flagged[verdict.prediction] += verdict.ood
            self._above_overall += not verdict.score < self._manifest.threshold

    def result(self) -> Alarms:
        given, images = self._manifest.guarantee, self._seen.total()
        alpha = given.false_alarm
        p_value = excess_p_value(self._above_overall, images, alpha, given.rank, given.samples)
        of_classes = [
            excess_p_value(self._flagged[index], self._seen[index], alpha, each.rank, each.samples)
            for index, each in enumerate(given.per_class or ())
            if each.rank and self._seen[index]
        ]
        if of_classes:
            # Bonferroni: half of the level for the overall threshold, and half for the classes'.
            p_value = min(1.0, 2 * p_value, 2 * len(of_classes) * min(of_classes))
        return Alarms(self._alarms, self._images, alpha, p_value, images)


class _Gallery:
    """Keeps the most anomalous verdicts: flagged first, then by score, then in input order."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[bool, float, int, int], Verdict]] = []

    def add(self, verdict: Verdict, source: int, sample: int) -> None:
        score = math.inf if math.isnan(verdict.score) else verdict.score
        push = heapq.heappushpop if len(self._heap) == _GALLERY_SIZE else heapq.heappush
        push(self._heap, ((verdict.ood, score, -source, -sample), verdict))

    def ranked(self) -> list[tuple[Verdict, int, int]]:
        """Return the verdicts in order, each with the indices of its source and sample."""
        ranked = sorted(self._heap, reverse=True)
        return [(verdict, -source, -sample) for (_, _, source, sample), verdict in ranked]


class _PythonWarnings(Progress):
    """Issues Python warnings, bypassing their deduplication so that every bad input is reported."""

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        warnings.warn_explicit(text, category, "Detector", 0)

    def note(self, text: str) -> None:
        """Warn instead of printing, so that the caller learns of skipped files."""
        self.warn(text, DataWarning)


class _Input(NamedTuple):
    """One of the user's sources, opened."""

    name: str
    source: Source
    in_memory: bool

    def origin(self, index: int) -> str:
        """Return a sample's name. A single image in memory gets no index."""
        return self.name if self.in_memory and len(self.source) == 1 else self.source.origin(index)


def _open_inputs(
    images: Any, manifest: Manifest, progress: Progress, layout: str | None, skip_unreadable: bool
) -> list[_Input]:
    """Open and validate a source or a list of sources, with the bundle's pixel range."""
    named: list[tuple[str | None, Any]] = [(None, images)]
    if isinstance(images, list | tuple) and all(map(_is_source, images)):
        named = [(f"images[{place}]", each) for place, each in enumerate(images)]
    references = [data_ref(each, name=name, layout=layout, originals=False) for name, each in named]
    pixel_range = PixelRange.parse(manifest.pixel_range) if manifest.pixel_range else None
    inputs = []
    for (_, given), reference in zip(named, references, strict=True):
        source = reference.open(skip_unreadable=skip_unreadable, default_range=pixel_range)
        name = os.fspath(given) if isinstance(given, str | os.PathLike) else reference.name
        if source.is_random:
            raise UserError(
                f"{name} gives different images each time it is read, so the guarantee does not "
                "cover its verdicts. Remove the random augmentation from its transform."
            )
        for note in source.notes:
            progress.note(note)
        for warning in (*source.warnings, *check_inputs(source, manifest.inputs)):
            progress.warn(warning, DataWarning)
        if source.skipped:
            origins = comma_list(origin for origin, _ in source.skipped)
            progress.warn(
                f"{name} leaves out {len(source.skipped)} unreadable: {origins}.", DataWarning
            )
        inputs.append(_Input(name, source, reference.in_memory))
    return inputs


def _is_source(item: Any) -> bool:
    """Return whether a list item is a source, and not labels or an (image, label) pair."""
    return not isinstance(item, list | tuple | range) and getattr(item, "ndim", 2) >= 2


def _batches(sources: Sequence[Source], size: int) -> Iterator[_BatchParts]:
    """Yield full batches, which may span several sources."""
    parts: _BatchParts = []
    room = size
    for place, source in enumerate(sources):
        start = 0
        while start < len(source):
            stop = min(start + room, len(source))
            parts.append((place, np.arange(start, stop)))
            room, start = room - (stop - start), stop
            if not room:
                yield parts
                parts, room = [], size
    if parts:
        yield parts
