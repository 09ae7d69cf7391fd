"""The `score` and `rescore` jobs.

Scoring has four steps, each in its own module:

1. `plan` opens and validates the sources.
2. `forward` runs the networks, and stores their logits and features.
3. `derive` computes the scores from those files.
4. `publish` writes the results to the database.

Each step skips work whose files exist, so an interrupted job resumes. `rescore` is steps 3 and 4.
"""

import os
import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from pipeline.data.classes import Labels, numbered
from pipeline.data.references import IN_MEMORY
from pipeline.device import CPU
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.runs import already_exists, check_name
from pipeline.scoring.datasets import PlannedDataset, stored_dataset
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.member_scores import fit_labels_path, fit_outputs, fit_set_outputs
from pipeline.scoring.neighbours import save_neighbours
from pipeline.scoring.outputs import Outputs
from pipeline.scoring.overlap import Findings, check_overlap, find_sampling
from pipeline.scoring.perturbation import perturb
from pipeline.scoring.plan import ScoringPlan, nothing_to_score, plan_scoring
from pipeline.scoring.publish import derive_results, publish_results
from pipeline.scoring.repair import Repair, with_repair
from pipeline.scoring.requests import Changes, ScoreJob, check_requests
from pipeline.scoring.seen_images import ImageSet, completed_sets, seen_sets
from store.db.array_files import save_array
from store.db.files import Files, atomic_write, key
from store.db.reader import Store, find_run
from store.errors import DataWarning, UserError, comma_list
from store.records import ID, Dataset, RunRecord, now
from store.run_config import FitData
from store.wording import FILE, RUN, SOURCE, command, option

_SUSPICIOUS_ERROR_RATE = 0.5
_MIN_ACCURACY_GAIN = 0.15
"""The gain in accuracy that shows another class order to be the right one."""


# Score


def score_run(job: ScoreJob, files: Files, ranks: ProcessGroup, progress: Progress) -> list[str]:
    """Run a scoring job, and return the names of the datasets that changed."""
    check_requests(job.requests)
    with Store.open(files.database) as store:
        stored, has_datasets = store.run(job.run), bool(store.datasets(job.run))
    if job.is_bare and (stored.method == "imported-logits" or not has_datasets):
        with ranks.lock_run(files, job.run, progress):
            _repair_only(files, job.run, has_datasets, ranks, progress)
        return []
    _check_has_networks(stored)
    with ranks.lock_run(files, job.run, progress):
        plan = plan_scoring(job, files, progress)
        _check_same_on_all_ranks(plan, ranks)
        with Store.open(files.database) as store:
            check_overlap(job.run, plan.datasets, seen_sets(store, plan.run))
        repair = Repair(files, plan.run, plan.datasets, progress, job.compute, plan.opened)
        repair.lost = ranks.broadcast(lambda: _repair_files(job, plan, repair))

        def work() -> list[str]:
            return _execute(job, plan, files, ranks, progress)

        changed = with_repair(files, job.run, progress, work, ranks.size, repair)
    if ranks.is_main and stored.method == "registered" and ID in changed:
        _warn_of_high_error_rate(files, job.run, progress)
    if job.is_bare:
        repair.raise_lost()
    repair.warn_of_lost()
    return changed


def _execute(
    job: ScoreJob, plan: ScoringPlan, files: Files, ranks: ProcessGroup, progress: Progress
) -> list[str]:
    """Carry out a plan: forward, derive, publish. Returns the names of the changed datasets."""
    if ranks.is_main and plan.fit and plan.fit.labels is not None:
        save_array(fit_labels_path(files, plan.fit.record), plan.fit.labels)
    compute, passes = job.compute, _passes(plan, files)
    seconds = forward(files, plan.run, passes, compute, ranks, progress, job.cache)

    # Groups and overlap need the digests and features that the forward pass has just stored.
    seen: list[ImageSet] = []  # filled only on the main rank, which publishes
    found = ranks.broadcast(lambda: _check_decoded(plan, files, seen, progress))
    datasets = [replace(each, **found[each.name]._asdict()) for each in plan.datasets]

    perturb(files, plan.run, plan.datasets, plan.opened, compute, ranks, progress)
    ranks.broadcast(lambda: save_neighbours(files, plan, progress))

    members = [
        replace(each, seconds_per_image=each.seconds_per_image or seconds.get(each.digest))
        for each in plan.run.members
    ]
    run = replace(plan.run, members=members)
    results = derive_results(files, run, datasets, ranks, progress, device=compute.device)
    return publish_results(files, results, ranks, progress, seen)


