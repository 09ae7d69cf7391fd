"""Opening and checking a scoring job's sources, each once, and reading their labels."""

from collections.abc import Sequence

from pipeline.data.classes import Labels, match_labels
from pipeline.data.in_memory import in_python
from pipeline.data.normalisation import check_inputs
from pipeline.data.references import DataRef, InMemory, forgotten_range, was_normalised_otherwise
from pipeline.data.source import Source
from pipeline.models.members import member_spec
from pipeline.progress import Progress
from pipeline.scores.settings import ScoreSettings
from store.analysis.run_results import RunResults
from store.errors import UserError, listed
from store.records import RunRecord
from store.wording import option


class OpenSources:
    """The sources that a job has opened so far. `texts` are those of all the run's sources."""

    def __init__(self, run: RunRecord, texts: Sequence[str | None], progress: Progress) -> None:
        self._preprocesses = [member_spec(member).preprocess for member in run.members]
        self._texts, self._progress = texts, progress
        self._opened: dict[tuple[str | int, bool], Source] = {}

    def open(self, ref: DataRef, skip_unreadable: bool) -> Source:
        # Different data in memory may have the same text. The job keeps those references alive.
        which = id(ref) if ref.in_memory else str(ref), skip_unreadable
        if which not in self._opened:
            source = self._opened[which] = ref.open(skip_unreadable=skip_unreadable)
            forgotten = forgotten_range(source, self._texts)
            if ref.in_memory:
                forgotten = list(map(in_python, forgotten))
            for warning in [*source.warnings, *forgotten]:
                self._progress.warn(warning)
            self._check_floats(ref, source)
            if [each for each in self._opened.values() if each.hides_originals] == [source]:
                self._progress.note(
                    f"{source.name} names no image files, so an image that it shares with another "
                    "set is found only if no transform has made the two differ."
                )
        return self._opened[which]

    def labels(self, source: Source, run: RunRecord) -> Labels | None:
        """As `run_labels`, but a table that nobody asked for is set aside if it doesn't fit."""
        try:
            return run_labels(source, run)
        except UserError as error:
            if source.labels_file is None:
                raise
            self._progress.warn(f"The labels in {source.labels_file} are not used. {error}")
            return None

    def _check_floats(self, ref: DataRef, source: Source) -> None:
        """Float tensors are the input of every member as they stand, so they must suit them all."""
        if source.fixed_inputs is None or not isinstance(ref, InMemory):
            return
        preprocesses = self._preprocesses
        warnings = check_inputs(source, preprocesses)
        ref.is_normalised_otherwise = bool(warnings)
        for warning in warnings:
            self._progress.warn(warning)
        if source.fixed_inputs.channels == 1 and not all(each.grey for each in preprocesses):
            self._progress.note(f"The one channel of {source.name} is repeated to make three.")
        if len({(each.mean, each.std) for each in preprocesses}) > 1:
            self._progress.warn(
                "The members differ in their mean and std, but all get the float tensors of "
                f"{source.name} as they stand. Pillow images or uint8 are normalised for each."
            )


def run_labels(source: Source, run: RunRecord) -> Labels | None:
    """A source's labels as indices of the run's classes, if it has labels."""
    remedy = (
        f"Leave them out (a SOURCE takes ::exclude=), register the run with {option('classes')} "
        f"to name its classes, or add {option('ignore_labels', True)}."
    )
    return match_labels(source, run.class_names, remedy)


def normalisation_warnings(run: RunResults) -> list[str]:
    """A warning for a bundle, if its run was scored on floats of another normalisation."""
    texts = {repr(name): each.source for name, each in run.datasets.items()}
    if fit := ScoreSettings.model_validate(run.record.scoring).active_fit:
        texts["the fit data"] = fit.source
    others = [name for name, text in texts.items() if was_normalised_otherwise(text)]
    if not others:
        return []
    return [
        f"The float tensors of {listed(others)} did not fit the run's mean and std, with which "
        "this bundle normalises pictures. Its threshold and rates may not hold for those."
    ]
