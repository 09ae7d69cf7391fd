"""Step 2 of scoring: run the networks, and store the shards of outputs that are missing.

`forward` finds the missing shards and divides them among the ranks. `inference` has the batch loop.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from pipeline.data.batches import in_batches
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Source
from pipeline.device import CPU, Compute, suggest_bfloat16, warn_of_slow_bfloat16
from pipeline.distributed import ProcessGroup
from pipeline.models.members import member_spec
from pipeline.models.patch_cache import PatchCache
from pipeline.models.predictors import Output, load_head, load_predictor
from pipeline.progress import Progress, Task
from pipeline.scoring.inference import (
    BatchedPredictor,
    BatchRequest,
    BatchResult,
    Decoded,
    PredictorCall,
    decode_ahead,
    infer,
    load_size,
)
from pipeline.scoring.outputs import (
    FEATURES,
    LOGITS,
    Array,
    Outputs,
    by_backbone,
    check_features,
    check_logits,
)
from pipeline.scoring.patches import PatchReducer
from store.db import thumbnails
from store.db.files import Files
from store.records import Member, RunRecord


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
    shards = [
        [BatchRequest(source, rows, [preprocess], True) for rows in in_batches(*span, 32)]
        for span in map(outputs.span, outputs.shards)
    ]
    with (
        decode_ahead([each for requests in shards for each in requests], CPU) as batches,
        progress.task(f"Reading {source.name}", len(source)) as task,
    ):
        for shard, requests in enumerate(shards):
            parts = [each.without_pixels() for each in islice(batches, len(requests))]
            _write_thumbnails(outputs, shard, parts)
            task.advance(sum(len(each.indices) for each in requests))


# Shards


class _MissingShard(NamedTuple):
    """A shard that some backbones have not processed."""

    target: int
    """Index into the list of passes."""
    shard: int
    span: tuple[int, int]
    backbones: list[int]
    """Indices into the list of member groups."""

    @property
    def images(self) -> int:
        return self.span[1] - self.span[0]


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
                shards.append(_MissingShard(target, shard, outputs.span(shard), lacking))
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
    precision, device = passes[0].outputs.precision, compute.device
    if precision == "bfloat16":
        warn_of_slow_bfloat16(device, progress)
    if device.type != "cpu":
        cache = None  # a GPU runs a network again sooner than the host hashes and stores its output
    images: Counter[int] = Counter()
    for each in missing:
        images.update(dict.fromkeys(each.backbones, each.images))
    preprocesses = {place: member_spec(groups[place][0]).preprocess for place in images}
    size, reducer = load_size(preprocesses.values(), compute), PatchReducer(files, run, device)
    patches = cache is not None or any(passes[each.target].outputs.patches for each in missing)

    def requests(shard: _MissingShard) -> Iterator[BatchRequest]:
        target, needed = passes[shard.target], [preprocesses[each] for each in shard.backbones]
        assert target.source is not None
        for rows in in_batches(*shard.span, size):
            yield BatchRequest(target.source, rows, needed, target.thumbnails)

    def load(place: int) -> BatchedPredictor:
        members, count = groups[place], images[place]
        read = partial(
            load_predictor, files, run.run, members, compute, precision, count, progress, patches
        )
        which = precision, *(each.digest for each in members)
        return BatchedPredictor(cache.predictor(which, read) if cache else read(), device, size)

    def with_calls(shards: list[_MissingShard]) -> Iterator[tuple[Decoded, list[PredictorCall]]]:
        for shard in shards:
            for rows in in_batches(*shard.span, size):
                reduction = partial(reducer.reduction, passes[shard.target].outputs, rows)
                calls = [
                    PredictorCall(predictors[n], reduction(groups[n][0])) for n in shard.backbones
                ]
                yield next(batches), calls

    with decode_ahead([batch for each in missing for batch in requests(each)], device) as batches:
        predictors, started = {n: load(n) for n in sorted(images)}, time.perf_counter()
        with progress.task(f"Scoring {run.run}", sum(each.images for each in missing)) as task:
            # `infer` runs ahead, so it gets no other images until the patch sample is stored.
            for _, stage in groupby(missing, lambda e: passes[e.target].outputs.has_patch_sample):
                shards = list(stage)
                with closing(infer(with_calls(shards), predictors.values(), device)) as results:
                    for each in shards:
                        task.status(passes[each.target].name)
                        parts = _take(results, each.images, task)
                        _write_shard(passes[each.target], each, groups, parts, timing)
    if precision == "float32":
        suggest_bfloat16(device, time.perf_counter() - started, progress)


def _take(results: Iterator[BatchResult], images: int, task: Task) -> list[BatchResult]:
    """Return the next results, which have that many images."""
    parts = []
    while images:
        parts.append(next(results))
        task.advance(count := len(parts[-1].decoded.jpegs))
        images -= count
    return parts


def _write_shard(
    target: Pass,
    missing: _MissingShard,
    groups: list[list[Member]],
    parts: list[BatchResult],
    timing: _Timing,
) -> None:
    _write_thumbnails(target.outputs, missing.shard, [part.decoded for part in parts])
    for turn, place in enumerate(missing.backbones):
        members = groups[place]
        _write_outputs(target, missing.shard, members, [part.outputs[turn] for part in parts])
        seconds = sum(part.seconds[turn] for part in parts)
        for member in members:
            timing.add(member.digest, seconds / len(members), missing.images)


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


def _write_thumbnails(outputs: Outputs, shard: int, parts: list[Decoded]) -> None:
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
