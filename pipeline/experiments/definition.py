"""Reading and checking an experiment's TOML file."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from pipeline.data.benchmarks import Missing, find_benchmark
from pipeline.data.references import DataRef, data_ref
from pipeline.data.spec import parse_source
from pipeline.data.text_files import read_toml
from pipeline.runs import check_name
from pipeline.scores.registry import OPTIONAL_SCORES, SETTINGS, settings_of
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.requests import Request, check_requests, optional_names
from pipeline.settings import Settings, with_underscores
from pipeline.training.settings import TrainSettings, anchored, layered
from store.errors import UserError, unknown
from store.records import Role
from store.wording import option

SHIPPED = Path(__file__).with_name("files")


class _DatasetsTable(Settings):
    benchmark: str | None = None
    id: str | None = None
    calibration: str | None = None
    ood: dict[str, str] = Field(default_factory=dict)
    shift: dict[str, str] = Field(default_factory=dict)


class _ExperimentFile(Settings):
    name: str
    seeds: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1)] = (0,)
    train: dict[str, Any] = Field(default_factory=dict)
    arms: Annotated[dict[str, dict[str, Any]], Field(min_length=1)]
    datasets: dict[str, Any]
    scores: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Repeat:
    """One run of an experiment: an arm (a set of training settings) with one seed."""

    run: str
    arm: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Definition:
    """An experiment, checked as far as that is possible without reading an image."""

    name: str
    repeats: list[Repeat]
    requests: list[Request[DataRef]]
    scores: Mapping[str, Any]
    missing: list[Missing]
    added: list[str]
    """The optional scores that `with` adds."""


def find_definition(name: str) -> Path:
    """Return the path of a user's file, or of the shipped experiment with that name."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = Path(name).expanduser()
    if not path.is_file() and name not in shipped:
        raise unknown("experiment", name, shipped, "Or give the path of a TOML file.")
    return path if path.is_file() else shipped[name]


def read_definition(
    path: Path, data_root: Path | None, seeds: list[int] | None = None
) -> Definition:
    """Read an experiment's file.

    Relative paths start at `data_root`. That defaults to the file's folder, or for a shipped file
    to the working folder.
    """
    shipped = path.parent == SHIPPED
    root = (data_root or (Path() if shipped else path.parent)).resolve()
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Check {option('data_root')}.")
    contents = read_toml(path)
    try:
        file = _ExperimentFile.parse(
            {"name": path.stem} | contents | ({"seeds": seeds} if seeds else {})
        )
        requests, missing = _dataset_requests(_DatasetsTable.parse(file.datasets), root)
        scores, added = _score_settings(with_underscores(file.scores))
        repeats = list(_repeats(file, root))
        return Definition(file.name, repeats, requests, scores, missing, added)
    except UserError as error:
        raise UserError(f"In {path.name}, with data under {root}: {error}") from error


def _score_settings(table: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the settings under [scores], and the optional scores that its `with` adds."""
    wanted = table.pop("with", [])
    added = optional_names(list(map(str, wanted if isinstance(wanted, list) else [wanted])))
    # Every setting is given, so that a line deleted from the file goes back to its default.
    defaults = dict.fromkeys(SETTINGS) | {"precision": "float32", "use_fit": False}
    owners = {s: name for name, each in OPTIONAL_SCORES.items() for s in settings_of([each])}
    chosen = ScoreSettings.newest().having(added)
    for name in table:
        if name not in defaults:
            raise unknown("setting", name, [*defaults, "with"], "[scores] takes no files.")
        if name in owners and name not in chosen.declared:
            raise UserError(
                f"{name} belongs to the optional score {owners[name]!r}. Under [scores], set "
                f"with = {json.dumps([*added, owners[name]])}."
            )
    if not ScoreSettings.newest(**defaults | table).use_fit and chosen.has_patches:
        raise UserError("Patch scores need the training data. Under [scores], set use_fit = true.")
    return defaults | table, added


def _repeats(file: _ExperimentFile, root: Path) -> Iterator[Repeat]:
    """Yield the runs seed by seed, so that an unfinished experiment already compares all arms."""
    if len(set(file.seeds)) < len(file.seeds):
        raise UserError("A seed is listed twice, which would shrink the standard errors.")
    for seed in file.seeds:
        run_of_arm: dict[str, str] = {}
        for arm, table in file.arms.items():
            shared, own = with_underscores(file.train), with_underscores(table)
            settings = anchored(layered(shared, own), root)
            if "seed" in shared | own:
                raise UserError("List the seeds under `seeds`, at the top of the file.")
            if (start := settings.get("init")) in list(file.arms):
                if start not in run_of_arm:
                    raise UserError(f"The arm {arm!r} starts from {start!r}. Put it after that.")
                settings["init"] = run_of_arm[start]
            # Shared settings, such as the outliers, need not apply to every method.
            resolved = TrainSettings.resolve(settings)
            settings = {n: v for n, v in settings.items() if n not in resolved.idle or n in own}
            for name in resolved.sources:
                settings[name] = str(parse_source(settings[name], root))
            run = run_of_arm[arm] = f"{file.name}/{arm}/{seed}"
            check_name("run", run)
            yield Repeat(run, arm, settings | {"seed": seed})


def _dataset_requests(
    wanted: _DatasetsTable, root: Path
) -> tuple[list[Request[DataRef]], list[Missing]]:
    texts: list[tuple[str, Role, str | None]] = [
        ("id", "id", wanted.id),
        ("calibration", "calibration", wanted.calibration),
    ]
    texts += [(name, "ood", text) for name, text in wanted.ood.items()]
    texts += [(name, "shift", text) for name, text in wanted.shift.items()]
    requests = [
        Request(name, role, data_ref(parse_source(text, root)))
        for name, role, text in texts
        if text
    ]
    missing: list[Missing] = []
    if wanted.benchmark:
        benchmark, taken = find_benchmark(wanted.benchmark, root), {each.name for each in requests}
        present = [e for e in benchmark.present if e.name not in taken]
        requests += [Request(e.name, e.role, data_ref(e.spec)) for e in present if e.role != "fit"]
        missing = [
            each for each in benchmark.missing if each.name not in taken and each.role != "fit"
        ]
    check_requests(requests)
    if not {"id", "ood"} <= {each.role for each in requests}:
        raise UserError(
            " ".join(["[datasets] needs an id set and an OOD set.", *map(str, missing)])
        )
    return requests, missing
