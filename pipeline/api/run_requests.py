"""The arguments of each command that is a method of `Run`.

Each field is a flag, a keyword and their help: see `pipeline.flags`.
"""
# ruff: noqa: A002

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pipeline.api.arguments import Members, Names, Numbers, PathLike, request_class
from pipeline.flags import Argument, Flag
from pipeline.scores.registry import OPTIONAL_SCORES, SETTINGS
from store.corruptions import CORRUPTIONS
from store.display import METRICS, SELECTIVE_METRICS

_Request = TypeVar("_Request")

_SCORES_PANEL = "Scores (kept with the run, and applied to all of its datasets)"
_SPEED_PANEL = "Speed"
_NAMED_SOURCE = "[NAME=]SOURCE"

Bounds = Mapping[str, float] | str | Iterable[str] | None

# Flags that several commands share.
Device = Annotated[
    str, Flag("Device to compute on: `auto`, `cpu`, `cuda` or `mps`.", metavar="auto|cpu|cuda|mps")
]
Compile = Annotated[bool, Flag("Use `torch.compile`.")]
BatchSize = Annotated[
    int | None, Flag("Number of images per forward pass. Default: chosen for the device.", min=1)
]
SkipUnreadable = Annotated[bool, Flag("Skip unreadable images, and record which they were.")]
ScoreName = Annotated[str, Flag("Name of the score, such as `avg_energy`.", metavar="NAME")]
Member = Annotated[
    int | None, Flag("For a score of single members: which member, counted from 1.", metavar="N")
]
MemberSubset = Annotated[Members, Flag("Use only these members of the ensemble.", metavar="1,3")]
OnlyScores = Annotated[Names, Flag("Include only these scores.", cli=list[str])]
OnlyOodDatasets = Annotated[Names, Flag("Include only these OOD datasets.", cli=list[str])]
OptInScores = Annotated[
    Names,
    Flag(
        f"Add opt-in scores: {', '.join(OPTIONAL_SCORES)}. `all` leaves out `few_shot` and the "
        "patch scores.",
        metavar="SCORE|all",
        panel=_SCORES_PANEL,
        cli=list[str],
    ),
]
CustomScores = Annotated[
    Any,
    Flag(
        "Add a score of your own.",
        python="A function, class or object, a `[NAME=]FILE.py:FUNCTION`, a list of those, or a "
        "dict by name.",
        metavar="[NAME=]FILE.py:FUNCTION",
        panel=_SCORES_PANEL,
        cli=list[str],
    ),
]
CustomSettings = Annotated[
    Any,
    Flag(
        "Change a setting of a custom score.",
        python='Given as `{"SCORE.SETTING": value}`.',
        metavar="SCORE.SETTING=VALUE",
        panel=_SCORES_PANEL,
        cli=list[str],
    ),
]


def _with_score_settings(request: type[_Request]) -> type[_Request]:
    """Add a field for each setting that a built-in score declares, such as `knn_k`."""
    for name, setting in SETTINGS.items():
        flag = Flag(setting.help, panel=_SCORES_PANEL)
        request.__annotations__[name] = Annotated[setting.kind | None, flag]
        setattr(request, name, None)
    return request


def score_settings(request: "ScoreRequest | RescoreRequest") -> dict[str, Any]:
    """Return the built-in scores' settings that the user gave."""
    return {name: value for name in SETTINGS if (value := getattr(request, name)) is not None}


