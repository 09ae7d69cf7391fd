"""A training job, and the steps that it takes whether it trains networks or only heads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.data.source import Indices
from pipeline.progress import Progress
from pipeline.runs import publishing
from pipeline.scoring.training_images import (
    TUNING,
    Digests,
    completed_training_sets,
    ensure_digests,
    inherit_images,
    load_digests,
    record_training_sets,
    save_digests,
    training_sets,
)
from pipeline.training.chains import TrainCompute
from pipeline.training.loop import Course
from pipeline.training.recipe import Recipe, Wanted
from store.db.files import Files
from store.errors import UserError, counted
from store.records import Epoch, Member, RunRecord
from store.wording import option


@dataclass(frozen=True)
class TrainJob:
    """A request to train."""

    run: str
    wanted: Wanted
    compute: TrainCompute
    overwrite: bool = False
    experiment: str | None = None
    arm: str | None = None


@dataclass(frozen=True)
class Work:
    """A job, matched with the store."""

    job: TrainJob
    files: Files
    recipe: Recipe
    config: Mapping[str, Any]
    grown: RunRecord | None
    """The stored run, if this is its own training."""
    replaced: RunRecord | None
    """The stored run, if it is another."""

    @property
    def members(self) -> list[Member]:
        """Those that the run has already."""
        return list(self.grown.members) if self.grown else []


def keep_images(work: Work, course: Course | None, progress: Progress) -> dict[str, Any]:
    """Keep the digests of all that the weights will have seen. Returns what the config adds."""
    run, files, recipe = work.job.run, work.files, work.recipe
    for name, source in recipe.data.sources.items():
        if course and (digests := course.streams[name].feed.digests) is not None:
            save_digests(files, run, source.fingerprint, digests)
        else:
            ensure_digests(files, run, source, recipe.spec.preprocess, progress)
    if recipe.settings.init is None:
        return {}
    known = work.grown.config.get("ancestors", []) if work.grown else []
    found = inherit_images(files, recipe.start.parent, run) if recipe.start else []
    return {"ancestors": known + [each for each in found if each not in known]}


def validation_rows(work: Work, digests: Digests, progress: Progress) -> Indices:
    """The validation images, of these digests, that the network has not been trained on."""
    run, files, recipe = work.job.run, work.files, work.recipe
    seen = [load_digests(files, run, each.fingerprint) for each in recipe.data.sources.values()]
    if recipe.start:
        inherited = training_sets(files, recipe.start.parent)
        seen += [each.digests for each in inherited if each.role != TUNING]
    trained_on = np.isin(digests, np.concatenate([each for each in seen if each is not None]))
    shared = int(trained_on.sum())
    if shared > len(digests) / 2:
        raise UserError(
            f"{shared:,} of the {len(digests):,} images of {option('validation')} are training "
            "images, so their accuracy would be too high. Give others: SOURCE::part=0-80% and "
            "SOURCE::part=80-100% split a source."
        )
    if shared:
        progress.note(f"Validation leaves out {counted(shared, 'training image')}.")
    return np.flatnonzero(~trained_on)


def publish(
    work: Work,
    members: list[Member],
    epochs: list[Epoch],
    facts: Mapping[str, Any],
    scoring: Mapping[str, Any] | None = None,
) -> RunRecord:
    """Store the run. `facts` go into its config, and `scoring` serves a new run."""
    job, grown = work.job, work.grown
    config = {**work.config, **facts, "seeds": [member.seed for member in members]}
    method, classes = work.recipe.settings.method, work.recipe.data.classes
    run = RunRecord(
        job.run, method, classes, members, config, scoring or {}, job.experiment, job.arm
    )
    if grown:
        if "unlisted" in grown.config:
            config["unlisted"] = grown.config["unlisted"]
        run = replace(grown, members=members, config=config)
        run = replace(run, experiment=job.experiment or run.experiment, arm=job.arm or run.arm)
    with publishing(work.files, job.run) as writer:
        if grown is None and job.run in writer.run_names():
            writer.remove_run(job.run)
        writer.put_run(run, epochs)
        sources = list(work.recipe.data.sources.values())
        record_training_sets(writer, job.run, completed_training_sets(writer, run, sources))
    return run
