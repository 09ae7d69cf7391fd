"""From labelled images to a detector: split, train, score, choose, calibrate, audit, export.

Each step is an ordinary job that keeps its finished work, so the same request resumes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.audit.checks import DUPLICATES, SHARED, audit_run
from pipeline.audit.results import Status
from pipeline.auto.choice import Choice, LabelledFeatures, choose_score
from pipeline.auto.split import (
    LEFT_OUT,
    PARTS,
    TRAINING,
    Split,
    SplitFiles,
    groups_needed,
    joined_groups,
    split_images,
)
from pipeline.bundles.export import ExportJob, export_run
from pipeline.bundles.folder import check_target
from pipeline.bundles.manifest import intact, raw_manifest, read_manifest
from pipeline.calibration import CalibrationJob, ComputedScores, calibrate_run
from pipeline.data.classes import Labels, match_labels, training_classes
from pipeline.data.references import DataRef
from pipeline.data.source import Source
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.models.architectures import find_architecture
from pipeline.models.members import save_member
from pipeline.progress import Progress, Task
from pipeline.runs import check_name, describe_contents, lock_run_to_read, replace_damaged_store
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.job import score_run
from pipeline.scoring.member_scores import fit_outputs
from pipeline.scoring.outputs import FEATURES
from pipeline.scoring.requests import Request, ScoreJob
from pipeline.training.job import TrainJob, train_run
from pipeline.training.loop import TrainCompute
from pipeline.training.plan import TrainOptions, plan_training
from pipeline.training.settings import TrainSettings
from pipeline.training.transfer import SUGGESTED_BACKBONE
from store.analysis.calibration import Calibration, find_threshold
from store.analysis.run_results import RunResults
from store.analysis.thresholds import Threshold, resolve_score, saved_thresholds
from store.db.files import Files
from store.db.reader import Store, find_run
from store.errors import DataWarning, ResultWarning, UserError, counted, listed
from store.records import CALIBRATION, ID, NO_LABEL, Member, RunRecord
from store.stats.decisions import Proportion
from store.stats.groups import Groups, effective_size
from store.stats.metrics import Values
from store.stats.promise import Promise
from store.wording import SOURCE, Placeholder, command, option

_MIN_CLASS_SIZE = 10
"""A class with fewer independent images is too small to learn."""
_WEAK_DETECTION_RATE = 0.5
"""A detector that is expected to flag less than this share of unseen classes is weak."""

WARNING, NEXT = "Warning", "Next"


@dataclass(frozen=True)
class AutoJob:
    """A request for a detector."""

    run: str
    data: DataRef
    options: TrainOptions
    """The training options, without the images."""
    promise: Promise
    compute: Compute
    export: Path | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class Outcome:
    """The results of an `auto` job."""

    arch: str
    labels: Labels
    split: Split
    accuracy: Proportion
    choice: Choice
    caught: Values | None
    """The share of each held-out class that is flagged. None if none could be held out."""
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


def run_auto(job: AutoJob, files: Files, ranks: ProcessGroup, outer_progress: Progress) -> Outcome:
    """Run the steps that are still missing. Bad input is refused before the store changes."""
    progress = _DeduplicatingProgress(outer_progress)
    check_name("run", job.run)
    seed = TrainSettings.parse({**job.options.settings, "data": ""}).seed
    replace_damaged_store(files, job.overwrite, progress)
    resumed = None if job.overwrite else find_run(files.database, job.run)
    if resumed and not resumed.settings.hyperparameters.get("frozen"):
        raise _overwrite_error(job, files, "exists, and was made in another way")
    _check_export(job, files, _thresholds(job, files))
    source = job.data.open(skip_unreadable=job.options.skip_unreadable)
    classes = training_classes(source)
    labels = match_labels(source, classes, "")
    assert labels is not None
    if resumed is None:
        job = replace(job, options=_with_default_backbone(job.options))

    split_files = SplitFiles(files, job.run, source, labels, seed)
    with ranks.lock_run(files, job.run, progress):
        split, backbone = _split(job, split_files, resumed, ranks, progress)
        parts = split_files.part_refs(job.data, split)
        ranks.broadcast(lambda: split_files.copy_features(backbone, split, TRAINING))
    _report_data(source, labels, progress)
    options = _frozen_training(job.options, parts[TRAINING])
    training = TrainJob(job.run, options, TrainCompute(job.compute.device), job.overwrite)
    train_run(training, files, ranks, progress)
    with ranks.lock_run(files, job.run, progress):
        # This must follow training, since replacing a run deletes the files of its datasets.
        if ranks.is_main:
            split_files.copy_features(backbone, split, ID)
            split_files.copy_features(backbone, split, CALIBRATION)
            split_files.delete_outputs()
    score_run(_score_job(job, parts), files, ranks, progress)
    return ranks.broadcast(lambda: _calibrate_and_export(job, labels, split, seed, files, progress))


def _with_default_backbone(options: TrainOptions) -> TrainOptions:
    """Fill in the defaults of a new run: the suggested backbone, and no centre crop."""
    if "arch" not in options.settings:
        try:
            find_architecture(SUGGESTED_BACKBONE)
        except UserError as error:
            raise UserError(
                f"{error} That is the default backbone: {option('arch')} takes a copy of it, or "
                "another."
            ) from error
    return replace(
        options, settings={"arch": SUGGESTED_BACKBONE, "squash": True, **options.settings}
    )


def _frozen_training(options: TrainOptions, data: DataRef) -> TrainOptions:
    settings = {**options.settings, "data": str(data), "frozen": True}
    return replace(options, settings=settings, images={"data": data})


def _score_job(job: AutoJob, parts: Mapping[str, DataRef]) -> ScoreJob:
    requests = [
        Request(ID, "id", parts[ID]),
        Request(CALIBRATION, "calibration", parts[CALIBRATION]),
    ]
    skip = job.options.skip_unreadable
    return ScoreJob(job.run, requests, job.compute, overwrite=job.overwrite, skip_unreadable=skip)


def _split(
    job: AutoJob,
    split_files: SplitFiles,
    resumed: RunRecord | None,
    ranks: ProcessGroup,
    progress: Progress,
) -> tuple[Split, Member]:
    """Make or reload a split with enough calibration groups, and return it with the backbone."""
    source, labels, needed = split_files.source, split_files.labels, job.promise.samples_needed

    def new_split(found: Groups) -> Split:
        split = split_images(labels, source.groups, found, split_files.seed, needed)
        if split.group_count(CALIBRATION) < needed or not split.group_count(ID):
            raise _too_few_images_error(job, split_files, split)
        return split

    if resumed is None:
        alone = np.arange(len(source))
        if source.groups is not None:
            new_split(alone)  # refuses a few long videos before the backbone sees them
        labelled = Split(np.where(labels == NO_LABEL, LEFT_OUT, PARTS.index(TRAINING)), alone)
        data = (
            split_files.part_refs(job.data, labelled)[TRAINING] if NO_LABEL in labels else job.data
        )
        pretrained = plan_training(
            _frozen_training(job.options, data), split_files.files, progress
        ).pretrained
        assert pretrained is not None
        network = pretrained.architecture, pretrained.spec, pretrained.weights
        backbone = ranks.broadcast(lambda: save_member(split_files.files, job.run, *network))
        split = new_split(split_files.found_groups(backbone, job.compute, ranks, progress))
        ranks.broadcast(lambda: split_files.save(split))
        return split, backbone

    if (parts := ranks.broadcast(split_files.saved_parts)) is None:
        raise _overwrite_error(
            job, split_files.files, "was made of other images or with another seed"
        )
    found = split_files.found_groups(resumed.members[0], job.compute, ranks, progress)
    split = Split(parts, joined_groups(source.groups, found))
    if split.separates(found):
        cause = "has related images in different parts of its split, so its results are too good"
        raise _overwrite_error(job, split_files.files, cause)
    if (count := split.group_count(CALIBRATION)) < needed:
        anew = split_images(labels, source.groups, found, split_files.seed, needed)
        if anew.group_count(CALIBRATION) < needed:
            raise _too_few_images_error(job, split_files, split)
        raise UserError(
            f"{_shortfall(job.promise, count)} Or split the images anew with "
            f"{option('overwrite', True)}{_deletion_clause(job, split_files.files)}."
        )
    return split, resumed.members[0]


def _too_few_images_error(job: AutoJob, split_files: SplitFiles, split: Split) -> UserError:
    labels, count = split_files.labels[split_files.labels != NO_LABEL], split.group_count()
    text = f"{split_files.source.name} has too few independent images: {count:,}."
    if count < len(labels):
        text = f"{text[:-1]}, since related ones among its {len(labels):,} count once."
    if split.group_count(CALIBRATION) and split.group_count(ID):
        text += f" {_shortfall(job.promise, split.group_count(CALIBRATION))}"
    more = groups_needed(len(np.unique(labels)), job.promise.samples_needed) - count
    text += f" For {job.promise}, add {counted(max(more, 1), 'more image')}."
    if count < len(labels) and not split_files.source.independent:
        text += " If the images are in truth independent, add ::together=none to the source."
    return UserError(text)


def _shortfall(promise: Promise, count: int) -> str:
    """Say which weaker guarantees `count` calibration groups are enough for."""
    choices = [option("confidence", promise.kept_by(count).confidence)]
    rate = math.ceil(-1000 * math.expm1(math.log1p(-promise.confidence) / count) + 1e-6) / 1000
    choices += [option("false_alarm", rate)] if rate < 1 else []
    return (
        f"The guarantee takes {promise.samples_needed:,} to calibrate on, and the split has "
        f"{count:,}. That is enough for {' or '.join(choices)}."
    )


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
        and Promise(kept.false_alarm, kept.confidence) == threshold.promise == job.promise
    )


def _report_data(source: Source, labels: Labels, progress: Progress) -> None:
    for note in source.notes:
        progress.note(note)
    if source.skipped:
        names = listed(origin for origin, _ in source.skipped)
        progress.note(f"Left out: {counted(len(source.skipped), 'unreadable file')}: {names}.")
    if len(bare := np.flatnonzero(labels == NO_LABEL)):
        names = listed(map(source.origin, bare.tolist()))
        progress.note(f"Left out: {counted(len(bare), 'image')} without a label: {names}.")
    for warning in source.warnings:
        progress.warn(warning, DataWarning)


def _calibrate_and_export(
    job: AutoJob,
    labels: Labels,
    split: Split,
    seed: int,
    files: Files,
    progress: _DeduplicatingProgress,
) -> Outcome:
    with lock_run_to_read(files, job.run, progress), Store.open(files.database) as store:
        run = RunResults(store, job.run)
        choice = _choose(run, labels, split, seed, progress)
        score = run.average_of(choice.score) or choice.score
        threshold = find_threshold(ComputedScores(run, resolve_score(run, score)), job.promise)
        tested = store.classification(job.run, ID)[-1]
        results = audit_run(store, job.run, False, progress)
    _check_export(job, files, [threshold])
    mean_false_alarms = 1 - threshold.rank / (threshold.samples + 1)
    caught = choice.trial.caught(choice.score, mean_false_alarms) if choice.trial else None
    limits = _known_limits(run.record.class_names, labels, split, caught)
    asked = CalibrationJob(job.run, score, job.promise, limits=limits)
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
    right = round((1 - tested.error) * tested.samples)
    accuracy = Proportion(right, tested.samples, effective_size(split.groups[split.rows(ID)]))
    arch = str(run.record.settings.arch)
    return Outcome(arch, labels, split, accuracy, choice, caught, calibration, progress.warnings)


def _known_limits(
    classes: Sequence[str], labels: Labels, split: Split, caught: Values | None
) -> list[str]:
    """Return warnings for the detector's users. They go into bundles, so they name no option."""
    limits = []
    if caught is not None and caught.mean() < _WEAK_DETECTION_RATE:
        limits.append(
            "Most OOD images will pass if they are as close to the known classes as these are to "
            f"one another: about {caught.mean():.0%} of a held-out class was flagged. More images, "
            "a higher false-alarm rate or another backbone may help."
        )
    pairs = np.unique(np.stack([labels, split.groups])[:, labels != NO_LABEL], axis=1)
    counts = zip(classes, np.bincount(pairs[0]), strict=True)
    if small := [f"{name} ({count})" for name, count in counts if count < _MIN_CLASS_SIZE]:
        limits.append(
            f"These classes have under {_MIN_CLASS_SIZE} independent images, so new ones of "
            f"theirs may often be flagged: {listed(small, 10)}."
        )
    return limits


