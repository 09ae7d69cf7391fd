"""A network's preprocessing settings, as users give them and as a run stores them."""

import numbers
import re
from typing import Annotated, Any, Self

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

from pipeline.runtime.transform import MAX_SIDE, Sides, Transform, as_shape, sides_text
from pipeline.settings import per_channel
from store.wording import option

Spread = Annotated[FiniteFloat, Field(gt=0)]
Level = Annotated[int, Field(ge=0, le=255)]

REQUIRED = ("size", "mean", "std")
"""The settings that have no safe default."""

DECODING = {"srgb": True, "strict_range": True}
"""The decoding settings of a new run."""

_ALWAYS_HASHED = ("interpolation", "squash", "grey")
"""The optional settings that are part of a member's digest even at their defaults."""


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


class Preprocess(BaseModel, Transform):
    """One member's preprocessing: a `Transform` that is validated, and stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    std: tuple[Spread, Spread, Spread]
    padding: tuple[Level, Level, Level] | None = None

    _three_channels = field_validator("mean", "std", mode="before")(per_channel)
    _sides = field_validator("size", "resize", mode="before")(parse_sides)

    @classmethod
    def of(cls, transform: Transform) -> Self:
        return cls.model_validate(vars(transform))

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
            if name in _ALWAYS_HASHED
            or getattr(self, name) != Preprocess.model_fields[name].default
        }
