"""Making a run of several members from a run of one. The new run has all its files to itself."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from pipeline.data.classes import adopted_names
from pipeline.data.references import DataRef, stored_ref
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.expansion.members import LaplaceMembers, Parent, VariedMembers
from pipeline.expansion.settings import DEFAULT_MEMBERS, ExpandSettings
from pipeline.models.members import member_damage, save_member
from pipeline.progress import Progress
from pipeline.runs import already_exists, check_name, contents, member_hashes, owning, publishing
from pipeline.scores.settings import FitData, ScoreSettings
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.member_scores import fit_labels_path, fit_outputs, read_fit_labels
from pipeline.scoring.outputs import FEATURES, Outputs, with_repair_hint
from pipeline.scoring.plan import OpenFitData, OpenSources, open_fit_data
from pipeline.scoring.requests import ScoreJob
from pipeline.scoring.training_images import inherit_images, save_digests
from pipeline.versions import versions
from store.db import thumbnails
from store.db.array_files import save_array
from store.db.files import DamagedFileError, Files, delete, key
from store.db.reader import Store, find_run
from store.errors import StoreWarning, UserError, listed
from store.records import Member, RunRecord
from store.wording import SOURCE, command, option

_INHERITED = ("data", "outliers", "fingerprints", "skipped", "named_classes")
"""What the parent's config says of the images that the weights learned from."""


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
class Fitting:
    """The fit data, with its images or else with the parent's files of it."""

    record: FitData
    class_names: list[str]
    opened: OpenFitData | None = None


def expand_run(job: ExpandJob, files: Files, progress: Progress) -> None:
    """Publish the new run. Repeating the job adds members, and writes lost weights again."""
    check_name("run", job.new)
    if job.new == job.run:
        raise UserError(f"The run {job.run!r} stays as it is. Give the new run another name.")
    with Store.open(files.database) as store:
        store.run_id(job.run)
    with ExitStack() as stack:
        # In one order, so that two commands cannot wait for each other.
        for name in sorted((job.run, job.new)):
            stack.enter_context(owning(files, name, progress))
        _Expansion(job, files, progress).run()
    with Store.open(files.database) as store:
        fit = SOURCE if needs_fit_images(files, store.run(job.new)) else None
    if fit:
        progress.note("The new members have yet to see the fit data, which cannot be opened again.")
    progress.note(f"Next: {command('score', job.new, id=SOURCE, ood=SOURCE, fit=fit)}")


