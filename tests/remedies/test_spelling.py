"""Every command that a message can print names a real command and real options."""

import ast

import typer

from pipeline.cli import cli
from store.wording import Flags
from tests.app.server import ROOT


def printed_commands():
    """Yield the place, name and keywords of each `command("name", ...)` in the source."""
    for package in ("app", "pipeline", "store"):
        for path in sorted((ROOT / package).rglob("*.py")):
            for call in ast.walk(ast.parse(path.read_text())):
                match call:
                    case ast.Call(ast.Name("command"), [ast.Constant(name), *_], keywords):
                        place = f"{path.relative_to(ROOT)}:{call.lineno}"
                        yield place, name, [each.arg for each in keywords if each.arg]


def test_the_command_line_accepts_their_names_and_options():
    commands = typer.main.get_command(cli).commands
    found, unknown = list(printed_commands()), []
    for place, name, keywords in found:
        parameters = commands[name.replace("_", "-")].params
        accepted = {flag for each in parameters for flag in each.opts}
        flags = {Flags().option(keyword, None) for keyword in keywords}
        unknown += [f"{place}: {name} {flag}" for flag in flags - accepted]
    assert found
    assert unknown == []
