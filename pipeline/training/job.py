"""Training a run: matching the request with the store, and making the members that it lacks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.data.source import Indices
from pipeline.distributed import ProcessGroup
from pipeline.models.checkpoints import read_checkpoint
from pipeline.models.members import member_damage, member_spec, save_member
from pipeline.progress import Progress
from pipeline.runs import check_name, publishing, replace_damaged_store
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
from pipeline.training.checkpoints import ChainJournal
from pipeline.training.frozen import compute_features, fit_heads
from pipeline.training.loop import Course, DivergedError, TrainCompute, plan_course, train_chains
from pipeline.training.optimisers import Draw, Schedule
from pipeline.training.plan import TrainingPlan, TrainOptions, plan_training
from pipeline.training.resume import (
    as_begun,
    config_of,
    difference_from,
    refusal,
    stored_settings,
    training_folder,
)
from pipeline.training.settings import TrainSettings, layered
from pipeline.training.transfer import SUGGESTED_BACKBONE
from store.db.files import Files
from store.db.reader import Store, find_run
from store.errors import TrainingWarning, UserError, counted, listed
from store.records import Epoch, Member, RunRecord
from store.wording import SOURCE, command, option


@dataclass(frozen=True)
class TrainJob:
    """A request to train."""

    run: str
    wanted: TrainOptions
    compute: TrainCompute
    overwrite: bool = False
    experiment: str | None = None
    arm: str | None = None


@dataclass(frozen=True)
class Work:
    """A job, matched with the store."""

    job: TrainJob
    files: Files
    recipe: TrainingPlan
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
    fresh = plan_training(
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


def train_networks(
    work: Work, draws: list[Draw], ranks: ProcessGroup, progress: Progress
) -> tuple[RunRecord | None, list[str]]:
    """The run, if it has gained members, and the messages of the chains that diverged."""
    job, files, recipe = work.job, work.files, work.recipe
    new, folder = draws[len(work.members) :], training_folder(files, job.run, recipe)
    journals = {draw.chain: ChainJournal(folder, draw.chain) for draw in draws}
    if replaced := work.replaced:
        ranks.broadcast(lambda: _forget_damaged(files, replaced, journals))
    unfinished = ranks.broadcast(lambda: _unfinished(journals, new, progress))
    course = plan_course(recipe, job.compute, folder, progress) if unfinished else None
    facts = ranks.broadcast(lambda: keep_images(work, course, progress))
    if course and (validator := course.validator):
        digests = validator.feed.digests
        assert digests is not None
        rows = ranks.broadcast(lambda: validation_rows(work, digests, progress))
        course = replace(course, validator=replace(validator, rows=rows))
    chains, subgroup = ranks.assign_chains(unfinished, job.compute.device)
    mine = [journals[chain] for chain in chains]
    faults = train_chains(job.run, recipe, course, mine, subgroup, progress) if course else []
    faults = list(dict.fromkeys(fault for each in ranks.all_gather(faults) for fault in each))

    def finish() -> RunRecord | None:
        histories = _histories(files, work.grown, journals, new)
        advise_after(recipe, {chain: histories[chain] for chain in unfinished}, progress)
        made = [draw for draw in new if journals[draw.chain].weights(draw.epoch).exists()]
        if not made or (faults and work.replaced):
            return None
        members = _members_of(work, made, journals, histories)
        epochs = [epoch for history in histories.values() for epoch in history]
        return publish(work, members, epochs, facts)

    return ranks.broadcast(finish), faults


def _forget_damaged(files: Files, run: RunRecord, journals: Mapping[int, ChainJournal]) -> None:
    """Draws of store format 1 have no hash, so only their members' digests show damage."""
    for member in run.members:
        journal = journals.get(member.chain or 0)
        if journal and not member_spec(member).checksum and member_damage(files, run.run, member):
            journal.forget()


def _unfinished(
    journals: Mapping[int, ChainJournal], draws: list[Draw], progress: Progress
) -> list[int]:
    """The chains that have yet to give these draws. A damaged one starts again."""
    chains = sorted({draw.chain for draw in draws})
    for chain in chains:
        journal = journals[chain]
        journal.tidy()
        if not journal.is_whole(draw.epoch for draw in draws if draw.chain == chain):
            progress.note(f"Files of chain {chain} are missing or damaged, so it starts again.")
            journal.forget()
    return [chain for chain in chains if not journals[chain].finished]


def _histories(
    files: Files, grown: RunRecord | None, journals: Mapping[int, ChainJournal], new: list[Draw]
) -> dict[int, list[Epoch]]:
    """Each chain's epochs. Those of a chain that gives no new member are in the store."""
    stored: list[Epoch] = []
    if grown:
        with Store.open(files.database) as store:
            stored = store.epochs(grown.run)
    giving = {draw.chain for draw in new}
    known = {chain: [each for each in stored if each.chain == chain] for chain in sorted(journals)}
    return {
        chain: epochs if epochs and chain not in giving else journals[chain].history()
        for chain, epochs in known.items()
    }


