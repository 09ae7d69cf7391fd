"""Typed records that are written to the store and read from it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from store import run_config
from store.corruptions import Corruption, split_source
from store.run_config import FitData, Fitting, RunFindings, RunSettings, ScoringSettings

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import NDArray


Role = run_config.Role
Level = Literal["member", "average", "ensemble"]
ID = "id"
CALIBRATION = "calibration"
TRAINING, OUTLIERS, REVIEWED, TUNING = "training", "outliers", "reviewed", "tuning"
"""The roles of the sets that a run learns from. OUTLIERS train it, and REVIEWED ones fit scores."""
UsedFor = Literal["weights", "parent", "scores"]
FIT_DATA = "the fit data"
NO_LABEL = -1
CLASS = "class"
"""The slice key that splits results by class."""

Metadata = Mapping[str, Sequence[str]]
"""For each metadata key, one string per sample. An empty string means missing."""


def now() -> datetime:
    """Return the current UTC time as the store keeps it: naive, in whole seconds."""
    return datetime.now(UTC).replace(tzinfo=None, microsecond=0)


class Series(NamedTuple):
    """Identifies one vector of per-sample scores. `member` is None for an ensemble score."""

    score: str
    member: int | None = None


@dataclass(frozen=True)
class Member:
    """One network of a run. An imported member has only its number, and perhaps a head."""

    member: int
    arch: str | None = None
    digest: str | None = None
    """A hash of everything that decides its outputs: weights, architecture, preprocessing."""
    weights: str | None = None
    network: Mapping[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    seed: int | None = None
    chain: int | None = None
    epoch: int | None = None
    undef_bias: float | None = None
    annotators: int | None = None
    seconds_per_image: float | None = None

    @property
    def has_network(self) -> bool:
        """False for imported outputs."""
        return bool(self.network) and not self.network.get("imported")

    @property
    def has_logits(self) -> bool:
        """False for a network with no classifier head, which gives features alone."""
        return bool(self.network.get("has_logits", True))

    @property
    def has_features(self) -> bool:
        """False if no layer is known to produce its logits, or if only those were imported."""
        return self.network.get("head") is not None or not self.has_logits


class FitSet(NamedTuple):
    """Images that a run's scores are fitted on, and whose outputs it therefore keeps."""

    title: str
    role: str
    option: str
    """The argument of `score` that gives them."""
    data: FitData


class SeenSet(NamedTuple):
    """A set of images that a run has learned from."""

    title: str
    role: str
    fingerprint: str
    used_for: UsedFor
    """Whether it trained the run's weights or a parent's, or fitted or tuned its scores."""
    source: str | None
    checked: bool
    """Whether the run's datasets have been compared with it."""
    hides_originals: bool = False
    """See `Dataset`."""


@dataclass(frozen=True)
class RunRecord:
    """A run: a named ensemble with its training and scoring settings."""

    run: str
    method: str
    class_names: Sequence[str]
    members: Sequence[Member]
    _: KW_ONLY
    settings: RunSettings = field(default_factory=RunSettings)
    findings: RunFindings = field(default_factory=RunFindings)
    scoring: ScoringSettings = field(default_factory=ScoringSettings)
    fitting: Fitting = field(default_factory=Fitting)
    experiment: str | None = None
    arm: str | None = None
    created_at: datetime = field(default_factory=now)

    @property
    def has_networks(self) -> bool:
        """False for imported results."""
        return any(each.has_network for each in self.members)

    @property
    def has_classifier(self) -> bool:
        """False if the members have no head. Such a run has no classes and no predictions."""
        return all(each.has_logits for each in self.members)

    @property
    def active_fit(self) -> FitData | None:
        """The fit data, unless the user has turned its use off."""
        return self.fitting.fit if self.scoring.use_fit else None

    @property
    def fit_sets(self) -> list[FitSet]:
        """The fit data and the outliers. Repair, clean-up and leak checks cover them all."""
        fitting = self.fitting
        kinds = [
            (FIT_DATA, TRAINING, "fit", [fitting.fit] if fitting.fit else []),
            ("the reviewed outliers", REVIEWED, "outliers", fitting.outliers),
        ]
        return [FitSet(title, role, option, e) for title, role, option, sets in kinds for e in sets]

    def with_fit(self, fit: FitData | None) -> "RunRecord":
        return replace(self, fitting=replace(self.fitting, fit=fit))


