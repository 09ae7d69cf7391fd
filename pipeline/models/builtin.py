"""The built-in networks for small images."""

from collections import OrderedDict

from torch import Tensor, fx, nn
from torch.nn.functional import adaptive_avg_pool2d, relu


def _conv(width_in: int, width: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(width_in, width, kernel, stride, kernel // 2, bias=False)


class _WideBlock(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(width_in)
        self.conv1 = _conv(width_in, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = _conv(width, width, 3)
        self.shortcut = _conv(width_in, width, 1, stride) if width_in != width else None

    def forward(self, x: Tensor) -> Tensor:
        activated = relu(self.bn1(x), inplace=True)
        hidden = self.dropout(relu(self.bn2(self.conv1(activated)), inplace=True))
        out: Tensor = self.conv2(hidden) + (self.shortcut(activated) if self.shortcut else x)
        return out


def wide_resnet(depth: int, widen: int, classes: int, dropout: float = 0.0) -> nn.Module:
    """A pre-activation Wide ResNet of depth 6n + 4 (Zagoruyko & Komodakis, 2016)."""
    layers: dict[str, nn.Module] = {"conv1": _conv(3, 16, 3)}
    width_in = 16
    for stage, (base, stride) in enumerate([(16, 1), (32, 2), (64, 2)], start=1):
        width = base * widen
        blocks = [_WideBlock(width_in, width, stride, dropout)]
        blocks += [_WideBlock(width, width, 1, dropout) for _ in range((depth - 4) // 6 - 1)]
        layers[f"block{stage}"], width_in = nn.Sequential(*blocks), width
    layers |= {"bn1": nn.BatchNorm2d(width_in), "relu": nn.ReLU(inplace=True)}
    network = _pooled(layers, width_in, classes)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return network


class _BasicBlock(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv(width_in, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3)
        self.bn2 = nn.BatchNorm2d(width)
        projection = [_conv(width_in, width, 1, stride), nn.BatchNorm2d(width)]
        self.shortcut = nn.Sequential(*(projection if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        hidden = relu(self.bn1(self.conv1(x)), inplace=True)
        return relu(self.bn2(self.conv2(hidden)) + self.shortcut(x), inplace=True)


def resnet18_32(classes: int) -> nn.Module:
    """ResNet-18 with a 3×3 stem and no max-pool, with the weight names of OpenOOD's checkpoints."""
    layers: dict[str, nn.Module] = {
        "conv1": _conv(3, 64, 3),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(inplace=True),
    }
    for stage, width in enumerate([64, 128, 256, 512], start=1):
        first = _BasicBlock(width // 2, width, 2) if stage > 1 else _BasicBlock(width, width, 1)
        layers[f"layer{stage}"] = nn.Sequential(first, _BasicBlock(width, width, 1))
    return _pooled(layers, 512, classes)


@fx.wrap
def _pool_to_4(x: Tensor) -> Tensor:
    # Adaptive pooling on MPS needs a size divisible by 4, but 28 px images are 7×7 here.
    uneven = x.device.type == "mps" and x.shape[-1] % 4
    return adaptive_avg_pool2d(x.cpu(), 4).to(x.device) if uneven else adaptive_avg_pool2d(x, 4)


class _PoolTo4(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _pool_to_4(x)


def small_cnn(classes: int, dropout: float = 0.0) -> nn.Module:
    """Four convolutions and a hidden layer, for images from 8 px up."""
    layers: dict[str, nn.Module] = {}
    plan = [(3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)]
    for number, (width_in, width, stride) in enumerate(plan, start=1):
        layers[f"conv{number}"] = _conv(width_in, width, 3, stride)
        layers[f"bn{number}"] = nn.BatchNorm2d(width)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
    layers |= {
        "pool": _PoolTo4(),
        "flatten": nn.Flatten(),
        "hidden": nn.Linear(64 * 16, 128, bias=False),
        "bn": nn.BatchNorm1d(128),
        "relu": nn.ReLU(inplace=True),
        "dropout": nn.Dropout(dropout),
        "fc": nn.Linear(128, classes),
    }
    return nn.Sequential(OrderedDict(layers))


def _pooled(layers: dict[str, nn.Module], width: int, classes: int) -> nn.Module:
    head = {
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(width, classes),
    }
    return nn.Sequential(OrderedDict(layers | head))
