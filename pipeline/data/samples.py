"""Samples from Python iterables: finding each item's image and label, and buffering them.

An iterable can be read only once and in order, so `SpooledImages` copies its images to a temporary
file. That gives random access without holding them in memory.
"""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.data.array_files import check_room, spool
from pipeline.data.formats.arrays import as_nhwc, check_opaque, measure_array
from pipeline.data.labels import LABEL_HEADINGS, labels_from_array
from pipeline.data.normalisation import pixel_levels
from pipeline.data.source import Channel, FixedInputs, Indices, Pixels, Shape, Source
from pipeline.runtime.decoding import (
    IMAGE_SUFFIXES,
    UnreadableError,
    as_rgb,
    stored_values,
    with_stored_values,
)
from pipeline.runtime.limits import MAX_IMAGE_BYTES, SMALL_BYTES
from pipeline.runtime.pixel_range import (
    BYTE,
    Extent,
    PixelRange,
    combine_extents,
    is_8_bit,
    to_uint8,
)
from store.db.originals import pixel_digest
from store.errors import UserError, comma_list

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "input", "inputs", "data")
_LABEL_KEYS = (*LABEL_HEADINGS, "targets", "y", "cls")
_SAMPLED_PIXELS = 1 << 19
"""How many pixels of float tensors are sampled to infer their normalisation."""


class Sample(NamedTuple):
    """One image and its label, in the types that the dataset returned."""

    image: Any
    label: Any = None
    unused: tuple[str, ...] = ()
    """The other keys of a dict item that has no label."""
    later: tuple[Any, ...] = ()
    """The remaining fields of a longer tuple. One of them may be the real label."""


def samples_of(item: Any, where: str) -> Iterator[Sample]:
    """Yield the sample in a dataset's item, or several if the item is a whole batch."""
    sample = _parse_item(item, where)
    if is_array(sample.image) and sample.image.ndim == 4:
        yield from _split_batch(sample, where)
    else:
        yield sample


def samples_of_batch(batch: Any, where: str, by_field: bool) -> Iterator[Sample]:
    """Yield the samples of a loader's batch. Unless `by_field`, it may be a list of items."""
    if not by_field and isinstance(batch, list | tuple) and _is_list_of_items(batch):
        for item in batch:
            yield from samples_of(item, where)
    elif batch is not None:
        yield from _split_batch(_parse_item(batch, where), where, by_field)


def is_array(value: Any) -> bool:
    """Whether `value` is a NumPy array or a tensor. It does not import torch."""
    return isinstance(value, np.ndarray) or (hasattr(value, "detach") and hasattr(value, "ndim"))


