"""The `expand` job: make a self-contained run of several members from a run of one."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from pipeline.data.classes import resolve_class_names
from pipeline.data.references import DataRef, stored_ref
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.expansion.members import DropoutOrViewMembers, LaplaceMembers, Parent
from pipeline.expansion.settings import DEFAULT_MEMBERS, ExpandSettings
from pipeline.models.members import member_damage, save_member
from pipeline.progress import Progress
from pipeline.runs import (
    already_exists,
    check_name,
    describe_contents,
    lock_run,
    member_hashes,
    publishing,
)
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.member_scores import fit_labels_path, fit_outputs, read_fit_labels
from pipeline.scoring.outputs import FEATURES, Outputs, with_repair_hint
from pipeline.scoring.plan import OpenFitData, OpenSources, open_fit_data
from pipeline.scoring.repair import discard_damaged
from pipeline.scoring.requests import ScoreJob
from pipeline.scoring.seen_images import ImageSet, distinct, inherited_sets, record_seen
from pipeline.versions import versions
from store.db import thumbnails
from store.db.array_files import save_array
from store.db.files import Files, delete, key
from store.db.reader import Store, find_run
from store.errors import StoreWarning, UserError, comma_list
from store.records import FIT_DATA, TRAINING, Member, RunRecord
from store.run_config import FitData, Fitting, RunFindings, RunSettings, ScoringSettings
from store.wording import SOURCE, command, option


@dataclass(frozen=True)
class ExpandJob:
    """A request to make the run `new` from the one network of `run`."""

    run: str
    new: str
    settings: ExpandSettings
    compute: Compute
    fit: DataRef | None = None
    skip_unreadable: bool = False
    ignore_labels: bool = False
    overwrite: bool = False


@dataclass(frozen=True)
class _FitSource:
    """The new run's fit data: open images, or else the parent's stored outputs for them."""

    record: FitData
    class_names: list[str]
    opened: OpenFitData | None = None


def expand_run(job: ExpandJob, files: Files, progress: Progress) -> None:
    """Create the new run. Repeating the job adds members, and restores damaged weights."""
    check_name("run", job.new)
    if job.new == job.run:
        raise UserError(f"The run {job.run!r} stays as it is. Give the new run another name.")
    with Store.open(files.database) as store:
        store.run_id(job.run)
    with ExitStack() as stack:
        # Locking in a fixed order prevents a deadlock between two commands.
        for name in sorted((job.run, job.new)):
            stack.enter_context(lock_run(files, name, progress))
        _Expansion(job, files, progress).run()
    with Store.open(files.database) as store:
        fit = SOURCE if _needs_fit_images(files, store.run(job.new)) else None
    if fit:
        progress.note("The new members have yet to see the fit data, which cannot be opened again.")
    progress.note(f"Next: {command('score', job.new, id=SOURCE, ood=SOURCE, fit=fit)}")


class _Expansion:
    """One `expand` job. The constructor does all checks that need no file to be written."""

    def __init__(self, job: ExpandJob, files: Files, progress: Progress) -> None:
        self._job, self._files, self._progress = job, files, progress
        with Store.open(files.database) as store:
            self._parent = parent = Parent.of(files, store.run(job.run))
        self._precision = parent.run.scoring.precision
        self._stored = find_run(files.database, job.new)
        self._continued = None if job.overwrite else self._stored
        self._existing_members = list(self._continued.members) if self._continued else []
        self._count = job.settings.members or len(self._existing_members) or DEFAULT_MEMBERS
        if self._continued and self._continued.method != job.settings.by:
            raise already_exists(
                self._files, self._continued, f"with the method {self._continued.method}"
            )
        if self._continued and self._count < len(self._existing_members):
            raise already_exists(
                self._files, self._continued, f"with {len(self._existing_members)} members"
            )
        is_laplace = job.settings.by == "laplace"
        self._maker: LaplaceMembers | DropoutOrViewMembers
        if is_laplace:
            self._maker = LaplaceMembers(parent, job.settings.seed, files, job.new)
        else:
            self._maker = DropoutOrViewMembers(parent, job.settings, self._count)
        fit_job = ScoreJob(
            job.new,
            [],
            job.compute,
            job.fit,
            skip_unreadable=job.skip_unreadable,
            ignore_labels=job.ignore_labels,
        )
        self._fit_source = _choose_fit_source(fit_job, parent, is_laplace, files, progress)
        self._identity = job.settings.model_dump(exclude={"members"}) | {
            "dropout": self._maker.spec.dropout,
            "parent": member_hashes(parent.run)[0],
            "fit": self._fit_source and self._fit_source.record.fingerprint,
        }
        if not (is_laplace or job.fit):
            self._identity["fit"] = None
        if self._continued and self._continued.settings.expansion != self._identity:
            raise already_exists(
                self._files, self._continued, "from another network, settings or fit data"
            )

    def run(self) -> None:
        job, files, parent, maker = self._job, self._files, self._parent, self._maker
        seen = inherited_sets(files, parent.run, self._progress)
        base = save_member(files, job.new, parent.architecture, maker.spec, parent.weights)
        base = replace(
            base,
            network={**base.network, "made_by": "expand"},
            undef_bias=parent.member.undef_bias,
            annotators=parent.member.annotators,
        )
        numbers = [
            each.member for each in self._existing_members if member_damage(files, job.new, each)
        ]
        numbers += range(len(self._existing_members) + 1, self._count + 1)
        if not numbers:
            self._progress.note(f"The run {job.new!r} has its {self._count} members.")
            return
        findings = self._findings()
        if isinstance(maker, LaplaceMembers):
            precision, fitted_on = self._fit_posterior(maker, base)
            findings = replace(findings, prior_precision=precision)
            seen = distinct([*seen, fitted_on])
        members = self._make_members(base, numbers)
        if isinstance(maker, DropoutOrViewMembers) and self._fit_source and not self._continued:
            _save_fit_files(files, self._fit_source, parent)
            if self._fit_source.opened:
                self._forward(self._fit_source, members)
        self._publish(members, findings, seen)
        maker.report(self._progress)
        if reason := base.network.get("unstored"):
            self._progress.warn(
                f"The network cannot be stored, since {reason}. Another process must register "
                f"{job.run!r} and expand it again before it scores or exports {job.new!r}.",
                StoreWarning,
            )

    def _findings(self) -> RunFindings:
        """Return the new run's findings, with the parent's about its training images."""
        theirs = self._parent.run.findings
        return RunFindings(
            versions=versions(),
            named_classes=theirs.named_classes,
            fingerprints=theirs.fingerprints,
            skipped=theirs.skipped,
        )

    def _outputs(self, fit_source: _FitSource) -> Outputs:
        return fit_outputs(self._files, fit_source.record, self._precision)

    def _forward(self, fit_source: _FitSource, members: list[Member]) -> None:
        assert fit_source.opened is not None
        job = self._job
        run = RunRecord(job.new, job.settings.by, fit_source.class_names, members)
        target = Pass("the fit data", fit_source.opened.source, self._outputs(fit_source), False)
        forward(self._files, run, [target], job.compute, ProcessGroup(), self._progress)

    def _fit_posterior(self, maker: LaplaceMembers, base: Member) -> tuple[float, ImageSet]:
        """Fit the Laplace posterior, and return its prior precision and the images that it used.

        Their features are stored where scoring will reuse them.
        """
        files, fit_source = self._files, self._fit_source
        assert fit_source is not None
        outputs, fit = self._outputs(fit_source), fit_source.record
        run = replace(self._parent.run, run=self._job.new, members=[base])
        discard_damaged(run, outputs)
        _save_fit_files(files, fit_source, self._parent, base)
        if fit_source.opened:
            self._forward(fit_source, [base])
            delete(outputs.member_folder(base))
        # These now count as training images, even if the run later gets other fit data.
        images = ImageSet(FIT_DATA, TRAINING, fit.fingerprint, outputs.digests())
        return maker.fit(outputs, base), replace(images, source=fit.source, used_for="weights")

    def _make_members(self, base: Member, numbers: list[int]) -> list[Member]:
        members = list(self._existing_members)
        with self._progress.task(f"Members of {self._job.new}", len(numbers)) as task:
            for number in numbers:
                member = replace(self._maker.member(base, number), member=number)
                if number > len(self._existing_members):
                    members.append(member)
                elif member.digest != members[number - 1].digest:
                    raise UserError(
                        f"Member {number} of {self._job.new!r} is damaged, and rebuilding it here "
                        "gives slightly different weights. Restore a backup, or add "
                        f"{option('overwrite', True)}, which replaces "
                        f"{describe_contents(self._files, self._job.new)}."
                    )
                task.advance()
        return members

    def _publish(self, members: list[Member], findings: RunFindings, seen: list[ImageSet]) -> None:
        job, fit_source = self._job, self._fit_source
        if self._continued:
            run = replace(self._continued, members=members)
        else:
            names = fit_source.class_names if fit_source else self._parent.run.class_names
            theirs = self._parent.run.settings
            run = RunRecord(
                job.new,
                job.settings.by,
                names,
                members,
                settings=RunSettings(
                    data=theirs.data,
                    outliers=theirs.outliers,
                    parent=job.run,
                    expansion=self._identity,
                ),
                findings=findings,
                scoring=ScoreSettings.newest(precision=self._precision).stored(),
                fitting=Fitting(fit=fit_source.record if fit_source else None),
            )
        if run != self._stored:
            with publishing(self._files, job.new) as writer:
                if self._stored and job.overwrite:
                    writer.remove_run(job.new)
                writer.put_run(run)
                if not self._continued:
                    record_seen(writer, job.new, seen)


def _choose_fit_source(
    job: ScoreJob, parent: Parent, needed: bool, files: Files, progress: Progress
) -> _FitSource | None:
    """Choose the given fit data, else the parent's fit data, else its training images.

    Returns None if only the last are left and they are not `needed`: scoring finds them later.
    """
    run, stored = parent.run, parent.run.active_fit
    if job.fit is None and stored:
        folder = files.relative(files.run_folder(job.run) / "fit" / key(stored.fingerprint))
        return _FitSource(replace(stored, folder=folder), list(run.class_names))
    if job.fit is None and not needed:
        return None
    ref = job.fit or _training_data(parent)
    skip = job.skip_unreadable or bool(run.findings.skipped)
    known = [run.settings.data, stored.source if stored else None]
    sources = OpenSources(run, known, progress)
    source = sources.open(ref, skip)
    if job.fit is None and source.fingerprint != run.findings.fingerprints["data"]:
        progress.note(f"{ref} has changed since the training, and is used as it is now.")
    if not job.ignore_labels and (names := resolve_class_names(source, run)) != run.class_names:
        progress.note(f"The outputs are taken to be, in order: {comma_list(names, 10)}.")
        run = replace(run, class_names=names)
    new = replace(run, run=job.run, scoring=ScoringSettings(), fitting=Fitting())
    job = replace(job, fit=ref, skip_unreadable=skip)
    opened = open_fit_data(job, new, files, sources, progress)
    assert opened is not None
    return _FitSource(opened.record, list(run.class_names), opened)


def _training_data(parent: Parent) -> DataRef:
    text, cause = parent.run.settings.data, "It has no fit data."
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


def _needs_fit_images(files: Files, run: RunRecord) -> bool:
    """Whether a member has no outputs for the fit data, and its images cannot be reopened."""
    if (fit := run.active_fit) is None:
        return False
    outputs = fit_outputs(files, fit, run.scoring.precision)
    if all(outputs.backbone_folder(member).exists() for member in run.members):
        return False
    try:
        return stored_ref(fit.source) is None
    except UserError:
        return True


def _save_fit_files(
    files: Files, fit_source: _FitSource, parent: Parent, backbone: Member | None = None
) -> None:
    """Save the fit labels. Without images, copy the parent's hashes and features instead."""
    fit = fit_source.record
    if fit_source.opened:
        if fit_source.opened.labels is not None:
            save_array(fit_labels_path(files, fit), fit_source.opened.labels)
        return
    original, precision = parent.run.fitting.fit, parent.run.scoring.precision
    assert original is not None
    theirs, ours = (fit_outputs(files, each, precision) for each in (original, fit))
    with with_repair_hint(parent.run):
        if fit.labels:
            save_array(fit_labels_path(files, fit), read_fit_labels(files, original))
        for shard in theirs.shards:
            thumbnails.write_shard(ours.folder, shard, theirs.read_thumbnails(shard))
            if backbone:
                features = theirs.read(parent.member, shard, FEATURES)
                ours.write_pass(shard, [(backbone, FEATURES, features)])
