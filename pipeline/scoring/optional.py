"""Adding the scores that a run has only on request, and refusing what it cannot have."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.progress import Progress
from pipeline.scores.registry import OPTIONAL_SCORES, SCORES, settings_of
from pipeline.scores.settings import ScoreSettings
from store.display import average_name
from store.errors import UserError, listed, unknown
from store.records import RunRecord
from store.wording import command, option

ALL = "all"

_NEEDS_IMAGES = "gradients through the network, and so the images, which `rescore` does not read"


def optional_names(given: Sequence[str]) -> list[str]:
    """The optional scores among some names. Every run has the others anyway."""
    names: list[str] = []
    for each in given:
        name = each.removeprefix(average_name(""))
        if name == ALL:
            names += OPTIONAL_SCORES
        elif name in OPTIONAL_SCORES:
            names.append(name)
        elif name not in SCORES:
            raise unknown("optional score", each, [*OPTIONAL_SCORES, ALL])
    return list(dict.fromkeys(names))


def from_stored_outputs(
    run: RunRecord, asked: Sequence[str], settings: Mapping[str, Any], progress: Progress
) -> list[str]:
    """The same for a job without images. Asking for all passes over those that need them."""

    def remedy(names: str | list[str], **changed: Any) -> str:
        if not run.has_networks:
            return "An imported run has neither."
        return f"Use `{command('score', run.run, with_=names, **changed)}`."

    for name in optional_names([each for each in asked if each != ALL]):
        if OPTIONAL_SCORES[name].perturbations:
            raise UserError(f"The score {name!r} takes {_NEEDS_IMAGES}. {remedy(name)}")
    for name, score in OPTIONAL_SCORES.items():
        own = {setting.name for step in score.perturbations for setting in step.settings}
        if changed := {each: value for each, value in settings.items() if each in own}:
            raise UserError(
                f"New settings of {name!r} take {_NEEDS_IMAGES}. {remedy(name, **changed)}"
            )
    names = optional_names(asked)
    if passed := [name for name in names if OPTIONAL_SCORES[name].perturbations]:
        progress.note(f"{listed(passed)} take {_NEEDS_IMAGES}. {remedy(passed)}")
    return [name for name in names if name not in passed]


def check_has_score(setting: str) -> None:
    """Refuse the setting of an optional score, which the run is known to lack."""
    for name, score in OPTIONAL_SCORES.items():
        if setting in settings_of([score]):
            raise UserError(
                f"{option(setting)} belongs to the score {name!r}, which the run lacks. Add "
                f"{option('with_', name)}."
            )


def yielding_to_custom(
    old: ScoreSettings, new: ScoreSettings, added: Sequence[str], progress: Progress
) -> ScoreSettings:
    """Without the optional scores whose names the user's own scores have."""
    taken = [name for name in new.custom if name in OPTIONAL_SCORES]
    for name in taken:
        if name in added or name not in old.custom:
            progress.note(
                f"{name!r} is also a built-in score's name. In this run it stays the custom score. "
                "Give it another name to have both."
            )
    return new.having(dropped=taken)
