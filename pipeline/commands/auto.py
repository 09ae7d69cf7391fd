"""ood-pipeline auto"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.options import flag

_BACKBONE = "Backbone"


def auto(
    context: typer.Context,
    run: options.RunName,
    data: Annotated[str, flag("Labelled images, such as a folder for each class.", None, "SOURCE")],
    export: Annotated[Path | None, flag("Write the detector's bundle.", None, "FOLDER")] = None,
    false_alarm: Annotated[
        float, typer.Option(help="The most of ID that may be flagged, as a fraction.")
    ] = 0.05,
    confidence: Annotated[float, typer.Option(help="The chance that this bound holds.")] = 0.95,
    seed: Annotated[int, typer.Option(help="Decides the split and the heads.")] = 0,
    arch: Annotated[
        str | None,
        flag("One with published weights. Default: hf:facebook/dinov2-small.", _BACKBONE, "ARCH"),
    ] = None,
    size: Annotated[str | None, flag("Default: its weights' own.", _BACKBONE, "N|HxW")] = None,
    mean: Annotated[str | None, flag("Default: its weights' own.", _BACKBONE, "R,G,B")] = None,
    std: Annotated[str | None, flag("Default: its weights' own.", _BACKBONE, "R,G,B")] = None,
    skip_unreadable: options.SkipUnreadable = False,
    device: options.Device = "auto",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a run of this name, and a bundle.")
    ] = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """From labelled images to a calibrated detector, with no OOD data. Run it again to resume."""
    keywords = {name: value for name, value in context.params.items() if name != "db"}
    with opened(db) as project:
        sys.stdout.write(f"{project.auto(**keywords)!r}\n")
