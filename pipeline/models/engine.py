"""Engines: ways to run one network fast on a device, each checked against the network itself."""

import copy
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from pipeline.data.preprocess import Preprocess
from pipeline.device import Compute
from pipeline.models.folding import folded, fused_for_cpu
from pipeline.models.network import Network, probe_images, takes_channels_last
from pipeline.models.packing import packed, worth_packing
from store.errors import UserError
from store.wording import option

Rewritten = TypeVar("Rewritten", bound=nn.Module)


class Engine(Protocol):
    """Runs one network."""

    @property
    def form(self) -> str:
        """A word for what runs, such as "eager"."""

    @property
    def thread_safe(self) -> bool:
        """Whether several threads may call it at once."""

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 logits and features of (N, C, H, W) network inputs, all on the device.

        It may write to `images`.
        """


def choose_engine(network: Network, compute: Compute, bfloat16: bool = False) -> Engine:
    """The fastest engine that gives this network's outputs."""
    return TorchEngine(network, compute, bfloat16)


def batch_size_for(size: float, device: torch.device) -> int:
    """Activations that fit the CPU's cache, or enough images of that side to fill a GPU."""
    pixels = round(size**2)
    if device.type == "cpu":
        return max(4, min(256, 128 * 32 * 32 // pixels))
    return max(16, min(1024, 128 * 224 * 224 // pixels))


def batch_size_of(preprocess: Preprocess, compute: Compute) -> int:
    """The batch size that was asked for, else one to suit these images and the device."""
    height, width = preprocess.shape
    return compute.batch_size or batch_size_for((height * width) ** 0.5, compute.device)


class TorchEngine:
    """Runs the network as it is ("eager"), or its "folded" or "fused" graph."""

    def __init__(self, network: Network, compute: Compute, bfloat16: bool = False) -> None:
        device, preprocess = compute.device, network.spec.preprocess
        self._device, self._bfloat16 = device, bfloat16
        channels_last = takes_channels_last(network.body, preprocess)
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        check = _RewriteCheck(network, self._layout)
        module: nn.Module = network
        self.form = "eager"
        plain_cpu = device.type == "cpu" and not (bfloat16 or compute.compiled)
        if (graph := check.faithful(lambda: folded(network))) is not None:
            module, self.form = graph, "folded"
            if plain_cpu:
                batch = check.images[:1].expand(batch_size_of(preprocess, compute), -1, -1, -1)
                if (fused := check.faithful(lambda: fused_for_cpu(graph, batch))) is not None:
                    module, self.form = fused, "fused"
        # A network's own Python code may not be safe in threads.
        self.thread_safe = self.form == "fused"
        if plain_cpu and worth_packing(module):
            module = check.faithful(lambda: packed(module)) or module
        self._module = (copy.deepcopy(module) if module is network else module).to(device)
        if channels_last:
            nn.utils.convert_conv2d_weight_memory_format(self._module, torch.channels_last)
        if compute.compiled:
            self._module.compile(options={"freezing": True})

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=self._bfloat16)
        try:
            with torch.no_grad(), autocast:
                logits, features = self._module(images.contiguous(memory_format=self._layout))
        except RuntimeError as error:
            # What torch.compile's back ends raise comes wrapped, with this attribute.
            cause = getattr(error, "inner_exception", None)
            if cause is None:
                raise
            raise UserError(
                f"torch.compile failed: {cause}. Leave out {option('compile', True)}, which "
                "changes only the speed."
            ) from error
        return logits.float(), features.float()


class _RewriteCheck:
    """A network's outputs on a few images, which any rewrite of it must repeat."""

    def __init__(self, network: Network, memory_format: torch.memory_format) -> None:
        images = probe_images(network.spec.preprocess, 3)
        self.images = images.contiguous(memory_format=memory_format)
        with torch.no_grad():
            self._expected = network(self.images.clone())

    def faithful(self, rewrite: Callable[[], Rewritten]) -> Rewritten | None:
        """The rewritten network, if it can be made and agrees with the original to rounding."""
        try:
            with torch.no_grad():
                module = rewrite()
                found = module(self.images.clone())
        except Exception:  # tracing fails in many ways on code with data-dependent branches
            return None
        for ours, theirs in zip(found, self._expected, strict=True):
            largest = float(theirs.nan_to_num(neginf=0).abs().max()) if theirs.numel() else 0.0
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, 1e-4 * largest):
                return None
        return module
