"""The arguments of each command that is a method of `Project`.

Each field is a flag, a keyword and their help: see `pipeline.flags`. Most fields of `train` are
in `pipeline.training.hyperparameters`.
"""
# ruff: noqa: A002

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pipeline.api.arguments import Names, Numbers, PathLike, request_class
from pipeline.api.run import Run, Runs
from pipeline.api.run_requests import (
    BatchSize,
    CompareRequest,
    Compile,
    Confidence,
    Device,
    FalseAlarm,
    ReportRequest,
    SkipUnreadable,
)
from pipeline.flags import Argument, Flag
from pipeline.runtime.limits import SERVER_HELP, SERVER_HOST, SERVER_PORT, ServerLimits
from pipeline.training.hyperparameters import IMAGES, OPTIMISER, OUTLIERS, Hyperparameters

if TYPE_CHECKING:
    from torch import nn

Size = int | str | tuple[int, int]
Channels = float | str | Sequence[float]
Outputs = str | Sequence[int]

_BACKBONE_PANEL = "Backbone"
_MEMBERS_PANEL = "For all members, or once for each"
_DATASETS_PANEL = "Datasets (each by its name in the files, or by its file)"
_COLUMNS_PANEL = "Columns"
_IMAGE_OBJECTS = "A SOURCE, `(images, labels)`, a `Dataset` or a `DataLoader`."
_PAIR = "A tuple is (height, width)."

RunName = Annotated[str, Argument("Name of the run.", metavar="RUN")]
ClassNames = Annotated[
    PathLike | Iterable[str] | None,
    Flag("Class names in the order of the outputs, or a file of them.", metavar="A,B,C|FILE"),
]


@request_class
class AutoRequest:
    """Arguments of `Project.auto`."""

    run: RunName
    _: KW_ONLY
    data: Annotated[
        Any,
        Flag(
            "In-distribution images: a folder per class, or normal images with no classes.",
            python=_IMAGE_OBJECTS,
            metavar="SOURCE",
        ),
    ]
    outliers: Annotated[
        Any,
        Flag(
            "Confirmed OOD images, for the detector to learn from.",
            python="One dataset, or a list.",
            metavar="SOURCE",
            cli=list[str],
        ),
    ] = None
    inliers: Annotated[
        Any,
        Flag(
            "Confirmed normal images, such as false alarms, with or without labels. They only "
            "train: they never calibrate or test.",
            python="One dataset, or a list.",
            metavar="SOURCE",
            cli=list[str],
        ),
    ] = None
    export: Annotated[
        PathLike | None, Flag("Export the detector to this new folder.", metavar="FOLDER", cli=Path)
    ] = None
    false_alarm: FalseAlarm = 0.05
    confidence: Confidence = 0.95
    seed: Annotated[int, Flag("Random seed of the split and the heads.")] = 0
    arch: Annotated[
        "str | nn.Module | None",
        Flag(
            "Pretrained backbone. Default: the stored run's, else `hf:facebook/dinov2-small`.",
            python="An ARCH with published weights, or a module.",
            metavar="ARCH",
            panel=_BACKBONE_PANEL,
        ),
    ] = None
    size: Annotated[
        Size | None,
        Flag(
            "Input size in pixels, such as 448 for small defects. Default: the backbone's.",
            metavar="N|HxW",
            panel=_BACKBONE_PANEL,
        ),
    ] = None
    mean: Annotated[
        Channels | None,
        Flag(
            "Normalisation mean, for pixels from 0 to 1. Default: the backbone's.",
            metavar="R,G,B",
            panel=_BACKBONE_PANEL,
        ),
    ] = None
    std: Annotated[
        Channels | None,
        Flag(
            "Normalisation standard deviation. Default: the backbone's.",
            metavar="R,G,B",
            panel=_BACKBONE_PANEL,
        ),
    ] = None
    precision: Annotated[
        str | None,
        Flag(
            "Precision of the backbone: `float32`, `bfloat16`, or `int8` for transformers on the "
            "CPU. Default: the stored run's, else `float32`.",
            panel=_BACKBONE_PANEL,
        ),
    ] = None
    skip_unreadable: SkipUnreadable = False
    device: Device = "auto"
    overwrite: Annotated[
        bool,
        Flag(
            "Replace the bundle. Also replace a run of this name that has other images or "
            "settings, with all its datasets and thresholds."
        ),
    ] = False