def _passes(plan: ScoringPlan, files: Files) -> list[Pass]:
    """List the forward passes: one for each dataset, the fit data and each set of outliers."""
    passes = [
        Pass(each.name, plan.sources.get(each.name), each.outputs(files, plan.run))
        for each in plan.datasets
    ]
    if fit := plan.run.active_fit:
        outputs = fit_set_outputs(files, plan.run, fit)
        source = plan.fit.source if plan.fit else None
        # Thumbnails of fit images are made on demand, unless the images cannot be reopened.
        passes.append(Pass("the fit data", source, outputs, fit.source.startswith(IN_MEMORY)))
        opened = {each.fingerprint: each for each in plan.outliers}
        for each in plan.run.fitting.outliers:
            outputs = fit_set_outputs(files, plan.run, each)
            passes.append(Pass("the outliers", opened.get(each.fingerprint), outputs))
    return passes


def _check_decoded(
    plan: ScoringPlan, files: Files, seen: list[ImageSet], progress: Progress
) -> dict[str, Findings]:
    """Check the class order, and find each dataset's groups and overlap with other sets.

    If the sets that the run has learned from have changed, they are appended to `seen`.
    """
    for dataset in plan.datasets:
        if dataset.name in plan.sources and dataset.labels is not None:
            _check_class_order(plan.run, dataset.labels, dataset.outputs(files, plan.run))
    if plan.fit and plan.fit.labels is not None:
        outputs = fit_outputs(files, plan.fit.record, plan.run.scoring.precision)
        _check_class_order(plan.run, plan.fit.labels, outputs)
    with Store.open(files.database) as store:
        sets = completed_sets(store, plan.run, plan.fit_sources, progress)
        if any(each.is_new for each in sets) or len(sets) != len(store.seen_sets(plan.run.run)):
            seen += [replace(each, is_new=False) for each in sets]
        return find_sampling(store, plan.run, plan.datasets, plan.sources, sets)


def _check_class_order(run: RunRecord, labels: Labels, outputs: Outputs) -> None:
    """Raise if the classes are numbered but the network uses `ImageFolder`'s order: 0, 1, 10, 2."""
    as_text = sorted(run.class_names)
    is_numbered = run.has_classifier and list(run.class_names) == numbered(len(as_text))
    if run.method != "registered" or not is_numbered:
        return
    predictions = outputs.predictions(run.members[0])
    right = int((predictions == labels).sum())
    right_as_text = int((np.array(as_text).astype(np.int64)[predictions] == labels).sum())
    if right_as_text - right > max(2, _MIN_ACCURACY_GAIN * len(labels)):
        given = tuple(as_text) if len(as_text) <= 30 else FILE
        raise UserError(
            "The network's outputs follow the class numbers sorted as text "
            f"({comma_list(as_text)}), as torchvision's ImageFolder does: {right_as_text:,} of "
            f"{len(labels):,} predictions are right that way, and {right:,} by number. Register it "
            f"under a new name with its classes in that order: {option('classes', given)}"
        )


def _check_has_networks(run: RunRecord) -> None:
    if not run.has_networks:
        raise UserError(
            f"The run {run.run!r} was imported, and has no networks to score images with. Import "
            "more results into it, or make another run of its checkpoints: "
            f"{command('register', RUN, model=FILE)}"
        )


def _check_same_on_all_ranks(plan: ScoringPlan, ranks: ProcessGroup) -> None:
    """Raise unless all ranks opened the same data, since they divide its shards among them."""
    mine = {repr(each.name): each.fingerprint for each in plan.datasets}
    if plan.fit:
        mine["the fit data"] = plan.fit.record.fingerprint
    mine["the outliers"] = key([each.fingerprint for each in plan.outliers])
    first, *others = ranks.all_gather(mine)
    if differing := {name for each in others for name, _ in each.items() ^ first.items()}:
        raise UserError(
            f"The ranks have different images for {comma_list(sorted(differing))}. Give every rank "
            "the whole dataset, in the same order and without random transforms."
        )


def _warn_of_high_error_rate(files: Files, run: str, progress: Progress) -> None:
    with Store.open(files.database) as store:
        errors = store.classification(run, ID)
    if errors and errors[-1].error > _SUSPICIOUS_ERROR_RATE:
        progress.warn(
            f"{errors[-1].error:.0%} of id is misclassified. If that is too many, check what the "
            f"run was registered with: the size, mean and std, and {option('classes')} in the "
            "order of the outputs.",
            DataWarning,
        )


def _repair_only(
    files: Files, run: str, has_datasets: bool, ranks: ProcessGroup, progress: Progress
) -> None:
    """Verify and repair the files of a run that has no images to score."""
    repair = Repair.of_stored(files, run, progress)

    def check() -> tuple[list[str], bool]:
        repair.code_and_weights()
        repair.outputs()
        return repair.lost, repair.rebuilt

    repair.lost, rebuilt = ranks.broadcast(check)
    repair.raise_lost()
    if not (has_datasets or rebuilt):
        raise nothing_to_score()


