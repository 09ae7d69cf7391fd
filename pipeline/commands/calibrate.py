"""ood-pipeline calibrate"""

import json
import sys
from enum import StrEnum
from typing import Annotated

import typer

from pipeline.commands import options, score_options
from pipeline.commands.console import opened
from pipeline.commands.options import flag
from pipeline.commands.printing import write_sections


class CalibrationFormat(StrEnum):
    """How to print a calibration."""

    table = "table"
    json = "json"


def calibrate(
    run: options.RunName,
    score: score_options.Score,
    false_alarm: Annotated[
        float, typer.Option(help="The most of ID that may be flagged, as a fraction.")
    ] = 0.05,
    confidence: Annotated[float, typer.Option(help="The chance that this bound holds.")] = 0.95,
    member: score_options.Member = None,
    members: score_options.Members = None,
    split: Annotated[
        str | None, flag("Calibrate on this much of id, and test on the rest.", None, "N|P%")
    ] = None,
    seed: Annotated[int | None, flag("The seed of --split. Default 0.")] = None,
    per_class: Annotated[
        bool, typer.Option("--per-class", help="Set a threshold for each predicted class.")
    ] = False,
    form: Annotated[
        CalibrationFormat, typer.Option("--format", help="The output's format.")
    ] = CalibrationFormat.table,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Save a threshold with a guaranteed bound on false alarms, and show what it flags."""
    from pipeline.reports import calibration

    with opened(db) as project:
        result = project[run].calibrate(
            score,
            false_alarm=false_alarm,
            confidence=confidence,
            member=member,
            members=members,
            split=split,
            seed=seed,
            per_class=per_class,
        )
    if form is CalibrationFormat.json:
        sys.stdout.write(json.dumps(result.to_dict(), indent=1) + "\n")
    else:
        write_sections([calibration.section(run, result._calibration)])
