"""The `ood-pipeline` command. `pipeline.commands.handlers` lists its subcommands."""

import errno
import os
import sys
from functools import cache

import typer

from pipeline.api.progress import say
from pipeline.commands.builder import application
from pipeline.commands.handlers import COMMANDS
from pipeline.commands.interrupts import quiet_interrupts
from store.errors import UserError
from store.wording import Flags, use_wording

cli: typer.Typer
"""The application with all commands. It is built on first use: `main` mostly needs only one."""


def __getattr__(name: str) -> typer.Typer:
    if name != "cli":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _application(*COMMANDS)


@cache
def _application(*names: str) -> typer.Typer:
    return application(*(COMMANDS[name] for name in names))


def _application_for(words: list[str]) -> typer.Typer:
    """Build only what a command line needs, since building every flag slows start-up."""
    if words in ([], ["--help"]):
        return application(*COMMANDS.values(), with_flags=False)
    return _application(words[0]) if words[0] in COMMANDS else _application(*COMMANDS)


def main() -> None:
    """Run the command line. A user's mistake or an OS error exits with 2, without a traceback."""
    try:
        with quiet_interrupts(), use_wording(Flags()):
            _application_for(sys.argv[1:])()
    except UserError as error:
        say(f"Error: {error}")
        sys.exit(2)
    except OSError as error:
        # Match the text, since DuckDB and Arrow pass on no errno.
        full = any(os.strerror(n) in str(error) for n in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        remedy = " Free some disk space and repeat the command: finished work is kept."
        say(f"Error: {str(error).rstrip('.')}.{remedy if full else ''}")
        sys.exit(2)
