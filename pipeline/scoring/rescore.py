"""Scoring a run again from its stored logits and features, with no forward pass."""

import os
import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from pipeline.device import CPU
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.runs import already_exists, check_name
from pipeline.scoring.damage.retry import with_repair
from pipeline.scoring.datasets import PlannedDataset, stored_dataset
from pipeline.scoring.overlap import as_recorded, learned_images
from pipeline.scoring.publish import update_results
from pipeline.scoring.requests import Changes
from store.db.files import Files, whole_file
from store.db.reader import Store, find_run
from store.errors import UserError, listed
from store.records import Dataset, RunRecord
from store.wording import FILE, RUN, SOURCE, command


@dataclass(frozen=True)
class RescoreJob:
    """A request to change the scores of a run, or of a copy of it."""

    run: str
    changes: Changes
    copy_as: str | None = None
    overwrite: bool = False
    device: torch.device = CPU

    @property
    def target(self) -> str:
        """The run that changes."""
        return self.run if self.copy_as is None else self.copy_as


def rescore_run(
    job: RescoreJob, files: Files, ranks: ProcessGroup, progress: Progress
) -> list[str]:
    """Apply the new settings, and return the names of the datasets that changed."""
    name, target = job.run, job.target
    check_name("run", target)
    with Store.open(files.database) as store:
        store.run_id(name)
    with ExitStack() as stack:
        # In one order, so that two commands that copy crosswise cannot wait for each other.
        for each in sorted({name, target}):
            stack.enter_context(ranks.lock_run(files, each, progress))
        work = partial(_rescore, job, files, ranks, progress)
        return with_repair(files, name, progress, work, ranks.size)


def _rescore(job: RescoreJob, files: Files, ranks: ProcessGroup, progress: Progress) -> list[str]:
    name, target = job.run, job.target
    with Store.open(files.database) as store:
        run = store.run(name)
        check_outputs(run, store.datasets(name))
        datasets = [stored_dataset(store, name, each) for each in store.datasets(name)]
        learned = None
        if target != name:
            recorded = (as_recorded(store, name, each) for each in learned_images(files, run))
            learned = [replace(each, is_new=True) for each in recorded]
            if (taken := find_run(files.database, target)) and not job.overwrite:
                raise already_exists(files, taken, f"with the method {taken.method}")
            run = ranks.broadcast(partial(_copied, files, run, target))
            datasets = [_with_samples(store, name, dataset) for dataset in datasets]
    settings = job.changes.applied(files, run, progress)
    run = replace(run, scoring=settings.model_dump(mode="json"))
    return update_results(
        files, run, datasets, ranks, progress, target != name, job.device, learned
    )


def check_outputs(run: RunRecord, datasets: list[Dataset]) -> None:
    """Refuse a run that lacks some member's stored logits."""
    if run.method == "imported-scores":
        remedy = command("import_logits", RUN, id=FILE)
        raise UserError(f"The run {run.run!r} has scores but no logits. Import those: {remedy}")
    if not datasets:
        remedy = command("score", run.run, id=SOURCE)
        raise UserError(f"The run {run.run!r} has no logits yet. Score images first: {remedy}")
    if lacking := [each.dataset for each in datasets if each.members < len(run.members)]:
        raise UserError(
            f"The run {run.run!r} lacks some members' logits of {listed(lacking)}. Compute them: "
            f"{command('score', run.run)}"
        )


def _with_samples(store: Store, run: str, dataset: PlannedDataset) -> PlannedDataset:
    names = list(store.sources(run, dataset.name))
    skipped, metadata = store.skipped(run, dataset.name), store.metadata(run, dataset.name)
    return replace(dataset, origin=names.__getitem__, skipped=skipped, metadata=metadata)


def _copied(files: Files, run: RunRecord, name: str) -> RunRecord:
    """The run under another name, with links to its immutable files."""
    old, new = files.run_folder(run.run), files.run_folder(name)
    ignored = shutil.ignore_patterns("scores")
    shutil.copytree(old, new, copy_function=_link, ignore=ignored, dirs_exist_ok=True)

    def moved(path: str) -> str:
        return files.relative(new / (files.root / path).relative_to(old))

    members = []
    for member in run.members:
        network = dict(member.network)
        if shared := network.get("shared"):
            network["shared"] = moved(shared)
        weights = member.weights and moved(member.weights)
        members.append(replace(member, weights=weights, network=network))
    scoring = dict(run.scoring)
    if fit := scoring.get("fit"):
        scoring["fit"] = fit | {"folder": moved(fit["folder"])}
    return RunRecord(name, run.method, run.class_names, members, run.config, scoring)


def _link(source: str, target: str) -> None:
    """Link a file, or copy it. One that is there already may be damaged, and is replaced."""
    if Path(target).exists() and Path(target).samefile(source):
        return
    if not Path(target).exists():
        with suppress(OSError):
            os.link(source, target)
            return
    with whole_file(Path(target)) as copy:
        try:
            os.link(source, copy)
        except OSError:
            shutil.copyfile(source, copy)
