"""Images passed from Python: arrays, tensors, lists, datasets and loaders."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.data.formats.arrays import ArrayImages, FloatRangeError
from pipeline.data.formats.images import ImageBytes, ImageFiles
from pipeline.data.labels import labels_from_array
from pipeline.data.options import Options, parse_options
from pipeline.data.samples import (
    SpooledImages,
    as_numpy,
    is_array,
    is_encoded,
    is_image,
    label_array,
    samples_of,
)
from pipeline.data.selection import select_and_check
from pipeline.data.source import Source
from pipeline.runtime.pixel_range import PixelRange
from store.errors import UserError, unknown
from store.records import NO_LABEL
from store.stats.groups import with_group

_OPTIONS = ("range", "bits", "layout", "group", "part", "rows", "sample", "seed")
_KEYS = ("images", "labels", "classes", "groups", "metadata", "name", "originals", *_OPTIONS)


@dataclass(frozen=True, eq=False)
class MemorySpec:
    """In-memory images with their labels and options: the counterpart of a `SourceSpec`."""

    images: Any
    name: str
    options: Options
    labels: Any = None
    classes: Any = None
    groups: Any = None
    metadata: Any = None
    originals: bool = True
    """Whether to identify a torch dataset's samples by their images before its transform."""


def parse_in_memory(
    given: Any, name: str | None, layout: str | None, originals: bool = True
) -> MemorySpec:
    """Validate in-memory images and their options, without reading the images.

    A dict holds `images`, and optionally `labels` ("none" ignores a dataset's own), `classes` (the
    labels' names), `groups` (a key for each image), `metadata` (a table), `name`, `originals`
    ("none" if a dataset's transform turns its files into other images), and options of a SOURCE.
    """
    if _is_pair(given):
        given = {"images": given[0], "labels": given[1]}
    entries = dict(given) if isinstance(given, Mapping) else {"images": given}
    for key in entries:
        if key not in _KEYS:
            raise unknown("key of a dictionary of images:", str(key), _KEYS)
    images = entries.get("images")
    if is_encoded(images):
        images = [images]
    name = str(entries.get("name") or name or _default_name(images))
    if isinstance(images, str | os.PathLike):
        raise UserError(
            f"A dictionary describes images in memory. Give {os.fspath(images)!r} as a text "
            "with its options, as in 'photos::part=0-80%'."
        )
    if entries.get("originals", "none") != "none":
        raise UserError(f"originals takes only 'none', not {entries['originals']!r}.")
    readable = isinstance(images, Iterable | Image.Image) or hasattr(images, "__getitem__")
    if not readable or isinstance(images, Mapping | set) or hasattr(images, "iloc"):
        raise UserError(
            f"Images cannot be read from {name}, which is a {type(images).__name__}. Give a path, "
            "an array, a Pillow image, a list of these, or a torch Dataset or DataLoader."
        )
    entries.setdefault("layout", layout)
    texts = {key: _option_text(entries[key]) for key in _OPTIONS if entries.get(key) is not None}
    options, labels = parse_options(texts, name), entries.get("labels")
    if isinstance(labels, str) and labels == "none":
        options, labels = replace(options, labels="none"), None
    originals = originals and "originals" not in entries
    classes, groups, metadata = map(entries.get, ("classes", "groups", "metadata"))
    return MemorySpec(images, name, options, labels, classes, groups, metadata, originals)


