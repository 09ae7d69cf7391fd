"""Softmax arithmetic that keeps its precision when one class has nearly all the probability."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def top_mask(values: Tensor) -> Tensor:
    """A one-hot mask of each row's argmax."""
    import torch

    classes = torch.arange(values.shape[-1], device=values.device)
    return classes == values.argmax(-1, keepdim=True)


def log_probabilities(logits: Tensor) -> Tensor:
    """log softmax, whose top entry stays distinct from 0 however small the others are."""
    top = top_mask(logits)
    shifted = logits - logits.gather(-1, logits.argmax(-1, keepdim=True))
    return shifted - shifted.exp().masked_fill(top, 0).sum(-1, keepdim=True).log1p()


def other_mass(probabilities: Tensor) -> Tensor:
    """1 − max p, as the sum of the other probabilities."""
    return probabilities.masked_fill(top_mask(probabilities), 0).sum(-1)


def entropy_of(probabilities: Tensor) -> Tensor:
    """−Σ p log p, with 0 log 0 = 0, and the top class's log taken from the others' mass."""
    others = probabilities.masked_fill(top_mask(probabilities), 0)
    rest = others.sum(-1)
    logs = others.masked_fill(others == 0, 1).log()
    return -(others * logs).sum(-1) - (1 - rest) * (-rest).log1p()
