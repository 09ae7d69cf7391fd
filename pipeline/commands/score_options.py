"""The flags that say which score, and whose, a command is about."""

import re
from typing import Annotated

import typer

from pipeline.commands.options import flag
from store.errors import UserError

Score = Annotated[str, typer.Option(metavar="NAME", help="The score, such as avg_energy.")]
Member = Annotated[int | None, flag("The member whose score it is, counted from 1.", None, "N")]
Members = Annotated[str | None, flag("Use only these members of the ensemble.", None, "1,3")]


def parse_members(text: str | None) -> list[int]:
    """The numbers of --members."""
    if text is None:
        return []
    if not re.fullmatch(r" *[0-9]{1,9}( *, *[0-9]{1,9})* *", text):
        raise UserError(f"--members takes numbers with commas between, such as 1,3; not {text!r}.")
    return [int(number) for number in text.split(",")]
