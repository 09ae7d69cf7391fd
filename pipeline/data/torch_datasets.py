"""Reading torch datasets, loaders and other iterables once, in a reproducible order."""

import bisect
import copy
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from pipeline.data.classes import Labels
from pipeline.data.labels import LABEL_HEADINGS
from pipeline.data.samples import (
    Sample,
    SpooledImages,
    as_numpy,
    is_array,
    is_image,
    samples_of,
    samples_of_batch,
)
from pipeline.data.source import Source
from pipeline.runtime.decoding import UnreadableError, decode
from pipeline.runtime.limits import MAX_SAMPLES, MAX_STREAMED
from pipeline.runtime.pixel_range import PixelRange
from store.db.originals import pixel_digest
from store.errors import UserError, comma_list

_REREAD_SAMPLES = 24
"""Samples read twice to detect random augmentation. A random flip is missed once in 2²⁴ sets."""
_MAX_REPEATS = 100
"""A stream without a length is assumed to cycle if it repeats its samples this often on average."""
_FILE_LISTS = ("samples", "imgs", "_samples", "_image_files", "_images", "paths", "files")


def open_dataset(
    given: Any, name: str, layout: str | None, stated: PixelRange | None, originals: bool
) -> Source:
    """Read a dataset, a loader or another iterable. Float tensors are taken as network inputs.

    With `originals`, samples are identified by their images before the dataset's transform.
    """
    is_loader = isinstance(given, data.DataLoader)
    dataset = given.dataset if is_loader else given
    indices: list[Any] | None = None
    notes: list[str] = []
    if _is_map_style(dataset):
        if len(dataset) > MAX_SAMPLES:
            raise UserError(f"{name} is past the limit of {MAX_SAMPLES:,} samples. Give a Subset.")
        indices, notes = (
            _sampled_indices(given, name) if is_loader else (list(range(len(dataset))), [])
        )

    def samples() -> Iterator[Sample]:
        if is_loader:
            return _read_loader(given, indices, name)
        if indices is None:
            return (sample for item in dataset for sample in samples_of(item, name))
        return _read_items(dataset, indices, name)

    whole, numbers = _without_subsets(dataset, indices or [])
    with _seeded(0):
        read = samples() if indices is not None else _limit_stream(samples(), dataset, name)
        source = SpooledImages(read, name, layout, stated, floats_are_inputs=True, numbers=numbers)
    with _seeded(1):
        again = [] if isinstance(given, Iterator) else list(islice(samples(), _REREAD_SAMPLES))
    first = source.digests
    second = [source.digest_of(sample) for sample in again]
    if second != first[: len(second)]:
        if indices is not None or not set(second) <= set(first):
            source.is_random = True
            notes.append(f"{name} has random augmentation. It is read once, with a fixed seed.")
        if indices is None:  # it shuffles itself, so sort by content for a stable order
            source.keep(sorted(range(len(first)), key=first.__getitem__))
    if indices is None and is_loader:
        notes += _drop_worker_duplicates(source, given.num_workers, name)
    source.notes += tuple(notes)
    if len(numbers) != len(source):
        numbers = []  # it is a stream, its items are batches, or the collation left some out
    match_targets = _labels_match_targets(source.labels, whole, numbers)
    in_doubt = is_loader and numbers and not match_targets
    if in_doubt and indices and not _keeps_order(given, indices, source, name):
        numbers = []
    if source.labels is not None and source.classes is None:
        if isinstance(whole, data.ConcatDataset):
            _merge_classes(source, whole, numbers, name)
        elif names := _names_of_labels(whole, match_targets):
            source.classes = names if source.labels.max() < len(names) else None
    if numbers:
        found = _Originals(whole, numbers)
        source.origins = source.origins or found.names()
        source.original = found.reader(stated) if originals else None
    elif indices and source.origins is None:
        source.origins = [f"{name} as read[{row}]" for row in range(len(source))]
    is_plain = _has_no_transform(whole) and source.fixed_inputs is None
    source.hides_originals = source.original is None and not is_plain
    return source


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


