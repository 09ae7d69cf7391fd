"""Reading a DataLoader in a fixed order, through a copy that leaves the caller's as it was."""

import copy
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

from pipeline.data.formats.items import Sample, samples_of, samples_of_batch
from pipeline.data.limits import MAX_STREAMED
from store.errors import UserError


@contextmanager
def seeded(seed: int) -> Iterator[None]:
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


def sampled_indices(loader: Any, name: str) -> tuple[list[Any], list[str]]:
    """The indices that a map-style loader draws from, each once and unshuffled; and notes.

    `drop_last` drops nothing, and a distributed sampler stands for the whole dataset.
    """
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if any(getattr(sampler, ranks, 1) > 1 for ranks in ("num_replicas", "num_processes")):
        return list(range(len(loader.dataset))), []
    if isinstance(sampler, data.WeightedRandomSampler):
        indices = sampler.weights.nonzero().flatten().tolist()
        return indices, [_drawn_at_random(name, len(indices))]
    if type(sampler) in (data.RandomSampler, data.SequentialSampler):
        count = len(sampler.data_source)
        is_draw = getattr(sampler, "replacement", False) or len(sampler) != count
        return list(range(count)), [_drawn_at_random(name, count)] if is_draw else []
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


def _drawn_at_random(name: str, count: int) -> str:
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
    """One epoch of a copy of the sampler, whose generator and counters are its own."""
    if not isinstance(sampler, Iterator):
        sampler = copy.deepcopy(sampler, {id(dataset): dataset})
    limit = max(MAX_STREAMED, 10 * len(dataset)) if hasattr(dataset, "__len__") else MAX_STREAMED
    with seeded(seed):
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


def read_loader(loader: Any, indices: list[Any] | None, name: str) -> Iterator[Sample]:
    """The samples at `indices`, or an iterable dataset's, by the loader's workers and collation."""
    ours = copy.copy(loader)
    # Through `vars`, since a DataLoader refuses these once it is made. A subclass keeps its ways.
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
