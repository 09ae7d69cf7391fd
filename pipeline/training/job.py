"""Training a run: matching the request with the store, and making the members that it lacks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.runs import check_name, publishing, replace_damaged_store
from pipeline.training.advice import advise_after, advise_before
from pipeline.training.config import (
    as_begun,
    config_of,
    difference_from,
    refusal,
    stored_settings,
)
from pipeline.training.frozen import compute_features, fit_heads
from pipeline.training.loop import DivergedError
from pipeline.training.networks import train_networks
from pipeline.training.recipe import prepare
from pipeline.training.schedule import Draw, Schedule
from pipeline.training.settings import TrainSettings, layered
from pipeline.training.work import TrainJob as TrainJob
from pipeline.training.work import Work, keep_images, publish, validation_rows
from store.db.files import Files
from store.db.reader import Store, find_run
from store.errors import counted, listed
from store.records import RunRecord
from store.wording import SOURCE, command, option


def train_run(job: TrainJob, files: Files, ranks: ProcessGroup, progress: Progress) -> RunRecord:
    """Train what the run lacks, and publish it."""
    check_name("run", job.run)
    asked = layered(job.wanted.settings)
    replace_damaged_store(files, job.overwrite, progress)
    seen = find_run(files.database, job.run)
    # An experiment's file is the whole truth: a line deleted from it must count as a change.
    inherited = {} if job.overwrite or job.experiment else stored_settings(seen, asked)
    if inherited and "data" not in job.wanted.settings and asked.get("data", "").startswith("./"):
        del asked["data"]  # a preset's path only says where the data usually lies
    given = inherited | asked
    fresh = prepare(
        replace(job.wanted, settings=given), files, progress, seen if inherited else None
    )
    _note_unused(fresh.settings, asked, progress)
    with ranks.lock_run(files, job.run, progress):
        existing = ranks.broadcast(lambda: find_run(files.database, job.run))
        # An experiment overwrites only the runs whose settings have changed.
        replaced = job.overwrite and not job.experiment
        recipe = as_begun(fresh, given, files, job.run, existing, replaced)
        config = config_of(recipe, job.compute.device)
        difference = existing and difference_from(existing, config, files)
        if existing and difference and not job.overwrite:
            raise refusal(files, existing, difference, inherited.keys() - asked.keys())
        grown = None if difference else existing
        work = Work(job, files, recipe, config, grown, existing if difference else None)
        kept = [Draw(each.chain or 0, each.epoch or 0) for each in grown.members] if grown else []
        draws = Schedule(recipe.settings).members(kept)
        if grown and draws == kept:
            progress.note(f"The run {job.run!r} already has its {counted(len(kept), 'member')}.")
            if "validation" in asked and config["validation"] != grown.config.get("validation"):
                progress.note(
                    f"{option('validation')} is measured while members train, and none do. For "
                    f"their accuracy now: {command('score', job.run, id=SOURCE)}"
                )
            # Which writes lost digests of the training images again.
            ranks.broadcast(lambda: keep_images(work, None, progress))
            return ranks.broadcast(lambda: _joined(grown, job, files))
        advise_before(recipe, progress)
        train = _train_heads if recipe.settings.frozen else train_networks
        run, faults = train(work, draws, ranks, progress)
    if run is None or faults:
        saved = f"The {len(run.members)} finished members are kept in {run.run!r}." if run else ""
        raise DivergedError(" ".join([*faults, saved or "The store is unchanged."]))
    return run


def _note_unused(settings: TrainSettings, asked: Mapping[str, Any], progress: Progress) -> None:
    if unused := sorted(settings.idle & asked.keys()):
        who = option("frozen", True) if settings.frozen else f"The method {settings.method}"
        progress.note(f"{who} doesn't use {listed(unused, 20)}.")


def _joined(run: RunRecord, job: TrainJob, files: Files) -> RunRecord:
    """A finished run, counted among the experiment's if it was trained on its own before."""
    if job.experiment and (run.experiment, run.arm) != (job.experiment, job.arm):
        run = replace(run, experiment=job.experiment, arm=job.arm)
        with publishing(files, job.run) as writer:
            writer.put_run(run)
    return run


def _train_heads(
    work: Work, draws: list[Draw], ranks: ProcessGroup, progress: Progress
) -> tuple[RunRecord | None, list[str]]:
    """The ranks share the backbone's pass, and the first fits the heads."""
    job, files, recipe, grown = work.job, work.files, work.recipe, work.grown
    features = compute_features(job.run, recipe, grown, job.compute, files, ranks, progress)

    def finish() -> RunRecord:
        facts = keep_images(work, None, progress)
        digests = features.validation.digests() if features.validation else None
        rows = None if digests is None else validation_rows(work, digests, progress)
        numbers = [draw.chain for draw in draws[len(work.members) :]]
        penalty = grown.config["penalty"] if grown else None
        members, epochs, facts["penalty"] = fit_heads(
            job.run, recipe, features, rows, numbers, penalty, files, progress
        )
        advise_after(recipe, {epoch.chain: [epoch] for epoch in epochs}, progress)
        if grown:
            with Store.open(files.database) as store:
                epochs = store.epochs(job.run) + epochs
        return publish(work, work.members + members, epochs, facts, features.scoring)

    return ranks.broadcast(finish), []
