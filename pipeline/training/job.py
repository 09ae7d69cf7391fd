"""The `train` job: match the request with the store, train the missing members, and save them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.device import out_of_memory, warn_of_slow_bfloat16
from pipeline.distributed import ProcessGroup, Subgroup
from pipeline.models.checkpoints import read_checkpoint
from pipeline.models.members import member_spec, save_member
from pipeline.progress import Progress, Task
from pipeline.runs import check_name, publishing, replace_damaged_store
from pipeline.scoring.seen_images import ImageSet, inherited_sets, record_seen, seen_sets
from pipeline.training.batches import TrainingBatches
from pipeline.training.checkpoints import ChainCheckpoints
from pipeline.training.frozen import BackboneFeatures, compute_features, fit_heads
from pipeline.training.loaders import Loaders, open_loaders
from pipeline.training.loop import DivergedError, TrainCompute, Trainer, uses_bfloat16
from pipeline.training.optimisers import Schedule, Snapshot
from pipeline.training.plan import TrainingPlan, TrainOptions, plan_training
from pipeline.training.resume import (
    conflict_error,
    difference_from,
    find_training,
    findings_of,
    inherited_settings,
)
from pipeline.training.seen import LeakCheck, find_seen, known_digests
from pipeline.training.settings import TrainSettings, layered
from pipeline.training.transfer import SUGGESTED_BACKBONE
from store.db.files import Files
from store.db.migrations import old_weights
from store.db.reader import Store, find_run
from store.errors import TrainingWarning, UserError, comma_list, plural
from store.records import Epoch, Member, RunRecord
from store.wording import SOURCE, command, option

_MIN_STEPS_FROM_SCRATCH, _MIN_STEPS_FROM_WEIGHTS = 300, 50
"""With fewer steps than these, networks seldom fit their training images."""
_SMALL_BATCH = 32
_MIN_TRAINING_ACCURACY = 0.8


@dataclass(frozen=True)
class TrainJob:
    """A request to train a run."""

    run: str
    options: TrainOptions
    compute: TrainCompute
    overwrite: bool = False
    experiment: str | None = None
    arm: str | None = None


def train_run(job: TrainJob, files: Files, ranks: ProcessGroup, progress: Progress) -> RunRecord:
    """Train the members that the run lacks, store it, and return its record."""
    check_name("run", job.run)
    asked = layered(job.options.settings)
    replace_damaged_store(files, job.overwrite, progress)
    stored = find_run(files.database, job.run)
    # An experiment does not reuse the stored run's settings, so that a line deleted from its file
    # counts as a change.
    inherited = {} if job.overwrite or job.experiment else inherited_settings(stored, asked)
    if inherited and "data" not in job.options.settings and asked.get("data", "").startswith("./"):
        del asked["data"]  # a preset's path is only a default, and the run has its own
    given = inherited | asked
    options = replace(job.options, settings=given)
    plan = plan_training(options, files, progress, stored if inherited else None)
    _note_unused(plan.settings, asked, progress)

    with ranks.lock_run(files, job.run, progress):
        # Another command may have changed the run while we waited for the lock.
        stored = ranks.broadcast(lambda: find_run(files.database, job.run))
        # An experiment overwrites only the runs whose settings have changed.
        replacing = job.overwrite and not job.experiment
        plan, folder = find_training(plan, files, job.run, stored, replacing)
        difference = stored and difference_from(stored, plan, files)
        if stored and difference and not job.overwrite:
            unasked = {name: value for name, value in inherited.items() if name not in asked}
            raise conflict_error(files, stored, difference, unasked)
        continued, replaced = (None, stored) if difference else (stored, None)
        training = _Training(job, plan, folder, continued, replaced, files, ranks, progress)
        run, errors = training.run(asked_to_validate="validation" in asked)
    if run is None or errors:
        saved = f"The {len(run.members)} finished members are kept in {run.run!r}." if run else ""
        raise DivergedError(" ".join([*errors, saved or "The store is unchanged."]))
    return run


@dataclass(frozen=True)
class _Training:
    """The steps of a `train` job on a locked run.

    A step whose result is broadcast runs only on the main rank.
    """

    job: TrainJob
    plan: TrainingPlan
    folder: Path
    """That of the chains' checkpoints."""
    continued: RunRecord | None
    """The stored run, if it has these settings and is to get more members."""
    replaced: RunRecord | None
    """The stored run, if it has other settings and is to be overwritten."""
    files: Files
    ranks: ProcessGroup
    progress: Progress

    @property
    def _existing_members(self) -> list[Member]:
        return list(self.continued.members) if self.continued else []

    def run(self, asked_to_validate: bool) -> tuple[RunRecord | None, list[str]]:
        """Return the run, or None if nothing was stored, and the errors of diverged chains."""
        existing = [Snapshot(each.chain or 0, each.epoch or 0) for each in self._existing_members]
        snapshots = Schedule(self.plan.settings).members(existing)
        new = snapshots[len(existing) :]
        if self.continued and not new:
            return self._already_trained(self.continued, asked_to_validate), []
        _report_start(self.plan, self.progress)
        if self.plan.settings.frozen:
            return self._train_heads([each.chain for each in new]), []
        return self._train_networks(snapshots, new)

    def _already_trained(self, run: RunRecord, asked_to_validate: bool) -> RunRecord:
        """Say that no member is missing, and add the run to the job's experiment, if any."""
        job, members = self.job, plural(len(run.members), "member")
        self.progress.note(f"The run {job.run!r} already has its {members}.")
        if asked_to_validate and self.plan.settings.validation != run.settings.validation:
            self.progress.note(
                f"{option('validation')} is measured while members train, and none do. For "
                f"their accuracy now: {command('score', job.run, id=SOURCE)}"
            )

        def finish() -> RunRecord:
            joined = replace(run, experiment=job.experiment, arm=job.arm) if job.experiment else run
            known = self._seen_before()
            is_lost = any(each.digests is None and each.used_for == "weights" for each in known)
            if joined != run or is_lost:
                seen = self._hash_again() if is_lost else known
                with publishing(self.files, job.run) as writer:
                    writer.put_run(joined)
                    record_seen(writer, job.run, seen)
            return joined

        return self.ranks.broadcast(finish)

    def _train_heads(self, numbers: list[int]) -> RunRecord:
        """Run the frozen backbone on all ranks, and fit the heads on the main one."""
        job, plan, files, progress = self.job, self.plan, self.files, self.progress
        features = compute_features(
            job.run, plan, self.continued, job.compute, files, self.ranks, progress
        )

        def finish() -> RunRecord:
            decoded = {"data": features.training.digests()}
            held_out = features.validation.digests() if features.validation else None
            seen, rows = find_seen(plan, self._earlier_sets(), decoded, held_out, progress)
            penalty = self.continued.findings.penalty if self.continued else None
            members, epochs, penalty = fit_heads(
                job.run, plan, features, rows, numbers, penalty, files, progress
            )
            _report_end(plan, {epoch.chain: [epoch] for epoch in epochs}, progress)
            members, epochs = self._existing_members + members, self._stored_epochs() + epochs
            return self._publish(members, epochs, seen, features, penalty)

        return self.ranks.broadcast(finish)

    def _train_networks(
        self, snapshots: list[Snapshot], new: list[Snapshot]
    ) -> tuple[RunRecord | None, list[str]]:
        """Share the unfinished chains among the ranks, and store the `new` snapshots as members."""
        plan, ranks = self.plan, self.ranks
        chains = {each.chain: ChainCheckpoints(self.folder, each.chain) for each in snapshots}
        unfinished = ranks.broadcast(lambda: self._unfinished_chains(chains, new))
        if unfinished:
            seen, errors = self._train_unfinished({each: chains[each] for each in unfinished})
        else:
            seen, errors = ranks.broadcast(self._hash_again), []
        errors = list(dict.fromkeys(error for each in ranks.all_gather(errors) for error in each))

        def finish() -> RunRecord | None:
            histories = self._histories(chains, new)
            _report_end(plan, {chain: histories[chain] for chain in unfinished}, self.progress)
            saved = [each for each in new if chains[each.chain].weights(each.epoch).exists()]
            if not saved or (errors and self.replaced):
                return None
            epochs = [epoch for history in histories.values() for epoch in history]
            return self._publish(self._save_members(saved, chains, histories), epochs, seen)

        return ranks.broadcast(finish), errors

    def _unfinished_chains(
        self, chains: Mapping[int, ChainCheckpoints], new: list[Snapshot]
    ) -> list[int]:
        """Return the chains that must train to give the `new` snapshots. Damaged ones restart."""
        if not self.replaced:  # whose snapshots may be the damage that the user is overwriting
            old_weights.hash_snapshots(self.folder)
        needed = sorted({each.chain for each in new})
        for chain in needed:
            chains[chain].drop_state_if_finished()
            if not chains[chain].is_intact(each.epoch for each in new if each.chain == chain):
                self.progress.note(
                    f"Files of chain {chain} are missing or damaged, so it starts again."
                )
                chains[chain].reset()
        return [chain for chain in needed if not chains[chain].finished]

    def _train_unfinished(
        self, chains: Mapping[int, ChainCheckpoints]
    ) -> tuple[list[ImageSet], list[str]]:
        """Train this rank's chains. Return all that the run learns from, and the chains' errors."""
        plan, ranks, compute, progress = self.plan, self.ranks, self.job.compute, self.progress
        earlier = ranks.broadcast(self._earlier_sets)
        known = known_digests(plan.data, earlier)
        mine, subgroup = ranks.assign_chains(list(chains), compute.device)
        with open_loaders(
            plan, known, compute.device, compute.cache_decoded, self.folder, progress
        ) as loaders:
            leaks = LeakCheck(plan, earlier, loaders, ranks, progress)
            errors = self._train_chains([chains[each] for each in mine], loaders, leaks, subgroup)
            # Chains that diverged in their first epoch have not finished the check.
            return leaks.finish(Task()).sets, errors

    def _train_chains(
        self,
        chains: list[ChainCheckpoints],
        loaders: Loaders,
        leaks: LeakCheck,
        subgroup: Subgroup,
    ) -> list[str]:
        """Train some chains in turn, and return the errors of those that diverged."""
        plan, settings, compute = self.plan, self.plan.settings, self.job.compute
        if uses_bfloat16(settings, compute.device):
            warn_of_slow_bfloat16(compute.device, self.progress)
        epochs = [
            (each.chain, number)
            for each in chains
            for number in range(len(each.history()) + 1, settings.epochs + 1)
        ]
        kind, errors = "Chain" if settings.samples_posterior else "Member", []
        # The first batches are decoded while the first network is built.
        with closing(TrainingBatches(plan, loaders, epochs, subgroup, compute.device)) as batches:
            for checkpoints in chains:
                try:
                    Trainer(plan, batches, leaks, checkpoints, compute, subgroup).train(
                        f"{kind} {checkpoints.chain} of {self.job.run}", self.progress
                    )
                except DivergedError as error:
                    errors.append(str(error))
                except RuntimeError as error:
                    if not out_of_memory(error):
                        raise
                    raise UserError(
                        f"A batch of {settings.batch_size} doesn't fit on {compute.device}. Lower "
                        f"{option('batch_size')}, or share each batch among more GPUs with "
                        "torchrun."
                    ) from error
        return errors

    def _seen_before(self) -> list[ImageSet]:
        if self.continued is None:
            return []
        with Store.open(self.files.database) as store:
            return seen_sets(store, self.continued)

    def _earlier_sets(self) -> list[ImageSet]:
        """Return what the weights that we start from, and any stored members, have learned from."""
        start = self.plan.warm_start
        inherited = inherited_sets(self.files, start.parent, self.progress) if start else []
        return [*inherited, *self._seen_before()]

    def _hash_again(self) -> list[ImageSet]:
        """Return all that the run has learned from, when no epoch is left to give the hashes."""
        return find_seen(self.plan, self._earlier_sets(), {}, None, self.progress).sets

    def _stored_epochs(self) -> list[Epoch]:
        if self.continued is None:
            return []
        with Store.open(self.files.database) as store:
            return store.epochs(self.job.run)

    def _histories(
        self, chains: Mapping[int, ChainCheckpoints], new: list[Snapshot]
    ) -> dict[int, list[Epoch]]:
        """Return each chain's training history.

        It comes from the store if it is there and the chain adds no member, else from checkpoints.
        """
        stored, giving_members = self._stored_epochs(), {each.chain for each in new}
        histories = {}
        for chain in sorted(chains):
            epochs = [each for each in stored if each.chain == chain]
            is_current = epochs and chain not in giving_members
            histories[chain] = epochs if is_current else chains[chain].history()
        return histories

    def _save_members(
        self,
        snapshots: list[Snapshot],
        chains: Mapping[int, ChainCheckpoints],
        histories: Mapping[int, list[Epoch]],
    ) -> list[Member]:
        """Save each snapshot as a member, and return all of the run's members."""
        plan, members = self.plan, self._existing_members
        settings, spec = plan.settings, plan.spec
        if members:
            # New members must give the same kind of features as the existing ones.
            spec = member_spec(members[0]).model_copy(update={"arch": spec.arch})
        for chain, epoch in snapshots:
            path = chains[chain].weights(epoch)
            weights = read_checkpoint(path)
            member = save_member(
                self.files, self.job.run, plan.architecture, spec, weights, members, path
            )
            members.append(
                replace(
                    member,
                    seed=plan.seed(chain),
                    chain=chain,
                    epoch=epoch,
                    undef_bias=histories[chain][epoch - 1].undef_bias,
                    annotators=settings.annotators if settings.method == "bayes-oe" else None,
                )
            )
        return members

    def _publish(
        self,
        members: list[Member],
        epochs: list[Epoch],
        seen: list[ImageSet],
        features: BackboneFeatures | None = None,
        penalty: float | None = None,
    ) -> RunRecord:
        """Write the run to the store. A new frozen run takes `features` as its fit data."""
        job, plan, continued = self.job, self.plan, self.continued
        run = continued or RunRecord(job.run, plan.settings.method, plan.data.classes, members)
        if features and not continued:
            run = replace(run, scoring=features.scoring).with_fit(features.fit)
        run = replace(
            run,
            members=members,
            settings=plan.settings.stored(),
            findings=replace(
                findings_of(plan, job.compute.device),
                seeds=tuple(member.seed for member in members),
                penalty=penalty,
                unlisted=run.findings.unlisted,
            ),
            experiment=job.experiment or run.experiment,
            arm=job.arm or run.arm,
        )
        with publishing(self.files, job.run) as writer:
            if continued is None and job.run in writer.run_names():
                writer.remove_run(job.run)
            writer.put_run(run, epochs)
            record_seen(writer, job.run, seen)
        return run


