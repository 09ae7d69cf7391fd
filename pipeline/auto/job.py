"""From labelled images to a detector: split, train, score, choose, calibrate, audit, export.

Each step is an ordinary job that keeps its finished work, so the same request resumes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.audit.job import audit_run
from pipeline.audit.results import Status
from pipeline.auto.choice import Choice, choose_score
from pipeline.auto.holdout import Pool
from pipeline.auto.parts import part_refs, split_source, split_warnings
from pipeline.auto.split import TRAINING, Split
from pipeline.bundles.export import ExportJob, export_run
from pipeline.bundles.folder import check_target
from pipeline.bundles.manifest import intact, raw_manifest, read_manifest
from pipeline.calibration import CalibrationJob, calibrate_run
from pipeline.data.classes import Labels, match_labels, training_classes
from pipeline.data.references import DataRef
from pipeline.device import Compute
from pipeline.models.architectures import find_architecture
from pipeline.progress import Progress, Task
from pipeline.ranks import World
from pipeline.runs import check_name, holding, replace_damaged_store
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.job import score_run
from pipeline.scoring.member_scores import fit_outputs
from pipeline.scoring.outputs import FEATURES
from pipeline.scoring.requests import Request, ScoreJob
from pipeline.training.chains import TrainCompute
from pipeline.training.job import TrainJob, train_run
from pipeline.training.recipe import Wanted
from pipeline.training.settings import TrainSettings
from pipeline.training.transfer import SUGGESTED_BACKBONE
from store.analysis.calibration import Calibration
from store.analysis.run_results import RunResults
from store.db.files import Files
from store.db.reader import Store, find_run
from store.errors import ResultWarning, UserError
from store.records import CALIBRATION, ID
from store.stats.decisions import Share
from store.stats.promise import Promise
from store.wording import option


@dataclass(frozen=True)
class AutoJob:
    """A request for a detector."""

    run: str
    data: DataRef
    wanted: Wanted
    """What is asked of the training, but for its images."""
    promise: Promise
    compute: Compute
    export: Path | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class Outcome:
    """All that the job found."""

    arch: str
    labels: Labels
    split: Split
    accuracy: Share
    choice: Choice
    calibration: Calibration
    warnings: list[str]


class _Collecting(Progress):
    """Passes each warning on once, and keeps it for the end."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.warnings: list[str] = []

    @contextmanager
    def task(self, description: str, total: int, done: int = 0) -> Iterator[Task]:
        with self._progress.task(description, total, done) as task:
            yield task

    def note(self, text: str) -> None:
        self._progress.note(text)

    def warn(self, text: str, category: type[ResultWarning] = ResultWarning) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self._progress.warn(text, category)


def run_auto(job: AutoJob, files: Files, world: World, shown: Progress) -> Outcome:
    """Do whatever steps the run lacks."""
    progress, skip = _Collecting(shown), job.wanted.skip_unreadable
    check_name("run", job.run)
    seed = TrainSettings.parse({**job.wanted.settings, "data": ""}).seed
    replace_damaged_store(files, job.overwrite, progress)
    existing = None if job.overwrite else find_run(files.database, job.run)
    if existing and not existing.config.get("frozen"):
        raise UserError(
            f"The run {job.run!r} exists, and was made in another way. Choose another name, or "
            f"add {option('overwrite', True)} to replace it."
        )
    resume = existing is not None
    if job.export:
        ours = resume and (raw_manifest(job.export) or {}).get("run") == job.run
        if not ours:
            check_target(job.export, job.overwrite)
    source = job.data.open(skip_unreadable=skip)
    classes = training_classes(source)
    labels = match_labels(source, classes, "")
    assert labels is not None
    wanted = job.wanted if resume else _with_a_backbone(job.wanted)

    folder, needed = files.run_folder(job.run) / "split", job.promise.samples_needed
    with world.owning(files, job.run, progress):
        split = world.agree(
            lambda: split_source(source, labels, folder, seed, needed, progress, resume=resume)
        )
        parts = part_refs(job.data, source, split, folder)
    for warning in [*source.warnings, *split_warnings(source, labels, classes, split)]:
        progress.warn(warning)
    _train_and_score(job, wanted, parts, files, world, progress)
    return world.agree(lambda: _finish(job, labels, split, seed, files, progress))


