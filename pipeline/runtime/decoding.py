"""Decoding image files into upright 8-bit sRGB images, with NumPy and Pillow alone."""

import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, Any

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, TiffImagePlugin, UnidentifiedImageError

from .limits import MAX_IMAGE_BYTES, MAX_PIXELS, in_units
from .pixel_range import WORD, Extent, PixelRange, for_declared_bits, measure

_STORED_VALUES = "stored_values"
_GREY_MODES = ("1", "L", "LA")
_SRGB_PRIMARIES = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_D65 = (0.3127, 0.3290)
# The code points of ITU-T H.273, which an nclx profile uses.
_WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_ROWS_PER_BLOCK = 256
# We enforce a lower pixel limit ourselves, so Pillow's warning is redundant.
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
"""The suffixes of the formats that `decode` reads. It detects a format by content."""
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
_MIN_PREVIEW_SIZE = (256, 256)
Decoded = tuple[Image.Image, Extent | None]
"""An RGB image, and the min and max of its original values if they had over 8 bits."""


class UnreadableError(Exception):
    """An unreadable sample. The message is meant to follow its name, as in "is empty"."""


class TooLargeError(UnreadableError):
    """A sample that is past a limit on its bytes or pixels."""


def decode(file: IO[bytes], stated: PixelRange | None = None, reduced: bool = False) -> Image.Image:
    """Decode an image as a viewer shows it: upright, in sRGB, and over white where transparent.

    `stated` is the pixel range for data of over 8 bits. With `reduced`, a large JPEG is decoded at
    down to an eighth of its size, which is much faster. The result's `info["exif"]` holds the
    file's EXIF data, if any, with the orientation reset.
    """
    with _as_unreadable():
        picture = _open(file)
        if reduced:
            picture.draft(None, _MIN_PREVIEW_SIZE)
        if stated is not None and _has_16_bit_colour(picture):
            return _decode_16_bit_colour(file, stated)[0]
        return _upright_rgb(picture, stated)[0]


def check_file(file: IO[bytes], fully: bool, stated: PixelRange | None) -> Extent | None:
    """Check an image file, and return its value range if it has over 8 bits.

    The pixels are decoded only if `fully`, for data of over 8 bits, or if the file may be
    truncated.
    """
    with _as_unreadable():
        picture = _open(file)
        if _has_16_bit_colour(picture):
            return _decode_16_bit_colour(file, stated)[1]
        if fully or picture.mode[0] in "IF" or not _has_end_marker(file, picture.format):
            return _upright_rgb(_open(file), stated)[1]
        return None


def decode_with_extent(
    file: IO[bytes], stated: PixelRange | None, max_pixels: int = MAX_PIXELS
) -> Decoded:
    """Like `decode`, and also return the value range of an image with over 8 bits."""
    with _as_unreadable():
        if _has_16_bit_colour(picture := _open(file, max_pixels)):
            return _decode_16_bit_colour(file, stated)
        return _upright_rgb(picture, stated)


def as_rgb(given: Image.Image | bytes, stated: PixelRange | None) -> Decoded:
    """Like `decode`, for a file's bytes or a Pillow image. The image is not modified."""
    if not isinstance(given, Image.Image):
        return decode_with_extent(io.BytesIO(given), stated)
    with _as_unreadable():
        return _to_8_bit_srgb(_upright(given).copy(), 16, stated)


def too_many_pixels(limit: int = MAX_PIXELS) -> str:
    """The reason why an image past the limit is unreadable."""
    return f"has more than the limit of {limit:,} pixels"


def stored_values(picture: Image.Image) -> Image.Image:
    """Return the image from before colour conversion. Pixel hashes are computed from it."""
    stored: Image.Image = picture.info.get(_STORED_VALUES, picture)
    return stored


def with_stored_values(converted: Image.Image, stored: Image.Image) -> Image.Image:
    """Attach the image from before colour conversion, for `stored_values` to return."""
    converted.info[_STORED_VALUES] = stored
    return converted


