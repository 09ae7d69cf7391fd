"""`ood-pipeline app`: start the dashboard."""

import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from pipeline.commands.console import opened
from pipeline.commands.options import DEFAULT_DATABASE, Database


def app(
    db: Database = DEFAULT_DATABASE,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Default: the first free one from 8501.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(help="The address to listen on. Default: 127.0.0.1, this machine only."),
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Don't open a browser.")] = False,
) -> None:
    """Explore the store in a browser."""
    launch(db, port=port, host=host, browser=not no_browser)


def launch(
    database: Path, *, port: int | None = None, host: str | None = None, browser: bool = True
) -> NoReturn:
    """Replace this process with the dashboard's server, which frees its memory and gets Ctrl-C."""
    with opened(database) as project:
        words = project._server_command(port, host, not browser)
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, words)
