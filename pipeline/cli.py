"""The `ood-pipeline` command."""

import errno
import os
import sys
from functools import cache
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from pipeline.commands.console import say
from pipeline.commands.interrupts import quiet_interrupts
from store.errors import UserError
from store.wording import Flags, speaking

_ABOUT = "Out-of-distribution detection for image classifiers: score, compare, calibrate, ship."
_MAKE, _READ, _SHIP, _KEEP = "Make runs", "Read results", "Ship a detector", "Look after the store"

# Each command's module in `pipeline.commands`, its function there, and its panel in the help.
_COMMANDS = {
    "auto": ("auto", "auto", _MAKE),
    "demo": ("demo", "demo", _MAKE),
    "train": ("train", "train", _MAKE),
    "register": ("register", "register", _MAKE),
    "expand": ("expand", "expand", _MAKE),
    "score": ("score", "score", _MAKE),
    "experiment": ("experiment", "experiment", _MAKE),
    "rescore": ("rescore", "rescore", _MAKE),
    "tune": ("tune", "tune", _MAKE),
    "import-logits": ("import_logits", "import_logits", _MAKE),
    "import-scores": ("import_scores", "import_scores", _MAKE),
    "report": ("report", "report", _READ),
    "compare": ("compare", "compare", _READ),
    "drift": ("drift", "drift", _READ),
    "map": ("feature_map", "feature_map", _READ),
    "app": ("dashboard", "app", _READ),
    "sql": ("sql", "sql", _READ),
    "calibrate": ("calibrate", "calibrate", _SHIP),
    "export": ("export", "export", _SHIP),
    "detect": ("detect", "detect", _SHIP),
    "gate": ("gate", "gate", _SHIP),
    "audit": ("audit", "audit", _READ),
    "runs": ("runs", "runs", _KEEP),
    "remove": ("remove", "remove", _KEEP),
}

# A query may start with a comment, which would otherwise be taken for an option.
_CONTEXT_SETTINGS = {"sql": {"ignore_unknown_options": True}}

cli: typer.Typer
"""Every command. It is built on first use, since a command that runs needs none of the others."""


def __getattr__(name: str) -> typer.Typer:
    if name != "cli":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _application(*_COMMANDS)


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types_on_switches(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types_on_switches(super().get_params(ctx))


def _without_types_on_switches(parameters: list[Any]) -> list[Any]:
    """Typer's help shows `<bool>` beside a switch that has no metavar, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


@cache
def _application(*names: str) -> typer.Typer:
    application = typer.Typer(
        callback=lambda: None,  # without one, a lone command would lose its name
        cls=_Group,
        help=_ABOUT,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
    )
    for name in names:
        module, function, panel = _COMMANDS[name]
        add = application.command(
            name, cls=_Command, rich_help_panel=panel, context_settings=_CONTEXT_SETTINGS.get(name)
        )
        add(getattr(import_module(f"pipeline.commands.{module}"), function))
    return application


def main() -> None:
    """Run the command line. A mistake or a refusal by the system exits 2 without a traceback."""
    named = [word for word in sys.argv[1:2] if word in _COMMANDS]
    try:
        with quiet_interrupts(), speaking(Flags()):
            _application(*(named or _COMMANDS))()
    except UserError as error:
        say(f"Error: {error}")
        sys.exit(2)
    except OSError as error:
        # By their text, since DuckDB and Arrow pass on only that.
        full = any(os.strerror(n) in str(error) for n in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        remedy = " Free some disk space and repeat the command: finished work is kept."
        say(f"Error: {str(error).rstrip('.')}.{remedy if full else ''}")
        sys.exit(2)
