"""Choosing the images that a run's feature scores are fitted on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.data.classes import Labels
from pipeline.data.references import DataRef, source_text, stored_ref
from pipeline.data.source import Source
from pipeline.progress import Progress
from pipeline.scores.settings import FitData, ScoreSettings
from pipeline.scoring.member_scores import fit_outputs
from pipeline.scoring.perturbing import lacks_perturbed
from pipeline.scoring.requests import ScoreJob
from pipeline.scoring.sources import OpenSources
from store.db.files import Files, array_key, key
from store.errors import DataWarning, UserError, counted, listed
from store.records import NO_LABEL, RunRecord
from store.wording import SOURCE, option


@dataclass(frozen=True)
class OpenFitData:
    """Fit data with its images at hand."""

    record: FitData
    source: Source
    labels: Labels | None
    """NO_LABEL marks a sample without one. None if no sample has one."""


def open_fit_data(
    job: ScoreJob, run: RunRecord, files: Files, sources: OpenSources, progress: Progress
) -> OpenFitData | None:
    """The job's fit data, else the run's own. None where there is none, or no need to open it."""
    stored = ScoreSettings.model_validate(run.scoring).fit
    ref = job.fit or _own_fit_data(job, run, files, progress)
    if ref is None:
        return None
    skip = job.skip_unreadable or bool(run.config.get("skipped") or (stored and stored.skipped))
    source = sources.open(ref, skip)
    known = stored.fingerprint if stored else run.config.get("fingerprints", {}).get("data")
    if job.fit is None and known not in (None, source.fingerprint):
        progress.note(f"{ref} has changed. Feature scores are fitted on it as it is now.")
    ignore_labels = job.ignore_labels if job.fit else bool(stored and not stored.labels)
    labels = None if ignore_labels else sources.labels(source, run)
    if labels is not None and (labels == NO_LABEL).all():
        labels = None
    elif labels is not None and (labels == NO_LABEL).any():
        tell_of_unlabelled(labels, source.origin, run, progress)
    record = FitData(
        source=source_text(ref, source),
        fingerprint=source.fingerprint,
        samples=len(source),
        labels=None if labels is None else array_key(labels),
        folder=files.relative(files.run_folder(run.run) / "fit" / key(source.fingerprint)),
        skipped=len(source.skipped),
    )
    return OpenFitData(record, source, labels)


def tell_of_unlabelled(
    labels: Labels, origin: Callable[[int], str], run: RunRecord, progress: Progress
) -> None:
    """Report the fit samples that have no label, each named by `origin`."""
    names = [origin(row) for row in np.flatnonzero(labels == NO_LABEL).tolist()]
    progress.note(
        f"Scores that need labels, such as Mahalanobis, leave out "
        f"{counted(len(names), 'fit image')} without one: {listed(names, 3)}."
    )
    if absent := np.setdiff1d(np.arange(len(run.class_names)), labels).tolist():
        progress.warn(
            f"No fit image is labelled {listed(repr(run.class_names[c]) for c in absent)}, so "
            "Mahalanobis, RMDS and the fused score treat such images as OOD. If they are "
            "in-distribution, label some.",
            DataWarning,
        )


def _own_fit_data(
    job: ScoreJob, run: RunRecord, files: Files, progress: Progress
) -> DataRef | None:
    """The run's fit or training data, if a member has yet to see it, or to look for changes."""
    settings = ScoreSettings.model_validate(run.scoring)
    fit = settings.fit
    outputs = fit and fit_outputs(files, fit, settings.precision)
    to_perturb = outputs and lacks_perturbed(files, run, outputs, of_fit=True)
    needed = not outputs or outputs.need_images(run.members) or to_perturb
    text = fit.source if fit else run.config.get("data")
    if text is None or (job.requests and not needed):
        return None
    try:
        if ref := stored_ref(text):
            return ref
        cause = f"The images were given in memory ({text}), and the store keeps no copy."
    except UserError as error:
        cause = str(error)
    remedy = f"Give them with {option('fit', SOURCE)}, or add {option('no_fit', True)}."
    if not outputs:
        progress.warn(f"The feature scores need the training data. {cause} {remedy}", DataWarning)
    elif to_perturb or not all(outputs.of_backbone(member).exists() for member in run.members):
        raise UserError(f"Some members have yet to see the fit data. {cause} {remedy}")
    return None
