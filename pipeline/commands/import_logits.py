"""ood-pipeline import-logits"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import Console
from pipeline.commands.options import flag
from pipeline.commands.score import report_changes

_NAMED = "[NAME=]FILE"


def import_logits(
    run: options.RunName,
    inliers: Annotated[
        str | None, typer.Option("--id", metavar="FILE", help="Of the in-distribution test set.")
    ] = None,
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
    from pipeline.data.tables.class_names import class_names_of
    from pipeline.imports import logits
    from pipeline.imports.logit_files import find_file
    from pipeline.scoring.requests import parse_requests
    from store.db.files import Files

    requests = parse_requests(
        {"id": [inliers], "calibration": [calibration], "ood": ood or [], "shift": shift or []},
        find_file,
        lambda path: path.stem,
    )
    names, console = class_names_of(classes) if classes else None, Console()
    changed = logits.import_logits(
        run, requests, Files(db), console, names, probabilities, overwrite
    )
    report_changes(run, changed, console)
