"""The schema of `bundle.json`, and the names and checksums of a bundle's files."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from datetime import datetime
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

from .errors import UserError, comma_list
from .heatmaps import MapLayer
from .limits import MAX_TEXT_BYTES, in_units
from .pixel_range import PixelRange
from .transform import Transform

FORMAT = 3
KIND = "ood-pipeline bundle"
MANIFEST, CARD, PROGRAM, ONNX = "bundle.json", "README.md", "detector.pt2", "detector.onnx"
REBUILD, TENSORS = "rebuild.json", "rebuild.safetensors"
ONNX_WEIGHTS, PREPROCESS_ONNX = "detector.onnx.data", "preprocess.onnx"
CALIBRATION_SCORES, DRIFT = "calibration.npy", "drift.json"

REMEDY = "Copy the bundle again, or export it again."

Precision = Literal["float32", "bfloat16", "int8"]
Shape = tuple[int, int, int]
T = TypeVar("T")

_READ_ONLY_FIELDS = (
    "threshold", "class_thresholds", "inputs", "pixel_range", "score", "members", "precision",
    "guarantee", "heatmaps",
)  # fmt: skip
"""These are built into the exported programs, or the guarantee depends on them."""


@dataclass(frozen=True)
class ClassGuarantee:
    """The rank and sample count behind one predicted class's threshold."""

    rank: int | None
    """None if the class uses the overall threshold."""
    samples: int


@dataclass(frozen=True)
class Guarantee:
    """The false-alarm guarantee, and the calibration data behind it."""

    false_alarm: float
    confidence: float
    threshold: float
    rank: int
    samples: int
    dataset: str
    split_seed: int | None
    per_class: list[ClassGuarantee] | None = None


@dataclass(frozen=True)
class BundledMember:
    """One network in the program."""

    member: int
    arch: str
    input: int
    """The index of the program input that it takes."""


@dataclass(frozen=True)
class MeasuredRate:
    """The share of a stored dataset that the threshold flags, with Wilson's 95% interval."""

    dataset: str
    role: str
    samples: int
    flagged: int
    low: float
    high: float


@dataclass(frozen=True)
class ExportCheck:
    """The result of checking one exported file against the stored scores."""

    file: str
    against: Literal["images", "outputs"]
    """"images" if the calibration images were run; else stored outputs and synthetic images."""
    samples: int
    largest_difference: float
    relative_difference: float | None = None
    """The largest difference relative to the scores' size or spread. None in format 1."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `bundle.json`."""

    kind: str = KIND
    format: int = FORMAT
    created_at: datetime
    run: str
    score: str
    threshold: float
    class_thresholds: list[float] | None = None
    """A threshold for each predicted class. If given, these replace `threshold`."""
    classes: list[str]
    """Empty for a detector with no classifier."""
    inputs: list[Transform]
    pixel_range: str | None = None
    """The values of black and white in images of over 8 bits, such as `0-4095`."""
    members: list[BundledMember]
    precision: Precision = "float32"
    """The precision in which the networks run."""
    guarantee: Guarantee
    heatmaps: list[MapLayer] = field(default_factory=list)
    """How to read each of `patch_outputs`. Empty if the score uses no patches."""
    rates: list[MeasuredRate]
    warnings: list[str]
    """The detector's known limitations, shown whenever the bundle is loaded."""
    checks: list[ExportCheck]
    versions: dict[str, str]
    rebuildable: bool = False
    """Whether the detector can be rebuilt from its weights if the program fails to load."""
    code: list[str] = field(default_factory=list)
    """The files of user code or pickled modules. Only a rebuild runs them."""
    files: dict[str, str]
    """The SHA-256 of each file, except for this one and the README."""

    def __post_init__(self) -> None:
        if not self.inputs:
            raise FieldError("inputs", "It is empty")
        try:
            _ = self.default_range
        except ValueError as error:
            raise FieldError("pixel_range", str(error)) from error

    @property
    def thresholds(self) -> list[float]:
        """The threshold that applies to each predicted class. With no classes, the only one."""
        return self.class_thresholds or [self.threshold] * max(1, len(self.classes))

    @property
    def shapes(self) -> list[Shape]:
        """The (channels, height, width) of each of the program's inputs."""
        return [(each.channels, *each.shape) for each in self.inputs]

    @property
    def patch_outputs(self) -> list[str]:
        """The names of the program's outputs after the third: each network's patch distances."""
        return numbered("patch_distances", len(self.heatmaps))

    @property
    def default_range(self) -> PixelRange | None:
        """The pixel range for images that state none of their own."""
        return PixelRange.parse(self.pixel_range).as_default() if self.pixel_range else None

    @property
    def identity(self) -> str:
        """A hash of the bundle's files, which copies of the bundle share."""
        return hashlib.sha256(json.dumps(self.files, sort_keys=True).encode()).hexdigest()

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, ensure_ascii=False, default=datetime.isoformat)

    def as_exported(self) -> dict[str, Any]:
        """Return the fields that `refuse_edits` compares with, to store in a checksummed file."""
        written = json.loads(self.to_json())
        return {name: written[name] for name in (*_READ_ONLY_FIELDS, "classes")}

    def refuse_edits(self, exported: Mapping[str, Any], folder: Path) -> None:
        """Raise if a read-only field or the number of classes has changed since the export."""
        original = from_json(Manifest, json.loads(self.to_json()) | {**exported}, folder / REBUILD)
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


