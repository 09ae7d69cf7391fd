"""Holding a rewritten network against the original."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from pipeline.data.preprocess import Preprocess
from pipeline.models.network import Normalise, probe_images

Runnable = Callable[..., Sequence[Tensor]]
Rewritten = TypeVar("Rewritten", bound=Runnable)

_TOLERANCE = 1e-4
"""As a share of an output's largest value."""


def check_images(preprocess: Preprocess) -> Tensor:
    """A smooth image, a black one, and one whose inputs are all 0.

    The blank ones are where a network's own scaling is likely to divide by 0.
    """
    images = probe_images(preprocess, 3)
    black = torch.zeros(1, *preprocess.shape, 3, dtype=torch.uint8)
    images[1:2] = Normalise(preprocess).forward(black)
    images[2] = 0
    return images


class RewriteCheck:
    """What a network makes of its `check_images`, which any rewrite of it must repeat.

    A network that gives NaN for one of them is never rewritten, since a fused ReLU would turn that
    into 0, and so into a score that looks sound.
    """

    def __init__(self, original: Runnable, *images: Tensor) -> None:
        self._images = [each.clone() for each in images]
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
