"""The likelihood of curated data (Wang & Aitchison, 2021, Eq. 2 to 10).

S annotators each draw a label from p = softmax(z). An image keeps its label y if all agree,
with probability p_y^S, and is otherwise undefined. The bias c shifts the odds of that.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pipeline.scores.probabilities import log_probabilities, top_mask

if TYPE_CHECKING:
    from torch import Tensor


def log_disagreement(log_p: Tensor, annotators: int) -> Tensor:
    """log(1 − Σ p^S) (Eq. 3), which is −inf from a logit gap of 20 if computed as written.

    With m the top class, 1 − p_m^S = (Σ_{y≠m} p_y)(Σ_{i<S} p_m^i) = e^a needs no subtraction, and
    the rest, e^b = Σ_{y≠m} p_y^S, is at most a third of it.
    """
    import torch

    others = log_p.masked_fill(top_mask(log_p), -math.inf)
    log_top = log_p.gather(-1, log_p.argmax(-1, keepdim=True))
    powers = torch.arange(annotators, dtype=log_p.dtype, device=log_p.device)
    a = others.logsumexp(-1) + (powers * log_top).logsumexp(-1)
    b = (annotators * others).logsumexp(-1)
    return a + (-(b - a).exp()).log1p()


def undefined_log_odds(logits: Tensor, annotators: int, bias: Tensor | float) -> Tensor:
    """The log-odds of Eq. 8: c + log(1 − Σ p^S) − LSE(S log p)."""
    log_p = log_probabilities(logits)
    return bias + log_disagreement(log_p, annotators) - (annotators * log_p).logsumexp(-1)


def curated_log_likelihood(logits: Tensor, annotators: int, bias: Tensor | float) -> Tensor:
    """log P(Undef) in column 0 (Eq. 8), and log P(y) in column y + 1 (Eq. 9)."""
    import torch

    log_p = log_probabilities(logits)
    undefined = bias + log_disagreement(log_p, annotators)
    return torch.cat([undefined.unsqueeze(-1), annotators * log_p], -1).log_softmax(-1)
