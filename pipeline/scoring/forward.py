"""Step 2 of scoring: run the networks, and store the shards of outputs that are missing.

`forward` finds the missing shards and divides them among the ranks. `infer` is the batch loop, in
which decoding, transfer to the device and inference overlap.
"""

import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from pipeline.data.batches import Batch, in_batches, load_batch, prefetch_from
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Source
from pipeline.device import (
    Compute,
    out_of_memory,
    pinned,
    suggest_bfloat16,
    use_device,
    warn_of_slow_bfloat16,
    without_tf32,
)
from pipeline.distributed import ProcessGroup
from pipeline.models.engines.base import split_cores
from pipeline.models.network import Normalise
from pipeline.models.patch_cache import PatchCache
from pipeline.models.predictors import Output, Predictor, load_head, load_predictor
from pipeline.progress import Progress
from pipeline.runtime.prefetching import MANY_IMAGES, prefetch, prefetch_in_processes
from pipeline.scoring.outputs import (
    FEATURES,
    LOGITS,
    PATCHES,
    Array,
    Outputs,
    by_backbone,
    check_features,
    check_logits,
    make_thumbnails,
)
from pipeline.scoring.patches import PatchReducer
from store.db import thumbnails
from store.db.files import Files
from store.errors import UserError
from store.records import Member, RunRecord
from store.wording import option


@dataclass(frozen=True)
class Pass:
    """One set of images to run the members on, and where to store the outputs."""

    name: str
    source: Source | None
    """If None, outputs that need the images stay missing."""
    outputs: Outputs
    thumbnails: bool = True


def forward(
    files: Files,
    run: RunRecord,
    passes: Sequence[Pass],
    compute: Compute,
    ranks: ProcessGroup,
    progress: Progress,
    cache: PatchCache | None = None,
) -> dict[str | None, float]:
    """Compute and store the missing shards. Returns seconds per image, by member digest.

    Members with the same backbone are each charged an equal part of its time.
    """
    # Identical members share their outputs.
    distinct: dict[str | None, Member] = {}
    for member in run.members:
        distinct.setdefault(member.digest, member)
    groups = by_backbone(list(distinct.values()))
    shards, heads = ranks.broadcast(lambda: _find_missing(groups, passes))
    timing, total = _Timing(), _Timing()
    # The patch bank must be stored before other images are compared with it.
    first = [each for each in shards if passes[each.target].outputs.has_patch_sample]
    rest = [each for each in shards if not passes[each.target].outputs.has_patch_sample]
    for stage in [first, rest] if first and ranks.size > 1 else [first + rest]:
        if mine := ranks.split(stage):
            _run_networks(files, run, groups, passes, mine, compute, timing, progress, cache)
        ranks.barrier()
    _run_heads(files, run.run, passes, ranks.split(heads), timing)
    for theirs in ranks.all_gather(timing):
        for digest, images in theirs.images.items():
            total.add(digest, theirs.seconds[digest], images)
    return {digest: total.seconds[digest] / images for digest, images in total.images.items()}


def store_thumbnails(
    source: Source, preprocess: Preprocess, outputs: Outputs, progress: Progress
) -> None:
    """Decode a source, and store its digests and thumbnails without running a network."""

    def decode(indices: Indices) -> BatchResult:
        batch = load_batch(source, indices, [preprocess], signed=True)
        jpegs = make_thumbnails(batch.pixels[0], source, preprocess)
        return BatchResult(replace(batch, pixels=[]), jpegs, [], [])

    with progress.task(f"Reading {source.name}", len(source)) as task:
        for shard in outputs.shards:
            start, stop = outputs.span(shard)
            parts = prefetch_from(decode, in_batches(start, stop, 32), source)
            _write_thumbnails(outputs, shard, list(parts))
            task.advance(stop - start)


# The batch loop


