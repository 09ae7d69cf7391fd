"""Conversion to sRGB from an image's embedded colour profile (ICC, or HEIF's nclx)."""

import io
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

_STORED = "stored_values"
_GREY_MODES = ("1", "L", "LA")
_SRGB_PRIMARIES = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_D65 = (0.3127, 0.3290)
# The code points of ITU-T H.273, which an nclx profile uses.
_WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_ROWS = 256


def to_srgb(picture: Image.Image, info: Mapping[str, Any]) -> Image.Image | None:
    """An 8-bit picture converted by the profile in `info`, or None if that changes nothing.

    A profile that is damaged, or is for another colour space, is ignored, as viewers ignore it.
    """
    mode = "L" if picture.mode in _GREY_MODES else "CMYK" if picture.mode == "CMYK" else "RGB"
    profile, nclx = info.get("icc_profile"), info.get("nclx_profile") or {}
    converted = None
    if profile and isinstance(profile, bytes) and picture.mode != "LAB":
        if transform := _icc_transform(profile, mode):
            converted = transform.apply(_opaque(picture, mode))
    elif primaries := _WIDE_PRIMARIES.get(nclx.get("color_primaries", 1)):
        converted = _from_primaries(_opaque(picture, "RGB"), primaries)
    if converted is not None and picture.has_transparency_data:
        converted.putalpha(picture.convert("RGBA").getchannel("A"))
    return converted


def is_hdr(info: Mapping[str, Any]) -> bool:
    """Whether a picture has a PQ or HLG curve, which has no single sRGB form."""
    return (info.get("nclx_profile") or {}).get("transfer_characteristics") in _HDR_TRANSFERS


def with_stored_values(converted: Image.Image, stored: Image.Image) -> Image.Image:
    """Attach the picture from before the conversion to sRGB, for `stored_values`."""
    converted.info[_STORED] = stored
    return converted


def stored_values(picture: Image.Image) -> Image.Image:
    """A decoded picture without its profile applied. Pixel digests are of these values."""
    stored: Image.Image = picture.info.get(_STORED, picture)
    return stored


def _opaque(picture: Image.Image, mode: str) -> Image.Image:
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
    return picture if picture.mode == mode else picture.convert(mode)


@lru_cache(maxsize=32)
def _icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for an unusable profile, and for the many profiles that describe sRGB itself."""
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
    for start in range(0, len(pixels), _ROWS):
        light = (linear[pixels[start : start + _ROWS]] @ matrix.T).clip(0, 1)
        encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        pixels[start : start + _ROWS] = np.rint(255 * encoded)
    return Image.fromarray(pixels)


def _rgb_to_xyz(primaries: Any) -> NDArray[np.float64]:
    *columns, white = (np.array([x / y, 1, (1 - x - y) / y]) for x, y in (*primaries, _D65))
    matrix: NDArray[np.float64] = np.stack(columns, 1)
    return matrix * np.linalg.solve(matrix, white)