@dataclass(frozen=True)
class Epoch:
    """Training statistics of one epoch of one chain."""

    chain: int
    epoch: int
    loss: float
    accuracy: float
    learning_rate: float
    seconds: float
    undef_bias: float | None = None
    validation_accuracy: float | None = None


@dataclass(frozen=True)
class ScoreInfo:
    """Description of one of a run's scores. `left_out` says why it was not computed."""

    score: str
    label: str
    left_out: str | None = None
    level: Level = "member"
    member_score: str | None = None
    """The member score that this averages, or its single-member counterpart."""
    version: int | None = None
    """Version of a built-in score's definition. None for a custom or an imported score."""


@dataclass(frozen=True)
class Dataset:
    """A scored dataset of a run."""

    dataset: str
    role: Role
    samples: int
    members: int
    source: str
    fingerprint: str
    """A hash of the samples' content and order. Equal fingerprints mean the same samples."""
    recipe: str = ""
    """A hash of the other inputs of its results: labels, members and score settings."""
    ood_group: str | None = None
    folder: str | None = None
    """Folder of its logits, features and thumbnails, relative to `Files.root`."""
    subsets: str | None = None
    """File of its per-sample scores for member subsets, relative to `Files.root`."""

    groups_stated: bool = False
    """Whether its source gave groups, such as videos or a column of patients."""

    independent: bool = False
    """Whether its source declared the other samples independent (::together=none)."""

    overlap_checked: bool = True
    """False if it shares images with a dataset of another role and still counts them."""

    hides_originals: bool = False
    """Whether its images were hashed after a transform, so may not match copies in other sets."""

    @property
    def corruption(self) -> Corruption | None:
        """The corruption applied, if this is a corrupted copy of `id`."""
        return split_source(self.source)[0] if self.role == "shift" else None


class SampleCounts(NamedTuple):
    """How many samples and independent groups of a dataset count in its statistics."""

    counted: int
    groups: int
    """Number of groups among the counted samples. An unrelated image is its own group."""

    left_out: dict[str, int]
    """Number of excluded samples, by reason."""


@dataclass(frozen=True)
class Classification:
    """Error and calibration of a member, or of the ensemble, on a dataset's labelled samples."""

    member: int | None
    samples: int
    error: float
    top5_error: float | None = None
    nll: float | None = None
    brier: float | None = None
    ece: float | None = None


@dataclass(frozen=True)
class Metrics:
    """OOD detection metrics of one score on one OOD dataset, all as fractions."""

    auroc: float
    auroc_low: float
    auroc_high: float
    fpr95_id_pos: float
    fpr95_ood_pos: float
    aupr_in: float
    aupr_out: float


@dataclass(frozen=True)
class DatasetRows:
    """The per-sample results of a dataset. The arrays may be memory-mapped."""

    samples: "Iterable[pa.RecordBatch] | None"
    """In sample order: `source`, and where known `label`, `digest`, `width` and `height`.

    None keeps the stored samples, their metadata and the list of skipped files.
    """
    scores: "Mapping[Series, NDArray[np.float64]]"
    predictions: "Mapping[int | None, NDArray[Any]]" = field(default_factory=dict)
    confidences: "Mapping[int | None, NDArray[Any]]" = field(default_factory=dict)
    classification: Sequence[Classification] = ()
    skipped: Sequence[tuple[str, str]] = ()
    metadata: Metadata = field(default_factory=dict)


def given_as(run: RunRecord, dataset: Dataset) -> Role:
    """Return the role that the user gave a dataset, before tuning made it validation data."""
    if dataset.role != "validation":
        return dataset.role
    return run.fitting.tuned_on[dataset.fingerprint].role


def tuned_settings(run: RunRecord) -> dict[str, Any]:
    """Return the built-in scores' settings that still have their tuned value."""
    values = run.scoring.values
    return {name: value for name, value in _tuned_values(run).items() if values[name] == value}


def changed_since_tuning(run: RunRecord) -> list[str]:
    """Return the names of the tuned settings that were changed afterwards."""
    return [name for name, value in _tuned_values(run).items() if run.scoring.values[name] != value]


def _tuned_values(run: RunRecord) -> dict[str, Any]:
    by_score = run.fitting.tuned.values()
    return {name: v for each in by_score for name, v in each.items() if name in run.scoring.values}
