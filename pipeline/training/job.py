"""Training a run: its chains dealt over the ranks, and their draws published as members."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pipeline.data.source import Source
from pipeline.device import out_of_memory, warn_of_slow_bfloat16
from pipeline.models.checkpoints import read_checkpoint
from pipeline.models.members import count_parameters, keep_code, member_digest
from pipeline.models.network import takes_channels_last
from pipeline.progress import Progress
from pipeline.ranks import Team, World
from pipeline.runs import check_name, publishing
from pipeline.training.config import config_of, difference_from, refusal, stored_settings
from pipeline.training.feeds import CropFeed, Feed, ResizedCropFeed
from pipeline.training.journal import ChainJournal
from pipeline.training.learner import Learner, mixed_precision
from pipeline.training.loop import Chain, Course, DivergedError, Stream
from pipeline.training.recipe import Recipe, identity, prepare
from pipeline.training.schedule import Draw, Schedule
from pipeline.training_images import keep_digests
from store.db.files import Files, key
from store.db.reader import find_run
from store.errors import UserError, counted, listed
from store.records import Member, RunRecord


@dataclass(frozen=True)
class TrainJob:
    """A request to train. Nothing here but `settings` changes the result beyond rounding."""

    run: str
    settings: Mapping[str, Any]
    """Those that the user gave."""
    device: torch.device
    overwrite: bool = False
    skip_unreadable: bool = False
    cache_decoded: bool = False
    compile: bool = False
    experiment: str | None = None
    arm: str | None = None


def train_run(job: TrainJob, files: Files, world: World, progress: Progress) -> RunRecord:
    """Train what the run lacks, and publish it."""
    check_name("run", job.run)
    seen = find_run(files.database, job.run)
    # An experiment's file is the whole truth: a line deleted from it must count as a change.
    inherited = {} if job.overwrite or job.experiment else stored_settings(seen, job.settings)
    recipe = prepare(inherited | dict(job.settings), files, job.skip_unreadable)
    if idle := sorted(recipe.settings.idle & job.settings.keys()):
        progress.warn(f"The method {recipe.settings.method} doesn't use {listed(idle, 20)}.")
    config = config_of(recipe, job.device)
    with world.owning(files, job.run, progress):
        existing = world.agree(lambda: find_run(files.database, job.run))
        difference = existing and difference_from(existing, config, files)
        if existing and difference and not job.overwrite:
            raise refusal(existing, difference, inherited.keys() - job.settings.keys())
        grown = None if difference else existing
        kept = [Draw(each.chain or 0, each.epoch or 0) for each in grown.members] if grown else []
        draws = Schedule(recipe.settings).members(kept)
        if grown and draws == kept:
            progress.note(f"The run {job.run!r} already has its {counted(len(kept), 'member')}.")
            return world.agree(lambda: _joined(grown, job, files))
        recipe_key = key(identity(recipe.settings.in_effect(), recipe.inputs))
        folder = files.run_folder(job.run) / "training" / recipe_key
        journals = {draw.chain: ChainJournal(folder, draw.chain) for draw in draws}
        wanted = world.agree(lambda: _unfinished(journals, draws[len(kept) :]))
        for source in filter(None, (recipe.data, recipe.outliers) if world.first else ()):
            keep_digests(files, job.run, source, recipe.spec.preprocess, progress)
        chains, team = world.deal(wanted, job.device)
        faults = _train_chains(job, recipe, [journals[c] for c in chains], team, folder, progress)
        faults = list(dict.fromkeys(fault for each in world.gather(faults) for fault in each))

        def finish() -> RunRecord | None:
            if idlers := [chain for chain in wanted if _learned_nothing(journals[chain], recipe)]:
                progress.warn(
                    f"Training ends no better than guessing for chain {listed(idlers)}. Lower "
                    "--learning-rate, or train for longer."
                )
            made = [d for d in draws[len(kept) :] if journals[d.chain].weights(d.epoch).exists()]
            if not made or (faults and difference):
                return None
            return _publish(job, recipe, config, grown, made, journals)

        run = world.agree(finish)
    if run is None or faults:
        saved = f"The {len(run.members)} finished members are kept in {run.run!r}." if run else ""
        raise DivergedError(" ".join([*faults, saved or "The store is unchanged."]))
    return run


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


def _train_chains(
    job: TrainJob,
    recipe: Recipe,
    journals: list[ChainJournal],
    team: Team,
    folder: Path,
    progress: Progress,
) -> list[str]:
    """Train this rank's chains, and return the messages of those that diverged."""
    if not journals:
        return []
    folder.mkdir(parents=True, exist_ok=True)
    settings, preprocess = recipe.settings, recipe.spec.preprocess
    course = _course(job, recipe, folder, progress)
    bfloat16 = mixed_precision(settings, job.device)
    if bfloat16:
        warn_of_slow_bfloat16(job.device, progress)
    sizes = [stream.batch_size for stream in course.streams]
    if sizes[0] < 2 * team.size or min(sizes) < team.size:
        raise UserError(f"Batches of {min(sizes)} are too small to share among {team.size} ranks.")
    faults = []
    for journal in journals:
        body = recipe.body(journal.chain)
        learner = Learner(body, preprocess, settings, bfloat16)
        learner.channels_last = takes_channels_last(body, preprocess)
        kind = "Chain" if settings.samples_posterior else "Member"
        try:
            chain = Chain(course, learner, recipe.seed(journal.chain), journal, team)
            chain.train(f"{kind} {journal.chain} of {job.run}", progress)
        except DivergedError as error:
            faults.append(str(error))
        except RuntimeError as error:
            if not out_of_memory(error):
                raise
            raise UserError(
                f"A batch of {settings.batch_size} doesn't fit on {job.device}. Lower "
                "--batch-size, or share each batch among more GPUs with torchrun."
            ) from error
    return faults


