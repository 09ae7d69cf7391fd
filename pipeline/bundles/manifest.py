"""`bundle.json`: all that a bundle says of itself."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from pipeline.bundles.old_formats import upgraded_manifest
from pipeline.data.pixel_range import PixelRange
from pipeline.data.preprocess import Preprocess
from pipeline.data.tables import read_json
from store.errors import UserError, listed

FORMAT = 3
KIND = "ood-pipeline bundle"
MANIFEST, CARD, PROGRAM, ONNX = "bundle.json", "README.md", "detector.pt2", "detector.onnx"
REBUILD, TENSORS = "rebuild.json", "rebuild.safetensors"
ONNX_WEIGHTS = "detector.onnx.data"
CALIBRATION_SCORES = "calibration.npy"

REMEDY = "Copy the bundle again, or export it again."

Chance = Annotated[float, Field(gt=0, lt=1)]
Precision = Literal["float32", "bfloat16"]
Shape = tuple[int, int, int]

_FIXED = (
    "threshold", "class_thresholds", "inputs", "pixel_range", "score", "members", "precision",
    "guarantee",
)  # fmt: skip
"""The fields that the programs hold, or that the guarantee rests on. They cannot be edited."""


def _pixel_range(text: str) -> str:
    return str(PixelRange.parse(text))


class Record(BaseModel):
    """A part of a bundle's JSON files."""

    # Unknown fields are ignored, so that a later release can add some within a format.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ClassGuarantee(Record):
    """The grounds of one predicted class's threshold."""

    rank: Annotated[int, Field(ge=1)] | None
    """None where the class has the overall threshold."""
    samples: Annotated[int, Field(ge=0)]


class Guarantee(Record):
    """What `calibrate` promised, and on what grounds."""

    false_alarm: Chance
    confidence: Chance
    threshold: float
    rank: Annotated[int, Field(ge=1)]
    samples: Annotated[int, Field(ge=1)]
    dataset: str
    split_seed: int | None
    per_class: list[ClassGuarantee] | None = None


class BundledMember(Record):
    """One network in the program."""

    member: int
    arch: str
    input: int
    """Which of the program's inputs it takes, counted from 0."""


class MeasuredRate(Record):
    """How much of a stored dataset the calibrated threshold flags, with Wilson's 95% interval."""

    dataset: str
    role: str
    samples: int
    flagged: int
    low: float
    high: float


class ExportCheck(Record):
    """How one of the bundle's programs was checked when it was written."""

    file: str
    against: Literal["images", "outputs"]
    """Stored images and their scores, or else stored outputs and made-up images."""
    samples: int
    largest_difference: float
    relative_difference: float | None = None
    """The largest difference as a share of the scores' size or spread. Format 1 lacks it."""


class Manifest(Record):
    """docs/detectors.md explains each field."""

    kind: str = KIND
    format: Annotated[int, Field(ge=1)] = FORMAT
    created_at: datetime
    run: str
    score: str
    threshold: float
    class_thresholds: list[float] | None = None
    """If given, the threshold for each predicted class. These then decide."""
    classes: list[str]
    inputs: Annotated[list[Preprocess], Field(min_length=1)]
    pixel_range: Annotated[str, AfterValidator(_pixel_range)] | None = None
    """The values of black and white in images of over 8 bits, such as `0-4095`."""
    members: list[BundledMember]
    precision: Precision = "float32"
    """That of the networks' arithmetic."""
    guarantee: Guarantee
    rates: list[MeasuredRate]
    warnings: list[str]
    """What limits the detector. It is shown whenever the bundle is loaded."""
    checks: list[ExportCheck]
    versions: dict[str, str]
    rebuildable: bool = False
    """Whether the detector can be put together again where the program will not load."""
    code: list[str] = Field(default_factory=list)
    """The files of the user's code or pickled modules, which only a rebuild runs."""
    files: dict[str, str]
    """The SHA-256 of each file but this one and the card."""

    @property
    def thresholds(self) -> list[float]:
        """For each predicted class, the score from which an image is flagged."""
        return self.class_thresholds or [self.threshold] * len(self.classes)

    @property
    def shapes(self) -> list[Shape]:
        """For each of the program's inputs, the channels, height and width of one image."""
        return [(1 if each.grey else 3, *each.shape) for each in self.inputs]

    def as_exported(self) -> dict[str, Any]:
        """The fields that `refuse_edits` compares with, to be kept in a checksummed file."""
        return self.model_dump(mode="json", include={*_FIXED, "classes"})

    def refuse_edits(self, exported: Mapping[str, Any], folder: Path) -> None:
        """Only the class names may differ from those that were exported."""
        original = self.model_validate(self.model_dump(mode="json") | dict(exported))
        edited = [repr(name) for name in _FIXED if getattr(self, name) != getattr(original, name)]
        if len(self.classes) != len(original.classes):
            edited.append("the number of 'classes'")
        if edited:
            raise UserError(
                f"{folder / MANIFEST} was edited at {listed(edited)}, which the bundle's programs "
                f"and its guarantee would not follow. Restore the values under 'exported' in "
                f"{REBUILD}. For other settings, calibrate and export again."
            )


def file_digest(path: Path) -> str:
    """A file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def intact(folder: Path, manifest: Manifest, name: str) -> Path:
    """The path of one of a bundle's files, if it is still the file that was exported."""
    path = folder / name
    inside = folder.resolve() in path.parent.resolve().joinpath(path.name).parents
    if not inside or not path.is_file() or file_digest(path) != manifest.files.get(name):
        raise UserError(f"{path} is missing, or is not the file that was exported. {REMEDY}")
    return path


def raw_manifest(folder: Path) -> dict[str, Any] | None:
    """The manifest of a bundle of any format; None if the folder is no bundle."""
    try:
        found = read_json(folder / MANIFEST)
    except UserError:
        return None
    return found if isinstance(found, dict) and found.get("kind") == KIND else None


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a bundle that this release can read."""
    if not (folder / MANIFEST).is_file():
        raise UserError(
            f"{folder} is not a bundle: it has no {MANIFEST}. Give the folder that an export wrote."
        )
    found = read_json(folder / MANIFEST)
    if not isinstance(found, dict) or found.get("kind") != KIND:
        raise UserError(
            f"{folder} is not a bundle: the 'kind' in its {MANIFEST} is not {KIND!r}. Give the "
            "folder that an export wrote."
        )
    if found.get("format") in (1, 2):
        found = upgraded_manifest(found)
    elif isinstance(found.get("format"), int) and found["format"] > FORMAT:
        raise UserError(
            f"The bundle {folder} has format {found['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade ood-pipeline."
        )
    try:
        return Manifest.model_validate(found)
    except ValidationError as error:
        first = error.errors()[0]
        field, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise UserError(
            f"{folder / MANIFEST} is damaged, at {field!r}: {cause.rstrip('.')}. {REMEDY}"
        ) from error
