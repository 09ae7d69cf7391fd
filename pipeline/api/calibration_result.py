"""What `Run.calibrate` returns."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline.api.tabular import Tabular
from pipeline.reports import calibration as report
from pipeline.reports.tables import Section
from store.analysis.calibration import Calibration

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class CalibrationResult(Tabular):
    """A saved threshold, its guarantee, and what it flags of the run's datasets."""

    run: str
    _calibration: Calibration

    @property
    def threshold(self) -> float:
        """The overall threshold. A score at or above it is flagged."""
        return self._calibration.threshold.value

    @property
    def guarantee(self) -> str:
        """What is promised, in words."""
        return report.guarantee(self._calibration)

    @property
    def warnings(self) -> list[str]:
        """Why the threshold may do other than it seems to."""
        return list(self._calibration.warnings)

    @property
    def rates(self) -> "pd.DataFrame":
        """The share flagged of each dataset, with Wilson's 95% interval."""
        return self._frame("rates")

    @property
    def errors(self) -> "pd.DataFrame":
        """The classifier's error on the accepted images of each labelled dataset, and on all."""
        import pandas as pd

        rows = report.error_rows(self._calibration)
        return pd.DataFrame(rows, columns=list(report.ERROR_COLUMNS))

    @property
    def by_class(self) -> "pd.DataFrame":
        """The false alarms of each true class, the most flagged first. Empty without labels."""
        return self._frame("by_class")

    @property
    def class_thresholds(self) -> "pd.DataFrame":
        """Each predicted class's threshold. One without a `rank` has the overall threshold."""
        return self._frame("class_thresholds").astype({"rank": "Int64"})

    def to_dict(self) -> dict[str, Any]:
        """Everything but `errors` as plain values, with rates as fractions."""
        return report.record(self.run, self._calibration)

    def _frame(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            report.tables(self._calibration)[name], columns=list(report.COLUMNS[name])
        )

    def _sections(self) -> list[Section]:
        shown = report.section(self.run, self._calibration)
        warnings = [f"Warning: {each}" for each in self.warnings]
        return [replace(shown, notes=[*shown.notes, *warnings])]
