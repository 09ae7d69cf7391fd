"""ood-pipeline rescore"""

from typing import Annotated, Any

import typer

from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.score_settings import With, with_score_flags


@with_score_flags
def rescore(
    run: options.RunName,
    copy_as: Annotated[
        str | None, typer.Option("--as", metavar="RUN", help="Change a copy of this name instead.")
    ] = None,
    with_: With = None,
    custom_score: options.CustomScores = None,
    custom_setting: options.CustomSettings = None,
    drop_score: Annotated[
        list[str] | None, options.flag("Remove a custom or opt-in score.")
    ] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
    **settings: Any,
) -> None:
    """Score again from stored logits and features, without images or a forward pass."""
    with opened(db) as project:
        project[run].rescore(
            as_=copy_as,
            with_=with_,
            custom_score=custom_score,
            custom_setting=custom_setting,
            drop_score=drop_score,
            device=device,
            overwrite=overwrite,
            **settings,
        )
