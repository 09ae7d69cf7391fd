"""ood-pipeline detect"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.commands import options
from pipeline.commands.console import Console
from pipeline.reports.rows import RowFormat, write_rows
from store.errors import listed

COLUMNS = ("source", "prediction", "class_name", "score", "ood", "input")


def detect(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A bundle from `export`.")],
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="The images.")],
    form: options.Rows = RowFormat.table,
    spreadsheet: options.Spreadsheet = False,
    fail_on_excess: Annotated[
        bool,
        typer.Option("--fail-on-excess", help="Exit 1 if the guarantee can't explain the alarms."),
    ] = False,
    skip_unreadable: options.SkipUnreadable = False,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: to suit the device.")
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda", help="Where to compute.")
    ] = "auto",
) -> None:
    """Classify new images with a bundle, and flag those that are out of distribution."""
    from pipeline.bundles.detector import Bundle
    from pipeline.data.opening import open_source
    from pipeline.data.spec import parse_source
    from pipeline.device import choose_device
    from store.stats.guarantee import EXCESS_LEVEL

    console, specs, where = Console(), [parse_source(s) for s in sources], choose_device(device)
    if device == "auto" and where.type == "mps":
        where = choose_device("cpu")
    bundle = Bundle(folder.expanduser(), where, batch_size)
    opened = [open_source(spec, skip_unreadable=skip_unreadable) for spec in specs]
    for text, source in zip(sources, opened, strict=True):
        if source.skipped:
            names = listed(origin for origin, _ in source.skipped)
            console.warn(f"{text} leaves out {len(source.skipped)} unreadable: {names}.")
    counts: Counter[bool] = Counter()

    def rows() -> Iterator[tuple[Any, ...]]:
        for verdict in bundle.verdicts(opened):
            counts[verdict.ood] += 1
            yield *verdict[:-1], sources[verdict.input]

    write_rows(COLUMNS, rows(), form, spreadsheet)
    flagged, images = counts[True], counts.total()
    p_value, bound = bundle.p_value(flagged, images), bundle.manifest.guarantee.false_alarm
    excess = p_value < EXCESS_LEVEL
    console.note(
        f"Flagged {flagged:,} of {images:,} ({flagged / images:.2%}): "
        f"{'more' if excess else 'no more'} than the guarantee of {100 * bound:.10g}% false alarms "
        f"explains (p {'< 1e-99' if p_value < 1e-99 else f'= {p_value:.2g}'})."
        + " Some images are OOD, or the ID images have drifted."
        * excess
    )
    if excess and fail_on_excess:
        raise typer.Exit(1)
