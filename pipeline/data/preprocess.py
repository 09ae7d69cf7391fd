"""Preprocessing for a network: resize, centre crop or pad, and the mean and std."""

import numbers
import re
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from pipeline.data.decoding import stored_values
from pipeline.settings import per_channel
from store.wording import option

MAX_SIDE = 4096

Spread = Annotated[FiniteFloat, Field(gt=0)]
Level = Annotated[int, Field(ge=0, le=255)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Sides = int | tuple[int, int]
"""The side of a square, or a height and a width."""

REQUIRED = ("size", "mean", "std")
"""The settings that have no safe default."""

DECODING = {"srgb": True, "strict_range": True}
"""The decoding settings of a new run."""

_ALWAYS_WRITTEN = ("size", "resize", "mean", "std", "interpolation", "squash", "grey")


def parse_sides(value: Any) -> Sides:
    """Parse a size from a number, a pair, or text such as 16x32. A square becomes one number."""
    if isinstance(value, str):
        parts = re.split(r"\s*[xX×,]\s*", value.strip("[]() "))
        value = [int(part) if part.isdecimal() else None for part in parts]
    sides = list(value) if isinstance(value, list | tuple) else [value]
    if len(sides) not in (1, 2) or not all(
        isinstance(side, numbers.Integral) and 1 <= int(side) <= MAX_SIDE for side in sides
    ):
        raise ValueError(f"Give one side or HEIGHTxWIDTH, in pixels from 1 to {MAX_SIDE}")
    height, width = int(sides[0]), int(sides[-1])
    return height if height == width else (height, width)


def sides_text(sides: Sides) -> str:
    """Format a size as a user types it: 32 or 16x32."""
    return str(sides) if isinstance(sides, int) else f"{sides[0]}x{sides[1]}"


def as_shape(sides: Sides) -> tuple[int, int]:
    """A size as (height, width)."""
    return (sides, sides) if isinstance(sides, int) else sides


class Preprocess(BaseModel):
    """One member's preprocessing. `mean` and `std` refer to pixels scaled to [0, 1]."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: Sides
    resize: Sides
    """The short side before the crop, or a height and a width that the picture must cover."""
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    std: tuple[Spread, Spread, Spread]
    interpolation: Interpolation = "bilinear"
    squash: bool = False
    """Resize to exactly `resize`, instead of keeping the aspect ratio."""
    grey: bool = False
    """The network takes one channel: the picture's luma."""
    floor_margins: bool = False
    """Round the crop's top and left margins down, as transformers does, and not to even."""
    round_sides: bool = False
    """Round the resized sides to the nearest pixel, as timm's `ResizeKeepRatio` does, not down."""
    letterbox: bool = False
    """Resize the picture to fit inside `resize`, instead of covering it."""
    padding: tuple[Level, Level, Level] | None = None
    """The colour around a resized picture that is smaller than `size`."""
    bgr: bool = False
    """The network takes blue, green, red. `mean` and `std` are then in that order too."""
    srgb: bool = False
    """Convert a picture that has a colour profile to sRGB, instead of ignoring the profile."""
    strict_range: bool = False
    """Raise, instead of guessing, if the pixel range of images with over 8 bits is unclear."""
    unknown: tuple[Literal["size", "mean", "std"], ...] = ()
    """Settings that were never given. They hold placeholders, so only tensors can be scored."""

    _three_channels = field_validator("mean", "std", mode="before")(per_channel)
    _sides = field_validator("size", "resize", mode="before")(parse_sides)

    @model_validator(mode="after")
    def _check_crop_fits(self) -> Self:
        sides = zip(as_shape(self.resize), self.shape, strict=True)
        if self.padding is None and any(side < crop for side, crop in sides):
            raise ValueError(
                f"resize ({sides_text(self.resize)}) must be at least size ({self.size_text})"
            )
        return self

    @model_validator(mode="after")
    def _check_unit_scale(self) -> Self:
        if max(map(abs, (*self.mean, *self.std))) > 2:
            raise ValueError(
                f"{option('mean')} and {option('std')} are for pixels from 0 to 1. "
                "Divide yours by 255"
            )
        return self

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit optional steps at their defaults, so that adding a field changes no stored hash."""
        return {
            name: value
            for name, value in dump(self).items()
            if name in _ALWAYS_WRITTEN
            or getattr(self, name) != Preprocess.model_fields[name].default
        }

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of the network's input."""
        return as_shape(self.size)

    @property
    def size_text(self) -> str:
        """The size as a user types it."""
        return sides_text(self.size)

    @property
    def geometry(self) -> tuple[Any, ...]:
        """The settings that affect `crop`. Members with equal geometry share their pixels."""
        others = ("mean", "std", "strict_range", "unknown")
        return tuple(value for name, value in self if name not in others)

    def keeps(self, shape: tuple[int, ...]) -> bool:
        """Whether `crop` leaves an sRGB picture of this height and width as it is."""
        return shape == self.shape == as_shape(self.resize) and not (self.grey or self.bgr)

    def as_rgb(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Reorder (..., 3) values from the network's channel order to RGB."""
        return pixels[..., ::-1] if self.bgr else pixels

    def denormalise(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Convert (..., 3) network inputs back to RGB values from 0 to 255."""
        scaled = inputs * np.array(self.std, np.float32) + np.array(self.mean, np.float32)
        return self.as_rgb(scaled * 255)

    def in_colour_space(self, picture: Image.Image) -> Image.Image:
        """The image in sRGB, or with its stored values if colour profiles are ignored."""
        return picture if self.srgb else stored_values(picture)

    def in_channels(self, picture: Image.Image) -> Image.Image:
        """Convert an RGB image to grey or BGR, if the network takes that."""
        if self.grey:
            return picture.convert("L")
        return Image.merge("RGB", picture.split()[::-1]) if self.bgr else picture

    def crop(self, picture: Image.Image) -> NDArray[np.uint8]:
        """Resize and crop to (height, width, 3), like torchvision's `Resize` and `CenterCrop`."""
        picture = self.in_channels(self.in_colour_space(picture))
        (high, wide), (rows, columns) = self._resized(picture.height, picture.width), self.shape
        top, left = self._margin(high - rows), self._margin(wide - columns)
        box = (max(left, 0), max(top, 0), min(left + columns, wide), min(top + rows, high))
        resample = Image.Resampling[self.interpolation.upper()]
        if wide * high > 4 * MAX_SIDE**2:
            # A sliver of a picture would be enlarged to gigabytes only to be cropped away.
            scale = min(picture.width / wide, picture.height / high)
            x0, y0, x1, y1 = (side * scale for side in box)
            picture = picture.resize((box[2] - box[0], box[3] - box[1]), resample, (x0, y0, x1, y1))
        else:
            picture = picture.resize((wide, high), resample).crop(box)
        if picture.size != (columns, rows):
            canvas = Image.new("RGB", (columns, rows), self.padding or 0).convert(picture.mode)
            canvas.paste(picture, (max(-left, 0), max(-top, 0)))
            picture = canvas
        return np.asarray(picture.convert("RGB") if self.grey else picture)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """The height and the width of a picture before the crop."""
        high, wide = as_shape(self.resize)
        if self.squash:
            return high, wide
        if self.letterbox or self.round_sides:
            ratio = (max if self.letterbox else min)(height / high, width / wide)
            return max(1, round(height / ratio)), max(1, round(width / ratio))
        if width * high <= height * wide:
            return wide * height // width, wide
        return high, high * width // height

    def _margin(self, excess: int) -> int:
        """Where the crop starts along one side. Negative where the picture is padded."""
        if excess < 0:
            return -(-excess // 2)
        return excess // 2 if self.floor_margins else round(excess / 2)

    def describe(self) -> str:
        """Describe the steps in prose, for someone who has to reimplement them."""
        (high, wide), (height, width) = as_shape(self.resize), self.shape
        if self.squash:
            resize = f"to {high} px high and {wide} px wide,"
        elif self.letterbox or self.round_sides or high != wide:
            fit = "fit inside" if self.letterbox else "cover"
            resize = f"at the same aspect ratio, to just {fit} {high} px high and {wide} px wide,"
            resize += " to the nearest pixel," if self.letterbox or self.round_sides else ""
        else:
            resize = f"the short side to {high} px"
        margins = ", with the top and left margins rounded down" if self.floor_margins else ""
        channels = 1 if self.grey else 3
        steps = [
            self.srgb and "Convert to sRGB if the image has a colour profile.",
            self.grey and "Convert to grey.",
            self.bgr and "Reorder the channels to blue, green, red.",
            f"Resize {resize} with Pillow's {self.interpolation} filter, and crop the centre, "
            f"{height} px high and {width} px wide{margins}.",
            self.padding and f"Pad a smaller picture evenly with {list(self.padding)}.",
            f"Divide by 255, subtract {list(self.mean[:channels])} and divide by "
            f"{list(self.std[:channels])}.",
        ]
        return " ".join(step for step in steps if step)
