"""Step 1 of scoring: open and validate the sources, and work out what the run will contain.

No network runs here, so bad input fails early. A stored dataset is reopened only if a member still
has to process it, or if the job checks everything for changes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.data.classes import (
    Labels,
    distinct_labels,
    match_labels,
    refuse_doubtful_labels,
    refuse_ood_marks,
    resolve_class_names,
)
from pipeline.data.corruptions import Corrupted, check_corruptible
from pipeline.data.normalisation import (
    check_inputs,
    summarise,
    unknown_preprocessing,
    unknown_settings,
)
from pipeline.data.references import DataRef, RunRange, source_text, stored_ref
from pipeline.data.source import Source
from pipeline.models.members import member_spec, with_preprocess
from pipeline.models.preprocessing import with_overrides
from pipeline.progress import Progress
from pipeline.scores.registry import OPTIONAL_SCORES
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.datasets import (
    PlannedDataset,
    as_validation_if_tuned_on,
    check_replacement,
    stored_dataset,
)
from pipeline.scoring.member_scores import fit_set_outputs, member_scorers
from pipeline.scoring.outputs import resupply_hint, same_forward_pass
from pipeline.scoring.overlap import check_reviewed_files
from pipeline.scoring.perturbation import lacks_perturbed
from pipeline.scoring.requests import FEW_SHOT, Request, ScoreJob
from store.corruptions import Corruption
from store.db.files import Files, array_key, key
from store.db.reader import Store
from store.errors import DataWarning, StoreWarning, UserError, comma_list, plural
from store.records import CALIBRATION, CLASS, ID, NO_LABEL, Metadata, Role, RunRecord, given_as
from store.run_config import PATCH_KNN, FitData
from store.wording import RUN, SOURCE, command, option

_WITHOUT_LABELS = ("ood", "unlabelled")


@dataclass(frozen=True)
class ScoringPlan:
    """The run and its datasets as they will be after the job."""

    run: RunRecord
    datasets: list[PlannedDataset]
    sources: dict[str, Source]
    """The sources that had to be opened, by dataset name."""
    fit: "OpenFitData | None"
    """The fit data, if it had to be opened."""
    outliers: list[Source]
    """The confirmed outliers that had to be opened."""

    @property
    def fit_sources(self) -> list[Source]:
        """The open sources that scores are fitted on."""
        return [*([self.fit.source] if self.fit else []), *self.outliers]

    @property
    def opened(self) -> list[Source]:
        """All open sources."""
        return [*self.sources.values(), *self.fit_sources]


def plan_scoring(job: ScoreJob, files: Files, progress: Progress) -> ScoringPlan:
    """Open and validate everything that a job needs."""
    return _Planner(job, files, progress).plan()


def nothing_to_score() -> UserError:
    """Return the error for a run that has no datasets and is given none."""
    remedy = f"{option('id', SOURCE)} and {option('ood', SOURCE)}"
    return UserError(f"There is nothing to score. Give {remedy}.")


# Opening sources


class OpenSources:
    """Opens and validates a job's sources, each once, and collects their input properties.

    Args:
        run: The run that the sources are for.
        stored: The source strings that the run already has.
        progress: Receives notes and warnings.
        inliers: The source strings of its ID images, including new ones. Default: `stored`.
    """

    def __init__(
        self,
        run: RunRecord,
        stored: Sequence[str | None],
        progress: Progress,
        inliers: Sequence[str | None] | None = None,
    ) -> None:
        specs = [member_spec(member) for member in run.members]
        self._run, self._stored, self._progress = run.run, stored, progress
        self._preprocesses = [each.preprocess for each in specs]
        self._tensors = {each.fingerprint: each for each in specs[0].tensors}
        self._range = RunRange(specs[0].pixel_range, stored if inliers is None else inliers)
        self._opened: dict[tuple[str | int, bool], Source] = {}

    def open(self, ref: DataRef, skip_unreadable: bool, is_id: bool = True) -> Source:
        """Open and validate a source. If it gives no pixel range, the run's is used."""
        # In-memory data may share a string, so use id(). The job keeps the references alive.
        which = id(ref) if ref.in_memory else str(ref), skip_unreadable
        if which not in self._opened:
            if str(ref) in self._stored and not self._preprocesses[0].strict_range:
                source = ref.open(skip_unreadable=skip_unreadable)
            else:
                source = self._range.open(ref, skip_unreadable, is_id)
            self._opened[which] = source
            self._check(source)
        return self._opened[which]

    def open_dataset(self, ref: DataRef, skip_unreadable: bool, role: Role) -> Source:
        """Open a source to be scored. Raises if it has random augmentation."""
        source = self.open(ref, skip_unreadable, is_id=role in (ID, CALIBRATION))
        if source.is_random:
            raise UserError(
                f"{source.name} gives different images each time it is read, so its scores "
                "would be random. Remove the random augmentation from its "
                "transform, or give its files as a SOURCE."
            )
        return source

    def labels(self, source: Source, run: RunRecord) -> Labels | None:
        """Like `run_labels`, but an auto-detected labels file that doesn't match is ignored."""
        refuse_doubtful_labels(source)
        try:
            return run_labels(source, run)
        except UserError as error:
            if source.labels_file is None:
                raise
            self._progress.note(f"The labels in {source.labels_file} are not used. {error}")
            return None

    def require_preprocessing(self, who_needs: str) -> None:
        """Raise if the run's preprocessing is unknown. `who_needs` starts the message."""
        if unknown := unknown_settings(self._preprocesses):
            raise unknown_preprocessing(who_needs, unknown, self._run)

    def recorded(self, run: RunRecord, files: Files) -> RunRecord:
        """Return the run updated with its sources' pixel range and tensor statistics."""
        scores = ScoreSettings.of(run.scoring).built_in
        for name in (name for name, each in scores.items() if each.perturbations):
            self.require_preprocessing(f"The score {name} perturbs pixels, and so needs")
        facts = {"pixel_range": self._range.text, "tensors": tuple(self._tensors.values())}
        members = []
        for member, preprocess in zip(run.members, self._preprocesses, strict=True):
            sized = with_preprocess(files, run.run, member, preprocess)
            network = member_spec(sized).model_copy(update=facts).model_dump(mode="json")
            members.append(replace(sized, network=network))
        return replace(run, members=members)

    def _check(self, source: Source) -> None:
        if fixed := source.fixed_inputs:
            self._preprocesses = [
                with_overrides(each, {"size": fixed.shape}) if "size" in each.unknown else each
                for each in self._preprocesses
            ]
        doubts = check_inputs(source, self._preprocesses, self._run)
        for note in source.notes:
            self._progress.note(note)
        for warning in [*source.warnings, *doubts]:
            self._progress.warn(warning, DataWarning)
        if fixed and fixed.channels == 1 and not all(each.grey for each in self._preprocesses):
            self._progress.note(f"The one channel of {source.name} is repeated to make three.")
        if summary := summarise(source, self._preprocesses[0]):
            self._tensors[summary.fingerprint] = summary