def _limit_stream(samples: Iterator[Sample], dataset: Any, name: str) -> Iterator[Sample]:
    """Yield the samples of a stream, and raise if it seems to be endless."""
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
        cycles = count > max(10_000, stated, _MAX_REPEATS * len(distinct))
        if cycles or count > limit:
            cause = "repeats its images" if cycles else f"is past the limit of {limit:,} samples"
            raise UserError(
                f"{name} {cause}, and may be endless. Cut it short with itertools.islice, or "
                "give it a length."
            )
        yield sample


def _drop_worker_duplicates(source: SpooledImages, workers: int, name: str) -> list[str]:
    """Drop the copies made when each worker runs the whole of an unsharded `IterableDataset`."""
    digests = source.digests
    counts = Counter(digests)
    if workers < 2 or any(count % workers for count in counts.values()):
        return []
    rows = []
    for row, digest in enumerate(digests):
        if counts[digest]:
            counts[digest] -= workers
            rows.append(row)
    source.keep(rows)
    return [f"Each of the {workers} workers of {name} gave every sample. Each is taken once."]


def _without_subsets(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """Unwrap any `Subset`s. Returns the inner dataset, and the samples' indices in it."""
    while isinstance(dataset, data.Subset):
        indices = [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    return dataset, indices


def _keeps_order(loader: Any, indices: list[Any], source: SpooledImages, name: str) -> bool:
    """Whether a loader's `collate_fn` keeps the order of the samples in a batch."""
    if loader.collate_fn in (data.default_collate, data.default_convert):
        return True
    count = min(loader.batch_size or _REREAD_SAMPLES, len(indices))
    with _seeded(1):
        turned = list(_read_loader(loader, [*indices[1:count], indices[0]], name))
    first, *rest = source.digests[:count]
    return list(map(source.digest_of, turned)) == [*rest, first]


# Class names


def _labels_match_targets(labels: Labels | None, dataset: Any, numbers: list[Any]) -> bool | None:
    """Whether the labels equal the dataset's `targets` at these indices. None if unknown."""
    targets: Any = getattr(dataset, "targets", None)
    if labels is None or not numbers or not hasattr(targets, "__len__"):
        return None
    return len(targets) == len(dataset) and all(
        label < 0 or targets[index] == label
        for index, label in zip(numbers, labels.tolist(), strict=True)
    )


def _names_of_labels(dataset: Any, match_targets: bool | None) -> tuple[str, ...] | None:
    """A dataset's class names, unless it renumbers its labels."""
    is_plain = match_targets is None and getattr(dataset, "target_transform", None) is None
    return _class_names(dataset) if match_targets or is_plain else None


def _parts(dataset: Any) -> list[Any]:
    """The datasets inside any `Subset`s and `ConcatDataset`s."""
    if isinstance(dataset, data.Subset):
        return _parts(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset):
        return [part for each in dataset.datasets for part in _parts(each)]
    return [dataset]


def _merge_classes(source: Source, whole: Any, numbers: list[Any], name: str) -> None:
    """Renumber a ConcatDataset's labels by class name, since each part counts its own from 0."""
    labels = source.labels
    assert labels is not None
    rows, indices = defaultdict(list), defaultdict(list)
    for row, number in enumerate(numbers):
        part, index = _resolve_index(whole, number)
        rows[id(part)].append(row)
        indices[id(part)].append(index)
    parts = {id(part): part for part in _parts(whole) if id(part) in rows or not numbers}
    names = {
        key: _names_of_labels(part, _labels_match_targets(labels[rows[key]], part, indices[key]))
        for key, part in parts.items()
    }
    if not (named := list(dict.fromkeys(filter(None, names.values())))):
        return
    unnamed = [parts[key] for key, own in names.items() if own is None]
    if unnamed and len(named) == 1 and all(map(_class_names, unnamed)):
        return  # the caller has renumbered the others to fit, as with a `target_transform`
    fit = all(labels[rows[key] or ...].max() < len(own) for key, own in names.items() if own)
    if unnamed or not fit or (len(named) > 1 and not numbers):
        source.label_error = (
            f"The parts of {name} may number their classes differently, and not all its labels "
            f"can be traced to class names such as {comma_list(named[0], 3)}. Give each part its "
            "own `classes` and use the default collate_fn. If the numbers agree, name them with "
            "dict(images=..., classes=[...])."
        )
        return
    source.classes = named[0] if len(named) == 1 else tuple(sorted(set().union(*named)))
    if len(named) > 1:
        position = {each: index for index, each in enumerate(source.classes)}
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


# Loaders and samplers


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch for a block, then restore them."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def _sampled_indices(loader: Any, name: str) -> tuple[list[Any], list[str]]:
    """The indices that a map-style loader draws from, each once and unshuffled, and any notes.

    `drop_last` is ignored, and a distributed sampler is taken as the whole dataset.
    """
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if any(getattr(sampler, ranks, 1) > 1 for ranks in ("num_replicas", "num_processes")):
        return list(range(len(loader.dataset))), []
    if isinstance(sampler, data.WeightedRandomSampler):
        indices = sampler.weights.nonzero().flatten().tolist()
        return indices, [_random_sampler_note(name, len(indices))]
    if type(sampler) in (data.RandomSampler, data.SequentialSampler):
        count = len(sampler.data_source)
        is_draw = getattr(sampler, "replacement", False) or len(sampler) != count
        return list(range(count)), [_random_sampler_note(name, count)] if is_draw else []
    if isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor):
        return list(_flat(sampler)), []
    drawn, again = (_draw(sampler, loader.dataset, seed, name) for seed in (0, 1))
    if set(drawn) != set(again):
        raise UserError(
            f"The sampler of {name} picks other samples each time, so its results could not be "
            "repeated. Give the loader's dataset, or a Subset of it."
        )
    repeats = f"The sampler of {name} repeats samples. Each is taken once."
    return sorted(set(drawn)), [repeats] if len(set(drawn)) < len(drawn) else []


def _random_sampler_note(name: str, count: int) -> str:
    return (
        f"The sampler of {name} draws at random. Each of the {count:,} samples that it draws "
        "from is taken once instead. Give a Subset to take fewer."
    )


def _flat(entries: Iterable[Any]) -> Iterator[Any]:
    for entry in entries:
        plain = entry.tolist() if hasattr(entry, "tolist") else entry
        if isinstance(plain, list | range):
            yield from _flat(plain)
        else:
            yield plain


def _draw(sampler: Any, dataset: Any, seed: int, name: str) -> list[Any]:
    """Draw one epoch from a copy of the sampler, so that the original's state is unchanged."""
    if not isinstance(sampler, Iterator):
        sampler = copy.deepcopy(sampler, {id(dataset): dataset})
    limit = max(MAX_STREAMED, 10 * len(dataset)) if hasattr(dataset, "__len__") else MAX_STREAMED
    with _seeded(seed):
        drawn = list(islice(_flat(sampler), limit + 1))
    if len(drawn) > limit:
        raise UserError(
            f"The sampler of {name} is past the limit of {limit:,} draws, and may be endless. "
            "Give the loader's dataset."
        )
    return drawn


class _Uncollated(list[Any]):
    """Items that torch cannot stack, such as Pillow images or images of several sizes."""


def _collate(items: list[Any]) -> Any:
    try:
        return data.default_collate(items)
    except (TypeError, RuntimeError):
        return _Uncollated(items)


def _read_loader(loader: Any, indices: list[Any] | None, name: str) -> Iterator[Sample]:
    """Yield samples through a copy of the loader, with its workers and `collate_fn`.

    `indices` is None for an iterable dataset.
    """
    ours = copy.copy(loader)
    # DataLoader forbids setting these after `__init__`. A copy keeps a subclass's overrides.
    vars(ours).update(
        generator=None, drop_last=False, persistent_workers=False, pin_memory=False, in_order=True
    )
    vars(ours)["_iterator"] = None
    batched = loader.batch_sampler is not None
    by_field = loader.collate_fn is data.default_collate
    if by_field:
        ours.collate_fn = _collate
    if indices is not None:
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 32
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]
        takes_lists = isinstance(loader.sampler, data.BatchSampler)
        vars(ours)["sampler"] = batches if takes_lists else indices
        vars(ours)["batch_sampler"] = batches if batched else None
    for batch in ours:
        if isinstance(batch, _Uncollated):
            for item in batch:
                yield from samples_of(item, name)
        elif batched:
            yield from samples_of_batch(batch, name, by_field)
        else:
            yield from samples_of(batch, name)