def _repair_files(job: ScoreJob, plan: ScoringPlan, repair: Repair) -> list[str]:
    """Repair the files that the job needs. Returns the messages for what cannot be rebuilt."""
    if job.is_bare:
        repair.code_and_weights()
        repair.outputs()
    else:
        repair.outputs(plan.sources, fit=bool(plan.fit_sources))
    return repair.lost


# Rescore


@dataclass(frozen=True)
class RescoreJob:
    """A request to recompute the scores of a run, or of a copy of it, with new settings."""

    run: str
    changes: Changes
    copy_as: str | None = None
    overwrite: bool = False
    device: torch.device = CPU

    @property
    def target(self) -> str:
        """The name of the run that is written."""
        return self.run if self.copy_as is None else self.copy_as


def rescore_run(
    job: RescoreJob, files: Files, ranks: ProcessGroup, progress: Progress
) -> list[str]:
    """Recompute scores from stored outputs, and return the names of the datasets that changed."""
    name, target = job.run, job.target
    check_name("run", target)
    with Store.open(files.database) as store:
        store.run_id(name)
    with ExitStack() as stack:
        # Lock in sorted order, so that copying A to B and B to A at once cannot deadlock.
        for each in sorted({name, target}):
            stack.enter_context(ranks.lock_run(files, each, progress))
        work = partial(_rescore, job, files, ranks, progress)
        return with_repair(files, name, progress, work, ranks.size)


def check_outputs(run: RunRecord, datasets: list[Dataset]) -> None:
    """Raise unless every member has stored logits for every dataset."""
    if run.method == "imported-scores":
        remedy = command("import_logits", RUN, id=FILE)
        raise UserError(f"The run {run.run!r} has scores but no logits. Import those: {remedy}")
    if not datasets:
        remedy = command("score", run.run, id=SOURCE)
        raise UserError(f"The run {run.run!r} has no logits yet. Score images first: {remedy}")
    if lacking := [each.dataset for each in datasets if each.members < len(run.members)]:
        raise UserError(
            f"The run {run.run!r} lacks some members' logits of {comma_list(lacking)}. Compute "
            f"them: {command('score', run.run)}"
        )


def _rescore(job: RescoreJob, files: Files, ranks: ProcessGroup, progress: Progress) -> list[str]:
    name, target = job.run, job.target
    with Store.open(files.database) as store:
        run = store.run(name)
        check_outputs(run, store.datasets(name))
        datasets = [stored_dataset(store, name, each) for each in store.datasets(name)]
        seen = []
        if target != name:
            seen = seen_sets(store, run)
            if (taken := find_run(files.database, target)) and not job.overwrite:
                raise already_exists(files, taken, f"with the method {taken.method}")
            run = ranks.broadcast(partial(_copy_run, files, run, target))
            datasets = [_with_samples(store, name, dataset) for dataset in datasets]
    run = replace(run, scoring=job.changes.applied(files, run, progress))
    results = derive_results(files, run, datasets, ranks, progress, target != name, job.device)
    return publish_results(files, results, ranks, progress, seen)


def _with_samples(store: Store, run: str, dataset: PlannedDataset) -> PlannedDataset:
    """Add the stored sample names, skipped files and metadata, which a copy must write anew."""
    names = list(store.sources(run, dataset.name))
    skipped, metadata = store.skipped(run, dataset.name), store.metadata(run, dataset.name)
    return replace(dataset, origin=names.__getitem__, skipped=skipped, metadata=metadata)


def _copy_run(files: Files, run: RunRecord, name: str) -> RunRecord:
    """Hard-link a run's files under a new name, and return the record of the copy."""
    old, new = files.run_folder(run.run), files.run_folder(name)
    ignored = shutil.ignore_patterns("scores")
    shutil.copytree(old, new, copy_function=_link_or_copy, ignore=ignored, dirs_exist_ok=True)

    def moved(path: str) -> str:
        return files.relative(new / (files.root / path).relative_to(old))

    members = []
    for member in run.members:
        network = dict(member.network)
        if shared := network.get("shared"):
            network["shared"] = moved(shared)
        weights = member.weights and moved(member.weights)
        members.append(replace(member, weights=weights, network=network))

    def moved_set(images: FitData) -> FitData:
        return replace(images, folder=moved(images.folder))

    fitting = replace(
        run.fitting,
        fit=run.fitting.fit and moved_set(run.fitting.fit),
        outliers=tuple(map(moved_set, run.fitting.outliers)),
    )
    run = replace(run, fitting=fitting)
    return replace(run, run=name, members=members, experiment=None, arm=None, created_at=now())


def _link_or_copy(source: str, target: str) -> None:
    """Hard-link a file, or else copy it. An existing target may be damaged, so it is replaced."""
    if Path(target).exists() and Path(target).samefile(source):
        return
    if not Path(target).exists():
        with suppress(OSError):
            os.link(source, target)
            return
    with atomic_write(Path(target)) as copy:
        try:
            os.link(source, copy)
        except OSError:
            shutil.copyfile(source, copy)