@request_class
@_with_score_settings
class ScoreRequest:
    """Arguments of `Run.score`."""

    _: KW_ONLY
    id: Annotated[Any, Flag("In-distribution (ID) test images.", metavar="SOURCE")] = None
    ood: Annotated[
        Any,
        Flag(
            "Out-of-distribution test images, from other classes.",
            python="One dataset, a list, or a dict by name. A string may be `NAME=SOURCE`.",
            metavar=_NAMED_SOURCE,
            cli=list[str],
        ),
    ] = None
    shift: Annotated[
        Any,
        Flag(
            "Images of known classes under covariate shift, which should be accepted.",
            python="Given like `ood`.",
            metavar=_NAMED_SOURCE,
            cli=list[str],
        ),
    ] = None
    unlabelled: Annotated[
        Any,
        Flag(
            "Images that may be ID or OOD, such as a day's inputs. They enter no metric; `drift` "
            "tests them.",
            python="Given like `ood`.",
            metavar=_NAMED_SOURCE,
            cli=list[str],
        ),
    ] = None
    corrupt: Annotated[
        Names,
        Flag(
            f"Also score corrupted copies of the ID test set, at five severities: "
            f"{', '.join(CORRUPTIONS)}, or `all`. They are updated whenever `id` is.",
            metavar="NAME|all",
            cli=list[str],
        ),
    ] = None
    calibration: Annotated[
        Any, Flag("Held-out ID images, on which `calibrate` sets thresholds.", metavar="SOURCE")
    ] = None
    fit: Annotated[
        Any,
        Flag(
            "Training images, to fit the feature scores on. Default: the files that the run was "
            "trained on.",
            metavar="SOURCE",
        ),
    ] = None
    outliers: Annotated[
        Any,
        Flag(
            "Confirmed OOD images, from which the score `few_shot` learns. They replace the run's "
            "earlier ones, and are left out of every test.",
            python="One dataset, or a list.",
            metavar="SOURCE",
            cli=list[str],
        ),
    ] = None
    no_fit: Annotated[bool, Flag("Skip the feature scores that need fitting.")] = False
    benchmark: Annotated[
        PathLike | None,
        Flag(
            "Name or TOML file of a benchmark. Scores all its datasets that are present.",
            metavar="NAME|TOML",
        ),
    ] = None
    data_root: Annotated[PathLike, Flag("Folder with the benchmark's data.", cli=Path)] = "."
    skip_unreadable: SkipUnreadable = False
    ignore_labels: Annotated[bool, Flag("Ignore the labels of the images given here.")] = False
    with_: OptInScores = None
    custom_score: CustomScores = None
    custom_setting: CustomSettings = None
    precision: Annotated[
        str | None,
        Flag(
            "Precision of the forward pass: `float32` (default), `bfloat16`, or `int8` for "
            "transformers on the CPU. The run keeps it.",
            panel=_SPEED_PANEL,
        ),
    ] = None
    batch_size: Annotated[
        int | None,
        Flag(
            "Number of images per forward pass. Default: chosen for the device.",
            panel=_SPEED_PANEL,
            min=1,
        ),
    ] = None
    compile: Compile = False
    engine: Annotated[
        str,
        Flag(
            "When to time the CPU inference engines and use the fastest: before long jobs "
            "(`auto`), always (`fastest`) or never (`quick`).",
            panel=_SPEED_PANEL,
        ),
    ] = "auto"
    device: Device = "auto"
    overwrite: Annotated[bool, Flag("Let other images replace a dataset of the same name.")] = False

    if TYPE_CHECKING:  # A dataclass cannot tell type checkers about `**settings`.

        def __init__(
            self, *, id: Any = None, ood: Any = None, shift: Any = None, unlabelled: Any = None,
            corrupt: Names = None, calibration: Any = None, fit: Any = None, outliers: Any = None,
            no_fit: bool = False,
            benchmark: PathLike | None = None, data_root: PathLike = ".",
            skip_unreadable: bool = False, ignore_labels: bool = False, with_: Names = None,
            custom_score: Any = None, custom_setting: Any = None, precision: str | None = None,
            batch_size: int | None = None, compile: bool = False, engine: str = "auto",
            device: str = "auto", overwrite: bool = False, **settings: Any,
        ) -> None: ...  # fmt: skip


