"""The forward pass: filling in the shards of outputs that a run's members still lack."""

import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from pipeline.data.batches import Batch, in_batches, load_batch
from pipeline.data.prefetching import MANY_IMAGES, prefetch, prefetch_in_processes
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
from pipeline.models.engines.selection import Workload, prune_onnx_cache
from pipeline.models.network import Normalise
from pipeline.models.predictors import LinearHead, Output, Predictor, load_predictor
from pipeline.progress import Progress
from pipeline.scoring.outputs import (
    FEATURES,
    LOGITS,
    Array,
    Outputs,
    by_backbone,
    check_features,
    check_logits,
    make_thumbnails,
)
from store.db import thumbnails
from store.db.files import Files
from store.errors import UserError
from store.records import Member, RunRecord
from store.wording import option


@dataclass(frozen=True)
class Pass:
    """A set of images to run the members over, and where their outputs go."""

    name: str
    source: Source | None
    """Without it, whatever needs the images stays missing."""
    outputs: Outputs
    thumbnails: bool = True


class _MissingShard(NamedTuple):
    """A shard whose images some backbones have yet to see."""

    target: int
    """The pass's place in the list."""
    shard: int
    backbones: list[int]
    """The places of their groups of members."""


class _MissingHead(NamedTuple):
    """A shard of one member's logits, which follow from its backbone's stored features."""

    target: int
    shard: int
    member: Member


@dataclass
class _Timing:
    """The seconds spent on each member's digest, and the images that it saw in them."""

    seconds: dict[str | None, float] = field(default_factory=dict)
    images: Counter[str | None] = field(default_factory=Counter)

    def add(self, digest: str | None, seconds: float, images: int) -> None:
        self.seconds[digest] = self.seconds.get(digest, 0.0) + seconds
        self.images[digest] += images


def forward(
    files: Files,
    run: RunRecord,
    passes: Sequence[Pass],
    compute: Compute,
    ranks: ProcessGroup,
    progress: Progress,
) -> dict[str | None, float]:
    """Write the missing shards, and return the seconds an image that each member digest took.

    Members that share a pass share its time equally.
    """
    # Identical members share their outputs.
    distinct: dict[str | None, Member] = {}
    for member in run.members:
        distinct.setdefault(member.digest, member)
    groups = by_backbone(list(distinct.values()))
    shards, heads = ranks.broadcast(lambda: _missing(groups, passes))
    if ranks.is_main:
        prune_onnx_cache(files, run.run, run.members)
    timing, total = _Timing(), _Timing()
    if mine := ranks.split(shards):
        _run_networks(files, run.run, groups, passes, mine, compute, timing, progress)
    _run_heads(files, run.run, passes, ranks.split(heads), timing)
    for theirs in ranks.all_gather(timing):
        for digest, images in theirs.images.items():
            total.add(digest, theirs.seconds[digest], images)
    return {digest: total.seconds[digest] / images for digest, images in total.images.items()}


