"""Check that the exported model reproduces the stored calibration scores."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.bundles.manifest import ExportCheck
from pipeline.bundles.module import DetectorModule, normalised
from pipeline.bundles.program import first_line
from pipeline.data.batches import load_pixels
from pipeline.data.source import Indices, Source
from pipeline.device import CPU
from pipeline.models.engines.base import Runnable
from pipeline.models.network import probe_images
from pipeline.scoring.datasets import open_unchanged
from pipeline.scoring.detection import DetectionScorer, MemberOutputs
from store.analysis.run_results import RunResults
from store.errors import UserError
from store.stats.metrics import Values

_IMAGES, _LARGE_IMAGES, _LARGE_SIDE = 48, 12, 128
_SYNTHETIC_IMAGES = 4


class _Tolerance(NamedTuple):
    """How much results may change with the batch size or the runtime."""

    outputs: float
    """Relative to a network's largest output."""
    scores: float
    """Relative to the spread of the ID scores."""


_TOLERANCES = {"float32": _Tolerance(1e-5, 1e-3), "bfloat16": _Tolerance(2**-8, 0.1)}


class Reference:
    """Sample images with the predictions and scores that an exported program must reproduce."""

    def __init__(
        self,
        run: RunResults,
        dataset: str,
        score: DetectionScorer,
        module: DetectorModule,
        values: Values,
        limits: Values,
    ) -> None:
        large = max(max(each.shape) for each in module.inputs) >= _LARGE_SIDE
        half = (_LARGE_IMAGES if large else _IMAGES) // 2
        # Half are nearest to the threshold, where verdicts flip first. Half span all ranks.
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
            pixels = zip(load_pixels(source, samples, module.inputs), module.inputs, strict=True)
            self._images = [normalised([own], each, CPU) for own, each in pixels]
            return
        self.against = "outputs"
        self._images = [probe_images(each, _SYNTHETIC_IMAGES) for each in module.inputs]
        self._predictions, self._scores, _ = module(*self._images)

    def check(self, file: str, program: Runnable, limits: Sequence[float]) -> ExportCheck:
        """Raise unless a program reproduces the results, at several batch sizes including 1.

        `limits` has the threshold of each predicted class.
        """
        count = len(self._scores)
        sizes = [size for size in (1, min(2, count - 1), count - 3) if size > 0]
        try:
            batches = zip(*(images.split(sizes) for images in self._images), strict=True)
            results = [program(*batch) for batch in batches]
        except Exception as error:
            # The runtime may raise anything on the user's network.
            raise UserError(
                f"{file} fails on batches of {sizes} images: {first_line(error)} Nothing was "
                "written. Does a network assume a batch size, as `squeeze()` does?"
            ) from error
        predictions, scores, verdicts = map(torch.cat, zip(*results, strict=True))
        what = "the stored scores" if self.against == "images" else "the run's networks"
        self._compare(file, scores, what)
        # Rounding can flip a prediction where two classes tie, so a few flips are allowed.
        flipped = int((predictions != self._predictions).sum())
        limit = torch.tensor(limits, dtype=torch.float64)[predictions]
        # Check verdicts too: near a tiny threshold, an error within tolerance can still be large.
        rounding = _TOLERANCES[self._precision]
        close = (
            10 * rounding.scores * limit.abs().clamp(max=self.spread)
            + rounding.outputs * limit.abs()
        )
        wrong = (verdicts != (self._scores >= limit)) & ((self._scores - limit).abs() > close)
        if flipped > count // 10 or wrong.any() or not verdicts.equal(scores >= limit):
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


def clear_of_ties(
    score: DetectionScorer, dataset: str, values: Values, among: Indices, threshold: float
) -> float:
    """Return the threshold, raised by a rounding margin if several scores tie just below it.

    If rounding pushes one score over the threshold, no rate changes much. But copies of one image,
    such as blank frames, would all cross together and break the guarantee.
    """
    below = among[values[among] < threshold]
    last = below[values[below].argmax()]
    exact = score.stored(dataset, np.full(32, last))
    # Find ties with float32's margin: bfloat16's is so wide that distinct images would tie.
    tied = np.count_nonzero(
        values[below] >= values[last] - _rounding_margin(score, exact, "float32")
    )
    return (
        threshold + _rounding_margin(score, exact, score.settings.precision)
        if tied > 1
        else threshold
    )


def within_rounding(found: Tensor, expected: Tensor, spread: float, precision: str) -> bool:
    """Return whether scores agree, relative to their size and the `spread` of the ID scores."""
    slack = _TOLERANCES[precision].scores * (spread + expected.abs() / 10)
    return bool(((found - expected).abs() <= slack).all())


def relative_difference(found: Tensor, expected: Tensor, spread: float) -> float:
    """Return the largest difference, relative to the larger of the score's size and `spread`."""
    scale = expected.abs().clamp(min=max(spread, torch.finfo(torch.float64).tiny))
    return float(((found - expected).abs() / scale).max())


def _rounding_margin(
    score: DetectionScorer, exact: Sequence[MemberOutputs], precision: str
) -> float:
    """Return the largest change in score that rounding errors in these outputs cause."""
    share, generator = _TOLERANCES[precision].outputs, torch.Generator().manual_seed(0)

    def rounded(rows: Tensor) -> Tensor:
        if not rows.numel():  # the logits of a member with no head
            return rows
        largest = rows.nan_to_num(neginf=0).abs().amax(-1, keepdim=True)
        return rows + share * largest * (2 * torch.rand(rows.shape, generator=generator) - 1)

    moved: list[MemberOutputs] = [(rounded(z), None if h is None else rounded(h)) for z, h in exact]
    return float((score(moved)[1] - score(exact)[1]).abs().max())


def _unchanged_source(run: RunResults, dataset: str) -> Source | None:
    record, skip = run.datasets[dataset], bool(run.store.skipped(run.name, dataset))
    try:
        return open_unchanged(record.source, record.fingerprint, skip)
    except (UserError, OSError):
        return None
