"""Preprocessing for a network: resize, centre crop or pad, and the mean and std."""

from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .decoding import stored_values
from .framing import Framing
from .framing import Sides as Sides
from .framing import as_shape as as_shape

MAX_SIDE = 4096

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


def sides_text(sides: Sides) -> str:
    """Format a size as a user types it: 32 or 16x32."""
    return str(sides) if isinstance(sides, int) else f"{sides[0]}x{sides[1]}"


@dataclass(frozen=True)
class Transform:
    """The steps from an image to a network's input. `mean` and `std` are of pixels in [0, 1]."""

    size: Sides
    resize: Sides
    """The short side before the crop, or a height and a width that the picture must cover."""
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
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
    padding: tuple[int, int, int] | None = None
    """The colour around a resized picture that is smaller than `size`."""
    bgr: bool = False
    """The network takes blue, green, red. `mean` and `std` are then in that order too."""
    srgb: bool = False
    """Convert a picture that has a colour profile to sRGB, instead of ignoring the profile."""
    strict_range: bool = False
    """Raise, instead of guessing, if the pixel range of images with over 8 bits is unclear."""
    unknown: tuple[Literal["size", "mean", "std"], ...] = ()
    """Settings that were never given. They hold placeholders, so only tensors can be scored."""

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of the network's input."""
        return as_shape(self.size)

    @property
    def channels(self) -> int:
        """The number of channels of the network's input."""
        return 1 if self.grey else 3

    @property
    def size_text(self) -> str:
        """The size as a user types it."""
        return sides_text(self.size)

    @property
    def geometry(self) -> tuple[Any, ...]:
        """The settings that affect `crop`. Members with equal geometry share their pixels."""
        others = ("mean", "std", "strict_range", "unknown")
        return tuple(
            getattr(self, each.name) for each in fields(Transform) if each.name not in others
        )

    @property
    def framing(self) -> Framing:
        """The settings that decide which part of an image the network sees."""
        return Framing.of(vars(self))

    def keeps(self, shape: tuple[int, ...]) -> bool:
        """Whether `crop` leaves an sRGB picture of this height and width as it is."""
        return shape == self.shape == as_shape(self.resize) and not (self.grey or self.bgr)

    def as_rgb(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Reorder (..., 3) values from the network's channel order to RGB."""
        return pixels[..., ::-1] if self.bgr else pixels

    @property
    def scale_and_shift(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """For each channel, the factor and the offset that turn 8-bit pixels into inputs."""
        mean, std = np.array(self.mean), np.array(self.std)
        return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)

    def scaled(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        """Apply the mean and std to (N, H, W, 3) pixels. Floats are taken to be scaled already."""
        if pixels.dtype.kind == "f":
            return pixels
        # Repeated along a row, so that the arithmetic vectorises over more than three values.
        scale, shift = (np.tile(each, (pixels.shape[2], 1)) for each in self.scale_and_shift)
        return np.asarray(pixels * scale + shift)

    def normalise(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        """Convert (N, H, W, 3) pixels to (N, C, H, W) network inputs, stored channels-last."""
        inputs = np.ascontiguousarray(self.scaled(pixels)[..., : self.channels])
        return inputs.transpose(0, 3, 1, 2)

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
        framing, (rows, columns) = self.framing, self.shape
        high, wide = framing.resized(picture.height, picture.width)
        top, left = framing.margin(high - rows), framing.margin(wide - columns)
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
        steps = [
            self.srgb and "Convert to sRGB if the image has a colour profile.",
            self.grey and "Convert to grey.",
            self.bgr and "Reorder the channels to blue, green, red.",
            f"Resize {resize} with Pillow's {self.interpolation} filter, and crop the centre, "
            f"{height} px high and {width} px wide{margins}.",
            self.padding and f"Pad a smaller picture evenly with {list(self.padding)}.",
            f"Divide by 255, subtract {list(self.mean[: self.channels])} and divide by "
            f"{list(self.std[: self.channels])}.",
        ]
        return " ".join(step for step in steps if step)
