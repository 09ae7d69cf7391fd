"""From a picture to a network's input: resize, centre crop, normalise."""

from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator, model_validator

from pipeline.data.source import Pixels
from pipeline.settings import per_channel

MAX_SIDE = 4096

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Spread = Annotated[FiniteFloat, Field(gt=0)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


class Preprocess(BaseModel):
    """One member's preprocessing. `mean` and `std` refer to pixels scaled to [0, 1]."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: Side
    resize: Side
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    std: tuple[Spread, Spread, Spread]
    interpolation: Interpolation = "bilinear"
    squash: bool = False
    """Resize both sides to `resize`, instead of keeping the aspect ratio."""
    grey: bool = False
    """The network takes one channel: the picture's luma."""

    _three_channels = field_validator("mean", "std", mode="before")(per_channel)

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.resize < self.size:
            raise ValueError(f"resize ({self.resize}) must be at least size ({self.size})")
        return self

    @model_validator(mode="after")
    def _of_unit_pixels(self) -> Self:
        if max(map(abs, (*self.mean, *self.std))) > 2:
            raise ValueError("--mean and --std are for pixels from 0 to 1. Divide yours by 255")
        return self

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of the network's input."""
        return self.size, self.size

    @property
    def geometry(self) -> tuple[int, int, str, bool, bool]:
        """What `crop` depends on: members that agree on it share their pixels."""
        return self.size, self.resize, self.interpolation, self.squash, self.grey

    def crop(self, picture: Image.Image) -> Pixels:
        """(size, size, 3) pixels, equal to torchvision's `Resize` and `CenterCrop`."""
        width, height = picture.size
        short = min(width, height)
        wide, high = (
            (self.resize, self.resize)
            if self.squash
            else (self.resize * width // short, self.resize * height // short)
        )
        left, top = round((wide - self.size) / 2), round((high - self.size) / 2)
        resample = Image.Resampling[self.interpolation.upper()]
        if self.grey:
            picture = picture.convert("L")
        if wide * high > 4 * MAX_SIDE**2:
            # A sliver of a picture would be enlarged to gigabytes only to be cropped away.
            scale = short / self.resize
            box = (left * scale, top * scale, (left + self.size) * scale, (top + self.size) * scale)
            picture = picture.resize((self.size, self.size), resample, box)
        else:
            picture = picture.resize((wide, high), resample)
            picture = picture.crop((left, top, left + self.size, top + self.size))
        return np.asarray(picture.convert("RGB") if self.grey else picture)
