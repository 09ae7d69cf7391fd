"""From images to a detector: split, train, score, calibrate, evaluate, audit, export.

Each step is an ordinary job that keeps its finished work, so the same request resumes. Under a new
name, it reuses the features and the test images of earlier runs. Data with no classes gets a
backbone with no head, and nothing is trained.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.audit.checks import DUPLICATES, SHARED, audit_run
from pipeline.audit.results import Status
from pipeline.auto import one_class
from pipeline.auto.evaluation import (
    Comparison,
    compare_with_last,
    cross_validate,
    earlier_parts,
    earlier_runs,
)
from pipeline.auto.features import FrozenBackbone
from pipeline.auto.images import Inputs, Pool
from pipeline.auto.normal_data import classes_note, without_test_folders
from pipeline.auto.split import Parts, Split, groups_needed, joined_groups, split_images
from pipeline.bundles.export import ExportJob, export_run
from pipeline.bundles.folder import check_target, raw_manifest
from pipeline.bundles.loading import read_manifest
from pipeline.calibration import CalibrationJob, ComputedScores, calibrate_run
from pipeline.data.classes import Labels
from pipeline.data.references import DataRef, source_text
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.models.architectures import find_architecture
from pipeline.models.members import load_network, save_member
from pipeline.models.patch_cache import PatchCache
from pipeline.models.patches import has_patches
from pipeline.progress import Progress, Task
from pipeline.runs import check_name, describe_contents, lock_run_to_read, replace_damaged_store
from pipeline.runtime.manifest import intact
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.job import score_run
from pipeline.scoring.requests import FEW_SHOT, Changes, Request, ScoreJob
from pipeline.training.job import TrainJob, train_run
from pipeline.training.loop import TrainCompute
from pipeline.training.plan import TrainOptions, plan_training
from pipeline.training.settings import TrainSettings
from pipeline.training.transfer import SUGGESTED_BACKBONE, PretrainedNetwork
from store.analysis.calibration import Calibration, find_threshold
from store.analysis.run_results import RunResults
from store.analysis.thresholds import Threshold, resolve_score, saved_thresholds
from store.db.auto_settings import (
    AutoSettings,
    read_auto_settings,
    split_folder,
    write_auto_settings,
)
from store.db.files import Files
from store.db.reader import Store, find_run
from store.errors import DataWarning, ResultWarning, UserError, comma_list, plural
from store.records import CALIBRATION, ID, NO_LABEL, Classification, Member, RunRecord
from store.stats.decisions import Proportion
from store.stats.groups import Groups, effective_size
from store.stats.guarantee import FalseAlarmBound
from store.wording import option

_SCORES = (FEW_SHOT, "fused", one_class.PATCH_FUSED, "mahalanobis_norm", "knn", "energy")
"""The detector averages the first of these that the run has."""
_MIN_CLASS_SIZE = 10
"""A class with fewer independent images is too small to learn."""
_WEAK_DETECTION_RATE = 0.5


@dataclass(frozen=True)
class AutoJob:
    """A request for a detector."""

    run: str
    data: DataRef
    options: TrainOptions
    """The training options, without the images."""
    alarm_bound: FalseAlarmBound
    compute: Compute
    export: Path | None = None
    overwrite: bool = False
    outliers: Sequence[DataRef] = ()
    inliers: Sequence[DataRef] = ()
    precision: str = "float32"

    @property
    def seed(self) -> int:
        return TrainSettings.parse({**self.options.settings, "data": ""}).seed


@dataclass(frozen=True)
class Outcome:
    """The results of an `auto` job."""

    arch: str
    labels: Labels
    split: Split
    inliers: int
    """The number of reviewed inliers that were added to the training images."""
    outliers: int
    accuracy: Proportion | None
    """None if the data has no classes."""
    caught: Proportion | None
    """The share of the outliers that is flagged out of fold. None with fewer than two."""
    comparison: Comparison | None
    calibration: Calibration
    warnings: list[str]


class _DeduplicatingProgress(Progress):
    """Forwards each distinct note and warning once, and collects the warnings for the summary."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._notes: set[str] = set()
        self.warnings: list[str] = []

    @contextmanager
    def task(self, description: str, total: int, done: int = 0) -> Iterator[Task]:
        with self._progress.task(description, total, done) as task:
            yield task

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._progress.note(text)

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self._progress.warn(text, category)