def _choose(run: RunResults, labels: Labels, split: Split, seed: int, progress: Progress) -> Choice:
    """Choose the score on the training images only, so that calibration and test stay unbiased."""
    settings = ScoreSettings.of(run.record.scoring)
    fit, penalty = run.record.fitting.fit, run.record.findings.penalty
    assert fit is not None
    assert penalty is not None
    outputs = fit_outputs(run.store.files, fit, settings.precision)
    shards = [outputs.read(run.record.members[0], shard, FEATURES) for shard in outputs.shards]
    rows = split.rows(TRAINING)
    features = LabelledFeatures(np.concatenate(shards), labels[rows], split.groups[rows])
    scores = [
        name for name in settings.built_in if run.members(name) and name not in settings.custom
    ]
    return choose_score(features, scores, penalty, settings, seed, progress)


class Line(NamedTuple):
    """One line of the summary. The text of a `NEXT` line is a command."""

    topic: str
    text: str


def summarise(job: AutoJob, outcome: Outcome) -> list[Line]:
    """Return the final summary: what was made, how far to trust it, and what to do next."""
    threshold = outcome.calibration.threshold
    score = threshold.detection.score
    alarms = next(each.flagged for each in outcome.calibration.rates if each.dataset == ID)
    if job.export:
        steps = [command("detect", job.export, SOURCE)]
    else:
        steps = [command("export", job.run, Placeholder("FOLDER"), score=score)]
    if outcome.choice.trial is None:
        steps.append(command("score", job.run, ood=SOURCE))
    return [
        Line("Images", _describe_images(outcome)),
        Line("Accuracy", f"{_with_interval(outcome.accuracy)}, with {outcome.arch}."),
        Line("Score", f"{score}. {outcome.choice.reason}"),
        Line("Threshold", f"{threshold.value!r}, set on the calibration images alone."),
        Line(
            "Guarantee",
            f"{str(threshold.promise).capitalize()}, on images drawn like these. It flags "
            f"{_with_interval(alarms)}.",
        ),
        Line("Catches", _describe_detection(outcome)),
        *(Line(WARNING, each) for each in outcome.warnings),
        *(Line(NEXT, each) for each in steps),
    ]