def run_labels(source: Source, run: RunRecord) -> Labels | None:
    """Return a source's labels as indices into the run's classes, or None if it has none.

    A run with no classifier has no classes. The labels are then numbered from 0, to fit scores on.
    """
    if not run.has_classifier:
        return distinct_labels(source)
    remedy = (
        f"Leave them out (a SOURCE takes ::exclude=), register the run with {option('classes')} "
        f"to name its classes, or add {option('ignore_labels', True)}."
    )
    return match_labels(source, run.class_names, remedy)


# Fit data


@dataclass(frozen=True)
class OpenFitData:
    """Fit data whose source is open."""

    record: FitData
    source: Source
    labels: Labels | None
    """NO_LABEL marks an unlabelled sample. None if all samples are unlabelled."""


def open_fit_data(
    job: ScoreJob, run: RunRecord, files: Files, sources: OpenSources, progress: Progress
) -> OpenFitData | None:
    """Open the job's fit data, or else the run's. Returns None if there is none or no need."""
    stored = run.fitting.fit
    skip = job.skip_unreadable or bool(run.findings.skipped or (stored and stored.skipped))
    ref = job.fit or _stored_fit_ref(job, run, files, lambda r: sources.open(r, skip), progress)
    if ref is None:
        return None
    source = sources.open(ref, skip)
    known = stored.fingerprint if stored else run.findings.fingerprints.get("data")
    if job.fit is None and known not in (None, source.fingerprint):
        progress.note(f"{ref} has changed. Feature scores are fitted on it as it is now.")
    ignore_labels = job.ignore_labels if job.fit else bool(stored and not stored.labels)
    labels = None if ignore_labels else sources.labels(source, run)
    if labels is not None and (labels == NO_LABEL).all():
        labels = None
    elif labels is not None and (labels == NO_LABEL).any():
        report_unlabelled(labels, source.origin, run, progress)
    return OpenFitData(fit_record(ref, source, labels, files, run), source, labels)


