"""Holding an exported program against the scores that its threshold was set on."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from pipeline.bundles.feed import network_inputs
from pipeline.bundles.manifest import Check
from pipeline.bundles.program import distinct_inputs, first_line
from pipeline.data.opening import open_source
from pipeline.data.source import Source
from pipeline.data.spec import parse_source
from pipeline.models.network import Network, probe_images
from pipeline.scoring.detection import DetectionScorer, Raw
from store.analysis.run_results import RunResults, Values
from store.analysis.thresholds import Threshold
from store.errors import UserError

ROUNDING = 1e-5
"""How far another batch size or runtime moves a network's outputs, as a share of the largest."""

_NEAR = _SPREAD = 24
_PROBES = 5


def flagging_threshold(score: DetectionScorer, saved: Threshold, values: Values) -> float:
    """The saved threshold, raised clear of rounding if several samples tie just below it.

    Rounding can push one score over the threshold, which changes no rate that matters. But copies
    of one image, such as blank frames, would all cross together and void the guarantee.
    """
    below = np.flatnonzero(values < saved.value)
    last = below[values[below].argmax()]
    exact = score.stored(saved.dataset, np.full(32, last))
    generator = torch.Generator().manual_seed(0)

    def rounded(rows: Tensor) -> Tensor:
        largest = rows.nan_to_num(neginf=0).abs().amax(-1, keepdim=True)
        return rows + ROUNDING * largest * (2 * torch.rand(rows.shape, generator=generator) - 1)

    moved: list[Raw] = [(rounded(z), None if h is None else rounded(h)) for z, h in exact]
    margin = float((score(moved)[1] - score(exact)[1]).abs().max())
    tied = np.count_nonzero(values[below] >= values[last] - margin)
    return saved.value + margin if tied > 1 else saved.value


class Reference:
    """Images, and the predictions and scores that a program must give them."""

    def __init__(
        self,
        run: RunResults,
        score: DetectionScorer,
        networks: Sequence[Network],
        saved: Threshold,
        values: Values,
    ) -> None:
        # Those nearest the threshold, whose verdicts are the first to change, and all ranks.
        ranks = np.linspace(0, len(values) - 1, _SPREAD).astype(np.int64)
        nearest = abs(values - saved.value).argsort()[:_NEAR]
        samples = np.union1d(nearest, values.argsort()[ranks])
        self._spread = float(np.subtract(*np.quantile(values, [0.99, 0.01])))
        self._samples, self._scores = len(samples), torch.from_numpy(values[samples])
        self._predictions, derived = score(score.stored(saved.dataset, samples))
        self._compare("The score's code", derived, "the stored scores")
        inputs, places = distinct_inputs(networks)
        self.against: Literal["images", "outputs"] = "images"
        if source := _unchanged_source(run, saved.dataset):
            self._images = network_inputs(source, samples, inputs)
            return
        self.against = "outputs"
        self._images = [probe_images(each, _PROBES) for each in inputs]
        outputs = [net(self._images[at].clone()) for net, at in zip(networks, places, strict=True)]
        self._predictions, self._scores = score(outputs)

    def check(self, file: str, program: Callable[..., Sequence[Tensor]], limit: float) -> Check:
        """Refuse a program that gives other results, for one image alone or for several."""
        count = len(self._scores)
        sizes = [1, 2, count - 3]
        try:
            batches = zip(*(images.split(sizes) for images in self._images), strict=True)
            results = [program(*batch) for batch in batches]
        except Exception as error:  # whatever the runtime makes of the user's network
            raise UserError(
                f"{file} fails on batches of {sizes} images: {first_line(error)} Nothing was "
                "written. Does a network assume a batch size, as `squeeze()` does?"
            ) from error
        predictions, scores, verdicts = map(torch.cat, zip(*results, strict=True))
        what = "the stored scores" if self.against == "images" else "the run's networks"
        largest = self._compare(file, scores, what)
        # A prediction may turn on rounding where two classes tie, but not many can.
        turned = int((predictions != self._predictions).sum())
        # Where the scores are tiny, an error within the tolerance can still be a large one.
        close = 0.01 * min(abs(limit), self._spread) + ROUNDING * abs(limit)
        wrong = (verdicts != (self._scores >= limit)) & ((self._scores - limit).abs() > close)
        if turned > count // 10 or wrong.any() or not verdicts.equal(scores >= limit):
            raise UserError(
                f"{file} gives other predictions or verdicts than {what}. Nothing was written. "
                "Choose another score or other members."
            )
        return Check(
            file=file, against=self.against, samples=self._samples, largest_difference=largest
        )

    def _compare(self, who: str, scores: Tensor, what: str) -> float:
        differences = (scores - self._scores).abs()
        if not (differences <= 1e-3 * self._spread + 1e-4 * self._scores.abs()).all():
            raise UserError(
                f"{who} differs from {what} by up to {float(differences.max()):.3g}, which is "
                "more than rounding, so the threshold would not hold. Nothing was written. If "
                "code or libraries have changed since scoring, score and calibrate a new run."
            )
        return float(differences.max())


def _unchanged_source(run: RunResults, dataset: str) -> Source | None:
    record, skip = run.datasets[dataset], bool(run.store.skipped(run.name, dataset))
    try:
        source = open_source(parse_source(record.source), skip_unreadable=skip)
    except (UserError, OSError):
        return None
    return source if source.fingerprint == record.fingerprint else None
