"""The HTML gallery of `detect`: the most anomalous images, with their verdicts and heat maps."""

import heapq
import math

import numpy as np
from markupsafe import Markup

from pipeline.bundles.sources import SourceInput
from pipeline.data.preprocess import Preprocess
from pipeline.reports import html
from pipeline.runtime.bundle import Verdict
from pipeline.runtime.heatmap_results import ImageMap
from pipeline.runtime.verdicts import Judged, Verdicts
from pipeline.scoring.outputs import make_thumbnails
from store.heatmaps import as_jpeg, key_html

_GALLERY_SIZE, _HEATMAP_SIDE = 500, 256


class Gallery:
    """Keeps the most anomalous of `verdicts`: flagged first, then by score, then in input order."""

    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._heap: list[tuple[tuple[bool, float, int, int], Verdict, ImageMap]] = []
        verdicts.listeners.append(self._add)

    def _add(self, judged: Judged) -> None:
        verdict = judged.verdict
        score = math.inf if math.isnan(verdict.score) else verdict.score
        push = heapq.heappushpop if len(self._heap) == _GALLERY_SIZE else heapq.heappush
        rank = verdict.ood, score, -judged.input, -judged.sample
        push(self._heap, (rank, verdict, ImageMap.of(self._verdicts, judged)))

    def page(self) -> str:
        """Return the page of the images so far."""
        manifest, alarms = self._verdicts.bundle.manifest, self._verdicts.alarms()
        tiles = [(verdict, _jpeg(image)) for _, verdict, image in sorted(self._heap, reverse=True)]
        key = Markup(key_html() if manifest.heatmaps else "")
        return html.gallery(detector=manifest, alarms=alarms, tiles=tiles, key=key)


def _jpeg(image: ImageMap) -> bytes:
    """The whole image under its heat map, or with no map, what the first network saw of it."""
    if image.manifest.heatmaps:
        return as_jpeg(image.overlay(_HEATMAP_SIDE))
    source = image.input.source if isinstance(image.input, SourceInput) else None
    pixels = image.input.crops(np.array([image.sample])).pixels[0]
    return make_thumbnails(pixels, source, Preprocess.of(image.manifest.inputs[0]))[0]
