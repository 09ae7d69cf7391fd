"""The `tune` job: grid-search the scores' settings on validation sets.

The sets used are marked as validation data, which excludes them from the test metrics.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.data.references import stored_ref
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.runs import lock_run
from pipeline.scores.registry import settings_of
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.datasets import stored_dataset
from pipeline.scoring.job import check_outputs, score_run
from pipeline.scoring.member_scores import MemberScorer
from pipeline.scoring.publish import update_results
from pipeline.scoring.repair import with_repair
from pipeline.scoring.requests import Changes, ScoreJob
from pipeline.scoring.seen_images import ImageSet, seen_sets
from pipeline.tuning.search import Trial, evaluate_trials, needs_images, plan_trials
from pipeline.tuning.validation import ValidationSets, choose_validation
from store.db.files import Files
from store.db.reader import Store
from store.display import average_name, with_remedy
from store.errors import DataWarning, UserError, comma_list, plural, unknown
from store.records import TUNING, RunRecord
from store.run_config import TunedOn
from store.wording import SOURCE, command, option


@dataclass(frozen=True)
class TuneJob:
    """A request to tune a run's scores."""

    run: str
    compute: Compute
    ood: Sequence[str] = ()
    id: str | None = None
    scores: Sequence[str] = ()
    """The scores to tune. By default, all that have candidate settings."""


@dataclass(frozen=True)
class Search:
    """The result for one score: its current settings, and each measurable trial's AUROC."""

    before: Trial
    aurocs: dict[Trial, float]

    @property
    def best(self) -> Trial:
        """The trial with the highest AUROC. The current settings come first, and so win ties."""
        return max(self.aurocs, key=self.aurocs.__getitem__)


def tune_run(job: TuneJob, files: Files, progress: Progress) -> list[Search]:
    """Search for the best settings, and score every dataset again with them."""
    with Store.open(files.database) as store:
        store.run_id(job.run)
    with lock_run(files, job.run, progress):
        run, data, searches = with_repair(
            files,
            job.run,
            progress,
            lambda: _search(job, _plan(job, files, progress), files, progress),
        )
        winners = [each.best for each in searches if each.best is not each.before]
        stored = [each for each in winners if not needs_images(each)]
        run = _record_tuning(run, data, searches)
        with_repair(files, job.run, progress, lambda: _apply(files, run, data, stored, progress))
    if changes := {n: v for each in winners if needs_images(each) for n, v in each.values.items()}:
        again = ScoreJob(job.run, [], job.compute, changes=Changes(changes))
        score_run(again, files, ProcessGroup(), progress)
    return searches


def _plan(job: TuneJob, files: Files, progress: Progress) -> dict[str, list[Trial]]:
    """Return the trials by score, for the scores that can be recomputed on every dataset."""
    with Store.open(files.database) as store:
        run = store.run(job.run)
        check_outputs(run, store.datasets(job.run))
        return _drop_if_images_missing(
            _requested_trials(job, files, run), lambda: _open_all_datasets(store, job.run), progress
        )


def _search(
    job: TuneJob, planned: dict[str, list[Trial]], files: Files, progress: Progress
) -> tuple[RunRecord, ValidationSets, list[Search]]:
    with Store.open(files.database) as store:
        run = store.run(job.run)
        data = choose_validation(store, run, job.ood, job.id, progress)
    planned = _drop_if_images_missing(
        planned, lambda: [each.images() for each in data.sets], progress
    )
    trials = [trial for each in planned.values() for trial in each]
    aurocs = evaluate_trials(files, run, trials, data, job.compute, progress)
    searches = [
        Search(each[0], {trial: aurocs[trial] for trial in each if trial in aurocs})
        for each in planned.values()
    ]
    if undefined := [each.before.score.name for each in searches if not each.aurocs]:
        progress.note(f"Not defined at any setting that was tried: {comma_list(undefined, 20)}.")
    if len(undefined) == len(searches):
        raise UserError(
            f"No score of {run.run!r} can be tuned, so it is unchanged. Most settings are of "
            f"scores that need fit data ({option('fit', SOURCE)}), or that {option('with_')} adds."
        )
    return run, data, [each for each in searches if each.aurocs]


