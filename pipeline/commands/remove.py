"""ood-pipeline remove"""

from typing import Annotated

from pipeline.commands import options
from pipeline.commands.console import Console
from store.errors import listed


def remove(
    run: options.RunName,
    dataset: Annotated[list[str] | None, options.flag("Only these datasets of the run.")] = None,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Delete a run with its weights and results, or some of its datasets."""
    from pipeline.runs import remove_datasets, remove_run
    from store.db.files import Files

    console = Console()
    if dataset:
        remove_datasets(Files(db), run, dataset, console)
        console.note(f"Removed {listed(dataset)} from the run {run!r}.")
    else:
        remove_run(Files(db), run, console)
        console.note(f"Removed the run {run!r}.")
