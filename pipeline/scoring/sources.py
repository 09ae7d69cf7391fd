"""Opening and checking a scoring job's sources, each once, and reading their labels."""

from collections.abc import Sequence

from pipeline.data.batches import check_inputs
from pipeline.data.classes import Labels, match_labels
from pipeline.data.references import DataRef, forgotten_range
from pipeline.data.source import Source
from pipeline.models.members import member_spec
from pipeline.progress import Progress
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
            for warning in [*source.warnings, *forgotten_range(source, self._texts)]:
                self._progress.warn(warning)
            self._check_floats(source)
        return self._opened[which]

    def _check_floats(self, source: Source) -> None:
        """Float tensors are the input of every member as they stand, so they must suit them all."""
        if source.fixed_inputs is None:
            return
        preprocesses = self._preprocesses
        for warning in check_inputs(source, preprocesses):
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
