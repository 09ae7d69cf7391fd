"""ood-pipeline rescore"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import Console
from pipeline.commands.score import report_changes


def rescore(
    context: typer.Context,
    run: options.RunName,
    copy_as: Annotated[
        str | None, typer.Option("--as", metavar="RUN", help="Change a copy of this name instead.")
    ] = None,
    temperature: options.Temperature = None,
    knn_k: options.KnnK = None,
    bank_size: options.BankSize = None,
    vim_dimension: options.VimDimension = None,
    react_percentile: options.ReactPercentile = None,
    scale_percentile: options.ScalePercentile = None,
    nci_alpha: options.NciAlpha = None,
    custom_score: options.CustomScores = None,
    drop_score: Annotated[list[str] | None, options.flag("Remove a custom score.")] = None,
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Score again from stored logits and features, without images or a forward pass."""
    from pipeline.scores.settings import ScoreSettings
    from pipeline.scoring.requests import Changes
    from pipeline.scoring.rescore import rescore_run
    from store.db.files import Files

    console = Console()
    changes = Changes(ScoreSettings.among(context.params), custom_score or (), drop_score or ())
    changed = rescore_run(run, changes, Files(db), console, copy_as, overwrite)
    report_changes(copy_as or run, changed, console)
