"""The forward pass: filling in the shards of logits and features that a run still lacks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from pipeline.data.batches import in_batches
from pipeline.data.source import Source
from pipeline.device import Compute, warn_of_slow_bfloat16
from pipeline.models.engine import Engine
from pipeline.models.members import load_network
from pipeline.progress import Progress
from pipeline.ranks import World
from pipeline.scoring.inference import Done, Work, infer, load_size
from pipeline.scoring.outputs import Outputs, check_logits
from store.db import thumbnails
from store.db.files import Files
from store.errors import UserError
from store.records import Member, RunRecord


@dataclass(frozen=True)
class Pass:
    """A source to run the members over, and where their outputs go."""

    name: str
    source: Source | None
    outputs: Outputs
    thumbnails: bool = True


Missing = tuple[int, int, list[Member]]
"""A pass's place in the list, one of its shards, and the members that have yet to see it."""


def _missing(run: RunRecord, passes: Sequence[Pass]) -> list[Missing]:
    # Identical members share their outputs, and so do datasets of the same images.
    members = list({member.digest: member for member in reversed(run.members)}.values())
    members.sort(key=lambda member: member.member)
    found = []
    for index in {
        each.outputs.folder: index for index, each in enumerate(passes) if each.source is not None
    }.values():
        outputs = passes[index].outputs
        for shard in outputs.shards:
            lacking = [member for member in members if not outputs.has(member, shard)]
            if lacking or not outputs.has_pictures(shard):
                found.append((index, shard, lacking or members[:1]))
    return found


def forward(
    files: Files,
    run: RunRecord,
    passes: Sequence[Pass],
    compute: Compute,
    world: World,
    progress: Progress,
) -> dict[str | None, float]:
    """Write the missing shards, and return the seconds an image that each member digest took."""
    mine = world.share(world.agree(lambda: _missing(run, passes)))
    seconds, images = _run(files, run, passes, mine, compute, progress) if mine else ({}, {})
    total_seconds: Counter[str | None] = Counter()
    total_images: Counter[str | None] = Counter()
    for their_seconds, their_images in world.gather((seconds, images)):
        total_seconds.update(their_seconds)
        total_images.update(their_images)
    return {digest: total_seconds[digest] / count for digest, count in total_images.items()}


def _run(
    files: Files,
    run: RunRecord,
    passes: Sequence[Pass],
    missing: list[Missing],
    compute: Compute,
    progress: Progress,
) -> tuple[dict[str | None, float], dict[str | None, int]]:
    bfloat16 = passes[0].outputs.precision == "bfloat16"
    if bfloat16:
        warn_of_slow_bfloat16(compute.device, progress)
    needed = {member.member: member for _, _, members in missing for member in members}
    engines = {
        number: Engine(
            load_network(files, run.run, member),
            compute.device,
            compute.batch_size,
            bfloat16,
            compute.compiled,
        )
        for number, member in needed.items()
    }
    size = load_size(list(engines.values()), compute.device)
    spans = [passes[index].outputs.span(shard) for index, shard, _ in missing]
    work = (
        Work(each.source, indices, [engines[member.member] for member in members], each.thumbnails)
        for (index, _, members), span in zip(missing, spans, strict=True)
        for each in [passes[index]]
        for indices in in_batches(*span, size)
    )
    seconds = dict.fromkeys((member.digest for member in needed.values()), 0.0)
    images = dict.fromkeys(seconds, 0)
    results = infer(work, list(engines.values()), compute.device)
    total = sum(stop - start for start, stop in spans)
    with closing(results), progress.task(f"Scoring {run.run}", total) as task:
        for (index, shard, members), (start, stop) in zip(missing, spans, strict=True):
            if shard == 0:
                task.status(passes[index].name)
            parts = []
            for done in islice(results, len(range(start, stop, size))):
                parts.append(done)
                task.advance(len(done.jpegs))
            _write(passes[index], shard, members, parts)
            for place, member in enumerate(members):
                seconds[member.digest] += sum(done.seconds[place] for done in parts)
                images[member.digest] += stop - start
    return seconds, images


def _write(target: Pass, shard: int, members: list[Member], parts: list[Done]) -> None:
    outputs, start = target.outputs, target.outputs.span(shard)[0]
    if not outputs.has_pictures(shard):
        sizes = np.concatenate([done.batch.sizes for done in parts])
        digests = np.concatenate([done.batch.digests for done in parts])
        columns = [digests, *sizes.T.copy(), [jpeg for done in parts for jpeg in done.jpegs]]
        thumbnails.write_shard(outputs.folder, shard, pa.table(columns, schema=thumbnails.SCHEMA))
    for place, member in enumerate(members):
        logits = np.concatenate([done.logits[place] for done in parts])
        features = np.concatenate([done.features[place] for done in parts])
        check_logits(logits, member.member, start, repr(target.name))
        if not (finite := np.isfinite(features).all(-1)).all():
            raise UserError(
                f"Member {member.member} has features that are not finite for sample "
                f"{start + int(finite.argmin())} of {target.name!r}. Leave that member out."
            )
        outputs.write(member, shard, logits, features)
