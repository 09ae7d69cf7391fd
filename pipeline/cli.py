"""The `ood-pipeline` command."""

import errno
import os
import sys

import typer

from pipeline.commands import (
    audit,
    auto,
    calibrate,
    compare,
    dashboard,
    demo,
    detect,
    drift,
    expand,
    experiment,
    export,
    feature_map,
    gate,
    import_logits,
    import_scores,
    register,
    remove,
    report,
    rescore,
    runs,
    score,
    sql,
    train,
    tune,
)
from pipeline.commands.console import say
from pipeline.commands.interrupts import quiet_interrupts
from store.errors import UserError
from store.wording import Flags, speaking

cli = typer.Typer(
    help="Out-of-distribution detection for image classifiers: score, compare, calibrate, ship.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)

_MAKE, _READ, _SHIP, _KEEP = "Make runs", "Read results", "Ship a detector", "Look after the store"

cli.command("auto", rich_help_panel=_MAKE)(auto.auto)
cli.command("demo", rich_help_panel=_MAKE)(demo.demo)
cli.command("train", rich_help_panel=_MAKE)(train.train)
cli.command("register", rich_help_panel=_MAKE)(register.register)
cli.command("expand", rich_help_panel=_MAKE)(expand.expand)
cli.command("score", rich_help_panel=_MAKE)(score.score)
cli.command("experiment", rich_help_panel=_MAKE)(experiment.experiment)
cli.command("rescore", rich_help_panel=_MAKE)(rescore.rescore)
cli.command("tune", rich_help_panel=_MAKE)(tune.tune)
cli.command("import-logits", rich_help_panel=_MAKE)(import_logits.import_logits)
cli.command("import-scores", rich_help_panel=_MAKE)(import_scores.import_scores)
cli.command("report", rich_help_panel=_READ)(report.report)
cli.command("compare", rich_help_panel=_READ)(compare.compare)
cli.command("drift", rich_help_panel=_READ)(drift.drift)
cli.command("map", rich_help_panel=_READ)(feature_map.feature_map)
cli.command("app", rich_help_panel=_READ)(dashboard.app)
# A query may start with a comment, which would otherwise be taken for an option.
cli.command("sql", rich_help_panel=_READ, context_settings={"ignore_unknown_options": True})(
    sql.sql
)
cli.command("calibrate", rich_help_panel=_SHIP)(calibrate.calibrate)
cli.command("export", rich_help_panel=_SHIP)(export.export)
cli.command("detect", rich_help_panel=_SHIP)(detect.detect)
cli.command("gate", rich_help_panel=_SHIP)(gate.gate)
cli.command("audit", rich_help_panel=_READ)(audit.audit)
cli.command("runs", rich_help_panel=_KEEP)(runs.runs)
cli.command("remove", rich_help_panel=_KEEP)(remove.remove)


def main() -> None:
    """Run the command line. A mistake or a refusal by the system exits 2 without a traceback."""
    try:
        with quiet_interrupts(), speaking(Flags()):
            cli()
    except UserError as error:
        say(f"Error: {error}")
        sys.exit(2)
    except OSError as error:
        # By their text, since DuckDB and Arrow pass on only that.
        full = any(os.strerror(n) in str(error) for n in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        remedy = " Free some disk space and repeat the command: finished work is kept."
        say(f"Error: {str(error).rstrip('.')}.{remedy if full else ''}")
        sys.exit(2)
