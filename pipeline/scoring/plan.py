"""Matching a scoring job with the stored run: which datasets it will have, and from where."""

from dataclasses import dataclass, replace

from pipeline.data.classes import adopted_names, refuse_ood_marks
from pipeline.data.corrupted import Corrupted, check_corruptible
from pipeline.data.references import DataRef, source_text, stored_ref
from pipeline.data.source import Source
from pipeline.models.members import member_spec
from pipeline.progress import Progress
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.datasets import (
    PlannedDataset,
    as_validation_if_tuned_on,
    check_replacement,
    stored_dataset,
)
from pipeline.scoring.fit_data import OpenFitData, open_fit_data
from pipeline.scoring.perturbing import lacks_perturbed
from pipeline.scoring.requests import Request, ScoreJob
from pipeline.scoring.sources import OpenSources
from store.corruptions import Corruption
from store.db.files import Files
from store.db.reader import Store
from store.errors import DataWarning, StoreWarning, UserError, counted, listed
from store.records import CALIBRATION, CLASS, ID, NO_LABEL, Metadata, RunRecord
from store.tuning import given_as
from store.wording import SOURCE, command, option

_WITHOUT_LABELS = ("ood", "unlabelled")


@dataclass(frozen=True)
class ScoringPlan:
    """A run and its datasets as they will be once a job is done."""

    run: RunRecord
    datasets: list[PlannedDataset]
    sources: dict[str, Source]
    """The images of those datasets that had to be opened, by name."""
    fit: OpenFitData | None
    """The fit data, if it had to be opened."""

    @property
    def opened(self) -> list[Source]:
        return [*self.sources.values(), *([self.fit.source] if self.fit else [])]


def plan_scoring(job: ScoreJob, files: Files, progress: Progress) -> ScoringPlan:
    """Open and check all that a job needs, before any network runs."""
    return _Planner(job, files, progress).plan()


def nothing_to_score() -> UserError:
    """The error for a run that has no datasets, and is given none."""
    remedy = f"{option('id', SOURCE)} and {option('ood', SOURCE)}"
    return UserError(f"There is nothing to score. Give {remedy}.")


def with_settings(run: RunRecord, **changes: object) -> RunRecord:
    """A run with some of its scores' settings replaced."""
    settings = ScoreSettings.model_validate(run.scoring).model_copy(update=changes)
    return replace(run, scoring=settings.model_dump(mode="json"))


