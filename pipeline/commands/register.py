"""ood-pipeline register"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.options import flag

_EACH = "For all members, or once for each"


def register(
    run: options.RunName,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARCH[=CHECKPOINT]",
            help="A member. Repeat it for an ensemble. Without it, an existing run gets the "
            "size, mean and std that it lacks.",
        ),
    ] = None,
    classes: options.Classes = None,
    size: Annotated[list[str] | None, flag("The input size in pixels.", _EACH, "SIDE|HxW")] = None,
    resize: Annotated[
        list[str] | None, flag("The short side before the crop.", _EACH, "SIDE|HxW")
    ] = None,
    mean: Annotated[
        list[str] | None, flag("Normalisation mean, of pixels from 0 to 1.", _EACH, "R,G,B")
    ] = None,
    std: Annotated[
        list[str] | None, flag("Normalisation std, of pixels from 0 to 1.", _EACH, "R,G,B")
    ] = None,
    interpolation: Annotated[
        list[str] | None, flag("bilinear, bicubic, lanczos or nearest.", _EACH)
    ] = None,
    squash: Annotated[
        bool, typer.Option("--squash", help="Resize both sides, instead of keeping the shape.")
    ] = False,
    outputs: Annotated[
        list[str] | None, flag("The outputs that count, from 0.", _EACH, "0-199")
    ] = None,
    head: Annotated[
        list[str] | None, flag("The layer whose input is the features.", _EACH, "NAME")
    ] = None,
    logits: Annotated[
        list[str] | None, flag("Which of several outputs is the logits.", _EACH, "KEY")
    ] = None,
    weights: Annotated[
        list[str] | None, flag("Which weights of a checkpoint, such as ema.", _EACH, "KEY")
    ] = None,
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Make a run of your own checkpoints, or of pretrained networks."""
    with opened(db) as project:
        project.register(
            run,
            model or None,
            classes=classes or None,
            size=list(size) if size else None,
            resize=list(resize) if resize else None,
            mean=mean or None,
            std=std or None,
            interpolation=interpolation or None,
            squash=squash,
            outputs=outputs or None,
            head=head or None,
            logits=logits or None,
            weights=weights or None,
            overwrite=overwrite,
        )
