"""What `Run.tune` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.api.tabular import Tabular
from pipeline.reports.tables import Section, as_grid

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.tuning.job import Search

COLUMNS = ("score", "setting", "before", "after", "auroc_before", "auroc_after")

_NOTE = (
    "AUROC is that of the members' averaged score, on the sets that chose the settings, so it is "
    "no test result. A setting without a value is chosen to suit the fit data."
)


@dataclass(frozen=True, repr=False)
class TuningResult(Tabular):
    """The settings that tuning chose, and their AUROC on the validation sets."""

    run: str
    _searches: "Sequence[Search]"

    @property
    def trials(self) -> "pd.DataFrame":
        """All that was tried: `score`, its `settings` as a dict, `auroc`, and whether `chosen`."""
        import pandas as pd

        found = [
            (trial.score.name, dict(trial.values), auroc, trial is each.best)
            for each in self._searches
            for trial, auroc in each.aurocs.items()
        ]
        return pd.DataFrame(found, columns=["score", "settings", "auroc", "chosen"])

    def to_frame(self) -> "pd.DataFrame":
        """One row a setting: its `score`, its value `before` and `after`, and the two AUROCs."""
        import pandas as pd

        frame = pd.DataFrame(rows(self), columns=list(COLUMNS), dtype=object)
        return frame.astype({"auroc_before": float, "auroc_after": float})

    def _sections(self) -> list[Section]:
        return [Section(f"Tuning of {self.run}", [as_grid(COLUMNS, rows(self))], [_NOTE])]


def rows(result: TuningResult) -> list[tuple[Any, ...]]:
    """The settings under `COLUMNS`."""
    return [
        (
            each.best.score.name,
            setting,
            each.before.values[setting],
            value,
            each.aurocs.get(each.before),
            each.aurocs[each.best],
        )
        for each in result._searches
        for setting, value in each.best.values.items()
    ]
