"""Scoring a run: checks first, then only the forward passes that it lacks, then the scores."""

from dataclasses import replace

from pipeline.arrays import save_array
from pipeline.progress import Progress
from pipeline.ranks import World
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.member_scores import fit_labels_path, fit_outputs
from pipeline.scoring.outputs import Outputs
from pipeline.scoring.overlap import (
    TRAINING,
    Images,
    check_overlap,
    count_in_training,
    training_images,
)
from pipeline.scoring.plan import ScoringPlan, plan_scoring, with_settings
from pipeline.scoring.publish import update_results
from pipeline.scoring.requests import ScoreJob, check_requests
from store.db.files import Files
from store.db.reader import Store
from store.errors import UserError, listed
from store.records import ID
from store.wording import FILE, RUN, command, option

_SUSPICIOUS_ERROR_RATE = 0.5


def score_run(job: ScoreJob, files: Files, world: World, progress: Progress) -> list[str]:
    """Score and publish, and return the names of the datasets that changed."""
    check_requests(job.requests)
    _check_has_networks(files, job.run)
    with world.owning(files, job.run, progress):
        plan = plan_scoring(job, files, progress)
        _check_same_on_all_ranks(plan, world)
        check_overlap(_image_sets(plan, files, decoded=False))
        if world.first and plan.fit and plan.fit.labels is not None:
            save_array(fit_labels_path(files, plan.fit.record), plan.fit.labels)
        seconds = forward(files, plan.run, _passes(plan, files), job.compute, world, progress)
        run = with_settings(plan.run, in_training=_count_training_images(plan, files, progress))
        members = [
            replace(each, seconds_per_image=each.seconds_per_image or seconds.get(each.digest))
            for each in run.members
        ]
        run = replace(run, members=members)
        changed = update_results(files, run, plan.datasets, world, progress)
    if world.first and run.method == "registered" and ID in changed:
        _warn_of_high_error_rate(files, run.run, progress)
    return changed


def _check_has_networks(files: Files, run: str) -> None:
    with Store.open(files.database) as store:
        if not store.run(run).members[0].network:
            raise UserError(
                f"The run {run!r} was imported, and has no networks to score images with. Import "
                "more results into it, or make another run of its checkpoints: "
                f"{command('register', RUN, model=FILE)}"
            )


def _check_same_on_all_ranks(plan: ScoringPlan, world: World) -> None:
    """The ranks deal out each dataset's samples, so each must see the whole of it."""
    mine = {repr(each.name): each.fingerprint for each in plan.datasets}
    if plan.fit:
        mine["the fit data"] = plan.fit.record.fingerprint
    first, *others = world.gather(mine)
    if differing := {name for each in others for name, _ in each.items() ^ first.items()}:
        raise UserError(
            f"The ranks have different images for {listed(sorted(differing))}. Give every rank "
            "the whole dataset, in the same order and without random transforms."
        )


def _passes(plan: ScoringPlan, files: Files) -> list[Pass]:
    passes = [
        Pass(each.name, plan.sources.get(each.name), each.outputs(files, plan.run))
        for each in plan.datasets
    ]
    settings = ScoreSettings.model_validate(plan.run.scoring)
    if fit := settings.active_fit:
        outputs = fit_outputs(files, fit, settings.precision)
        source = plan.fit.source if plan.fit else None
        passes.append(Pass("the fit data", source, outputs, thumbnails=False))
    return passes


def _image_sets(plan: ScoringPlan, files: Files, decoded: bool) -> list[Images]:
    """The plan's datasets, in order, and then the images that the run was fitted or trained on."""

    def described(title: str, role: str, fingerprint: str, outputs: Outputs) -> Images:
        return Images(title, role, fingerprint, outputs.digests() if decoded else None)

    sets = [
        described(repr(each.name), each.role, each.fingerprint, each.outputs(files, plan.run))
        for each in plan.datasets
    ]
    settings = ScoreSettings.model_validate(plan.run.scoring)
    if fit := settings.active_fit:
        outputs = fit_outputs(files, fit, settings.precision)
        sets.append(described("the training data", TRAINING, fit.fingerprint, outputs))
    return sets + training_images(files, plan.run)


def _count_training_images(plan: ScoringPlan, files: Files, progress: Progress) -> dict[str, int]:
    """Check the decoded images for overlap, and count those that no threshold may rest on."""
    sets = _image_sets(plan, files, decoded=True)
    for warning in check_overlap(sets):
        progress.warn(warning)
    counts = {
        dataset.name: count_in_training(images, sets)
        for dataset, images in zip(plan.datasets, sets, strict=False)
    }
    return {name: count for name, count in counts.items() if count}


def _warn_of_high_error_rate(files: Files, run: str, progress: Progress) -> None:
    with Store.open(files.database) as store:
        errors = store.classification(run, ID)
    if errors and errors[-1].error > _SUSPICIOUS_ERROR_RATE:
        progress.warn(
            f"{errors[-1].error:.0%} of id is misclassified. If that is too many, check what the "
            f"run was registered with: the size, mean and std, and {option('classes')} in the "
            "order of the outputs (torchvision's ImageFolder sorts numbers as text: 0, 1, 10, 2)."
        )
