"""Videos, read with PyAV. Each frame is a sample."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, fromarray

from pipeline.data.formats import Format
from pipeline.data.options import Options
from pipeline.data.source import Indices, Source
from pipeline.runtime.decoding import UnreadableError, too_many_pixels
from pipeline.runtime.limits import MAX_PIXELS, MAX_SAMPLES, MIB
from pipeline.runtime.pixel_range import Extent, PixelRange, combine_extents, for_declared_bits
from pipeline.runtime.prefetching import prefetch
from store.errors import UserError, comma_list
from store.stats.groups import VIDEO_SUFFIXES
from store.wording import install_line

HELD_BYTES = 128 * MIB
"""The most memory that one reader or one cache uses for decoded frames."""
_MAX_OPEN_DECODERS = 3


class VideoFrames(Source):
    """Every `every`-th frame of each video, from its first."""

    videos: Indices
    """For each sample, the position of its video in `paths`."""

    forkable = False

    def __init__(
        self, root: Path, paths: list[str], every: int | None, stated: PixelRange | None
    ) -> None:
        stated = for_declared_bits(stated)

        def attempt(path: str) -> _VideoIndex | str:
            try:
                return _index_video(root / path, stated)
            except UnreadableError as error:
                return str(error)

        results = list(prefetch(attempt, paths))
        self._root, self._paths, self._stated = root, paths, stated
        self._indexes = {i: each for i, each in enumerate(results) if isinstance(each, _VideoIndex)}
        self.skipped = tuple(
            (path, why) for path, why in zip(paths, results, strict=True) if isinstance(why, str)
        )
        if not self._indexes:
            named = comma_list(f"{path} {why}" for path, why in self.skipped)
            raise UserError(f"In {root}, {named}. Copy or encode it again.")
        self.extent = combine_extents(
            one for each in self._indexes.values() for one in each.extents
        )
        numbers = [np.arange(0, len(each.times), every or 1) for each in self._indexes.values()]
        self.videos = np.repeat(list(self._indexes), [len(each) for each in numbers])
        self._numbers = np.concatenate(numbers)
        self._chosen: Indices = np.arange(len(self))
        # One decoder serves all threads. With one each, every thread would decode every frame.
        self._decoders: OrderedDict[int, Decoder] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._numbers)

    def origin(self, index: int) -> str:
        return f"{self._paths[self.videos[index]]}[{self._numbers[index]}]"

    @property
    def group_names(self) -> list[str]:
        # Not the path: train/1.mp4 and test/1.mp4 are both "1.mp4" within their own sources.
        names = {video: f"video {each.digest.hex()[:12]}" for video, each in self._indexes.items()}
        return [names[video] for video in self.videos.tolist()]

    def check(self, indices: Indices, decode: bool) -> dict[int, str]:
        self._chosen = indices  # indexing has already decoded every frame
        return {}

    def digest(self, indices: Indices) -> str:
        digest = hashlib.sha1(self._numbers[indices].tobytes(), usedforsecurity=False)
        for video, count in zip(*np.unique(self.videos[indices], return_counts=True), strict=True):
            digest.update(self._indexes[video].digest + int(count).to_bytes(8))
        if self._stated is not None and self.extent:
            digest.update(str(self._stated).encode())
        return digest.hexdigest()

    def pictures(self, indices: Indices) -> Iterator[Image]:
        for video, run in groupby(indices.tolist(), lambda index: int(self.videos[index])):
            numbers = iter(self._numbers[list(run)].tolist())
            while some := list(islice(numbers, self._indexes[video].frames_held)):
                # Colour conversion costs as much as decoding, so it stays outside the lock.
                yield from (_to_picture(each, self._stated) for each in self._frames(video, some))

    def _frames(self, video: int, numbers: list[int]) -> list[Any]:
        with self._lock:
            if video not in self._decoders:
                wanted = self._numbers[self._chosen[self.videos[self._chosen] == video]]
                self._decoders[video] = Decoder(self._indexes[video], wanted)
                if len(self._decoders) > _MAX_OPEN_DECODERS:
                    self._decoders.popitem(last=False)
            self._decoders.move_to_end(video)
            try:
                found = {n: self._decoders[video].frame(n) for n in sorted(set(numbers))}
            except UnreadableError as error:
                raise UserError(
                    f"{self._root / self._paths[video]} {error}. Check the file and start again."
                ) from error
        return [found[number] for number in numbers]


def _to_picture(frame: Any, stated: PixelRange | None) -> Image:
    """Convert a frame to an RGB image, and apply the rotation that phones record."""
    picture: Image
    if stated is not None and _is_high_depth(frame):
        picture = fromarray(stated.to_uint8(_high_depth_values(frame))).convert("RGB")
    else:
        picture = frame.to_image()
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture


# Decoding one file


@dataclass(frozen=True)
class _VideoIndex:
    """A video's hash, frame timestamps and keyframes, found by decoding all of it."""

    path: Path
    digest: bytes
    times: Indices
    """Each frame's timestamp. They need not rise, and are 0 where the file has none."""
    keyframes: Indices
    """The frames at which decoding can start. Empty if timestamps don't identify frames."""
    frames_held: int
    """How many frames fit in `HELD_BYTES`."""
    extents: tuple[Extent, ...]
    """The value ranges of frames with over 8 bits."""


def _av() -> Any:
    try:
        import av
    except ImportError as error:
        raise UserError(f"Reading videos needs PyAV: run `{install_line('video')}`.") from error
    return av


def _open(path: Path) -> tuple[Any, Any]:
    # A playlist under a video's name must not make FFmpeg reach the network.
    options = {"protocol_whitelist": "file", "max_pixels": str(MAX_PIXELS)}
    container = _av().open(str(path), options=options, metadata_errors="replace")
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        container.close()
        raise UnreadableError("holds no video that can be decoded")
    if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
        container.close()
        raise UnreadableError(too_many_pixels())
    return container, stream


