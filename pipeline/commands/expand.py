"""ood-pipeline expand"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.options import flag


def expand(
    run: options.RunName,
    new: Annotated[str, typer.Argument(metavar="NEW", help="The new run's name.")],
    by: Annotated[
        str, flag("Dropout masks, last-layer draws or image views.", None, "dropout|laplace|views")
    ],
    members: Annotated[int | None, flag("How many. Default: 8.", None, "M")] = None,
    fit: Annotated[
        str | None, flag("The training images. Default: those that RUN knows.", None, "SOURCE")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the draws or the masks.")] = 0,
    dropout: Annotated[
        float | None, flag("What a registered cnn, wrn or timm network trained with.", None, "RATE")
    ] = None,
    mirror: Annotated[bool, typer.Option(help="Whether views may be mirrored.")] = True,
    skip_unreadable: options.SkipUnreadable = False,
    ignore_labels: Annotated[
        bool, typer.Option("--ignore-labels", help="Treat the fit data as unlabelled.")
    ] = False,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Make an ensemble from a run of one network, without training."""
    with opened(db) as project:
        project[run].expand(
            new,
            by=by,
            members=members,
            fit=fit,
            seed=seed,
            dropout=dropout,
            mirror=mirror,
            skip_unreadable=skip_unreadable,
            ignore_labels=ignore_labels,
            device=device,
            overwrite=overwrite,
        )
