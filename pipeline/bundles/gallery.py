"""The HTML gallery of `detect`: the most anomalous images, with their verdicts."""

import heapq
import math

import numpy as np

from pipeline.bundles.sources import SourceInput
from pipeline.data.preprocess import Preprocess
from pipeline.reports import html
from pipeline.runtime.bundle import Verdict
from pipeline.runtime.verdicts import Judged, Verdicts
from pipeline.scoring.outputs import make_thumbnails

_GALLERY_SIZE = 500


class Gallery:
    """Keeps the most anomalous of `verdicts`: flagged first, then by score, then in input order."""

    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._heap: list[tuple[tuple[bool, float, int, int], Verdict]] = []
        verdicts.listeners.append(self._add)

    def _add(self, judged: Judged) -> None:
        verdict = judged.verdict
        score = math.inf if math.isnan(verdict.score) else verdict.score
        push = heapq.heappushpop if len(self._heap) == _GALLERY_SIZE else heapq.heappush
        push(self._heap, ((verdict.ood, score, -judged.input, -judged.sample), verdict))

    def page(self) -> str:
        """Return the page of the images so far."""
        manifest, tiles = self._verdicts.bundle.manifest, []
        preprocess = Preprocess.of(manifest.inputs[0])
        for (_, _, place, sample), verdict in sorted(self._heap, reverse=True):
            given = self._verdicts.inputs[-place]
            source = given.source if isinstance(given, SourceInput) else None
            pixels = given.pixels(np.array([-sample]))[0]
            tiles.append((verdict, *make_thumbnails(pixels, source, preprocess)))
        return html.gallery(detector=manifest, alarms=self._verdicts.alarms(), tiles=tiles)