def _bits(frame: Any) -> int:
    return int(frame.format.components[0].bits)


def _is_high_depth(frame: Any) -> bool:
    """Whether a frame has 9 to 16 bits for each channel."""
    return 8 < _bits(frame) <= 16


def _high_depth_values(frame: Any) -> NDArray[np.uint16]:
    """The grey or RGB values of a frame with over 8 bits, at its own bit depth."""
    is_grey = len(frame.format.components) == 1
    values: NDArray[np.uint16] = frame.to_ndarray(format="gray16le" if is_grey else "rgb48le")
    return (values >> (16 - _bits(frame))).astype(np.uint16)


def _extent(frame: Any, stated: PixelRange | None) -> Extent:
    own = PixelRange.of_bits(_bits(frame))
    if stated is None and _bits(frame) < 16:
        return Extent(own.low, own.high, own)  # 10- or 12-bit video uses its full range
    values = _high_depth_values(frame)
    return Extent(float(values.min()), float(values.max()), stated or own)


def _index_video(path: Path, stated: PixelRange | None) -> _VideoIndex:
    """Decode a whole video to index it. Headers only estimate the frame count, and hide damage."""
    if not path.is_file():
        raise UnreadableError("is missing, or is not a file")
    try:
        container, stream = _open(path)
        times, keyframes, largest = [], [], 1
        extents = set[Extent]()
        with container:
            for number, frame in enumerate(_checked_frames(container, stream)):
                if number >= MAX_SAMPLES:
                    raise UnreadableError(f"has more than the limit of {MAX_SAMPLES:,} frames")
                times.append(frame.pts or 0)
                if frame.key_frame:
                    keyframes.append(number)
                if _is_high_depth(frame):
                    extents.add(_extent(frame, stated))
                largest = max(largest, sum(plane.buffer_size for plane in frame.planes))
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha1").digest()
    except (_av().FFmpegError, OSError) as error:
        raise UnreadableError(f"is not a video, or is damaged ({error.strerror})") from error
    if not times:
        raise UnreadableError("has no frames")
    starts = np.array(keyframes if (np.diff(times) > 0).all() else [], np.int64)
    held = max(1, HELD_BYTES // largest)
    return _VideoIndex(path, digest, np.array(times, np.int64), starts, held, tuple(extents))


def _checked_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yield every frame, and raise if the video is damaged or truncated."""
    end = 0.0
    for packet in container.demux():  # every stream, since the sound may outlast the pictures
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != stream.index:
            continue
        frames = packet.decode()
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise UnreadableError(f"is truncated or damaged near {end:.1f} s")
        yield from frames
    stated = (container.duration or 0) / _av().time_base
    if end and end < stated - max(0.25, 3 / float(stream.average_rate or 1)):
        raise UnreadableError(f"is truncated: it ends at {end:.1f} s of {stated:.1f} s")


class Decoder:
    """Random access to a video's frames, which is fast if they are requested roughly in order.

    Threads request their batches slightly out of order, so wanted frames that are passed on the way
    are cached. It is not thread-safe.
    """

    def __init__(self, video: _VideoIndex, wanted: Indices) -> None:
        self._video = video
        self._wanted = np.zeros(len(video.times), bool)
        self._wanted[wanted] = True
        self._cache: OrderedDict[int, Any] = OrderedDict()
        self._container: Any = None
        self._stream: Any = None
        self._frames: Iterator[Any] = iter(())
        self._next = 0

    def frame(self, number: int) -> Any:
        """One frame, still in the video's own pixel format."""
        if number in self._cache:
            return self._cache.pop(number)
        try:
            return self._decode(number)
        except (_av().FFmpegError, OSError) as error:
            self._container = None
            raise UnreadableError(f"cannot be decoded ({error.strerror})") from error

    def _decode(self, number: int) -> Any:
        keyframes = self._video.keyframes
        before = int(np.searchsorted(keyframes, number, "right"))
        start = int(keyframes[before - 1]) if before else 0
        far = start - self._next > min(self._video.frames_held, 256)
        if self._container is None or number < self._next or far:
            self._restart(start)
        for frame in self._frames:
            current, self._next = self._next, self._next + 1
            if (frame.pts or 0) != self._video.times[current]:
                break
            if current == number:
                return frame
            if self._wanted[current]:
                self._cache[current] = frame
                if len(self._cache) > self._video.frames_held:
                    self._cache.popitem(last=False)
        self._container = None
        raise UnreadableError("changed while it was being read")

    def _restart(self, start: int) -> None:
        """Make frame `start` the next, or frame 0 where the format cannot seek exactly."""
        if start:
            if self._container is None:
                self._rewind()
            if (frames := self._seek(int(self._video.times[start]))) is not None:
                self._frames, self._next = frames, start
                return
        self._rewind()

    def _seek(self, time: int) -> Iterator[Any] | None:
        with suppress(_av().FFmpegError):
            self._container.seek(time, stream=self._stream)
            frames = self._container.decode(self._stream)
            first = next((frame for frame in frames if (frame.pts or 0) >= time), None)
            if first is not None and first.pts == time and first.key_frame:
                return chain([first], frames)
        return None

    def _rewind(self) -> None:
        self._container, self._stream = _open(self._video.path)
        self._frames, self._next = self._container.decode(self._stream), 0


def _open_video(path: Path, options: Options) -> Source:
    return VideoFrames(path.parent, [path.name], options.every, options.range)


VIDEO_FILE = Format("a video", _open_video, tuple(sorted(VIDEO_SUFFIXES)), options=("every",))
