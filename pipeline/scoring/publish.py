"""Bringing a run's datasets up to date from their stored outputs, and publishing them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from pipeline.progress import Progress
from pipeline.ranks import World
from pipeline.runs import publishing
from pipeline.scoring.datasets import (
    PlannedDataset,
    check_outputs,
)
from pipeline.scoring.derive import Derivation
from pipeline.scoring.outputs import Outputs
from pipeline.scoring.recipe import derive_all, recipe, score_info
from store.db.files import Files, delete
from store.db.reader import Store, find_run
from store.errors import listed
from store.records import NO_LABEL, Dataset, RunRecord
from store.wording import command


def _samples(entry: PlannedDataset, outputs: Outputs, pictures: bool) -> Iterator[pa.RecordBatch]:
    assert entry.origin is not None
    described = outputs.pictures()
    for shard in outputs.shards:
        start, stop = outputs.span(shard)
        columns = {"source": pa.array(map(entry.origin, range(start, stop)), pa.string())}
        if entry.labels is not None:
            labels = entry.labels[start:stop]
            columns["label"] = pa.array(labels, mask=labels == NO_LABEL)
        if pictures:
            table = next(described)
            columns |= {name: table[name].combine_chunks() for name in table.column_names}
        yield pa.record_batch(columns)


def _is_current(files: Files, run: RunRecord, entry: PlannedDataset, dataset: Dataset) -> bool:
    """Whether the store already has this very dataset, down to its samples' names."""
    with Store.open(files.database) as store:
        if (
            dataset not in store.datasets(run.run)
            or not (files.root / str(dataset.subsets)).exists()
        ):
            return False
        if entry.origin is None:
            return True
        names = store.sources(run.run, entry.name)
        same = all(name == entry.origin(sample) for sample, name in enumerate(names))
        return same and store.skipped(run.run, entry.name) == list(entry.skipped)


def note_changes(run: str, changed: Sequence[str], progress: Progress) -> None:
    """Say which datasets were published, and what to do next."""
    if changed:
        steps = f"{command('report', run)}, or {command('app')}"
        progress.note(f"Stored {listed(changed, 12)} in {run!r}. Next: {steps}")
    else:
        progress.note(f"The run {run!r} is up to date.")


def update_results(
    files: Files,
    run: RunRecord,
    entries: Sequence[PlannedDataset],
    world: World,
    progress: Progress,
    fresh: bool = False,
) -> list[str]:
    """Publish the run and those entries that differ from the store's, and return their names.

    With `fresh`, the run is new, or replaces the one of its name.
    """
    work = {}
    for entry in entries:
        derivation = Derivation(entry.outputs(files, run), entry.labels, recipe(run, entry.labels))
        dataset = Dataset(
            entry.name, entry.role, entry.samples, len(run.members), entry.source,
            entry.fingerprint, derivation.recipe, entry.group,
            files.relative(derivation.outputs.folder), files.relative(derivation.subsets),
        )  # fmt: skip
        work[entry.name] = entry, dataset, derivation
    outdated = world.agree(
        lambda: [n for n, (e, d, _) in work.items() if fresh or not _is_current(files, run, e, d)]
    )
    for name in outdated:
        check_outputs(files, run, work[name][0])
    derivations = list({work[name][2].folder: work[name][2] for name in outdated}.values())
    derive_all(files, run, derivations, world, progress)
    if world.first:
        if outdated or fresh or run != find_run(files.database, run.run):
            _publish(files, run, [work[name] for name in outdated], fresh, progress)
        # Of every dataset, since a command may have been killed just after it published.
        for _, _, derivation in work.values():
            delete(derivation.scratch)
    return outdated


def _publish(
    files: Files,
    run: RunRecord,
    work: list[tuple[PlannedDataset, Dataset, Derivation]],
    fresh: bool,
    progress: Progress,
) -> None:
    with publishing(files, run.run) as writer:
        if fresh and run.run in writer.run_names():
            writer.remove_run(run.run)
        writer.put_run(run)
        for entry, dataset, derivation in work:
            rows = derivation.rows(run.members)
            if entry.origin is not None:
                samples = _samples(entry, derivation.outputs, bool(run.members[0].network))
                rows = replace(rows, samples=samples, skipped=entry.skipped)
            writer.put_dataset(run.run, dataset, rows)
        if work:
            writer.put_score_info(run.run, score_info(run, work[0][2], progress))
    if dropped := writer.dropped_thresholds:
        progress.warn(
            f"The scores behind the thresholds of {listed(dropped)} changed: recalibrate."
        )
