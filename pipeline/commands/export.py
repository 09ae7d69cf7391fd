"""ood-pipeline export"""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options, score_options
from pipeline.commands.console import opened


def export(
    run: options.RunName,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The bundle's new folder.")],
    score: score_options.Score,
    member: score_options.Member = None,
    members: score_options.Members = None,
    onnx: Annotated[
        bool | None,
        typer.Option(
            "--onnx/--no-onnx",
            help="Also write the program as ONNX. By default, where the onnx extra allows it.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a bundle in that folder.")
    ] = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Write a calibrated score and its networks as a bundle that runs without the store."""
    with opened(db) as project:
        project[run].export(
            folder, score, member=member, members=members, onnx=onnx, overwrite=overwrite
        )
