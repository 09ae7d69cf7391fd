"""What `Run.drift` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.api.tabular import Tabular
from pipeline.monitoring.drift import LEVEL, TESTS, DriftReport
from pipeline.reports.tables import Grid, Number, Section, p_value
from store.errors import counted

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("dataset", "samples", "drifted", "p_value", *(f"p_{test}" for test in TESTS), "moved")


@dataclass(frozen=True, repr=False)
class DriftResult(Tabular):
    """Each unlabelled set against the calibration set, in the order in which they were scored."""

    _report: DriftReport

    @property
    def drifted(self) -> list[str]:
        """The names of the sets that have drifted."""
        return [each.dataset for each in self._report.found if each.moved]

    @property
    def verdict(self) -> list[str]:
        """How many sets have drifted, and what moved in each, as sentences."""
        found = self._report.found
        sets = counted(len(found), "unlabelled set")
        first = (
            f"Drift in {len(self.drifted)} of {sets}." if self.drifted else f"No drift in {sets}."
        )
        moved = (each for each in found if each.moved)
        return [first, *(f"In {e.dataset}, {'; '.join(e.moved.values())}." for e in moved)]

    def to_frame(self) -> "pd.DataFrame":
        """One row a set: `drifted`, its `p_value`, that of each test, and what `moved`."""
        import pandas as pd

        return pd.DataFrame(rows(self), columns=list(COLUMNS))

    def _sections(self) -> list[Section]:
        report = self._report
        table: list[list[str | Number | None]] = [
            [
                each.dataset,
                "drifted" if each.moved else "no drift",
                Number(f"{each.samples:,}"),
                *(p_value(each.p_values[t]) if t in each.p_values else None for t in TESTS),
            ]
            for each in report.found
        ]
        header = ["Dataset", "Verdict", "Images", f"Scores ({report.score})", "Classes", "Features"]
        caption = f"p-values with Holm's correction within each set. Drift is one below {LEVEL}."
        title = f"{report.run}: drift from {report.reference}"
        return [Section(title, [Grid("", header, table, caption)], verdict=self.verdict)]


def rows(result: DriftResult) -> list[tuple[Any, ...]]:
    """The sets under `COLUMNS`."""
    return [
        (
            *(each.dataset, each.samples, bool(each.moved), each.p_value),
            *map(each.p_values.get, TESTS),
            "; ".join(each.moved.values()),
        )
        for each in result._report.found
    ]
