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
        float, typer.Option(help="Largest share of in-distribution images that may be flagged.")
    ] = 0.05,
    confidence: Annotated[
        float, typer.Option(help="Probability that the bound on false alarms holds.")
    ] = 0.95,
    seed: Annotated[int, typer.Option(help="Random seed of the split and the heads.")] = 0,
    arch: Annotated[
        str | None,
        flag("Pretrained backbone. Default: hf:facebook/dinov2-small.", _BACKBONE, "ARCH"),
    ] = None,
    size: Annotated[
        str | None, flag("Input size. Default: the backbone's.", _BACKBONE, "N|HxW")
    ] = None,
    mean: Annotated[
        str | None, flag("Input mean. Default: the backbone's.", _BACKBONE, "R,G,B")
    ] = None,
    std: Annotated[
        str | None, flag("Input std. Default: the backbone's.", _BACKBONE, "R,G,B")
    ] = None,
    skip_unreadable: options.SkipUnreadable = False,
    device: options.Device = "auto",
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite", help="Replace the bundle, and a run that differs with all its datasets."
        ),
    ] = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """From labelled images to a calibrated detector, with no OOD data. Run it again to resume."""
    keywords = {name: value for name, value in context.params.items() if name != "db"}
    with opened(db) as project:
        sys.stdout.write(f"{project.auto(**keywords)!r}\n")
