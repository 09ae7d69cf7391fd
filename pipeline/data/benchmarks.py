"""Benchmark definitions in TOML, and finding their datasets in a data folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pipeline.data.formats.folders import DIRECTORY, mixes_media
from pipeline.data.options import NotFoundError, absolute
from pipeline.data.spec import SourceSpec, parse_source
from pipeline.data.text_files import read_toml
from store.errors import UserError, unknown

Role = Literal["id", "ood", "shift", "calibration", "fit"]

_BUNDLED = Path(__file__).with_name("benchmark_files")


@dataclass(frozen=True)
class BenchmarkSet:
    """A dataset of the benchmark that was found in the data folder."""

    role: Role
    name: str
    spec: SourceSpec


@dataclass(frozen=True)
class Missing:
    """A dataset of the benchmark that was not found, and where to get it."""

    role: Role
    name: str
    looked_for: str
    comes_from: str

    def __str__(self) -> str:
        origin = f" It comes from: {self.comes_from}" if self.comes_from else ""
        return f"{self.name} is missing: looked for {self.looked_for}.{origin}"


@dataclass(frozen=True)
class Benchmark:
    """A benchmark's datasets, split into those that were found and those that are missing."""

    name: str
    description: str
    present: list[BenchmarkSet]
    missing: list[Missing]


class _Set(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1)
    role: Role = "ood"
    source: Annotated[
        list[str],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Field(min_length=1),
    ]
    """Alternative SOURCE texts. The first that exists and is unambiguous is used."""
    group: str | None = Field(None, min_length=1)
    comes_from: str = ""


class _Definition(BaseModel):
    model_config = ConfigDict(extra="forbid")

    description: str = ""
    sets: list[_Set] = Field(min_length=1)


def benchmark_names() -> list[str]:
    """The names of the bundled benchmarks."""
    return sorted(path.stem for path in _BUNDLED.glob("*.toml"))


def find_benchmark(name_or_toml: str, folder: Path) -> Benchmark:
    """Look in `folder` for each dataset of a bundled benchmark or of the user's TOML file."""
    if name_or_toml in benchmark_names():
        path = _BUNDLED / f"{name_or_toml}.toml"
    elif name_or_toml.lower().endswith(".toml"):
        path = absolute(name_or_toml)
    else:
        raise unknown("benchmark", name_or_toml, benchmark_names(), "Or give your own .toml file.")
    definition = _read_definition(path)
    folder = absolute(str(folder))
    if not folder.is_dir():
        raise UserError(f"There is no data folder {folder}. Check the path.")
    try:
        found = [_find(each, folder) for each in definition.sets]
    except UserError as error:
        raise UserError(f"In the benchmark {name_or_toml}: {error}") from error
    return Benchmark(
        path.stem,
        definition.description,
        [each for each in found if isinstance(each, BenchmarkSet)],
        [each for each in found if isinstance(each, Missing)],
    )


def _read_definition(path: Path) -> _Definition:
    try:
        definition = _Definition.model_validate(read_toml(path))
    except ValidationError as error:
        fault = error.errors()[0]
        place = " ".join(str(step + 1 if isinstance(step, int) else step) for step in fault["loc"])
        raise UserError(
            f"{path}, at {place}: {fault['msg']}. Each [[sets]] table takes "
            f"{', '.join(_Set.model_fields)}."
        ) from error
    names = [each.name for each in definition.sets]
    single = [str(each.role) for each in definition.sets if each.role not in ("ood", "shift")]
    for kind, values in (("name", names), ("role", single)):
        if twice := next((value for value in values if values.count(value) > 1), None):
            raise UserError(f"{path} has two sets with the {kind} {twice!r}. Keep one.")
    return definition


def _find(wanted: _Set, folder: Path) -> BenchmarkSet | Missing:
    places = []
    for text in wanted.source:
        try:
            spec = parse_source(text, folder)
            if spec.format.check_files:
                spec.format.check_files(spec.location, spec.options)
        except NotFoundError as error:
            places.append(str(error.path))
            continue
        is_last = text == wanted.source[-1]
        if not is_last and spec.format == DIRECTORY and _is_ambiguous(spec):
            continue
        options = replace(spec.options, group=wanted.group or spec.group)
        return BenchmarkSet(wanted.role, wanted.name, replace(spec, options=options))
    return Missing(wanted.role, wanted.name, " or ".join(dict.fromkeys(places)), wanted.comes_from)


def _is_ambiguous(folder: SourceSpec) -> bool:
    return folder.options.media is None and mixes_media(Path(folder.location))
