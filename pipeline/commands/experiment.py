"""ood-pipeline experiment"""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import Console
from pipeline.commands.options import flag
from pipeline.commands.report import print_report


def experiment(
    file: Annotated[
        str, typer.Argument(metavar="FILE.toml|NAME", help="Your file, or a shipped one's name.")
    ],
    data_root: Annotated[Path | None, flag("Where its relative paths start.")] = None,
    seed: Annotated[list[int] | None, flag("Run these seeds instead of the file's.")] = None,
    skip_unreadable: options.SkipUnreadable = False,
    compiled: options.Compiled = False,
    device: options.Device = "auto",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the runs whose settings have changed.")
    ] = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Train and score methods × seeds × datasets, and compare them. Run it again to resume."""
    from pipeline.device import choose_device
    from pipeline.experiments.definition import find_definition, read_definition
    from pipeline.experiments.job import run_experiment
    from pipeline.ranks import join_world
    from pipeline.scoring.forward import Compute
    from store.analysis.experiments import summarise_experiment
    from store.db.files import Files
    from store.db.reader import Store

    definition = read_definition(find_definition(file), data_root, seed)
    compute = Compute(choose_device(device), compiled=compiled)
    with join_world() as world:
        run_experiment(definition, Files(db), compute, world, Console(), overwrite, skip_unreadable)
    if world.first:
        with Store.open(db) as store:
            print_report([], [summarise_experiment(store, definition.name)])
