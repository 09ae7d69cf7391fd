"""`Run`: one ensemble and its results, with a method for each command on a run."""

from collections.abc import Sequence

from pipeline.api.auditing import Auditing
from pipeline.api.calibrating import Calibrating
from pipeline.api.display import html_summary
from pipeline.api.expanding import Expanding
from pipeline.api.exporting import Exporting
from pipeline.api.gating import Gating
from pipeline.api.monitoring import Monitoring
from pipeline.api.reading import Reading
from pipeline.api.reporting import RunReporting
from pipeline.api.scoring import Scoring
from pipeline.api.tuning import Tuning
from store.display import collapse_corrupted
from store.errors import UserError, counted, listed


class Run(
    Scoring,
    Tuning,
    Expanding,
    Reading,
    RunReporting,
    Calibrating,
    Exporting,
    Gating,
    Auditing,
    Monitoring,
):
    """A named ensemble in a project. Every method sees the store as it is at that moment.

    `Project.register`, `Project.train` and `project[name]` give one.
    """

    @property
    def classes(self) -> list[str]:
        """The class names that labels and predictions index."""
        with self._open() as store:
            return list(store.run(self.name).class_names)

    def remove(self, *, dataset: str | Sequence[str] | None = None) -> None:
        """Delete this run with its weights and results, or only the datasets in `dataset`."""
        self._project.remove(self.name, dataset=dataset)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.name == other.name and self._shares_store(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        title, datasets = self._summary()
        scored = f"; scored on {listed((name for name, *_ in datasets), 12)}" if datasets else ""
        return f"<{title}{scored}>"

    def _repr_html_(self) -> str:
        title, datasets = self._summary()
        return html_summary(title, ("dataset", "role", "samples"), datasets)

    def _summary(self) -> tuple[str, list[tuple[str, str, int]]]:
        try:
            with self._open() as store:
                run, datasets = store.run(self.name), collapse_corrupted(store.datasets(self.name))
        except UserError:
            return f"Run {self.name!r}, which is not in the store", []
        members, classes = counted(len(run.members), "member"), len(run.class_names)
        title = f"Run {self.name!r}: {run.method}, {members}, {classes} classes"
        return title, [(each.dataset, each.role, each.samples) for each in datasets]
