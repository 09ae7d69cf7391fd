"""Frozen, validated settings, and their plain error messages."""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from store.errors import UserError, unknown

Model = TypeVar("Model", bound=BaseModel)


class Settings(BaseModel):
    """A group of settings. Each field is a TOML key, a flag and a keyword."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in cls.model_fields:
                raise unknown("setting", name, cls.model_fields)
        return validated(cls, values)


def validated(model: type[Model], values: Mapping[str, Any]) -> Model:
    """Validate values as a model, and turn pydantic's errors into one `UserError`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise UserError(" ".join(map(_message, error.errors()))) from error


def _message(error: Mapping[str, Any]) -> str:
    text = str(error["msg"]).removeprefix("Value error, ").rstrip(".")
    if not error["loc"]:
        return f"{text}."
    name = error["loc"][0]
    if error["type"] == "missing" and len(error["loc"]) == 1:
        return f"The setting {name!r} is missing."
    if error["type"] == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return str(unknown(name, str(error["input"]), choices))
    return f"The setting {name!r} cannot be {error['input']!r}: {text[0].lower()}{text[1:]}."


def with_underscores(table: Mapping[str, Any]) -> dict[str, Any]:
    """Respell keys such as `batch-size` as field names."""
    return {name.replace("-", "_"): value for name, value in table.items()}


def per_channel(value: Any) -> Any:
    """Parse "R,G,B" or a list into three values. A single value is repeated."""
    if isinstance(value, str):
        value = [part.strip() for part in value.strip("[]() ").split(",")]
    elif isinstance(value, int | float):
        value = [value]
    if isinstance(value, list | tuple) and len(value) not in (1, 3):
        raise ValueError("Give one number, or three as R,G,B with decimal points")
    return list(value) * 3 if isinstance(value, list | tuple) and len(value) == 1 else value