def fit_record(
    ref: DataRef, source: Source, labels: Labels | None, files: Files, run: RunRecord
) -> FitData:
    """Describe open images that a run's scores are fitted on."""
    return FitData(
        source=source_text(ref, source),
        fingerprint=source.fingerprint,
        samples=len(source),
        labels=None if labels is None else array_key(labels),
        folder=files.relative(files.run_folder(run.run) / "fit" / key(source.fingerprint)),
        skipped=len(source.skipped),
    )


def report_unlabelled(
    labels: Labels, origin: Callable[[int], str], run: RunRecord, progress: Progress
) -> None:
    """Report unlabelled fit samples, and warn of classes that have no labelled sample."""
    names = [origin(row) for row in np.flatnonzero(labels == NO_LABEL).tolist()]
    progress.note(
        f"Scores that need labels, such as Mahalanobis, leave out "
        f"{plural(len(names), 'fit image')} without one: {comma_list(names, 3)}."
    )
    if absent := np.setdiff1d(np.arange(len(run.class_names)), labels).tolist():
        progress.warn(
            f"No fit image is labelled {comma_list(repr(run.class_names[c]) for c in absent)}, so "
            "Mahalanobis, RMDS and the fused score treat such images as OOD. If they are "
            "in-distribution, label some.",
            DataWarning,
        )


def _stored_fit_ref(
    job: ScoreJob,
    run: RunRecord,
    files: Files,
    check: Callable[[DataRef], object],
    progress: Progress,
) -> DataRef | None:
    """Return a reference to the run's fit or training data, if the job has to open it."""
    fit = run.fitting.fit
    outputs = fit and fit_set_outputs(files, run, fit)
    to_perturb = outputs and lacks_perturbed(files, run, outputs, of_fit=True)
    needed = not outputs or outputs.need_images(run.members) or to_perturb
    text = fit.source if fit else run.settings.data
    if text is None or (job.requests and not needed):
        return None
    try:
        if ref := stored_ref(text):
            if not needed:  # the stored features do, if the images no longer open
                check(ref)
            return ref
        cause = f"The images were given in memory ({text}), and the store keeps no copy."
    except UserError as error:
        cause = str(error)
    without = f", or add {option('no_fit', True)}" if run.has_classifier else ""
    remedy = f"Give them with {option('fit', SOURCE)}{without}."
    if not outputs:
        progress.warn(f"The feature scores need the training data. {cause} {remedy}", DataWarning)
    elif to_perturb or not all(outputs.has_seen(member) for member in run.members):
        raise UserError(f"Some members have yet to see the fit data. {cause} {remedy}")
    return None


# Datasets


