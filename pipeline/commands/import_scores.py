"""ood-pipeline import-scores"""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.options import flag

_ROLES, _COLUMNS = "Datasets (each by its name in the files, or by its file)", "Columns"
_SET = "NAME|FILE"

Several = list[str] | None


def import_scores(
    run: options.RunName,
    files: Annotated[
        Several,
        typer.Argument(
            metavar="[NAME=]FILE",
            help="CSV, TSV or Parquet tables, OpenOOD's .npz files, or a folder of them.",
            show_default=False,
        ),
    ] = None,
    higher: Annotated[
        Several, flag("What a higher value means. Tables need it.", None, "[SCORE=]ood|id")
    ] = None,
    id: Annotated[str | None, flag("The ID test set.", _ROLES, _SET)] = None,  # noqa: A002
    calibration: Annotated[str | None, flag("Held-out ID samples.", _ROLES, _SET)] = None,
    shift: Annotated[Several, flag("Changed samples of known classes.", _ROLES, _SET)] = None,
    ood: Annotated[Several, flag("Samples of other classes: the default.", _ROLES, _SET)] = None,
    skip: Annotated[Several, flag("Leave this dataset out.", _ROLES, "NAME")] = None,
    score: Annotated[
        Several, flag("Take only these scores, and rename them.", _COLUMNS, "[NAME=]HEADING")
    ] = None,
    column: Annotated[
        Several,
        flag(
            "The column for dataset, role, is-ood, is-id, ood-if-negative, sample, source, member, "
            "label, prediction, score or value. No heading means none.",
            _COLUMNS,
            "PART=HEADING",
        ),
    ] = None,
    ignore: Annotated[Several, flag("Leave this column out.", _COLUMNS, "HEADING")] = None,
    decimal: Annotated[
        str | None, flag("The decimal mark, where cells leave it open.", _COLUMNS, "point|comma")
    ] = None,
    member: Annotated[
        str | None, flag("The member of an ensemble that these scores are of.", None, "NAME")
    ] = None,
    classes: options.Classes = None,
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Evaluate scores from elsewhere: tables, or OpenOOD's scores folder."""
    with opened(db) as project:
        project.import_scores(
            run,
            files,
            higher=higher,
            id=id,
            calibration=calibration,
            shift=shift,
            ood=ood,
            skip=skip,
            score=score,
            column=column,
            ignore=ignore,
            decimal=decimal,
            member=member,
            classes=classes,
            overwrite=overwrite,
        )
