"""Training a run: its chains dealt over the ranks, and their draws published as members."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.lineage import inherit_images
from pipeline.models.checkpoints import read_checkpoint
from pipeline.models.members import keep_member, member_spec
from pipeline.progress import Progress
from pipeline.ranks import World
from pipeline.runs import check_name, publishing
from pipeline.training.chains import TrainCompute, plan_course, train_chains
from pipeline.training.config import (
    as_begun,
    config_of,
    difference_from,
    refusal,
    stored_settings,
    training_folder,
)
from pipeline.training.journal import ChainJournal
from pipeline.training.loop import Course, DivergedError
from pipeline.training.recipe import Recipe, Wanted, prepare
from pipeline.training.schedule import Draw, Schedule
from pipeline.training.settings import layered
from pipeline.training_images import keep_digests, save_digests
from store.db.files import Files
from store.db.reader import find_run
from store.errors import counted, listed
from store.records import RunRecord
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


def train_run(job: TrainJob, files: Files, world: World, progress: Progress) -> RunRecord:
    """Train what the run lacks, and publish it."""
    check_name("run", job.run)
    asked = layered(job.wanted.settings)
    seen = find_run(files.database, job.run)
    # An experiment's file is the whole truth: a line deleted from it must count as a change.
    inherited = {} if job.overwrite or job.experiment else stored_settings(seen, asked)
    if inherited and "data" not in job.wanted.settings and asked.get("data", "").startswith("./"):
        del asked["data"]  # a preset's path only says where the data usually lies
    given = inherited | asked
    fresh = prepare(replace(job.wanted, settings=given), files, progress)
    if idle := sorted(fresh.settings.idle & asked.keys()):
        progress.warn(f"The method {fresh.settings.method} doesn't use {listed(idle, 20)}.")
    with world.owning(files, job.run, progress):
        existing = world.agree(lambda: find_run(files.database, job.run))
        # An experiment overwrites only the runs whose settings have changed.
        replaced = job.overwrite and not job.experiment
        recipe = as_begun(fresh, given, files, job.run, existing, replaced)
        config = config_of(recipe, job.compute.device)
        difference = existing and difference_from(existing, config, files)
        if existing and difference and not job.overwrite:
            raise refusal(existing, difference, inherited.keys() - asked.keys())
        grown = None if difference else existing
        kept = [Draw(each.chain or 0, each.epoch or 0) for each in grown.members] if grown else []
        draws = Schedule(recipe.settings).members(kept)
        if grown and draws == kept:
            progress.note(f"The run {job.run!r} already has its {counted(len(kept), 'member')}.")
            return world.agree(lambda: _joined(grown, job, files))
        _note_form(recipe, progress)
        folder = training_folder(files, job.run, recipe)
        journals = {draw.chain: ChainJournal(folder, draw.chain) for draw in draws}
        unfinished = world.agree(lambda: _unfinished(journals, draws[len(kept) :]))
        course = plan_course(recipe, job.compute, folder, progress) if unfinished else None
        config |= world.agree(lambda: _keep_images(job.run, recipe, course, grown, files, progress))
        chains, team = world.deal(unfinished, job.compute.device)
        mine = [journals[chain] for chain in chains]
        faults = train_chains(job.run, recipe, course, mine, team, progress) if course else []
        faults = list(dict.fromkeys(fault for each in world.gather(faults) for fault in each))

        def finish() -> RunRecord | None:
            _warn_of_guessing([journals[chain] for chain in unfinished], recipe, progress)
            made = [d for d in draws[len(kept) :] if journals[d.chain].weights(d.epoch).exists()]
            if not made or (faults and difference):
                return None
            return _publish(job, files, recipe, config, grown, made, journals)

        run = world.agree(finish)
    if run and (obstacle := member_spec(run.members[-1]).unstored):
        progress.warn(
            f"The network of {run.run!r} cannot be stored, since {obstacle}. Its weights are kept, "
            "but only this process can score with it."
        )
    if run is None or faults:
        saved = f"The {len(run.members)} finished members are kept in {run.run!r}." if run else ""
        raise DivergedError(" ".join([*faults, saved or "The store is unchanged."]))
    return run


def _note_form(recipe: Recipe, progress: Progress) -> None:
    settings = recipe.settings
    if settings.scaled_output:
        progress.note("bayes-oe trains in the scaled form: a temperature of 1 is untempered.")
    elif settings.method == "bayes-oe":
        progress.note(
            f"bayes-oe trains in the unscaled form: a temperature of 1/{settings.annotators} is "
            f"untempered. For a new run, {option('scaled_output', True)} usually fits better."
        )


def _joined(run: RunRecord, job: TrainJob, files: Files) -> RunRecord:
    """A finished run, counted among the experiment's if it was trained on its own before."""
    if job.experiment and (run.experiment, run.arm) != (job.experiment, job.arm):
        run = replace(run, experiment=job.experiment, arm=job.arm)
        with publishing(files, job.run) as writer:
            writer.put_run(run)
    return run


