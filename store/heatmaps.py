"""Heat maps: their scale, their place on the image, and their colours.

Bundles, reports and the dashboard all use this module, which needs only NumPy and Pillow.
"""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from .framing import Framing, Shape, Span  # relative, since `export` copies both into a bundle

Heat = NDArray[np.float32]
"""Patch distances on the scale of `calibrated_range`. NaN where no network saw the image."""

READING = (
    "Colour shows how unlike the normal images each part is: 0 is a typical part of a "
    "calibration image, and 1 in 20 of those images reaches 1 anywhere."
)

_PEAK_QUANTILE = 0.95
_COLOURS = {
    0.7: (255, 230, 60, 0),
    1.0: (255, 200, 0, 120),
    1.4: (235, 50, 20, 150),
    2.0: (150, 0, 160, 165),
}
"""RGBA by heat. It gets steadily darker, so that it also reads without colour vision."""
_MAX_HEAT = max(_COLOURS)
_STRIPES = np.array([(40, 40, 40, 170), (150, 150, 150, 170)], np.uint8)
_WHOLE: list[Span] = [(0.0, 1.0)] * 2


@dataclass(frozen=True)
class MapLayer:
    """How to place and scale one network's patch distances, which are shaped (rows, columns)."""

    member: int
    framing: Framing
    shift: tuple[float, float]
    """How far a member with a shifted view moves its input down and right, in input sides."""
    low: float
    high: float
    """The distances whose heat is 0 and 1."""


def calibrated_range(distances: NDArray[Any]) -> tuple[float, float]:
    """Return the distances of heat 0 and 1, from the calibration images' (N, rows, columns).

    They are the median patch, and the 95th percentile of each image's highest patch.
    """
    low = float(np.median(distances))
    high = float(np.quantile(distances.max((1, 2)), _PEAK_QUANTILE))
    return low, max(high, low + 1e-4)  # identical images differ only by rounding


def heatmap(
    layers: Sequence[MapLayer],
    distances: Sequence[NDArray[Any]],
    image: Shape | None,
    shape: Shape,
    within: Framing | None = None,
) -> Heat:
    """Return each pixel's heat: the mean over the networks that saw it, interpolated bilinearly.

    Args:
        layers: One for each network.
        distances: One image's patch distances, for each layer.
        image: The upright image's size. None if it went to the networks without preprocessing.
        shape: The result's size.
        within: The result covers this input of a network, as a thumbnail does, and not the image.
    """
    shown = within.window(image) if within and image else _WHOLE
    down, across, seen_down, seen_across = [], [], [], []
    for layer, grid in zip(layers, distances, strict=True):
        window = layer.framing.window(image) if image else _WHOLE
        rows, columns = map(_interpolation, shape, shown, window, layer.shift, grid.shape)
        down.append(rows @ ((grid - layer.low) / (layer.high - layer.low)))
        across.append(columns)
        seen_down.append(rows.any(1))
        seen_across.append(columns.any(1))
    # Both sums over the layers are matrix products, so that no layer needs a full-size array.
    heat: Heat = np.hstack(down, dtype=np.float32) @ np.hstack(across, dtype=np.float32).T
    with np.errstate(invalid="ignore"):
        heat /= np.array(seen_down, np.float32).T @ np.array(seen_across, np.float32)
    return heat


def _interpolation(
    pixels: int, shown: Span, window: Span, shift: float, patches: int
) -> NDArray[np.float64]:
    """Return the (pixels, patches) weights along one side. Those of an unseen pixel are all 0."""
    in_image = shown[0] + shown[1] * (np.arange(pixels) + 0.5) / pixels
    in_window = (in_image - window[0]) / window[1]
    in_input = in_window + shift
    is_seen = (abs(in_window - 0.5) <= 0.5) & (abs(in_input - 0.5) <= 0.5)
    place = (in_input * patches - 0.5).clip(0, patches - 1)
    return np.asarray((1 - abs(place[:, None] - np.arange(patches))).clip(0) * is_seen[:, None])


def draw(picture: Image.Image, heat: Heat) -> Image.Image:
    """Return a picture with its heat map, of the same size, over it. Unseen parts are striped."""
    levels = np.linspace(0, _MAX_HEAT, 256)
    channels = [np.interp(levels, list(_COLOURS), e) for e in zip(*_COLOURS.values(), strict=True)]
    indices = (np.nan_to_num(heat).clip(0, _MAX_HEAT) * (255 / _MAX_HEAT)).round().astype(np.uint8)
    colours = np.stack(channels, 1).round().astype(np.uint8)[indices]
    rows, columns = np.isnan(heat).nonzero()
    colours[rows, columns] = _STRIPES[(rows + columns) // max(3, max(heat.shape) // 60) % 2]
    return Image.alpha_composite(picture.convert("RGBA"), Image.fromarray(colours)).convert("RGB")


def colour_key() -> Image.Image:
    """Return the key to `draw`'s colours, as they look on grey. Pages show it at half its size."""
    key, left, width = Image.new("RGB", (960, 72), "white"), 16, 760
    bar = np.tile(np.linspace(0, _MAX_HEAT, width, dtype=np.float32), (28, 1))
    for start, heat in ((left, bar), (824, np.full((28, 120), np.nan, np.float32))):
        key.paste(draw(Image.new("RGB", heat.shape[::-1], "silver"), heat), (start, 8))
    pen, font = ImageDraw.Draw(key), ImageFont.load_default(22)
    for x, anchor, label in (
        (left, "la", "0: typical"),
        (left + width / _MAX_HEAT, "ma", "1: rare in normal images"),
        (left + width, "ra", f"{_MAX_HEAT:g} or more"),
        (884, "ma", "not seen"),
    ):
        pen.text((x, 40), label, "black", font, anchor)
    return key


def as_jpeg(picture: Image.Image) -> bytes:
    """Encode a drawn picture for a page."""
    profile = picture.info.get("icc_profile")
    picture.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0, icc_profile=profile)
    return buffer.getvalue()


def key_html() -> str:
    """Return the key and `READING` as a fragment of HTML."""
    colour_key().save(buffer := io.BytesIO(), "PNG")
    return (
        f'<div class="ood-key"><img src="data:image/png;base64,'
        f'{base64.b64encode(buffer.getvalue()).decode()}" alt="The colours of heat 0 to 2">'
        f"<small>{READING}</small></div>"
    )
