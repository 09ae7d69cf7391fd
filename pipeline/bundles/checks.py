"""Check that the exported model reproduces the stored calibration scores."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.bundles.manifest import ExportCheck
from pipeline.bundles.program import Networks, first_line, network_inputs
from pipeline.data.references import stored_ref
from pipeline.data.source import Indices, Source
from pipeline.models.network import probe_images
from pipeline.scoring.detection import DetectionScorer, Raw
from store.analysis.run_results import RunResults
from store.errors import UserError
from store.stats.metrics import Values


class Rounding(NamedTuple):
    """How far another batch size or runtime moves things."""

    outputs: float
    """As a share of a network's largest output."""
    scores: float
    """As a share of the spread of the ID scores."""


ROUNDING = {"float32": Rounding(1e-5, 1e-3), "bfloat16": Rounding(2**-8, 0.1)}

_IMAGES, _LARGE_IMAGES, _LARGE_SIDE = 48, 12, 128
_MADE_UP = 4


def clear_of_ties(
    score: DetectionScorer, dataset: str, values: Values, among: Indices, threshold: float
) -> float:
    """A threshold, raised clear of rounding if several of some samples tie just below it.

    Rounding can push one score over the threshold, which changes no rate that matters. But copies
    of one image, such as blank frames, would all cross together and void the guarantee.
    """
    below = among[values[among] < threshold]
    last = below[values[below].argmax()]
    exact = score.stored(dataset, np.full(32, last))
    # By float32's rounding, since within bfloat16's many ordinary scores would count as copies.
    tied = np.count_nonzero(values[below] >= values[last] - _margin(score, exact, "float32"))
    return threshold + _margin(score, exact, score.settings.precision) if tied > 1 else threshold


def _margin(score: DetectionScorer, exact: Sequence[Raw], precision: str) -> float:
    """The most that rounding these outputs moves their scores."""
    share, generator = ROUNDING[precision].outputs, torch.Generator().manual_seed(0)

    def rounded(rows: Tensor) -> Tensor:
        largest = rows.nan_to_num(neginf=0).abs().amax(-1, keepdim=True)
        return rows + share * largest * (2 * torch.rand(rows.shape, generator=generator) - 1)

    moved: list[Raw] = [(rounded(z), None if h is None else rounded(h)) for z, h in exact]
    return float((score(moved)[1] - score(exact)[1]).abs().max())


def within_rounding(found: Tensor, expected: Tensor, spread: float, precision: str) -> bool:
    """Whether scores agree, relative to their size and to the `spread` of the ID scores."""
    slack = ROUNDING[precision].scores * (spread + expected.abs() / 10)
    return bool(((found - expected).abs() <= slack).all())


def relative_difference(found: Tensor, expected: Tensor, spread: float) -> float:
    """The largest difference, as a share of the scores' size or spread, whichever is larger."""
    scale = expected.abs().clamp(min=max(spread, torch.finfo(torch.float64).tiny))
    return float(((found - expected).abs() / scale).max())


class Reference:
    """Images, and the predictions and scores that a program must give them."""

    def __init__(
        self,
        run: RunResults,
        dataset: str,
        score: DetectionScorer,
        networks: Networks,
        values: Values,
        limits: Values,
    ) -> None:
        large = max(max(each.shape) for each in networks.inputs) >= _LARGE_SIDE
        half = (_LARGE_IMAGES if large else _IMAGES) // 2
        # Those nearest their threshold, whose verdicts are the first to change, and all ranks.
        ranks = np.linspace(0, len(values) - 1, half).astype(np.int64)
        rows = np.union1d(abs(values - limits).argsort()[:half], values.argsort()[ranks])
        samples = run.samples(dataset)[rows]
        self._precision = score.settings.precision
        self.spread = float(np.subtract(*np.quantile(values, [0.99, 0.01])))
        self._samples, self._scores = len(samples), torch.from_numpy(values[rows])
        self._predictions, derived = score(score.stored(dataset, samples))
        self._compare("The score's code", derived, "the stored scores")
        self.against: Literal["images", "outputs"] = "images"
        if source := _unchanged_source(run, dataset):
            self._images = network_inputs(source, samples, networks.inputs)
            return
        self.against = "outputs"
        self._images = [probe_images(each, _MADE_UP) for each in networks.inputs]
        self._predictions, self._scores = score(networks(*self._images))

    def check(
        self, file: str, program: Callable[..., Sequence[Tensor]], limits: Sequence[float]
    ) -> ExportCheck:
        """Refuse a program that gives other results, for one image alone or for several.

        `limits` has the threshold of each predicted class.
        """
        count = len(self._scores)
        sizes = [size for size in (1, min(2, count - 1), count - 3) if size > 0]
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
        self._compare(file, scores, what)
        # A prediction may turn on rounding where two classes tie, but not many can.
        turned = int((predictions != self._predictions).sum())
        limit = torch.tensor(limits, dtype=torch.float64)[predictions]
        # Where the scores are tiny, an error within the tolerance can still be a large one.
        rounding = ROUNDING[self._precision]
        close = (
            10 * rounding.scores * limit.abs().clamp(max=self.spread)
            + rounding.outputs * limit.abs()
        )
        wrong = (verdicts != (self._scores >= limit)) & ((self._scores - limit).abs() > close)
        if turned > count // 10 or wrong.any() or not verdicts.equal(scores >= limit):
            raise UserError(
                f"{file} gives other predictions or verdicts than {what}. Nothing was written. "
                "Choose another score or other members."
            )
        return ExportCheck(
            file=file,
            against=self.against,
            samples=self._samples,
            largest_difference=float((scores - self._scores).abs().max()),
            relative_difference=relative_difference(scores, self._scores, self.spread),
        )

    def _compare(self, who: str, scores: Tensor, what: str) -> None:
        if not within_rounding(scores, self._scores, self.spread, self._precision):
            share = relative_difference(scores, self._scores, self.spread)
            raise UserError(
                f"{who} differs from {what} by a relative {share:.2g}, which is more than "
                "rounding, so the threshold would not hold. Nothing was written. If code or "
                "libraries have changed since scoring, score and calibrate a new run."
            )


def _unchanged_source(run: RunResults, dataset: str) -> Source | None:
    record, skip = run.datasets[dataset], bool(run.store.skipped(run.name, dataset))
    try:
        reference = stored_ref(record.source)
        source = reference.open(skip_unreadable=skip) if reference else None
    except (UserError, OSError):
        return None
    return source if source and source.fingerprint == record.fingerprint else None
