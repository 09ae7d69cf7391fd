"""ood-pipeline score"""

from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.options import flag
from pipeline.commands.score_settings import With, with_score_flags
from store.corruptions import CORRUPTIONS

_NAMED, _SPEED = "[NAME=]SOURCE", "Speed"


@with_score_flags
def score(
    run: options.RunName,
    inliers: Annotated[
        str | None, typer.Option("--id", metavar="SOURCE", help="The in-distribution test images.")
    ] = None,
    ood: Annotated[list[str] | None, flag("Images of other classes.", None, _NAMED)] = None,
    shift: Annotated[
        list[str] | None, flag("Changed images of known classes, to be accepted.", None, _NAMED)
    ] = None,
    unlabelled: Annotated[
        list[str] | None, flag("Images of which nothing is known, for `drift`.", None, _NAMED)
    ] = None,
    corrupt: Annotated[
        list[str] | None,
        flag(f"Also score id at five severities of: {', '.join(CORRUPTIONS)}.", None, "NAME|all"),
    ] = None,
    calibration: Annotated[
        str | None, flag("Held-out ID images, for `calibrate`.", None, "SOURCE")
    ] = None,
    fit: Annotated[
        str | None, flag("The training images; a trained run knows them.", None, "SOURCE")
    ] = None,
    no_fit: Annotated[
        bool, typer.Option("--no-fit", help="Leave out the feature scores, and their fitting.")
    ] = False,
    benchmark: Annotated[
        str | None, flag("Score all of a benchmark's sets that are present.", None, "NAME|TOML")
    ] = None,
    data_root: Annotated[Path, typer.Option(help="The benchmark's data folder.")] = Path(),
    skip_unreadable: options.SkipUnreadable = False,
    ignore_labels: Annotated[
        bool, typer.Option("--ignore-labels", help="Treat these sources as unlabelled.")
    ] = False,
    with_: With = None,
    custom_score: options.CustomScores = None,
    custom_setting: options.CustomSettings = None,
    precision: Annotated[str | None, flag("float32 (default) or bfloat16.", _SPEED)] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: to suit the device.", rich_help_panel=_SPEED)
    ] = None,
    compiled: options.Compiled = False,
    engine: Annotated[
        str,
        flag(
            "Try the CPU's engines before long jobs (auto), all (fastest) or none (quick).", _SPEED
        ),
    ] = "auto",
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
    **settings: Any,
) -> None:
    """Score images with every member. Run it again to add datasets, or to resume."""
    from pipeline.data.in_memory import SeparateSources

    with opened(db) as project:
        project[run].score(
            id=inliers,
            ood=SeparateSources(ood or []),
            shift=SeparateSources(shift or []),
            unlabelled=SeparateSources(unlabelled or []),
            corrupt=corrupt,
            calibration=calibration,
            fit=fit,
            no_fit=no_fit,
            benchmark=benchmark,
            data_root=data_root,
            skip_unreadable=skip_unreadable,
            ignore_labels=ignore_labels,
            with_=with_,
            custom_score=custom_score,
            custom_setting=custom_setting,
            precision=precision,
            batch_size=batch_size,
            compile=compiled,
            engine=engine,
            device=device,
            overwrite=overwrite,
            **settings,
        )
