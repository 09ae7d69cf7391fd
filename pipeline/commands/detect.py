"""ood-pipeline detect"""

import sys
from collections import deque
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened, say
from pipeline.commands.pipes import ignoring_closed_pipe
from pipeline.commands.printing import RowFormat, write_rows


def detect(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A bundle from `export`.")],
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="The images.")],
    form: options.Rows = RowFormat.table,
    spreadsheet: options.Spreadsheet = False,
    all_columns: Annotated[
        bool, typer.Option("--all", help="Also print confidence and conformal_p.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a gallery of the strangest images.")
    ] = None,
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
    trust_code: Annotated[
        bool,
        typer.Option("--trust-code", help="Run the bundle's own Python, if a rebuild needs it."),
    ] = False,
) -> None:
    """Classify new images with a bundle, and flag those that are out of distribution."""
    from pipeline.bundles.detector import PLAIN_COLUMNS, Verdict

    columns = Verdict._fields if all_columns else PLAIN_COLUMNS
    with (
        opened(options.DEFAULT_DATABASE) as project,
        project._verdicts(
            folder, sources, html, skip_unreadable, batch_size, device, trust_code
        ) as verdicts,
    ):
        rows = (each[: len(columns)] for each in verdicts)
        with ignoring_closed_pipe() if fail_on_excess or html else nullcontext():
            write_rows(columns, rows, form, spreadsheet)
        # The exit status speaks of all the images, even if the reader left early.
        deque(rows, maxlen=0)
        alarms = verdicts.alarms()
    with ignoring_closed_pipe(sys.stderr):
        say(str(alarms))
    if alarms.excess and fail_on_excess:
        raise typer.Exit(1)
