"""Images stored in one array: .npy, .npz and IDX files."""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.data.array_files import map_idx, map_npy, map_npz, npz_keys
from pipeline.data.formats import Format
from pipeline.data.labels import group_column, group_keys, labels_from_array, texts_of
from pipeline.data.options import Options
from pipeline.data.source import Indices, Pixels, Source
from pipeline.runtime.limits import MAX_LABEL_BYTES, MAX_PIXELS, MAX_SAMPLES, MIB
from pipeline.runtime.pixel_range import (
    BYTE,
    Extent,
    NoRangeError,
    PixelRange,
    is_8_bit,
    measure,
    to_uint8,
)
from store.errors import UserError, comma_list, unknown

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_CLASS_KEYS = ("classes", "class_names")
_CHUNK_VALUES = 4 * MIB
_RANGE_REMEDY = (
    "Save the images before normalisation, as uint8, or state the values of black and white, as "
    "in ::range=0-4095."
)


class FloatRangeError(UserError):
    """Float values fit no pixel range, typically because they are already normalised."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. {_RANGE_REMEDY}")
        self.cause = cause


class ArrayImages(Source):
    """The images of an array, converted to 8-bit RGB one batch at a time."""

    def __init__(
        self,
        values: NDArray[Any],
        where: Path | str,
        layout: str | None = None,
        stated: PixelRange | None = None,
    ) -> None:
        self._name = where.name if isinstance(where, Path) else where
        self._values = as_nhwc(values, layout, str(where))
        self._rows = max(1, _CHUNK_VALUES // math.prod(self._values.shape[1:]))
        if not is_8_bit(values.dtype):
            # The whole array decides the range, so that every part of it is scaled alike.
            self.extent = measure_array(values.dtype, self._chunks(), stated, where)
        self._range = self.extent.read_as if self.extent else BYTE
        if self._values.shape[3] == 4:
            for chunk in self._chunks():
                check_opaque(chunk, self._range, where)
            self._values = self._values[..., :3]

    def __len__(self) -> int:
        return len(self._values)

    def origin(self, index: int) -> str:
        return f"{self._name}[{index}]"

    def array(self, indices: Indices) -> Pixels:
        pixels = to_uint8(self._values[indices], self._range)
        return pixels.repeat(3, axis=3) if pixels.shape[3] == 1 else np.ascontiguousarray(pixels)

    def pictures(self, indices: Indices) -> Iterator[Image.Image]:
        for pixels in self._batches(indices):
            yield from map(Image.fromarray, pixels)

    def digest(self, indices: Indices) -> str:
        digest = hashlib.sha1(str(self._values.shape[1:3]).encode(), usedforsecurity=False)
        for pixels in self._batches(indices):
            digest.update(pixels.data)
        return digest.hexdigest()

    def _batches(self, indices: Indices) -> Iterator[Pixels]:
        for start in range(0, len(indices), self._rows):
            yield self.array(indices[start : start + self._rows])

    def _chunks(self) -> Iterator[NDArray[Any]]:
        for start in range(0, len(self), self._rows):
            yield self._values[start : start + self._rows]


def as_nhwc(values: NDArray[Any], layout: str | None, where: str) -> NDArray[Any]:
    """View images as (N, H, W, C). Without a `layout`, the shape must fit exactly one."""
    shape = values.shape
    if values.ndim not in (3, 4) or not all(shape):
        raise UserError(
            f"{where} has the shape {shape}, which is not a set of images. Save it as "
            "(N, height, width, channels), (N, channels, height, width) or (N, height, width)."
        )
    layout = layout or _only_layout(shape, where)
    if len(layout) != values.ndim or ("c" in layout and shape[layout.index("c")] not in (1, 3, 4)):
        raise UserError(
            f"{where} has the shape {shape}, which does not fit the layout {layout} with 1, 3 or "
            "4 channels. Check the array, and ::layout=."
        )
    for axis in "nc":
        if axis not in layout:
            values, layout = values[..., None], layout + axis
    values = values.transpose([layout.index(axis) for axis in "nhwc"])
    if len(values) > MAX_SAMPLES or values.shape[1] * values.shape[2] > MAX_PIXELS:
        raise UserError(
            f"{where} has the shape {shape}, past the limit of {MAX_SAMPLES:,} samples or "
            f"{MAX_PIXELS:,} pixels an image. Split it, or shrink the images."
        )
    return values


def measure_array(
    dtype: np.dtype[Any], chunks: Iterable[NDArray[Any]], stated: PixelRange | None, where: object
) -> Extent:
    """Like `pixel_range.measure`, but raises a `UserError` with a remedy."""
    try:
        return measure(dtype, chunks, stated)
    except ValueError as error:
        if dtype.kind == "f" and isinstance(error, NoRangeError):
            raise FloatRangeError(f"{where} {error}") from error
        raise UserError(f"{where} {error}. {_RANGE_REMEDY}") from error


def check_opaque(values: NDArray[Any], pixel_range: PixelRange, where: object) -> None:
    """Raise unless the fourth channel is fully opaque alpha."""
    if to_uint8(values[..., 3], pixel_range).min() < 255:
        raise UserError(f"{where} has a fourth channel that is not opaque alpha. Save only RGB.")


def _only_layout(shape: tuple[int, ...], where: str) -> str:
    if len(shape) == 4:
        channels = {"nhwc": shape[3], "nchw": shape[1]}
        fits = [name for name, count in channels.items() if count in (1, 3)]
        fits = fits or [name for name, count in channels.items() if count == 4] or ["nhwc"]
    else:
        possible = {"nhw": True, "hwc": shape[2] in (1, 3), "chw": shape[0] == 3}
        fits = [name for name, does in possible.items() if does]
    if len(fits) > 1:
        raise UserError(
            f"{where} has the shape {shape}, which can be read in several ways. "
            f"Add {' or '.join(f'::layout={name}' for name in fits)}."
        )
    return fits[0]


# Array files


def open_idx(path: Path, options: Options) -> Source:
    """Open an IDX file, with labels from a sibling file that is named as in MNIST."""
    values = map_idx(path)
    layout = options.layout or ("nhw" if values.ndim == 3 else None)
    source = ArrayImages(values, path, layout, options.range)
    plain = path.name.removesuffix(".gz")
    if options.labels is None and "images" in plain:
        name = re.sub(r"idx\d", "idx1", plain.replace("images", "labels"))
        for sibling in (path.with_name(name), path.with_name(f"{name}.gz")):
            if sibling.is_file():
                labels = map_idx(sibling, MAX_LABEL_BYTES)
                source.labels, _ = labels_from_array(labels, len(source), str(sibling))
                break
    return source


def _open_npy(path: Path, options: Options) -> Source:
    """The images of an .npy file."""
    return ArrayImages(map_npy(path), path, options.layout, options.range)


def _open_npz(path: Path, options: Options) -> Source:
    """Open an .npz archive, with its labels, class names and groups."""
    keys = npz_keys(path)
    key = options.key or _first_key(keys, _IMAGE_KEYS) or (keys[0] if len(keys) == 1 else None)
    if key is None:
        raise UserError(
            f"{path} has no array named 'images'; it holds: {comma_list(keys, 20) or 'nothing'}. "
            "Choose one with ::key=NAME."
        )
    if key not in keys:
        raise unknown(f"array of {path}:", key, keys)
    label_key = None if options.labels is not None else _first_key(keys, _label_keys(key))
    labels = map_npz(path, label_key, MAX_LABEL_BYTES) if label_key else None
    values = map_npz(path, key)
    one_label_each = values.ndim == 3 and labels is not None and labels.shape == values.shape[:1]
    source = ArrayImages(
        values, path, options.layout or ("nhw" if one_label_each else None), options.range
    )
    if labels is not None:
        class_key = _first_key(keys, _CLASS_KEYS)
        names = map_npz(path, class_key, MIB * 16) if class_key else None
        source.labels, source.classes = labels_from_array(
            labels, len(source), str(path), None if names is None else texts_of(names)
        )
    elif options.labels is None and (others := [each for each in keys if _is_label_key(each, key)]):
        source.label_notes = (
            f"{path} is read without labels, since no array is named 'labels'. They may be in: "
            f"{comma_list(others)}. Save them under that name, or add ::labels=none.",
        )
    if grouping := group_column([each for each in keys if each != key], options.together, path):
        groups = map_npz(path, grouping, MAX_LABEL_BYTES)
        if groups.size == len(source):
            source.group_column, source.group_keys = grouping, group_keys(texts_of(groups))
    return source


def _is_label_key(name: str, image_key: str) -> bool:
    """Whether an array's name suggests the labels of the only array of images."""
    looks_like_labels = re.search("label|target|categor|^(gt|ys?|arr_1)$", name.lower())
    return bool(looks_like_labels) and image_key.lower() in (*_IMAGE_KEYS, "arr_0")


def _label_keys(key: str) -> tuple[str, ...]:
    """Likely names for the labels of the array `key`, such as `y_test` for `x_test`."""
    if key.lower() in _IMAGE_KEYS:
        return _LABEL_KEYS
    word = re.compile(rf"(?<![a-z])({'|'.join(_IMAGE_KEYS)})(?![a-z])")
    if not word.search(key.lower()):
        return _LABEL_KEYS
    return tuple(word.sub(label, key.lower(), count=1) for label in _LABEL_KEYS)


def _first_key(keys: list[str], wanted: tuple[str, ...]) -> str | None:
    return next((key for name in wanted for key in keys if key.lower() == name), None)


NPY = Format("an .npy array", _open_npy, (".npy",), options=("layout",))


NPZ = Format("an .npz archive", _open_npz, (".npz",), options=("layout", "key"))


IDX = Format(
    "an IDX file", open_idx, name_pattern=r"[-._](idx\d?|ubyte)(\.gz)?$", options=("layout",)
)
