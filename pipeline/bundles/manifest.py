"""The schema of `bundle.json`, and the names and checksums of a bundle's files."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from pipeline.bundles.old_formats import upgraded_manifest
from pipeline.data.pixel_range import PixelRange
from pipeline.data.preprocess import Preprocess
from pipeline.data.text_files import read_json
from store.db.files import file_checksum
from store.errors import UserError, comma_list

FORMAT = 3
KIND = "ood-pipeline bundle"
MANIFEST, CARD, PROGRAM, ONNX = "bundle.json", "README.md", "detector.pt2", "detector.onnx"
REBUILD, TENSORS = "rebuild.json", "rebuild.safetensors"
ONNX_WEIGHTS = "detector.onnx.data"
CALIBRATION_SCORES = "calibration.npy"

REMEDY = "Copy the bundle again, or export it again."

Probability = Annotated[float, Field(gt=0, lt=1)]
Precision = Literal["float32", "bfloat16"]
Shape = tuple[int, int, int]

_READ_ONLY_FIELDS = (
    "threshold", "class_thresholds", "inputs", "pixel_range", "score", "members", "precision",
    "guarantee",
)  # fmt: skip
"""These are built into the exported programs, or the guarantee depends on them."""


def _pixel_range(text: str) -> str:
    return str(PixelRange.parse(text))


class Record(BaseModel):
    """Base class of the models in a bundle's JSON files."""

    # Unknown fields are ignored, so that a later release can add some within a format.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ClassGuarantee(Record):
    """The rank and sample count behind one predicted class's threshold."""

    rank: Annotated[int, Field(ge=1)] | None
    """None if the class uses the overall threshold."""
    samples: Annotated[int, Field(ge=0)]


class Guarantee(Record):
    """The false-alarm guarantee, and the calibration data behind it."""

    false_alarm: Probability
    confidence: Probability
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
    """The index of the program input that it takes."""


class MeasuredRate(Record):
    """The share of a stored dataset that the threshold flags, with Wilson's 95% interval."""

    dataset: str
    role: str
    samples: int
    flagged: int
    low: float
    high: float


class ExportCheck(Record):
    """The result of checking one exported file against the stored scores."""

    file: str
    against: Literal["images", "outputs"]
    """"images" if the calibration images were run; else stored outputs and synthetic images."""
    samples: int
    largest_difference: float
    relative_difference: float | None = None
    """The largest difference relative to the scores' size or spread. None in format 1."""


class Manifest(Record):
    """The contents of `bundle.json`."""

    kind: str = KIND
    format: Annotated[int, Field(ge=1)] = FORMAT
    created_at: datetime
    run: str
    score: str
    threshold: float
    class_thresholds: list[float] | None = None
    """A threshold for each predicted class. If given, these replace `threshold`."""
    classes: list[str]
    """Empty if the networks have no head. The programs then give −1 as each prediction."""
    inputs: Annotated[list[Preprocess], Field(min_length=1)]
    pixel_range: Annotated[str, AfterValidator(_pixel_range)] | None = None
    """The values of black and white in images of over 8 bits, such as `0-4095`."""
    members: list[BundledMember]
    precision: Precision = "float32"
    """The precision in which the networks run."""
    guarantee: Guarantee
    rates: list[MeasuredRate]
    warnings: list[str]
    """The detector's known limitations, shown whenever the bundle is loaded."""
    checks: list[ExportCheck]
    versions: dict[str, str]
    rebuildable: bool = False
    """Whether the detector can be rebuilt from its weights if the program fails to load."""
    code: list[str] = Field(default_factory=list)
    """The files of user code or pickled modules. Only a rebuild runs them."""
    files: dict[str, str]
    """The SHA-256 of each file, except for this one and the README."""

    @property
    def thresholds(self) -> list[float]:
        """The threshold of each predicted class, or a single one if there are no classes."""
        return self.class_thresholds or [self.threshold] * max(1, len(self.classes))

    @property
    def shapes(self) -> list[Shape]:
        """The (channels, height, width) of each of the program's inputs."""
        return [(1 if each.grey else 3, *each.shape) for each in self.inputs]

    def as_exported(self) -> dict[str, Any]:
        """Return the fields that `refuse_edits` compares with, to store in a checksummed file."""
        return self.model_dump(mode="json", include={*_READ_ONLY_FIELDS, "classes"})

    def refuse_edits(self, exported: Mapping[str, Any], folder: Path) -> None:
        """Raise if a read-only field or the number of classes has changed since the export."""
        original = self.model_validate(self.model_dump(mode="json") | dict(exported))
        edited = [
            repr(name)
            for name in _READ_ONLY_FIELDS
            if getattr(self, name) != getattr(original, name)
        ]
        if len(self.classes) != len(original.classes):
            edited.append("the number of 'classes'")
        if edited:
            raise UserError(
                f"{folder / MANIFEST} was edited at {comma_list(edited)}, which the bundle's "
                "programs and its guarantee would not follow. Restore the values under 'exported' "
                f"in {REBUILD}. For other settings, calibrate and export again."
            )


def intact(folder: Path, manifest: Manifest, name: str) -> Path:
    """Return the path of a bundle's file, after verifying its checksum."""
    path = folder / name
    inside = folder.resolve() in path.parent.resolve().joinpath(path.name).parents
    if not inside or not path.is_file() or file_checksum(path) != manifest.files.get(name):
        raise UserError(f"{path} is missing, or is not the file that was exported. {REMEDY}")
    return path


def raw_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the unvalidated `bundle.json` of any format, or None if the folder is no bundle."""
    try:
        found = read_json(folder / MANIFEST)
    except UserError:
        return None
    return found if isinstance(found, dict) and found.get("kind") == KIND else None


def read_manifest(folder: Path) -> Manifest:
    """Read and validate `bundle.json`, upgrading it if it has an earlier format."""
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
