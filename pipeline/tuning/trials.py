"""The settings that tuning tries for each score."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from pipeline.scores.declaration import Score
from pipeline.scores.settings import ScoreSettings, Value
from pipeline.scoring.custom import load_custom
from pipeline.scoring.custom_code import KeptFunction
from pipeline.scoring.custom_forms import candidates_of, defaults_of
from store.errors import UserError

MOST_TRIALS = 1000
"""For one score."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One score at some values of its settings."""

    score: Score
    values: dict[str, Value | None]
    """None where the score chooses by itself."""
    settings: ScoreSettings


def plan_trials(settings: ScoreSettings, run_folder: Path) -> dict[str, list[Trial]]:
    """For each score that has candidates, every combination. The first is what the run has.

    A setting that several scores have is tuned for the first, and the others follow.
    """
    trials = {}
    taken: set[str] = set()
    for name, score in settings.built_in.items():
        own = {
            each.name: [each.kind(value) for value in each.candidates]
            for step in score.steps
            for each in step.settings
            if each.candidates and each.name not in taken
        }
        if own and score.level == "member" and name not in settings.custom:
            taken |= own.keys()
            now = {setting: getattr(settings, setting) for setting in own}
            trials[name] = [
                Trial(score, values, settings.model_copy(update=values))
                for values in _combinations(name, now, own)
            ]
    for name, custom in settings.custom.items():
        code = KeptFunction(name, custom, run_folder).function
        if candidates := candidates_of(name, code):
            now = {
                setting: (defaults_of(code) | custom.settings)[setting] for setting in candidates
            }
            trials[name] = []
            for values in _combinations(name, now, candidates):
                changed = custom.model_copy(update={"settings": custom.settings | values})
                trials[name].append(Trial(load_custom(name, changed, run_folder), values, settings))
    return trials


def _combinations(
    score: str, now: dict[str, Any], candidates: dict[str, list[Any]]
) -> list[dict[str, Any]]:
    if (count := math.prod(map(len, candidates.values()))) > MOST_TRIALS:
        raise UserError(
            f"The candidates of {score!r} make {count:,} combinations, and tuning tries at most "
            f"{MOST_TRIALS:,}. List fewer."
        )
    grid = [dict(zip(candidates, values, strict=True)) for values in product(*candidates.values())]
    return [now, *(values for values in grid if values != now)]
