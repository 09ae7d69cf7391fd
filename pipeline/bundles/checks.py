"""Check that the exported model reproduces the stored calibration scores."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from pipeline.bundles.module import DetectorModule
from pipeline.bundles.program import first_line
from pipeline.data.batches import load_pixels
from pipeline.data.source import Indices, Source
from pipeline.models.engines.base import Runnable
from pipeline.models.network import probe_images
from pipeline.runtime.manifest import PREPROCESS_ONNX, ExportCheck
from pipeline.runtime.probe import TOLERANCES, relative_difference, within_rounding
from pipeline.scoring.datasets import open_unchanged
from pipeline.scoring.detection import DetectionScorer, MemberOutputs
from store.analysis.run_results import RunResults
from store.errors import UserError
from store.stats.metrics import Values

_IMAGES, _LARGE_IMAGES, _LARGE_SIDE = 48, 12, 128
_SYNTHETIC_IMAGES = 4


Preprocessor = Callable[[NDArray[np.uint8]], Sequence[NDArray[np.float32]]]
"""Maps one (H, W, 3) image to a batch of one for each of the program's inputs."""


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
        self._compare("The score's code", derived, self._scores, "the stored scores")
        self.against: Literal["images", "outputs"] = "images"
        self._inputs = module.inputs
        self._pictures: Callable[[], Iterable[Image.Image]] | None = None
        if source := _unchanged_source(run, dataset):
            pixels = load_pixels(source, samples, module.inputs)
            self._images = self._normalised(pixels)
            if pixels[0].dtype == np.uint8:  # else they are generated, and skip preprocessing
                self._pictures = lambda: source.pictures(samples)
            return
        self.against = "outputs"
        self._images = [probe_images(each, _SYNTHETIC_IMAGES) for each in module.inputs]
        self._predictions, self._scores, *_ = module(*self._images)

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
        predictions, scores, verdicts, *_ = map(torch.cat, zip(*results, strict=True))
        what = "the stored scores" if self.against == "images" else "the run's networks"
        self._compare(file, scores, self._scores, what)
        # Rounding can flip a prediction where two classes tie, so a few flips are allowed.
        flipped = int((predictions != self._predictions).sum())
        limit = torch.tensor(limits, dtype=torch.float64)[predictions]
        # Check verdicts too: near a tiny threshold, an error within tolerance can still be large.
        rounding = TOLERANCES[self._precision]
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
        return self._result(file, self.against, self._samples, scores, self._scores)

    def check_preprocessing(self, preprocess: Preprocessor, program: Runnable) -> ExportCheck:
        """Raise unless `preprocess` and then `program` reproduce the scores from whole images."""
        against: Literal["images", "outputs"] = "images"
        if self._pictures:
            pictures, expected = self._pictures(), self._scores
        else:
            against, pictures = "outputs", _synthetic_pictures()
            crops = [np.stack([step.crop(each) for each in pictures]) for step in self._inputs]
            expected = program(*self._normalised(crops))[1]
        inputs = [preprocess(np.asarray(self._inputs[0].in_colour_space(p))) for p in pictures]
        batches = (torch.from_numpy(np.concatenate(each)) for each in zip(*inputs, strict=True))
        scores = program(*batches)[1]
        self._compare(PREPROCESS_ONNX, scores, expected, "the stored scores")
        return self._result(PREPROCESS_ONNX, against, len(scores), scores, expected)

    def _normalised(self, pixels: Sequence[NDArray[Any]]) -> list[Tensor]:
        pairs = zip(self._inputs, pixels, strict=True)
        return [torch.from_numpy(preprocess.normalise(each)) for preprocess, each in pairs]

    def _result(
        self,
        file: str,
        against: Literal["images", "outputs"],
        samples: int,
        scores: Tensor,
        expected: Tensor,
    ) -> ExportCheck:
        relative = relative_difference(scores.numpy(), expected.numpy(), self.spread)
        return ExportCheck(file, against, samples, float((scores - expected).abs().max()), relative)

    def _compare(self, who: str, scores: Tensor, expected: Tensor, what: str) -> None:
        if not within_rounding(scores.numpy(), expected.numpy(), self.spread, self._precision):
            share = relative_difference(scores.numpy(), expected.numpy(), self.spread)
            raise UserError(
                f"{who} differs from {what} by a relative {share:.2g}, which is more than "
                "rounding, so the threshold would not hold. Nothing was written. If code or "
                "libraries have changed since scoring, score and calibrate a new run."
            )


def _synthetic_pictures() -> list[Image.Image]:
    """Noise in a wide, a tall and a small picture, in which any error of resizing shows."""
    generator, shapes = np.random.default_rng(0), ((301, 467, 3), (640, 333, 3), (21, 30, 3))
    return [Image.fromarray(generator.integers(0, 256, shape, np.uint8)) for shape in shapes]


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
    # Find ties with float32's margin: the others are so wide that distinct images would tie.
    tied = np.count_nonzero(
        values[below] >= values[last] - _rounding_margin(score, exact, "float32")
    )
    return (
        threshold + _rounding_margin(score, exact, score.settings.precision)
        if tied > 1
        else threshold
    )


def _rounding_margin(
    score: DetectionScorer, exact: Sequence[MemberOutputs], precision: str
) -> float:
    """Return the largest change in score that rounding errors in these outputs cause."""
    share, generator = TOLERANCES[precision].outputs, torch.Generator().manual_seed(0)

    def rounded(rows: Tensor) -> Tensor:
        if not rows.numel():  # the logits of a member with no head
            return rows
        largest = rows.nan_to_num(neginf=0).abs().amax(-1, keepdim=True)
        return rows + share * largest * (2 * torch.rand(rows.shape, generator=generator) - 1)

    moved = [MemberOutputs._make(v if v is None else rounded(v) for v in each) for each in exact]
    return float((score(moved)[1] - score(exact)[1]).abs().max())


def _unchanged_source(run: RunResults, dataset: str) -> Source | None:
    record, skip = run.datasets[dataset], bool(run.store.skipped(run.name, dataset))
    try:
        return open_unchanged(record.source, record.fingerprint, skip)
    except (UserError, OSError):
        return None
