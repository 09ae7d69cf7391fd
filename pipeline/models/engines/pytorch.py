"""The torch engine, which runs any network on any device and needs no set-up time."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.device import CPU, Compute, in_bfloat16
from pipeline.models.engines.base import Engine, EquivalenceCheck, batch_size_of, check_images
from pipeline.models.engines.graphs import record_shapes, trace_and_fold
from pipeline.models.engines.kernels import (
    WINOGRAD_MIN_BATCH,
    fuse_layers,
    has_winograd,
    pack_linear_layers,
    worth_packing,
)
from pipeline.models.network import Network, takes_channels_last
from store.errors import UserError
from store.wording import option


class TorchEngine(Engine):
    """Runs a network on torch's own layers, so that `torch.export` can trace it.

    `fastest_torch_engine` also optimises it for a device.
    """

    def __init__(self, network: Network, bfloat16: bool = False) -> None:
        super().__init__()
        preprocess = network.spec.preprocess
        channels_last = takes_channels_last(network.body, preprocess)
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.module: nn.Module = network
        self.form, self._in_bfloat16 = "eager", bfloat16
        # A network's own Python code may not be safe in threads.
        self.thread_safe, self.batch_size = False, batch_size_of(preprocess, Compute(CPU))
        # Folding changes bfloat16's rounding, so scoring and bundles must both do it.
        if bfloat16:
            self.fold(network, self.check_against(network))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # Copy, since a network may modify its input in place.
        images = images.clone(memory_format=self.layout)
        with in_bfloat16(images.device, self._in_bfloat16):
            return tuple(each.float() for each in self.module(images))

    def check_against(self, network: Network) -> EquivalenceCheck:
        """Return the check that any rewritten form of the network must pass."""
        return EquivalenceCheck(network, self._examples(network))

    def fold(self, network: Network, check: EquivalenceCheck) -> None:
        """Switch to a traced graph with BatchNorm folded into the convolutions, if that works."""
        if (graph := check.try_rewrite(lambda: trace_and_fold(network))) is not None:
            self.module, self.form = graph, "folded"

    def fuse(self, network: Network, check: EquivalenceCheck, batch_size: int) -> None:
        """Switch to a traced graph of the CPU's fused layers for that batch size, if that works."""

        def fused() -> nn.Module:
            graph = trace_and_fold(network)
            record_shapes(graph, self._examples(network))
            return fuse_layers(graph, batch_size)

        if (graph := check.try_rewrite(fused)) is not None:
            self.module, self.form, self.thread_safe = graph, "fused", True

    def _examples(self, network: Network) -> Tensor:
        return check_images(network.spec.preprocess).contiguous(memory_format=self.layout)


def fastest_torch_engine(
    network: Network, compute: Compute, bfloat16: bool = False, rewrite: bool = True
) -> TorchEngine:
    """Return an engine on the device, in the first form that works: fused, folded or eager."""
    engine = TorchEngine(network, bfloat16)
    engine.batch_size = batch_size_of(network.spec.preprocess, compute)
    if rewrite and not bfloat16:
        check = engine.check_against(network)
        on_onednn = compute.device.type == "cpu" and not compute.compiled
        if on_onednn:
            size = compute.batch_size or max(engine.batch_size, WINOGRAD_MIN_BATCH)
            engine.fuse(network, check, size)
            if engine.form == "fused":
                engine.batch_size = size if has_winograd(engine) else engine.batch_size
                return engine
        engine.fold(network, check)
        if on_onednn and worth_packing(engine.module):
            packed = check.try_rewrite(lambda: pack_linear_layers(engine.module))
            engine.module = packed or engine.module
    # Only a network that can be copied takes channels-last.
    channels_last = engine.layout == torch.channels_last
    if channels_last and engine.module is network:
        engine.module = copy.deepcopy(network)
    engine.to(compute.device)
    if channels_last:
        nn.utils.convert_conv2d_weight_memory_format(engine.module, torch.channels_last)
    if compute.compiled:
        engine.module = _Compiled(engine.module)
    return engine


class _Compiled(nn.Module):
    """A module under `torch.compile`, with its weights as constants."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        module.compile()

    def forward(self, images: Tensor) -> Any:
        from torch._inductor import config

        try:
            with config.patch(freezing=True):
                return self.module(images)
        except RuntimeError as error:
            # torch.compile wraps a backend's error, and exposes it as `inner_exception`.
            cause = getattr(error, "inner_exception", None)
            if cause is None:
                raise
            raise UserError(
                f"torch.compile failed: {cause}. Leave out {option('compile', True)}, which "
                "changes only the speed."
            ) from error
