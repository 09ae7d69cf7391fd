"""A run's settings (what the user chose) and findings (what the commands found), as typed records.

Each field is a key of the JSON in `runs.config` or `runs.scoring`, so storing a new fact about a
run takes one field with a default. Settings that `pipeline` declares, for training and for each
score, are validated there and kept here by name.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

Role = Literal["id", "calibration", "ood", "shift", "validation", "unlabelled"]
Value = bool | int | float | str
"""The value of a score's setting."""

Record = TypeVar("Record")


# runs.config


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The arguments of the command that made a run."""

    # train. A run made by `expand` has its parent's `data` and `outliers`.
    data: str | None = None
    outliers: str | None = None
    validation: str | None = None
    arch: str | None = None
    init: str | None = None
    seed: int | None = None
    members: int | None = None
    chains: int | None = None
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    """All other training settings that the method uses. With `seed`, they decide the weights."""

    models: tuple[str, ...] = ()
    """The networks given to `register`."""
    parent: str | None = None
    """The run given to `expand`."""
    expansion: Mapping[str, Any] = field(default_factory=dict)
    """The settings of `expand`, with hashes of its network and fit data."""
    higher: Mapping[str, Literal["id", "ood"]] = field(default_factory=dict)
    """For each imported score, whether higher values meant `id` or `ood` in its file."""

    @property
    def sources(self) -> dict[str, str]:
        """The SOURCE of each set of training images, by setting."""
        given = {"data": self.data, "outliers": self.outliers}
        return {setting: source for setting, source in given.items() if source is not None}


@dataclass(frozen=True)
class InputHashes:
    """Hashes of the content that the training settings of the same names refer to."""

    data: str
    outliers: str | None
    arch: str
    init: str | None


@dataclass(frozen=True, kw_only=True)
class RunFindings:
    """What was found while a run was made."""

    versions: Mapping[str, str] = field(default_factory=dict)
    """The versions of Python and of the libraries."""
    named_classes: bool = False
    """Whether the class names were given, and are not just numbers."""

    # train and expand
    inputs: InputHashes | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """The fingerprint of each of `RunSettings.sources`."""
    samples: int | None = None
    skipped: tuple[str, ...] = ()
    """The unreadable training files."""
    at_default: tuple[str, ...] = ()
    """The hyperparameters at their declared default, which equals training without them."""
    device: str | None = None
    bfloat16: bool = False
    seeds: tuple[int | None, ...] = ()
    penalty: float | None = None
    """The L2 penalty that cross-validation chose for the heads of a frozen backbone."""
    prior_precision: float | None = None
    """That of a Laplace posterior."""

    # experiment
    unlisted: tuple[str, ...] = ()
    """The run's datasets that the experiment's file does not name."""

    # import-scores
    aliases: Mapping[str, Role] = field(default_factory=dict)
    """The role of each dataset that is stored under its role, by the name in its file."""
    member_names: tuple[str, ...] = ()
    classes_given: bool = False
    class_numbers: bool = False


# runs.scoring


PATCH_KNN = "patch_knn"
"""The score with which a run computes patch features, and so has heat maps."""


@dataclass(frozen=True)
class CustomScore:
    """A user's own score."""

    function: str
    """FILE.py:FUNCTION, or the file of a stored callable, relative to the run's folder."""
    digest: str
    settings: dict[str, Value] = field(default_factory=dict)
    """The values of the score's settings that the user gave or that tuning chose."""
    fitted: bool = False
    """Whether its `fit` method is called."""


@dataclass(frozen=True, kw_only=True)
class ScoringSettings:
    """Which scores a run has, and their settings. They apply to all of its datasets."""

    versions: Mapping[str, int] = field(default_factory=dict)
    """The built-in scores, each with its version. Empty until the run is first scored."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """The settings that those scores declare. None lets the score choose from its fit data."""
    custom: Mapping[str, CustomScore] = field(default_factory=dict)
    precision: Literal["float32", "bfloat16", "int8"] = "float32"
    use_fit: bool = True
    from_probabilities: bool = False
    """The stored logits are logs of imported probabilities."""
    pinned: Mapping[str, Value] = field(default_factory=dict)
    """Those of `values` that a migration set, to keep stored scores valid, until `rescore`."""
    subsets: tuple[tuple[int, ...], ...] = ()
    """The member subsets of the ablation, if not the default ones. `rescore` resets them too."""


@dataclass(frozen=True)
class FitData:
    """Images that scores are fitted on."""

    source: str
    fingerprint: str
    samples: int
    labels: str | None
    """A hash of the labels, or None if no labels are used."""
    folder: str
    skipped: int = 0
    """How many unreadable images were left out."""


@dataclass(frozen=True)
class TunedOn:
    """A dataset that tuning has used."""

    name: str
    role: Literal["ood", "shift"]
    """The dataset's role before tuning. A shift set supplied the ID images for tuning."""


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """What a run's scores were fitted and tuned on."""

    fit: FitData | None = None
    outliers: tuple[FitData, ...] = ()
    """Reviewed OOD images."""
    imported_heads: str | None = None
    """A hash of the last layers' weights, in a run of imported features that has them."""
    tuned_on: Mapping[str, TunedOn] = field(default_factory=dict)
    """The datasets used for tuning, by fingerprint, oldest first. Removed ones stay listed."""
    tuned: Mapping[str, Mapping[str, Value | None]] = field(default_factory=dict)
    """For each built-in score that has any, the values that tuning chose for its settings."""


# JSON


def to_json(
    settings: RunSettings | ScoringSettings, findings: RunFindings | Fitting
) -> dict[str, Any]:
    """Merge two records into the flat object of `runs.config` or `runs.scoring`."""
    chosen = {name: v for name, v in asdict(settings).items() if v not in (None, (), {})}
    declared = chosen.pop(_DECLARED[type(settings)], {})
    return {**declared, **chosen, **{name: v for name, v in asdict(findings).items() if v}}


def config_from_json(stored: Mapping[str, Any]) -> tuple[RunSettings, RunFindings]:
    """Split `runs.config` into its records."""
    return _settings(RunSettings, RunFindings, stored), _record(RunFindings, stored)


def scoring_from_json(stored: Mapping[str, Any]) -> tuple[ScoringSettings, Fitting]:
    """Split `runs.scoring` into its records."""
    return _settings(ScoringSettings, Fitting, stored), _record(Fitting, stored)


_DECLARED: dict[type, str] = {RunSettings: "hyperparameters", ScoringSettings: "values"}
"""The field that holds every key which is not itself a field."""


def _settings(kind: type[Record], findings: type, stored: Mapping[str, Any]) -> Record:
    known = _types(kind) | _types(findings)
    declared = {name: value for name, value in stored.items() if name not in known}
    return _record(kind, {**stored, _DECLARED[kind]: declared})


def _record(kind: type[Record], stored: Mapping[str, Any]) -> Record:
    types = _types(kind)
    return kind(**{name: _typed(types[name], stored[name]) for name in types if name in stored})


def _types(kind: type) -> dict[str, Any]:
    return {each.name: each.type for each in fields(kind)}


def _typed(kind: Any, value: Any) -> Any:
    """Convert a JSON value to the records and tuples that a field's annotation names."""
    origin, arguments = get_origin(kind), get_args(kind)
    if value is None:
        return None
    if origin is UnionType:
        return _typed(arguments[0], value)
    if origin is tuple:
        return tuple(_typed(arguments[0], each) for each in value)
    if origin is Mapping:
        return {name: _typed(arguments[1], each) for name, each in value.items()}
    return _record(kind, value) if isinstance(kind, type) and is_dataclass(kind) else value