@contextmanager
def _as_unreadable() -> Iterator[None]:
    """Convert Pillow's errors to `UnreadableError`."""
    try:
        yield
    except (UnreadableError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise UnreadableError("is not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise TooLargeError(too_many_pixels()) from error
    except Exception as error:  # Pillow's decoders raise almost every type on damaged data
        raise UnreadableError(f"is truncated or damaged ({error})") from error


def _open(file: IO[bytes], max_pixels: int = MAX_PIXELS) -> ImageFile.ImageFile:
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        raise UnreadableError("is empty")
    if size > MAX_IMAGE_BYTES:
        raise TooLargeError(f"is larger than the limit of {in_units(MAX_IMAGE_BYTES)}")
    file.seek(0)
    picture = Image.open(file, formats=_FORMATS)
    if picture.width * picture.height > max_pixels:
        raise TooLargeError(too_many_pixels(max_pixels))
    return picture


def _has_end_marker(file: IO[bytes], kind: str | None) -> bool:
    """Whether the file is known to be complete without decoding it."""
    if kind == "WEBP":
        return True  # opening a WebP file already reads all its chunks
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
    return _to_srgb(picture, info), extent


def _upright(picture: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Unlike `ImageOps.exif_transpose`, it tolerates bad tags."""
    # Users' model files often switch this on for the whole process, and it pads with grey.
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    picture.load()
    turn = None
    with suppress(Exception):  # viewers show a picture whose EXIF data is damaged as it is stored
        turn = _TO_UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)


def _to_srgb(picture: Image.Image, info: dict[Any, Any]) -> Image.Image:
    """Convert an 8-bit image of any mode to opaque sRGB. Only the EXIF data of `info` is kept."""
    if _is_hdr(info):
        raise UnreadableError("is an HDR image (PQ or HLG), which must be exported as SDR first")
    converted, stored = _convert_profile(picture, info), _on_white(picture)
    result = stored if converted is None else _on_white(converted)
    result.info = {"exif": info["exif"]} if "exif" in info else {}
    pillow_heif.set_orientation(result.info)  # resets the EXIF orientation in any format
    return result if converted is None else with_stored_values(result, stored)


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _raw_mode(tile: Any) -> str:
    """Pillow's raw mode for one tile of a file, such as `RGB;16B`."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _has_16_bit_colour(picture: ImageFile.ImageFile) -> bool:
    if picture.format == "SGI":  # its decoder takes no other byte order
        return False
    return bool(picture.tile and re.fullmatch("RGB[AX]?;16[BLN]", _raw_mode(picture.tile[0])))


def _decode_16_bit_colour(file: IO[bytes], stated: PixelRange | None) -> Decoded:
    """Decode 16-bit RGB, of which Pillow keeps only the high byte.

    Decoding a second time in the opposite byte order gives the low byte.
    """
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
    return _to_srgb(Image.fromarray(pixels), picture.info), extent


# Colour profiles


def _convert_profile(picture: Image.Image, info: Mapping[str, Any]) -> Image.Image | None:
    """Convert an 8-bit image to sRGB by the ICC or nclx profile in `info`. None if unchanged.

    Like image viewers, it ignores a profile that is damaged or is for another colour space.
    """
    mode = "L" if picture.mode in _GREY_MODES else "CMYK" if picture.mode == "CMYK" else "RGB"
    profile, nclx = info.get("icc_profile"), info.get("nclx_profile") or {}
    converted = None
    if profile and isinstance(profile, bytes) and picture.mode != "LAB":
        if transform := _icc_transform(profile, mode):
            converted = transform.apply(_without_alpha(picture, mode))
    elif primaries := _WIDE_PRIMARIES.get(nclx.get("color_primaries", 1)):
        converted = _from_primaries(_without_alpha(picture, "RGB"), primaries)
    if converted is not None and picture.has_transparency_data:
        converted.putalpha(picture.convert("RGBA").getchannel("A"))
    return converted


def _is_hdr(info: Mapping[str, Any]) -> bool:
    """Whether an image has a PQ or HLG transfer curve, which has no unique sRGB form."""
    return (info.get("nclx_profile") or {}).get("transfer_characteristics") in _HDR_TRANSFERS


def _without_alpha(picture: Image.Image, mode: str) -> Image.Image:
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
    return picture if picture.mode == mode else picture.convert(mode)


@lru_cache(maxsize=32)
def _icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform to sRGB. None if the profile is unusable or is already sRGB."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(64, 64, 3)
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).mean() > 0.25 else None


def _from_primaries(picture: Image.Image, primaries: Any) -> Image.Image:
    """Convert from other primaries, with sRGB's white point and transfer curve."""
    matrix = np.linalg.solve(_rgb_to_xyz(_SRGB_PRIMARIES), _rgb_to_xyz(primaries))
    levels = np.arange(256) / 255
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    pixels = np.array(picture)
    for start in range(0, len(pixels), _ROWS_PER_BLOCK):
        light = (linear[pixels[start : start + _ROWS_PER_BLOCK]] @ matrix.T).clip(0, 1)
        encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        pixels[start : start + _ROWS_PER_BLOCK] = np.rint(255 * encoded)
    return Image.fromarray(pixels)


def _rgb_to_xyz(primaries: Any) -> NDArray[np.float64]:
    *columns, white = (np.array([x / y, 1, (1 - x - y) / y]) for x, y in (*primaries, _D65))
    matrix: NDArray[np.float64] = np.stack(columns, 1)
    return matrix * np.linalg.solve(matrix, white)


# File names


def _suffixes(words: str) -> frozenset[str]:
    return frozenset(f".{word}" for word in words.split())


_UNREADABLE = {
    **dict.fromkeys(
        _suffixes("3fr arw cr2 cr3 crw dng erf iiq mrw nef nrw orf pef raf rw2 sr2 srw x3f"),
        "a camera RAW file",
    ),
    **dict.fromkeys(_suffixes("dcm dicom ima"), "a DICOM file"),
    **dict.fromkeys(_suffixes("nii nii.gz mha nrrd"), "a medical volume"),
    **dict.fromkeys(_suffixes("svs ndpi mrxs czi nd2 lif lsm"), "a microscope's own format"),
    **dict.fromkeys(_suffixes("exr hdr fits"), "a high-dynamic-range image"),
    ".xcf": "a GIMP document",
    ".jxl": "a JPEG XL image",
}


IMAGE_SUFFIXES = READABLE_SUFFIXES | frozenset(_UNREADABLE)
"""Includes unsupported formats, so that their files are reported and not silently skipped."""


def suffix_of(name: str) -> str:
    """A file name's extension in lower case, such as `.jpg` or `.nii.gz`. Empty if it has none."""
    match = re.search(r"\.[^./]+(?:\.gz)?$", name.lower())
    return match[0] if match else ""


def unreadable_format(name: str) -> str | None:
    """Describe an unsupported format, such as "a DICOM file", by a file's suffix. Else None."""
    return _UNREADABLE.get(suffix_of(name))
