"""ood-pipeline demo"""

import shlex
import sys
from typing import Annotated

import typer

from pipeline.commands import dashboard, options
from pipeline.commands.console import Console
from pipeline.commands.report import print_report


def demo(
    open_app: Annotated[
        bool, typer.Option("--open", help="Then open the dashboard, if this is a terminal.")
    ] = False,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Train all four methods on scikit-learn's digits and score them. It downloads nothing."""
    from pipeline.device import choose_device
    from pipeline.experiments.definition import SHIPPED, read_definition
    from pipeline.experiments.job import run_experiment
    from pipeline.ranks import World
    from pipeline.scoring.forward import Compute
    from store.analysis.experiments import summarise_experiment
    from store.analysis.summary import summarise
    from store.db.files import Files
    from store.db.reader import Store

    definition, console = read_definition(SHIPPED / "demo.toml", None), Console()
    run_experiment(
        definition, Files(db), Compute(choose_device(device)), World(), console, overwrite
    )
    with Store.open(db) as store:
        print_report([summarise(store, definition.repeats[0].run)], [], metrics=["auroc"])
        sys.stdout.write("\n")
        methods = summarise_experiment(store, definition.name)
        print_report([], [methods], metrics=["fpr95_ood_pos"])
    console.note(f"\nExplore it in the dashboard: ood-pipeline app --db {shlex.quote(str(db))}")
    if open_app and sys.stdin.isatty() and sys.stdout.isatty():
        dashboard.launch(db)
