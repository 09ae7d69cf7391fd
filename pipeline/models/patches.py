"""`PatchNetwork`: a network that also returns a feature vector for each patch of the image.

The patches are the tokens of a vision transformer, or the cells of a feature map. Their features
join an early block, which sees texture, and a late one, which sees parts. The blocks are found by
one probe, so this works on any network.
"""

import math
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.models.network import Network, named_tensors, probe_images

_DEPTHS = 0.25, 0.75
"""Where the two blocks are, as shares of all blocks."""
_MIN_SIDE, _MAX_SIDE = 8, 64
"""A grid with fewer patches a side is too coarse to locate a defect. Finer ones are pooled."""
_MAX_EXTRA_TOKENS = 9
"""Class and register tokens, which come before the patches."""
_CONTAINERS = nn.Sequential, nn.ModuleList


class NoPatchesError(Exception):
    """No layer of a network gives a grid of features."""


class _Block(NamedTuple):
    """A module whose output is a grid of patches."""

    name: str
    layout: Literal["channels first", "channels last", "tokens"]
    rows: int
    columns: int

    def feature_map(self, output: Tensor) -> Tensor:
        """Reshape the block's output to (N, C, rows, columns)."""
        if self.layout == "tokens":
            patches = output[:, -self.rows * self.columns :]
            output = patches.unflatten(1, (self.rows, self.columns))
        return output if self.layout == "channels first" else output.permute(0, 3, 1, 2)


class PatchNetwork(Network):
    """Returns (logits, features, patches), the last shaped (N, rows, columns, width).

    Raises:
        NoPatchesError: The network has no grid of features, as an MLP has none.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network.body, network.spec)
        self._blocks = _chosen(_find_blocks(network))
        late = self._blocks[-1]
        step = math.ceil(max(late.rows, late.columns) / _MAX_SIDE)
        self._grid = max(1, late.rows // step), max(1, late.columns // step)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        found: list[Tensor] = []

        def record(block: _Block, _layer: nn.Module, _given: Any, output: Any) -> None:
            cells = _resized(block.feature_map(_first_tensor(output)).float(), self._grid)
            found.append(functional.layer_norm(cells.permute(0, 2, 3, 1), cells.shape[1:2]))

        with ExitStack() as hooks:
            for block in self._blocks:
                layer = self.body.get_submodule(block.name)
                hooks.enter_context(layer.register_forward_hook(partial(record, block)))
            logits, features = super().forward(images)
        # A sum costs half as much to search as a concatenation. Early blocks may be narrower.
        width = max(each.shape[-1] for each in found)
        patches = torch.stack([functional.pad(e, (0, width - e.shape[-1])) for e in found]).sum(0)
        is_mirrored = self.spec.view is not None and self.spec.view.mirror
        return logits, features, patches.flip(2) if is_mirrored else patches


def has_patches(network: Network) -> bool:
    """Whether a network has a feature map or patch tokens."""
    return bool(_find_blocks(network))


def _resized(cells: Tensor, grid: tuple[int, int]) -> Tensor:
    factors = [max(1, have // want) for have, want in zip(cells.shape[2:], grid, strict=True)]
    if factors != [1, 1]:
        cells = functional.avg_pool2d(cells, factors)
    if cells.shape[2:] != grid:
        cells = functional.interpolate(cells, grid, mode="bilinear")
    return cells


def _chosen(blocks: list[_Block]) -> list[_Block]:
    """Return the blocks at `_DEPTHS`, or the last ones before them whose grid is fine enough."""
    if not blocks:
        raise NoPatchesError
    sides = [max(each.rows, each.columns) for each in blocks]
    fine = [place for place, side in enumerate(sides) if side >= min(_MIN_SIDE, max(sides))]
    places = {
        max((place for place in fine if place < math.ceil(depth * len(blocks))), default=fine[0])
        for depth in _DEPTHS
    }
    return [blocks[place] for place in sorted(places)]


def _find_blocks(network: Network) -> list[_Block]:
    """List the outermost members of a `Sequential` or `ModuleList` that give a grid, as they run.

    In a network with no such members, they are the innermost layers that give one.
    """
    modules, images = dict(network.body.named_modules()), probe_images(network.spec.preprocess)
    calls: list[tuple[str, Tensor]] = []

    def record(name: str, _layer: nn.Module, _given: Any, output: Any) -> None:
        calls.append((name, _first_tensor(output)))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in modules.items():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        network(images.clone())
    counts = Counter(name for name, _ in calls)
    grids = [
        block
        for name, output in calls
        if counts[name] == 1 and (block := _as_block(name, output.shape, images.shape))
    ]
    listed = [e for e in grids if isinstance(modules[e.name.rpartition(".")[0]], _CONTAINERS)]
    outermost = [e for e in listed if not any(e.name.startswith(f"{o.name}.") for o in listed)]
    return outermost or [e for e in grids if not any(modules[e.name].children())]


def _first_tensor(output: Any) -> Tensor:
    return next((tensor for _, tensor in named_tensors(output)), torch.empty(0))


def _as_block(name: str, shape: torch.Size, input_shape: torch.Size) -> _Block | None:
    """Describe an output whose shape is that of a grid with the images' aspect ratio."""
    batch, _, height, width = input_shape
    if len(shape) not in (3, 4) or shape[0] != batch:
        return None
    if len(shape) == 4:
        options = [
            _Block(name, "channels first", shape[2], shape[3]),
            _Block(name, "channels last", shape[1], shape[2]),
        ]
    else:
        options = [
            _Block(name, "tokens", height // side, width // side)
            for side in range(1, min(height, width))
            if 0 <= shape[1] - (height // side) * (width // side) <= _MAX_EXTRA_TOKENS
        ]
    for each in options:
        has_ratio = abs(each.rows * width - each.columns * height) < max(height, width)
        channels = shape[1] if each.layout == "channels first" else shape[-1]
        if has_ratio and each.rows * each.columns > 1 and channels > 1:
            return each
    return None
