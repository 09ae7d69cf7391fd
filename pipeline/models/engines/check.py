"""Holding a rewritten network against the original."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Runnable = Callable[..., Sequence[Tensor]]
Rewritten = TypeVar("Rewritten", bound=Runnable)

_TOLERANCE = 1e-4
"""As a share of an output's largest value."""


class RewriteCheck:
    """What a network makes of a few images, which any rewrite of it must repeat.

    The last image is made blank. A network that gives NaN for it is never rewritten, since a fused
    ReLU would turn that into 0, and so into a score that looks sound.
    """

    def __init__(self, original: Runnable, *images: Tensor) -> None:
        self._images = [each.clone() for each in images]
        for each in self._images:
            each[-1] = 0
        self._expected = self._outputs(original)

    def faithful(self, rewrite: Callable[[], Rewritten]) -> Rewritten | None:
        """The rewritten network, if it can be made and agrees with the original to rounding."""
        try:
            with torch.no_grad():
                rewritten = rewrite()
            found = self._outputs(rewritten)
        except Exception:  # tracing fails in many ways on code with data-dependent branches
            return None
        for ours, theirs in zip(found, self._expected, strict=True):
            largest = float(theirs.nan_to_num(neginf=0).abs().max()) if theirs.numel() else 0.0
            if ours.shape != theirs.shape:
                return None
            if not torch.allclose(ours, theirs, 0, _TOLERANCE * largest):
                return None
        return rewritten

    def _outputs(self, network: Runnable) -> list[Tensor]:
        with torch.no_grad():
            return [out.double() for out in network(*(each.clone() for each in self._images))]
