"""Converting pixel values of any dtype to 8 bits, by a given or inferred range."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_ROUNDING = 1e-3
"""The tolerance for floating-point error at the ends of a range, as a fraction of it."""

_DARKEST = 16
"""Non-integer values that stay below this are scaled data, not nearly black 0-255 images."""

_NUMBER = r"(-?[0-9]{1,12}(?:\.[0-9]{1,20})?(?:e-?[0-9]{1,2})?)"

_14_BITS = 2**14
"""16-bit data that stays below this may come from a sensor with fewer bits."""


class NoRangeError(ValueError):
    """The values are finite but fit none of the usual ranges."""


@dataclass(frozen=True)
class PixelRange:
    """The values of black and of white. It does not apply to 8-bit data."""

    low: float
    high: float
    inherited: bool = field(default=False, compare=False)
    """Whether it comes from the run or bundle, because the source gives no range."""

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

    def as_default(self) -> "PixelRange":
        """The same range, marked as `inherited`."""
        return replace(self, inherited=True)

    def to_uint8(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """Scale values to 8 bits, clipping those outside the range."""
        span = self.high - self.low
        if span > 255:
            # Equal bins, so that 12 or 16 bits keep exactly their 8 highest.
            scaled = np.floor((values.astype(np.float64) - self.low + 0.5) * (256 / (span + 1)))
        else:
            scaled = np.rint((values.astype(np.float32) - self.low) * (255 / span))
        pixels: NDArray[np.uint8] = scaled.clip(0, 255).astype(np.uint8)
        return pixels


UNIT, BYTE, WORD = PixelRange(0, 1), PixelRange.of_bits(8), PixelRange.of_bits(16)
_USUAL = (UNIT, BYTE, WORD)


class Extent(NamedTuple):
    """The min and max of images with over 8 bits, and the range used to convert them."""

    low: float
    high: float
    read_as: PixelRange
    own: PixelRange | None = None
    """The range inferred from the data alone, if any fits."""
    dtype: np.dtype[Any] = np.dtype(np.uint16)
    whole: bool = True
    """False if the values are floats below `_DARKEST` and not all are integers."""
    widened: bool = False
    """Whether the values are dark 8-bit values multiplied by 257."""
    mixed: bool = False
    """Whether some float files are read as 0 to 1, and others as 0 to 255."""

    @property
    def is_16_bit(self) -> bool:
        """Whether the data has 16 bits. Pillow holds some such formats, such as PGM, in int32."""
        return self.dtype == np.uint16 or self.own == WORD

    @property
    def needs_range(self) -> bool:
        """Whether the images would be read differently without the run's range."""
        return self.read_as.inherited and self.read_as != self.own

    @property
    def lasting_range(self) -> PixelRange | None:
        """The inferred range, if it is certain enough to become the run's range."""
        is_open = self.dtype.kind == "f" or self.is_16_bit
        is_plain = self.high > 0 and not (self.mixed or self.has_unused_bits)
        return self.read_as if is_open and is_plain and self.read_as in _USUAL else None

    @property
    def has_unused_bits(self) -> bool:
        """Whether 16-bit values could be either dark or from a sensor with fewer bits."""
        is_word = self.is_16_bit and self.read_as in (BYTE, WORD)
        return is_word and 0 < self.high < _14_BITS and not self.widened


def combine_extents(extents: Iterable[Extent]) -> Extent | None:
    """Combine the extents of single images into that of their source."""
    found = list(extents)
    if not found:
        return None
    brightest = max(found, key=lambda each: each.high)
    floats = {each.read_as for each in found if each.dtype.kind == "f" and each.high > 0}
    return brightest._replace(
        low=min(each.low for each in found),
        own=None if any(each.needs_range for each in found) else brightest.own,
        mixed=len(floats) > 1,
    )


def for_declared_bits(pixel_range: PixelRange | None) -> PixelRange | None:
    """Return the range for 10- or 12-bit data, or None to use the format's own.

    A standard range (0-1, 8-bit or 16-bit) that was only inherited from the run is ignored.
    """
    is_usual = pixel_range and pixel_range.inherited and pixel_range in _USUAL
    return None if is_usual else pixel_range


def is_8_bit(dtype: np.dtype[Any]) -> bool:
    """Whether the dtype is uint8 or bool, which convert to pixels without a `PixelRange`."""
    return dtype == np.uint8 or dtype.kind == "b"


def to_uint8(values: NDArray[Any], pixel_range: PixelRange) -> NDArray[np.uint8]:
    """Convert values of any dtype to 8-bit pixels. uint8 is returned unchanged."""
    if values.dtype == np.uint8:
        return np.asarray(values)
    return (UNIT if values.dtype.kind == "b" else pixel_range).to_uint8(values)


