"""ViM, virtual-logit matching."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, Setting, fitted, member_score
from pipeline.scores.fit import length
from pipeline.scores.mahalanobis import CORRECTION

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


DIMENSION = Setting(
    "vim_dimension",
    int,
    None,
    "The dimension of ViM's principal subspace. Default 1000 for 2048 or more features, "
    "512 for 768 or more, else half of them; and at most half the fit images.",
    {"ge": 1},
    candidates=(8, 16, 32, 64, 128, 256, 512, 1000),
)

# The rows of a logistic regression's W sum to zero, so its last singular value is float32 rounding.
CUTOFF = Setting(
    "vim_cutoff",
    float,
    1e-5,
    "ViM's pseudo-inverse of the last layer ignores singular values below this share of the "
    "largest. 0 ignores only float64 rounding.",
    {"ge": 0, "lt": 1},
)

_MOST_ROWS = 4096
"""The rows of the head that are factorised at once, which takes three times their memory."""


class ResidualSpace(NamedTuple):
    """The origin −W⁺b, and the axes outside the principal space, scaled by α."""

    origin: Tensor
    axes: Tensor


@fitted(ResidualSpace, settings=[DIMENSION, CUTOFF, CORRECTION])
def residual_space(
    fit: Fit,
    head: Head,
    vim_dimension: int | None,
    vim_cutoff: float,
    small_sample_correction: bool,
) -> ResidualSpace:
    """Fit ViM's residual subspace and its scale α.

    α is the mean top logit divided by the mean residual norm. With few samples, the residual norm
    is cross-validated.
    """
    import torch

    width = fit.width
    default = 1000 if width >= 2048 else 512 if width >= 768 else width // 2
    if small_sample_correction:
        default = min(default, fit.samples // 2)
    dimension = vim_dimension or default
    if dimension >= width:
        raise InapplicableError(f"The setting vim_dimension must be below the {width} features.")
    origin = _origin(head, vim_cutoff)
    variances, axes = torch.linalg.eigh(fit.raw.about(origin))
    if variances[: width - dimension].sum() <= 1e-12 * variances.sum() or fit.samples < 2:
        raise InapplicableError(
            f"The fit features span at most {max(dimension, 1)} dimensions. "
            "Lower the setting vim_dimension."
        )
    axes = axes[:, : width - dimension]
    chunks = fit.bank.split(1024 if len(head.bias) <= _MOST_ROWS else 256)
    top = sum(float(head(h.double()).amax(-1).sum()) for h in chunks)
    if top <= 0:
        raise InapplicableError("The mean top logit on the fit data is not positive.")
    if not (small_sample_correction and fit.scarce):
        residual = _summed_residual(fit.bank, origin, axes)
    else:
        residual = 0.0
        for rows in fit.folds():
            spread = fit.without(rows).raw.about(origin)
            outside = torch.linalg.eigh(spread)[1][:, : width - dimension]
            residual += _summed_residual(fit.bank[rows], origin, outside)
    return ResidualSpace(origin, axes * (top / residual))


def _origin(head: Head, cutoff: float) -> Tensor:
    """−W⁺b. A tall [W b] is first reduced to R of its QR factorisation, with the same solution."""
    import torch

    weight, bias = head.weight, head.bias
    cutoff = cutoff or max(weight.shape) * torch.finfo(weight.dtype).eps
    if len(weight) > _MOST_ROWS:
        triangle = weight.new_empty(0, weight.shape[1] + 1)
        for rows in zip(weight.split(_MOST_ROWS), bias.split(_MOST_ROWS), strict=True):
            triangle = torch.linalg.qr(torch.cat([triangle, torch.column_stack(rows)]), "r").R
        weight, bias = triangle[:, :-1], triangle[:, -1]
    origin: Tensor = -torch.linalg.pinv(weight, rtol=cutoff) @ bias
    return origin


def _summed_residual(features: Tensor, origin: Tensor, axes: Tensor) -> float:
    chunks = features.split(1024)
    return sum(float(((h.double() - origin) @ axes).norm(dim=-1).sum()) for h in chunks)


@member_score(
    label="ViM",
    definition="α‖the part of h + W⁺b outside the principal space‖ − LSE(z)",
    paper="Wang et al., 2022",
    version=3,
    uses={"space": residual_space},
    position=12,
)
def vim(features: Tensor, head: Head, space: ResidualSpace) -> Tensor:
    """The scaled residual is the logit of a virtual OOD class."""
    return length((features - space.origin) @ space.axes) - head(features).logsumexp(-1)
