"""Torch datasets and loaders, and other iterables: read once, in the same order every time."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any

from torch.utils import data

from pipeline.data.batches import pixel_digest
from pipeline.data.catalog import Catalog
from pipeline.data.decoding import UnreadableError
from pipeline.data.formats.items import Sample, as_numpy, is_array, samples_of
from pipeline.data.formats.spooled import SpooledImages
from pipeline.data.formats.torch_loaders import read_loader, sampled_indices, seeded
from pipeline.data.formats.torch_originals import Originals, is_stored_as_given
from pipeline.data.labels import LABEL_HEADINGS
from pipeline.data.limits import MAX_SAMPLES, MAX_STREAMED
from pipeline.data.pixel_range import PixelRange
from store.errors import UserError

_READ_AGAIN = 24
"""Samples that are read a second time. A random flip passes unnoticed once in 2²⁴ sets."""

_MOST_REPEATS = 100
"""A stream with no length that gives its samples this often on average is taken to cycle."""


def open_dataset(
    given: Any, name: str, layout: str | None, stated: PixelRange | None, originals: bool
) -> Catalog:
    """The samples of a dataset, a loader or another iterable. Float tensors are network inputs.

    With `originals`, a sample is known by its picture from before the dataset's transform.
    """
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

    whole, numbers = _without_subsets(dataset, indices or [])
    with seeded(0):
        read = samples() if indices is not None else _bounded(samples(), dataset, name)
        catalog = SpooledImages(read, name, layout, stated, floats_are_inputs=True, numbers=numbers)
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
    if len(numbers) != len(catalog):
        numbers = []  # it is a stream, its items are batches, or the collation left some out
    shown = _labels_as_stored(catalog, whole, numbers)
    if shown or (shown is None and getattr(whole, "target_transform", None) is None):
        _add_classes(catalog, whole)
    in_doubt = is_loader and numbers and not shown
    if in_doubt and indices and not _keeps_order(given, indices, catalog, name):
        numbers = []
    if numbers:
        found = Originals(whole, numbers)
        catalog.origins = catalog.origins or found.names()
        catalog.original = found.reader(stated) if originals else None
    elif indices and catalog.origins is None:
        catalog.origins = [f"{name} as read[{row}]" for row in range(len(catalog))]
    is_plain = is_stored_as_given(whole) and catalog.fixed_inputs is None
    catalog.hides_originals = catalog.original is None and not is_plain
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


def _without_subsets(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """The dataset under any subsets, and the same samples' indices in that."""
    while isinstance(dataset, data.Subset):
        indices = [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    return dataset, indices


def _keeps_order(loader: Any, indices: list[Any], catalog: SpooledImages, name: str) -> bool:
    """Whether a loader's collation leaves the samples of a batch in their order."""
    if loader.collate_fn in (data.default_collate, data.default_convert):
        return True
    count = min(loader.batch_size or _READ_AGAIN, len(indices))
    with seeded(1):
        turned = list(read_loader(loader, [*indices[1:count], indices[0]], name))
    first, *rest = catalog.digests[:count]
    return list(map(catalog.digest_of, turned)) == [*rest, first]


def _labels_as_stored(catalog: SpooledImages, dataset: Any, numbers: list[Any]) -> bool | None:
    """Whether the labels are the dataset's `targets` at those indices. None if it can't be told."""
    targets: Any = getattr(dataset, "targets", None)
    if catalog.labels is None or not numbers or not hasattr(targets, "__len__"):
        return None
    return len(targets) == len(dataset) and all(
        label < 0 or targets[index] == label
        for index, label in zip(numbers, catalog.labels.tolist(), strict=True)
    )


def _add_classes(catalog: SpooledImages, dataset: Any) -> None:
    names = _class_names(dataset)
    if names and catalog.labels is not None and catalog.labels.max() < len(names):
        catalog.classes = catalog.classes or names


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
