"""The registry of built-in scores and their settings. It imports neither torch nor pydantic."""

import importlib
import pkgutil
from collections.abc import Iterable

import pipeline.scores
from pipeline.scores.declaration import Score, Setting

_NOT_SCORES = ("registry", "scorer", "settings")

_COMMON_SETTINGS = (
    Setting(
        "temperature",
        float,
        1.0,
        "The softmax temperature, which divides the logits.",
        {"ge": 1e-6, "le": 1e6},
    ),
    Setting(
        "bank_size",
        int,
        50_000,
        "How many training features are kept, such as for kNN.",
        {"ge": 1, "le": 1_000_000},
    ),
)


def _discover() -> Iterable[Score]:
    found: dict[str, Score] = {}
    for module in pkgutil.iter_modules(pipeline.scores.__path__):
        if module.name in _NOT_SCORES:
            continue
        for each in vars(importlib.import_module(f"pipeline.scores.{module.name}")).values():
            if isinstance(each, Score) and found.setdefault(each.name, each) is not each:
                raise TypeError(f"The score {each.name!r} is declared twice.")
    return found.values()


def _in_order(scores: Iterable[Score]) -> dict[str, Score]:
    """Scores by name in display order, member scores first."""
    ordered = sorted(scores, key=lambda s: (s.level != "member", s.position, s.name))
    return {score.name: score for score in ordered}


def settings_of(scores: Iterable[Score]) -> dict[str, Setting]:
    """The settings of a run that has these scores."""
    own = [setting for score in scores for step in score.steps for setting in step.settings]
    return {setting.name: setting for setting in (*_COMMON_SETTINGS, *own)}


ALL_SCORES = _in_order(_discover())

SCORES = {name: score for name, score in ALL_SCORES.items() if not score.optional}
"""The scores that every new run has."""

OPTIONAL_SCORES = {name: score for name, score in ALL_SCORES.items() if score.optional}

SETTINGS = settings_of(ALL_SCORES.values())
