"""The registry of built-in scores and their settings. It imports neither torch nor pydantic."""

import importlib
import pkgutil
from collections.abc import Iterable

import pipeline.scores
from pipeline.scores.declaration import Score, Setting
from store.errors import UserError

_NOT_SCORES = ("registry", "scorer", "settings")

FIRST_MEMBER_SCORES = (
    "msp", "entropy", "energy", "max_logit", "gen", "undef_logit", "knn", "mahalanobis",
    "mahalanobis_norm", "rmds", "rmds_norm", "vim", "react", "scale", "fdbd", "nci",
)  # fmt: skip
FIRST_RELEASE = dict.fromkeys(
    (*FIRST_MEMBER_SCORES, "ens_msp", "ens_entropy", "mutual_information", "ens_undef_logit"), 1
)
"""The scores of a run that records no versions. This never changes."""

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


def _discover() -> dict[tuple[str, int], Score]:
    found: dict[tuple[str, int], Score] = {}
    for module in pkgutil.iter_modules(pipeline.scores.__path__):
        if module.name in _NOT_SCORES:
            continue
        for each in vars(importlib.import_module(f"pipeline.scores.{module.name}")).values():
            if not isinstance(each, Score):
                continue
            if found.setdefault((each.name, each.version), each) is not each:
                raise TypeError(f"Version {each.version} of {each.name!r} is declared twice.")
    return found


def in_order(scores: Iterable[Score]) -> dict[str, Score]:
    """Scores by name in display order, member scores first. The newest version wins."""
    ordered = sorted(scores, key=lambda s: (s.level != "member", s.position, s.name, s.version))
    return {score.name: score for score in ordered}


def settings_of(scores: Iterable[Score]) -> dict[str, Setting]:
    """The settings of a run that has these scores."""
    own = [setting for score in scores for step in score.steps for setting in step.settings]
    return {setting.name: setting for setting in (*_COMMON_SETTINGS, *own)}


def find_score(name: str, version: int) -> Score:
    """One version of a built-in score."""
    if (name, version) not in _DECLARED:
        raise UserError(
            f"The run has version {version} of the score {name!r}, which this release lacks. "
            "Upgrade ood-pipeline."
        )
    return _DECLARED[name, version]


_DECLARED = _discover()

ALL_SCORES = in_order(_DECLARED.values())
"""The newest version of each score."""

SCORES = {name: score for name, score in ALL_SCORES.items() if not score.optional}
"""The scores that every new run has."""

OPTIONAL_SCORES = {name: score for name, score in ALL_SCORES.items() if score.optional}

SETTINGS = settings_of(ALL_SCORES.values())