class BatchedPredictor:
    """Runs a predictor on (N, H, W, C) pixels on the device, and returns NumPy arrays.

    It normalises the pixels, and halves the batch size on an out-of-memory error.
    """

    def __init__(self, predictor: Predictor, device: torch.device) -> None:
        self.predictor = predictor
        self.batch_size = predictor.batch_size
        self._device = device
        self._normalise = Normalise(predictor.preprocess).to(device)

    def __call__(self, pixels: Tensor) -> dict[Output, Array]:
        while True:
            try:
                parts = [self._predict(part) for part in pixels.split(self.batch_size)]
                return {
                    output: torch.cat([part[output] for part in parts]).cpu().numpy()
                    for output in parts[0]
                }
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                if self.batch_size == 1:
                    raise UserError(
                        f"One image doesn't fit in the memory of {self._device}. Free it, or use "
                        f"{option('device', 'cpu')}: finished work is kept."
                    ) from error
                self.batch_size = max(1, min(self.batch_size, len(pixels)) // 2)

    def _predict(self, pixels: Tensor) -> dict[Output, Tensor]:
        if len(pixels) == 1 < self.batch_size:
            # A network that calls squeeze() loses the batch axis of a single image.
            outputs = self._predict(torch.cat([pixels, pixels]))
            return {output: rows[:1] for output, rows in outputs.items()}
        with torch.no_grad():
            return self.predictor(self._normalise(pixels))


@dataclass(frozen=True)
class BatchRequest:
    """One batch of a source, and the predictors to run on it."""

    source: Source
    indices: Indices
    predictors: Sequence[BatchedPredictor]
    thumbnails: bool = False


@dataclass(frozen=True)
class BatchResult:
    """A decoded batch, with each predictor's outputs and run time."""

    batch: Batch
    jpegs: Sequence[bytes | None]
    outputs: list[dict[Output, Array]]
    seconds: list[float]


_Staged = tuple[BatchRequest, BatchResult, dict[int, Tensor]]
"""A decoded batch with its pixel arrays as pinned tensors, keyed by the array's id()."""


def load_size(predictors: Sequence[BatchedPredictor], device: torch.device) -> int:
    """Return how many images to decode at once. On the CPU this is several small batches."""
    size = min(each.batch_size for each in predictors)
    return max(size, min(4 * size, 128) // size * size) if device.type == "cpu" else size


def infer(
    requests: Iterable[BatchRequest], predictors: Sequence[BatchedPredictor], device: torch.device
) -> Generator[BatchResult, None, None]:
    """Yield the result of each batch, in order. `predictors` lists all that the requests use."""

    def stage(decoded: tuple[BatchRequest, BatchResult]) -> _Staged:
        request, result = decoded
        use_device(device)
        distinct = {id(pixels): pixels for pixels in result.batch.pixels}
        return request, result, {which: pinned(each, device) for which, each in distinct.items()}

    def compute(staged: _Staged) -> BatchResult:
        request, result, tensors = staged
        cores.set_threads()
        use_device(device)
        on_device = {
            n: each.to(device, non_blocking=device.type == "cuda") for n, each in tensors.items()
        }
        for predictor, pixels in zip(request.predictors, result.batch.pixels, strict=True):
            started = time.perf_counter()
            result.outputs.append(predictor(on_device[id(pixels)]))
            result.seconds.append((time.perf_counter() - started) / cores.workers)
        return result

    thread_safe = all(each.predictor.thread_safe for each in predictors)
    with (
        split_cores(thread_safe) as cores,
        without_tf32(),
        closing(_decode_ahead(requests)) as ready,
    ):
        # Pinning copies memory, so a thread does it while the GPU runs the previous batch.
        staged = prefetch(stage, ready, 1) if device.type == "cuda" else map(stage, ready)
        yield from prefetch(compute, staged, cores.workers)


def _decode_ahead(
    requests: Iterable[BatchRequest],
) -> Generator[tuple[BatchRequest, BatchResult], None, None]:
    for forkable, group in groupby(requests, lambda each: each.source.forkable):
        # Forked workers inherit this list, so only an index is sent to them.
        alike = list(group)
        many = sum(len(each.indices) for each in alike) >= MANY_IMAGES
        decode = partial(_decode, alike)
        with closing(
            prefetch_in_processes(decode, range(len(alike)), forkable and many)
        ) as results:
            yield from zip(alike, results, strict=True)


def _decode(requests: Sequence[BatchRequest], place: int) -> BatchResult:
    request = requests[place]
    preprocesses = [each.predictor.preprocess for each in request.predictors]
    batch = load_batch(request.source, request.indices, preprocesses, signed=True)
    jpegs: Sequence[bytes | None] = [None] * len(request.indices)
    if request.thumbnails:
        jpegs = make_thumbnails(batch.pixels[0], request.source, preprocesses[0])
    return BatchResult(batch, jpegs, [], [])


# Shards


class _MissingShard(NamedTuple):
    """A shard that some backbones have not processed."""

    target: int
    """Index into the list of passes."""
    shard: int
    backbones: list[int]
    """Indices into the list of member groups."""


class _MissingHead(NamedTuple):
    """A missing shard of logits that can be computed from stored backbone features."""

    target: int
    shard: int
    member: Member


@dataclass
class _Timing:
    """Seconds spent and images processed, by member digest."""

    seconds: dict[str | None, float] = field(default_factory=dict)
    images: Counter[str | None] = field(default_factory=Counter)

    def add(self, digest: str | None, seconds: float, images: int) -> None:
        self.seconds[digest] = self.seconds.get(digest, 0.0) + seconds
        self.images[digest] += images


def _find_missing(
    groups: list[list[Member]], passes: Sequence[Pass]
) -> tuple[list[_MissingShard], list[_MissingHead]]:
    # Datasets with the same images share a folder. Prefer a pass whose source is open.
    opened_last = sorted(enumerate(passes), key=lambda each: each[1].source is not None)
    shards, heads = [], []
    for target in {each.outputs.folder: target for target, each in opened_last}.values():
        outputs = passes[target].outputs
        for shard in outputs.shards:
            lacking = [
                place for place, group in enumerate(groups) if outputs.members_to_run(group, shard)
            ]
            if not lacking and not outputs.has_thumbnails(shard):
                lacking = [0]
            if lacking and passes[target].source is not None:
                shards.append(_MissingShard(target, shard, lacking))
            heads += [
                _MissingHead(target, shard, member)
                for place, group in enumerate(groups)
                for member in group
                if place not in lacking and not outputs.has(member, shard)
            ]
    return shards, heads


def _run_networks(
    files: Files,
    run: RunRecord,
    groups: list[list[Member]],
    passes: Sequence[Pass],
    missing: list[_MissingShard],
    compute: Compute,
    timing: _Timing,
    progress: Progress,
    cache: PatchCache | None,
) -> None:
    """Load the backbones that are needed, and run them on the missing shards."""
    precision = passes[0].outputs.precision
    if precision == "bfloat16":
        warn_of_slow_bfloat16(compute.device, progress)
    spans = [passes[each.target].outputs.span(each.shard) for each in missing]
    images: Counter[int] = Counter()
    for each, (start, stop) in zip(missing, spans, strict=True):
        images.update(dict.fromkeys(each.backbones, stop - start))
    predictors, reduce = {}, PatchReducer(files, run, compute.device)
    patches = cache is not None or any(passes[each.target].outputs.patches for each in missing)
    for place, count in sorted(images.items()):
        members = groups[place]
        load = partial(
            load_predictor, files, run.run, members, compute, precision, count, progress, patches
        )
        which = precision, *(each.digest for each in members)
        predictor = cache.predictor(which, load) if cache else load()
        predictors[place] = BatchedPredictor(predictor, compute.device)
    size, started = load_size(list(predictors.values()), compute.device), time.perf_counter()

    def batches(each: _MissingShard, span: tuple[int, int]) -> Iterator[BatchRequest]:
        target, needed = passes[each.target], [predictors[place] for place in each.backbones]
        assert target.source is not None
        for indices in in_batches(*span, size):
            yield BatchRequest(target.source, indices, needed, target.thumbnails)

    requests = chain.from_iterable(map(batches, missing, spans))
    results = infer(requests, list(predictors.values()), compute.device)
    total = sum(stop - start for start, stop in spans)
    with closing(results), progress.task(f"Scoring {run.run}", total) as task:
        for each, (start, stop) in zip(missing, spans, strict=True):
            target, parts = passes[each.target], []
            task.status(target.name)
            for rows, result in zip(in_batches(start, stop, size), results, strict=False):
                for place, found in zip(each.backbones, result.outputs, strict=True):
                    whole = found.pop(Output(PATCHES), None)
                    if whole is not None and target.outputs.patches:
                        member = groups[place][0]
                        found[Output(PATCHES)] = reduce(target.outputs, member, rows, whole)
                parts.append(result)
                task.advance(len(result.jpegs))
            _write_thumbnails(target.outputs, each.shard, parts)
            for turn, place in enumerate(each.backbones):
                members = groups[place]
                _write_outputs(target, each.shard, members, [part.outputs[turn] for part in parts])
                seconds = sum(part.seconds[turn] for part in parts)
                for member in members:
                    timing.add(member.digest, seconds / len(members), stop - start)
    if precision == "float32":
        suggest_bfloat16(compute.device, time.perf_counter() - started, progress)


def _run_heads(
    files: Files, run: str, passes: Sequence[Pass], missing: list[_MissingHead], timing: _Timing
) -> None:
    """Compute missing logits by applying linear heads to stored features."""
    members = {each.member.member: each.member for each in missing}
    heads = {number: load_head(files, run, each) for number, each in members.items()}
    for target, shard, member in missing:
        started = time.perf_counter()
        features = torch.from_numpy(passes[target].outputs.read(member, shard, FEATURES))
        logits = heads[member.member](features).numpy()
        timing.add(member.digest, time.perf_counter() - started, len(logits))
        _write_outputs(passes[target], shard, [member], [{Output(LOGITS, 0): logits}])


def _write_thumbnails(outputs: Outputs, shard: int, parts: list[BatchResult]) -> None:
    if not outputs.has_thumbnails(shard):
        sizes = np.concatenate([part.batch.sizes for part in parts])
        digests = np.concatenate([part.batch.digests for part in parts])
        jpegs = [jpeg for part in parts for jpeg in part.jpegs]
        signed = [part.batch.signatures for part in parts if part.batch.signatures is not None]
        signatures = [each.tobytes() for rows in signed for each in rows] or [None] * len(jpegs)
        columns = [digests, *sizes.T.copy(), jpegs, signatures]
        thumbnails.write_shard(outputs.folder, shard, pa.table(columns, schema=thumbnails.SCHEMA))


def _write_outputs(
    target: Pass, shard: int, members: list[Member], parts: list[dict[Output, Array]]
) -> None:
    arrays = [
        (members[output.member or 0], output.name, np.concatenate([part[output] for part in parts]))
        for output in parts[0]
    ]
    start, _ = target.outputs.span(shard)
    for checked, check in ((LOGITS, check_logits), (FEATURES, check_features)):
        for member, name, array in arrays:
            if name == checked:
                check(array, member.member, start, repr(target.name))
    target.outputs.write_pass(shard, arrays)