def auto_precision(files: Files, run: str, asked: str | None, overwrite: bool) -> str:
    """Return a job's precision: the one asked for, else that of the run that it resumes."""
    if asked is not None:
        return ScoreSettings.newest(precision=asked).precision
    resumed = None if overwrite else find_run(files.database, run)
    return resumed.scoring.precision if resumed else "float32"


def run_auto(job: AutoJob, files: Files, ranks: ProcessGroup, outer_progress: Progress) -> Outcome:
    """Run the steps that are still missing. Bad input is refused before the store changes."""
    check_name("run", job.run)
    with closing(PatchCache(files.run_folder(job.run))) as cache:
        return _run_steps(job, files, ranks, _DeduplicatingProgress(outer_progress), cache)


def _run_steps(
    job: AutoJob,
    files: Files,
    ranks: ProcessGroup,
    progress: _DeduplicatingProgress,
    cache: PatchCache,
) -> Outcome:
    folder = split_folder(files, job.run)
    replace_damaged_store(files, job.overwrite, progress)
    resumed = None if job.overwrite else find_run(files.database, job.run)
    is_frozen = resumed and resumed.settings.hyperparameters.get("frozen")
    if resumed and not (is_frozen or resumed.method == one_class.METHOD):
        raise _overwrite_error(job, files, "exists, and was made in another way")
    if resumed and resumed.scoring.precision != job.precision:
        raise _overwrite_error(job, files, f"runs in {resumed.scoring.precision}")
    _check_export(job, files, _thresholds(job, files))
    data = without_test_folders(job.data, job.run, progress)
    inputs = Inputs.open(data, job.inliers, job.outliers, job.options.skip_unreadable)
    if note := classes_note(inputs.data.source.name, inputs.classes):
        progress.note(note)
    if resumed is None:
        job = replace(job, options=_with_defaults(job.options, job.precision))
        if inputs.data.source.groups is not None:
            # This refuses a few long videos before the backbone sees them.
            _check_size(job, inputs, _split(job, inputs, np.arange(len(inputs.data.source))))
    elif inputs.saved_parts(folder, job.seed) is None:
        raise _overwrite_error(job, files, "was made of other images or with another seed")

    with ranks.lock_run(files, job.run, progress):
        if not inputs.has_classes:
            member = _headless_member(job, inputs, resumed, files, ranks, progress)
        elif resumed:
            member = resumed.members[0]
        else:
            member, pretrained = _load_backbone(job, inputs, files, ranks, progress)
            job = replace(job, options=replace(job.options, pretrained=pretrained))
        backbone = FrozenBackbone(
            files, job.run, member, job.precision, folder / "outputs", job.compute, ranks, progress
        )
        if not inputs.has_classes and has_patches(load_network(files, job.run, member)):
            backbone = replace(backbone, cache=cache)
        pool = Pool.compute(inputs, backbone)
        split = ranks.broadcast(lambda: _choose_split(job, pool, files, resumed is not None))
        fit = pool.prepare_training(split, folder)
    inputs.report(progress)
    _report_inliers(pool, split, progress)
    run = _make_run(job, pool, fit, files, ranks, progress)
    with ranks.lock_run(files, job.run, progress):
        # This must follow training, since replacing a run deletes the files of its datasets.
        parts = pool.prepare_scoring(split, folder)
        ranks.broadcast(lambda: _save_settings(job, pool, split, run, files))
    requests = [
        Request(ID, "id", parts[ID]),
        Request(CALIBRATION, "calibration", parts[CALIBRATION]),
    ]
    unlearn = job.overwrite and not job.outliers and FEW_SHOT in run.scoring.versions
    scoring = ScoreJob(
        job.run,
        requests,
        job.compute,
        overwrite=job.overwrite,
        skip_unreadable=job.options.skip_unreadable,
        fit=None if inputs.has_classes else fit,
        ignore_labels=not inputs.has_classes,
        outliers=job.outliers,
        changes=Changes({"precision": job.precision}, dropped=[FEW_SHOT] if unlearn else []),
        cache=backbone.cache,
    )
    score_run(scoring, files, ranks, progress)
    return ranks.broadcast(lambda: _calibrate_and_export(job, pool, split, files, progress))


