"""Turning pixel values of any number type into 8 bits, by a stated or an inferred range."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_ROUNDING = 1e-3
"""How far past a range's end floating-point arithmetic may leave a value, as a share of it."""

_DARKEST = 16
"""Fractions that never reach this are scaled data, not pictures that are all but black."""

_NUMBER = r"(-?[0-9]{1,12}(?:\.[0-9]{1,20})?(?:e-?[0-9]{1,2})?)"
_STATE_IT = "State the range, as in ::bits=12 or ::range=0-255."


class NoRangeError(ValueError):
    """Finite values that fit none of the usual ranges."""


@dataclass(frozen=True)
class PixelRange:
    """The values of black and of white. It does not apply to 8-bit data."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not (math.isfinite(self.high - self.low) and self.low < self.high):
            raise ValueError("The range must rise, from black to white")

    def __str__(self) -> str:
        return f"{self.low:.12g}-{self.high:.12g}"

    @classmethod
    def parse(cls, text: str) -> "PixelRange":
        """A range from its text, such as `0-4095` or `-1-1`."""
        if not (match := re.fullmatch(rf"{_NUMBER}\s*[-,]\s*{_NUMBER}", text)):
            raise ValueError("Write the values of black and white, such as 0-4095 or -1-1")
        return cls(float(match[1]), float(match[2]))

    @classmethod
    def of_bits(cls, bits: int) -> "PixelRange":
        return cls(0, 2**bits - 1)

    def to_uint8(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """The 8-bit form. Values outside the range become black or white."""
        span = self.high - self.low
        if span > 255:
            # Equal bins, so that 12 or 16 bits keep exactly their 8 highest.
            scaled = np.floor((values.astype(np.float64) - self.low + 0.5) * (256 / (span + 1)))
        else:
            scaled = np.rint((values.astype(np.float32) - self.low) * (255 / span))
        pixels: NDArray[np.uint8] = scaled.clip(0, 255).astype(np.uint8)
        return pixels


UNIT, BYTE, WORD = PixelRange(0, 1), PixelRange.of_bits(8), PixelRange.of_bits(16)


class Extent(NamedTuple):
    """The least and the greatest value of some images, and the range that they are read by."""

    low: float
    high: float
    read_as: PixelRange


def is_8_bit(dtype: np.dtype[Any]) -> bool:
    """Whether values of this type need no range."""
    return dtype == np.uint8 or dtype.kind == "b"


def to_uint8(values: NDArray[Any], pixel_range: PixelRange) -> NDArray[np.uint8]:
    """Values of any type as 8-bit pixels."""
    if values.dtype == np.uint8:
        return np.asarray(values)
    return (UNIT if values.dtype.kind == "b" else pixel_range).to_uint8(values)


def measure(
    dtype: np.dtype[Any], chunks: Iterable[NDArray[Any]], stated: PixelRange | None
) -> tuple[Extent, list[str]]:
    """One range for all the images in `chunks`, and what casts doubt on it if it was inferred.

    The first axis of a chunk counts images. A ValueError says why no range fits.
    """
    if dtype.kind not in "iuf":
        raise ValueError(f"holds {dtype} values, not pixels")
    low, high, dimmest, whole = np.inf, -np.inf, np.inf, True
    for chunk in chunks:
        peaks = chunk.max(axis=tuple(range(1, chunk.ndim))).astype(np.float64)
        least, most = float(chunk.min()), float(peaks.max())
        if not np.isfinite([least, most]).all():
            raise ValueError("holds NaN or infinite values")
        low, high = min(low, least), max(high, most)
        dimmest = float(peaks[peaks > 0].min(initial=dimmest))
        if whole and dtype.kind == "f" and high < _DARKEST:
            whole = bool((chunk == np.rint(chunk)).all())
    if stated is not None:
        return Extent(low, high, stated), []
    extent = Extent(low, high, _inferred(dtype, low, high, whole))
    return extent, _doubts(dtype, extent, dimmest, whole)


def _inferred(dtype: np.dtype[Any], low: float, high: float, whole: bool) -> PixelRange:
    if low >= -_ROUNDING:
        if dtype.kind == "f" and high <= 1 + _ROUNDING:
            return UNIT
        if high <= 255 * (1 + _ROUNDING) and (whole or high >= _DARKEST):
            return BYTE
        if dtype.kind == "u" and dtype.itemsize == 2:
            return WORD
    raise NoRangeError(
        f"holds values from {low:g} to {high:g}, which span neither 0 to 1 nor 0 to 255"
    )


def _doubts(dtype: np.dtype[Any], extent: Extent, dimmest: float, whole: bool) -> list[str]:
    """Why one of these images might be read otherwise in other company."""
    if extent.high <= 0:
        return []
    if dtype.kind == "u" and dtype.itemsize == 2 and extent.read_as == BYTE:
        return ["has 16 bits but no value above 255, so it is read as 8 bits, unlike brighter data"]
    if extent.read_as == UNIT and whole:
        return ["holds only 0 and 1, which are read as black and white, unlike in brighter data"]
    if extent.read_as == WORD and dimmest <= 255:
        return ["is read as 16 bits, but has a dark image that alone would be read as 8 bits"]
    if dtype.kind == "f" and extent.read_as == BYTE and dimmest <= 1 + _ROUNDING:
        return ["is read as 0 to 255, but has a dark image that alone would be read as 0 to 1"]
    return []


def range_warnings(
    where: object, extents: Iterable[Extent], stated: PixelRange | None, doubts: Iterable[str] = ()
) -> list[str]:
    """What to say of the range of a source, from the extents of its images of over 8 bits."""
    found = list(extents)
    if not found:
        return []
    low, high = min(each.low for each in found), max(each.high for each in found)
    if stated is not None:
        span = stated.high - stated.low
        if stated.low < high < stated.low + span / 256:
            return [
                f"{where} has no value above {high:g}, so by the pixel range {stated} its images "
                "are all black. If they are scaled already, state their own range, as in "
                "::range=0-1."
            ]
        slack = _ROUNDING * span
        if low >= stated.low - slack and high <= stated.high + slack:
            return []
        return [
            f"{where} has values from {low:g} to {high:g}, outside the pixel range {stated}. "
            "They are clipped to black and white. Check the range."
        ]
    ranges = {each.read_as for each in found}
    doubts = list(doubts)
    if {UNIT, BYTE} <= ranges:
        doubts.append("has images that are read as 0 to 1, and others that are read as 0 to 255")
    white = max(each.high for each in ranges)
    if white > 255 and 0 < high < white / 2:
        bits = max(8, int(high).bit_length())
        return [
            f"{where} is read as {int(white).bit_length()} bits, but its greatest value is "
            f"{high:g}, so its images come out dark. If it holds {bits} bits, add ::bits={bits}. "
            f"If it is dark, add ::bits={int(white).bit_length()}."
        ]
    if not doubts and 0 < high < white / 8:
        doubts.append(f"is read as 0 to {white:g}, but is dark: its greatest value is {high:g}")
    return [f"{where} {doubt}. {_STATE_IT}" for doubt in dict.fromkeys(doubts)]
