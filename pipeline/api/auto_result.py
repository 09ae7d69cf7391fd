"""The result of `Project.auto`."""

import html
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.results import CalibrationResult
from pipeline.api.run import Run
from pipeline.auto.job import Outcome
from pipeline.auto.summary import NEXT, Line, describe_score
from store.errors import UserError, visible, wrapped
from store.wording import Placeholder, command

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.bundles.detector import Detector

_INDENT, _WIDEST = 11, 100


@dataclass(frozen=True, repr=False, eq=False)
class AutoResult:
    """Result of `Project.auto`: a calibrated detector. It displays as a one-screen summary."""

    run: Run
    """The run that was made. It can be used like any other."""
    warnings: list[str]
    """The detector's limitations, and the audit's findings."""
    _outcome: Outcome
    _lines: list[Line]
    _bundle: Path | None

    @property
    def accuracy(self) -> float | None:
        """Classification accuracy on the test images, as a fraction. None with no classes."""
        return None if self._outcome.accuracy is None else self._outcome.accuracy.rate

    @property
    def score(self) -> str:
        """The detector's score, such as `avg_fused`, or `avg_few_shot` with outliers."""
        return self._outcome.calibration.threshold.detection.score

    @property
    def reason(self) -> str:
        """Why it has that score."""
        return describe_score(self._outcome)

    @property
    def threshold(self) -> float:
        """The threshold. Images with a score at or above it are flagged."""
        return self._outcome.calibration.threshold.value

    @property
    def calibration(self) -> CalibrationResult:
        """The threshold's guarantee, and the false alarms on the test images."""
        return CalibrationResult(self.run.name, self._outcome.calibration)

    @property
    def caught(self) -> float | None:
        """The cross-validated share of the outliers that is flagged. None with fewer than two."""
        return None if self._outcome.caught is None else self._outcome.caught.rate

    @property
    def caught_interval(self) -> tuple[float, float] | None:
        """The 95% interval of `caught`."""
        return None if self._outcome.caught is None else self._outcome.caught.interval

    @property
    def comparison(self) -> "pd.DataFrame":
        """The last detector on this data (`before`) beside this one (`after`). Empty for a first.

        Each row has `last_run`, `metric` (`accuracy`, `false_alarms` or `caught`), `dataset`
        (None for the outliers) and the number of `images`, on which neither was fitted.
        """
        import pandas as pd

        last, _, changes = self._outcome.comparison or (None, None, [])
        rows = [
            (last, *each[:2], each.after.whole, each.before.rate, each.after.rate)
            for each in changes
        ]
        columns = ["last_run", "metric", "dataset", "images", "before", "after"]
        return pd.DataFrame(rows, columns=columns)

    @cached_property
    def detector(self) -> "Detector":
        """The exported bundle, loaded on the CPU."""
        from pipeline.bundles.detector import Detector

        if self._bundle is None:
            step = command("export", self.run.name, Placeholder("FOLDER"), score=self.score)
            raise UserError(f"No bundle was exported. This writes one, and returns it: {step}")
        return Detector(self._bundle)

    @property
    def _title(self) -> str:
        return visible(f"The detector of {self.run.name}")

    def __repr__(self) -> str:
        width = min(max(shutil.get_terminal_size((_WIDEST, 24)).columns, 40), _WIDEST) - _INDENT
        lines = [self._title, "═" * len(self._title), ""]
        for topic, text in self._lines:
            # A command stays on one line, so that it can be copied.
            first, *rest = [visible(text)] if topic == NEXT else wrapped(visible(text), width)
            lines += [topic.ljust(_INDENT) + first, *(" " * _INDENT + each for each in rest)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        style, rows = 'style="text-align:left;vertical-align:top"', []
        for topic, text in self._lines:
            shown = html.escape(visible(text))
            cell = f"<code>{shown}</code>" if topic == NEXT else shown
            rows.append(f"<tr><th {style}>{topic}</th><td {style}>{cell}</td></tr>")
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self._title)}</b>'
            f'<table style="max-width:60em;table-layout:auto">{"".join(rows)}</table></div>'
        )