def _missing(
    groups: list[list[Member]], passes: Sequence[Pass]
) -> tuple[list[_MissingShard], list[_MissingHead]]:
    # Datasets of the same images share their outputs, and one whose source is open serves all.
    opened_last = sorted(enumerate(passes), key=lambda each: each[1].source is not None)
    shards, heads = [], []
    for target in {each.outputs.folder: target for target, each in opened_last}.values():
        outputs = passes[target].outputs
        for shard in outputs.shards:
            lacking = [place for place, group in enumerate(groups) if outputs.to_run(group, shard)]
            if not lacking and not outputs.has_pictures(shard):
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
    run: str,
    groups: list[list[Member]],
    passes: Sequence[Pass],
    missing: list[_MissingShard],
    compute: Compute,
    timing: _Timing,
    progress: Progress,
) -> None:
    bfloat16 = passes[0].outputs.precision == "bfloat16"
    if bfloat16:
        warn_of_slow_bfloat16(compute.device, progress)
    spans = [passes[each.target].outputs.span(each.shard) for each in missing]
    images: Counter[int] = Counter()
    for each, (start, stop) in zip(missing, spans, strict=True):
        images.update(dict.fromkeys(each.backbones, stop - start))
    predictors = {}
    for place, count in sorted(images.items()):
        first, *others = groups[place]
        work = Workload(files, run, first, count, progress)
        predictor = load_predictor(work, others, compute, bfloat16)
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
    with closing(results), progress.task(f"Scoring {run}", total) as task:
        for each, (start, stop) in zip(missing, spans, strict=True):
            target, parts = passes[each.target], []
            task.status(target.name)
            for result in islice(results, len(range(start, stop, size))):
                parts.append(result)
                task.advance(len(result.jpegs))
            _write_pictures(target.outputs, each.shard, parts)
            for turn, place in enumerate(each.backbones):
                members = groups[place]
                _write_outputs(target, each.shard, members, [part.outputs[turn] for part in parts])
                seconds = sum(part.seconds[turn] for part in parts)
                for member in members:
                    timing.add(member.digest, seconds / len(members), stop - start)
    if not bfloat16:
        suggest_bfloat16(compute.device, time.perf_counter() - started, progress)


def _run_heads(
    files: Files, run: str, passes: Sequence[Pass], missing: list[_MissingHead], timing: _Timing
) -> None:
    members = {each.member.member: each.member for each in missing}
    heads = {number: LinearHead(files, run, each) for number, each in members.items()}
    for target, shard, member in missing:
        started = time.perf_counter()
        features = torch.from_numpy(passes[target].outputs.read(member, shard, FEATURES))
        logits = heads[member.member](features).numpy()
        timing.add(member.digest, time.perf_counter() - started, len(logits))
        _write_outputs(passes[target], shard, [member], [{Output(LOGITS, 0): logits}])


def _write_pictures(outputs: Outputs, shard: int, parts: "list[BatchResult]") -> None:
    if not outputs.has_pictures(shard):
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


class BatchedPredictor:
    """From (N, H, W, C) pixels on the device to a predictor's outputs as arrays.

    It feeds the predictor normalised batches, and halves them when memory runs out.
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
        if pixels.is_floating_point():
            # A copy, since all predictors get these inputs, and a network may write to its own.
            pixels = pixels.clone()
        return self.predictor(self._normalise(pixels))


@dataclass(frozen=True)
class BatchRequest:
    """One batch of a source, for some predictors."""

    source: Source
    indices: Indices
    predictors: Sequence[BatchedPredictor]
    thumbnails: bool = False


@dataclass(frozen=True)
class BatchResult:
    """A decoded batch, with the outputs and the time of each of its predictors."""

    batch: Batch
    jpegs: Sequence[bytes | None]
    outputs: list[dict[Output, Array]]
    seconds: list[float]


_Staged = tuple[BatchRequest, BatchResult, dict[int, Tensor]]
"""With each distinct array of pixels as a tensor, by the array's id."""


def load_size(predictors: Sequence[BatchedPredictor], device: torch.device) -> int:
    """How many images to decode at a time: on the CPU, a few small batches of a member in a row."""
    size = min(each.batch_size for each in predictors)
    return max(size, min(4 * size, 128) // size * size) if device.type == "cpu" else size


def infer(
    requests: Iterable[BatchRequest], predictors: Sequence[BatchedPredictor], device: torch.device
) -> Generator[BatchResult, None, None]:
    """The result of each batch, in order. `predictors` are all that the requests will use."""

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
    with split_cores(thread_safe) as cores, without_tf32(), closing(_decoded(requests)) as ready:
        # Pinning is a copy, which a thread of its own makes while the GPU has the batch before.
        staged = prefetch(stage, ready, 1) if device.type == "cuda" else map(stage, ready)
        yield from prefetch(compute, staged, cores.workers)


def _decoded(
    requests: Iterable[BatchRequest],
) -> Generator[tuple[BatchRequest, BatchResult], None, None]:
    for forkable, group in groupby(requests, lambda each: each.source.forkable):
        # The processes are forked with this list, so they need only be told a place in it.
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