def _note_unused(settings: TrainSettings, asked: Mapping[str, Any], progress: Progress) -> None:
    if unused := sorted(settings.idle & asked.keys()):
        who = option("frozen", True) if settings.frozen else f"The method {settings.method}"
        progress.note(f"{who} doesn't use {comma_list(unused, 20)}.")


def _report_start(plan: TrainingPlan, progress: Progress) -> None:
    """Say what the training starts from, and warn if it has too few steps."""
    settings = plan.settings
    if settings.frozen:
        if plan.warm_start and len(plan.warm_start.parent.members) > 1:
            progress.note(f"The backbone is that of member 1 of {settings.init!r}.")
        return
    if plan.architecture.published and not (settings.pretrained or settings.init):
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
    _warn_of_few_steps(plan, progress)


def _warn_of_few_steps(plan: TrainingPlan, progress: Progress) -> None:
    settings, samples = plan.settings, len(plan.data.labelled)
    batch = min(settings.batch_size, samples)
    steps = settings.epochs * (samples // batch)
    enough = _MIN_STEPS_FROM_WEIGHTS if plan.starts_trained else _MIN_STEPS_FROM_SCRATCH
    if steps >= enough:
        return
    smaller = min(batch, _SMALL_BATCH)
    epochs = max(settings.epochs, math.ceil(2 * enough / (samples // smaller)))
    remedy = f"{option('batch_size', smaller)} and {option('epochs', epochs)}"
    warning = (
        f"This training makes only {plural(steps, 'step')} ({plural(settings.epochs, 'epoch')} "
        f"of {samples:,} images in batches of {batch}), and a network seldom fits in under "
        f"{enough}. Train with {remedy}, under another name."
    )
    if not plan.starts_trained:
        backbone = f"{option('arch', SUGGESTED_BACKBONE)} and {option('frozen', True)}"
        warning += f" For a few photos, {backbone} usually do far better."
    progress.warn(warning, TrainingWarning)


def _report_end(
    plan: TrainingPlan, histories: Mapping[int, Sequence[Epoch]], progress: Progress
) -> None:
    """Report the validation accuracy, and warn of chains that underfit their training images."""
    settings = plan.settings
    kind = "chain" if settings.samples_posterior else "member"
    last = {chain: history[-1] for chain, history in histories.items() if history}
    validated = {
        c: e.validation_accuracy for c, e in last.items() if e.validation_accuracy is not None
    }
    if validated:
        found = comma_list((f"{value:.1%} ({kind} {c})" for c, value in validated.items()), 10)
        progress.note(f"Validation accuracy at the end: {found}.")
    # A first epoch's accuracy is mostly that of the untrained network.
    accuracies = {c: e.accuracy for c, e in last.items() if e.epoch > 1 or settings.frozen}
    # The baseline is a classifier that always predicts the commonest class.
    commonest = np.bincount(plan.data.labels).max() / len(plan.data.labels)
    chance = commonest + 0.15 * min(commonest, 1 - commonest)
    guessing = [c for c, value in accuracies.items() if value < chance]
    unfitted = [
        c for c, value in accuracies.items() if value < _MIN_TRAINING_ACCURACY and c not in guessing
    ]
    slower = f"Lower {option('learning_rate')}, or train for longer."
    longer = f"Raise {option('epochs')} from {settings.epochs}, or take a larger {option('arch')}."
    if settings.frozen:
        slower = longer = (
            "The backbone's features don't tell these classes apart. Check the labels, or "
            f"fine-tune it with {option('pretrained', True)} instead."
        )
    if guessing:
        progress.warn(
            f"Training ends no better than guessing for {kind} {comma_list(guessing)}. {slower}",
            TrainingWarning,
        )
    if unfitted:
        worst = min(accuracies[chain] for chain in unfitted)
        progress.warn(
            f"Training ends far from fitting for {kind} {comma_list(unfitted)}, with up to "
            f"{1 - worst:.0%} error on the training images. {longer}",
            TrainingWarning,
        )