class _Planner:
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
        self._stored_precision = ScoreSettings.model_validate(self._run.scoring).precision
        texts = [self._run.config.get("data"), (self._run.scoring.get("fit") or {}).get("source")]
        stored = [*texts, *(each.source for each in self._stored.values())]
        texts += [each.source for each in self._stored.values() if each.role in (ID, CALIBRATION)]
        given = [job.fit, *(each.where for each in job.requests if each.role in (ID, CALIBRATION))]
        texts += [str(ref) for ref in given if ref]
        self._opened = OpenSources(self._run, stored, progress, texts)

    def plan(self) -> ScoringPlan:
        job, files = self._job, self._files
        if not job.requests and not self._stored:
            raise nothing_to_score()
        settings = job.changes.applied(files, self._run, self._progress)
        self._run = replace(self._run, scoring=settings.model_dump(mode="json"))
        if not job.ignore_labels:
            self._name_classes()
        for request in job.requests:
            self._add(request, job.skip_unreadable, job.ignore_labels)
        fit = None
        if settings.use_fit:
            fit = open_fit_data(job, self._run, files, self._opened, self._progress)
        if fit:
            self._run = with_settings(self._run, fit=fit.record)
        others = {name: each for name, each in self._stored.items() if name not in self._sources}
        copies = [e.corruption for e in others.values() if e.corruption and ID in self._datasets]
        for name, each in others.items():
            if each.corruption not in copies:
                self._revisit(self._datasets[name])
        self._run = self._opened.recorded(self._run, files)
        if copies or job.corrupt:
            self._corrupt(copies)
        return ScoringPlan(self._run, list(self._datasets.values()), self._sources, fit)

    def _name_classes(self) -> None:
        """Before any labels are matched, since only one of the sources may have all classes."""
        job = self._job
        labelled = [each.where for each in job.requests if each.role not in _WITHOUT_LABELS]
        # Only a registered run can learn its names from its training data.
        if job.fit and self._run.method == "registered":
            labelled.insert(0, job.fit)
        for ref in labelled:
            source = self._opened.open(ref, job.skip_unreadable)
            names = adopted_names(source, self._run)
            if names != self._run.class_names:
                self._run = replace(self._run, class_names=names)
                self._progress.note(f"The outputs are taken to be, in order: {listed(names, 10)}.")

    def _add(self, request: Request[DataRef], skip_unreadable: bool, ignore_labels: bool) -> None:
        name, ref = request.name, request.where
        source = self._sources[name] = self._opened.open_dataset(ref, skip_unreadable, request.role)
        labels, metadata = None, source.metadata
        if request.role not in _WITHOUT_LABELS:
            refuse_ood_marks(source)
            labels = None if ignore_labels else self._opened.labels(source, self._run)
        if request.role == "ood":
            metadata = {**_own_classes(source), **metadata}
        dataset = PlannedDataset(
            name, request.role, len(source), source_text(ref, source), source.fingerprint,
            labels, ref.group, source.origin, source.skipped, metadata,
            groups_stated=source.groups is not None, independent=source.independent,
        )  # fmt: skip
        if name in self._stored:
            self._check_change(dataset, ref)
            if (old := self._datasets[name]).fingerprint == dataset.fingerprint:
                dataset = replace(dataset, known_sampling=old.known_sampling)
        self._datasets[name] = as_validation_if_tuned_on(self._run, dataset, self._progress)
        if source.skipped:
            names = listed(origin for origin, _ in source.skipped)
            self._progress.warn(
                f"{name!r} leaves out {len(source.skipped)} unreadable: {names}.", DataWarning
            )

    def _check_change(self, new: PlannedDataset, ref: DataRef) -> None:
        """Refuse a dataset that would replace another unasked, and tell of any other change."""
        old = self._datasets[new.name]
        if not self._job.overwrite:
            # Data in memory has no place of its own: equal texts say nothing about it.
            stored = self._stored[new.name]
            check_replacement(self._run, stored, new, follows_source=not ref.in_memory)
        if old.fingerprint != new.fingerprint:
            self._progress.note(f"The images of {new.name!r} have changed, so it is scored again.")
        elif old.labels is not None and (new.labels is None or (old.labels != new.labels).any()):
            self._progress.note(f"The labels of {new.name!r} have changed.")

    def _corrupt(self, stored: list[Corruption]) -> None:
        """Plan the corrupted copies of `id`. Whenever it is opened, the stored ones follow it."""
        new = [each for each in self._job.corrupt if each not in stored]
        lacking = any(self._is_needed(self._datasets[each.dataset]) for each in stored)
        if ID not in self._sources:
            if not (new or lacking):
                return
            self._open_id()
        original, images = self._datasets[ID], self._sources[ID]
        preprocesses = [member_spec(member).preprocess for member in self._run.members]
        self._opened.require_preprocessing("Corruptions need")
        check_corruptible(images, preprocesses)
        if stored and ID in self._stored and original.fingerprint != self._stored[ID].fingerprint:
            self._progress.note(f"So are its {counted(len(stored), 'corrupted set')}.")
        for corruption in [*stored, *new]:
            name, source = corruption.dataset, Corrupted(images, corruption)
            if name in self._sources:
                remedy = f"Name yours otherwise than {option('corrupt', corruption.name)} does."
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

    def _is_needed(self, dataset: PlannedDataset) -> bool:
        """Whether a member has yet to see a stored dataset's images."""
        outputs, members = dataset.outputs(self._files, self._run), self._run.members
        # Files that a published member has lost are a matter for the repair.
        if outputs.precision == self._stored_precision:
            members = members[self._stored[dataset.name].members :]
        needed = any(outputs.to_run(members, shard) for shard in outputs.shards)
        return needed or lacks_perturbed(self._files, self._run, outputs)

    def _revisit(self, dataset: PlannedDataset) -> None:
        """Open a stored dataset's source if a member has yet to see it, or to look for changes."""
        needed = self._is_needed(dataset)
        if (self._job.requests or self._job.corrupt) and not needed:
            return
        try:
            ref = stored_ref(dataset.source)
        except UserError as error:
            if needed:
                raise self._images_needed(dataset, str(error)) from error
            self._progress.warn(f"{dataset.name!r} keeps its scores. {error}", StoreWarning)
            return
        if ref is not None:
            self._reopen(dataset, ref)
        elif needed:
            cause = f"It was given in memory ({dataset.source}), and the store keeps no copy."
            raise self._images_needed(dataset, cause)

    def _images_needed(self, dataset: PlannedDataset, cause: str) -> UserError:
        role = given_as(self._run, self._stored[dataset.name])
        named = SOURCE if role in (ID, CALIBRATION) else {dataset.name: SOURCE}
        return UserError(
            f"Some members have yet to score {dataset.name!r}. {cause} Give its images again with "
            f"{option(role, named)}, or drop it: "
            f"{command('remove', self._run.run, dataset=dataset.name)}"
        )


def _own_classes(source: Source) -> Metadata:
    """An OOD set's labels are not the run's classes, but its results can be split by them."""
    if source.labels is None or (source.labels == NO_LABEL).all():
        return {}
    names = dict(enumerate(source.classes or ())) | {NO_LABEL: ""}
    return {CLASS: [names.get(label, str(label)) for label in source.labels.tolist()]}
