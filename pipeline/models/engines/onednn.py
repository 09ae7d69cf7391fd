"""Float32 layers on oneDNN, with packed weights, and an add and a ReLU in the same pass."""

from typing import Any

import torch
from torch import Tensor, nn

LARGE_LINEAR = 1 << 15
"""The weights from which a linear layer is worth packing."""


class FusedLayer(nn.Module):
    """Called with its input, and perhaps with what is added to its result before any ReLU."""

    in_place = False
    """Whether the sum may overwrite what is added, which saves a pass over new memory."""


class FusedConv(FusedLayer):
    """A convolution."""

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        self._geometry = [list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups]
        self._packed: tuple[object, Tensor] = (None, conv.weight.detach())
        self._bias = None if conv.bias is None else conv.bias.detach()
        self._relu = relu

    def _weight_for(self, x: Tensor) -> Tensor:
        """The weights in the layout that oneDNN wants for this input, kept until that changes.

        In another layout, one image can take ten times as long.
        """
        wanted, (kept, weight) = (x.shape, torch.get_num_threads()), self._packed
        if kept != wanted:
            dense = weight.to_dense().contiguous(memory_format=torch.channels_last)
            weight = torch.ops.mkldnn._reorder_convolution_weight(dense, *self._geometry, x.shape)
            self._packed = wanted, weight
        return weight

    def forward(self, x: Tensor, added: Tensor | None = None) -> Any:
        convolve = torch.ops.mkldnn._convolution_pointwise
        layer = (self._weight_for(x), self._bias, *self._geometry)
        if added is None:
            return convolve.default(x, *layer, "relu" if self._relu else "none", [], "")
        fused: tuple[Any, ...] = ("add", None, "relu" if self._relu else None, [], "")
        if self.in_place:
            return torch.ops.mkldnn._convolution_pointwise_.binary(added, x, *layer, *fused)
        return convolve.binary(x, added, *layer, *fused)


class FusedLinear(FusedConv):
    """A linear layer as a 1×1 convolution over one row of pixels.

    That is oneDNN's fastest product with packed weights: with AVX2, its own linear layer is a
    sixth slower. torch's goes to MKL, which reaches half of the rate on AMD's CPUs with AVX-512.
    """

    def __init__(self, linear: nn.Linear, relu: bool) -> None:
        conv = nn.Conv2d(linear.in_features, linear.out_features, 1, device="meta")
        conv.weight = nn.Parameter(linear.weight.detach()[:, :, None, None], requires_grad=False)
        conv.bias = linear.bias
        super().__init__(conv, relu)

    def forward(self, x: Tensor, added: Tensor | None = None) -> Any:
        result = super().forward(_as_pixels(x), None if added is None else _as_pixels(added))
        return result.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _as_pixels(rows: Tensor) -> Tensor:
    return rows.contiguous().view(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
