"""Training and scoring every run of an experiment. Finished work is never redone."""

from pipeline.data.opening import open_source
from pipeline.experiments.definition import Definition
from pipeline.progress import Progress
from pipeline.ranks import World
from pipeline.scoring.forward import Compute
from pipeline.scoring.requests import Changes
from pipeline.scoring.run import ScoreJob, score_run
from pipeline.training.run import TrainJob, train_run
from store.files import Files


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
    # A fault in a test set should show now, not after the first days of training.
    for request in definition.requests:
        open_source(request.where, skip_unreadable=skip_unreadable)
    for number, repeat in enumerate(definition.repeats, start=1):
        progress.note(f"Run {number} of {len(definition.repeats)}: {repeat.run}")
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
        train_run(training, files, world, progress)
        scoring = ScoreJob(
            repeat.run,
            definition.requests,
            compute,
            changes=Changes(definition.scores),
            overwrite=overwrite,
            skip_unreadable=skip_unreadable,
        )
        score_run(scoring, files, world, progress)
