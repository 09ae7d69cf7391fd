"""What a request to score comes to: its sources opened and matched with the stored run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pipeline.data.classes import Labels, adopted_names, match_labels
from pipeline.data.opening import open_source
from pipeline.data.source import Source
from pipeline.data.spec import SourceSpec, parse_source
from pipeline.progress import Progress
from pipeline.scores.settings import FitData, ScoreSettings
from pipeline.scoring.forward import Compute, Pass
from pipeline.scoring.member_scores import fit_labels_path, fit_outputs
from pipeline.scoring.outputs import Outputs, save_array
from pipeline.scoring.overlap import (
    TRAINING,
    Images,
    check_overlap,
    count_in_training,
    training_images,
)
from pipeline.scoring.publish import PlannedDataset, check_replacement, stored_entry
from pipeline.scoring.requests import Changes, Request
from store.db.files import Files, array_key, key
from store.db.reader import Store
from store.errors import UserError, listed
from store.records import NO_LABEL

_LABEL_REMEDY = (
    "Leave them out with ::exclude=, name the run's classes with `register --classes`, or add "
    "--ignore-labels."
)


@dataclass(frozen=True)
class ScoreJob:
    """A request to score. Without datasets, it brings the run's own up to date."""

    run: str
    requests: Sequence[Request[SourceSpec]]
    compute: Compute
    fit: SourceSpec | None = None
    changes: Changes = field(default_factory=Changes)
    overwrite: bool = False
    skip_unreadable: bool = False
    ignore_labels: bool = False


