"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.api import base
from pipeline.commands.printing import RowFormat

DEFAULT_DATABASE = base.DEFAULT_DATABASE

Database = Annotated[Path, typer.Option("--db", envvar="OOD_DB", help="The store's DuckDB file.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda|mps", help="Where to compute.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace what the store has under this name.")
]
SkipUnreadable = Annotated[
    bool, typer.Option("--skip-unreadable", help="Leave out and record unreadable images.")
]
Compiled = Annotated[bool, typer.Option("--compile", help="Use torch.compile.")]


def flag(meaning: str, panel: str | None = None, metavar: str | None = None) -> Any:
    """An option whose default comes from the settings, not from the command line."""
    return typer.Option(help=meaning, rich_help_panel=panel, metavar=metavar, show_default=False)


_SCORES = "Scores (kept with the run, and applied to all of its datasets)"

CustomScores = Annotated[
    list[str] | None, flag("Add a score of your own.", _SCORES, "[NAME=]FILE.py:FUNCTION")
]
CustomSettings = Annotated[
    list[str] | None, flag("Set a setting of your own score.", _SCORES, "SCORE.SETTING=VALUE")
]
Classes = Annotated[
    str | None,
    flag("The class names in the outputs' order, or a file of them.", None, "A,B,C|FILE"),
]
All = Annotated[bool, typer.Option("--all", help="Print every table in full.")]
Rows = Annotated[RowFormat, typer.Option("--format", help="The output's format.")]
Spreadsheet = Annotated[
    bool, typer.Option("--spreadsheet", help="In CSV, put ' before text that reads as a formula.")
]