def measure(
    dtype: np.dtype[Any],
    chunks: Iterable[NDArray[Any]],
    stated: PixelRange | None,
    declared: PixelRange | None = None,
) -> Extent:
    """Return the min, max and pixel range of `chunks`. Raises ValueError if no range fits.

    The range is the user's (`stated`), else the file format's (`declared`), else inferred.
    """
    if dtype.kind not in "iuf":
        raise ValueError(f"holds {dtype} values, not pixels")
    low, high, whole, widened = np.inf, -np.inf, True, dtype.kind != "f" and dtype.itemsize > 1
    for chunk in chunks:
        least, most = float(chunk.min()), float(chunk.max())
        if not np.isfinite([least, most]).all():
            raise ValueError("holds NaN or infinite values")
        low, high = min(low, least), max(high, most)
        if whole and dtype.kind == "f" and high < _DARKEST:
            whole = bool((chunk == np.rint(chunk)).all())
        widened = widened and high < _14_BITS and not (chunk % 257).any()
    own = declared or _infer_range(dtype, low, high, whole)
    if declared not in (None, WORD):
        stated = for_declared_bits(stated)
    elif stated and stated.inherited and stated.high <= 1 and dtype.kind != "f" and own:
        stated = None  # a range such as 0 to 1 is for floats
    if (read_as := stated or own) is None:
        raise NoRangeError(
            f"holds values from {low:g} to {high:g}, which span neither 0 to 1 nor 0 to 255"
        )
    return Extent(low, high, read_as, own, dtype.newbyteorder("="), whole, widened)


def _infer_range(dtype: np.dtype[Any], low: float, high: float, whole: bool) -> PixelRange | None:
    if low >= -_ROUNDING:
        if dtype.kind == "f" and high <= 1 + _ROUNDING:
            return UNIT
        if high <= 255 * (1 + _ROUNDING) and (whole or high >= _DARKEST):
            return BYTE
        if dtype.kind == "u" and dtype.itemsize == 2:
            return WORD
    return None


def range_problem(name: str, extent: Extent, in_memory: bool) -> str | None:
    """Return an error message if a source without `range=` may be scaled wrongly, else None."""

    def add(key: str, value: object) -> str:
        if in_memory:
            return f"give dict(images=..., {key}={value if key == 'bits' else str(value)!r})"
        return f"add ::{key}={value} to the SOURCE"

    low, high, read_as = extent[:3]
    if read_as.inherited:
        span = read_as.high - read_as.low
        # Any other range is a window, which is meant to clip.
        is_depth = read_as.low == 0 and math.log2(read_as.high + 1).is_integer()
        exceeds = is_depth and (low < -span / 4 or high > span * 1.25)
        is_black = not extent.is_16_bit and max(0, read_as.low) < high < read_as.low + span / 256
        is_scaled = extent.own == UNIT and not extent.whole and read_as.high > 1
        if not (exceeds or is_black or is_scaled):
            return None
        other = f"{add('range', extent.own)} if that is its own" if extent.own else "state its own"
        return (
            f"{name} has values from {low:g} to {high:g}, but the run's pixel range is {read_as}. "
            f"To read it by the run's, {add('range', read_as)}; or {other}."
        )
    if extent.mixed:
        return (
            f"{name} has images with values from 0 to 1, and others with greater ones. If the "
            f"former are dark, {add('range', BYTE)}. Otherwise give them as separate sources."
        )
    if extent.has_unused_bits:
        bits = max(8, int(high).bit_length())
        return (
            f"{name} has 16 bits, but its greatest value is {high:g}, so its white level is "
            f"unknown. If its camera gives {bits} bits, {add('bits', bits)}. If the images are "
            f"dark, {add('bits', 16)}."
        )
    return None


def clipping_warnings(where: object, extent: Extent | None, stated: PixelRange | None) -> list[str]:
    """Return warning messages if a source's `range=` makes its images black, or clips them."""
    if extent is None or stated is None or stated.inherited:
        return []
    span = stated.high - stated.low
    if stated.low < extent.high < stated.low + span / 256:
        return [f"{where} has no value above {extent.high:g}: by the range {stated} it is black."]
    if extent.low < stated.low - _ROUNDING * span or extent.high > stated.high + _ROUNDING * span:
        return [
            f"{where} has values from {extent.low:g} to {extent.high:g}. Those outside the range "
            f"{stated} are clipped to black and white."
        ]
    return []
