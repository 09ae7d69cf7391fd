"""ood-pipeline map"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened


def feature_map(
    run: options.RunName,
    member: Annotated[int, typer.Option(help="Whose features, counted from 1.")] = 1,
    samples: Annotated[int, typer.Option(help="The most images to map, up to 20,000.")] = 5000,
    seed: Annotated[int, typer.Option(help="Of that sample, and of the layout.")] = 0,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Lay the features out in two dimensions, for the dashboard's Map page."""
    with opened(db) as project:
        project[run].map(member=member, samples=samples, seed=seed)
