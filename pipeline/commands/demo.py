"""ood-pipeline demo"""

import sys
from typing import Annotated

import typer

from pipeline.commands import dashboard, options
from pipeline.commands.console import opened, say
from pipeline.commands.report import write_document
from store.wording import command


def demo(
    open_app: Annotated[
        bool, typer.Option("--open", help="Then open the dashboard, if this is a terminal.")
    ] = False,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Train all four methods on scikit-learn's digits and score them. It downloads nothing."""
    with opened(db) as project:
        write_document(project.demo(device=device, overwrite=overwrite))
        say(f"\nExplore it in the dashboard: {command('app')}")
    # The server takes this process's place, so that it gets Ctrl-C.
    if open_app and sys.stdin.isatty() and sys.stdout.isatty():
        dashboard.launch(db)
