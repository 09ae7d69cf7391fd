"""`ood-pipeline app`: start the dashboard."""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from pipeline.commands.options import DEFAULT_DATABASE, Database
from store.errors import UserError

# By location, since a search by name could find the user's own app.py.
SCRIPT = Path(__file__).resolve().parents[2] / "app" / "main.py"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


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
    from store.db.reader import Store

    database = database.expanduser().absolute()
    if database.exists():
        Store.open(database).close()
    if port is not None or host is not None:
        _check_address(host or _LOOPBACK[0], port or 0)
    if host not in (None, *_LOOPBACK):
        typer.echo(
            f"The dashboard has no login: whoever can reach {host} can read the whole store.",
            err=True,
        )
    # -P keeps the working directory, and any app.py or store.py in it, off the import path.
    command = [sys.executable, "-P", "-m", "streamlit", "run", os.fspath(SCRIPT)]
    options = {"port": port, "address": host, "headless": None if browser else "true"}
    command += [f"--server.{name}={value}" for name, value in options.items() if value is not None]
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [*command, "--", f"--db={database}"])


def _check_address(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}: {error.strerror}. Give another --port or --host."
        ) from error
