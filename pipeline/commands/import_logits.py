"""ood-pipeline import-logits"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.options import flag

_NAMED = "[NAME=]FILE"


def import_logits(
    run: options.RunName,
    id: Annotated[str | None, flag("Of the ID test set.", None, "FILE")] = None,  # noqa: A002
    ood: Annotated[list[str] | None, flag("Of images of other classes.", None, _NAMED)] = None,
    shift: Annotated[
        list[str] | None, flag("Of changed images of known classes.", None, _NAMED)
    ] = None,
    calibration: Annotated[str | None, flag("Of held-out ID images.", None, "FILE")] = None,
    classes: options.Classes = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="The rows are probabilities, or their logs.")
    ] = False,
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Score logits from elsewhere: .npy or .npz files shaped (members, samples, classes)."""
    with opened(db) as project:
        project.import_logits(
            run,
            id=id,
            ood=ood,
            shift=shift,
            calibration=calibration,
            classes=classes,
            probabilities=probabilities,
            overwrite=overwrite,
        )