def _describe_images(outcome: Outcome) -> str:
    split, labelled = outcome.split, outcome.labels != NO_LABEL
    training, calibration, test = (len(split.rows(part)) for part in PARTS)
    text = (
        f"{labelled.sum():,} in {len(outcome.calibration.class_names)} classes: {training:,} to "
        f"train on, {calibration:,} to calibrate on and {test:,} to test on."
    )
    if (groups := split.group_count()) < training + calibration + test:
        text += f" Related images stay in one part and count once: there are {groups:,} groups."
    if repeats := int((split.parts[labelled] == LEFT_OUT).sum()):
        text += f" Calibration and test leave out {counted(repeats, 'repeat')}."
    return text


def _with_interval(share: Proportion) -> str:
    low, high = share.interval
    return f"{share.rate:.1%} of the test images (95% interval {low:.1%} to {high:.1%})"


def _describe_detection(outcome: Outcome) -> str:
    trial, shares = outcome.choice.trial, outcome.caught
    rates = [each for each in outcome.calibration.rates if each.role == "ood"]
    measured = listed(f"{each.flagged.rate:.0%} of {each.dataset}" for each in rates)
    if trial is None or shares is None:
        unknown = "Unknown. To measure it, score images of other classes and run this again."
        return f"Measured: {measured}." if rates else unknown
    names = [outcome.calibration.class_names[label] for label in trial.classes]
    text = (
        f"About {shares.mean():.0%} of unseen classes like these, judging by the held-out ones: "
        f"from {shares.min():.0%} of {names[shares.argmin()]} to {shares.max():.0%} of "
        f"{names[shares.argmax()]}."
    )
    return f"{text} Measured: {measured}." if rates else text