def _unfinished(journals: Mapping[int, ChainJournal], draws: list[Draw]) -> list[int]:
    for draw in draws:
        journal = journals[draw.chain]
        journal.tidy()
        if journal.finished and not journal.weights(draw.epoch).exists():
            journal.forget()
    return sorted({draw.chain for draw in draws if not journals[draw.chain].finished})


def _keep_images(
    run: str,
    recipe: Recipe,
    course: Course | None,
    grown: RunRecord | None,
    files: Files,
    progress: Progress,
) -> dict[str, Any]:
    """Keep the digests of all that the weights will have seen. Returns what the config adds."""
    for name, source in recipe.data.sources.items():
        if course and (digests := course.streams[name].feed.digests) is not None:
            save_digests(files, run, source.fingerprint, digests)
        else:
            keep_digests(files, run, source, recipe.spec.preprocess, progress)
    if recipe.start is None:
        return {}
    known = grown.config.get("ancestors", []) if grown else []
    found = inherit_images(files, recipe.start.parent, run)
    return {"ancestors": known + [each for each in found if each not in known]}


def _warn_of_guessing(journals: list[ChainJournal], recipe: Recipe, progress: Progress) -> None:
    guessing = []
    for journal in journals:
        history = journal.history()
        if len(history) > 1 and history[-1].accuracy < 1.15 / len(recipe.data.classes):
            guessing.append(journal.chain)
    if guessing:
        progress.warn(
            f"Training ends no better than guessing for chain {listed(guessing)}. Lower "
            f"{option('learning_rate')}, or train for longer."
        )


def _publish(
    job: TrainJob,
    files: Files,
    recipe: Recipe,
    config: dict[str, Any],
    grown: RunRecord | None,
    draws: list[Draw],
    journals: Mapping[int, ChainJournal],
) -> RunRecord:
    settings = recipe.settings
    spec = recipe.spec
    if grown:
        # New members must give the same kind of features as those that the run has.
        spec = member_spec(grown.members[0]).model_copy(update={"arch": spec.arch})
    histories = {chain: journal.history() for chain, journal in sorted(journals.items())}
    members = list(grown.members) if grown else []
    for chain, epoch in draws:
        path = journals[chain].weights(epoch)
        weights = read_checkpoint(path)
        member = keep_member(files, job.run, recipe.architecture, spec, weights, members, path)
        members.append(
            replace(
                member,
                seed=recipe.seed(chain),
                chain=chain,
                epoch=epoch,
                undef_bias=histories[chain][epoch - 1].undef_bias,
                annotators=settings.annotators if settings.method == "bayes-oe" else None,
            )
        )
    config = config | {"seeds": [member.seed for member in members]}
    classes = recipe.data.classes
    run = RunRecord(job.run, settings.method, classes, members, config, {}, job.experiment, job.arm)
    if grown:
        run = replace(grown, members=members, config=config)
        run = replace(run, experiment=job.experiment or run.experiment, arm=job.arm or run.arm)
    with publishing(files, job.run) as writer:
        if grown is None and job.run in writer.run_names():
            writer.remove_run(job.run)
        writer.put_run(run, [epoch for history in histories.values() for epoch in history])
    return run
