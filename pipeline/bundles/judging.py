"""Running a loaded bundle on new images."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.bundles import engines
from pipeline.bundles.detections import Alarms, Detections, Verdict
from pipeline.bundles.feed import normalised, open_inputs
from pipeline.bundles.loading import Bundle
from pipeline.data.batches import load_pixels, pixel_digest
from pipeline.data.prefetching import MANY_IMAGES, prefetch, prefetch_in_processes
from pipeline.data.source import Indices, Source
from pipeline.device import use_device
from pipeline.models.engines.protocol import sharing_cores
from pipeline.progress import Progress
from pipeline.scoring.thumbnails import make_thumbnails
from store.stats.guarantee import conformal_p_values, excess_p_value
from store.stats.sampling import one_per_group

IN_GALLERY = 500

BatchParts = list[tuple[int, Indices]]
"""One batch: the places of some sources in a list, each with some of its samples."""

_Decoded = tuple[BatchParts, list[list[NDArray[Any]]]]
"""A batch, with each part's pixels for each of the program's inputs."""


class Verdicts:
    """The verdict of each image in order, which can be read once.

    Every source is opened at once, so that a fault is found before the first verdict. Only a few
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
        self._inputs = open_inputs(images, self._manifest, progress, layout, skip_unreadable)
        self._sources = [each.source for each in self._inputs]
        self._batch_size = batch_size or engines.batch_size(self._manifest, bundle.device)
        self._keeps_strangest = gallery
        self._images = self._alarms = 0
        self._tested = [
            None if each.groups is None else one_per_group(each.groups) for each in self._sources
        ]
        # The test for excess alarms counts one image of each group, and none twice.
        self._digests: set[int] = set()
        self._seen: Counter[int] = Counter()
        self._flagged: Counter[int] = Counter()
        self._above_overall = 0
        self._strangest: list[tuple[tuple[bool, float, int, int], Verdict]] = []

    def __iter__(self) -> Iterator[Verdict]:
        classes, limits = self._manifest.classes, self._manifest.thresholds
        for parts, columns in self._computed():
            samples = [(at, index) for at, own in parts for index in own.tolist()]
            for (at, index), digest, prediction, score, *more in zip(
                samples, *columns, strict=True
            ):
                name, origin = self._inputs[at].name, self._inputs[at].origin(index)
                # Not `>=`, which would accept a score that is NaN.
                ood = not score < limits[prediction]
                self._images += 1
                self._alarms += ood
                tested = self._tested[at]
                if (tested is None or tested[index]) and digest not in self._digests:
                    self._digests.add(digest)
                    self._seen[prediction] += 1
                    self._flagged[prediction] += ood
                    self._above_overall += not score < self._manifest.threshold
                verdict = Verdict(origin, prediction, classes[prediction], score, ood, name, *more)
                if self._keeps_strangest:
                    rank = ood, math.inf if math.isnan(score) else score, -at, -index
                    full = len(self._strangest) == IN_GALLERY
                    (heapq.heappushpop if full else heapq.heappush)(
                        self._strangest, (rank, verdict)
                    )
                yield verdict

    def _computed(self) -> Iterator[tuple[BatchParts, list[list[Any]]]]:
        """Each batch with its columns. Given enough batches, each core of a CPU takes its own."""
        images, batches = sum(map(len, self._sources)), _batches(self._sources, self._batch_size)
        if images <= self._batch_size:
            yield from (self._compute(self._decode(parts)) for parts in batches)
            return
        bundle, forkable = self._bundle, all(each.forkable for each in self._sources)
        decoded = prefetch_in_processes(self._decode, batches, forkable and images >= MANY_IMAGES)
        enough = images >= self._batch_size * torch.get_num_threads()
        side_by_side = enough and bundle.thread_safe and bundle.device.type == "cpu"
        with closing(decoded), sharing_cores(side_by_side) as cores:

            def compute(batch: _Decoded) -> tuple[BatchParts, list[list[Any]]]:
                cores.take_share()
                use_device(bundle.device)
                return self._compute(batch)

            yield from prefetch(compute, decoded, cores.workers)

    def _decode(self, parts: BatchParts) -> _Decoded:
        inputs = self._manifest.inputs
        return parts, [load_pixels(self._sources[at], own, inputs) for at, own in parts]

    def _compute(self, batch: _Decoded) -> tuple[BatchParts, list[list[Any]]]:
        parts, pixels = batch
        images = [
            normalised([each[place] for each in pixels], preprocess, self._bundle.device)
            for place, preprocess in enumerate(self._manifest.inputs)
        ]
        digests = [pixel_digest(image) for part in pixels for image in part[0]]
        return parts, [digests, *self._columns(images)]

    def _columns(self, images: list[Tensor]) -> list[list[Any]]:
        """A batch's predictions, scores, confidences and conformal p-values."""
        predictions, scores, confidences = (each.numpy() for each in self._bundle(*images))
        if self._bundle.calibration is None:
            return [predictions.tolist(), scores.tolist(), *[[None] * len(scores)] * 2]
        p_values = conformal_p_values(scores, self._bundle.calibration)
        return [each.tolist() for each in (predictions, scores, confidences, p_values)]

    def gallery(self) -> str:
        """An HTML page of the strangest images so far: the flagged first, the highest first."""
        from pipeline.reports import html

        preprocess, tiles = self._manifest.inputs[0], []
        for (_, _, at, index), verdict in sorted(self._strangest, reverse=True):
            source = self._sources[-at]
            [pixels] = load_pixels(source, np.array([-index]), [preprocess])
            tiles.append((verdict, *make_thumbnails(pixels, source, preprocess)))
        return html.gallery(detector=self._manifest, alarms=self.alarms(), tiles=tiles)

    def alarms(self) -> Alarms:
        """The test of the verdicts so far against the guarantee."""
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

    def collect(self) -> Detections:
        """All the verdicts as columns."""
        found = list(self)
        alarms, is_old = self.alarms(), self._bundle.calibration is None
        return Detections(
            [each.source for each in found],
            np.array([each.prediction for each in found], np.int64),
            [each.class_name for each in found],
            np.array([each.score for each in found], np.float64),
            np.array([each.ood for each in found], np.bool_),
            alarms.p_value,
            [each.input for each in found],
            None if is_old else np.array([each.confidence for each in found], np.float64),
            None if is_old else np.array([each.conformal_p for each in found], np.float64),
            alarms,
        )


def _batches(sources: Sequence[Source], size: int) -> Iterator[BatchParts]:
    """Full batches, also where each source is a single file."""
    parts: BatchParts = []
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
