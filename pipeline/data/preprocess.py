"""From a picture to a network's input: resize, centre crop, normalise."""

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

from pipeline.data.source import Pixels
from pipeline.settings import per_channel
from store.wording import option

MAX_SIDE = 4096

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Spread = Annotated[FiniteFloat, Field(gt=0)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Sides = int | tuple[int, int]
"""The side of a square, or a height and a width."""


def parse_sides(value: Any) -> Sides:
    """Sides from a number, a pair, or text such as 16x32. A square is always one number."""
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
    """Sides as a user types them."""
    return str(sides) if isinstance(sides, int) else f"{sides[0]}x{sides[1]}"


def as_shape(sides: Sides) -> tuple[int, int]:
    """The height and the width."""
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

    _three_channels = field_validator("mean", "std", mode="before")(per_channel)
    _sides = field_validator("size", "resize", mode="before")(parse_sides)

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if any(side < crop for side, crop in zip(as_shape(self.resize), self.shape, strict=True)):
            raise ValueError(
                f"resize ({sides_text(self.resize)}) must be at least size ({self.size_text})"
            )
        return self

    @model_validator(mode="after")
    def _of_unit_pixels(self) -> Self:
        if max(map(abs, (*self.mean, *self.std))) > 2:
            raise ValueError(
                f"{option('mean')} and {option('std')} are for pixels from 0 to 1. "
                "Divide yours by 255"
            )
        return self

    @model_serializer(mode="wrap")
    def _as_first_released(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A later field is written only where it is set, so that members' digests last."""
        fields: dict[str, Any] = dump(self)
        if not self.floor_margins:
            fields.pop("floor_margins", None)
        return fields

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of the network's input."""
        return as_shape(self.size)

    @property
    def size_text(self) -> str:
        """The size as a user types it."""
        return sides_text(self.size)

    @property
    def geometry(self) -> tuple[Sides, Sides, str, bool, bool, bool]:
        """What `crop` depends on: members that agree on it share their pixels."""
        return (
            self.size,
            self.resize,
            self.interpolation,
            self.squash,
            self.grey,
            self.floor_margins,
        )

    def keeps(self, shape: tuple[int, ...]) -> bool:
        """Whether `crop` leaves a picture of this height and width as it is."""
        return shape == self.shape == as_shape(self.resize) and not self.grey

    def denormalise(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """The RGB values, from 0 to 255, that give these (..., 3) network inputs."""
        return (inputs * np.array(self.std, np.float32) + np.array(self.mean, np.float32)) * 255

    def crop(self, picture: Image.Image) -> Pixels:
        """(height, width, 3) pixels, equal to torchvision's `Resize` and `CenterCrop`."""
        width, height = picture.size
        high, wide = as_shape(self.resize)
        scale = min(width / wide, height / high)
        if not self.squash:
            if width * high <= height * wide:
                high = wide * height // width
            else:
                wide = high * width // height
        rows, columns = self.shape
        left, top = round((wide - columns) / 2), round((high - rows) / 2)
        if self.floor_margins:
            left, top = (wide - columns) // 2, (high - rows) // 2
        resample = Image.Resampling[self.interpolation.upper()]
        if self.grey:
            picture = picture.convert("L")
        if wide * high > 4 * MAX_SIDE**2:
            # A sliver of a picture would be enlarged to gigabytes only to be cropped away.
            box = (left * scale, top * scale, (left + columns) * scale, (top + rows) * scale)
            picture = picture.resize((columns, rows), resample, box)
        else:
            picture = picture.resize((wide, high), resample)
            picture = picture.crop((left, top, left + columns, top + rows))
        return np.asarray(picture.convert("RGB") if self.grey else picture)
