"""A member made ready for fast inference on a device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.device import out_of_memory
from pipeline.models.folding import folded, fused_for_cpu
from pipeline.models.network import Network, Normalise, probe_images, takes_channels_last
from store.errors import UserError


def batch_size_for(size: int, device: torch.device) -> int:
    """Activations that fit the CPU's cache, or enough images to fill a GPU."""
    if device.type == "cpu":
        return max(4, min(256, 128 * 32 * 32 // size**2))
    return max(16, min(1024, 128 * 224 * 224 // size**2))


class Engine:
    """From (N, H, W, 3) pixels on the device to float32 logits and features on the CPU."""

    def __init__(
        self,
        network: Network,
        device: torch.device,
        batch_size: int | None = None,
        bfloat16: bool = False,
        compiled: bool = False,
    ) -> None:
        self.preprocess = network.spec.preprocess
        self.batch_size = batch_size or batch_size_for(self.preprocess.size, device)
        self._device, self._bfloat16 = device, bfloat16
        self._normalise = Normalise(self.preprocess).to(device)
        self._channels_last = takes_channels_last(network.body, self.preprocess)
        images = self._laid_out(probe_images(self.preprocess, 3))
        with torch.no_grad():
            expected = network(images.clone())
        module: nn.Module = network
        self.form = "eager"
        """What runs: the network as it is ("eager"), or its "folded" or "fused" graph."""
        if graph := _if_faithful(lambda: folded(network), images, expected):
            module, self.form = graph, "folded"
            plain_cpu = device.type == "cpu" and not (bfloat16 or compiled)
            batch = images[:1].expand(self.batch_size, -1, -1, -1)
            if plain_cpu and (
                fused := _if_faithful(lambda: fused_for_cpu(graph, batch), images, expected)
            ):
                module, self.form = fused, "fused"
        self._module = (copy.deepcopy(module) if module is network else module).to(device)
        if self._channels_last:
            nn.utils.convert_conv2d_weight_memory_format(self._module, torch.channels_last)
        if compiled:
            self._module.compile(options={"freezing": True})
        if device.type == "cuda":
            # cuDNN would otherwise round float32 convolutions to 10 bits.
            torch.backends.cudnn.allow_tf32 = False

    def _laid_out(self, images: Tensor) -> Tensor:
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        return images.contiguous(memory_format=layout)

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        while True:
            try:
                parts = [self._forward(part) for part in pixels.split(self.batch_size)]
                logits, features = (torch.cat(each).cpu() for each in zip(*parts, strict=True))
                return logits, features
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                if self.batch_size == 1:
                    raise UserError(
                        f"One image doesn't fit in the memory of {self._device}. Free it, or use "
                        "--device cpu: finished work is kept."
                    ) from error
                self.batch_size = max(1, min(self.batch_size, len(pixels)) // 2)

    def _forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        if len(pixels) == 1 < self.batch_size:
            # A network that calls squeeze() loses the batch axis of a single image.
            logits, features = self._forward(torch.cat([pixels, pixels]))
            return logits[:1], features[:1]
        autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=self._bfloat16)
        with torch.no_grad(), autocast:
            # Generated inputs are shared by the members, and a network may write to its input.
            images = self._normalise(pixels.clone() if pixels.is_floating_point() else pixels)
            logits, features = self._module(self._laid_out(images))
        return logits.float(), features.float()


def for_inference(network: Network) -> nn.Module:
    """The network with its BatchNorms folded where that keeps its outputs, and else itself.

    The result holds only ordinary torch operations, so it can be exported.
    """
    images = probe_images(network.spec.preprocess, 3)
    with torch.no_grad():
        expected = network(images.clone())
    graph: nn.Module | None = _if_faithful(lambda: folded(network), images, expected)
    return network if graph is None else graph


def _if_faithful(rewrite: Callable[[], Any], images: Tensor, expected: tuple[Tensor, ...]) -> Any:
    """The rewritten network, if it can be made and agrees with the original to rounding."""
    try:
        with torch.no_grad():
            module = rewrite()
            found = module(images.clone())
    except Exception:  # tracing fails in many ways on code with data-dependent branches
        return None
    for ours, theirs in zip(found, expected, strict=True):
        largest = float(theirs.nan_to_num(neginf=0).abs().max()) if theirs.numel() else 0.0
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, 1e-4 * largest):
            return None
    return module
