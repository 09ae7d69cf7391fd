"""Result types of `Detector.detect`."""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.stats.guarantee import EXCESS_LEVEL

if TYPE_CHECKING:
    import pandas as pd

_ROWS_SHOWN = 10


class Verdict(NamedTuple):
    """The result for one image."""

    source: str
    prediction: int
    class_name: str
    score: float
    ood: bool
    input: str
    """Which of the given sources it came from."""
    confidence: float | None
    conformal_p: float | None


PLAIN_COLUMNS = Verdict._fields[:-2]
"""What `detect` prints unless it is asked for more."""


class Alarms(NamedTuple):
    """How many images were flagged, and whether the guarantee explains that."""

    flagged: int
    images: int
    false_alarm: float
    p_value: float
    independent: int
    """How many the test counts: one image of each video or group, and no copies."""

    @property
    def excess(self) -> bool:
        return self.p_value < EXCESS_LEVEL

    def __str__(self) -> str:
        chance = "< 1e-99" if self.p_value < 1e-99 else f"= {self.p_value:.2g}"
        text = (
            f"Flagged {self.flagged:,} of {self.images:,} "
            f"({self.flagged / max(1, self.images):.2%}): {'more' if self.excess else 'no more'} "
            f"than the guarantee of {100 * self.false_alarm:.10g}% false alarms explains "
            f"(p {chance})."
        )
        if self.independent < self.images:
            text += (
                " That test counts each video, group or repeated image once: "
                f"{self.independent:,} in all."
            )
        if self.excess:
            text += " Some images are OOD, or the ID images have drifted."
        return text


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """One entry an image, in the order given."""

    source: list[str]
    prediction: NDArray[np.int64]
    class_name: list[str]
    score: NDArray[np.float64]
    ood: NDArray[np.bool_]
    p_value: float
    """The chance of so many alarms or more, if all the images were ID."""
    input: list[str]
    """Which of the given sources each image came from."""
    confidence: NDArray[np.float64] | None
    """The probability of the predicted class. None from a bundle of format 1."""
    conformal_p: NDArray[np.float64] | None
    """The chance that an ID image scores as high or higher. None from a bundle of format 1."""
    _alarms: Alarms

    @property
    def excess(self) -> bool:
        """Whether more is flagged than the guarantee explains."""
        return self.p_value < EXCESS_LEVEL

    def to_frame(self) -> "pd.DataFrame":
        """One row an image, with a column for each of the lists and arrays above."""
        import pandas as pd

        return pd.DataFrame({name: getattr(self, name) for name in Verdict._fields})

    def to_json(self) -> str:
        """The same rows as a JSON list of objects, at full precision."""
        from pipeline.reports.row_formats import write_json

        file = io.StringIO()
        write_json(file, Verdict._fields, self.to_frame().itertuples(index=False))
        return file.getvalue()

    def __len__(self) -> int:
        return len(self.source)

    def _summary(self) -> str:
        return str(self._alarms)

    def __repr__(self) -> str:
        return f"{self.to_frame().to_string(max_rows=_ROWS_SHOWN)}\n{self._summary()}"

    def _repr_html_(self) -> str:
        from html import escape

        table, summary = self.to_frame().to_html(max_rows=_ROWS_SHOWN), escape(self._summary())
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{summary}</p></div>'
