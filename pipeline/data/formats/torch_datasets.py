"""Torch datasets and loaders, and other iterables: read once, in the same order every time."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
from torch.utils import data

from pipeline.data.batches import pixel_digest
from pipeline.data.catalog import Catalog
from pipeline.data.classes import Labels
from pipeline.data.decoding import UnreadableError
from pipeline.data.formats.items import Sample, as_numpy, is_array, samples_of
from pipeline.data.formats.spooled import SpooledImages
from pipeline.data.formats.torch_loaders import read_loader, sampled_indices, seeded
from pipeline.data.formats.torch_originals import Originals, is_stored_as_given, place_of
from pipeline.data.labels import LABEL_HEADINGS
from pipeline.data.limits import MAX_SAMPLES, MAX_STREAMED
from pipeline.data.pixel_range import PixelRange
from store.errors import UserError, listed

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
    notes: list[str] = []
    if _is_map_style(dataset):
        if len(dataset) > MAX_SAMPLES:
            raise UserError(f"{name} is past the limit of {MAX_SAMPLES:,} samples. Give a Subset.")
        indices, notes = (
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
            catalog.is_random = True
            notes.append(f"{name} has random augmentation. It is read once, with a fixed seed.")
        if indices is None:  # it shuffles itself, and only the content gives a lasting order
            catalog.keep(sorted(range(len(first)), key=first.__getitem__))
    if indices is None and is_loader:
        notes += _drop_workers_repeats(catalog, given.num_workers, name)
    catalog.notes += tuple(notes)
    if len(numbers) != len(catalog):
        numbers = []  # it is a stream, its items are batches, or the collation left some out
    shown = _labels_as_stored(catalog.labels, whole, numbers)
    in_doubt = is_loader and numbers and not shown
    if in_doubt and indices and not _keeps_order(given, indices, catalog, name):
        numbers = []
    if catalog.labels is not None and catalog.classes is None:
        if isinstance(whole, data.ConcatDataset):
            _merge_classes(catalog, whole, numbers, name)
        elif names := _names_of_labels(whole, shown):
            catalog.classes = names if catalog.labels.max() < len(names) else None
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


def _labels_as_stored(labels: Labels | None, dataset: Any, numbers: list[Any]) -> bool | None:
    """Whether the labels are the dataset's `targets` at those indices. None if it can't be told."""
    targets: Any = getattr(dataset, "targets", None)
    if labels is None or not numbers or not hasattr(targets, "__len__"):
        return None
    return len(targets) == len(dataset) and all(
        label < 0 or targets[index] == label
        for index, label in zip(numbers, labels.tolist(), strict=True)
    )


def _names_of_labels(dataset: Any, as_stored: bool | None) -> tuple[str, ...] | None:
    """A dataset's class names, unless it renumbers its labels."""
    is_plain = as_stored is None and getattr(dataset, "target_transform", None) is None
    return _class_names(dataset) if as_stored or is_plain else None


def _parts(dataset: Any) -> list[Any]:
    """The datasets under any subsets and concatenations."""
    if isinstance(dataset, data.Subset):
        return _parts(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset):
        return [part for each in dataset.datasets for part in _parts(each)]
    return [dataset]


def _merge_classes(catalog: Catalog, whole: Any, numbers: list[Any], name: str) -> None:
    """Renumber a ConcatDataset's labels by class name, since each part counts its own from 0."""
    labels = catalog.labels
    assert labels is not None
    rows, indices = defaultdict(list), defaultdict(list)
    for row, number in enumerate(numbers):
        part, index = place_of(whole, number)
        rows[id(part)].append(row)
        indices[id(part)].append(index)
    parts = {id(part): part for part in _parts(whole) if id(part) in rows or not numbers}
    names = {
        key: _names_of_labels(part, _labels_as_stored(labels[rows[key]], part, indices[key]))
        for key, part in parts.items()
    }
    if not (named := list(dict.fromkeys(filter(None, names.values())))):
        return
    unnamed = [parts[key] for key, own in names.items() if own is None]
    if unnamed and len(named) == 1 and all(map(_class_names, unnamed)):
        return  # the caller has renumbered the others to fit, as with a `target_transform`
    fit = all(labels[rows[key] or ...].max() < len(own) for key, own in names.items() if own)
    if unnamed or not fit or (len(named) > 1 and not numbers):
        catalog.label_error = (
            f"The parts of {name} may number their classes differently, and not all its labels "
            f"can be traced to class names such as {listed(named[0], 3)}. Give each part its own "
            "`classes` and use the default collate_fn. If the numbers agree, name them with "
            "dict(images=..., classes=[...])."
        )
        return
    catalog.classes = named[0] if len(named) == 1 else tuple(sorted(set().union(*named)))
    if len(named) > 1:
        position = {each: index for index, each in enumerate(catalog.classes)}
        for key, own in names.items():
            labelled = np.array(rows[key])[labels[rows[key]] >= 0]
            labels[labelled] = np.array([position[each] for each in own or ()])[labels[labelled]]


def _class_names(dataset: Any) -> tuple[str, ...] | None:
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