@request_class
class DemoRequest:
    """Arguments of `Project.demo`."""

    _: KW_ONLY
    open: Annotated[
        bool, Flag("Open the dashboard afterwards. The command does so only in a terminal.")
    ] = False
    device: Device = "auto"
    overwrite: Annotated[bool, Flag("Replace demo runs that have other settings.")] = False


@request_class
class _TrainInputs:
    """Training settings that accept several forms. `TrainSettings` has their stored form."""

    _: KW_ONLY
    data: Annotated[
        Any,
        Flag(
            "Labelled training images.",
            python=f"{_IMAGE_OBJECTS} Float tensors from the last two are not preprocessed.",
            metavar="SOURCE",
        ),
    ] = None
    arch: Annotated[
        "str | nn.Module | Callable[..., nn.Module] | None",
        Flag(
            "Architecture: `cnn` (default), `wrn-DEPTH-WIDTH`, `resnet18-32`, a torchvision name, "
            "`timm:NAME`, `hf:NAME` or `FILE.py:FUNCTION`.",
            python="Or a function that returns a new network, or a module, whose weights every "
            "member starts from.",
        ),
    ] = None
    init: Annotated[
        str | Run | None, Flag("Start from the weights of this run of the store.", metavar="RUN")
    ] = None
    validation: Annotated[
        Any,
        Flag(
            "Labelled images on which to record the accuracy after each epoch.",
            python="Given like `data`.",
            metavar="SOURCE",
        ),
    ] = None
    size: Annotated[
        Size | None,
        Flag("Input size of the network in pixels.", python=_PAIR, metavar="N|HxW", panel=IMAGES),
    ] = None
    resize: Annotated[
        Size | None,
        Flag("Length of the short side before the centre crop.", metavar="N|HxW", panel=IMAGES),
    ] = None
    mean: Annotated[
        Channels | None,
        Flag(
            "Normalisation mean, for pixels from 0 to 1. Default: that of the data, or of the "
            "pretrained weights.",
            metavar="R,G,B",
            panel=IMAGES,
        ),
    ] = None
    std: Annotated[
        Channels | None,
        Flag(
            "Normalisation standard deviation. Default: that of the data, or of the pretrained "
            "weights.",
            metavar="R,G,B",
            panel=IMAGES,
        ),
    ] = None
    milestones: Annotated[
        Iterable[int] | str | None,
        Flag(
            "Epochs after which the learning rate is divided by 10.",
            metavar="30,60",
            panel=OPTIMISER,
        ),
    ] = None
    outliers: Annotated[
        Any,
        Flag(
            "Training outliers for `oe` and `bayes-oe`: images of other classes.",
            python="Given like `data`.",
            metavar="SOURCE",
            panel=OUTLIERS,
        ),
    ] = None


@request_class
class TrainRequest(Hyperparameters, _TrainInputs):
    """Arguments of `Project.train`. A setting that was not given is None."""

    run: RunName
    _: KW_ONLY
    preset: Annotated[str | None, Flag("Use a paper's settings, such as `paper1-resnet50`.")] = None
    config: Annotated[
        PathLike | Mapping[str, Any] | None,
        Flag(
            "TOML file of settings. Those given directly override it.",
            python="Or a dict.",
            metavar="TOML",
            cli=Path,
        ),
    ] = None
    skip_unreadable: SkipUnreadable = False
    cache_decoded: Annotated[
        bool,
        Flag(
            "With `resized-crop`, decode each image once and cache it on disk.",
            panel=IMAGES,
            negatable=True,
        ),
    ] = False
    compile: Compile = False
    device: Device = "auto"
    overwrite: Annotated[bool, Flag("Replace a run of this name that has other settings.")] = False


def _per_member(text: str, metavar: str | None = None, python: str = "") -> Flag:
    return Flag(text, python=python, metavar=metavar, panel=_MEMBERS_PANEL, cli=list[str])


