"""What one file says of one dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipeline.imports.scores.job import Higher
from pipeline.imports.scores.sheets import Cells, Values
from store.records import Role

Side = Literal["in", "out"]


@dataclass(frozen=True)
class Piece:
    """Scores, already turned so that higher means more OOD. Members have the file's own names."""

    path: Path
    name: str
    scores: Mapping[tuple[str, str | None], Values]
    higher: Mapping[str, Higher]
    """What a higher value of each score meant in the file."""
    role: Role | None = None
    side: Side | None = None
    """Whether the file marks the samples as of known classes, where it marks them at all."""
    names: Sequence[str] | None = None
    labels: Cells | None = None
    predictions: Mapping[str | None, Cells] = field(default_factory=dict)

    @property
    def samples(self) -> int:
        return len(next(iter(self.scores.values())))


def turned(values: Values, higher: Higher) -> Values:
    """The values with higher meaning more OOD. Subtracting from 0 makes no negative zero."""
    return values if higher == "ood" else 0.0 - values
