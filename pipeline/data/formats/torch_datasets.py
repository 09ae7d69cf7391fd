"""Torch datasets and loaders, and other iterables: read once, in the same order every time."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils import data

from pipeline.data.batches import pixel_digest
from pipeline.data.catalog import Catalog
from pipeline.data.decoding import UnreadableError
from pipeline.data.formats.items import Sample, as_numpy, is_array, samples_of
from pipeline.data.formats.spooled import SpooledImages
from pipeline.data.formats.torch_loaders import read_loader, sampled_indices, seeded
from pipeline.data.labels import LABEL_HEADINGS
from pipeline.data.limits import MAX_SAMPLES, MAX_STREAMED
from pipeline.data.pixel_range import PixelRange
from store.errors import UserError

_READ_AGAIN = 24
"""Samples that are read a second time. A random flip passes unnoticed once in 2²⁴ sets."""

_MOST_REPEATS = 100
"""A stream with no length that gives its samples this often on average is taken to cycle."""


def open_dataset(given: Any, name: str, layout: str | None, stated: PixelRange | None) -> Catalog:
    """The samples of a dataset, a loader or another iterable. Float tensors are network inputs."""
    is_loader = isinstance(given, data.DataLoader)
    dataset = given.dataset if is_loader else given
    indices: list[Any] | None = None
    warnings: list[str] = []
    if _is_map_style(dataset):
        if len(dataset) > MAX_SAMPLES:
            raise UserError(f"{name} is past the limit of {MAX_SAMPLES:,} samples. Give a Subset.")
        indices, warnings = (
            sampled_indices(given, name) if is_loader else (list(range(len(dataset))), [])
        )

    def samples() -> Iterator[Sample]:
        if is_loader:
            return read_loader(given, indices, name)
        if indices is None:
            return (sample for item in dataset for sample in samples_of(item, name))
        return _read_items(dataset, indices, name)

    with seeded(0):
        read = samples() if indices is not None else _bounded(samples(), dataset, name)
        catalog = SpooledImages(read, name, layout, stated, floats_are_inputs=True)
    with seeded(1):
        again = [] if isinstance(given, Iterator) else list(islice(samples(), _READ_AGAIN))
    first = catalog.digests
    second = [catalog.digest_of(sample) for sample in again]
    if second != first[: len(second)]:
        if indices is not None or not set(second) <= set(first):
            warnings.append(
                f"{name} gives other images each time it is read, as random augmentation does. "
                "One seeded reading is used. Give it without random transforms."
            )
        if indices is None:  # it shuffles itself, and only the content gives a lasting order
            catalog.keep(sorted(range(len(first)), key=first.__getitem__))
    if indices is None and is_loader:
        warnings += _drop_workers_repeats(catalog, given.num_workers, name)
    catalog.warnings += tuple(warnings)
    in_order = not is_loader or given.collate_fn in (data.default_collate, data.default_convert)
    _add_names(catalog, dataset, indices, in_order)
    return catalog


def _is_map_style(dataset: Any) -> bool:
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return indexed and not isinstance(dataset, data.IterableDataset)


def _read_items(dataset: Any, indices: list[Any], name: str) -> Iterator[Sample]:
    for index in indices:
        try:
            item = dataset[index]
        except OSError as error:  # Pillow's, for a damaged or missing file
            yield Sample(UnreadableError(f"cannot be read ({error})"))
        else:
            yield from samples_of(item, name)


def _bounded(samples: Iterator[Sample], dataset: Any, name: str) -> Iterator[Sample]:
    """The samples of a stream, which is refused if it seems to have no end."""
    try:
        stated = len(dataset)
    except (TypeError, NotImplementedError):
        stated = 0
    limit, distinct = max(MAX_STREAMED, min(stated, MAX_SAMPLES)), set[int]()
    for count, sample in enumerate(samples, 1):
        if is_array(sample.image):
            distinct.add(pixel_digest(as_numpy(sample.image)))
        else:
            distinct.add(
                hash(sample.image.tobytes()) if hasattr(sample.image, "tobytes") else count
            )
        cycles = count > max(10_000, stated, _MOST_REPEATS * len(distinct))
        if cycles or count > limit:
            cause = "repeats its images" if cycles else f"is past the limit of {limit:,} samples"
            raise UserError(
                f"{name} {cause}, and may be endless. Cut it short with itertools.islice, or "
                "give it a length."
            )
        yield sample


def _drop_workers_repeats(catalog: SpooledImages, workers: int, name: str) -> list[str]:
    """Every worker runs the whole of an iterable dataset that does not share itself out."""
    digests = catalog.digests
    counts = Counter(digests)
    if workers < 2 or any(count % workers for count in counts.values()):
        return []
    rows = []
    for row, digest in enumerate(digests):
        if counts[digest]:
            counts[digest] -= workers
            rows.append(row)
    catalog.keep(rows)
    return [f"Each of the {workers} workers of {name} gave every sample. Each is taken once."]


def _add_names(
    catalog: SpooledImages, dataset: Any, indices: list[Any] | None, in_order: bool
) -> None:
    """The class names and file names that the dataset under any subsets knows.

    Unless the samples are known to be `in_order`, their labels must show that they are.
    """
    while isinstance(dataset, data.Subset):
        if indices is not None:
            indices = [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    if indices is not None and len(indices) != len(catalog):
        indices = None  # its items are batches, or the collation left some out
    labels, targets = catalog.labels, getattr(dataset, "targets", None)
    as_stored = getattr(dataset, "target_transform", None) is None
    if labels is not None and indices is not None and isinstance(targets, Sized):
        stored: Any = targets
        as_stored = len(stored) == len(dataset) and all(
            label < 0 or stored[index] == label
            for index, label in zip(indices, labels.tolist(), strict=True)
        )
        in_order = in_order or as_stored
    names = _class_names(dataset)
    if names and as_stored and labels is not None and labels.max() < len(names):
        catalog.classes = catalog.classes or names
    files = _files(dataset) if indices is not None and in_order else None
    if files and indices is not None and catalog.origins is None:
        root = Path(getattr(dataset, "root", "/"))
        paths = (Path(_first(files[index])) for index in indices)
        catalog.origins = [
            (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
            for path in paths
        ]


def _first(entry: Any) -> Any:
    return entry[0] if isinstance(entry, tuple | list) else entry


def _files(dataset: Any) -> list[Any] | None:
    """The files of torchvision's datasets and their like, each alone or with its label."""
    for attribute in ("samples", "imgs", "_samples", "_image_files", "_images", "paths", "files"):
        found = getattr(dataset, attribute, None)
        if isinstance(found, list) and found and len(found) == len(dataset):
            return found if isinstance(_first(found[0]), str | os.PathLike) else None
    return None


def _class_names(dataset: Any) -> tuple[str, ...] | None:
    if isinstance(dataset, data.Subset):
        return _class_names(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset):
        each = {_class_names(part) for part in dataset.datasets}
        return each.pop() if len(each) == 1 else None
    names = getattr(dataset, "classes", None)
    numbers = getattr(dataset, "class_to_idx", None)
    if isinstance(numbers, Mapping) and isinstance(names, list) and set(numbers) == set(names):
        in_order = sorted(numbers.values()) == list(range(len(names)))
        names = sorted(names, key=numbers.__getitem__) if in_order else None
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # Hugging Face's
        column = next((features[key] for key in LABEL_HEADINGS if key in features), None)
        names = getattr(column, "names", None)
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        return None
    # MNIST's "0 - zero" and so on only spell out the labels, and would match no run's classes.
    spelled = all(re.match(rf"{number} - ", each) for number, each in enumerate(names))
    return None if spelled else tuple(names)
