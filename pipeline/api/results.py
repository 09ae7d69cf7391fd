"""The results of `calibrate`, `drift`, `gate`, `tune` and `audit`, and how results display."""

import html
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline.reports.tables import Number, ReportTable, Section, as_table, p_value, terminal_text
from store.errors import UserError, plural

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.monitoring.drift import DriftReport
    from pipeline.tuning.job import Search
    from store.analysis.calibration import Calibration
    from store.analysis.gate import BoundCheck

Records = tuple[Sequence[str], list[tuple[Any, ...]]]
"""Column names and rows, for a DataFrame, CSV or JSON."""

_TUNING_NOTE = (
    "AUROC is that of the members' averaged score, on the sets that chose the settings, so it is "
    "no test result. A setting without a value is chosen to suit the fit data."
)


class Tabular(ABC):
    """A result that displays as tables. A dataclass that inherits from it needs `repr=False`."""

    @abstractmethod
    def _sections(self) -> list[Section]:
        """Return the tables and notes to display."""

    def __repr__(self) -> str:
        width = shutil.get_terminal_size(fallback=(120, 24)).columns
        return terminal_text(self._sections(), width).rstrip("\n")

    def _repr_html_(self) -> str:
        from pipeline.reports.html import tables

        return tables(self._sections())


class RecordsResult(Tabular):
    """A result with one record for each thing that it reports on."""

    @abstractmethod
    def _records(self) -> Records: ...

    def to_frame(self) -> "pd.DataFrame":
        """Return the rows of the CSV as a DataFrame, at full precision."""
        import pandas as pd

        columns, rows = self._records()
        return pd.DataFrame(rows, columns=list(columns))


