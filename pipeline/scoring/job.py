"""Scoring a run: checks first, then only the forward passes that it lacks, then the scores."""

from dataclasses import replace

from pipeline.progress import Progress
from pipeline.ranks import World
from pipeline.scoring.forward import forward
from pipeline.scoring.overlap import check_overlap
from pipeline.scoring.plan import Plan, ScoreJob
from pipeline.scoring.publish import update_results
from pipeline.scoring.requests import check_requests
from store.db.files import Files
from store.db.reader import Store
from store.errors import UserError
from store.records import ID


def score_run(job: ScoreJob, files: Files, world: World, progress: Progress) -> list[str]:
    """Score and publish, and return the names of the datasets that changed."""
    check_requests(job.requests)
    with Store.open(files.database) as store:
        if not store.run(job.run).members[0].network:
            raise UserError(
                f"The run {job.run!r} was imported, and has no networks to score images with. "
                "Import more results into it, or `register` its checkpoints as another run."
            )
    with world.owning(files, job.run, progress):
        plan = Plan(job, files, progress)
        check_overlap(plan.images(decoded=False))
        if world.first:
            plan.keep_fit_labels()
        seconds = forward(files, plan.run, plan.passes(), job.compute, world, progress)
        plan.note_overlap()
        run = plan.run
        members = [
            replace(each, seconds_per_image=each.seconds_per_image or seconds.get(each.digest))
            for each in run.members
        ]
        entries = list(plan.entries.values())
        changed = update_results(files, replace(run, members=members), entries, world, progress)
    if world.first and run.method == "registered" and ID in changed:
        _doubt_high_error(files, run.run, progress)
    return changed


def _doubt_high_error(files: Files, run: str, progress: Progress) -> None:
    with Store.open(files.database) as store:
        errors = store.classification(run, ID)
    if errors and errors[-1].error > 0.5:
        progress.warn(
            f"{errors[-1].error:.0%} of id is misclassified. If that is too many, check what "
            "`register` was given: the size, mean and std, and --classes in the order of the "
            "outputs (torchvision's ImageFolder sorts numbers as text: 0, 1, 10, 11, 2)."
        )
