"""ood-pipeline score"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.commands import options
from pipeline.commands.console import Console
from pipeline.commands.options import flag
from store.errors import UserError, listed

if TYPE_CHECKING:
    from pipeline.data.spec import SourceSpec
    from pipeline.scoring.requests import Request

_NAMED, _SPEED = "[NAME=]SOURCE", "Speed"


def score(
    context: typer.Context,
    run: options.RunName,
    inliers: Annotated[
        str | None, typer.Option("--id", metavar="SOURCE", help="The in-distribution test images.")
    ] = None,
    ood: Annotated[list[str] | None, flag("Images of other classes.", None, _NAMED)] = None,
    shift: Annotated[
        list[str] | None, flag("Changed images of known classes, to be accepted.", None, _NAMED)
    ] = None,
    calibration: Annotated[
        str | None, flag("Held-out ID images, for `calibrate`.", None, "SOURCE")
    ] = None,
    fit: Annotated[
        str | None, flag("The training images; a trained run knows them.", None, "SOURCE")
    ] = None,
    no_fit: Annotated[
        bool, typer.Option("--no-fit", help="Leave out the feature scores, and their fitting.")
    ] = False,
    benchmark: Annotated[
        str | None, flag("Score all of a benchmark's sets that are present.", None, "NAME|TOML")
    ] = None,
    data_root: Annotated[Path, typer.Option(help="The benchmark's data folder.")] = Path(),
    skip_unreadable: options.SkipUnreadable = False,
    ignore_labels: Annotated[
        bool, typer.Option("--ignore-labels", help="Treat these sources as unlabelled.")
    ] = False,
    temperature: options.Temperature = None,
    knn_k: options.KnnK = None,
    bank_size: options.BankSize = None,
    vim_dimension: options.VimDimension = None,
    react_percentile: options.ReactPercentile = None,
    scale_percentile: options.ScalePercentile = None,
    nci_alpha: options.NciAlpha = None,
    custom_score: options.CustomScores = None,
    precision: Annotated[str | None, flag("float32 (default) or bfloat16.", _SPEED)] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: to suit the device.", rich_help_panel=_SPEED)
    ] = None,
    compiled: options.Compiled = False,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    db: options.Database = options.DEFAULT_DATABASE,
) -> None:
    """Score images with every member. Run it again to add datasets, or to resume."""
    from pipeline.data.spec import parse_source
    from pipeline.device import choose_device
    from pipeline.ranks import join_world
    from pipeline.scores.settings import ScoreSettings
    from pipeline.scoring.forward import Compute
    from pipeline.scoring.job import score_run
    from pipeline.scoring.plan import ScoreJob
    from pipeline.scoring.requests import Changes, parse_requests
    from store.db.files import Files

    console = Console()
    if no_fit and fit:
        raise UserError("--fit and --no-fit contradict each other. Give one.")
    requests = parse_requests(
        {"id": [inliers], "calibration": [calibration], "ood": ood or [], "shift": shift or []},
        parse_source,
        lambda spec: spec.name,
    )
    fit_spec = parse_source(fit) if fit else None
    if benchmark:
        found, their_fit = _of_benchmark(benchmark, data_root, console)
        own = {request.name for request in requests}
        requests += [request for request in found if request.name not in own]
        fit_spec = fit_spec or (None if no_fit else their_fit)
    settings = ScoreSettings.among(context.params | {"fit": None})
    if no_fit or fit_spec:
        settings["use_fit"] = not no_fit
    job = ScoreJob(
        run,
        requests,
        Compute(choose_device(device), batch_size, compiled),
        fit_spec,
        Changes(settings, custom_score or ()),
        overwrite,
        skip_unreadable,
        ignore_labels,
    )
    with join_world() as world:
        changed = score_run(job, Files(db), world, console)
    report_changes(run, changed, console)


def report_changes(run: str, changed: list[str], console: Console) -> None:
    """Say which datasets were published, and what to do next."""
    if changed:
        console.note(f"Stored {listed(changed, 12)} in {run!r}. Next: ood-pipeline report, or app")
    else:
        console.note(f"The run {run!r} is up to date.")


def _of_benchmark(
    name: str, folder: Path, console: Console
) -> "tuple[list[Request[SourceSpec]], SourceSpec | None]":
    from pipeline.data.benchmarks import find_suite
    from pipeline.scoring.requests import Request

    suite = find_suite(name, folder)
    for missing in suite.missing:
        console.warn(str(missing))
    datasets = [Request(e.name, e.role, e.spec) for e in suite.present if e.role != "fit"]
    if not datasets:
        raise UserError(f"{folder.resolve()} has none of the sets of {name}. Give --data-root.")
    return datasets, next((each.spec for each in suite.present if each.role == "fit"), None)
