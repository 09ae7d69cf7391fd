"""Every member score. A line here puts it in the store, averaged, and on every page."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.scores import feature_scores, logit_scores

INPUTS = ("logits", "features", "head", "fit", "settings", "member")
"""What a score can ask for, by naming a parameter so."""


@dataclass(frozen=True)
class Score:
    """A function from one member's outputs to one value a sample."""

    function: Callable[..., Any]
    label: str
    needs_raw_logits: bool = False
    """It means nothing on the logs of probabilities."""

    @cached_property
    def needs(self) -> list[str]:
        return [name for name in inspect.signature(self.function).parameters if name in INPUTS]


SCORES = {
    "msp": Score(logit_scores.msp, "MSP"),
    "entropy": Score(logit_scores.entropy, "Entropy"),
    "energy": Score(logit_scores.energy, "Energy", needs_raw_logits=True),
    "max_logit": Score(logit_scores.max_logit, "Max logit", needs_raw_logits=True),
    "gen": Score(logit_scores.gen, "GEN"),
    "undef_logit": Score(logit_scores.undef_logit, "Undefined log-odds"),
    "knn": Score(feature_scores.knn, "kNN"),
    "mahalanobis": Score(feature_scores.mahalanobis, "Mahalanobis"),
    "mahalanobis_norm": Score(feature_scores.mahalanobis_norm, "Mahalanobis, unit norm"),
    "rmds": Score(feature_scores.rmds, "RMDS"),
    "rmds_norm": Score(feature_scores.rmds_norm, "RMDS, unit norm"),
    "vim": Score(feature_scores.vim, "ViM"),
    "react": Score(feature_scores.react, "ReAct"),
    "scale": Score(feature_scores.scale, "SCALE"),
    "fdbd": Score(feature_scores.fdbd, "fDBD"),
    "nci": Score(feature_scores.nci, "NCI"),
}