# Images before the transform


class _Originals:
    """Access to a dataset's files or pixel array, bypassing its subsets and transforms."""

    def __init__(self, dataset: Any, indices: Sequence[Any]) -> None:
        self._places = [_resolve_index(dataset, index) for index in indices]
        self._parts = {id(part): part for part, _ in self._places}
        self._files = {key: _files(part) for key, part in self._parts.items()}
        are_numbers = all(isinstance(index, int) for _, index in self._places)
        self._has_files = are_numbers and all(self._files.values())

    def names(self) -> list[str] | None:
        """Each sample's path, relative to the dataset's root if there is only one root."""
        if not self._has_files:
            return None
        roots = {_root(part) for part in self._parts.values()}
        root = roots.pop() if len(roots) == 1 else None
        paths = map(self._path, range(len(self._places)))
        return [
            (path.relative_to(root) if root and path.is_relative_to(root) else path).as_posix()
            for path in paths
        ]

    def reader(self, stated: PixelRange | None) -> Callable[[int], Image.Image | None] | None:
        """A function from a row to its untransformed image. None if any image is unavailable."""
        if self._has_files:
            found = [self._found(row) for row in range(len(self._places))]
            files = [path for path in found if path is not None]
            return (
                (lambda row: _try_decode(files[row], stated)) if len(files) == len(found) else None
            )
        return self._stored if all(map(_holds_pixels, self._parts.values())) else None

    def _path(self, row: int) -> Path:
        part, index = self._places[row]
        return Path(_first(self._files[id(part)][index]))

    def _found(self, row: int) -> Path | None:
        path, root = self._path(row), _root(self._places[row][0])
        places = [path] if root is None else [root / path, path]
        return next((each.absolute() for each in places if is_image(each) and each.is_file()), None)

    def _stored(self, row: int) -> Image.Image:
        part, index = self._places[row]
        pixels = as_numpy(part.data[index])
        if pixels.ndim == 3 and pixels.shape[2] != 3:  # SVHN and STL-10 have their channels first
            pixels = pixels.transpose(1, 2, 0)
        return Image.fromarray(pixels).convert("RGB")


