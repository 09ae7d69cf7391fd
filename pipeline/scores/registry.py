"""Every score that a file of this package declares. It imports neither torch nor pydantic."""

import importlib
import pkgutil
from collections.abc import Iterable

import pipeline.scores
from pipeline.scores.declaration import Score, Setting
from store.errors import UserError

_BUILT_ON_THE_REGISTRY = ("keywords", "registry", "scorer", "settings", "table")

FIRST_MEMBER_SCORES = (
    "msp", "entropy", "energy", "max_logit", "gen", "undef_logit", "knn", "mahalanobis",
    "mahalanobis_norm", "rmds", "rmds_norm", "vim", "react", "scale", "fdbd", "nci",
)  # fmt: skip
FIRST_RELEASE = dict.fromkeys(
    (*FIRST_MEMBER_SCORES, "ens_msp", "ens_entropy", "mutual_information", "ens_undef_logit"), 1
)
"""The scores of a run that records no versions. This never changes."""

_OF_EVERY_RUN = (
    Setting("temperature", float, 1.0, "Divides the logits.", {"ge": 1e-6, "le": 1e6}),
    Setting("bank_size", int, 50_000, "Fit features kept.", {"ge": 1, "le": 1_000_000}),
)


def _discover() -> dict[tuple[str, int], Score]:
    found: dict[tuple[str, int], Score] = {}
    for module in pkgutil.iter_modules(pipeline.scores.__path__):
        if module.name in _BUILT_ON_THE_REGISTRY:
            continue
        for each in vars(importlib.import_module(f"pipeline.scores.{module.name}")).values():
            if not isinstance(each, Score):
                continue
            if found.setdefault((each.name, each.version), each) is not each:
                raise TypeError(f"Version {each.version} of {each.name!r} is declared twice.")
    return found


def in_order(scores: Iterable[Score]) -> dict[str, Score]:
    """Scores by name, as tables list them: the members' first. Of two versions, the newer."""
    ordered = sorted(scores, key=lambda s: (s.level != "member", s.position, s.name, s.version))
    return {score.name: score for score in ordered}


def settings_of(scores: Iterable[Score]) -> dict[str, Setting]:
    """The settings of a run that has these scores."""
    own = [setting for score in scores for step in score.steps for setting in step.settings]
    return {setting.name: setting for setting in (*_OF_EVERY_RUN, *own)}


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
"""Those that every new run has."""

OPTIONAL_SCORES = {name: score for name, score in ALL_SCORES.items() if score.optional}

SETTINGS = settings_of(ALL_SCORES.values())