def _with_defaults(options: TrainOptions, precision: str) -> TrainOptions:
    """Fill in a new run's settings: the suggested backbone, no centre crop, and the precision."""
    if "arch" not in options.settings:
        try:
            find_architecture(SUGGESTED_BACKBONE)
        except UserError as error:
            raise UserError(
                f"{error} That is the default backbone: {option('arch')} takes a copy of it, or "
                "another."
            ) from error
    settings = {"arch": SUGGESTED_BACKBONE, "squash": True, **options.settings}
    # A frozen backbone's own default is float32, and naming it would make this another training.
    reduced = {} if precision == "float32" else {"precision": precision}
    return replace(options, settings=settings | reduced)


def _frozen_training(options: TrainOptions, data: DataRef) -> TrainOptions:
    settings = {**options.settings, "data": str(data), "frozen": True}
    return replace(options, settings=settings, images={"data": data})


def _load_backbone(
    job: AutoJob, inputs: Inputs, files: Files, ranks: ProcessGroup, progress: Progress
) -> tuple[Member, PretrainedNetwork]:
    """Load the backbone once for all steps, and save it in the run's folder."""
    data = inputs.labelled_ref(split_folder(files, job.run))
    pretrained = plan_training(_frozen_training(job.options, data), files, progress).pretrained
    assert pretrained is not None
    network = pretrained.architecture, pretrained.spec, pretrained.weights
    saved = ranks.broadcast(lambda: save_member(files, job.run, *network))
    return saved, replace(pretrained, saved=saved)


def _headless_member(
    job: AutoJob,
    inputs: Inputs,
    resumed: RunRecord | None,
    files: Files,
    ranks: ProcessGroup,
    progress: Progress,
) -> Member:
    stored = resumed.members[0] if resumed else None
    member = one_class.headless_member(job.run, job.options, inputs, stored, files, ranks, progress)
    if member is None:
        raise _overwrite_error(job, files, "has another backbone, size or normalisation")
    return member


def _make_run(
    job: AutoJob, pool: Pool, fit: DataRef, files: Files, ranks: ProcessGroup, progress: Progress
) -> RunRecord:
    """Train heads on the backbone or, with no classes, store the backbone alone."""
    if pool.inputs.has_classes:
        options, compute = _frozen_training(job.options, fit), TrainCompute(job.compute.device)
        return train_run(TrainJob(job.run, options, compute, job.overwrite), files, ranks, progress)
    with ranks.lock_run(files, job.run, progress):
        return ranks.broadcast(lambda: one_class.publish_run(pool.backbone, fit, job.seed))


def _save_settings(job: AutoJob, pool: Pool, split: Split, run: RunRecord, files: Files) -> None:
    """Record the arguments. A resumed job may leave out those that the run already has."""
    inputs, before = pool.inputs, None if job.overwrite else read_auto_settings(files, job.run)
    given = {**(before.options if before else {}), **job.options.settings, **vars(job.alarm_bound)}
    given |= {"arch": run.settings.arch, "skip_unreadable": job.options.skip_unreadable}
    given.pop("precision", None)  # the run has it, and `score` may change it
    defaults = {"arch": SUGGESTED_BACKBONE, "squash": True, "seed": 0, "skip_unreadable": False}
    defaults |= vars(FalseAlarmBound())
    settings = AutoSettings(
        source_text(inputs.data.ref, inputs.data.source),
        [source_text(ref, source) for ref, source, _ in inputs.inliers],
        [source_text(ref, source) for ref, source, _ in inputs.outliers],
        str(job.export.absolute()) if job.export else before.export if before else None,
        {name: value for name, value in given.items() if value != defaults.get(name)},
        pool.images.digests[pool.inlier_rows(split)].tolist(),
    )
    write_auto_settings(files, job.run, settings)


# The split


def _split(job: AutoJob, inputs: Inputs, found: Groups, earlier: Parts | None = None) -> Split:
    _, source, labels = inputs.data
    return split_images(labels, source.groups, found, job.seed, job.alarm_bound, earlier)


