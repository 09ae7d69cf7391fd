"""The values that go into the store and come out of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from store.corruptions import Corruption, split_source

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import NDArray


Role = Literal["id", "calibration", "ood", "shift", "validation", "unlabelled"]
Level = Literal["member", "average", "ensemble"]
ID = "id"
CALIBRATION = "calibration"
NO_LABEL = -1
CLASS = "class"
"""The key that splits results by class."""

Metadata = Mapping[str, Sequence[str]]
"""By key, a text for each sample. An empty one is no value."""


def now() -> datetime:
    """The time in UTC, without a zone, as the store keeps it."""
    return datetime.now(UTC).replace(tzinfo=None, microsecond=0)


class Series(NamedTuple):
    """One value for each sample: a member's score, or the ensemble's (`member` None)."""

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


@dataclass(frozen=True)
class RunRecord:
    """A named ensemble."""

    run: str
    method: str
    class_names: Sequence[str]
    members: Sequence[Member]
    config: Mapping[str, Any] = field(default_factory=dict)
    scoring: Mapping[str, Any] = field(default_factory=dict)
    experiment: str | None = None
    arm: str | None = None
    created_at: datetime = field(default_factory=now)

    @property
    def has_networks(self) -> bool:
        """False for imported results."""
        return any(each.has_network for each in self.members)


@dataclass(frozen=True)
class Epoch:
    """What one epoch of one chain measured."""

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
    """What one of a run's scores is, and why it is left out of the run, if it is."""

    score: str
    label: str
    left_out: str | None = None
    level: Level = "member"
    member_score: str | None = None
    """The member score that an average is of, or that an ensemble score stands against."""
    version: int | None = None
    """Of a built-in score's definition. None for a custom or an imported score."""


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
    """A hash of all else that decides its rows: labels, members and the scores' settings."""
    ood_group: str | None = None
    folder: str | None = None
    """Its logits, features and thumbnails, relative to the folder beside the database."""
    subsets: str | None = None
    """The file of its per-sample scores for subsets of the members, relative likewise."""

    groups_stated: bool = False
    """Whether its source gave groups, such as videos or a column of patients."""

    independent: bool = False
    """Whether its source said that no other samples are related, as ::together=none does."""

    overlap_checked: bool = True
    """False where it shares images with another role, and they are not left out yet."""

    @property
    def corruption(self) -> Corruption | None:
        """What made it from `id`, if it is a corrupted copy."""
        return split_source(self.source)[0] if self.role == "shift" else None


class SampleCounts(NamedTuple):
    """How much of a dataset counts in its statistics."""

    counted: int
    groups: int
    """Among the counted samples. An image that is related to no other is a group of its own."""

    left_out: dict[str, int]
    """How many samples are left out, by the reason."""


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
    """How well one score tells an OOD dataset from the ID one. All are fractions."""

    auroc: float
    auroc_low: float
    auroc_high: float
    fpr95_id_pos: float
    fpr95_ood_pos: float
    aupr_in: float
    aupr_out: float


@dataclass(frozen=True)
class DatasetRows:
    """The per-sample results of a dataset. The arrays may be mapped files."""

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
    """The option that takes a stored dataset. Only tuning makes validation data."""
    if dataset.role != "validation":
        return dataset.role
    role: Role = run.scoring["tuned_on"][dataset.fingerprint]["role"]
    return role


def tuned_settings(run: RunRecord) -> dict[str, Any]:
    """The built-in scores' settings that still have the value that tuning chose."""
    return {name: value for name, value in _chosen(run).items() if run.scoring[name] == value}


def changed_since_tuning(run: RunRecord) -> list[str]:
    """The tuned settings that have been given another value."""
    return [name for name, value in _chosen(run).items() if run.scoring[name] != value]


def _chosen(run: RunRecord) -> dict[str, Any]:
    by_score = run.scoring.get("tuned", {}).values()
    return {name: v for each in by_score for name, v in each.items() if name in run.scoring}
