"""Pixel values of any number type, as 8-bit levels."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.source import Pixels

Convert = Callable[[NDArray[Any]], Pixels]

_ROUNDING = 1e-3
"""How far past 0 or 1 floating-point arithmetic may leave a value, well under one level."""

_DARKEST = 16
"""Fractions that never reach this are scaled data, not pictures that are all but black."""


def converter(dtype: np.dtype[Any], chunks: Iterable[NDArray[Any]]) -> Convert:
    """One conversion for all the values in `chunks`. A ValueError says why there is none."""
    if dtype == np.uint8:
        return np.asarray
    if dtype.kind == "b":
        return _scaled(255)
    if dtype.kind not in "iuf":
        raise ValueError(f"holds {dtype} values, not pixels")
    low, high, whole = np.inf, -np.inf, True
    for chunk in chunks:
        least, most = float(chunk.min()), float(chunk.max())
        if not np.isfinite([least, most]).all():
            raise ValueError("holds NaN or infinite values")
        low, high = min(low, least), max(high, most)
        if whole and dtype.kind == "f" and high < _DARKEST:
            whole = bool((chunk == np.rint(chunk)).all())
    if low >= -_ROUNDING:
        if dtype.kind == "f" and high <= 1 + _ROUNDING:
            return _scaled(255)
        if high <= 255 * (1 + _ROUNDING) and (whole or high >= _DARKEST):
            return _scaled(1)
        if dtype.kind == "u" and dtype.itemsize == 2:
            return lambda values: (values >> 8).astype(np.uint8)
    raise ValueError(
        f"holds values from {low:g} to {high:g}, which span neither 0 to 1 nor 0 to 255"
    )


def _scaled(factor: int) -> Convert:
    return lambda values: np.rint(values.astype(np.float32) * factor).clip(0, 255).astype(np.uint8)
