"""The fit data of an expanded run: the images that it is given, or else its parent's."""

from dataclasses import dataclass, replace

from pipeline.data.classes import adopted_names
from pipeline.data.references import DataRef, stored_ref
from pipeline.expansion.parent import Parent
from pipeline.progress import Progress
from pipeline.scores.settings import FitData, ScoreSettings
from pipeline.scoring.member_scores import fit_labels_path, fit_outputs, read_fit_labels
from pipeline.scoring.outputs import FEATURES, with_repair_hint
from pipeline.scoring.plan import OpenFitData, OpenSources, open_fit_data
from pipeline.scoring.requests import ScoreJob
from store.db import thumbnails
from store.db.array_files import save_array
from store.db.files import Files, key
from store.errors import UserError, listed
from store.records import Member, RunRecord
from store.wording import SOURCE, option


@dataclass(frozen=True)
class Fitting:
    """The fit data, with its images or else with the parent's files of it."""

    record: FitData
    class_names: list[str]
    opened: OpenFitData | None = None


def choose_fitting(
    job: ScoreJob, parent: Parent, needed: bool, files: Files, progress: Progress
) -> Fitting | None:
    """None where nothing needs it yet: scoring then fits on any training data by itself."""
    run, stored = parent.run, ScoreSettings.model_validate(parent.run.scoring).active_fit
    if job.fit is None and stored:
        folder = files.relative(files.run_folder(job.run) / "fit" / key(stored.fingerprint))
        return Fitting(stored.model_copy(update={"folder": folder}), list(run.class_names))
    if job.fit is None and not needed:
        return None
    ref = job.fit or _training_data(parent)
    skip = job.skip_unreadable or bool(run.config.get("skipped"))
    known = [run.config.get("data"), stored.source if stored else None]
    sources = OpenSources(run, known, progress)
    source = sources.open(ref, skip)
    if job.fit is None and source.fingerprint != run.config["fingerprints"]["data"]:
        progress.note(f"{ref} has changed since the training, and is used as it is now.")
    if not job.ignore_labels and (names := adopted_names(source, run)) != run.class_names:
        progress.note(f"The outputs are taken to be, in order: {listed(names, 10)}.")
        run = replace(run, class_names=names)
    new = replace(run, run=job.run, scoring={})
    job = replace(job, fit=ref, skip_unreadable=skip)
    opened = open_fit_data(job, new, files, sources, progress)
    assert opened is not None
    return Fitting(opened.record, list(run.class_names), opened)


def _training_data(parent: Parent) -> DataRef:
    text, cause = parent.run.config.get("data"), "It has no fit data."
    try:
        if text and (ref := stored_ref(text)):
            return ref
        if text:
            cause = "They were given in memory, and the store keeps no copy."
    except UserError as error:
        cause = str(error)
    raise UserError(
        f"The Laplace posterior needs the training images of {parent.name!r}. {cause} Give them "
        f"with {option('fit', SOURCE)}."
    )


def needs_fit_images(files: Files, run: RunRecord) -> bool:
    """Whether scoring must be given the fit data, since a member lacks it and it is not at hand."""
    settings = ScoreSettings.model_validate(run.scoring)
    if (fit := settings.active_fit) is None:
        return False
    outputs = fit_outputs(files, fit, settings.precision)
    if all(outputs.of_backbone(member).exists() for member in run.members):
        return False
    try:
        return stored_ref(fit.source) is None
    except UserError:
        return True


def keep_fit_files(
    files: Files, fitting: Fitting, parent: Parent, backbone: Member | None = None
) -> None:
    """Keep the labels. Lacking images, copy the parent's digests, and features for `backbone`."""
    fit = fitting.record
    if fitting.opened:
        if fitting.opened.labels is not None:
            save_array(fit_labels_path(files, fit), fitting.opened.labels)
        return
    settings = ScoreSettings.model_validate(parent.run.scoring)
    assert settings.fit is not None
    theirs, ours = (fit_outputs(files, each, settings.precision) for each in (settings.fit, fit))
    with with_repair_hint(parent.run):
        if fit.labels:
            save_array(fit_labels_path(files, fit), read_fit_labels(files, settings.fit))
        for shard in theirs.shards:
            thumbnails.write_shard(ours.folder, shard, theirs.read_pictures(shard))
            if backbone:
                features = theirs.read(parent.member, shard, FEATURES)
                ours.write_pass(shard, [(backbone, FEATURES, features)])