@request_class
@_with_score_settings
class RescoreRequest:
    """Arguments of `Run.rescore`."""

    _: KW_ONLY
    as_: Annotated[
        str | None,
        Flag("Save the result as a new run of this name, and leave this run alone.", metavar="RUN"),
    ] = None
    with_: OptInScores = None
    custom_score: CustomScores = None
    custom_setting: CustomSettings = None
    drop_score: Annotated[
        str | Sequence[str] | None, Flag("Remove these custom or opt-in scores.", cli=list[str])
    ] = None
    device: Device = "auto"
    overwrite: Annotated[bool, Flag("Let the new run replace one of the same name.")] = False

    if TYPE_CHECKING:  # A dataclass cannot tell type checkers about `**settings`.

        def __init__(
            self, *, as_: str | None = None, with_: Names = None, custom_score: Any = None,
            custom_setting: Any = None, drop_score: str | Sequence[str] | None = None,
            device: str = "auto", overwrite: bool = False, **settings: Any,
        ) -> None: ...  # fmt: skip


@request_class
class TuneRequest:
    """Arguments of `Run.tune`."""

    _: KW_ONLY
    ood: Annotated[
        Names,
        Flag(
            "OOD datasets of the run to tune on. They become validation data, and leave every test "
            "table and mean. Default: the current validation datasets.",
            metavar="NAME",
            cli=list[str],
        ),
    ] = None
    id: Annotated[
        str | None,
        Flag(
            "A `shift` dataset of held-out ID images to tune on. It becomes validation data. "
            "Default: the last one given, else some of the fit images.",
            metavar="NAME",
        ),
    ] = None
    score: Annotated[Names, Flag("Tune only these scores.", metavar="NAME", cli=list[str])] = None
    batch_size: BatchSize = None
    device: Device = "auto"


@request_class
class ExpandRequest:
    """Arguments of `Run.expand`."""

    new: Annotated[str, Argument("Name of the new run.", metavar="NEW")]
    _: KW_ONLY
    by: Annotated[
        str,
        Flag(
            "How members differ: by a fixed mask in each dropout layer (`dropout`), a sample of "
            "the last layer (`laplace`), or a mirrored or shifted image (`views`).",
            metavar="dropout|laplace|views",
        ),
    ]
    members: Annotated[int | None, Flag("Number of members. Default: 8.", metavar="M")] = None
    fit: Annotated[
        Any,
        Flag(
            "Training images, which `laplace` needs. Default: the run's fit data, else its "
            "training data.",
            metavar="SOURCE",
        ),
    ] = None
    seed: Annotated[int, Flag("Random seed of the last-layer samples or the dropout masks.")] = 0
    dropout: Annotated[
        float | None,
        Flag(
            "Dropout rate that a registered `cnn`, Wide ResNet or timm network was trained with. "
            "Other networks know theirs.",
            metavar="RATE",
        ),
    ] = None
    mirror: Annotated[bool, Flag("Allow mirrored views. Turn it off for digits or text.")] = True
    skip_unreadable: SkipUnreadable = False
    ignore_labels: Annotated[bool, Flag("Ignore the labels of the training images.")] = False
    device: Device = "auto"
    overwrite: Annotated[bool, Flag("Let the new run replace one of the same name.")] = False


@request_class
class ReportRequest:
    """Arguments of `Run.report`."""

    _: KW_ONLY
    metric: Annotated[
        Names,
        Flag(
            f"Include only these metrics, of {', '.join(METRICS | SELECTIVE_METRICS)}.",
            python="Default: the first five in data. Tables show the first three, and the last "
            "two as well in HTML or with `all`.",
            cli=list[str],
        ),
    ] = None
    score: OnlyScores = None
    by: Annotated[
        str | None,
        Flag("Break alarms and metrics down by `class`, or by a metadata key.", metavar="KEY"),
    ] = None
    all: Annotated[bool, Flag("Show every table in full, as naming a metric or score does.")] = (
        False
    )
    figures: Annotated[
        PathLike | None,
        Flag(
            "Also write the figures into this folder, as SVG and PDF.", metavar="FOLDER", cli=Path
        ),
    ] = None


@request_class
class CompareRequest:
    """Arguments of `Run.compare`."""

    _: KW_ONLY
    score: OnlyScores = None
    dataset: OnlyOodDatasets = None
    member: Annotated[
        Numbers,
        Flag("Members whose own scores are ranked too. Default: 1.", metavar="N", cli=list[int]),
    ] = None
    all_members: Annotated[bool, Flag("Rank every member's own scores too.")] = False
    all: Annotated[bool, Flag("Show every score and table.")] = False


