"""Random changes of sharpness, saturation and contrast, for a whole batch at once.

Outliers come from another source than the labelled images, so a network can tell them by their
camera's or their resizing's traces. Jitter widens what counts as an outlier beyond those.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from pipeline.device import to_device

JITTER_DICE = 4
"""Whether an image is changed, and its three factors."""

_LEAST = np.array([1 / 2, 1 / 4, 1 / 2])
_MOST = np.array([8, 4, 2])
"""Of sharpness, saturation and contrast. Factors are uniform in their logarithm."""


def jittered(pixels: Tensor, dice: NDArray[np.float64], share: float) -> Tensor:
    """(N, H, W, 3) images, of which about `share` are changed. `dice` are uniform numbers."""
    chosen = np.flatnonzero(dice[:, 0] < share)
    if not len(chosen):
        return pixels
    factors = _LEAST * (_MOST / _LEAST) ** dice[chosen, 1:]
    rows = to_device(chosen, pixels.device)
    images = enhanced(pixels[rows].float(), to_device(factors.astype(np.float32), pixels.device))
    if not pixels.is_floating_point():
        images = images.round().clamp(0, 255)
    return pixels.index_put((rows,), images.to(pixels.dtype))


def enhanced(images: Tensor, factors: Tensor) -> Tensor:
    """Each image times its (sharpness, saturation, contrast), where 1 changes nothing.

    A factor scales the distance from the image's 3×3 mean, its grey version and its overall mean.
    """
    sharpness, saturation, contrast = factors.T[..., None, None, None]
    padded = pad(images.permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate")
    blurred = avg_pool2d(padded, 3, 1).permute(0, 2, 3, 1)
    images = torch.lerp(blurred, images, sharpness)
    images = torch.lerp(images.mean(-1, keepdim=True), images, saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast)