def as_numpy(value: Any) -> NDArray[Any]:
    """Convert an array, or a tensor on any device, to a NumPy array."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    if str(value.dtype) == "torch.bfloat16":
        value = value.float()
    return np.asarray(value.numpy(force=True))


def is_encoded(value: Any) -> bool:
    """Whether `value` is the bytes of a file, or an open file."""
    return isinstance(value, bytes | bytearray | memoryview) or (
        hasattr(value, "read") and hasattr(value, "close")
    )


def is_image(value: Any) -> bool:
    """Whether `value` may be an image: pixels, a file's bytes or an image's path."""
    if isinstance(value, str | os.PathLike):
        return PurePath(value).suffix.lower() in IMAGE_SUFFIXES
    if isinstance(value, Mapping):
        return set(value) == {"bytes", "path"}  # as Hugging Face leaves an image undecoded
    return (
        isinstance(value, Image.Image) or is_encoded(value) or (is_array(value) and value.ndim >= 2)
    )


def label_array(labels: Iterable[Any]) -> NDArray[Any]:
    """Convert labels of any Python, NumPy or torch type to one array. None means no label."""
    if is_array(labels) and (values := as_numpy(labels)).dtype != object:
        return values
    plain = [each.tolist() if hasattr(each, "tolist") else each for each in labels]
    gap = "" if any(isinstance(each, str) for each in plain) else np.nan
    try:
        return np.array([gap if each is None else each for each in plain])
    except ValueError:  # rows of several lengths, which `labels_from_array` refuses
        return np.full(len(plain), None)


# Parsing items and batches


def _label_fields(fields: list[list[Any]], numbers: Sequence[Any]) -> list[list[Any]]:
    """The item fields that may be the label, most likely first. At least one is returned.

    `numbers` are the samples' indices, which datasets often return with the label.
    """
    if len(fields) == 1:
        return fields
    whole = [field for field in fields if all(map(_may_be_label, field))] or fields[:1]
    counting = (list(numbers), list(range(len(whole[0]))))
    likely = [field for field in whole if field not in counting] or whole[:1]
    # Put fields with repeated values first: a field of unique values is probably an ID.
    return sorted(likely, key=lambda field: len(set(field)) == len(field))


def _may_be_label(value: Any) -> bool:
    return value.is_integer() if isinstance(value, float) else not is_image(value)


def _is_list_of_items(batch: list[Any] | tuple[Any, ...]) -> bool:
    if all(isinstance(each, list | tuple) for each in batch):
        # In a list of items, every entry holds an image. In (images, labels), only one does.
        return all(any(map(is_image, each)) for each in batch)
    if all(map(is_array, batch)):
        return {each.ndim for each in batch} in ({2}, {3})
    return all(
        isinstance(each, Mapping) or (is_image(each) and not is_array(each)) for each in batch
    )


def _holds_images(field: Any) -> bool:
    return is_image(field[0] if isinstance(field, list | tuple) and field else field)


def _is_file_name(field: Any) -> bool:
    """Whether a field holds file names. They are used as images only if no field has pixels."""
    first = field[0] if isinstance(field, list | tuple) and field else field
    return isinstance(first, str | os.PathLike)


def _parse_item(item: Any, where: str) -> Sample:
    if is_image(item) or isinstance(item, str | os.PathLike):
        return Sample(item)
    if isinstance(item, Mapping):
        return _parse_dict({str(key).lower(): value for key, value in item.items()}, where)
    if hasattr(item, "_asdict"):
        item = tuple(item)
    if isinstance(item, list | tuple) and any(map(_holds_images, item)):
        places = [place for place, field in enumerate(item) if _holds_images(field)]
        place = min(places, key=lambda place: _is_file_name(item[place]))
        if len(item) == 2 and all(map(is_array, item)) and item[0].ndim == 2 < item[1].ndim:
            place = 1  # a batch whose one-hot labels come first
        others = [field for other, field in enumerate(item) if other != place]
        labels = [field for field in others if not (_is_file_name(field) and _holds_images(field))]
        label, *later = [_label_in(field) for field in labels or others[:1]] or [None]
        return Sample(item[place], label, later=tuple(later))
    if hasattr(item, "__dict__") and not is_array(item) and vars(item):
        return _parse_item(vars(item), where)  # such as a dataclass
    raise UserError(
        f"{where} gives a {type(item).__name__} with no image in it. Give images of two or three "
        "axes, (image, label) pairs, or dictionaries with the keys 'image' and 'label'."
    )


def _label_in(field: Any) -> Any:
    if isinstance(field, Mapping):
        return next((field[key] for key in _LABEL_KEYS if key in field), field)
    return field


def _parse_dict(item: dict[str, Any], where: str) -> Sample:
    images = [key for key, value in item.items() if _holds_images(value)]
    best = [key for key in images if not _is_file_name(item[key])] or images
    key = next((key for key in _IMAGE_KEYS if key in best), None)
    if key is None and len(best) != 1:
        raise UserError(
            f"Cannot tell which entry of {where} is the image: {comma_list(item, 20)}. Name it "
            "'image'."
        )
    key = key or best[0]
    label = next((name for name in _LABEL_KEYS if name in item), None)
    if label is None:
        return Sample(item[key], None, tuple(name for name in item if name not in images))
    return Sample(item[key], item[label])


def _split_batch(batch: Sample, where: str, by_field: bool = False) -> Iterator[Sample]:
    images = as_numpy(batch.image) if is_array(batch.image) else batch.image
    columns = [_batch_field(field, len(images), by_field) for field in (batch.label, *batch.later)]
    found = [each for each in columns if each is not None]
    if not found:
        raise UserError(
            f"A batch of {where} has {len(images)} images, but not as many labels. Give batches "
            "as (images, labels)."
        )
    for image, label, *later in zip(images, *found, strict=True):
        yield Sample(image, label, batch.unused, tuple(later))


def _batch_field(field: Any, count: int, by_field: bool) -> Any:
    """A batch's field as one value for each image, or None if it has another length."""
    values = as_numpy(field) if is_array(field) else field
    if values is None or isinstance(values, Mapping):
        return [values] * count
    if by_field and isinstance(values, list) and values and is_array(values[0]):
        values = label_array(values).T  # torch collates a label that is a list by position
    is_sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    return values if is_sized and len(values) == count else None


