"""Finding the image and the label in a dataset's item, or in a loader's batch."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.data.labels import LABEL_HEADINGS
from pipeline.data.source_types import IMAGE_SUFFIXES
from store.errors import UserError, listed

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs", "data")
_LABEL_KEYS = (*LABEL_HEADINGS, "targets", "y", "cls")


class Sample(NamedTuple):
    """One image and its label, each as the dataset gave it."""

    image: Any
    label: Any = None
    unused: tuple[str, ...] = ()
    """The other keys of a dictionary in which no label was found."""
    later: tuple[Any, ...] = ()
    """The fields after `label` of a longer tuple, of which one may be the true label."""


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array or a tensor, told without importing torch."""
    return isinstance(value, np.ndarray) or (hasattr(value, "detach") and hasattr(value, "ndim"))


def as_numpy(value: Any) -> NDArray[Any]:
    """An array, or a tensor on any device, as an array."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    if str(value.dtype) == "torch.bfloat16":
        value = value.float()
    return np.asarray(value.numpy(force=True))


def is_encoded(value: Any) -> bool:
    """Whether it is an image file's bytes, or an open file."""
    return isinstance(value, bytes | bytearray | memoryview) or (
        hasattr(value, "read") and hasattr(value, "close")
    )


def is_image(value: Any) -> bool:
    """Whether it may be an image: pixels, a file's bytes or a file's name."""
    if isinstance(value, str | os.PathLike):
        return PurePath(value).suffix.lower() in IMAGE_SUFFIXES
    if isinstance(value, Mapping):
        return set(value) == {"bytes", "path"}  # as Hugging Face leaves an image undecoded
    return (
        isinstance(value, Image.Image) or is_encoded(value) or (is_array(value) and value.ndim >= 2)
    )


def label_array(labels: Iterable[Any]) -> NDArray[Any]:
    """Labels of any Python, NumPy or torch type as one array. None is no label."""
    if is_array(labels) and (values := as_numpy(labels)).dtype != object:
        return values
    plain = [each.tolist() if hasattr(each, "tolist") else each for each in labels]
    gap = "" if any(isinstance(each, str) for each in plain) else np.nan
    try:
        return np.array([gap if each is None else each for each in plain])
    except ValueError:  # rows of several lengths, which `labels_from_array` refuses
        return np.full(len(plain), None)


def label_fields(fields: list[list[Any]], numbers: Sequence[Any]) -> list[list[Any]]:
    """Those of the items' fields that may be their labels, the likeliest first, and at least one.

    `numbers` are the samples' indices, which a dataset often gives beside the label.
    """
    if len(fields) == 1:
        return fields
    whole = [field for field in fields if all(map(_may_be_label, field))] or fields[:1]
    counting = (list(numbers), list(range(len(whole[0]))))
    likely = [field for field in whole if field not in counting] or whole[:1]
    # Labels repeat, and identifiers don't.
    return sorted(likely, key=lambda field: len(set(field)) == len(field))


def _may_be_label(value: Any) -> bool:
    return value.is_integer() if isinstance(value, float) else not is_image(value)


def samples_of(item: Any, where: str) -> Iterator[Sample]:
    """The sample that an item is, or those of an item that is a whole batch."""
    sample = _fields(item, where)
    if is_array(sample.image) and sample.image.ndim == 4:
        yield from _rows(sample, where)
    else:
        yield sample


def samples_of_batch(batch: Any, where: str, by_field: bool) -> Iterator[Sample]:
    """The samples of a batch. Unless it is known to be `by_field`, it may be a list of items."""
    if not by_field and isinstance(batch, list | tuple) and _holds_items(batch):
        for item in batch:
            yield from samples_of(item, where)
    elif batch is not None:
        yield from _rows(_fields(batch, where), where, by_field)


def _holds_items(batch: list[Any] | tuple[Any, ...]) -> bool:
    if all(isinstance(each, list | tuple) for each in batch):
        # Each item has an image. Of the fields (images, labels), only one does.
        return all(any(map(is_image, each)) for each in batch)
    if all(map(is_array, batch)):
        return {each.ndim for each in batch} in ({2}, {3})
    return all(
        isinstance(each, Mapping) or (is_image(each) and not is_array(each)) for each in batch
    )


def _holds_images(field: Any) -> bool:
    return is_image(field[0] if isinstance(field, list | tuple) and field else field)


def _is_name(field: Any) -> bool:
    """Whether a field holds file names, which stand for images only if nothing holds pixels."""
    first = field[0] if isinstance(field, list | tuple) and field else field
    return isinstance(first, str | os.PathLike)


def _fields(item: Any, where: str) -> Sample:
    if is_image(item) or isinstance(item, str | os.PathLike):
        return Sample(item)
    if isinstance(item, Mapping):
        return _named_fields({str(key).lower(): value for key, value in item.items()}, where)
    if hasattr(item, "_asdict"):
        item = tuple(item)
    if isinstance(item, list | tuple) and any(map(_holds_images, item)):
        places = [place for place, field in enumerate(item) if _holds_images(field)]
        place = min(places, key=lambda place: _is_name(item[place]))
        if len(item) == 2 and all(map(is_array, item)) and item[0].ndim == 2 < item[1].ndim:
            place = 1  # a batch whose one-hot labels come first
        others = [field for other, field in enumerate(item) if other != place]
        labels = [field for field in others if not (_is_name(field) and _holds_images(field))]
        label, *later = [_label_in(field) for field in labels or others[:1]] or [None]
        return Sample(item[place], label, later=tuple(later))
    if hasattr(item, "__dict__") and not is_array(item) and vars(item):
        return _fields(vars(item), where)  # such as a dataclass
    raise UserError(
        f"{where} gives a {type(item).__name__} with no image in it. Give images of two or three "
        "axes, (image, label) pairs, or dictionaries with the keys 'image' and 'label'."
    )


def _label_in(field: Any) -> Any:
    if isinstance(field, Mapping):
        return next((field[key] for key in _LABEL_KEYS if key in field), field)
    return field


def _named_fields(item: dict[str, Any], where: str) -> Sample:
    images = [key for key, value in item.items() if _holds_images(value)]
    best = [key for key in images if not _is_name(item[key])] or images
    key = next((key for key in _IMAGE_KEYS if key in best), None)
    if key is None and len(best) != 1:
        raise UserError(
            f"Cannot tell which entry of {where} is the image: {listed(item, 20)}. Name it 'image'."
        )
    key = key or best[0]
    label = next((name for name in _LABEL_KEYS if name in item), None)
    if label is None:
        return Sample(item[key], None, tuple(name for name in item if name not in images))
    return Sample(item[key], item[label])


def _rows(batch: Sample, where: str, by_field: bool = False) -> Iterator[Sample]:
    images = as_numpy(batch.image) if is_array(batch.image) else batch.image
    columns = [_column(field, len(images), by_field) for field in (batch.label, *batch.later)]
    found = [each for each in columns if each is not None]
    if not found:
        raise UserError(
            f"A batch of {where} has {len(images)} images, but not as many labels. Give batches "
            "as (images, labels)."
        )
    for image, label, *later in zip(images, *found, strict=True):
        yield Sample(image, label, batch.unused, tuple(later))


def _column(field: Any, count: int, by_field: bool) -> Any:
    """A batch's field with a value for each of its images, or None if it has no such values."""
    values = as_numpy(field) if is_array(field) else field
    if values is None or isinstance(values, Mapping):
        return [values] * count
    if by_field and isinstance(values, list) and values and is_array(values[0]):
        values = label_array(values).T  # torch collates a label that is a list by position
    is_sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    return values if is_sized and len(values) == count else None