def _choose_split(job: AutoJob, pool: Pool, files: Files, resumes: bool) -> Split:
    """Return the saved split of these images if it is still sound, or else make a new one."""
    inputs, found, folder = (
        pool.inputs,
        pool.found_groups[: pool.size],
        split_folder(files, job.run),
    )
    if (parts := inputs.saved_parts(folder, job.seed)) is not None:
        saved = Split(parts, joined_groups(inputs.data.source.groups, found))
        count, leaks = saved.group_count(CALIBRATION), saved.separates(found)
        if not leaks and count >= job.alarm_bound.samples_needed:
            return saved
        if resumes and leaks:
            cause = "has related images in different parts of its split, which flatters its results"
            raise _overwrite_error(job, files, cause)
        if resumes:
            if _split(job, inputs, found).group_count(CALIBRATION) < job.alarm_bound.samples_needed:
                _check_size(job, inputs, saved)
            raise UserError(
                f"{_shortfall(job.alarm_bound, count)} Or split the images anew with "
                f"{option('overwrite', True)}{_deletion_clause(job, files)}."
            )
    runs = []
    if files.database.exists():
        with Store.open(files.database) as store:
            runs = earlier_runs(store, pool.images.digests[: pool.size])
    split = _split(job, inputs, found, earlier_parts(runs, job.seed, pool.size))
    _check_size(job, inputs, split)
    inputs.save_parts(folder, job.seed, split)
    return split


def _check_size(job: AutoJob, inputs: Inputs, split: Split) -> None:
    """Refuse a split with no test images, or with too few calibration images for the guarantee."""
    if split.group_count(CALIBRATION) >= job.alarm_bound.samples_needed and split.group_count(ID):
        return
    _, source, labels = inputs.data
    labels, count = labels[labels != NO_LABEL], split.group_count()
    text = f"{source.name} has too few independent images: {count:,}."
    if count < len(labels):
        text = f"{text[:-1]}, since related ones among its {len(labels):,} count once."
    if split.group_count(CALIBRATION) and split.group_count(ID):
        text += f" {_shortfall(job.alarm_bound, split.group_count(CALIBRATION))}"
    more = groups_needed(len(np.unique(labels)), job.alarm_bound) - count
    text += f" For {job.alarm_bound}, add {plural(max(more, 1), 'more image')}."
    if count < len(labels) and not source.independent:
        text += " If the images are in truth independent, add ::together=none to the source."
    raise UserError(text)


def _shortfall(alarm_bound: FalseAlarmBound, count: int) -> str:
    """Say which weaker guarantees `count` calibration groups are enough for."""
    choices = [option("confidence", alarm_bound.kept_by(count).confidence)]
    rate = math.ceil(-1000 * math.expm1(math.log1p(-alarm_bound.confidence) / count) + 1e-6) / 1000
    choices += [option("false_alarm", rate)] if rate < 1 else []
    return (
        f"The guarantee takes {alarm_bound.samples_needed:,} to calibrate on, and the split has "
        f"{count:,}. That is enough for {' or '.join(choices)}."
    )


def _report_inliers(pool: Pool, split: Split, progress: Progress) -> None:
    if kept := int(pool.held_out(split.parts)[pool.size :].sum()):
        progress.note(
            f"Not learned: {plural(kept, 'inlier')} that {option('data')} has too, or has related "
            "images of, in its calibration or test part. The guarantee needs those to stay there."
        )
    assert pool.images.labels is not None
    if bare := int((pool.images.labels[pool.inlier_rows(split)] == NO_LABEL).sum()):
        progress.note(f"The predicted class is used for {plural(bare, 'inlier')} without a label.")


# Replacing a run or a bundle


def _overwrite_error(job: AutoJob, files: Files, cause: str) -> UserError:
    return UserError(
        f"The run {job.run!r} {cause}. Choose another name, or replace it with "
        f"{option('overwrite', True)}{_deletion_clause(job, files)}."
    )


def _deletion_clause(job: AutoJob, files: Files, verb: str = "deletes") -> str:
    """Return the end of a sentence that says what overwriting the run would delete."""
    exists = find_run(files.database, job.run) is not None
    return f", which {verb} {describe_contents(files, job.run)}" if exists else ""


def _thresholds(job: AutoJob, files: Files) -> list[Threshold]:
    if find_run(files.database, job.run) is None:
        return []
    with Store.open(files.database) as store:
        return saved_thresholds(store, job.run)


