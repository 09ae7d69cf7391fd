"""Scores of one member's logits, shaped (samples, classes). Higher means more OOD."""

from torch import Tensor

from pipeline.scores.curation import undefined_log_odds
from pipeline.scores.probabilities import entropy_of, other_mass, top_mask
from store.records import Member


def msp(logits: Tensor) -> Tensor:
    """1 − max p (Hendrycks & Gimpel, 2017)."""
    return other_mass(logits.softmax(-1))


def entropy(logits: Tensor) -> Tensor:
    """−Σ p log p, in nats."""
    return entropy_of(logits.softmax(-1))


def energy(logits: Tensor) -> Tensor:
    """Free energy, −log Σ exp z (Liu et al., 2020)."""
    return -logits.logsumexp(-1)


def max_logit(logits: Tensor) -> Tensor:
    """−max z."""
    return -logits.amax(-1)


def gen(logits: Tensor) -> Tensor:
    """Generalised entropy, Σ p^0.1 (1 − p)^0.1 over the top 100 classes (Liu et al., 2023)."""
    p = logits.softmax(-1)
    rest = other_mass(p).unsqueeze(-1)
    if p.shape[-1] > 100:
        p = p.topk(100, sorted=False).values
    return ((p * rest.where(top_mask(p), 1 - p)).log() / 10).exp().sum(-1)


def undef_logit(logits: Tensor, member: Member) -> Tensor:
    """The log-odds of an undefined label (Wang & Aitchison, 2021, Eq. 8)."""
    return undefined_log_odds(logits, member.annotators or 10, member.undef_bias or 0.0)
