"""A score's slices as a table."""

from pipeline.reports.tables import (
    Cells,
    Number,
    ReportTable,
    Section,
    more_rows_note,
    with_interval,
)
from store.analysis.slices import Slice, Slices, worst_slices
from store.stats.decisions import Proportion

_ROWS = 20


def section(found: Slices, whole: bool) -> Section:
    """Build the table of the worst slices, or of all slices with `whole`."""
    shown = found.slices if whole else worst_slices(found.slices, _ROWS)
    rows: list[Cells] = [
        [
            *(each.dataset, each.value, Number(f"{each.flagged.whole:,}"), _share(each.flagged)),
            with_interval(*each.auroc) if each.auroc else None,
            _share(each.wrong) if each.wrong else None,
        ]
        for each in shown
    ]
    caption = (
        "In %, with 95% intervals. ID slices come first, then OOD, then unlabelled, each sorted "
        "worst first."
    )
    header = ["Dataset", found.key, "Images", "Flagged", "AUROC", "Error"]
    notes = [found.threshold]
    if len(shown) < len(found.slices):
        notes.append(more_rows_note(len(shown), len(found.slices), "slice"))
    score, member = found.series
    title = f"{found.run}: {score}{f', member {member},' if member else ''} by {found.key}"
    return Section(title, [ReportTable("", header, rows, caption)], notes, _verdict(found.slices))


def _share(share: Proportion) -> Number:
    return with_interval(share.rate, *share.interval)


def _verdict(slices: list[Slice]) -> list[str]:
    lines = []
    if each := next((each for each in slices if each.role in ("id", "shift")), None):
        lines.append(
            f"Most false alarms: {each.value} of {each.dataset}, with {each.flagged.part:,} in "
            f"{each.flagged.whole:,} ({each.flagged.rate:.1%})."
        )
    if each := next((each for each in slices if each.role == "ood"), None):
        lines.append(
            f"Hardest to detect: {each.value} of {each.dataset}, of which {each.flagged.rate:.1%} "
            "is caught."
        )
    return [*lines, "Beware: the worst of many small slices looks worse than it is."]