def _requested_trials(job: TuneJob, files: Files, run: RunRecord) -> dict[str, list[Trial]]:
    """Return the trials of the requested scores that the run can compute."""
    planned = plan_trials(ScoreSettings.of(run.scoring), files.run_folder(run.run))
    asked = [name.removeprefix(average_name("")) for name in job.scores]
    scorers = [MemberScorer(files, run, member, only="") for member in run.members]
    wanted = {}
    for name in asked or planned:
        if name not in planned:
            raise unknown("score with settings to tune", name, planned)
        why = next(
            filter(None, (each.why_unavailable(planned[name][0].score) for each in scorers)), None
        )
        if why is None:
            wanted[name] = planned[name]
        elif asked:
            raise UserError(f"{name!r} is among the scores that are left out. {with_remedy(why)}")
    return wanted


def _drop_if_images_missing(
    planned: dict[str, list[Trial]], open_images: Callable[[], object], progress: Progress
) -> dict[str, list[Trial]]:
    """Drop the scores whose trials need images, with a warning, if `open_images` fails."""
    if needing := [name for name, trials in planned.items() if needs_images(trials[0])]:
        try:
            open_images()
        except UserError as error:
            progress.warn(
                f"{comma_list(needing)} is not tuned, since that needs the images. {error}",
                DataWarning,
            )
            return {name: trials for name, trials in planned.items() if name not in needing}
    return planned


def _open_all_datasets(store: Store, run: str) -> None:
    for each in store.datasets(run):
        if (ref := stored_ref(each.source)) is None:
            raise UserError(f"Those of {each.dataset} were in memory.")
        ref.open(skip_unreadable=bool(store.skipped(run, each.dataset)))


def _record_tuning(run: RunRecord, data: ValidationSets, searches: list[Search]) -> RunRecord:
    """Return the run with a record of the validation sets and the chosen settings."""
    settings = ScoreSettings.of(run.scoring)
    used = {
        each.fingerprint: TunedOn(name=name, role="ood")
        for name, each in zip(data.ood_names, data.outliers, strict=True)
    }
    if data.id_name:
        used[data.inliers.fingerprint] = TunedOn(name=data.id_name, role="shift")
    earlier = {at: each for at, each in run.fitting.tuned_on.items() if at not in used}
    built_in = [each.best for each in searches if each.best.score.name not in settings.custom]
    chosen = {name: value for trial in built_in for name, value in trial.values.items()}
    tuned = dict(run.fitting.tuned)
    for name, score in settings.built_in.items():
        if own := {each: chosen[each] for each in settings_of([score]) if each in chosen}:
            tuned[name] = {**tuned.get(name, {}), **own}
    return replace(run, fitting=replace(run.fitting, tuned_on=earlier | used, tuned=tuned))


def _apply(
    files: Files, run: RunRecord, data: ValidationSets, winners: list[Trial], progress: Progress
) -> None:
    """Store the new settings and mark the sets as validation data, in one atomic update."""
    values, custom = dict(run.scoring.values), dict(run.scoring.custom)
    for trial in winners:
        if own := custom.get(trial.score.name):
            chosen: dict[str, Any] = own.settings | trial.values
            custom[trial.score.name] = replace(own, settings=chosen)
        else:
            values |= trial.values
    run = replace(run, scoring=replace(run.scoring, values=values, custom=custom))
    used = [*data.ood_names, *([data.id_name] if data.id_name else [])]
    with Store.open(files.database) as store:
        before = [stored_dataset(store, run.run, each) for each in store.datasets(run.run)]
        seen = [
            _with_tuning_images(each, data) for each in seen_sets(store, run) if run.has_networks
        ]
    datasets = [replace(each, role="validation") if each.name in used else each for each in before]
    update_results(files, run, datasets, ProcessGroup(), progress, seen=seen)
    sizes = (f"{plural(len(each.rows), 'image')} of {each.title}" for each in data.outliers)
    progress.note(
        f"Tuned on {comma_list(sizes, 20)}, against {plural(len(data.inliers.rows), 'image')} of "
        f"{data.inliers.title}. No test table or mean counts {comma_list(used, 20)} any more."
    )
    if data.inliers.is_fit_data:
        progress.note(
            "Those fit images were left out of the trials' fitting, but a network is more "
            f"confident on its training images. {option('id')} takes held-out ones."
        )
    if not any(each.role == "ood" for each in datasets):
        progress.warn(
            f"No OOD set is left to test on: `{command('score', run.run, ood=SOURCE)}`.",
            DataWarning,
        )


def _with_tuning_images(images: ImageSet, data: ValidationSets) -> ImageSet:
    """Add the images that this tuning has used to those that a set gave to earlier ones."""
    for each in data.sets:
        if images.key == (TUNING, each.fingerprint) and each.digests is not None:
            digests = each.digests[each.rows]
            if images.digests is not None:
                digests = np.union1d(images.digests, digests)
            return replace(images, digests=digests, is_new=True)
    return images
