"""Opening and checking a scoring job's sources, each once, and reading their labels."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.data.classes import Labels, match_labels, refuse_doubtful_labels
from pipeline.data.normalisation import (
    TensorSummary,
    check_inputs,
    summarise,
    unknown_preprocessing,
    unknown_settings,
)
from pipeline.data.references import DataRef, RunRange
from pipeline.data.source import Source
from pipeline.models.members import member_spec, with_preprocess
from pipeline.models.preprocessing import with_given
from pipeline.progress import Progress
from pipeline.scores.settings import ScoreSettings
from store.analysis.run_results import RunResults
from store.db.files import Files
from store.errors import DataWarning, UserError
from store.records import CALIBRATION, ID, Role, RunRecord
from store.wording import SOURCE, command, option


class OpenSources:
    """The sources that a job has opened so far, and what they have shown of the run's inputs.

    `stored` are the texts of the sources that the run has, and `inliers` those of its ID images,
    with any that the job adds.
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
        """Open and check a source. One that states no pixel range gets the run's."""
        # Different data in memory may have the same text. The job keeps those references alive.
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
        """Open a source whose scores are reported or set a threshold."""
        source = self.open(ref, skip_unreadable, is_id=role in (ID, CALIBRATION))
        if source.is_random:
            raise UserError(
                f"{source.name} gives other images each time it is read, so its scores are not "
                "those of the images themselves. Remove the random augmentation from its "
                "transform, or give its files as a SOURCE."
            )
        return source

    def labels(self, source: Source, run: RunRecord) -> Labels | None:
        """As `run_labels`, but a table that nobody asked for is set aside if it doesn't fit."""
        refuse_doubtful_labels(source)
        try:
            return run_labels(source, run)
        except UserError as error:
            if source.labels_file is None:
                raise
            self._progress.note(f"The labels in {source.labels_file} are not used. {error}")
            return None

    def require_preprocessing(self, who_needs: str) -> None:
        """Refuse work that is defined on pixels, if the run's preprocessing is unknown."""
        if unknown := unknown_settings(self._preprocesses):
            raise unknown_preprocessing(who_needs, unknown, self._run)

    def recorded(self, run: RunRecord, files: Files) -> RunRecord:
        """The run with what its sources have shown: its pixel range, and its tensors' form."""
        scores = ScoreSettings.model_validate(run.scoring).built_in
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
                with_given(each, {"size": fixed.shape}) if "size" in each.unknown else each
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
    """A source's labels as indices of the run's classes, if it has labels."""
    remedy = (
        f"Leave them out (a SOURCE takes ::exclude=), register the run with {option('classes')} "
        f"to name its classes, or add {option('ignore_labels', True)}."
    )
    return match_labels(source, run.class_names, remedy)


def check_exportable_inputs(run: RunResults) -> None:
    """Refuse a run whose bundle would preprocess images otherwise than its scored data was."""
    specs = [member_spec(member) for member in run.record.members]
    preprocesses = [each.preprocess for each in specs]
    if unknown := unknown_settings(preprocesses):
        raise unknown_preprocessing("A bundle needs", unknown, run.name)
    summaries = {each.fingerprint: each for each in specs[0].tensors}
    sets: dict[str, tuple[str, TensorSummary | None]] = {
        name: (each.role, summaries.get(each.fingerprint)) for name, each in run.datasets.items()
    }
    if fit := ScoreSettings.model_validate(run.record.scoring).active_fit:
        sets["the fit data"] = ("fit", summaries.get(fit.fingerprint))
    for name, (role, summary) in sets.items():
        if summary is None:
            continue
        is_named = role not in (ID, CALIBRATION, "fit")
        given = {"ood" if role == "validation" else role: {name: SOURCE} if is_named else SOURCE}
        again = command("score", run.name, **given, overwrite=True)
        remedy = f"Replace {name} with its files, and calibrate again: `{again}`"
        for each in preprocesses:
            if not summary.fits(each) and not (summary.is_noise and is_named):
                raise UserError(f"{summary.mismatch(name, each)} {remedy}")
        if summary.same_crop is False and name == (CALIBRATION if CALIBRATION in sets else ID):
            raise UserError(
                f"The transform of {name} was not shown to give the pixels that a bundle makes of "
                f"the same files, so the threshold may not hold. The bundle's preprocessing is: "
                f"{preprocesses[0].describe()} {remedy}"
            )
