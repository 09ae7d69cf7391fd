"""The base of results that show as tables, in a terminal and in a notebook."""

import shutil
from abc import ABC, abstractmethod

from pipeline.reports.tables import Section, terminal_text


class Tabular(ABC):
    """A result that shows as tables. A dataclass of this kind needs `repr=False`."""

    @abstractmethod
    def _sections(self) -> list[Section]:
        """The tables and notes to show."""

    def __repr__(self) -> str:
        width = shutil.get_terminal_size(fallback=(120, 24)).columns
        return terminal_text(self._sections(), width).rstrip("\n")

    def _repr_html_(self) -> str:
        from pipeline.reports import html

        return html.tables(self._sections())