@request_class
class RegisterRequest:
    """Arguments of `Project.register`."""

    run: RunName
    model: Annotated[
        "str | nn.Module | Sequence[str | nn.Module] | None",
        Flag(
            "A network; give several for an ensemble. Without any, an existing run gets the size, "
            "mean and std that it lacks, and keeps its results.",
            python="An `nn.Module` or a string `ARCH[=CHECKPOINT]`, or a list of them.",
            metavar="ARCH[=CHECKPOINT]",
            cli=list[str],
        ),
    ] = None
    _: KW_ONLY
    classes: ClassNames = None
    size: Annotated[
        Size | list[Size] | None, _per_member("Input size in pixels.", "SIDE|HxW", _PAIR)
    ] = None
    resize: Annotated[
        Size | list[Size] | None,
        _per_member(
            "Length of the short side before the centre crop. Default: `size`.", "SIDE|HxW"
        ),
    ] = None
    mean: Annotated[
        Channels | Sequence[Channels] | None,
        _per_member("Normalisation mean, for pixels from 0 to 1: one number or three.", "R,G,B"),
    ] = None
    std: Annotated[
        Channels | Sequence[Channels] | None,
        _per_member("Normalisation standard deviation: one number or three.", "R,G,B"),
    ] = None
    interpolation: Annotated[
        str | Sequence[str] | None,
        _per_member("Resizing filter: `bilinear`, `bicubic`, `lanczos` or `nearest`."),
    ] = None
    squash: Annotated[bool, Flag("Resize both sides, instead of keeping the aspect ratio.")] = False
    outputs: Annotated[
        Outputs | Sequence[Outputs] | None,
        _per_member(
            "Use only these outputs, counted from 0.", "0-199", 'Such as `range(200)` or `"0-199"`.'
        ),
    ] = None
    head: Annotated[
        str | Sequence[str | None] | None,
        _per_member(
            "Layer whose input is the features, or `none` to use the features alone, with no "
            "classes. Default: the layer that gives the logits.",
            "NAME",
        ),
    ] = None
    logits: Annotated[
        str | int | Sequence[str | int | None] | None,
        _per_member("Key or position of the logits, if the network has several outputs.", "KEY"),
    ] = None
    weights: Annotated[
        str | Sequence[str | None] | None,
        _per_member("Which set of weights to load from the checkpoint, such as `ema`.", "KEY"),
    ] = None
    overwrite: Annotated[bool, Flag("Replace a different run of this name, and its results.")] = (
        False
    )


@request_class
class ExperimentRequest:
    """Arguments of `Project.experiment`."""

    file: Annotated[
        PathLike,
        Argument(
            "Your TOML file, or the name of a built-in one, such as `small`.",
            metavar="FILE.toml|NAME",
        ),
    ]
    _: KW_ONLY
    data_root: Annotated[
        PathLike | None,
        Flag(
            "Base folder of the file's relative paths. Default: the file's folder, or the working "
            "directory for a built-in file.",
            cli=Path,
        ),
    ] = None
    seed: Annotated[Numbers, Flag("Run these seeds instead of the file's.", cli=list[int])] = None
    skip_unreadable: SkipUnreadable = False
    compile: Compile = False
    device: Device = "auto"
    overwrite: Annotated[bool, Flag("Replace the runs whose settings have changed.")] = False


@request_class
class ImportLogitsRequest:
    """Arguments of `Project.import_logits`."""

    run: RunName
    _: KW_ONLY
    id: Annotated[Any, Flag("Outputs on the in-distribution (ID) test set.", metavar="FILE")] = None
    ood: Annotated[
        Any,
        Flag(
            "Outputs on OOD images.",
            python="One dataset, a dict by name, or a list of files.",
            metavar="[NAME=]FILE",
            cli=list[str],
        ),
    ] = None
    shift: Annotated[
        Any,
        Flag(
            "Outputs on images of known classes under covariate shift.",
            python="Given like `ood`.",
            metavar="[NAME=]FILE",
            cli=list[str],
        ),
    ] = None
    calibration: Annotated[
        Any, Flag("Outputs on held-out ID images, for thresholds.", metavar="FILE")
    ] = None
    fit: Annotated[
        Any,
        Flag(
            "Training features and labels, to fit the feature scores on.",
            python="A dict or an `.npz` file with `features` and `labels`, or the features alone.",
            metavar="FILE",
        ),
    ] = None
    classes: ClassNames = None
    probabilities: Annotated[
        bool,
        Flag("The outputs are probabilities or their logs. Scores that need logits are skipped."),
    ] = False
    overwrite: Annotated[
        bool, Flag("Replace the run's datasets of the same names, and its fit data.")
    ] = False


