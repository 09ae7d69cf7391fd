"""Opening the images that a Python caller holds: arrays, lists, datasets and loaders."""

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
from pipeline.data.pixel_range import PixelRange
from pipeline.data.samples import (
    SpooledImages,
    as_numpy,
    is_array,
    is_encoded,
    is_image,
    label_array,
    samples_of,
)
from pipeline.data.selection import checked
from pipeline.data.source import Catalog, Source
from store.errors import UserError, unknown
from store.records import NO_LABEL
from store.stats.groups import with_group

_OPTIONS = ("range", "bits", "layout", "group", "part", "rows", "sample", "seed")
KEYS = ("images", "labels", "classes", "groups", "metadata", "name", "originals", *_OPTIONS)


@dataclass(frozen=True, eq=False)
class Given:
    """Images in memory, and what the caller said of them."""

    images: Any
    name: str
    options: Options
    labels: Any = None
    classes: Any = None
    groups: Any = None
    metadata: Any = None
    originals: bool = True
    """Whether a torch dataset's samples are known by their pictures before its transform."""


def describe(given: Any, name: str | None, layout: str | None, originals: bool = True) -> Given:
    """Check what can be checked without reading.

    A dictionary holds `images`, and may hold `labels` ("none" ignores a dataset's own), `classes`
    (the labels' names), `groups` (a key for each image), `metadata` (a table), `name`, `originals`
    ("none" where a dataset's transform makes other images of its files), and options of a SOURCE.
    """
    if is_pair(given):
        given = {"images": given[0], "labels": given[1]}
    told = dict(given) if isinstance(given, Mapping) else {"images": given}
    for key in told:
        if key not in KEYS:
            raise unknown("key of a dictionary of images:", str(key), KEYS)
    images = told.get("images")
    if is_encoded(images):
        images = [images]
    name = str(told.get("name") or name or _default_name(images))
    if isinstance(images, str | os.PathLike):
        raise UserError(
            f"A dictionary describes images in memory. Give {os.fspath(images)!r} as a text "
            "with its options, as in 'photos::part=0-80%'."
        )
    if told.get("originals", "none") != "none":
        raise UserError(f"originals takes only 'none', not {told['originals']!r}.")
    readable = isinstance(images, Iterable | Image.Image) or hasattr(images, "__getitem__")
    if not readable or isinstance(images, Mapping | set) or hasattr(images, "iloc"):
        raise UserError(
            f"Images cannot be read from {name}, which is a {type(images).__name__}. Give a path, "
            "an array, a Pillow image, a list of these, or a torch Dataset or DataLoader."
        )
    told.setdefault("layout", layout)
    texts = {key: _text(told[key]) for key in _OPTIONS if told.get(key) is not None}
    options, labels = parse_options(texts, name), told.get("labels")
    if isinstance(labels, str) and labels == "none":
        options, labels = replace(options, labels="none"), None
    originals = originals and "originals" not in told
    classes, groups, metadata = map(told.get, ("classes", "groups", "metadata"))
    return Given(images, name, options, labels, classes, groups, metadata, originals)


def _text(value: Any) -> str:
    return "-".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def is_pair(given: Any) -> bool:
    """Whether it is (images, labels), and not two images or two samples."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        return False
    images, labels = given
    if is_array(images) and is_array(labels):
        one_hot = labels.ndim == 2 < images.ndim and len(labels) == len(images)
        return bool(labels.ndim == 1 or one_hot)
    if is_image(images) and not is_array(images):
        return False
    if isinstance(images, tuple) and is_pair(images):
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


def open_given(given: Given, skip_unreadable: bool, default_range: PixelRange | None) -> Source:
    """Read the images, once."""
    options = given.options
    try:
        catalog = _catalog(given, options.range or (default_range and default_range.as_default()))
        _add_labels(catalog, given)
        if given.groups is not None:
            _add_groups(catalog, given)
            options = replace(options, together="groups")
        if given.metadata is not None:
            catalog.metadata = of_columns(given.metadata, len(catalog), given.name)
        source = checked(catalog, given.name, given.name, options, skip_unreadable)
    except FloatRangeError as error:
        raise UserError(
            f"{error.cause}. If they are already normalised for the network, wrap them in a "
            "torch.utils.data.TensorDataset, with any labels. Else give uint8 pixels, or state the "
            "values of black and white, as in dict(images=..., range='0-4095')."
        ) from error
    except UserError as error:
        raise UserError(in_python(str(error))) from error
    source.notes = tuple(map(in_python, source.notes))
    source.warnings = tuple(map(in_python, source.warnings))
    source.in_memory = True
    return source


def in_python(message: str) -> str:
    """A message whose remedies are options of a SOURCE, with each as a dictionary's entry."""

    def entry(match: re.Match[str]) -> str:
        value = match[2] if match[2].isdecimal() else repr(match[2] or ...)
        return f"dict(images=..., {match[1]}={value.replace('Ellipsis', '...')})"

    return re.sub(rf"::({'|'.join(KEYS)})=([\w%-]*)", entry, message)


def _catalog(given: Given, stated: PixelRange | None) -> Catalog:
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


def _add_labels(catalog: Catalog, given: Given) -> None:
    classes = None if given.classes is None else [str(each) for each in given.classes]
    if given.options.labels is not None:
        catalog.labels = catalog.classes = None
    elif given.labels is not None:
        values = label_array(given.labels)
        catalog.labels, catalog.classes = labels_from_array(
            values, len(catalog), given.name, classes
        )
    elif classes is not None and catalog.labels is not None:
        values = np.where(catalog.labels == NO_LABEL, np.nan, catalog.labels)
        catalog.labels, catalog.classes = labels_from_array(
            values, len(catalog), given.name, classes
        )
    else:
        return
    catalog.label_notes, catalog.label_error = (), None


def _add_groups(catalog: Catalog, given: Given) -> None:
    keys = [
        None if key in (None, "") or key != key else key
        for key in label_array(given.groups).tolist()
    ]
    if len(keys) != len(catalog):
        raise UserError(
            f"{given.name} has {len(catalog):,} images and {len(keys):,} groups. Give one for each."
        )
    catalog.group_keys = keys
    catalog.origins = [with_group(catalog.origin(row), key) for row, key in enumerate(keys)]


def of_columns(given: Any, images: int, name: str) -> dict[str, list[str]]:
    """The columns of a DataFrame or of a dict, as text. A missing value is empty."""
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


class SeparateSources(list[str]):
    """The values of a repeated flag. Each is a dataset, even where all are single image files."""