def _has_no_transform(dataset: Any) -> bool:
    """Whether a dataset is known to have no transform."""
    if isinstance(dataset, data.Subset):
        return _has_no_transform(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset):
        return all(map(_has_no_transform, dataset.datasets))
    return type(dataset) in (data.TensorDataset, list, tuple)


def _resolve_index(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Unwrap `Subset`s and `ConcatDataset`s. Returns the inner dataset and the index in it."""
    if isinstance(dataset, data.Subset):
        return _resolve_index(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, data.ConcatDataset):
        index %= len(dataset)
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return _resolve_index(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _root(dataset: Any) -> Path | None:
    root = getattr(dataset, "root", None)
    return Path(root) if isinstance(root, str | os.PathLike) else None


def _first(entry: Any) -> Any:
    return entry[0] if isinstance(entry, tuple | list) else entry


def _files(dataset: Any) -> list[Any]:
    """The file list of a torchvision-style dataset: paths or (path, label). Empty if none."""
    for attribute in _FILE_LISTS:
        found = getattr(dataset, attribute, None)
        if isinstance(found, list) and found and len(found) == len(dataset):
            return found if isinstance(_first(found[0]), str | os.PathLike) else []
    return []


def _holds_pixels(dataset: Any) -> bool:
    """Whether it is a torchvision dataset that keeps its images in `data`, as CIFAR does."""
    pixels = getattr(dataset, "data", None)
    if not (getattr(dataset.__getitem__, "__module__", None) or "").startswith("torchvision."):
        return False
    if pixels is None or not is_array(pixels) or len(pixels) != len(dataset):
        return False
    first = as_numpy(pixels[0])
    return first.dtype == np.uint8 and (first.ndim == 2 or 3 in first.shape[::2])


def _try_decode(path: Path, stated: PixelRange | None) -> Image.Image | None:
    try:
        with path.open("rb") as file:
            return decode(file, stated)
    except (UnreadableError, OSError):
        return None
