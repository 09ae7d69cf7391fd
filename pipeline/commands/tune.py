"""ood-pipeline tune"""

from typing import Annotated

import typer

from pipeline.api.tuning_result import COLUMNS, rows
from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.options import flag
from pipeline.commands.printing import RowFormat, write_rows, write_sections


def tune(
    run: options.RunName,
    ood: Annotated[
        list[str] | None, flag("An OOD set to tune on. It leaves the test tables.", None, "NAME")
    ] = None,
    inliers: Annotated[
        str | None,
        typer.Option(
            "--id", metavar="NAME", help="A shift set of held-out ID images. Default: fit images."
        ),
    ] = None,
    score: Annotated[list[str] | None, flag("Tune only this score.", None, "NAME")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: to suit the device.")
    ] = None,
    device: options.Device = "auto",
    form: options.Rows = RowFormat.table,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Search each score's settings on validation OOD sets, and score again with the best."""
    with opened(db) as project:
        result = project[run].tune(
            ood=ood, id=inliers, score=score, batch_size=batch_size, device=device
        )
    if form is RowFormat.table:
        write_sections(result._sections())
    else:
        write_rows(COLUMNS, rows(result), form, spreadsheet=True)
