"""What both importers take: files, or arrays and tables that are in memory."""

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
        """The name of its dataset, if it holds only one."""
        return self.name or (self.path.stem if self.path else self.role or "data")

    def __str__(self) -> str:
        """How messages and the store name it."""
        text = str(self.path or f"<{self.dataset}>")
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def as_array(values: Any, where: object) -> NDArray[Any]:
    """An array of a tensor on any device, a pandas column, or a list of numbers or arrays."""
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


Higher = Literal["ood", "id"]

HEADING = Placeholder("HEADING")
PARTS = (
    *("dataset", "role", "is-ood", "is-id", "ood-if-negative"),
    *("sample", "source", "member", "label", "prediction", "score", "value"),
)
"""The parts that a column can play, other than being a score."""


@dataclass(frozen=True)
class ScoreImport:
    """Scores to import, and how to read them."""

    run: str
    inputs: Sequence[Input]
    higher: Mapping[str | None, Higher] = field(default_factory=dict)
    """What a higher value means: by score, and under None for all the others."""
    scores: Mapping[str, str] = field(default_factory=dict)
    """The only scores to take, as the files name them, each with its name in the store."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The heading that plays each part; empty where none does."""
    ignored: Sequence[str] = ()
    member: str | None = None
    decimal: DecimalMark | None = None
    roles: Mapping[str, Role] = field(default_factory=dict)
    """By the name that a dataset has in the files."""
    skipped: Sequence[str] = ()
    classes: Sequence[str] | None = None
    overwrite: bool = False

    def stored_name(self, found: str) -> str | None:
        """The name under which a file's score is stored, or None if it is not wanted."""
        if (written := same_name(found, self.scores)) is None:
            return None if self.scores else found
        return found if self.scores[written] == written else self.scores[written]

    def only_name(self, usual: str) -> str:
        """The name for a file's one unnamed score, which a lone entry of `scores` gives too."""
        if (name := self.stored_name(usual)) is None and len(self.scores) > 1:
            raise UserError(f"Name the one score of a file with {option('score', {NAME: usual})}.")
        return name or next(iter(self.scores.values()))

    def direction(self, *names: str) -> Higher | None:
        """What was stated for a score that goes by these names. An average follows its members."""
        averages = {average_name(name): way for name, way in self.higher.items() if name}
        for stated in (self.higher, averages):
            for name in names:
                if (written := same_name(name, stated)) is not None:
                    return stated[written]
        return self.higher.get(None)


def same_name(name: str, among: Collection[str | None]) -> str | None:
    """The name itself, or else one that differs from it only in case and punctuation."""
    if name in among:
        return name
    return next((each for each in among if each and heading(each) == heading(name) != ""), None)


def column_option(part: str, column: str = HEADING) -> str:
    """How the user says which column plays a part. The empty text says that none does."""
    return option("column", {part: column})
