"""Running a bundle on new images."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.bundles.archive import load_program
from pipeline.bundles.feed import as_source, network_inputs
from pipeline.bundles.manifest import PROGRAM, Manifest, read_manifest
from pipeline.data.batches import prefetch
from pipeline.data.source import Indices, Source
from pipeline.models.engine import batch_size_for
from store.errors import UserError
from store.stats.guarantee import EXCESS_LEVEL, excess_p_value

Pieces = list[tuple[int, Indices]]
"""One batch: the places of some sources in a list, each with some of its samples."""


class Verdict(NamedTuple):
    """What a detector makes of one image."""

    source: str
    prediction: int
    class_name: str
    score: float
    ood: bool
    input: int
    """Which of the given inputs it came from, counted from 0."""


class Bundle:
    """A bundle's program, loaded on a device."""

    def __init__(self, folder: Path, device: torch.device, batch_size: int | None = None) -> None:
        self.manifest: Manifest = read_manifest(folder)
        if device.type == "mps":
            raise UserError("Scores are float64, which MPS lacks. Use the device cpu.")
        if device.type == "cuda" and not torch.cuda.is_available():
            raise UserError("This torch finds no cuda device. Use the device cpu.")
        try:
            self._program = load_program(folder / PROGRAM, device)
        except (UserError, OSError, MemoryError):
            raise
        except Exception as error:  # torch's reader has no error of its own for other versions
            raise UserError(
                f"torch {torch.__version__} cannot load {folder / PROGRAM}, written by torch "
                f"{self.manifest.versions.get('torch')}: {error}. Install that version, or export "
                "again."
            ) from error
        self._device = device
        largest = max(each.size for each in self.manifest.inputs)
        self._batch_size = batch_size or batch_size_for(largest, device)

    def verdicts(self, sources: Sequence[Source]) -> Iterator[Verdict]:
        """Every sample's verdict in order, decoding only a few batches ahead."""

        def decode(pieces: Pieces) -> tuple[Pieces, list[Tensor]]:
            parts = [network_inputs(sources[at], own, self.manifest.inputs) for at, own in pieces]
            return pieces, [torch.cat(each) for each in zip(*parts, strict=True)]

        names = self.manifest.classes
        for pieces, images in prefetch(decode, _batches(sources, self._batch_size)):
            with torch.no_grad(), self._full_precision():
                results = self._program(*(each.to(self._device) for each in images))
            samples = [(at, index) for at, own in pieces for index in own.tolist()]
            columns = (column.tolist() for column in results)
            for (at, index), prediction, score, ood in zip(samples, *columns, strict=True):
                origin = sources[at].origin(index)
                yield Verdict(origin, prediction, names[prediction], score, ood, at)

    def p_value(self, flagged: int, images: int) -> float:
        """The chance of so many alarms or more, if all the images were ID."""
        given = self.manifest.guarantee
        return excess_p_value(flagged, images, given.false_alarm, given.rank, given.samples)

    def _full_precision(self) -> AbstractContextManager[Any]:
        if self._device.type != "cuda":
            return nullcontext()
        # cuDNN would otherwise round float32 convolutions to 10 bits.
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def _batches(sources: Sequence[Source], size: int) -> Iterator[Pieces]:
    """Full batches, also where each source is a single file."""
    pieces: Pieces = []
    room = size
    for place, source in enumerate(sources):
        start = 0
        while start < len(source):
            stop = min(start + room, len(source))
            pieces.append((place, np.arange(start, stop)))
            room, start = room - (stop - start), stop
            if not room:
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces


@dataclass(frozen=True, eq=False)
class Detections:
    """One entry an image, in the order given."""

    source: list[str]
    prediction: NDArray[np.int64]
    class_name: list[str]
    score: NDArray[np.float64]
    ood: NDArray[np.bool_]
    p_value: float
    """The chance of so many alarms or more, if all the images were ID."""

    @property
    def excess(self) -> bool:
        """Whether more is flagged than the guarantee explains."""
        return self.p_value < EXCESS_LEVEL

    def __len__(self) -> int:
        return len(self.source)


class Detector:
    """The bundle that `ood-pipeline export` wrote to a folder. Load only bundles that you trust.

    >>> found = Detector("bundle").detect("photos")
    >>> found.source, found.class_name, found.score, found.ood
    """

    def __init__(self, folder: str | os.PathLike[str], *, device: str = "cpu") -> None:
        try:
            where = torch.device(device)
        except RuntimeError as error:
            raise UserError(f"The device is cpu, cuda or cuda:N; not {device!r}.") from error
        self._bundle = Bundle(Path(folder).expanduser(), where)

    @property
    def classes(self) -> list[str]:
        """The class names that predictions index."""
        return list(self._bundle.manifest.classes)

    @property
    def threshold(self) -> float:
        """An image is flagged when its score is at or above this."""
        return self._bundle.manifest.threshold

    def detect(self, images: Any, *, layout: str | None = None) -> Detections:
        """Judge a SOURCE, a Pillow image, an array or tensor of RGB pixels, or a list of these.

        `layout` says which axis of an array is which, where its shape leaves a doubt.
        """
        several = isinstance(images, list | tuple)
        sources = [
            as_source(each, f"images[{place}]" if several else "images", layout)
            for place, each in enumerate(images if several else [images])
        ]
        found = list(self._bundle.verdicts(sources))
        flagged = np.array([each.ood for each in found], np.bool_)
        return Detections(
            [each.source for each in found],
            np.array([each.prediction for each in found], np.int64),
            [each.class_name for each in found],
            np.array([each.score for each in found], np.float64),
            flagged,
            self._bundle.p_value(int(flagged.sum()), len(found)),
        )
