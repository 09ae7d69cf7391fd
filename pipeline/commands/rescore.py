"""ood-pipeline rescore"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened


def rescore(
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
    with opened(db) as project:
        project[run].rescore(
            as_=copy_as,
            custom_score=custom_score,
            drop_score=drop_score,
            overwrite=overwrite,
            temperature=temperature,
            knn_k=knn_k,
            bank_size=bank_size,
            vim_dimension=vim_dimension,
            react_percentile=react_percentile,
            scale_percentile=scale_percentile,
            nci_alpha=nci_alpha,
        )
