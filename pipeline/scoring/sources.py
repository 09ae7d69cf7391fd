"""Opening a scoring job's sources, each once, and reading their labels as the run's classes."""

from pipeline.data.classes import Labels, match_labels
from pipeline.data.references import DataRef
from pipeline.data.source import Source
from store.records import RunRecord
from store.wording import option


class OpenSources:
    """The sources that a job has opened so far."""

    def __init__(self) -> None:
        self._opened: dict[tuple[str | int, bool], Source] = {}

    def open(self, ref: DataRef, skip_unreadable: bool) -> Source:
        # Different data in memory may have the same text. The job keeps those references alive.
        which = id(ref) if ref.in_memory else str(ref), skip_unreadable
        if which not in self._opened:
            self._opened[which] = ref.open(skip_unreadable=skip_unreadable)
        return self._opened[which]


def run_labels(source: Source, run: RunRecord) -> Labels | None:
    """A source's labels as indices of the run's classes, if it has labels."""
    remedy = (
        f"Leave them out (a SOURCE takes ::exclude=), register the run with {option('classes')} "
        f"to name its classes, or add {option('ignore_labels', True)}."
    )
    return match_labels(source, run.class_names, remedy)