class Plan:
    """The run as it should stand, with the sources opened that this needs."""

    def __init__(self, job: ScoreJob, files: Files, progress: Progress) -> None:
        self._job, self._files, self._progress = job, files, progress
        self._sources: dict[str, Source] = {}
        self._opened: dict[tuple[str, bool], Source] = {}
        self._fit_source: Source | None = None
        self._fit_labels: Labels | None = None
        with Store.open(files.database) as store:
            self.run = store.run(job.run)
            self._stored = {each.dataset: each for each in store.datasets(job.run)}
            self.entries = {n: stored_entry(store, job.run, d) for n, d in self._stored.items()}
            self._had_skipped = {name for name in self._stored if store.skipped(job.run, name)}
        if not job.requests and not self._stored:
            raise UserError("There is nothing to score. Give --id SOURCE and --ood SOURCE.")
        self._set(job.changes.applied(files, self.run))
        if not job.ignore_labels:
            labelled = [each.where for each in job.requests if each.role != "ood"]
            # Only a registered run can learn its names from its training data.
            fit = [job.fit] if job.fit and self.run.method == "registered" else []
            self._name_classes([*fit, *labelled])
        for request in job.requests:
            self._add(request, job.skip_unreadable, job.ignore_labels)
        for name in [name for name in self._stored if name not in self._sources]:
            self._revisit(self.entries[name])
        if self._settings.use_fit:
            self._choose_fit()

    def _set(self, settings: ScoreSettings) -> None:
        self._settings = settings
        self.run = replace(self.run, scoring=settings.model_dump(mode="json"))

    def _open(self, spec: SourceSpec, skip: bool) -> Source:
        if (str(spec), skip) not in self._opened:
            self._opened[str(spec), skip] = open_source(spec, skip_unreadable=skip)
        return self._opened[str(spec), skip]

    def _name_classes(self, specs: list[SourceSpec]) -> None:
        """Before any labels are matched, since only one of the sources may have all classes."""
        for spec in specs:
            source = self._open(spec, self._job.skip_unreadable)
            if (names := adopted_names(source, self.run)) != self.run.class_names:
                self.run = replace(self.run, class_names=names)
                self._progress.note(f"The outputs are taken to be, in order: {listed(names, 10)}.")

    def _labels(self, source: Source, ignore: bool) -> Labels | None:
        return None if ignore else match_labels(source, self.run.class_names, _LABEL_REMEDY)

    def _add(self, request: Request[SourceSpec], skip: bool, ignore_labels: bool) -> None:
        name, spec, old = request.name, request.where, self._stored.get(request.name)
        source = self._sources[name] = self._open(spec, skip)
        labels = self._labels(source, ignore_labels or request.role == "ood")
        entry = self.entries[name] = PlannedDataset(
            name, request.role, len(source), str(spec), source.fingerprint, labels,
            spec.group, source.origin, source.skipped,
        )  # fmt: skip
        if old and not self._job.overwrite:
            check_replacement(old, entry)
        if old and old.fingerprint != entry.fingerprint:
            self._progress.note(f"The images of {name!r} have changed, so it is scored again.")
        if source.skipped:
            names = listed(origin for origin, _ in source.skipped)
            self._progress.warn(f"{name!r} leaves out {len(source.skipped)} unreadable: {names}.")

    def _revisit(self, entry: PlannedDataset) -> None:
        """Open a stored dataset's source if a member has yet to see it, or to look for changes."""
        complete = entry.outputs(self._files, self.run).complete(list(self.run.members))
        if complete and self._job.requests:
            return
        try:
            request = Request(entry.name, entry.role, parse_source(entry.source))
        except UserError as error:
            if complete:
                self._progress.warn(f"{entry.name!r} keeps its scores. {error}")
                return
            raise UserError(
                f"Some members have yet to score {entry.name!r}. {error} Give its source again, "
                "or drop it with `ood-pipeline remove RUN --dataset NAME`."
            ) from error
        skip = self._job.skip_unreadable or entry.name in self._had_skipped
        self._add(request, skip, entry.labels is None)

    def _known_fit(self) -> SourceSpec | None:
        """The run's own fit data, if a member has yet to see it, or to look for changes."""
        fit, precision = self._settings.fit, self._settings.precision
        complete = fit and fit_outputs(self._files, fit, precision).complete(list(self.run.members))
        text = fit.source if fit else self.run.config.get("data")
        if text is None or (complete and self._job.requests):
            return None
        try:
            return parse_source(text)
        except UserError as error:
            if not fit:
                self._progress.warn(f"The feature scores are left out. {error}")
            elif not complete:
                raise UserError(f"{error} Give the fit data with --fit, or --no-fit.") from error
            return None

    def _choose_fit(self) -> None:
        job, fit, config = self._job, self._settings.fit, self.run.config
        spec = job.fit or self._known_fit()
        if spec is None:
            return
        skip = job.skip_unreadable or bool(config.get("skipped") or (fit and fit.skipped))
        source = self._fit_source = self._open(spec, skip)
        if job.fit is None and source.fingerprint != (
            fit.fingerprint
            if fit
            else config.get("fingerprints", {}).get("data", source.fingerprint)
        ):
            self._progress.warn(
                f"{spec} has changed. Feature scores are fitted on it as it is now."
            )
        ignore = job.ignore_labels if job.fit else bool(fit and not fit.labels)
        labels = self._labels(source, ignore)
        labelled = labels is not None and bool((labels != NO_LABEL).all())
        if labels is not None and not labelled:
            self._progress.warn(
                f"{source.origin(int(labels.argmin()))} of the fit data has no label, so the "
                "Mahalanobis and RMDS scores are left out."
            )
        folder = self._files.run_folder(self.run.run) / "fit" / key(source.fingerprint)
        fit = FitData(
            source=str(spec),
            fingerprint=source.fingerprint,
            samples=len(source),
            labels=array_key(labels) if labelled else None,
            folder=self._files.relative(folder),
            skipped=len(source.skipped),
        )
        self._fit_labels = labels if labelled else None
        self._set(self._settings.model_copy(update={"fit": fit}))

    def passes(self) -> list[Pass]:
        files, fit = self._files, self._settings.fit
        passes = [
            Pass(name, source, self.entries[name].outputs(files, self.run))
            for name, source in self._sources.items()
        ]
        if fit and self._fit_source:
            outputs = fit_outputs(files, fit, self._settings.precision)
            passes.append(Pass("the fit data", self._fit_source, outputs, thumbnails=False))
        return passes

    def keep_fit_labels(self) -> None:
        if self._settings.fit and self._fit_labels is not None:
            save_array(fit_labels_path(self._files, self._settings.fit), self._fit_labels)

    def images(self, decoded: bool) -> list[Images]:
        def described(title: str, role: str, fingerprint: str, outputs: Outputs) -> Images:
            return Images(title, role, fingerprint, outputs.digests() if decoded else None)

        sets = [
            described(repr(name), each.role, each.fingerprint, each.outputs(self._files, self.run))
            for name, each in self.entries.items()
        ]
        if fit := self._settings.active_fit:
            outputs = fit_outputs(self._files, fit, self._settings.precision)
            sets.append(described("the training data", TRAINING, fit.fingerprint, outputs))
        return sets + training_images(self._files, self.run)

    def note_overlap(self) -> None:
        """Check the decoded images, and record the training images that `calibrate` must avoid."""
        sets = self.images(decoded=True)
        for warning in check_overlap(sets):
            self._progress.warn(warning)
        pairs = zip(self.entries, sets, strict=False)
        counts = {name: count for name, each in pairs if (count := count_in_training(each, sets))}
        self._set(self._settings.model_copy(update={"in_training": counts}))
