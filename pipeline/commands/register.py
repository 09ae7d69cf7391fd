"""ood-pipeline register"""

from typing import Annotated, Any

import typer

from pipeline.commands import options
from pipeline.commands.console import Console
from pipeline.commands.options import flag
from store.errors import UserError, counted

_EACH = "For all members, or once for each"


def register(
    run: options.RunName,
    model: Annotated[
        list[str],
        typer.Option(metavar="ARCH[=CHECKPOINT]", help="A member. Repeat it for an ensemble."),
    ],
    classes: options.Classes = None,
    size: Annotated[list[int] | None, flag("The input size in pixels.", _EACH)] = None,
    resize: Annotated[list[int] | None, flag("The short side before the crop.", _EACH)] = None,
    mean: Annotated[list[str] | None, flag("Of pixels from 0 to 1.", _EACH, "R,G,B")] = None,
    std: Annotated[list[str] | None, flag("Of pixels from 0 to 1.", _EACH, "R,G,B")] = None,
    interpolation: Annotated[
        list[str] | None, flag("bilinear, bicubic, lanczos or nearest.", _EACH)
    ] = None,
    squash: Annotated[
        bool, typer.Option("--squash", help="Resize to a square instead of keeping the shape.")
    ] = False,
    outputs: Annotated[
        list[str] | None, flag("The outputs that count, from 0.", _EACH, "0-199")
    ] = None,
    head: Annotated[
        list[str] | None, flag("The linear layer whose input is the features.", _EACH, "NAME")
    ] = None,
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Make a run of your own checkpoints, or of pretrained networks."""
    from pipeline.data.classes import parse_class_names
    from pipeline.models.registration import Model, parse_outputs, register_run
    from pipeline.settings import given
    from store.db.files import Files

    def of(index: int, name: str, values: list[Any] | None) -> Any:
        if values and len(values) not in (1, len(model)):
            raise UserError(f"Give --{name} once, or once for each of the {len(model)} members.")
        return values[index % len(values)] if values else None

    steps: dict[str, list[Any] | None] = {"size": size, "resize": resize, "mean": mean, "std": std}
    steps |= {"interpolation": interpolation, "squash": [True] if squash else None}
    models = [
        Model(
            text,
            given(**{name: of(index, name, values) for name, values in steps.items()}),
            of(index, "head", head),
            parse_outputs(of(index, "outputs", outputs)) if outputs else None,
        )
        for index, text in enumerate(model)
    ]
    console = Console()
    names = parse_class_names(classes) if classes else None
    made = register_run(run, models, names, Files(db), console, overwrite)
    console.note(
        f"The run {run!r} has {counted(len(made.members), 'member')} and "
        f"{len(made.class_names)} classes. "
        "Next: ood-pipeline score RUN --id SOURCE --ood SOURCE"
    )
