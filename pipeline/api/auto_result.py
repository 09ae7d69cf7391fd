"""The result of `Project.auto`."""

import html
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.results import CalibrationResult
from pipeline.api.run import Run
from pipeline.auto.job import NEXT, Line, Outcome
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
    """The run that was trained. It can be used like any other."""
    warnings: list[str]
    """The detector's limitations, and the audit's findings."""
    _outcome: Outcome
    _lines: list[Line]
    _bundle: Path | None

    @property
    def accuracy(self) -> float:
        """Classification accuracy on the test images, as a fraction."""
        return self._outcome.accuracy.rate

    @property
    def score(self) -> str:
        """The chosen score, such as `avg_fused`."""
        return self._outcome.calibration.threshold.detection.score

    @property
    def reason(self) -> str:
        """Why that score was chosen."""
        return self._outcome.choice.reason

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
        """Estimated detection rate on unseen classes. None if no class could be held out."""
        shares = self._outcome.caught
        return None if shares is None else float(shares.mean())

    @property
    def held_out(self) -> "pd.DataFrame":
        """Each member score's AUROC on each held-out class: `score`, `class_name`, `auroc`."""
        import pandas as pd

        rows, names = [], self._outcome.calibration.class_names
        if trial := self._outcome.choice.trial:
            for label, aurocs in sorted(zip(trial.classes, trial.aurocs()[1], strict=True)):
                pairs = zip(trial.scores, aurocs, strict=True)
                rows += [(score, names[label], auroc) for score, auroc in pairs]
        return pd.DataFrame(rows, columns=["score", "class_name", "auroc"])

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
