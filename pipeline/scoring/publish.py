"""Step 4 of scoring: write the datasets that changed to the database, in one transaction.

`derive_results` first compares the plan with the store, so that only those datasets are derived.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import pyarrow as pa
import torch

from pipeline.device import CPU
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.runs import publishing, warn_of_lost_thresholds
from pipeline.scoring.datasets import PlannedDataset
from pipeline.scoring.derive import Derivation, derivation_of, derive_all, score_info, warn_of_noise
from pipeline.scoring.outputs import Outputs
from pipeline.scoring.repair import with_published_scores
from pipeline.scoring.seen_images import ImageSet, record_seen
from store.analysis.summary import sampling_notes
from store.analysis.thresholds import saved_thresholds
from store.db.files import Files, delete
from store.db.reader import Store, find_run
from store.errors import comma_list
from store.records import NO_LABEL, Dataset, RunRecord
from store.wording import command


@dataclass(frozen=True)
class _Update:
    """A planned dataset, with its database row and the files of its scores."""

    planned: PlannedDataset
    record: Dataset
    derivation: Derivation


@dataclass(frozen=True)
class DerivedResults:
    """A run's datasets with their scores computed, ready to publish."""

    run: RunRecord
    updates: list[_Update]
    outdated: list[_Update]
    """Those of `updates` that differ from the stored datasets."""
    fresh: bool
    """Whether the run is new, or replaces the run of that name."""


def derive_results(
    files: Files,
    run: RunRecord,
    datasets: Sequence[PlannedDataset],
    ranks: ProcessGroup,
    progress: Progress,
    fresh: bool = False,
    device: torch.device = CPU,
) -> DerivedResults:
    """Compute the scores of the datasets that differ from the stored ones, or of all if `fresh`."""
    with nullcontext() if fresh else Store.open(files.database) as store:
        updates = {each.name: _plan_update(each, files, run, store) for each in datasets}
        stale = [n for n, each in updates.items() if not (store and _is_current(each, store, run))]
    names = ranks.broadcast(lambda: stale)
    outdated = [updates[name] for name in names]
    # Datasets with the same images and labels share their scores.
    derivations = {each.derivation.folder: each.derivation for each in outdated}
    derive_all(files, run, list(derivations.values()), ranks, progress, device)
    return DerivedResults(run, list(updates.values()), outdated, fresh)


def publish_results(
    files: Files,
    results: DerivedResults,
    ranks: ProcessGroup,
    progress: Progress,
    seen: Sequence[ImageSet] = (),
) -> list[str]:
    """Write whatever changed to the database, and return the names of the changed datasets.

    `seen`, if any, replace the sets that the run has learned from.
    """
    run, outdated = results.run, results.outdated
    if ranks.is_main:
        if outdated or results.fresh or seen or run != find_run(files.database, run.run):
            _publish(files, run, outdated, results.fresh, seen, progress)
        # For all datasets, since an earlier job may have been killed right after publishing.
        for each in results.updates:
            delete(each.derivation.scratch)
    return [each.planned.name for each in outdated]


def update_results(
    files: Files,
    run: RunRecord,
    datasets: Sequence[PlannedDataset],
    ranks: ProcessGroup,
    progress: Progress,
    fresh: bool = False,
    seen: Sequence[ImageSet] = (),
) -> list[str]:
    """`derive_results` on the CPU, then `publish_results`."""
    results = derive_results(files, run, datasets, ranks, progress, fresh)
    return publish_results(files, results, ranks, progress, seen)


def note_changes(run: str, changed: Sequence[str], progress: Progress) -> None:
    """Report which datasets were published, and suggest the next command."""
    if changed:
        steps = f"`{command('report', run)}`, or `{command('app')}`"
        progress.note(f"Stored {comma_list(changed, 12)} in {run!r}. Next: {steps}")
    else:
        progress.note(f"The run {run!r} is up to date.")


def _plan_update(
    planned: PlannedDataset, files: Files, run: RunRecord, store: Store | None
) -> _Update:
    derivation = derivation_of(files, run, planned, store)
    record = Dataset(
        dataset=planned.name,
        role=planned.role,
        samples=planned.samples,
        members=len(run.members),
        source=planned.source,
        fingerprint=planned.fingerprint,
        recipe=derivation.recipe,
        ood_group=planned.group,
        folder=files.relative(derivation.outputs.folder),
        subsets=files.relative(derivation.subsets),
        groups_stated=planned.groups_stated,
        independent=planned.independent,
        overlap_checked=planned.overlap_checked,
        hides_originals=planned.hides_originals,
    )
    return _Update(planned, record, derivation)


def _is_current(update: _Update, store: Store, run: RunRecord) -> bool:
    """Return whether the store has exactly this dataset, including its sample names."""
    planned = update.planned
    if update.record not in store.datasets(run.run):
        return False
    old, new = store.sampling(run.run, planned.name), planned.sampling
    if not old.counts_like(new) or (old.left_out, old.names) != (new.left_out, new.names):
        return False
    if planned.origin is None:
        return True
    names = store.sources(run.run, planned.name)
    same = all(name == planned.origin(sample) for sample, name in enumerate(names))
    return (
        same
        and store.skipped(run.run, planned.name) == list(planned.skipped)
        and store.metadata(run.run, planned.name) == planned.metadata
    )


def _publish(
    files: Files,
    run: RunRecord,
    updates: list[_Update],
    fresh: bool,
    seen: Sequence[ImageSet],
    progress: Progress,
) -> None:
    with publishing(files, run.run) as writer:
        if fresh and run.run in writer.run_names():
            writer.remove_run(run.run)
        writer.put_run(run)
        if seen:
            record_seen(writer, run.run, seen)
        thresholds = saved_thresholds(writer, run.run)
        for update in updates:
            planned, rows = update.planned, update.derivation.rows(run.members)
            if planned.origin is not None:
                samples = _sample_rows(planned, update.derivation.outputs, run.has_networks)
                rows = replace(
                    rows, samples=samples, skipped=planned.skipped, metadata=planned.metadata
                )
            rows = with_published_scores(writer, run, update.record, rows)
            writer.put_dataset(run.run, update.record, rows, planned.sampling)
        if updates:
            writer.put_score_info(run.run, score_info(run, updates[0].derivation, progress))
        notes = sampling_notes(writer, run, [each.record for each in updates])
    for note in notes:
        progress.note(note)
    if updates:
        warn_of_noise(files, run, progress)
    warn_of_lost_thresholds(files, run.run, thresholds, progress)


def _sample_rows(
    planned: PlannedDataset, outputs: Outputs, has_images: bool
) -> Iterator[pa.RecordBatch]:
    """Yield a dataset's rows of the samples table, one shard at a time."""
    assert planned.origin is not None
    for shard in outputs.shards:
        start, stop = outputs.span(shard)
        columns = {"source": pa.array(map(planned.origin, range(start, stop)), pa.string())}
        if planned.labels is not None:
            labels = planned.labels[start:stop]
            columns["label"] = pa.array(labels, mask=labels == NO_LABEL)
        if has_images:
            table = outputs.read_thumbnails(shard).select(["digest", "width", "height"])
            columns |= {name: table[name].combine_chunks() for name in table.column_names}
        yield pa.record_batch(columns)
