"""`Verdicts` streams one result for each image, and tests the alarms against the guarantee."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .bundle import Bundle, Outputs, Pixels, Verdict, pixel_digest
from .drift import OBSERVATION, Observations, RepeatFilter, observe
from .excess import EXCESS_LEVEL, batch_p_value
from .framing import Shape
from .groups import groups_of_names, one_per_group
from .inputs import Crops, Input
from .prefetching import MANY_IMAGES, prefetch, prefetch_in_processes
from .transform import Transform

_Parts = list[tuple[int, NDArray[np.int64]]]
"""One batch, as pairs of an input's index and the indices of some of its images."""

_Decoded = tuple[_Parts, list[Crops]]
"""A batch, with each part's pixels."""


class Judged(NamedTuple):
    """One image's verdict, with all that is known of the image."""

    verdict: Verdict
    input: int
    """The index of its input."""
    sample: int
    """Its index within that input."""
    size: Shape | None
    """The upright image's height and width. See `Crops`."""
    outputs: Outputs
    """Its row of each of the program's outputs."""


class Alarms(NamedTuple):
    """The number of flagged images, and a test of whether it exceeds the guarantee."""

    flagged: int
    images: int
    false_alarm: float
    p_value: float
    independent: int
    """The number of images in the test: one for each video, group or scene, and no repeats."""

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


class Verdicts:
    """A single-use iterator over the verdict of each image, in input order.

    Only a few batches are decoded ahead.
    """

    def __init__(
        self, bundle: Bundle, inputs: Sequence[Input], batch_size: int | None = None
    ) -> None:
        self.bundle, self.inputs = bundle, inputs
        self._batch_size = batch_size or bundle.batch_size
        self._images = self._flagged = 0
        self._observed = bytearray()
        self.listeners: list[Callable[[Judged], None]] = []
        """Each is called with each image, before its verdict is yielded."""

    def __iter__(self) -> Iterator[Verdict]:
        chosen = _one_per_group(self.inputs)
        for (parts, decoded), digests, outputs in self._computed():
            samples = [(at, index) for at, own in parts for index in own.tolist()]
            names = [(self.inputs[at].origin(index), self.inputs[at].name) for at, index in samples]
            images = [image for part in decoded for image in part.pixels[0]]
            sizes = [size for part in decoded for size in part.sizes]
            for row, verdict in enumerate(self.bundle.verdicts(outputs, names)):
                at, index = samples[row]
                self._images += 1
                self._flagged += verdict.ood
                if chosen[at][index]:
                    seen = observe(images[row], digests[row], verdict.score, verdict.prediction)
                    if self.inputs[at].independent:
                        seen["thumbnail"] = 0  # a blank one is no frame of any scene
                    self._observed += seen.tobytes()
                own = {name: values[row] for name, values in outputs.items()}
                for listener in self.listeners:
                    listener(Judged(verdict, at, index, sizes[row], own))
                yield verdict

    @property
    def observations(self) -> Observations:
        """One image of each video or group. Read it after the last verdict."""
        return np.frombuffer(self._observed, OBSERVATION)

    @cached_property
    def independent(self) -> Observations:
        """The observations that the batch's tests count: no repeats, and one frame of a scene."""
        reference, seen = self.bundle.drift_reference, self.observations
        return RepeatFilter(reference.frame_distance if reference else 0.0, len(seen)).select(seen)

    def alarms(self) -> Alarms:
        """Test the batch against the false-alarm guarantee. Call it after the last verdict."""
        manifest, counted = self.bundle.manifest, self.independent
        given = manifest.guarantee
        of_classes = zip(manifest.thresholds, given.per_class or (), strict=False)
        p_value = batch_p_value(
            given.false_alarm,
            counted["score"],
            (manifest.threshold, given.rank, given.samples),
            counted["prediction"],
            [(value, each.rank, each.samples) for value, each in of_classes],
        )
        return Alarms(self._flagged, self._images, given.false_alarm, p_value, len(counted))

    def _computed(self) -> Iterator[tuple[_Decoded, list[int], Outputs]]:
        """Yield each batch with its images' digests, and its outputs."""
        images, batches = sum(map(len, self.inputs)), _batches(self.inputs, self._batch_size)
        if images <= self._batch_size:
            yield from (self._compute(self._decode(parts), self.bundle.run) for parts in batches)
            return
        forkable = all(each.forkable for each in self.inputs)
        decoded = prefetch_in_processes(self._decode, batches, forkable and images >= MANY_IMAGES)
        with closing(decoded), self.bundle.workers(images // self._batch_size) as (count, run):
            yield from prefetch(lambda batch: self._compute(batch, run), decoded, count)

    def _decode(self, parts: _Parts) -> _Decoded:
        return parts, [self.inputs[at].crops(own) for at, own in parts]

    def _compute(
        self, batch: _Decoded, run: Callable[[Pixels], Outputs]
    ) -> tuple[_Decoded, list[int], Outputs]:
        decoded = batch[1]
        pixels = [
            _joined([part.pixels[place] for part in decoded], transform)
            for place, transform in enumerate(self.bundle.manifest.inputs)
        ]
        digests = [pixel_digest(image) for part in decoded for image in part.pixels[0]]
        return batch, digests, run(pixels)


def _one_per_group(inputs: Sequence[Input]) -> list[NDArray[np.bool_]]:
    """For each input, a mask of the images that stand for their video or group."""
    masks = [
        np.ones(len(each), np.bool_) if each.groups is None else one_per_group(each.groups)
        for each in inputs
    ]
    # A pattern such as frames/*.jpg makes each frame of a video an input of its own.
    files = [at for at, each in enumerate(inputs) if len(each) == 1]
    if (videos := groups_of_names([inputs[at].name for at in files])) is not None:
        for at, is_chosen in zip(files, one_per_group(videos), strict=True):
            masks[at][0] = is_chosen
    return masks


def _joined(parts: Sequence[NDArray[Any]], transform: Transform) -> NDArray[Any]:
    """Concatenate a batch's parts. If only some are normalised floats, the rest become so too."""
    if len({part.dtype for part in parts}) > 1:
        parts = [transform.scaled(part) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _batches(inputs: Sequence[Input], size: int) -> Iterator[_Parts]:
    """Yield full batches, which may span several inputs."""
    parts: _Parts = []
    room = size
    for place, each in enumerate(inputs):
        start = 0
        while start < len(each):
            stop = min(start + room, len(each))
            parts.append((place, np.arange(start, stop)))
            room, start = room - (stop - start), stop
            if not room:
                yield parts
                parts, room = [], size
    if parts:
        yield parts