@request_class
class ImportScoresRequest:
    """Arguments of `Project.import_scores`."""

    run: RunName
    files: Annotated[
        Any,
        Argument(
            "CSV, TSV or Parquet tables, OpenOOD's `.npz` files, or a folder of them.",
            python="Or data in memory, a list, or a dict by dataset name. A dict counts as one "
            "table if it has a column such as `dataset` or `is_ood`.",
            metavar="[NAME=]FILE",
            cli=list[str],
        ),
    ] = None
    _: KW_ONLY
    higher: Annotated[
        str | Mapping[Any, str] | Sequence[Any] | None,
        Flag(
            "Whether a higher score means `ood` or `id`. Required, except for OpenOOD's files.",
            python="Or a dict by score, in which the key None stands for all others.",
            metavar="[SCORE=]ood|id",
            cli=list[str],
        ),
    ] = None
    id: Annotated[
        Any,
        Flag(
            "The in-distribution (ID) test set.",
            python="Its name in `files`, or its data.",
            metavar="NAME|FILE",
            panel=_DATASETS_PANEL,
        ),
    ] = None
    calibration: Annotated[
        Any,
        Flag(
            "Held-out ID samples, for thresholds.",
            python="Given like `id`.",
            metavar="NAME|FILE",
            panel=_DATASETS_PANEL,
        ),
    ] = None
    shift: Annotated[
        Any,
        Flag(
            "Samples of known classes under covariate shift.",
            python="Given like `ood`.",
            metavar="NAME|FILE",
            panel=_DATASETS_PANEL,
            cli=list[str],
        ),
    ] = None
    ood: Annotated[
        Any,
        Flag(
            "OOD samples. Datasets without another role count as OOD.",
            python="Names in `files`, data, or a dict of data by name.",
            metavar="NAME|FILE",
            panel=_DATASETS_PANEL,
            cli=list[str],
        ),
    ] = None
    skip: Annotated[
        str | Sequence[str] | None,
        Flag("Datasets to leave out.", metavar="NAME", panel=_DATASETS_PANEL, cli=list[str]),
    ] = None
    score: Annotated[
        str | Sequence[str] | Mapping[str, str] | None,
        Flag(
            "Import only these score columns, optionally under new names.",
            python="Headings, or a dict from new name to heading.",
            metavar="[NAME=]HEADING",
            panel=_COLUMNS_PANEL,
            cli=list[str],
        ),
    ] = None
    column: Annotated[
        str | Sequence[str] | Mapping[str, str | None] | None,
        Flag(
            "Which column holds the dataset, role, is-ood, is-id, ood-if-negative, sample, source, "
            "member, label, prediction, score or value. An empty heading means that none does.",
            python='Such as `{"dataset": "origin", "label": None}`.',
            metavar="PART=HEADING",
            panel=_COLUMNS_PANEL,
            cli=list[str],
        ),
    ] = None
    ignore: Annotated[
        str | Sequence[str] | None,
        Flag("Columns to leave out.", metavar="HEADING", panel=_COLUMNS_PANEL, cli=list[str]),
    ] = None
    decimal: Annotated[
        str | None,
        Flag(
            "Decimal mark of a text file in which it is ambiguous: `point` or `comma`.",
            metavar="point|comma",
            panel=_COLUMNS_PANEL,
        ),
    ] = None
    member: Annotated[
        str | int | None, Flag("Ensemble member that these scores belong to.", metavar="NAME")
    ] = None
    classes: ClassNames = None
    overwrite: Annotated[bool, Flag("Replace values that the run already has.")] = False


@request_class
class ProjectReportRequest(ReportRequest):
    """Arguments of `Project.report`."""

    runs: Annotated[
        Runs,
        Argument(
            "Runs to report. Default: all runs and experiments.",
            metavar="[RUN]...",
            cli=list[str],
            variadic=True,
        ),
    ] = ()
    _: KW_ONLY
    experiment: Annotated[
        str | None,
        Flag("Instead of runs, compare this experiment's methods over its seeds.", metavar="NAME"),
    ] = None

    if TYPE_CHECKING:  # A dataclass cannot tell type checkers about `*runs`.

        def __init__(
            self, *runs: Runs, experiment: str | None = None, metric: Names = None,
            score: Names = None, by: str | None = None, all: bool = False,
            figures: PathLike | None = None,
        ) -> None: ...  # fmt: skip


