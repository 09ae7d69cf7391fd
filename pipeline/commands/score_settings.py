"""The flags of the scores' settings, built from the scores' declarations."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from pipeline.scores.declaration import Setting
from pipeline.scores.registry import OPTIONAL_SCORES, with_settings

PANEL = "Scores (kept with the run, and applied to all of its datasets)"

With = Annotated[
    list[str] | None,
    typer.Option(
        "--with",
        metavar="SCORE|all",
        help=f"Add an opt-in score: {', '.join(OPTIONAL_SCORES)}.",
        rich_help_panel=PANEL,
    ),
]


def with_score_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that ends in `**settings` a flag for each setting."""
    return with_settings(command, _flag)


def _flag(setting: Setting) -> Any:
    option = typer.Option(help=setting.help, rich_help_panel=PANEL, show_default=False)
    return Annotated[setting.kind | None, option]
