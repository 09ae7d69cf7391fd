"""The geometry of preprocessing: which part of an image becomes a network's input."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

Shape = tuple[int, int]
"""A height and a width."""
Sides = int | Shape
"""The side of a square, or a height and a width."""
Span = tuple[float, float]
"""A start and a length, as shares of an image's side."""


def as_shape(sides: Sides) -> Shape:
    """A size as (height, width)."""
    return (sides, sides) if isinstance(sides, int) else sides


@dataclass(frozen=True)
class Framing:
    """A resize, and a centre crop or padding. The runtime's `Transform` describes the fields."""

    size: Sides
    resize: Sides
    squash: bool = False
    floor_margins: bool = False
    round_sides: bool = False
    letterbox: bool = False

    @classmethod
    def of(cls, preprocess: Mapping[str, Any]) -> Self:
        """Take the fields from a network's preprocessing settings."""
        return cls(**{e.name: preprocess[e.name] for e in fields(cls) if e.name in preprocess})

    def resized(self, height: int, width: int) -> Shape:
        """The height and the width of an image before the crop."""
        high, wide = as_shape(self.resize)
        if self.squash:
            return high, wide
        if self.letterbox or self.round_sides:
            ratio = (max if self.letterbox else min)(height / high, width / wide)
            return max(1, round(height / ratio)), max(1, round(width / ratio))
        if width * high <= height * wide:
            return wide * height // width, wide
        return high, high * width // height

    def margin(self, excess: int) -> int:
        """Where the crop starts along one side. Negative where the image is padded."""
        if excess < 0:
            return -(-excess // 2)
        return excess // 2 if self.floor_margins else round(excess / 2)

    def window(self, image: Shape) -> list[Span]:
        """The rows and the columns of an image that the input covers.

        >>> Framing(size=10, resize=10).window((100, 200))
        [(0.0, 1.0), (0.25, 0.5)]
        """
        sides = zip(self.resized(*image), as_shape(self.size), strict=True)
        return [(self.margin(whole - kept) / whole, kept / whole) for whole, kept in sides]