class _Planner:
    """Merges a job's requests into the stored run."""

    def __init__(self, job: ScoreJob, files: Files, progress: Progress) -> None:
        self._job, self._files, self._progress = job, files, progress
        self._sources: dict[str, Source] = {}
        with Store.open(files.database) as store:
            self._run = store.run(job.run)
            self._stored = {each.dataset: each for each in store.datasets(job.run)}
            self._datasets = {
                name: stored_dataset(store, job.run, each) for name, each in self._stored.items()
            }
            self._had_skipped = {name for name in self._stored if store.skipped(job.run, name)}
        self._before, fit = self._run, self._run.fitting.fit
        texts = [self._run.settings.data, fit.source if fit else None]
        stored = [*texts, *(each.source for each in self._stored.values())]
        texts += [each.source for each in self._stored.values() if each.role in (ID, CALIBRATION)]
        given = [job.fit, *(each.where for each in job.requests if each.role in (ID, CALIBRATION))]
        texts += [str(ref) for ref in given if ref]
        self._opened = OpenSources(self._run, stored, progress, texts)

    def plan(self) -> ScoringPlan:
        job, files = self._job, self._files
        if not job.requests and not self._stored:
            raise nothing_to_score()
        changes = job.changes
        if job.outliers:
            changes = replace(changes, added=[*changes.added, FEW_SHOT])
        settings = changes.applied(files, self._run, self._progress)
        self._run = replace(self._run, scoring=settings)
        if self._run.has_classifier and not job.ignore_labels:
            self._adopt_class_names()
        for request in job.requests:
            self._add(request, job.skip_unreadable, job.ignore_labels)
        fit = None
        if settings.use_fit:
            fit = open_fit_data(job, self._run, files, self._opened, self._progress)
        if fit:
            self._run = self._run.with_fit(fit.record)
        if any("patches" in OPTIONAL_SCORES[name].needs for name in changes.added):
            self._check_can_have(PATCH_KNN)
        outliers = self._open_outliers(fit)
        others = {name: each for name, each in self._stored.items() if name not in self._sources}
        copies = [e.corruption for e in others.values() if e.corruption and ID in self._datasets]
        for name, each in others.items():
            if each.corruption not in copies:
                self._reopen_if_needed(self._datasets[name])
        if not self._run.has_classifier and self._run.active_fit is None and not settings.custom:
            raise UserError(
                f"The network of {job.run!r} has no head, so its scores compare each image with "
                f"normal ones. Give those with {option('fit', SOURCE)}"
                + ("." if settings.use_fit else f", and leave out {option('no_fit', True)}.")
            )
        self._run = self._opened.recorded(self._run, files)
        if copies or job.corrupt:
            self._add_corrupted(copies)
        return ScoringPlan(self._run, list(self._datasets.values()), self._sources, fit, outliers)

    def _open_outliers(self, fit: OpenFitData | None) -> list[Source]:
        """Open the job's confirmed outliers, or else the run's if a member has yet to see them."""
        job, run = self._job, self._run
        refs, skip = job.outliers, job.skip_unreadable
        if not refs and self._lacks_outputs_of_outliers():
            refs = [self._stored_outliers(each) for each in run.fitting.outliers]
            skip = skip or any(each.skipped for each in run.fitting.outliers)
        opened = [(ref, self._opened.open(ref, skip, is_id=False)) for ref in refs]
        if opened:
            records = [fit_record(ref, source, None, self._files, run) for ref, source in opened]
            distinct = tuple({each.fingerprint: each for each in records}.values())
            if dropped := {e.source for e in run.fitting.outliers} - {e.source for e in distinct}:
                self._progress.note(f"These outliers are replaced: {comma_list(sorted(dropped))}.")
            self._run = replace(run, fitting=replace(run.fitting, outliers=distinct))
        for _, source in opened:
            self._warn_of_skipped(source.name, source)
        normal = [each for name, each in self._sources.items() if name in (ID, CALIBRATION)]
        sources = [source for _, source in opened]
        check_reviewed_files(sources, normal + ([fit.source] if fit else []))
        if job.outliers or FEW_SHOT in job.changes.added:
            self._check_can_have(FEW_SHOT)
        return sources

    def _lacks_outputs_of_outliers(self) -> bool:
        """Whether a new member or setting needs a forward pass over the outlier images.

        Outputs that were computed and then lost are left to `Repair`.
        """
        run = self._run
        is_new = not same_forward_pass(self._before, run)
        is_new |= any(each.members < len(run.members) for each in self._stored.values())
        outputs = (fit_set_outputs(self._files, run, each) for each in run.fitting.outliers)
        return is_new and any(each.need_images(run.members) for each in outputs)

    def _stored_outliers(self, outliers: FitData) -> DataRef:
        try:
            if ref := stored_ref(outliers.source):
                return ref
            cause = f"They were given in memory ({outliers.source}), and the store keeps no copy."
        except UserError as error:
            cause = str(error)
        remedy = f"Give them with {option('outliers', SOURCE)}."
        raise UserError(f"Some members have yet to see the outliers. {cause} {remedy}")

    def _check_can_have(self, score: str) -> None:
        """Raise unless the run has the outliers, fit data and features that a score needs."""
        run, problem = self._run, f"The run cannot have the score {score}."
        if "outliers" in OPTIONAL_SCORES[score].needs and not run.fitting.outliers:
            raise UserError(f"{problem} Give confirmed outliers: {option('outliers', SOURCE)}.")
        if run.active_fit is None:
            raise UserError(f"{problem} Give its training images too: {option('fit', SOURCE)}.")
        if score in run.scoring.custom:
            dropping = command("rescore", run.run, drop_score=score)
            raise UserError(f"{problem} A custom score has that name. Drop it: {dropping}")
        for scorer in member_scorers(self._files, run, run.members, only=score):
            if cause := scorer.why_unavailable(scorer.scores[score]):
                other = command("auto", RUN, data=SOURCE, outliers=SOURCE)
                raise UserError(f"{problem} {cause} This makes a detector that can: {other}")

    def _adopt_class_names(self) -> None:
        """Take the class names from the sources.

        This comes before any labels are matched, since only one source may have all the classes.
        """
        job = self._job
        labelled = [each.where for each in job.requests if each.role not in _WITHOUT_LABELS]
        # Only a registered run can learn its names from its training data.
        if job.fit and self._run.method == "registered":
            labelled.insert(0, job.fit)
        for ref in labelled:
            source = self._opened.open(ref, job.skip_unreadable)
            names = resolve_class_names(source, self._run)
            if names != self._run.class_names:
                self._run = replace(self._run, class_names=names)
                self._progress.note(
                    f"The output classes are assumed to be: {comma_list(names, 10)}."
                )

    def _add(self, request: Request[DataRef], skip_unreadable: bool, ignore_labels: bool) -> None:
        name, ref = request.name, request.where
        source = self._sources[name] = self._opened.open_dataset(ref, skip_unreadable, request.role)
        labels, metadata = None, source.metadata
        if request.role not in _WITHOUT_LABELS:
            refuse_ood_marks(source)
            labels = None if ignore_labels else self._opened.labels(source, self._run)
        if request.role == "ood":
            metadata = {**_class_metadata(source), **metadata}
        elif not self._run.has_classifier and distinct_labels(source) is not None:
            labels, metadata = None, {**_class_metadata(source), **metadata}
        dataset = PlannedDataset(
            name, request.role, len(source), source_text(ref, source), source.fingerprint,
            labels, ref.group, source.origin, source.skipped, metadata,
            groups_stated=source.groups is not None, independent=source.independent,
            hides_originals=source.hides_originals,
        )  # fmt: skip
        if name in self._stored:
            self._check_change(dataset, ref)
            if (old := self._datasets[name]).fingerprint == dataset.fingerprint:
                dataset = replace(dataset, known_sampling=old.known_sampling)
        self._datasets[name] = as_validation_if_tuned_on(self._run, dataset, self._progress)
        self._warn_of_skipped(name, source)

    def _warn_of_skipped(self, name: str, source: Source) -> None:
        if source.skipped:
            names = comma_list(origin for origin, _ in source.skipped)
            self._progress.warn(
                f"{name!r} leaves out {len(source.skipped)} unreadable: {names}.", DataWarning
            )

    def _check_change(self, new: PlannedDataset, ref: DataRef) -> None:
        """Raise if a stored dataset would be replaced without `overwrite`. Report other changes."""
        old = self._datasets[new.name]
        if not self._job.overwrite:
            # In-memory data has no path, so equal source strings do not imply the same data.
            stored = self._stored[new.name]
            check_replacement(self._run, stored, new, follows_source=not ref.in_memory)
        if old.fingerprint != new.fingerprint:
            self._progress.note(f"The images of {new.name!r} have changed, so it is scored again.")
        elif old.labels is not None and (new.labels is None or (old.labels != new.labels).any()):
            self._progress.note(f"The labels of {new.name!r} have changed.")

    def _add_corrupted(self, stored: list[Corruption]) -> None:
        """Plan the corrupted copies of `id`. Stored copies are updated whenever `id` is opened."""
        new = [each for each in self._job.corrupt if each not in stored]
        lacking = any(self._needs_images(self._datasets[each.dataset]) for each in stored)
        if ID not in self._sources:
            if not (new or lacking):
                return
            self._open_id()
        original, images = self._datasets[ID], self._sources[ID]
        preprocesses = [member_spec(member).preprocess for member in self._run.members]
        self._opened.require_preprocessing("Corruptions need")
        check_corruptible(images, preprocesses)
        if stored and ID in self._stored and original.fingerprint != self._stored[ID].fingerprint:
            self._progress.note(f"Also rescoring {plural(len(stored), 'corrupted set')} of id.")
        for corruption in [*stored, *new]:
            name, source = corruption.dataset, Corrupted(images, corruption)
            if name in self._sources:
                remedy = f"Rename yours, since {option('corrupt', corruption.name)} uses that name."
                raise UserError(f"Two datasets are named {name!r}. {remedy}")
            dataset = replace(
                original, name=name, role="shift", source=corruption.source(original.source),
                fingerprint=source.fingerprint, group=None, metadata={},
            )  # fmt: skip
            if corruption in new and name in self._stored and not self._job.overwrite:
                raise UserError(
                    f"The run has another dataset named {name!r}, from {self._stored[name].source}."
                    f" Add {option('overwrite', True)} to replace it."
                )
            self._sources[name], self._datasets[name] = source, dataset

    def _open_id(self) -> None:
        problem = "The corrupted sets are made from the images of id."
        remedy = f"Give them too, with {option(ID, SOURCE)}."
        if ID not in self._stored:
            raise UserError(f"{problem} {remedy}")
        try:
            ref = stored_ref(self._stored[ID].source)
        except UserError as error:
            raise UserError(f"{problem} {error} {remedy}") from error
        if ref is None:
            raise UserError(
                f"{problem} Those were in memory, and the store keeps no copy. {remedy}"
            )
        self._reopen(self._datasets[ID], ref)

    def _reopen(self, dataset: PlannedDataset, ref: DataRef) -> None:
        skip = self._job.skip_unreadable or dataset.name in self._had_skipped
        role = given_as(self._run, self._stored[dataset.name])
        self._add(Request(dataset.name, role, ref), skip, dataset.labels is None)

    def _needs_images(self, dataset: PlannedDataset) -> bool:
        """Return whether some member still has to process a stored dataset's images."""
        outputs, members = dataset.outputs(self._files, self._run), self._run.members
        # Lost files of members that are already published are left to `Repair`.
        if same_forward_pass(self._before, self._run):
            members = members[self._stored[dataset.name].members :]
        needed = any(outputs.members_to_run(members, shard) for shard in outputs.shards)
        return needed or lacks_perturbed(self._files, self._run, outputs)

    def _reopen_if_needed(self, dataset: PlannedDataset) -> None:
        """Reopen a stored dataset if a member needs its images, or to check it for changes."""
        needed = self._needs_images(dataset)
        if (self._job.requests or self._job.corrupt) and not needed:
            return
        try:
            ref = stored_ref(dataset.source)
        except UserError as error:
            if needed:
                raise self._missing_images_error(dataset, str(error)) from error
            self._progress.warn(f"{dataset.name!r} keeps its scores. {error}", StoreWarning)
            return
        if ref is not None:
            self._reopen(dataset, ref)
        elif needed:
            cause = f"It was given in memory ({dataset.source}), and the store keeps no copy."
            raise self._missing_images_error(dataset, cause)

    def _missing_images_error(self, dataset: PlannedDataset, cause: str) -> UserError:
        # A command of its own would lack this job's new settings or fit data.
        in_same_call = bool(self._job.changes or self._job.fit)
        remedy = resupply_hint(self._run, self._stored[dataset.name], in_same_call)
        return UserError(f"Some members have yet to score {dataset.name!r}. {cause} {remedy}")


def _class_metadata(source: Source) -> Metadata:
    """Return class names that are not the run's as metadata, so that reports can slice by them."""
    if source.labels is None or (source.labels == NO_LABEL).all():
        return {}
    names = dict(enumerate(source.classes or ())) | {NO_LABEL: ""}
    return {CLASS: [names.get(label, str(label)) for label in source.labels.tolist()]}
