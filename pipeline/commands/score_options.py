"""The flags that say which score, and whose, a command is about."""

from typing import Annotated

import typer

from pipeline.commands.options import flag

Score = Annotated[str, typer.Option(metavar="NAME", help="The score, such as avg_energy.")]
Member = Annotated[int | None, flag("The member whose score it is, counted from 1.", None, "N")]
Members = Annotated[str | None, flag("Use only these members of the ensemble.", None, "1,3")]
