"""How far rounding alone can move a score, found by disturbing its inputs in their last digit.

A score's size says nothing of that: an MSP of 1e-20 is exact, and an energy of 1e-7 may be noise.
"""

import numpy as np
import torch
from torch import Tensor

from store.records import Member
from store.stats.metrics import Values

_ROWS = 16
_EPSILON = torch.finfo(torch.float32).eps
_MARGIN = 32
"""The range of many samples' errors, as a multiple of one sample's larger errors."""


def disturbed(
    member: Member, logits: Tensor, features: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """A member's first outputs as another order of float32 arithmetic might have given them."""
    generator = torch.Generator().manual_seed(member.member)

    def noise(*shape: int) -> Tensor:
        return _EPSILON * torch.randn(shape, generator=generator, dtype=torch.float64)

    z = logits[:_ROWS].double()
    sizes = z.abs().nan_to_num(posinf=0)
    # A logit near 0 is a difference of larger numbers, and has their error, as does a whole row.
    sizes = sizes.maximum(sizes.amax(-1, keepdim=True).clamp(max=1))
    z = z + sizes * noise(*z.shape) + sizes.gather(-1, z.argmax(-1, True)) * noise(len(z), 1)
    if features is None:
        return z, None
    h = features[:_ROWS].double()
    return z, h * (1 + noise(*h.shape))


def error(values: Values, of_disturbed: Values) -> float:
    """The range within which a score's values may differ by rounding alone."""
    with np.errstate(invalid="ignore"):
        moves = np.abs(values[: len(of_disturbed)] - of_disturbed)
    # Not the largest: a disturbance that changes a prediction makes some scores jump.
    return _MARGIN * float(np.quantile(np.nan_to_num(moves, posinf=0), 0.9, method="lower"))
