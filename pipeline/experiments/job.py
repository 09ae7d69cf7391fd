"""Training and scoring every run of an experiment. Finished work is never redone."""

from pipeline.data.classes import match_labels, training_classes
from pipeline.data.opening import open_source
from pipeline.data.spec import parse_source
from pipeline.experiments.definition import Definition
from pipeline.models.architectures import find_architecture
from pipeline.progress import Progress
from pipeline.ranks import World
from pipeline.runs import remove_datasets
from pipeline.scoring.forward import Compute
from pipeline.scoring.job import score_run
from pipeline.scoring.plan import ScoreJob
from pipeline.scoring.requests import Changes
from pipeline.training.job import TrainJob, train_run
from pipeline.training.loop import DivergedError
from store.db.files import Files
from store.db.reader import Store
from store.errors import UserError, listed


def run_experiment(
    definition: Definition,
    files: Files,
    compute: Compute,
    world: World,
    progress: Progress,
    overwrite: bool = False,
    skip_unreadable: bool = False,
) -> None:
    """Go through the runs in order, publishing each as it is trained and as it is scored."""
    for missing in definition.missing:
        progress.warn(str(missing))
    _check(definition, skip_unreadable)
    failed: dict[str, str] = {}
    for number, repeat in enumerate(definition.repeats, start=1):
        progress.note(f"Run {number} of {len(definition.repeats)}: {repeat.run}")
        if repeat.settings.get("init") in failed:
            failed[repeat.run] = "It starts from a run that diverged."
            continue
        training = TrainJob(
            repeat.run,
            repeat.settings,
            compute.device,
            overwrite,
            skip_unreadable,
            compile=compute.compiled,
            experiment=definition.name,
            arm=repeat.arm,
        )
        try:
            train_run(training, files, world, progress)
        except DivergedError as error:
            # It would diverge again at the next try, and keep the later runs from ever starting.
            failed[repeat.run] = str(error)
            progress.warn(str(error))
            continue
        if world.first:
            _drop_unlisted(definition, repeat.run, files, progress, overwrite)
        scoring = ScoreJob(
            repeat.run,
            definition.requests,
            compute,
            changes=Changes(definition.scores),
            overwrite=overwrite,
            skip_unreadable=skip_unreadable,
        )
        score_run(scoring, files, world, progress)
    if failed:
        reasons = " ".join(f"{run}: {why}" for run, why in failed.items())
        raise UserError(f"All other runs are finished, and `report` shows them. {reasons}")


def _check(definition: Definition, skip_unreadable: bool) -> None:
    """A fault in a test set or a later arm should show now, not after days of training."""
    tests = [
        (request.role, open_source(request.where, skip_unreadable=skip_unreadable))
        for request in definition.requests
    ]
    fresh = [each.settings for each in definition.repeats if "init" not in each.settings]
    for arch in {settings["arch"] for settings in fresh if "arch" in settings}:
        find_architecture(arch)
    for text in {settings["data"] for settings in fresh}:
        data = open_source(parse_source(text), skip_unreadable=skip_unreadable)
        classes = training_classes(data)
        for role, source in tests:
            if role != "ood" and data.classes is not None:
                match_labels(source, classes, "Leave them out with ::exclude=.")


def _drop_unlisted(
    definition: Definition, run: str, files: Files, progress: Progress, overwrite: bool
) -> None:
    """Datasets that the file no longer names would still count in the table's means."""
    named = {each.name for each in definition.requests} | {e.name for e in definition.missing}
    with Store.open(files.database) as store:
        unlisted = [each.dataset for each in store.datasets(run) if each.dataset not in named]
    if unlisted and overwrite:
        remove_datasets(files, run, unlisted, progress)
    elif unlisted:
        progress.warn(
            f"{run} also has {listed(map(repr, unlisted))}, which the file doesn't name and the "
            "table counts. --overwrite removes that."
        )
