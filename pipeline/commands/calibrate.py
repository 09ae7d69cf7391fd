"""ood-pipeline calibrate"""

import json
import sys
from enum import StrEnum
from typing import Annotated

import typer

from pipeline.commands import options, score_options
from pipeline.commands.console import Console
from pipeline.commands.options import flag
from store.errors import UserError


class Format(StrEnum):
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
    form: Annotated[Format, typer.Option("--format", help="The output's format.")] = Format.table,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Save a threshold with a guaranteed bound on false alarms, and show what it flags."""
    from pipeline.calibration import CalibrationJob, calibrate_run
    from pipeline.reports import calibration, terminal
    from store.db.files import Files
    from store.stats.guarantee import Promise

    if seed is not None and (split is None or not 0 <= seed < 1 << 63):
        raise UserError("--seed is a whole number from 0, and goes with --split.")
    console, promise = Console(), Promise(false_alarm, confidence)
    subset = score_options.parse_members(members)
    job = CalibrationJob(run, score, promise, member, subset, split, seed or 0)
    found = calibrate_run(job, Files(db), console)
    if form is Format.json:
        sys.stdout.write(json.dumps(calibration.record(run, found), indent=1) + "\n")
    else:
        sys.stdout.write(terminal.render([calibration.section(run, found)]))
    for warning in found.warnings:
        console.warn(warning)