def open_in_memory(
    given: MemorySpec, skip_unreadable: bool, default_range: PixelRange | None
) -> Source:
    """Read and check the images. An iterable is consumed."""
    options = given.options
    try:
        whole = _list_samples(
            given, options.range or (default_range and default_range.as_default())
        )
        _add_labels(whole, given)
        if given.groups is not None:
            _add_groups(whole, given)
            options = replace(options, together="groups")
        if given.metadata is not None:
            whole.metadata = _metadata_columns(given.metadata, len(whole), given.name)
        source = select_and_check(whole, given.name, given.name, options, skip_unreadable)
    except FloatRangeError as error:
        raise UserError(
            f"{error.cause}. If they are already normalised for the network, wrap them in a "
            "torch.utils.data.TensorDataset, with any labels. Else give uint8 pixels, or state the "
            "values of black and white, as in dict(images=..., range='0-4095')."
        ) from error
    except UserError as error:
        raise UserError(_with_python_remedies(str(error))) from error
    source.notes = tuple(map(_with_python_remedies, source.notes))
    source.warnings = tuple(map(_with_python_remedies, source.warnings))
    source.in_memory = True
    return source


def _option_text(value: Any) -> str:
    return "-".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _is_pair(given: Any) -> bool:
    """Whether `given` is (images, labels), and not two images or two samples."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        return False
    images, labels = given
    if is_array(images) and is_array(labels):
        one_hot = labels.ndim == 2 < images.ndim and len(labels) == len(images)
        return bool(labels.ndim == 1 or one_hot)
    if is_image(images) and not is_array(images):
        return False
    if isinstance(images, tuple) and _is_pair(images):
        return False
    if isinstance(images, str | os.PathLike | Mapping):
        return False
    if is_array(labels):
        return bool(labels.ndim <= 2)
    if labels is None or hasattr(labels, "iloc"):
        return True
    return isinstance(labels, list | tuple | range) and not any(map(_has_image, labels[:2]))


def _has_image(item: Any) -> bool:
    return is_image(item) or (isinstance(item, tuple) and any(map(is_image, item)))


def _default_name(images: Any) -> str:
    while hasattr(images, "dataset"):  # a loader or a subset
        images = images.dataset
    if is_array(images) or isinstance(images, list | tuple | Image.Image):
        return "images"
    root = getattr(images, "root", None)
    if type(images).__name__ in ("ImageFolder", "DatasetFolder") and root:
        return Path(root).name or "images"
    return type(images).__name__


def _with_python_remedies(message: str) -> str:
    """Rewrite each `::option=value` in a message as `dict(images=..., option=value)`."""

    def entry(match: re.Match[str]) -> str:
        value = match[2] if match[2].isdecimal() else repr(match[2] or ...)
        return f"dict(images=..., {match[1]}={value.replace('Ellipsis', '...')})"

    return re.sub(rf"::({'|'.join(_KEYS)})=([\w%-]*)", entry, message)


def _list_samples(given: MemorySpec, stated: PixelRange | None) -> Source:
    images, name, layout = given.images, given.name, given.options.layout
    if isinstance(images, Image.Image):
        images = [images]
    if is_array(images) and images.ndim == 1:  # of paths or of Pillow images
        images = images.tolist()
    if is_array(images):
        values = as_numpy(images)
        if layout is None and values.ndim in (2, 3):
            # Three axes that end in the colours are one image, as OpenCV and imageio give it.
            values = values[..., None] if values.ndim == 2 else values
            layout = "hwc" if values.shape[2] in (1, 3, 4) else None
            if given.labels is not None and np.shape(given.labels)[:1] == values.shape[:1]:
                layout = "nhw"
        return ArrayImages(values, name, layout, stated)
    if not isinstance(images, list | tuple):
        from pipeline.data.torch_datasets import open_dataset  # only this needs torch

        return open_dataset(images, name, layout, stated, given.originals)
    if images and all(isinstance(each, str | os.PathLike) for each in images):
        return ImageFiles(Path.cwd(), [os.fspath(each) for each in images], name, stated)
    if images and all(map(is_encoded, images)):
        return ImageBytes(images, name, stated)
    samples = (sample for item in images for sample in samples_of(item, name))
    return SpooledImages(samples, name, layout, stated, floats_are_inputs=False)


def _add_labels(whole: Source, given: MemorySpec) -> None:
    classes = None if given.classes is None else [str(each) for each in given.classes]
    if given.options.labels is not None:
        whole.labels = whole.classes = None
    elif given.labels is not None:
        values = label_array(given.labels)
        whole.labels, whole.classes = labels_from_array(values, len(whole), given.name, classes)
    elif classes is not None and whole.labels is not None:
        values = np.where(whole.labels == NO_LABEL, np.nan, whole.labels)
        whole.labels, whole.classes = labels_from_array(values, len(whole), given.name, classes)
    else:
        return
    whole.label_notes, whole.label_error = (), None


def _add_groups(whole: Source, given: MemorySpec) -> None:
    keys = [
        None if key in (None, "") or key != key else key
        for key in label_array(given.groups).tolist()
    ]
    if len(keys) != len(whole):
        raise UserError(
            f"{given.name} has {len(whole):,} images and {len(keys):,} groups. Give one for each."
        )
    whole.group_keys = keys
    whole.origins = [with_group(whole.origin(row), key) for row, key in enumerate(keys)]


def _metadata_columns(given: Any, images: int, name: str) -> dict[str, list[str]]:
    """The columns of a DataFrame or a dict as text, with '' for missing values."""
    import pandas as pd

    if not isinstance(given, Mapping | pd.DataFrame):
        raise UserError(f"The metadata of {name} must be a DataFrame, or a dict of columns.")
    found = {}
    for key, column in given.items():
        values = column.tolist() if hasattr(column, "tolist") else column
        if not isinstance(values, list | tuple | range) or len(values) != images:
            raise UserError(
                f"The metadata {key!r} of {name} must have a value for each of {images:,} images."
            )
        found[str(key)] = ["" if pd.isna(each) is True else str(each) for each in values]
    return found


# One dataset or several


class SeparateSources(list[str]):
    """The values of a repeated flag. Each is one dataset, even if all are single image files."""


def named_datasets(given: Any) -> list[tuple[str | None, Any]]:
    """Split an argument such as `ood=` into (name, dataset) pairs. Only a dict gives names."""
    if isinstance(given, Mapping) and not _is_one_dataset(given):
        return [(str(name), each) for name, each in given.items()]
    return [(None, each) for each in (given if _is_several(given) else [given])]


def _is_one_dataset(given: Mapping[Any, Any]) -> bool:
    """Whether a dict is like `{"images": array, "range": "0-1"}`, and not name -> dataset."""
    return "images" in given and any(
        (key in _KEYS and isinstance(value, str)) or not _may_be_dataset(value)
        for key, value in given.items()
        if key != "images"
    )


def _may_be_dataset(value: Any) -> bool:
    """Whether a value may be images, as opposed to an option or labels."""
    if is_array(value):
        return bool(value.ndim >= 3)
    if isinstance(value, Mapping):
        return "images" in value
    if isinstance(value, list | tuple):
        return bool(value) and (is_image(value[0]) or _is_collection(value[0]))
    return isinstance(value, str | os.PathLike) or is_image(value) or _is_collection(value)


def _is_collection(value: Any) -> bool:
    if isinstance(value, str | range) or hasattr(value, "iloc"):
        return False
    if is_array(value) or hasattr(value, "item"):
        return bool(getattr(value, "ndim", 2) >= 2)
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _is_several(given: Any) -> bool:
    """Whether a list or tuple holds several datasets, and not the samples of one."""
    if not isinstance(given, list | tuple) or _is_pair(given):
        return False
    if isinstance(given, SeparateSources) or not given:
        return True
    if all(isinstance(each, str | os.PathLike) for each in given):
        return len(given) == 1 or not all(map(_is_image_file, given))
    return not all(map(_is_sample, given))


def _is_image_file(text: str | os.PathLike[str]) -> bool:
    """Whether `text` is the path of an image, and not a NAME=SOURCE."""
    return is_image(text) and ("=" not in os.fspath(text) or os.path.lexists(text))


def _is_sample(item: Any) -> bool:
    """Whether `item` is a single image, alone or with its label."""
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
