"""Finding the original of a scored image, to show it larger than its thumbnail and to copy it.

A store may come from anyone, and files change after scoring. So an original is used only if its
pixels have the stored digest, and what is shown is encoded anew. That also lets the readers here
be simple: they know only the usual layouts, and where one guesses wrong, nothing is found.
"""

import hashlib
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

SCREEN_SIDE = 1024
# Not all of Pillow's formats: it would hand PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")


class ScoredImage(NamedTuple):
    """What the store knows of an image."""

    source: str
    name: str
    digest: int
    size: tuple[int, int]


class Location(NamedTuple):
    """An image file, or a row of an .npy array, a Parquet file or a video."""

    path: Path
    row: int | None = None

    def open(self) -> IO[bytes]:
        """Open the image as an encoded file, without loss."""
        if self.row is None:
            return self.path.open("rb")
        readers = {".npy": _array_row, ".parquet": _parquet_row}
        return io.BytesIO(readers.get(self.path.suffix.lower(), _video_frame)(self.path, self.row))


class Original(NamedTuple):
    """Where an image is, and a JPEG of it."""

    location: Location
    jpeg: bytes


def pixel_digest(pixels: NDArray[Any]) -> int:
    """A 64-bit hash of pixel values, independent of the file format."""
    digest = hashlib.sha1(str(pixels.shape).encode(), usedforsecurity=False)
    digest.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(digest.digest()[:8], "little")


def source_path(source: str) -> Path | None:
    """Return the file or folder of a stored SOURCE, or None if it has none, or it is gone."""
    pieces = source.split("::")
    # The longest path that exists wins, since `::` may be part of a name.
    paths = (Path("::".join(pieces[:count])) for count in range(len(pieces), 0, -1))
    return next((each for each in paths if each.is_absolute() and os.path.lexists(each)), None)


def find_original(image: ScoredImage, side: int, copy: Path) -> Original | None:
    """Find an image in its source or at `copy`, and shrink it to at most `side` pixels."""
    for location in (*_locations(image.source, image.name), Location(copy)):
        with suppress(OSError, ValueError):
            if location.path.is_file():  # opening a pipe would block forever
                status = location.path.stat()
                if jpeg := _preview(location, (status.st_ino, status.st_ctime_ns), image, side):
                    return Original(location, jpeg)
    return None


def _locations(source: str, name: str) -> Iterator[Location]:
    """Yield each location that a sample's name, such as `a/1.jpg` or `clip.mp4[7]`, may mean."""
    roots = [Path(root) for root in re.findall(r"::root=(.+?)(?=::[\w-]+=|$)", source)]
    if path := source_path(source):
        roots += [path, path.parent]
    row = None
    if found := re.fullmatch(r"(.+)\[([0-9]{1,12})\]", name, re.DOTALL):
        name, row = found[1], int(found[2])
    # The store escapes the bytes of a name that are not UTF-8.
    raw = re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), name)
    spellings = (name, raw, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    for spelling in map(Path, dict.fromkeys(spellings)):
        paths = [spelling] if spelling.is_absolute() else [root / spelling for root in roots]
        yield from (Location(each, row) for each in paths)


@lru_cache(maxsize=128)
def _preview(location: Location, version: object, image: ScoredImage, side: int) -> bytes | None:
    """Return a JPEG of what is at a location, if that is this image."""
    import pillow_heif

    Image.init()
    pillow_heif.register_heif_opener()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with location.open() as file, Image.open(file, formats=formats) as opened:
            if sorted(opened.size) != sorted(image.size):
                return None
            profile = opened.info.get("icc_profile") if opened.mode in ("RGB", "RGBA") else None
            picture = _as_rgb(ImageOps.exif_transpose(opened))
    except Exception:  # decoders raise almost every type on data of another kind
        return None
    if pixel_digest(np.asarray(picture)) != image.digest:
        return None
    picture.thumbnail((side, side))
    picture.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0, icc_profile=profile)
    return buffer.getvalue()


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _png(picture: Image.Image) -> bytes:
    picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def _array_row(path: Path, row: int) -> bytes:
    pixels = np.load(path, mmap_mode="r")[row]
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    return _png(Image.fromarray(pixels.squeeze()))


def _parquet_row(path: Path, row: int) -> bytes:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        column = next(each.name for each in file.schema_arrow if "binary" in str(each.type))
        group = 0
        while row >= (rows := file.metadata.row_group(group).num_rows):
            row, group = row - rows, group + 1
        for batch in file.iter_batches(32, [group], [column]):
            if row < len(batch):
                cell = batch[0][row].as_py()
                return bytes(cell["bytes"] if isinstance(cell, dict) else cell)
            row -= len(batch)
    raise IndexError(row)


def _video_frame(path: Path, row: int) -> bytes:
    import av

    # A playlist under a video's name must not make FFmpeg reach the network.
    with av.open(str(path), options={"protocol_whitelist": "file"}) as video:
        stream = video.streams.video[0]
        time = sorted(each.pts for each in video.demux(stream) if each.pts is not None)[row]
        video.seek(time, stream=stream)
        frame: Any = next(each for each in video.decode(stream) if (each.pts or 0) >= time)
        return _png(frame.to_image().rotate(frame.rotation, expand=True))