# Buffering


class _Record(NamedTuple):
    """The position and layout of one image in the temporary file."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    digest: int
    labels: tuple[Any, ...]
    """The item's fields that may be its label."""
    fault: str = ""
    has_profile: bool = False
    """Whether the stored values are followed by a copy converted to sRGB."""


class SpooledImages(Source):
    """Samples of any size and dtype, read once from an iterable into a temporary file."""

    def __init__(
        self,
        samples: Iterable[Sample],
        name: str,
        layout: str | None,
        stated: PixelRange | None,
        floats_are_inputs: bool,
        numbers: Sequence[Any] = (),
    ) -> None:
        self.numbers = numbers
        """Each sample's index in its dataset, where that is known."""
        self._name, self._layout, self._stated = name, layout, stated
        self._floats_are_inputs = floats_are_inputs
        self._records: list[_Record] = []
        self._extents: list[Extent] = []
        self._unused: tuple[str, ...] = ()
        self._bytes = spool(self._write_records(samples), name)
        if not self._records:
            raise UserError(f"{name} has no images. If it is an iterator, it may be used up.")
        self._ranges: dict[np.dtype[Any], PixelRange] = {}
        dtypes = {each.dtype for each in self._records if not each.fault}
        if floats_are_inputs and any(dtype.kind == "f" for dtype in dtypes):
            self.fixed_inputs = self._describe_inputs()
        else:
            self._find_ranges(dtypes)
        self._read_labels()

    def __len__(self) -> int:
        return len(self._records)

    @property
    def digests(self) -> list[int]:
        """A hash of each sample's values."""
        return [each.digest for each in self._records]

    def digest_of(self, sample: Sample) -> int:
        """The hash that a sample would have among `digests`."""
        try:
            return pixel_digest(self._to_arrays(sample.image)[0])
        except UnreadableError:
            return 0

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these samples, in this order."""
        self._records = [self._records[row] for row in rows]
        self._read_labels()

    def origin(self, index: int) -> str:
        return f"{self._name}[{self.numbers[index] if index < len(self.numbers) else index}]"

    def check(self, indices: Indices, decode: bool) -> dict[int, str]:
        return {row: fault for row in indices.tolist() if (fault := self._records[row].fault)}

    def digest(self, indices: Indices) -> str:
        # As for an array, so that the same images have one fingerprint in both forms.
        digest, shape = hashlib.sha1(usedforsecurity=False), None
        if self.original is not None:  # the per-sample digests depend on the originals
            digest.update(b"originals")
        for row in indices.tolist():
            values = self._values(row) if self.fixed_inputs else self._pixels(row)
            if values.shape != shape:
                shape = values.shape
                digest.update(str(shape[:2]).encode())
            digest.update(values.data)
            if self._records[row].has_profile:
                digest.update(self._values(row, in_srgb=True).data)
        return digest.hexdigest()

    def pictures(self, indices: Indices) -> Iterator[Image.Image]:
        for row in indices.tolist():
            picture = Image.fromarray(self._pixels(row))
            if self._records[row].has_profile:
                picture = with_stored_values(Image.fromarray(self._values(row, True)), picture)
            yield picture

    def array(self, indices: Indices) -> Pixels | None:
        records = [self._records[row] for row in indices.tolist()]
        if len({e.shape[:2] for e in records}) != 1 or any(e.has_profile for e in records):
            return None
        return np.stack([self._pixels(row) for row in indices.tolist()])

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        if self.fixed_inputs is None:
            return None
        values = np.stack([self._values(row) for row in indices.tolist()])
        return values.repeat(3, axis=3) if values.shape[3] == 1 else values

    def _values(self, row: int, in_srgb: bool = False) -> NDArray[Any]:
        record = self._records[row]
        start = record.start + (math.prod(record.shape) if in_srgb else 0)
        return np.ndarray(record.shape, record.dtype, self._bytes.data, start)

    def _pixels(self, row: int) -> Pixels:
        values = self._values(row)
        pixels = to_uint8(values[..., :3], self._ranges.get(values.dtype, BYTE))
        return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels)

    def _write_records(self, samples: Iterable[Sample]) -> Iterator[bytes]:
        end = checked = 0
        for sample in samples:
            labels, self._unused = (
                tuple(map(_plain_label, (sample.label, *sample.later))),
                sample.unused,
            )
            try:
                values, *converted = self._to_arrays(sample.image)
            except UnreadableError as error:
                self._records.append(_Record(end, (), np.dtype("u1"), 0, labels, str(error)))
                continue
            record = _Record(end, values.shape, values.dtype, pixel_digest(values), labels)
            self._records.append(record._replace(has_profile=bool(converted)))
            end += values.nbytes * (1 + len(converted))
            if end > checked + SMALL_BYTES:
                remedy = "Give a subset of it, or its files as a SOURCE."
                check_room(self._name, end, end + SMALL_BYTES, remedy, written=end)
                checked = end
            yield from (each.tobytes() for each in (values, *converted))

    def _to_arrays(self, image: Any) -> list[NDArray[Any]]:
        """An image as an (H, W, C) array, plus an sRGB one if it has another colour profile."""
        if isinstance(image, UnreadableError):
            raise image
        if isinstance(image, Mapping):
            image = image["bytes"] or image["path"]
        if isinstance(image, str | os.PathLike):
            image = _file_bytes(Path(image))
        if isinstance(image, Image.Image | bytes):
            picture, extent = as_rgb(image, self._stated)
            if extent is not None:
                self._extents.append(extent)
            stored = stored_values(picture)
            return [np.asarray(e) for e in ([stored] if stored is picture else [stored, picture])]
        where = self.origin(len(self._records))
        if not is_array(image) or image.ndim not in (2, 3):
            found = f"of shape {tuple(image.shape)}" if is_array(image) else type(image).__name__
            raise UserError(f"{where} ({found}) is not one image. Give one of two or three axes.")
        values = as_numpy(image)
        if self._floats_are_inputs and values.dtype.kind == "f":
            values = values.astype(np.float32, copy=False)
        if values.ndim == 2:
            values, layout = values[..., None], "hwc"
        elif self._layout:
            layout = self._layout.removeprefix("n")
        else:
            first, last = values.shape[0], values.shape[2]
            layout = "chw" if first in (1, 3) or last not in (1, 3, 4) else "hwc"
        return [np.ascontiguousarray(as_nhwc(values, layout, where)[0])]

    def _readable(self) -> Iterator[NDArray[Any]]:
        return (self._values(row) for row, each in enumerate(self._records) if not each.fault)

    def _describe_inputs(self) -> FixedInputs:
        forms = sorted({(each.shape, each.dtype.name) for each in self._records if not each.fault})
        height, width, channels = forms[0][0]
        if len(forms) > 1 or channels == 4:
            found = comma_list(f"{dtype} {shape}" for shape, dtype in forms)
            raise UserError(
                f"The float tensors of {self._name} go to the network unchanged, so all "
                f"need one size and 1 or 3 channels. It has: {found}."
            )
        rows = [row for row, record in enumerate(self._records) if not record.fault]
        lows, highs = np.full(width * channels, math.inf), np.full(width * channels, -math.inf)
        for row in rows:
            lines = self._values(row).reshape(height, -1)
            lows, highs = np.minimum(lows, lines.min(0)), np.maximum(highs, lines.max(0))
            if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
                raise UserError(f"{self.origin(row)} holds NaN or infinite values. Replace them.")
        step = max(1, len(rows) * height * width // _SAMPLED_PIXELS)
        some = np.stack([self._values(row) for row in rows[::step]])
        by_channel = [
            Channel(
                float(lows[n::channels].min()),
                float(highs[n::channels].max()),
                pixel_levels(some[..., n]),
            )
            for n in range(channels)
        ]
        fixed = FixedInputs((height, width), tuple(by_channel))
        # This range is used only for thumbnails and previews.
        white = fixed.high if fixed.high > fixed.low else fixed.low + 1
        self._ranges[np.dtype(np.float32)] = PixelRange(fixed.low, white)
        return fixed

    def _find_ranges(self, dtypes: set[np.dtype[Any]]) -> None:
        for dtype in sorted((each for each in dtypes if not is_8_bit(each)), key=str):
            chunks = (values[None] for values in self._readable() if values.dtype == dtype)
            extent = measure_array(dtype, chunks, self._stated, self._name)
            self._ranges[dtype] = extent.read_as
            self._extents.append(extent)
        self.extent = combine_extents(self._extents)
        for values in self._readable():
            if values.shape[2] == 4:
                check_opaque(values, self._ranges.get(values.dtype, BYTE), self._name)

    def _read_labels(self) -> None:
        fields = [list(each) for each in zip_longest(*(each.labels for each in self._records))]
        given, *others = _label_fields(fields, self.numbers)
        if all(isinstance(each, str) and is_image(each) for each in given):
            self.origins = given  # (image, file name)
        elif any(each is not None for each in given):
            try:
                self.labels, self.classes = labels_from_array(
                    label_array(given), len(given), self._name
                )
                if others:
                    self.label_error = (
                        f"The items of {self._name} have several fields that may be the label: one "
                        f"starts {given[:5]}, and another {others[0][:5]}. Give (image, label) "
                        "pairs, or state the labels with dict(images=..., labels=...)."
                    )
            except UserError as error:
                self.label_notes = (f"{self._name} is read without labels. {error}",)
        elif self._unused:
            self.label_notes = (
                f"{self._name} is read without labels, since none of its keys is 'label': "
                f"{comma_list(self._unused)}. Rename the one that holds them, or add "
                "::labels=none.",
            )


def _plain_label(label: Any) -> Any:
    """Convert a label to a Python value. One that cannot be a class, such as a mask, is inf."""
    if isinstance(label, os.PathLike):
        return os.fspath(label)
    if label is None or isinstance(label, int | float | str):
        return label
    if is_array(label) or isinstance(label, list | tuple | np.generic):
        values = label_array(label) if isinstance(label, list | tuple) else as_numpy(label)
        if values.size == 1:
            return values.item()
        if values.ndim == 1 and np.count_nonzero(values) == 1 and values.max() == 1:
            return int(values.argmax())
    return math.inf


def _file_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise UnreadableError(f"({path}) is missing")
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_IMAGE_BYTES + 1))
