"""What `report` returns when it splits by a key."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.api.document import Document, Table
from pipeline.progress import Progress
from pipeline.reports.tables import Section

if TYPE_CHECKING:
    from pipeline.reports.html import Menus
    from store.analysis.slices import Slices
    from store.figures.chart import Chart


@dataclass(frozen=True, repr=False)
class SliceReport(Document):
    """Alarms, AUROC and error for each value of a key, with 95% intervals, the worst first."""

    _found: "tuple[tuple[Slices, Chart], ...]"
    _whole: bool
    _progress: Progress

    def _sections(self) -> list[Section]:
        from pipeline.reports.slices import section

        return [section(each, self._whole) for each, _ in self._found]

    def _whole_sections(self) -> list[Section]:
        from pipeline.reports.slices import section

        return [section(each, whole=True) for each, _ in self._found]

    def _table(self) -> Table:
        from store.analysis.slices import HEADER, slice_row

        columns = ("run", "score", "member", "key", *HEADER)
        rows = [
            (found.run, *found.series, found.key, *slice_row(each))
            for found, _ in self._found
            for each in found.slices
        ]
        return columns, [dict(zip(columns, row, strict=True)) for row in rows]

    def _json(self) -> dict[str, Any]:
        return {"slices": self._table()[1]}

    def _menus(self) -> "list[Menus]":
        return [{"Slices": {"Alarms": chart}} for _, chart in self._found]

    def _figures(self) -> "dict[str, Chart]":
        from pipeline.reports.output_files import file_stem

        return {
            file_stem(each.run, file_stem(each.series.score, file_stem(each.key, "slices"))): chart
            for each, chart in self._found
        }
