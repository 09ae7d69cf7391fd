"""The log-odds that annotators would disagree, and so leave an image's label undefined."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.curation import undefined_log_odds
from pipeline.scores.declaration import ensemble_score, member_score

if TYPE_CHECKING:
    from torch import Tensor

    from store.records import Member


@member_score(
    label="Undefined log-odds",
    definition="c + log(1 − Σ p^S) − LSE(S log p): the log-odds of an undefined label. "
    "S = 10 and c = 0, unless trained with `bayes-oe`",
    paper="Wang & Aitchison, 2021",
    position=6,
)
def undef_logit(logits: Tensor, member: Member) -> Tensor:
    """Eq. 8 of the paper, with the member's own S and c where it learned them."""
    return undefined_log_odds(logits, member.annotators or 10, member.undef_bias or 0.0)


@ensemble_score(
    label="Ensemble undefined log-odds",
    definition="The log-odds of the mean probability of an undefined label",
    paper="Wang & Aitchison, 2021",
    uses={"log_odds": undef_logit},
    counterpart="undef_logit",
    position=4,
)
def ens_undef_logit(log_odds: Tensor) -> Tensor:
    """Both means are taken in logs, where their common divisor cancels."""
    return _log_sigmoid(log_odds).logsumexp(0) - _log_sigmoid(-log_odds).logsumexp(0)


def _log_sigmoid(x: Tensor) -> Tensor:
    """A stable `logsigmoid`. ONNX would compute log(sigmoid(x)), which underflows to −inf."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p()
