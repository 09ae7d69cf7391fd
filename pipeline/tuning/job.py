"""Tuning a run: choosing each score's settings, and retiring the sets that chose them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.data.references import IN_MEMORY
from pipeline.device import Compute
from pipeline.progress import Progress
from pipeline.ranks import World
from pipeline.runs import owning
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.damage.retry import with_repair
from pipeline.scoring.datasets import stored_dataset
from pipeline.scoring.job import score_run
from pipeline.scoring.member_scores import MemberScorer
from pipeline.scoring.plan import with_settings
from pipeline.scoring.publish import update_results
from pipeline.scoring.requests import Changes, ScoreJob
from pipeline.scoring.rescore import check_outputs
from pipeline.tuning.search import measure, needs_images
from pipeline.tuning.trials import Trial, plan_trials
from pipeline.tuning.validation import Validation, choose_validation
from store.db.files import Files
from store.db.reader import Store
from store.display import average_name, with_remedy
from store.errors import UserError, counted, listed, unknown
from store.records import Dataset, RunRecord
from store.wording import SOURCE, command, option


@dataclass(frozen=True)
class TuneJob:
    """A request to tune a run's scores."""

    run: str
    compute: Compute
    ood: Sequence[str] = ()
    id: str | None = None
    scores: Sequence[str] = ()
    """Default: all that have candidates."""


@dataclass(frozen=True)
class Search:
    """One score's trials that could be measured, and its settings before and after."""

    before: Trial
    aurocs: dict[Trial, float]

    @property
    def best(self) -> Trial:
        """Of equals the first, so a setting changes only for a gain."""
        return max(self.aurocs, key=self.aurocs.__getitem__)


def tune_run(job: TuneJob, files: Files, progress: Progress) -> list[Search]:
    """Search, and score every dataset at the settings that won."""
    with Store.open(files.database) as store:
        store.run_id(job.run)
    with owning(files, job.run, progress):
        run, data, searches = with_repair(
            files, job.run, progress, lambda: _search(job, files, progress)
        )
        winners = [each.best for each in searches if each.best is not each.before]
        stored = [each for each in winners if not needs_images(each)]
        with_repair(files, job.run, progress, lambda: _apply(files, run, data, stored, progress))
    if changes := {n: v for each in winners if needs_images(each) for n, v in each.values.items()}:
        again = ScoreJob(job.run, [], job.compute, changes=Changes(changes))
        score_run(again, files, World(), progress)
    return searches


def _search(
    job: TuneJob, files: Files, progress: Progress
) -> tuple[RunRecord, Validation, list[Search]]:
    with Store.open(files.database) as store:
        run, datasets = store.run(job.run), store.datasets(job.run)
        check_outputs(run, datasets)
        data = choose_validation(store, run, job.ood, job.id, progress)
    planned = _wanted(job, files, run)
    for name in [name for name, trials in planned.items() if needs_images(trials[0])]:
        if why := _why_no_images(data, datasets):
            progress.warn(f"{name} is not tuned, since that takes the images. {why}")
            del planned[name]
    trials = [trial for each in planned.values() for trial in each]
    aurocs = measure(files, run, trials, data, job.compute, progress)
    searches = [
        Search(each[0], {trial: aurocs[trial] for trial in each if trial in aurocs})
        for each in planned.values()
    ]
    if undefined := [each.before.score.name for each in searches if not each.aurocs]:
        progress.note(f"Not defined at any setting that was tried: {listed(undefined, 20)}.")
    if len(undefined) == len(searches):
        raise UserError(
            f"No score of {run.run!r} can be tuned, so it is unchanged. Most settings are of "
            f"scores that need fit data ({option('fit', SOURCE)}), or that {option('with_')} adds."
        )
    return run, data, [each for each in searches if each.aurocs]


def _wanted(job: TuneJob, files: Files, run: RunRecord) -> dict[str, list[Trial]]:
    """The trials of the scores that were asked for, and that the run can compute."""
    planned = plan_trials(ScoreSettings.model_validate(run.scoring), files.run_folder(run.run))
    asked = [name.removeprefix(average_name("")) for name in job.scores]
    scorers = [MemberScorer(files, run, member, only="") for member in run.members]
    wanted = {}
    for name in asked or planned:
        if name not in planned:
            raise unknown("score with settings to tune", name, planned)
        why = next(filter(None, (each.obstacle(planned[name][0].score) for each in scorers)), None)
        if why is None:
            wanted[name] = planned[name]
        elif asked:
            raise UserError(f"{name!r} is among the scores that are left out. {with_remedy(why)}")
    return wanted


def _why_no_images(data: Validation, datasets: list[Dataset]) -> str | None:
    """The search takes the validation images, and scoring at its result all the others."""
    if held := [each.dataset for each in datasets if each.source.startswith(IN_MEMORY)]:
        return f"Those of {listed(held)} were in memory."
    try:
        for each in data.sets:
            each.images()
    except UserError as error:
        return str(error)
    return None


def _apply(
    files: Files, run: RunRecord, data: Validation, winners: list[Trial], progress: Progress
) -> None:
    """Publish the new roles together with the settings, so that no table ever has only those."""
    settings = ScoreSettings.model_validate(run.scoring)
    changes: dict[str, Any] = {"custom": dict(settings.custom)}
    for trial in winners:
        if custom := settings.custom.get(trial.score.name):
            values = {"settings": custom.settings | trial.values}
            changes["custom"][trial.score.name] = custom.model_copy(update=values)
        else:
            changes |= trial.values
    used = [*data.ood_names, *([data.id_name] if data.id_name else [])]
    others = [name for name in settings.validation_id if name not in used]
    changes["validation_id"] = others + used[len(data.ood_names) :]
    with Store.open(files.database) as store:
        before = [stored_dataset(store, run.run, each) for each in store.datasets(run.run)]
    datasets = [replace(each, role="validation") if each.name in used else each for each in before]
    update_results(files, with_settings(run, **changes), datasets, World(), progress)
    sizes = (f"{counted(len(each.rows), 'image')} of {each.title}" for each in data.outliers)
    progress.note(
        f"Tuned on {listed(sizes, 20)}, against {counted(len(data.inliers.rows), 'image')} of "
        f"{data.inliers.title}. No test table or mean counts {listed(used, 20)} any more."
    )
    if data.inliers.of_fit:
        progress.note(
            "Those fit images were left out of the trials' fitting, but a network is surer of "
            f"images that it was trained on. {option('id')} takes held-out ones."
        )
    if not any(each.role == "ood" for each in datasets):
        progress.warn(f"No OOD set is left to test on: `{command('score', run.run, ood=SOURCE)}`.")