@dataclass(frozen=True, repr=False)
class CalibrationResult(Tabular):
    """Result of `Run.calibrate`: the threshold, its guarantee, and its rates on each dataset."""

    run: str
    _calibration: "Calibration"

    @property
    def threshold(self) -> float:
        """The overall threshold. A score at or above it is flagged."""
        return self._calibration.threshold.value

    @property
    def guarantee(self) -> str:
        """The guarantee on false alarms, as a sentence."""
        from pipeline.reports import calibration as report

        return report.guarantee(self._calibration)

    @property
    def warnings(self) -> list[str]:
        """Reasons why the threshold may not behave as expected."""
        return list(self._calibration.warnings)

    @property
    def rates(self) -> "pd.DataFrame":
        """The fraction of each dataset that is flagged, with a 95% Wilson interval."""
        return self._frame("rates")

    @property
    def errors(self) -> "pd.DataFrame":
        """The classifier's error on the accepted images of each labelled dataset, and on all."""
        import pandas as pd

        from pipeline.reports import calibration as report

        rows = report.error_rows(self._calibration)
        return pd.DataFrame(rows, columns=list(report.ERROR_COLUMNS))

    @property
    def by_class(self) -> "pd.DataFrame":
        """The false-alarm rate of each true class, highest first. Empty without labels."""
        return self._frame("by_class")

    @property
    def class_thresholds(self) -> "pd.DataFrame":
        """Each predicted class's threshold. One without a `rank` has the overall threshold."""
        return self._frame("class_thresholds").astype({"rank": "Int64"})

    def to_dict(self) -> dict[str, Any]:
        """Return everything but `errors` as plain values, with rates as fractions."""
        from pipeline.reports import calibration as report

        return report.record(self.run, self._calibration)

    def _frame(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        from pipeline.reports import calibration as report

        return pd.DataFrame(
            report.tables(self._calibration)[name], columns=list(report.COLUMNS[name])
        )

    def _sections(self) -> list[Section]:
        from pipeline.reports import calibration as report

        shown = report.section(self.run, self._calibration)
        warnings = [f"Warning: {each}" for each in self.warnings]
        return [replace(shown, notes=[*shown.notes, *warnings])]


@dataclass(frozen=True, repr=False)
class DriftResult(RecordsResult):
    """Result of `Run.drift`: a test of each unlabelled dataset, in the order of scoring.

    `to_frame` has a row per dataset: `drifted`, `p_value`, each test's p-value, and `moved`.
    """

    _report: "DriftReport"

    @property
    def drifted(self) -> list[str]:
        """The names of the datasets that have drifted."""
        return [each.dataset for each in self._report.found if each.moved]

    @property
    def verdict(self) -> list[str]:
        """Sentences that say how many datasets have drifted, and what changed in each."""
        found = self._report.found
        sets = plural(len(found), "unlabelled set")
        first = (
            f"Drift in {len(self.drifted)} of {sets}." if self.drifted else f"No drift in {sets}."
        )
        return [first, *(each.finding for each in found if each.moved)]

    @property
    def advice(self) -> list[str]:
        """What to do about the drift, as sentences and commands. Empty if there is none."""
        return list(self._report.advice)

    def _records(self) -> Records:
        from store.analysis.drift import TESTS

        p_values = [f"p_{test}" for test in TESTS]
        return ("dataset", "samples", "drifted", "p_value", *p_values, "moved"), [
            (
                *(each.dataset, each.samples, bool(each.moved), each.p_value),
                *map(each.p_values.get, TESTS),
                "; ".join(each.moved.values()),
            )
            for each in self._report.found
        ]

    def _sections(self) -> list[Section]:
        from store.analysis.drift import TESTS
        from store.stats.two_sample import LEVEL

        report = self._report
        tests = [test for test in TESTS if any(test in each.p_values for each in report.found)]
        table: list[list[str | Number | None]] = [
            [
                each.dataset,
                "drifted" if each.moved else "no drift",
                Number(f"{each.samples:,}"),
                *(p_value(each.p_values[test]) for test in tests),
            ]
            for each in report.found
        ]
        header = ["Dataset", "Verdict", "Images", f"Scores ({report.score})"]
        header += [test.capitalize() for test in tests[1:]]
        caption = f"p-values with Holm's correction within each set. Drift is one below {LEVEL}."
        title = f"{report.run}: drift from {report.reference}"
        return [
            Section(title, [ReportTable("", header, table, caption)], self.advice, self.verdict)
        ]


@dataclass(frozen=True, repr=False)
class GateResult(RecordsResult):
    """Result of `Run.gate`. It is truthy only if every check passed.

    `to_frame` has a row per check: `dataset`, `metric`, `value`, `must_be`, `bound`, `passed`.
    """

    checks: "tuple[BoundCheck, ...]"

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return all(check.passed for check in self.checks)

    @property
    def summary(self) -> str:
        """How many checks failed, or else passed, as a sentence."""
        failed, count = sum(not check.passed for check in self.checks), len(self.checks)
        return f"{'Failed' if failed else 'Passed'} {failed or count} of {count} checks."

    def __bool__(self) -> bool:
        return self.passed

    def _sections(self) -> list[Section]:
        return [Section(self.summary, [as_table(*self._records())])]

    def _records(self) -> Records:
        columns = ("dataset", "metric", "value", "must_be", "bound", "passed")
        return columns, [
            (
                check.dataset,
                check.bound.metric,
                check.value,
                ">=" if check.bound.is_minimum else "<=",
                check.bound.value,
                check.passed,
            )
            for check in self.checks
        ]


@dataclass(frozen=True, repr=False)
class TuningResult(Tabular):
    """Result of `Run.tune`: the chosen settings, and their AUROC on the validation data."""

    run: str
    _searches: "Sequence[Search]"

    @property
    def trials(self) -> "pd.DataFrame":
        """Every candidate: `score`, its `settings` as a dict, `auroc`, and whether `chosen`."""
        import pandas as pd

        found = [
            (trial.score.name, dict(trial.values), auroc, trial is each.best)
            for each in self._searches
            for trial, auroc in each.aurocs.items()
        ]
        return pd.DataFrame(found, columns=["score", "settings", "auroc", "chosen"])

    def to_frame(self) -> "pd.DataFrame":
        """Return one row per setting: `score`, its value `before` and `after`, and both AUROCs."""
        import pandas as pd

        columns, rows = self._records()
        frame = pd.DataFrame(rows, columns=list(columns), dtype=object)
        return frame.astype({"auroc_before": float, "auroc_after": float})

    def _sections(self) -> list[Section]:
        return [Section(f"Tuning of {self.run}", [as_table(*self._records())], [_TUNING_NOTE])]

    def _records(self) -> Records:
        columns = ("score", "setting", "before", "after", "auroc_before", "auroc_after")
        return columns, [
            (
                each.best.score.name,
                setting,
                each.before.values[setting],
                value,
                each.aurocs.get(each.before),
                each.aurocs[each.best],
            )
            for each in self._searches
            for setting, value in each.best.values.items()
        ]


class FindingsError(UserError):
    """Raised by a strict audit with findings. `results` is the audit's table."""

    def __init__(self, message: str, results: "pd.DataFrame") -> None:
        super().__init__(message)
        self.results = results


def html_summary(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a title and a table as HTML for a notebook, with all text escaped."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in cells)

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    table = f"<table><thead><tr>{line('th', header)}</tr></thead><tbody>{body}</tbody></table>"
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(title)}</b>'
        f"{table if body else ''}</div>"
    )
