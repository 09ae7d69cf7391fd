"""ood-pipeline import-logits"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.options import flag

_NAMED = "[NAME=]FILE"


def import_logits(
    run: options.RunName,
    id: Annotated[str | None, flag("Outputs on the ID test set.", None, "FILE")] = None,  # noqa: A002
    ood: Annotated[list[str] | None, flag("Outputs on OOD images.", None, _NAMED)] = None,
    shift: Annotated[
        list[str] | None, flag("Outputs on changed images of known classes.", None, _NAMED)
    ] = None,
    calibration: Annotated[
        str | None, flag("Outputs on held-out ID images, for thresholds.", None, "FILE")
    ] = None,
    fit: Annotated[
        str | None,
        flag("Training features and labels, to fit the feature scores on.", None, "FILE"),
    ] = None,
    classes: options.Classes = None,
    probabilities: Annotated[
        bool,
        typer.Option(
            "--probabilities", help="The files hold probabilities or their logs, not logits."
        ),
    ] = False,
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Score logits and features that were computed elsewhere.

    A dataset is an .npy file of logits shaped (samples, classes) or (members, samples, classes),
    or an .npz file with `logits` and optionally `labels`, `classes` and `features`. Any one .npz
    file can also hold the last linear layer's `weight` and `bias`.
    """
    with opened(db) as project:
        project.import_logits(
            run,
            id=id,
            ood=ood,
            shift=shift,
            calibration=calibration,
            fit=fit,
            classes=classes,
            probabilities=probabilities,
            overwrite=overwrite,
        )
