"""The `experiment` job: train and score every run that is still missing."""

from dataclasses import dataclass, replace
from typing import Any

from pipeline.data.classes import match_labels
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.experiments.definition import Definition, Repeat
from pipeline.models.architectures import find_architecture
from pipeline.progress import Progress
from pipeline.runs import lock_run, publishing
from pipeline.scoring.job import score_run
from pipeline.scoring.requests import Changes, ScoreJob
from pipeline.training.data import open_training_data
from pipeline.training.job import TrainJob, train_run
from pipeline.training.loop import DivergedError, TrainCompute
from pipeline.training.plan import TrainOptions
from pipeline.training.settings import TrainSettings
from store.db.files import Files
from store.db.reader import Store
from store.errors import DataWarning, TrainingWarning, UserError, comma_list
from store.records import tuned_settings
from store.wording import command, option


@dataclass(frozen=True)
class ExperimentJob:
    """A request to run an experiment."""

    definition: Definition
    compute: Compute
    overwrite: bool = False
    skip_unreadable: bool = False


def run_experiment(
    job: ExperimentJob, files: Files, ranks: ProcessGroup, progress: Progress
) -> None:
    """Train and score the runs in order, storing each as it finishes."""
    definition = job.definition
    for missing in definition.missing:
        progress.warn(str(missing), DataWarning)
    _check_data_and_networks(definition, job.skip_unreadable)
    failed: dict[str, str] = {}
    for number, repeat in enumerate(definition.repeats, start=1):
        progress.stage(f"Run {number} of {len(definition.repeats)}: {repeat.run}")
        if repeat.settings.get("init") in failed:
            failed[repeat.run] = "It starts from a run that diverged."
            continue
        try:
            _train(job, repeat, files, ranks, progress)
        except DivergedError as error:
            # Carry on: a retry would diverge again, and the later runs would never start.
            failed[repeat.run] = str(error)
            progress.warn(str(error), TrainingWarning)
            continue
        if ranks.is_main:
            _record_unlisted(definition, repeat.run, files, progress)
        scoring = ScoreJob(
            repeat.run,
            definition.requests,
            job.compute,
            changes=Changes(
                _score_settings(job, repeat.run, files, progress), added=definition.added
            ),
            overwrite=job.overwrite,
            skip_unreadable=job.skip_unreadable,
        )
        score_run(scoring, files, ranks, progress)
    if failed:
        reasons = " ".join(f"{run}: {why}" for run, why in failed.items())
        report = command("report", experiment=definition.name)
        raise UserError(f"All other runs are finished, and `{report}` shows them. {reasons}")


def _train(
    job: ExperimentJob, repeat: Repeat, files: Files, ranks: ProcessGroup, progress: Progress
) -> None:
    training = TrainJob(
        repeat.run,
        TrainOptions(repeat.settings, skip_unreadable=job.skip_unreadable),
        TrainCompute(job.compute.device, job.compute.compiled),
        job.overwrite,
        job.definition.name,
        repeat.arm,
    )
    train_run(training, files, ranks, progress)


def _score_settings(
    job: ExperimentJob, run: str, files: Files, progress: Progress
) -> dict[str, Any]:
    """Return the experiment file's score settings, overridden by the run's tuned values.

    With `overwrite`, values that the file sets explicitly take priority instead.
    """
    with Store.open(files.database) as store:
        tuned = tuned_settings(store.run(run))
    settings = job.definition.scores
    stated = [name for name, value in tuned.items() if settings[name] not in (None, value)]
    if stated and job.overwrite:
        progress.note(
            f"{run} takes the file's {comma_list(stated, 20)} in place of the tuned values."
        )
        tuned = {name: value for name, value in tuned.items() if name not in stated}
    elif stated:
        progress.note(
            f"{run} keeps its tuned {comma_list(stated, 20)}, for which the file has other values. "
            f"{option('overwrite', True)} takes the file's."
        )
    return {**settings, **tuned}


def _check_data_and_networks(definition: Definition, skip_unreadable: bool) -> None:
    """Open all sources and architectures, so that an error shows before days of training."""
    tests = [(e.role, e.where.open(skip_unreadable=skip_unreadable)) for e in definition.requests]
    arms = [TrainSettings.resolve(each.settings) for each in definition.repeats]
    fresh = [settings for settings in arms if settings.init is None]
    for arch in {settings.arch for settings in fresh}:
        find_architecture(arch)
    for settings in {tuple(each.sources.values()): each for each in fresh}.values():
        data = open_training_data(settings, {}, skip_unreadable=skip_unreadable)
        for role, source in tests:
            if role != "ood" and data.labelled.classes is not None:
                match_labels(source, data.classes, "Leave them out with ::exclude=.")


def _record_unlisted(definition: Definition, name: str, files: Files, progress: Progress) -> None:
    """Keep the run's datasets that the file does not name out of the experiment's table."""
    named = {each.name for each in definition.requests} | {e.name for e in definition.missing}
    with lock_run(files, name, progress):
        with Store.open(files.database) as store:
            run, datasets = store.run(name), store.datasets(name)
        tests = [e.dataset for e in datasets if e.role != "validation" and not e.corruption]
        unlisted = tuple(each for each in tests if each not in named)
        if unlisted != run.findings.unlisted:
            with publishing(files, name) as writer:
                writer.put_run(replace(run, findings=replace(run.findings, unlisted=unlisted)))
    if unlisted:
        progress.note(
            f"The table leaves out {comma_list(map(repr, unlisted))} of {name}, which the file "
            "doesn't name."
        )