def _check_export(job: AutoJob, files: Files, thresholds: Sequence[Threshold]) -> None:
    """Refuse an export folder that cannot be written, unless it already has this detector."""
    if job.export is None:
        return
    if not job.overwrite and any(_is_exported(job, each) for each in thresholds):
        return
    check_target(job.export, overwrite=True)
    if not job.overwrite and raw_manifest(job.export) is not None:
        losses = _deletion_clause(job, files, "may also replace the run, and then deletes")
        raise UserError(
            f"{job.export} is a bundle already, with another detector or threshold. Name another "
            f"folder, or replace it with {option('overwrite', True)}{losses}."
        )


def _is_exported(job: AutoJob, threshold: Threshold) -> bool:
    """Whether the export folder has an undamaged bundle with this threshold and guarantee."""
    assert job.export is not None
    try:
        manifest = read_manifest(job.export)
        for name in manifest.files:
            intact(job.export, manifest, name)
    except UserError:
        return False
    kept = manifest.guarantee
    return (
        manifest.class_thresholds is None
        and (manifest.score, kept.threshold) == (threshold.detection.score, threshold.value)
        and FalseAlarmBound(kept.false_alarm, kept.confidence)
        == threshold.alarm_bound
        == job.alarm_bound
    )


# The detector


def _calibrate_and_export(
    job: AutoJob, pool: Pool, split: Split, files: Files, progress: _DeduplicatingProgress
) -> Outcome:
    labels = pool.inputs.data.labels
    with lock_run_to_read(files, job.run, progress), Store.open(files.database) as store:
        run = RunResults(store, job.run)
        name = next(each for each in _SCORES[0 if job.outliers else 1 :] if run.members(each))
        score = run.average_of(name) or name
        threshold = find_threshold(ComputedScores(run, resolve_score(run, score)), job.alarm_bound)
        outliers = cross_validate(run, threshold, pool, split)
        comparison = compare_with_last(run, threshold, pool, split, outliers, progress)
        tested = store.classification(job.run, ID)
        results = audit_run(store, job.run, False, progress)
    _check_export(job, files, [threshold])
    caught = outliers.caught if outliers else None
    limits = _known_limits(run.record.class_names, labels, split, caught)
    asked = CalibrationJob(job.run, score, job.alarm_bound, limits=limits)
    calibration = calibrate_run(asked, files, progress)
    for each in results:
        # Repeated and shared images are grouped or left out, and change no result.
        if each.status is Status.FINDING and each.check not in (DUPLICATES, SHARED):
            examples = "".join(f" Such as {example}." for example in each.examples[:1])
            text = f"The audit found {each.check} ({each.subject}). {each.detail}{examples}"
            progress.warn(text, DataWarning)
    if job.export and (job.overwrite or not _is_exported(job, threshold)):
        export = ExportJob(job.run, job.export, score, overwrite=job.overwrite)
        export_run(export, files, progress)
    return Outcome(
        str(run.record.settings.arch),
        labels,
        split,
        len(pool.inlier_rows(split)),
        len({digest for each in pool.outliers for digest in each.digests().tolist()}),
        _accuracy(tested[-1], split) if tested else None,
        caught,
        comparison,
        calibration,
        progress.warnings,
    )


def _accuracy(tested: Classification, split: Split) -> Proportion:
    right = round((1 - tested.error) * tested.samples)
    return Proportion(right, tested.samples, effective_size(split.groups[split.rows(ID)]))


def _known_limits(
    classes: Sequence[str], labels: Labels, split: Split, caught: Proportion | None
) -> list[str]:
    """Return warnings for the detector's users. They go into bundles, so they name no option."""
    limits = []
    if caught and caught.interval[1] < _WEAK_DETECTION_RATE:
        limits.append(
            f"Most OOD images like the confirmed outliers will pass: {caught.rate:.0%} of them are "
            "flagged in cross-validation. More of them, a higher false-alarm rate or another "
            "backbone may help."
        )
    pairs = np.unique(np.stack([labels, split.groups])[:, labels != NO_LABEL], axis=1)
    counts = zip(classes, np.bincount(pairs[0]), strict=bool(classes))
    if small := [f"{name} ({count})" for name, count in counts if count < _MIN_CLASS_SIZE]:
        limits.append(
            f"These classes have under {_MIN_CLASS_SIZE} independent images, so new ones of "
            f"theirs may often be flagged: {comma_list(small, 10)}."
        )
    return limits