def _learned_nothing(journal: ChainJournal, recipe: Recipe) -> bool:
    history = journal.history()
    return len(history) > 1 and history[-1].accuracy < 1.15 / len(recipe.classes)


def _course(job: TrainJob, recipe: Recipe, scratch: Path, progress: Progress) -> Course:
    settings, preprocess = recipe.settings, recipe.spec.preprocess

    def feed(source: Source) -> Feed:
        if settings.augment == "resized-crop":
            cache = scratch if job.cache_decoded else None
            return ResizedCropFeed(source, preprocess, job.device, cache)
        augment = settings.augment or "none"
        return CropFeed(source, preprocess, augment, job.device, scratch, progress)

    samples = len(recipe.data)
    streams = [Stream(feed(recipe.data), samples, min(settings.batch_size, samples))]
    if outliers := recipe.outliers:
        streams.append(Stream(feed(outliers), len(outliers), settings.outlier_batch_size))
    return Course(settings, recipe.labels, streams, job.device, job.compile)


def _publish(
    job: TrainJob,
    recipe: Recipe,
    config: dict[str, Any],
    grown: RunRecord | None,
    draws: list[Draw],
    journals: Mapping[int, ChainJournal],
) -> RunRecord:
    files, settings = recipe.files, recipe.settings
    spec = keep_code(recipe.architecture, recipe.spec, files.run_folder(job.run))
    histories = {chain: journal.history() for chain, journal in sorted(journals.items())}
    parameters = count_parameters(recipe.architecture.build(spec.outputs))
    members = list(grown.members) if grown else []
    for chain, epoch in draws:
        path = journals[chain].weights(epoch)
        members.append(
            Member(
                member=len(members) + 1,
                arch=spec.arch,
                digest=member_digest(recipe.architecture, spec, read_checkpoint(path)),
                weights=files.relative(path),
                network=spec.model_dump(mode="json"),
                parameters=parameters,
                seed=recipe.seed(chain),
                chain=chain,
                epoch=epoch,
                undef_bias=histories[chain][epoch - 1].undef_bias,
                annotators=settings.annotators if settings.method == "bayes-oe" else None,
            )
        )
    config = config | {"seeds": [member.seed for member in members]}
    run = RunRecord(
        job.run, settings.method, recipe.classes, members, config, {}, job.experiment, job.arm
    )
    if grown:
        run = replace(grown, members=members, config=config)
        run = replace(run, experiment=job.experiment or run.experiment, arm=job.arm or run.arm)
    with publishing(files, job.run) as writer:
        if grown is None and job.run in writer.run_names():
            writer.remove_run(job.run)
        writer.put_run(run, [epoch for history in histories.values() for epoch in history])
    return run
