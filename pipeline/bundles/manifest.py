"""`bundle.json`: all that a bundle says of itself."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.data.preprocess import Preprocess
from store.errors import UserError

FORMAT = 1
KIND = "ood-pipeline bundle"
MANIFEST, CARD, PROGRAM, ONNX = "bundle.json", "README.md", "detector.pt2", "detector.onnx"

Chance = Annotated[float, Field(gt=0, lt=1)]


class _Record(BaseModel):
    # Unknown fields are ignored, so that a later release can add some within a format.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Guarantee(_Record):
    """What `calibrate` promised, and on what grounds."""

    false_alarm: Chance
    confidence: Chance
    threshold: float
    rank: Annotated[int, Field(ge=1)]
    samples: Annotated[int, Field(ge=1)]
    dataset: str
    split_seed: int | None


class BundledMember(_Record):
    """One network in the program."""

    member: int
    arch: str
    input: int
    """Which of the program's inputs it takes, counted from 0."""


class MeasuredRate(_Record):
    """How much of a stored dataset the calibrated threshold flags, with Wilson's 95% interval."""

    dataset: str
    role: str
    samples: int
    flagged: int
    low: float
    high: float


class Check(_Record):
    """How one of the bundle's programs was checked when it was written."""

    file: str
    against: Literal["images", "outputs"]
    """Stored images and their scores, or else stored outputs and made-up images."""
    samples: int
    largest_difference: float


class Manifest(_Record):
    """docs/detectors.md explains each field."""

    kind: str = KIND
    format: int = FORMAT
    created_at: datetime
    run: str
    score: str
    threshold: float
    classes: list[str]
    inputs: Annotated[list[Preprocess], Field(min_length=1)]
    members: list[BundledMember]
    guarantee: Guarantee
    rates: list[MeasuredRate]
    warnings: list[str]
    checks: list[Check]
    versions: dict[str, str]
    files: dict[str, str]
    """The SHA-256 of each program file."""


def file_digest(path: Path) -> str:
    """A file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def raw_manifest(folder: Path) -> dict[str, Any] | None:
    """The manifest of a bundle of any format; None if the folder is no bundle."""
    try:
        found = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    return found if isinstance(found, dict) and found.get("kind") == KIND else None


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a bundle that this release can read, and whose program is intact."""
    found = raw_manifest(folder)
    if found is None:
        raise UserError(
            f"{folder} is not a bundle: it has no readable {MANIFEST}. Give the folder that "
            "`ood-pipeline export` wrote."
        )
    if isinstance(found.get("format"), int) and found["format"] > FORMAT:
        raise UserError(
            f"The bundle {folder} has format {found['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade ood-pipeline."
        )
    remedy = "Copy the bundle again, or export it again."
    try:
        manifest = Manifest.model_validate(found)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{folder / MANIFEST} is damaged, at {field!r}. {remedy}") from error
    program = folder / PROGRAM
    if not program.is_file() or file_digest(program) != manifest.files.get(PROGRAM):
        raise UserError(f"{program} is missing, or is not the file that was exported. {remedy}")
    return manifest