def _with_a_backbone(wanted: Wanted) -> Wanted:
    """The default backbone, unless one is given. Getting it is what most often fails."""
    if "arch" in wanted.settings:
        return wanted
    try:
        find_architecture(SUGGESTED_BACKBONE)
    except UserError as error:
        remedy = f"That is the default backbone: {option('arch')} takes a copy of it, or another."
        raise UserError(f"{error} {remedy}") from error
    return replace(wanted, settings={**wanted.settings, "arch": SUGGESTED_BACKBONE})


def _train_and_score(
    job: AutoJob,
    wanted: Wanted,
    parts: Mapping[str, DataRef],
    files: Files,
    world: World,
    progress: Progress,
) -> None:
    settings = {**wanted.settings, "data": str(parts[TRAINING]), "frozen": True}
    wanted = replace(wanted, settings=settings, images={"data": parts[TRAINING]})
    training = TrainJob(job.run, wanted, TrainCompute(job.compute.device), job.overwrite)
    train_run(training, files, world, progress)
    requests = [
        Request(ID, "id", parts[ID]),
        Request(CALIBRATION, "calibration", parts[CALIBRATION]),
    ]
    scoring = ScoreJob(
        job.run,
        requests,
        job.compute,
        overwrite=job.overwrite,
        skip_unreadable=wanted.skip_unreadable,
    )
    score_run(scoring, files, world, progress)


def _finish(
    job: AutoJob, labels: Labels, split: Split, seed: int, files: Files, progress: _Collecting
) -> Outcome:
    with holding(files, job.run, progress), Store.open(files.database) as store:
        run = RunResults(store, job.run)
        choice = _choose(run, labels, split, seed, progress)
        score = run.average_of(choice.score) or choice.score
        draws = run.counts[CALIBRATION].groups
        tested = store.classification(job.run, ID)[-1]
        results = audit_run(store, job.run, False, progress)
    asked = CalibrationJob(job.run, score, job.promise.kept_by(draws))
    calibration = calibrate_run(asked, files, progress)
    for each in results:
        if each.status is Status.FINDING:
            examples = "".join(f" Such as {example}." for example in each.examples[:1])
            progress.warn(f"The audit found {each.check} ({each.subject}). {each.detail}{examples}")
    if job.export and (job.overwrite or not _is_exported(job.export, calibration)):
        export_run(ExportJob(job.run, job.export, score, overwrite=job.overwrite), files, progress)
    accuracy = Share(round((1 - tested.error) * tested.samples), tested.samples)
    arch = str(run.record.config["arch"])
    return Outcome(arch, labels, split, accuracy, choice, calibration, progress.warnings)


def _choose(run: RunResults, labels: Labels, split: Split, seed: int, progress: Progress) -> Choice:
    """From the training images alone, so that the threshold and the test owe it nothing."""
    settings = ScoreSettings.model_validate(run.record.scoring)
    assert settings.fit is not None
    outputs = fit_outputs(run.store.files, settings.fit, settings.precision)
    shards = [outputs.read(run.record.members[0], shard, FEATURES) for shard in outputs.shards]
    rows = split.rows(TRAINING)
    pool = Pool(np.concatenate(shards), labels[rows], split.units[rows])
    scores = [
        name for name in settings.built_in if run.members(name) and name not in settings.custom
    ]
    return choose_score(pool, scores, run.record.config["penalty"], settings, seed, progress)


def _is_exported(folder: Path, calibration: Calibration) -> bool:
    """Whether a folder holds this very detector, whole."""
    threshold = calibration.threshold
    try:
        manifest = read_manifest(folder)
        for name in manifest.files:
            intact(folder, manifest, name)
    except UserError:
        return False
    kept = manifest.guarantee
    return (
        manifest.class_thresholds is None
        and (manifest.score, kept.threshold) == (threshold.detection.score, threshold.value)
        and Promise(kept.false_alarm, kept.confidence) == threshold.promise
    )