def numbered(name: str, count: int) -> list[str]:
    """Name a program's inputs or outputs of one kind. A single one has no number."""
    return [name] if count == 1 else [f"{name}_{place}" for place in range(count)]


# Reading a bundle's files


def manifest_json(folder: Path) -> dict[str, Any]:
    """Read `bundle.json`, checking only that it is a bundle's, and of no newer format."""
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
    if isinstance(found.get("format"), int) and found["format"] > FORMAT:
        raise UserError(
            f"The bundle {folder} has format {found['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade ood-pipeline."
        )
    return found


def read_json(path: Path) -> Any:
    """Read one of a bundle's JSON files, in any encoding that an editor may have saved it in."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is larger than {in_units(MAX_TEXT_BYTES)}. {REMEDY}")
        data = path.read_bytes()
        try:
            return json.loads(data)  # which detects UTF-8, -16 and -32
        except UnicodeDecodeError:
            return json.loads(data.decode("windows-1252"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Correct it.") from error


def intact(folder: Path, manifest: Manifest, name: str) -> Path:
    """Return the path of a bundle's file, after verifying its checksum."""
    path = folder / name
    if folder.resolve() in path.parent.resolve().joinpath(path.name).parents and path.is_file():
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == manifest.files.get(name):
                return path
    raise changed_file_error(path)


def changed_file_error(path: Path) -> UserError:
    """The error for a file that does not have the checksum in `bundle.json`."""
    return UserError(f"{path} is missing, or is not the file that was exported. {REMEDY}")


def read_whole(folder: Path, load: Callable[[Path], T]) -> T:
    """Call `load` on a bundle's folder, and again if an export replaced it in the meantime."""

    def version() -> tuple[Path, object]:
        place = current_location(folder)
        try:
            status = (place / MANIFEST).stat()
        except OSError:
            return place, None
        return place, (status.st_ino, status.st_mtime_ns, status.st_size)

    while True:
        before = version()
        try:
            loaded = load(before[0])
        except Exception:  # a mix of two versions' files can raise anything
            if version() == before:
                raise
            continue
        if version() == before:
            return loaded


def current_location(folder: Path) -> Path:
    """Return `folder`, or the `.previous` folder to which an unfinished export has moved it."""
    if not folder.exists():
        target = folder.resolve()
        for previous in target.parent.glob(".*.previous"):
            if (previous / target.name).exists() and previous.with_suffix(".partial").exists():
                return previous / target.name
    return folder


# From JSON to dataclasses. pydantic would add a dependency to every bundle.


class FieldError(ValueError):
    """A bad value in a JSON file. The arguments are the field's dotted name, and the cause."""

    def in_file(self, path: Path) -> UserError:
        name, cause = self.args
        return UserError(f"{path} is damaged, at {name!r}: {cause.rstrip('.')}. {REMEDY}")


def from_json(kind: type[T], value: Any, path: Path) -> T:
    """Convert JSON from the file `path` to a dataclass, checking the type of each field.

    Unknown fields are ignored, so that a later release can add some within a format.
    """
    try:
        return cast(T, _converted(kind, value, ()))
    except FieldError as error:
        raise error.in_file(path) from error


def _converted(kind: Any, value: Any, keys: tuple[object, ...]) -> Any:
    origin, arguments, name = get_origin(kind), get_args(kind), ".".join(map(str, keys))
    if origin in (Union, UnionType):
        if value is None and NoneType in arguments:
            return None
        # The other alternatives are a number and a pair, as in a size.
        pair = [each for each in arguments if isinstance(value, list) and get_origin(each) is tuple]
        return _converted((*pair, *arguments)[0], value, keys)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        given = {}
        for each in fields(kind):
            if each.name in value:
                given[each.name] = _converted(each.type, value[each.name], (*keys, each.name))
            elif each.default is MISSING and each.default_factory is MISSING:
                raise FieldError(f"{name}.{each.name}".lstrip("."), "It is missing")
        return kind(**given)
    if origin is dict and isinstance(value, dict):
        return {key: _converted(arguments[1], each, (*keys, key)) for key, each in value.items()}
    if origin in (list, tuple) and isinstance(value, list):
        kinds = arguments[:1] * len(value) if origin is list or ... in arguments else arguments
        if len(kinds) == len(value):
            return origin(_converted(kinds[i], each, (*keys, i)) for i, each in enumerate(value))
    elif origin is Literal:
        if value in arguments:
            return value
    else:
        with suppress(ValueError, OverflowError):
            if kind is datetime and type(value) is str:
                return datetime.fromisoformat(value)
            is_number = type(value) in (int, float) and math.isfinite(value)
            if is_number and (kind is float or (kind is int and value == int(value))):
                return kind(value)
            if kind in (str, bool) and type(value) is kind:
                return value
    raise FieldError(name, f"It cannot be {json.dumps(value)[:40]}")
