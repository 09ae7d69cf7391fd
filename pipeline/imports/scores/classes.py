"""Turning the labels and predictions of score files into one run's class indices."""

from collections.abc import Sequence

import numpy as np

from pipeline.data.classes import Labels
from pipeline.data.labels import labels_from_texts
from pipeline.imports.inputs import MAX_CLASSES
from pipeline.imports.scores.columns import Cells
from pipeline.imports.scores.job import column_option
from store.errors import UserError, listed
from store.records import NO_LABEL
from store.wording import option


class Classes:
    """A run's class names. Unless the user gave them, they grow as files name more."""

    def __init__(self, names: Sequence[str], given: bool, has_numbers: bool) -> None:
        self.names, self.given = list(names), given
        self.has_numbers = has_numbers
        """Whether some file gave classes as bare numbers."""

    def indices(self, cells: Cells, part: str, where: str) -> Labels | None:
        """The classes of a `label` or `prediction` column, or None if it is all gaps."""
        drop = f"drop them with {column_option(part, '')}"
        try:
            found, names = labels_from_texts(cells.texts, where)
        except UserError as error:
            raise UserError(str(error).replace("add ::labels=none", drop)) from error
        if found is None:
            return None
        found = np.maximum(found, NO_LABEL)
        self.has_numbers |= names is None
        # Without the user's list, no order of the names is known to match the numbers.
        if self.has_numbers and (names or self.names) and not self.given:
            raise UserError(
                f"With the {part}s of {where}, some classes are names and some numbers. Give the "
                f"names in the numbers' order with {option('classes')}, or {drop}."
            )
        if names is not None:
            found = np.array([*self._positions(names, where, drop), NO_LABEL])[found]
        most = len(self.names) if self.given else MAX_CLASSES
        if found.max() >= most:
            raise UserError(
                f"{where} has the {part} {found.max()}, past the last of {most:,} classes. "
                f"Classes count from 0: mend them, or {drop}."
            )
        return found[cells.codes]

    def _positions(self, names: Sequence[str], where: str, drop: str) -> list[int]:
        spelled = {name.casefold(): name for name in self.names}
        known = set(self.names)
        new = [name for name in names if name not in known]
        if new and self.given:
            raise UserError(
                f"{where} has classes that {option('classes')} lacks: {listed(map(repr, new))}. "
                f"Add them, or {drop}."
            )
        for name in new:
            if len(name) > 1 and name.casefold() in spelled:
                raise UserError(
                    f"{where} has the class {name!r}, which is elsewhere "
                    f"{spelled[name.casefold()]!r}. Spell it in one way."
                )
        self.names += new
        index = {name: position for position, name in enumerate(self.names)}
        return [index[name] for name in names]
