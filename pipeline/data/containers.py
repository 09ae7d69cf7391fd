"""Telling several datasets in a list, a tuple or a dict from the samples of one."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.data.formats.items import is_array, is_image
from pipeline.data.in_memory import KEYS, is_pair
from pipeline.data.source_types import SeparateSources


def named_datasets(given: Any) -> list[tuple[str | None, Any]]:
    """Each dataset in what a user gave, with its name if that is a dict of names."""
    if isinstance(given, Mapping) and not _describes_one(given):
        return [(str(name), each) for name, each in given.items()]
    return [(None, each) for each in (given if _is_several(given) else [given])]


def _describes_one(given: Mapping[Any, Any]) -> bool:
    """Whether a dict is like `{"images": array, "range": "0-1"}`, and not one of names."""
    return "images" in given and any(
        (key in KEYS and isinstance(value, str)) or not _may_be_dataset(value)
        for key, value in given.items()
        if key != "images"
    )


def _may_be_dataset(value: Any) -> bool:
    """Whether it may be images, and is neither an option nor labels."""
    if is_array(value):
        return bool(value.ndim >= 3)
    if isinstance(value, Mapping):
        return "images" in value
    if isinstance(value, list | tuple):
        return bool(value) and (is_image(value[0]) or _has_parts(value[0]))
    return isinstance(value, str | os.PathLike) or is_image(value) or _has_parts(value)


def _has_parts(value: Any) -> bool:
    if isinstance(value, str | range) or hasattr(value, "iloc"):
        return False
    if is_array(value) or hasattr(value, "item"):
        return bool(getattr(value, "ndim", 2) >= 2)
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _is_several(given: Any) -> bool:
    if not isinstance(given, list | tuple) or is_pair(given):
        return False
    if isinstance(given, SeparateSources) or not given:
        return True
    if all(isinstance(each, str | os.PathLike) for each in given):
        return len(given) == 1 or not all(map(_is_image_file, given))
    return not all(map(_is_sample, given))


def _is_image_file(text: str | os.PathLike[str]) -> bool:
    """Whether it is a path to an image, and not a NAME=SOURCE."""
    return is_image(text) and ("=" not in os.fspath(text) or os.path.lexists(text))


def _is_sample(item: Any) -> bool:
    """Whether it is one image, alone or with its label."""
    if isinstance(item, Mapping):
        return is_image(item) or ("images" not in item and any(map(_is_one_image, item.values())))
    if isinstance(item, list | tuple):
        has_scalar = any(isinstance(each, int | str) and not is_image(each) for each in item)
        has_scalar = has_scalar or any(getattr(each, "ndim", None) == 0 for each in item)
        return has_scalar and any(map(_is_one_image, item))
    return _is_one_image(item)


def _is_one_image(value: Any) -> bool:
    if not is_array(value):
        return is_image(value)
    # Three axes with no colours at either end are a set of grey images.
    return bool(value.ndim == 2 or (value.ndim == 3 and {1, 3, 4} & set(value.shape[::2])))
