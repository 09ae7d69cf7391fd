"""What a user asks to have scored, and how a run's scores are to change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pipeline.data.spec import split_named
from pipeline.runs import check_name
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.custom import keep_custom, parse_custom
from store.db.files import Files
from store.errors import UserError, unknown
from store.records import CALIBRATION, ID, Role, RunRecord

Where = TypeVar("Where")


@dataclass(frozen=True)
class Request(Generic[Where]):
    """A dataset to add to a run."""

    name: str
    role: Role
    where: Where


def parse_requests(
    texts: Mapping[Role, Sequence[str | None]],
    parse: Callable[[str], Where],
    default_name: Callable[[Where], str],
) -> list[Request[Where]]:
    """Requests from the values of --id, --calibration, --ood and --shift."""
    requests = []
    for role, given in texts.items():
        for text in [text for text in given if text is not None]:
            name, where = (
                (role, parse(text)) if role in (ID, CALIBRATION) else split_named(text, parse)
            )
            requests.append(Request(name or default_name(where), role, where))
    return requests


def check_requests(requests: Sequence[Request[Any]]) -> None:
    """Each dataset needs a name of its own."""
    names = [request.name for request in requests]
    for request in requests:
        check_name("dataset", request.name)
        if request.name in (ID, CALIBRATION) and request.name != request.role:
            raise UserError(
                f"The name {request.name!r} belongs to --{request.name}. "
                f"Give the dataset another: --{request.role} NAME=SOURCE."
            )
        if names.count(request.name) > 1:
            raise UserError(f"Two datasets are named {request.name!r}. Name them with NAME=SOURCE.")


@dataclass(frozen=True)
class Changes:
    """Changes to the settings of a run's scores."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    custom: Sequence[str] = ()
    dropped: Sequence[str] = ()

    def applied(self, files: Files, run: RunRecord) -> ScoreSettings:
        settings = ScoreSettings.parse({**run.scoring, **self.settings})
        custom = dict(settings.custom)
        for name in self.dropped:
            if custom.pop(name, None) is None:
                raise unknown("custom score", name, settings.custom)
        for name, code in [parse_custom(text) for text in self.custom]:
            custom[name] = keep_custom(code, files.run_folder(run.run))
        return settings.model_copy(update={"custom": custom})
