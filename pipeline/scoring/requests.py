"""What a user asks to have scored, and how a run's scores are to change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from pipeline.data.benchmarks import find_benchmark
from pipeline.data.containers import named_datasets
from pipeline.data.references import DataRef, data_ref
from pipeline.data.spec import split_named
from pipeline.device import Compute
from pipeline.progress import Progress
from pipeline.runs import check_name
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.custom import CustomScores
from pipeline.scoring.custom_settings import CustomSettings
from pipeline.scoring.recipe import changed_settings
from store.corruptions import Corruption
from store.db.files import Files
from store.errors import DataWarning, UserError
from store.records import CALIBRATION, ID, Role, RunRecord
from store.wording import NAME, SOURCE, Placeholder, option

Where = TypeVar("Where")


@dataclass(frozen=True)
class Request(Generic[Where]):
    """A dataset to add to a run."""

    name: str
    role: Role
    where: Where


def dataset_requests(given: Mapping[Role, Any]) -> list[Request[DataRef]]:
    """Requests from what the user gave for each role, which may be None.

    The ID and calibration sets are one dataset each. Other roles take a dict of names, a list, or
    one dataset, and their texts may be NAME=SOURCE.
    """
    requests = []
    for role, data in given.items():
        if data is None:
            continue
        if role in (ID, CALIBRATION):
            requests.append(Request(role, role, data_ref(data)))
        else:
            requests += [_request(role, name, each) for name, each in named_datasets(data)]
    return requests


def _request(role: Role, name: str | None, data: Any) -> Request[DataRef]:
    if name is None and isinstance(data, str):
        name, ref = split_named(data, data_ref)
    else:
        # A shifted set is meant to be other images, also where a transform makes it of ID files.
        ref = data_ref(data, originals=role != "shift")
    return Request(ref.name if name is None else name, role, ref)


def benchmark_requests(
    name: str, folder: Path, progress: Progress
) -> tuple[list[Request[DataRef]], DataRef | None]:
    """Those of a benchmark's datasets that are in the folder, and its fit data if that is."""
    benchmark = find_benchmark(name, folder)
    for missing in benchmark.missing:
        progress.warn(str(missing), DataWarning)
    requests = [
        Request(each.name, each.role, data_ref(each.spec))
        for each in benchmark.present
        if each.role != "fit"
    ]
    if not requests:
        remedy = option("data_root", Placeholder("FOLDER"))
        raise UserError(f"{folder.resolve()} has none of the sets of {name}. Give {remedy}.")
    fit = next((data_ref(each.spec) for each in benchmark.present if each.role == "fit"), None)
    return requests, fit


def check_requests(requests: Sequence[Request[Any]]) -> None:
    """Each dataset needs a name of its own."""
    names = [request.name for request in requests]
    for request in requests:
        check_name("dataset", request.name)
        renamed = option(request.role, {NAME: SOURCE})
        if request.name in (ID, CALIBRATION) and request.name != request.role:
            raise UserError(
                f"The name {request.name!r} belongs to {option(request.name, SOURCE)}. "
                f"Give the dataset another: {renamed}."
            )
        if names.count(request.name) > 1:
            raise UserError(f"Two datasets are named {request.name!r}. Name them with {renamed}.")


@dataclass(frozen=True)
class Changes:
    """Changes to the settings of a run's scores."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    custom: CustomScores = None
    dropped: Sequence[str] = ()
    newest: bool = False
    """Whether the run moves to the newest scores."""
    added: Sequence[str] = ()
    """Optional built-in scores."""
    custom_settings: CustomSettings = None

    def applied(self, files: Files, run: RunRecord, progress: Progress) -> ScoreSettings:
        return changed_settings(
            files, run, progress, self.settings, self.custom, self.dropped, self.newest,
            self.added, self.custom_settings,
        )  # fmt: skip

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass(frozen=True)
class ScoreJob:
    """A request to score. Without datasets, it brings the run's own up to date."""

    run: str
    requests: Sequence[Request[DataRef]]
    compute: Compute
    fit: DataRef | None = None
    changes: Changes = field(default_factory=Changes)
    overwrite: bool = False
    skip_unreadable: bool = False
    ignore_labels: bool = False
    corrupt: Sequence[Corruption] = ()

    @property
    def is_bare(self) -> bool:
        """Whether it asks for nothing new, and so for a check of everything."""
        return not (self.requests or self.corrupt or self.fit or self.changes)
