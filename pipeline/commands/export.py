"""ood-pipeline export"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options, score_options
from pipeline.commands.console import Console


def export(
    run: options.RunName,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The bundle's new folder.")],
    score: score_options.Score,
    member: score_options.Member = None,
    members: score_options.Members = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write the program as ONNX.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a bundle in that folder.")
    ] = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Write a calibrated score and its networks as a bundle that runs without the store."""
    from pipeline.bundles.export import ExportJob, export_run
    from store.db.files import Files

    console, subset = Console(), score_options.parse_members(members)
    job = ExportJob(run, folder.expanduser(), score, member, subset, onnx, overwrite)
    manifest = export_run(job, Files(db), console)
    for warning in manifest.warnings:
        console.warn(warning)
    if manifest.threshold != manifest.guarantee.threshold:
        console.note(
            f"Several calibration scores tie at the threshold, so the bundle flags from "
            f"{manifest.threshold!r}, clear of rounding."
        )
    if manifest.checks[0].against != "images":
        console.warn(
            f"The images of {manifest.guarantee.dataset!r} are gone or changed, so the bundle "
            "was checked without them."
        )
    for check in manifest.checks:
        console.note(f"Checked {check.file}: scores agree to {check.largest_difference:.1e}.")
    command = shlex.join(["ood-pipeline", "detect", str(folder), "SOURCE"])
    console.note(f"Wrote the bundle. Next: {command}")
