"""What `Run.gate` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.api.tabular import Tabular
from pipeline.reports.tables import Section, as_grid
from store.analysis.gate import BoundCheck

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("dataset", "metric", "value", "must_be", "bound", "passed")


@dataclass(frozen=True, repr=False)
class GateResult(Tabular):
    """The checks of a gate. It is truthy only if all of them passed."""

    checks: tuple[BoundCheck, ...]

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return all(check.passed for check in self.checks)

    @property
    def summary(self) -> str:
        """How many checks failed, or else passed, as a sentence."""
        failed, count = sum(not check.passed for check in self.checks), len(self.checks)
        return f"{'Failed' if failed else 'Passed'} {failed or count} of {count} checks."

    def to_frame(self) -> "pd.DataFrame":
        """One row a check: `dataset`, `metric`, `value`, `must_be`, `bound` and `passed`."""
        import pandas as pd

        return pd.DataFrame(rows(self), columns=list(COLUMNS))

    def __bool__(self) -> bool:
        return self.passed

    def _sections(self) -> list[Section]:
        return [Section(self.summary, [as_grid(COLUMNS, rows(self))])]


def rows(result: GateResult) -> list[tuple[Any, ...]]:
    """The checks under `COLUMNS`."""
    return [
        (
            check.dataset,
            check.bound.metric,
            check.value,
            ">=" if check.bound.is_minimum else "<=",
            check.bound.value,
            check.passed,
        )
        for check in result.checks
    ]
