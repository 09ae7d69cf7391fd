"""The settings of a run's scores. They apply to all of its datasets, and the store keeps them."""

from typing import Annotated, Literal

from pydantic import Field

from pipeline.settings import Settings

Count = Annotated[int, Field(ge=1)]
Percentile = Annotated[float, Field(gt=0, lt=100)]


class FitData(Settings):
    """The training images that feature scores are fitted on."""

    source: str
    fingerprint: str
    samples: int
    labels: str | None
    """A hash of the labels, or None unless every sample has one."""
    folder: str
    skipped: int = 0
    """How many unreadable images were left out."""


class CustomScore(Settings):
    """A user's own score."""

    function: str
    """FILE.py:FUNCTION, relative to the run's folder."""
    digest: str


class ScoreSettings(Settings):
    """docs/scores.md explains each field."""

    temperature: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    knn_k: Count = 50
    bank_size: Annotated[Count, Field(le=1_000_000)] = 50_000
    vim_dimension: Count | None = None
    react_percentile: Percentile = 90.0
    scale_percentile: Percentile = 85.0
    nci_alpha: Annotated[float, Field(ge=0)] = 1e-4

    precision: Literal["float32", "bfloat16"] = "float32"
    use_fit: bool = True
    fit: FitData | None = None
    in_training: dict[str, int] = Field(default_factory=dict)
    """For each dataset that has any, how many of its images are training or fit images."""
    custom: dict[str, CustomScore] = Field(default_factory=dict)
    from_probabilities: bool = False
    """The stored logits are logs of imported probabilities."""

    @property
    def active_fit(self) -> FitData | None:
        return self.fit if self.use_fit else None