@request_class
class AuditRequest:
    """Arguments of `Run.audit`."""

    _: KW_ONLY
    strict: Annotated[
        bool,
        Flag(
            "Fail if there are findings (exit status 1).",
            python="In Python it raises a `UserError`, whose `results` hold the table.",
        ),
    ] = False
    stored_only: Annotated[bool, Flag("Don't open the images: faster, with fewer checks.")] = False


@request_class
class DriftRequest:
    """Arguments of `Run.drift`."""

    _: KW_ONLY
    dataset: Annotated[Names, Flag("Test only these unlabelled datasets.", cli=list[str])] = None
    score: Annotated[
        str | None,
        Flag(
            "Score to test. Default: the one calibrated last, else `avg_fused`, else `avg_energy`.",
            metavar="NAME",
        ),
    ] = None
    member: Member = None
    fail_on_drift: Annotated[
        bool,
        Flag(
            "Fail if any dataset has drifted (exit status 1).",
            python="In Python it raises `UserError`.",
        ),
    ] = False


@request_class
class MapRequest:
    """Arguments of `Run.map`."""

    _: KW_ONLY
    member: Annotated[int, Flag("Member whose features are mapped, counted from 1.")] = 1
    samples: Annotated[
        int, Flag("Maximum number of images, up to 20,000, shared equally between the datasets.")
    ] = 5000
    seed: Annotated[int, Flag("Random seed of the choice of images and of t-SNE.")] = 0


FalseAlarm = Annotated[float, Flag("Maximum fraction of in-distribution images to flag.")]
Confidence = Annotated[float, Flag("Probability that the bound on false alarms holds.")]


@request_class
class CalibrateRequest:
    """Arguments of `Run.calibrate`."""

    score: ScoreName
    _: KW_ONLY
    false_alarm: FalseAlarm = 0.05
    confidence: Confidence = 0.95
    member: Member = None
    members: MemberSubset = None
    split: Annotated[
        int | float | str | None,
        Flag(
            "Calibrate on this count, fraction or percentage of the ID test set, and test on the "
            "rest. Default: use the calibration dataset.",
            metavar="N|P%",
        ),
    ] = None
    seed: Annotated[int | None, Flag("Random seed of `split`. Default: 0.")] = None
    per_class: Annotated[
        bool, Flag("Also set a threshold for each predicted class that has enough images.")
    ] = False


@request_class
class ExportRequest:
    """Arguments of `Run.export`."""

    folder: Annotated[
        PathLike, Argument("Folder to create the bundle in.", metavar="FOLDER", cli=Path)
    ]
    score: Annotated[str, Flag("Name of a score that has been calibrated.", metavar="NAME")]
    _: KW_ONLY
    member: Member = None
    members: MemberSubset = None
    onnx: Annotated[
        bool | None,
        Flag(
            "Also export to ONNX, which is faster on single images. On by default if the `onnx` "
            "extra is installed and the detector supports it."
        ),
    ] = None
    overwrite: Annotated[bool, Flag("Replace an existing bundle in the folder.")] = False


@request_class
class GateRequest:
    """Arguments of `Run.gate`."""

    score: ScoreName
    _: KW_ONLY
    min: Annotated[
        Bounds,
        Flag(
            "Lower bounds on metrics, such as `auroc=0.9`.",
            python='Also as a dict: `{"auroc": 0.9}`.',
            metavar="METRIC=VALUE",
            cli=list[str],
        ),
    ] = None
    max: Annotated[
        Bounds,
        Flag(
            "Upper bounds on metrics, such as `fpr95_id_pos=0.4`.",
            python="Also as a dict.",
            metavar="METRIC=VALUE",
            cli=list[str],
        ),
    ] = None
    dataset: OnlyOodDatasets = None
    mean: Annotated[bool, Flag("Check the mean over the datasets, instead of each one.")] = False
    member: Member = None
