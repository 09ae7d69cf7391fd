"""ood-pipeline remove"""

from typing import Annotated

from pipeline.commands import options
from pipeline.commands.console import opened


def remove(
    run: options.RunName,
    dataset: Annotated[list[str] | None, options.flag("Only these datasets of the run.")] = None,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Delete a run with its weights and results, or some of its datasets."""
    with opened(db) as project:
        project.remove(run, dataset=dataset or None)
