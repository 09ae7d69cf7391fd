"""From an image file's bytes to an upright 8-bit sRGB picture."""

import hashlib
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from pipeline.data.colour_profiles import is_hdr, to_srgb, with_stored_values
from pipeline.data.limits import MAX_IMAGE_BYTES, MAX_PIXELS, MIB, in_units
from pipeline.data.pixel_range import WORD, Extent, PixelRange, for_declared_bits, measure

# Our own limit is lower, so this warning could only come just before a refusal.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Faults in metadata don't affect the pixels.
warnings.filterwarnings("ignore", "(Possibly )?corrupt EXIF|Metadata Warning", module="PIL")

Image.init()
pillow_heif.register_heif_opener()
# Not all of Pillow's formats: it would hand PostScript to Ghostscript, whatever the file's suffix.
_SUFFIXES = {
    "JPEG": "jpg jpeg jpe jfif jif jfi pjpeg pjp mpo",
    "PNG": "png apng",
    "WEBP": "webp",
    "TIFF": "tif tiff",
    "BMP": "bmp",
    "GIF": "gif",
    "PPM": "ppm pgm pbm pnm pfm",
    "JPEG2000": "jp2 j2k j2c jpc jpf jpx",
    "AVIF": "avif avifs",
    "HEIF": "heic heif hif heics heifs",
    "QOI": "qoi",
    "PSD": "psd",
    "DDS": "dds",
    "SGI": "sgi rgb rgba",
    "SUN": "ras",
    "PCX": "pcx",
    "DCX": "dcx",
    "XBM": "xbm",
    "XPM": "xpm",
    "DIB": "dib",
    "TGA": "tga icb vda",
    "ICO": "ico",
}
READABLE_SUFFIXES = frozenset(f".{each}" for words in _SUFFIXES.values() for each in words.split())
"""The lower-case suffixes of the formats that `decode` reads. It goes by a file's content."""

_FORMATS = [name for name in _SUFFIXES if name in Image.OPEN]
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_LEAST_PREVIEW = (256, 256)
TOO_MANY_PIXELS = f"has more than the limit of {MAX_PIXELS:,} pixels"

Decoded = tuple[Image.Image, Extent | None]
"""An RGB picture, and the extent of its original values if they had over 8 bits."""


class UnreadableError(Exception):
    """A sample that cannot be used. The text completes a sentence that starts with its name."""


def decode(file: IO[bytes], stated: PixelRange | None = None, reduced: bool = False) -> Image.Image:
    """The picture as a viewer shows it: upright, in sRGB, and on white where transparent.

    Its `info["exif"]` holds the file's EXIF data, if any, with the orientation reset.
    If `reduced`, a large JPEG is decoded at down to an eighth of its size, which is far quicker.
    """
    with _as_unreadable():
        picture = _open(file)
        if reduced:
            picture.draft(None, _LEAST_PREVIEW)
        if stated is not None and _has_16_bit_colour(picture):
            return _deep_colour(file, stated)[0]
        return _upright_rgb(picture, stated)[0]


def examine(file: IO[bytes], fully: bool, stated: PixelRange | None) -> tuple[bytes, Extent | None]:
    """The digest of a file that shows no fault, and the extent of values of over 8 bits.

    It is decoded only if it has such values, if asked to, or in doubt.
    """
    with _as_unreadable():
        picture, extent = _open(file), None
        if _has_16_bit_colour(picture):
            extent = _deep_colour(file, stated)[1]
        elif fully or picture.mode[0] in "IF" or not _ends_well(file, picture.format):
            extent = _upright_rgb(_open(file), stated)[1]
        file.seek(0)
        digest = hashlib.sha1(usedforsecurity=False)
        while block := file.read(MIB // 4):
            digest.update(block)
        return digest.digest(), extent


def as_rgb(given: Image.Image | bytes, stated: PixelRange | None) -> Decoded:
    """A Pillow image, which is left as it is, or a file's bytes, read as a file would be."""
    with _as_unreadable():
        if isinstance(given, Image.Image):
            return _to_8_bit_srgb(_upright(given).copy(), 16, stated)
        file = io.BytesIO(given)
        if _has_16_bit_colour(picture := _open(file)):
            return _deep_colour(file, stated)
        return _upright_rgb(picture, stated)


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


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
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


def _upright_rgb(picture: Image.Image, stated: PixelRange | None) -> Decoded:
    bits = 16
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        bits = picture.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
        if picture.mode == "I" and for_declared_bits(stated) is None:
            raise UnreadableError(
                "holds signed or 32-bit integers, whose white level is unknown without ::range="
            )
    return _to_8_bit_srgb(_upright(picture), bits, stated)


def _to_8_bit_srgb(picture: Image.Image, bits: int, stated: PixelRange | None) -> Decoded:
    info, extent = picture.info, None
    if picture.mode[0] in "IF":  # `convert` would clip these to white
        values = np.asarray(picture)
        declared = PixelRange.of_bits(bits) if picture.mode.startswith("I") else None
        try:
            extent = measure(values.dtype, [values], stated, declared)
        except ValueError as error:
            raise UnreadableError(f"{error}, and no ::range= is given") from error
        picture = Image.fromarray(extent.read_as.to_uint8(values))
    return _in_srgb(picture, info), extent


def _upright(picture: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` would write every EXIF tag anew, and fail on a mistyped one."""
    # Users' model files often switch this on for the whole process, and it pads with grey.
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    picture.load()
    turn = None
    with suppress(Exception):  # viewers show a picture whose EXIF data is damaged as it is stored
        turn = _TO_UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)


def _in_srgb(picture: Image.Image, info: dict[Any, Any]) -> Image.Image:
    """An 8-bit picture of any mode as opaque sRGB. Of its file's `info`, only EXIF is kept."""
    if is_hdr(info):
        raise UnreadableError("is an HDR image (PQ or HLG), which must be exported as SDR first")
    converted, stored = to_srgb(picture, info), _on_white(picture)
    result = stored if converted is None else _on_white(converted)
    result.info = {"exif": info["exif"]} if "exif" in info else {}
    pillow_heif.set_orientation(result.info)  # which edits the bytes in place, for any format
    return result if converted is None else with_stored_values(result, stored)


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _raw_mode(tile: Any) -> str:
    """How Pillow unpacks a part of a file, such as `RGB;16B`."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _has_16_bit_colour(picture: ImageFile.ImageFile) -> bool:
    if picture.format == "SGI":  # its decoder takes no other byte order
        return False
    return bool(picture.tile and re.fullmatch("RGB[AX]?;16[BLN]", _raw_mode(picture.tile[0])))


def _deep_colour(file: IO[bytes], stated: PixelRange | None) -> Decoded:
    """Pillow keeps only the high byte of 16-bit colour. In the other byte order, it is the low."""
    swapped = _open(file)
    for place, tile in enumerate(swapped.tile):
        mode = _raw_mode(tile)
        order = sys.byteorder[0].upper() if mode[-1] == "N" else mode[-1]
        other = mode[:-1] + ("L" if order == "B" else "B")
        args = (other, *tile.args[1:]) if isinstance(tile.args, tuple) else other
        swapped.tile[place] = tile._replace(args=args)
    low, picture = np.asarray(_upright(swapped)), _upright(_open(file))
    pixels = np.array(picture)
    values = pixels[..., :3].astype(np.uint16) << 8 | low[..., :3]
    extent = measure(values.dtype, [values], stated, WORD)
    pixels[..., :3] = extent.read_as.to_uint8(values)
    return _in_srgb(Image.fromarray(pixels), picture.info), extent
