"""The inputs of an import, and the options of a score import. Nothing here imports torch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.data.tables import heading
from store.display import average_name
from store.errors import UserError
from store.records import Role
from store.stats.numbers import DecimalMark
from store.wording import NAME, Placeholder, option

MAX_CLASSES = 100_000
Higher = Literal["ood", "id"]
HEADING = Placeholder("HEADING")
PARTS = (
    *("dataset", "role", "is-ood", "is-id", "ood-if-negative"),
    *("sample", "source", "member", "label", "prediction", "score", "value"),
)
"""The meanings that a column can have in a score table, other than being a score."""


@dataclass(frozen=True, eq=False)
class Input:
    """A file's path or an object in memory, with the name and role that the user gave it."""

    data: Any
    name: str | None = None
    role: Role | None = None

    @property
    def path(self) -> Path | None:
        return self.data if isinstance(self.data, Path) else None

    @property
    def dataset(self) -> str:
        """The dataset name to use if the input holds a single dataset."""
        return self.name or (self.path.stem if self.path else self.role or "data")

    def __str__(self) -> str:
        """The input's name in messages and in the store."""
        text = str(self.path or f"<{self.dataset}>")
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def as_array(values: Any, where: object) -> NDArray[Any]:
    """Convert a tensor on any device, a pandas column or a list to a NumPy array."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [as_array(each, where) for each in values]
    elif hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16
    try:
        return np.asarray(values)
    except ValueError as error:
        raise UserError(f"The parts of {where} differ in shape. Give one array.") from error


@dataclass(frozen=True)
class ScoreImport:
    """A request to import scores, with the options for reading them."""

    run: str
    inputs: Sequence[Input]
    higher: Mapping[str | None, Higher] = field(default_factory=dict)
    """What a higher value means, by score name. The key None gives the default."""
    scores: Mapping[str, str] = field(default_factory=dict)
    """If not empty, the only scores to import: name in the files -> name in the store."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column name for each of `PARTS`. '' means that there is no such column."""
    ignored: Sequence[str] = ()
    member: str | None = None
    decimal: DecimalMark | None = None
    roles: Mapping[str, Role] = field(default_factory=dict)
    """Roles by dataset name, as the files spell it."""
    skipped: Sequence[str] = ()
    classes: Sequence[str] | None = None
    overwrite: bool = False

    def stored_name(self, found: str) -> str | None:
        """The name under which a file's score is stored, or None if it is not wanted."""
        if (written := same_name(found, self.scores)) is None:
            return None if self.scores else found
        return found if self.scores[written] == written else self.scores[written]

    def only_name(self, usual: str) -> str:
        """Return the name to store a file's single unnamed score under: the user's, or `usual`."""
        if (name := self.stored_name(usual)) is None and len(self.scores) > 1:
            raise UserError(f"Name the one score of a file with {option('score', {NAME: usual})}.")
        return name or next(iter(self.scores.values()))

    def direction(self, *names: str) -> Higher | None:
        """Return whether higher means ID or OOD for a score with any of these names, or None.

        `avg_X` defaults to the direction given for `X`.
        """
        averages = {average_name(name): way for name, way in self.higher.items() if name}
        for stated in (self.higher, averages):
            for name in names:
                if (written := same_name(name, stated)) is not None:
                    return stated[written]
        return self.higher.get(None)


def same_name(name: str, among: Collection[str | None]) -> str | None:
    """Find `name` in `among`, ignoring case and punctuation if there is no exact match."""
    if name in among:
        return name
    return next((each for each in among if each and heading(each) == heading(name) != ""), None)


def column_option(part: str, column: str = HEADING) -> str:
    """Format the option that assigns a column to a part, for use in a message."""
    return option("column", {part: column})
