"""The frames of videos, as samples."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image, fromarray

from pipeline.data.catalog import Catalog
from pipeline.data.decoding import UnreadableError
from pipeline.data.formats.video_file import Decoder, Survey, deep_values, is_deep, survey
from pipeline.data.pixel_range import PixelRange, combined, for_declared_bits
from pipeline.data.prefetching import prefetch
from pipeline.data.source import Indices
from store.errors import UserError, listed

_OPEN_DECODERS = 3


class VideoFrames(Catalog):
    """Every `every`-th frame of each video, from its first."""

    videos: Indices
    """For each sample, the position of its video in `paths`."""

    forkable = False

    def __init__(
        self, root: Path, paths: list[str], every: int | None, stated: PixelRange | None
    ) -> None:
        stated = for_declared_bits(stated)

        def attempt(path: str) -> Survey | str:
            try:
                return survey(root / path, stated)
            except UnreadableError as error:
                return str(error)

        results = list(prefetch(attempt, paths))
        self._root, self._paths, self._stated = root, paths, stated
        self._surveys = {i: each for i, each in enumerate(results) if isinstance(each, Survey)}
        self.skipped = tuple(
            (path, why) for path, why in zip(paths, results, strict=True) if isinstance(why, str)
        )
        if not self._surveys:
            named = listed(f"{path} {why}" for path, why in self.skipped)
            raise UserError(f"In {root}, {named}. Copy or encode it again.")
        self.extent = combined(one for each in self._surveys.values() for one in each.extents)
        numbers = [np.arange(0, len(each.times), every or 1) for each in self._surveys.values()]
        self.videos = np.repeat(list(self._surveys), [len(each) for each in numbers])
        self._numbers = np.concatenate(numbers)
        self._chosen: Indices = np.arange(len(self))
        # One decoder serves all threads. With one each, every thread would decode every frame.
        self._decoders: OrderedDict[int, Decoder] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._numbers)

    def origin(self, index: int) -> str:
        return f"{self._paths[self.videos[index]]}[{self._numbers[index]}]"

    def group_names(self, indices: Indices) -> list[str]:
        # Not the path: train/1.mp4 and test/1.mp4 are both "1.mp4" within their own sources.
        names = {video: f"video {each.digest.hex()[:12]}" for video, each in self._surveys.items()}
        return [names[video] for video in self.videos[indices].tolist()]

    def check(self, indices: Indices, decode: bool) -> dict[int, str]:
        self._chosen = indices  # the survey has decoded them all already
        return {}

    def digest(self, indices: Indices) -> str:
        digest = hashlib.sha1(self._numbers[indices].tobytes(), usedforsecurity=False)
        for video, count in zip(*np.unique(self.videos[indices], return_counts=True), strict=True):
            digest.update(self._surveys[video].digest + int(count).to_bytes(8))
        if self._stated is not None and self.extent:
            digest.update(str(self._stated).encode())
        return digest.hexdigest()

    def pictures(self, indices: Indices) -> Iterator[Image]:
        for video, run in groupby(indices.tolist(), lambda index: int(self.videos[index])):
            numbers = iter(self._numbers[list(run)].tolist())
            while some := list(islice(numbers, self._surveys[video].frames_held)):
                # Colour conversion costs as much as decoding, so it stays outside the lock.
                yield from (_upright(each, self._stated) for each in self._frames(video, some))

    def _frames(self, video: int, numbers: list[int]) -> list[Any]:
        with self._lock:
            if video not in self._decoders:
                wanted = self._numbers[self._chosen[self.videos[self._chosen] == video]]
                self._decoders[video] = Decoder(self._surveys[video], wanted)
                if len(self._decoders) > _OPEN_DECODERS:
                    self._decoders.popitem(last=False)
            self._decoders.move_to_end(video)
            try:
                found = {n: self._decoders[video].frame(n) for n in sorted(set(numbers))}
            except UnreadableError as error:
                raise UserError(
                    f"{self._root / self._paths[video]} {error}. Check the file and start again."
                ) from error
        return [found[number] for number in numbers]


def _upright(frame: Any, stated: PixelRange | None) -> Image:
    """Phones store frames as the sensor lay, with the angle to turn them by."""
    picture: Image
    if stated is not None and is_deep(frame):
        picture = fromarray(stated.to_uint8(deep_values(frame))).convert("RGB")
    else:
        picture = frame.to_image()
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
