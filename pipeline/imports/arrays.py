"""Validating logits, features and linear heads that the user gives as arrays."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.scores.fit import Head
from store.errors import UserError

Array = NDArray[Any]

MAX_FEATURES = 16_384
"""A covariance matrix of this width takes 2 GiB."""

_CHECKED_ROWS = 1024
_TOLERANCE = 0.03
"""Loose enough for a head that ran in bfloat16."""


def check_finite(rows: Array, what: str, first: int = 0) -> None:
    """Raise for NaN, infinity or values beyond float32. Messages number the rows from `first`."""
    fine = (np.abs(rows) <= np.finfo(np.float32).max).reshape(len(rows), -1).all(-1)
    if not fine.all():
        row = int(fine.argmin())
        found = "NaN" if np.isnan(rows[row]).any() else "an infinite or huge value"
        raise UserError(f"Row {first + row} of {what} has {found}. Correct or remove that row.")


def check_width(width: int, what: str) -> None:
    """Raise if the feature dimension is too large to fit scores on."""
    if not 1 <= width <= MAX_FEATURES:
        raise UserError(
            f"There are {width:,} columns in {what}, and the limit is 1 to {MAX_FEATURES:,}. Give "
            "the pooled input of the last linear layer, shaped (samples, width)."
        )


def linear_head(weight: Array, bias: Array | None, width: int | None, where: str) -> Head:
    """Validate and copy a linear layer's parameters. `width` is the feature dimension, if known."""
    if bias is None:
        raise UserError(f"{where} has `weight` but no `bias`. For a layer without one, give 0.")
    shaped = weight.ndim == 2 and len(weight) >= 2 and width in (None, weight.shape[1])
    if not shaped or weight.dtype.kind not in "fiu":
        raise UserError(
            f"{where} has a `weight` of {weight.dtype} shaped {weight.shape}. It must be numbers "
            f"shaped (classes, {width or 'width'}), as in nn.Linear, with at least 2 classes."
        )
    if bias.shape not in ((), (len(weight),)) or bias.dtype.kind not in "fiu":
        raise UserError(
            f"{where} has a `bias` of {bias.dtype} shaped {bias.shape}. It must be a number for "
            f"each of the {len(weight)} rows of `weight`."
        )
    bias = np.broadcast_to(bias, len(weight))
    check_finite(weight, "`weight`")
    check_finite(bias, "`bias`")
    return Head(*(torch.from_numpy(np.array(each, np.float64)) for each in (weight, bias)))


def check_head(head: Head, features: Array, logits: Array, what: str, raw: bool = True) -> None:
    """Raise unless the head maps the first rows of `features` to their `logits`.

    Unless the logits are `raw`, only their softmax is compared.
    """
    h, given = (torch.from_numpy(np.array(e[:_CHECKED_ROWS], "f8")) for e in (features, logits))
    found = head(h)
    if not raw:
        found, given = found.softmax(-1), given.softmax(-1)
    slack = _TOLERANCE * float(found.abs().max())
    if found.shape != given.shape or not torch.allclose(found, given, 0, slack):
        raise UserError(
            f"{what} are not features @ weight.T + bias. Give the input and the parameters of the "
            "network's last linear layer, with the samples in the order of the logits."
        )