class _Expansion:
    """One job. Making it does every check that needs no file written."""

    def __init__(self, job: ExpandJob, files: Files, progress: Progress) -> None:
        self._job, self._files, self._progress = job, files, progress
        with Store.open(files.database) as store:
            self._parent = parent = Parent.of(files, store.run(job.run))
        self._precision = ScoreSettings.model_validate(parent.run.scoring).precision
        self._existing = find_run(files.database, job.new)
        self._grown = None if job.overwrite else self._existing
        self._kept = list(self._grown.members) if self._grown else []
        self._count = job.settings.members or len(self._kept) or DEFAULT_MEMBERS
        if self._grown and self._grown.method != job.settings.by:
            raise already_exists(self._files, self._grown, f"with the method {self._grown.method}")
        if self._grown and self._count < len(self._kept):
            raise already_exists(self._files, self._grown, f"with {len(self._kept)} members")
        is_laplace = job.settings.by == "laplace"
        self._maker: LaplaceMembers | VariedMembers
        if is_laplace:
            self._maker = LaplaceMembers(parent, job.settings.seed, files, job.new)
        else:
            self._maker = VariedMembers(parent, job.settings, self._count)
        fit_job = ScoreJob(
            job.new,
            [],
            job.compute,
            job.fit,
            skip_unreadable=job.skip_unreadable,
            ignore_labels=job.ignore_labels,
        )
        self._fitting = choose_fitting(fit_job, parent, is_laplace, files, progress)
        self._identity = job.settings.model_dump(exclude={"members"}) | {
            "dropout": self._maker.spec.dropout,
            "parent": member_hashes(parent.run)[0],
            "fit": self._fitting and self._fitting.record.fingerprint,
        }
        if not (is_laplace or job.fit):
            self._identity["fit"] = None
        if self._grown and self._grown.config.get("expansion") != self._identity:
            raise already_exists(
                self._files, self._grown, "from another network, settings or fit data"
            )

    def run(self) -> None:
        job, files, parent, maker = self._job, self._files, self._parent, self._maker
        ancestors = inherit_images(files, parent.run, job.new)
        base = save_member(files, job.new, parent.architecture, maker.spec, parent.weights)
        base = replace(
            base,
            network={**base.network, "made_by": "expand"},
            undef_bias=parent.member.undef_bias,
            annotators=parent.member.annotators,
        )
        numbers = [each.member for each in self._kept if member_damage(files, job.new, each)]
        numbers += range(len(self._kept) + 1, self._count + 1)
        if not numbers:
            self._progress.note(f"The run {job.new!r} has its {self._count} members.")
            return
        config = self._config(ancestors)
        if isinstance(maker, LaplaceMembers):
            config["prior_precision"] = self._fit_posterior(maker, base, config)
        members = self._members(base, numbers)
        if isinstance(maker, VariedMembers) and self._fitting and not self._grown:
            keep_fit_files(files, self._fitting, parent)
            if self._fitting.opened:
                self._forward(self._fitting, members)
        self._publish(members, config)
        maker.report(self._progress)
        if reason := base.network.get("unstored"):
            self._progress.warn(
                f"The network cannot be stored, since {reason}. Another process must register "
                f"{job.run!r} and expand it again before it scores or exports {job.new!r}.",
                StoreWarning,
            )

    def _config(self, ancestors: list[dict[str, str]]) -> dict[str, Any]:
        theirs = self._parent.run.config
        return {name: theirs[name] for name in _INHERITED if name in theirs} | {
            "parent": self._job.run,
            "expansion": self._identity,
            "ancestors": ancestors,
            "versions": versions(),
        }

    def _outputs(self, fitting: Fitting) -> Outputs:
        return fit_outputs(self._files, fitting.record, self._precision)

    def _forward(self, fitting: Fitting, members: list[Member]) -> None:
        assert fitting.opened is not None
        job = self._job
        run = RunRecord(job.new, job.settings.by, fitting.class_names, members)
        target = Pass("the fit data", fitting.opened.source, self._outputs(fitting), False)
        forward(self._files, run, [target], job.compute, ProcessGroup(), self._progress)

    def _fit_posterior(self, maker: LaplaceMembers, base: Member, config: dict[str, Any]) -> float:
        """The features stay where scoring looks for them, so no image is run twice."""
        files, new, fitting = self._files, self._job.new, self._fitting
        assert fitting is not None
        outputs, fingerprint = self._outputs(fitting), fitting.record.fingerprint
        keep_fit_files(files, fitting, self._parent, base)
        if fitting.opened:
            self._forward(fitting, [base])
            delete(outputs.of(base))
        try:
            # The members have learned from these images, whatever fit data the run gets later.
            if all(each["fingerprint"] != fingerprint for each in config["ancestors"]):
                save_digests(files, new, fingerprint, outputs.digests())
                config["ancestors"] += [{"run": new, "setting": "fit", "fingerprint": fingerprint}]
            return maker.fit(outputs, base)
        except DamagedFileError as error:
            delete(error.path)
            raise DamagedFileError(error.path, "Repeat the command, which rebuilds it.") from error

    def _members(self, base: Member, numbers: list[int]) -> list[Member]:
        members = list(self._kept)
        with self._progress.task(f"Members of {self._job.new}", len(numbers)) as task:
            for number in numbers:
                member = replace(self._maker.member(base, number), member=number)
                if number > len(self._kept):
                    members.append(member)
                elif member.digest != members[number - 1].digest:
                    raise UserError(
                        f"Member {number} of {self._job.new!r} is damaged, and rounds otherwise "
                        "when made again here. Restore a backup, or add "
                        f"{option('overwrite', True)}, which replaces "
                        f"{contents(self._files, self._job.new)}."
                    )
                task.advance()
        return members

    def _publish(self, members: list[Member], config: dict[str, Any]) -> None:
        job, fitting = self._job, self._fitting
        if self._grown:
            run = replace(self._grown, members=members)
        else:
            names = fitting.class_names if fitting else self._parent.run.class_names
            scoring = ScoreSettings.newest(
                precision=self._precision, fit=fitting and fitting.record
            )
            run = RunRecord(
                job.new, job.settings.by, names, members, config, scoring.model_dump(mode="json")
            )
        if run != self._existing:
            with publishing(self._files, job.new) as writer:
                if self._existing and job.overwrite:
                    writer.remove_run(job.new)
                writer.put_run(run)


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