@request_class
class ProjectCompareRequest(CompareRequest):
    """Arguments of `Project.compare`."""

    runs: Annotated[
        Runs,
        Argument(
            "One run or several. Runs that scored the same samples are ranked together.",
            metavar="RUN...",
            cli=list[str],
            variadic=True,
        ),
    ]

    if TYPE_CHECKING:  # A dataclass cannot tell type checkers about `*runs`.

        def __init__(
            self, *runs: Runs, score: Names = None, dataset: Names = None, member: Numbers = None,
            all_members: bool = False, all: bool = False,
        ) -> None: ...  # fmt: skip


@request_class
class AppRequest:
    """Arguments of `Project.app`."""

    _: KW_ONLY
    port: Annotated[
        int | None,
        Flag("Port to listen on. Default: the first free one from 8501.", min=1, max=65535),
    ] = None
    host: Annotated[
        str | None, Flag("Address to listen on. Default: 127.0.0.1, this machine only.")
    ] = None
    no_browser: Annotated[bool, Flag("Don't open a browser.")] = False


@request_class
class SqlRequest:
    """Arguments of `Project.sql`."""

    query: Annotated[str, Argument("Query in DuckDB's SQL. `SHOW TABLES` lists the views.")]


_Bundle = Annotated[PathLike, Argument("Bundle written by `export`.", metavar="FOLDER", cli=Path)]
_BundleDevice = Annotated[
    str, Flag("Device to compute on: `auto`, `cpu` or `cuda`.", metavar="auto|cpu|cuda")
]
_TrustCode = Annotated[
    bool, Flag("Allow running the bundle's own Python code, if rebuilding the detector needs it.")
]
_DriftState = Annotated[
    PathLike | None,
    Flag("Test for drift over all images so far, kept in this file.", metavar="FILE", cli=Path),
]


@request_class
class DetectRequest:
    """Arguments of `Project.detect`."""

    folder: _Bundle
    sources: Annotated[
        Any,
        Argument(
            "Images to check.",
            python="In any form that `Detector.detect` takes.",
            metavar="SOURCE...",
            cli=list[str],
        ),
    ]
    _: KW_ONLY
    html: Annotated[
        PathLike | None,
        Flag(
            "Also write an HTML gallery of the 500 highest-scoring images, with any heat maps.",
            metavar="FILE",
            cli=Path,
        ),
    ] = None
    heatmaps: Annotated[
        PathLike | bool | None,
        Flag(
            "Write each image with its heat map into this new or empty folder.",
            python="The result then has `heatmaps`. True gives those alone.",
            metavar="FOLDER",
            cli=Path,
        ),
    ] = None
    fail_on_excess: Annotated[
        bool,
        Flag(
            "Fail if more images are flagged than false alarms can explain (exit status 1).",
            python="In Python it raises `UserError`.",
        ),
    ] = False
    state: _DriftState = None
    fail_on_drift: Annotated[
        bool,
        Flag(
            "Fail if the scores or the predicted classes have drifted (exit status 1).",
            python="In Python it raises `UserError`.",
        ),
    ] = False
    skip_unreadable: Annotated[bool, Flag("Skip unreadable images, and name them.")] = False
    batch_size: BatchSize = None
    device: _BundleDevice = "auto"
    trust_code: _TrustCode = False


@request_class
class ServeRequest:
    """Arguments of `Project.serve`."""

    folder: _Bundle
    _: KW_ONLY
    host: Annotated[str, Flag(SERVER_HELP["host"])] = SERVER_HOST
    port: Annotated[int, Flag(SERVER_HELP["port"], min=0, max=65535)] = SERVER_PORT
    state: _DriftState = None
    device: _BundleDevice = "auto"
    trust_code: _TrustCode = False
    max_body_mib: Annotated[int, Flag(SERVER_HELP["max_body_mib"])] = ServerLimits.max_body_mib
    max_images: Annotated[int, Flag(SERVER_HELP["max_images"])] = ServerLimits.max_images
    max_pixels: Annotated[int, Flag(SERVER_HELP["max_pixels"])] = ServerLimits.max_pixels
    max_queue: Annotated[int, Flag(SERVER_HELP["max_queue"])] = ServerLimits.max_queue


@request_class
class RemoveRequest:
    """Arguments of `Project.remove`."""

    run: Annotated[str | Run, Argument("The run to delete, or to delete from.", metavar="RUN")]
    _: KW_ONLY
    dataset: Annotated[
        str | Sequence[str] | None, Flag("Delete only these datasets of the run.", cli=list[str])
    ] = None
