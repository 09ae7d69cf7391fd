"""From an image file's bytes to an upright 8-bit RGB picture."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from pipeline.data.levels import converter
from pipeline.data.limits import MAX_IMAGE_BYTES, MAX_PIXELS, MIB, in_units

# Our own limit is lower, so this warning could only come just before a refusal.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

Image.init()
# Pillow would also hand PostScript to Ghostscript, whatever the file's suffix.
_FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "TGA")
    if name in Image.OPEN
]
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
TOO_MANY_PIXELS = f"has more than the limit of {MAX_PIXELS:,} pixels"


class UnreadableError(Exception):
    """A sample that cannot be used. The text completes a sentence that starts with its name."""


def decode(file: IO[bytes]) -> Image.Image:
    """The picture as a viewer shows it: turned by its EXIF tag, and on white where transparent."""
    with _as_unreadable():
        return _upright_rgb(_open(file))


def examine(file: IO[bytes], fully: bool) -> bytes:
    """The digest of a file that shows no fault, decoding it only if asked to or in doubt."""
    with _as_unreadable():
        picture = _open(file)
        if fully or picture.mode in ("I", "F") or not _ends_well(file, picture.format):
            _upright_rgb(_open(file))
        file.seek(0)
        digest = hashlib.sha1(usedforsecurity=False)
        while block := file.read(MIB // 4):
            digest.update(block)
        return digest.digest()


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except (UnreadableError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise UnreadableError("is not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableError(TOO_MANY_PIXELS) from error
    except Exception as error:  # Pillow's decoders raise almost every type on damaged data
        raise UnreadableError(f"is truncated or damaged ({error})") from error


def _open(file: IO[bytes]) -> Image.Image:
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        raise UnreadableError("is empty")
    if size > MAX_IMAGE_BYTES:
        raise UnreadableError(f"is larger than the limit of {in_units(MAX_IMAGE_BYTES)}")
    file.seek(0)
    picture = Image.open(file, formats=_FORMATS)
    if picture.width * picture.height > MAX_PIXELS:
        raise UnreadableError(TOO_MANY_PIXELS)
    return picture


def _ends_well(file: IO[bytes], kind: str | None) -> bool:
    if kind == "WEBP":
        return True  # opening one walks all its chunks
    marker = _END_MARKERS.get(kind or "")
    if marker is None:
        return False
    file.seek(-len(marker), os.SEEK_END)
    return file.read() == marker


def _upright_rgb(picture: Image.Image) -> Image.Image:
    # Users' model files often switch this on for the whole process, and it pads with grey.
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    bits = 16
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        bits = picture.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
        if picture.mode == "I":
            raise UnreadableError("holds signed or 32-bit integers, whose white level is unknown")
    picture.load()
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):
        # `convert` would clip these to white. Pillow keeps the high byte of 16-bit colour too.
        picture = Image.fromarray((np.asarray(picture) >> (bits - 8)).astype(np.uint8))
    elif picture.mode == "F":
        values = np.asarray(picture)
        try:
            picture = Image.fromarray(converter(values.dtype, [values])(values))
        except ValueError as error:
            raise UnreadableError(str(error)) from error
    elif picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
