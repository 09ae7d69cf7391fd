"""ood-pipeline experiment"""

import os
from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import opened
from pipeline.commands.options import flag
from pipeline.commands.report import write_document


def experiment(
    file: Annotated[
        str, typer.Argument(metavar="FILE.toml|NAME", help="Your file, or a shipped one's name.")
    ],
    data_root: Annotated[Path | None, flag("Where its relative paths start.")] = None,
    seed: Annotated[list[int] | None, flag("Run these seeds instead of the file's.")] = None,
    skip_unreadable: options.SkipUnreadable = False,
    compiled: options.Compiled = False,
    device: options.Device = "auto",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the runs whose settings have changed.")
    ] = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Train and score methods × seeds × datasets, and compare them. Run it again to resume."""
    with opened(db) as project:
        report = project.experiment(
            file,
            data_root=data_root,
            seed=seed or None,
            skip_unreadable=skip_unreadable,
            compile=compiled,
            device=device,
            overwrite=overwrite,
        )
        if os.environ.get("RANK", "0") == "0":
            write_document(report)
