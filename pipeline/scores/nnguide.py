"""NNGuide: the energy, guided by the nearest confident training features."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, Setting, fitted, member_score
from pipeline.scores.fit import unit

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


K = Setting(
    "nnguide_k",
    int,
    10,
    "NNGuide's number of neighbours, k.",
    {"ge": 1},
    candidates=(1, 3, 10, 30, 100, 300),
)


class Guides(NamedTuple):
    """The L2-normalised feature bank in float32, each row scaled by its logits' logsumexp."""

    bank: Tensor


@fitted(Guides, stored=False)
def guides(fit: Fit, head: Head) -> Guides:
    """Weight each normalised training feature by its confidence, the logsumexp of its logits."""
    import torch

    confidence = torch.cat([head(h.double()).logsumexp(-1) for h in fit.bank.split(1024)])
    return Guides(unit(fit.bank) * confidence.float()[:, None])


@member_score(
    label="NNGuide",
    definition="−LSE(z) · the mean of the k largest LSE(zᵢ) cos(h, hᵢ) over training images i",
    paper="Park et al., 2023",
    settings=[K],
    uses={"guides": guides},
    optional=True,
    position=22,
)
def nnguide(features: Tensor, head: Head, guides: Guides, nnguide_k: int) -> Tensor:
    """The base confidence times its guidance."""
    if nnguide_k > len(guides.bank):
        raise InapplicableError(
            f"The setting nnguide_k is above the {len(guides.bank)} fit features that are kept."
        )
    guidance = (unit(features).float() @ guides.bank.T).topk(nnguide_k).values.double().mean(-1)
    return -guidance * head(features).logsumexp(-1)