def _members_of(
    work: Work,
    draws: list[Draw],
    journals: Mapping[int, ChainJournal],
    histories: Mapping[int, list[Epoch]],
) -> list[Member]:
    """The run's members, and one more for each draw."""
    recipe, members = work.recipe, work.members
    settings, spec = recipe.settings, recipe.spec
    if members:
        # New members must give the same kind of features as those that the run has.
        spec = member_spec(members[0]).model_copy(update={"arch": spec.arch})
    for chain, epoch in draws:
        path = journals[chain].weights(epoch)
        member = save_member(
            work.files,
            work.job.run,
            recipe.architecture,
            spec,
            read_checkpoint(path),
            members,
            path,
        )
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
    return members


_STEPS_FROM_SCRATCH, _STEPS_FROM_WEIGHTS = 300, 50
"""Below these, networks seldom fit their training images."""
_SMALL_BATCH = 32
_FITTED = 0.8


def advise_before(recipe: TrainingPlan, progress: Progress) -> None:
    """Say what the training starts from and in which form, and warn if it is too short."""
    settings = recipe.settings
    if settings.frozen:
        if recipe.start and len(recipe.start.parent.members) > 1:
            progress.note(f"The backbone is that of member 1 of {settings.init!r}.")
        return
    if recipe.architecture.published and not (settings.pretrained or settings.init):
        progress.note(
            f"{settings.arch} starts from random weights: its published ones are not used. "
            f"{option('pretrained', True)} fine-tunes those, and {option('frozen', True)} trains "
            "only heads on them."
        )
    if settings.scaled_output:
        progress.note("bayes-oe trains in the scaled form: a temperature of 1 is untempered.")
    elif settings.method == "bayes-oe":
        progress.note(
            f"bayes-oe trains in the unscaled form: a temperature of 1/{settings.annotators} is "
            "untempered."
        )
    _warn_of_few_steps(recipe, progress)


def _warn_of_few_steps(recipe: TrainingPlan, progress: Progress) -> None:
    settings, samples = recipe.settings, len(recipe.data.labelled)
    batch = min(settings.batch_size, samples)
    steps = settings.epochs * (samples // batch)
    enough = _STEPS_FROM_WEIGHTS if recipe.starts_trained else _STEPS_FROM_SCRATCH
    if steps >= enough:
        return
    smaller = min(batch, _SMALL_BATCH)
    epochs = max(settings.epochs, math.ceil(2 * enough / (samples // smaller)))
    remedy = f"{option('batch_size', smaller)} and {option('epochs', epochs)}"
    warning = (
        f"This training makes only {counted(steps, 'step')} ({counted(settings.epochs, 'epoch')} "
        f"of {samples:,} images in batches of {batch}), and a network seldom fits in under "
        f"{enough}. Train with {remedy}, under another name."
    )
    if not recipe.starts_trained:
        backbone = f"{option('arch', SUGGESTED_BACKBONE)} and {option('frozen', True)}"
        warning += f" For a few photos, {backbone} usually do far better."
    progress.warn(warning, TrainingWarning)


def advise_after(
    recipe: TrainingPlan, histories: Mapping[int, Sequence[Epoch]], progress: Progress
) -> None:
    """Report the validation accuracy, and warn of chains that end far from fitting."""
    settings = recipe.settings
    kind = "chain" if settings.samples_posterior else "member"
    last = {chain: history[-1] for chain, history in histories.items() if history}
    validated = {
        c: e.validation_accuracy for c, e in last.items() if e.validation_accuracy is not None
    }
    if validated:
        found = listed((f"{value:.1%} ({kind} {c})" for c, value in validated.items()), 10)
        progress.note(f"Validation accuracy at the end: {found}.")
    # A first epoch's accuracy is mostly that of the untrained network.
    ends = {c: e.accuracy for c, e in last.items() if e.epoch > 1 or settings.frozen}
    # Always naming the commonest class is guessing too, however accurate.
    commonest = np.bincount(recipe.data.labels).max() / len(recipe.data.labels)
    chance = commonest + 0.15 * min(commonest, 1 - commonest)
    guessing = [c for c, value in ends.items() if value < chance]
    unfitted = [c for c, value in ends.items() if value < _FITTED and c not in guessing]
    slower = f"Lower {option('learning_rate')}, or train for longer."
    longer = f"Raise {option('epochs')} from {settings.epochs}, or take a larger {option('arch')}."
    if settings.frozen:
        slower = longer = (
            "The backbone's features don't tell these classes apart. Check the labels, or "
            f"fine-tune it with {option('pretrained', True)} instead."
        )
    if guessing:
        progress.warn(
            f"Training ends no better than guessing for {kind} {listed(guessing)}. {slower}",
            TrainingWarning,
        )
    if unfitted:
        progress.warn(
            f"Training ends far from fitting for {kind} {listed(unfitted)}, with up to "
            f"{1 - min(ends[c] for c in unfitted):.0%} error on the training images. {longer}",
            TrainingWarning,
        )
