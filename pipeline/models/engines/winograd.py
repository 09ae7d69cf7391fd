"""3×3 convolutions by Winograd's F(4×4, 3×3), with a quarter of the multiplications.

Each 6×6 tile d of the input gives 4×4 outputs as Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A (Lavin & Gray, 2016).
Summed over the channels, the products are 36 matrix products.
"""

import math

import torch
from torch import Tensor, nn

from pipeline.models.engines.graphs import Shape
from pipeline.models.engines.onednn import FusedLayer

LEAST_BATCH = 8
"""From this many images of 224 px, the last stage of a ResNet has enough tiles."""

_LEAST_CHANNELS = 128
"""Below this, the transforms cost what the products save."""
_LEAST_TILES = 32
"""Fewer don't pay for reading weights that are four times as large."""

_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
"""Where the polynomials are evaluated, besides infinity. These round less than 0, ±1 and ±2."""


def _evaluation(terms: int) -> Tensor:
    """From the coefficients of a polynomial to its values at the points."""
    rows = [[point**power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)


def suits_winograd(conv: nn.Conv2d, input_shape: Shape) -> bool:
    """Whether it is faster for batches of that shape, which is known only for AVX2."""
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return False
    images, channels, height, width = map(int, input_shape)
    plain = conv.stride == conv.dilation == conv.padding == (1, 1) and conv.groups == 1
    tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
    wide = min(channels, conv.out_channels) >= _LEAST_CHANNELS
    return conv.kernel_size == (3, 3) and plain and wide and tiles >= _LEAST_TILES


class WinogradConv(FusedLayer):
    """A 3×3 convolution with stride 1 and padding 1."""

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        a, g = _evaluation(4).T.contiguous(), _evaluation(3)
        b = torch.linalg.inv(_evaluation(6)).T.contiguous()
        self._of_input, self._of_output = torch.kron(b, b).float(), torch.kron(a, a).float()
        taps = conv.weight.detach().double().permute(2, 3, 1, 0).reshape(9, -1)
        self._weight = (torch.kron(g, g) @ taps).float().view(36, conv.in_channels, -1)
        self._bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias.detach()
        self._relu = relu

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        images, channels, height, width = x.shape
        down, across = math.ceil(height / 4), math.ceil(width / 4)
        margins = (0, 0, 1, 4 * across + 1 - width, 1, 4 * down + 1 - height)
        padded = nn.functional.pad(x.permute(0, 2, 3, 1), margins)
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
        transformed = (self._of_input @ tiles.reshape(36, -1)).view(36, -1, channels)
        products = torch.bmm(transformed, self._weight)
        outputs = (self._of_output @ products.view(36, -1)).view(4, 4, images, down, across, -1)
        whole = x.new_empty(images, down, 4, across, 4, len(self._bias))
        torch.add(outputs.permute(2, 3, 0, 4, 1, 5), self._bias, out=whole)
        result = whole.view(images, 4 * down, 4 * across, -1)[:, :height, :width].contiguous()
        result = result.permute(0, 3, 1, 2)
        if added is not None:
            result += added
        return result.relu_() if self._relu else result
