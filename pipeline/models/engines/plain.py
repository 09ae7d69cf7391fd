"""The engines that run on torch."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn

from pipeline.device import Compute, in_bfloat16
from pipeline.models.engines.check import RewriteCheck, check_images
from pipeline.models.engines.folding import folded
from pipeline.models.engines.fusing import fused, has_winograd, note_shapes
from pipeline.models.engines.packing import packed, worth_packing
from pipeline.models.engines.protocol import batch_size_of
from pipeline.models.engines.winograd import LEAST_BATCH
from pipeline.models.network import Network, takes_channels_last
from store.errors import UserError
from store.wording import option


class FusedEngine:
    """Runs a graph whose shapes are noted on fused layers, in float32 on the CPU."""

    thread_safe = True

    def __init__(
        self,
        graph: fx.GraphModule,
        batch_size: int,
        fixed: bool,
        form: str,
        layout: torch.memory_format,
    ) -> None:
        """Unless the batch size is `fixed`, it may grow to what Winograd's method needs."""
        self.form, self._layout = form, layout
        self._module = fused(graph, batch_size if fixed else _roomy(batch_size))
        grows = has_winograd(self._module) and not fixed
        self.batch_size = _roomy(batch_size) if grows else batch_size

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            logits, features = self._module(images.contiguous(memory_format=self._layout))
        return logits.float(), features.float()


def _roomy(batch_size: int) -> int:
    return max(batch_size, LEAST_BATCH)


class TorchEngine:
    """Is ready in a moment: the network as it is ("eager"), or its "folded" or "fused" graph."""

    def __init__(self, network: Network, compute: Compute, bfloat16: bool = False) -> None:
        device, preprocess = compute.device, network.spec.preprocess
        self._device, self._bfloat16, self._compiled = device, bfloat16, compute.compiled
        self.batch_size = batch_size_of(preprocess, compute)
        channels_last = takes_channels_last(network.body, preprocess)
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        images = check_images(preprocess).contiguous(memory_format=self.layout)
        self.check = RewriteCheck(network, images)
        """What any other engine for this network must repeat."""

        def traced_and_fused() -> FusedEngine:
            graph = folded(network)
            note_shapes(graph, images)
            return FusedEngine(
                graph, self.batch_size, bool(compute.batch_size), "fused", self.layout
            )

        plain_cpu = device.type == "cpu" and not (bfloat16 or compute.compiled)
        engine = self.check.faithful(traced_and_fused) if plain_cpu else None
        # A network's own Python code may not be safe in threads.
        self.thread_safe = engine is not None
        self._module: Any = engine
        if engine:
            self.form, self.batch_size = engine.form, engine.batch_size
            return
        graph = self.check.faithful(lambda: folded(network))
        self.form = "eager" if graph is None else "folded"
        module: nn.Module = network if graph is None else graph
        if plain_cpu and worth_packing(module):
            module = self.check.faithful(lambda: packed(module)) or module
        # Only a network that can be copied takes channels-last.
        is_shared = module is network and channels_last
        self._module = (copy.deepcopy(module) if is_shared else module).to(device)
        if channels_last:
            nn.utils.convert_conv2d_weight_memory_format(self._module, torch.channels_last)
        if compute.compiled:
            self._module.compile()

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        try:
            with torch.no_grad(), in_bfloat16(self._device, self._bfloat16), self._freezing():
                logits, features = self._module(images.contiguous(memory_format=self.layout))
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

    def _freezing(self) -> AbstractContextManager[Any]:
        """Weights become constants only if this is set while tracing; an option comes too late."""
        if not self._compiled:
            return nullcontext()
        from torch._inductor import config

        setting: AbstractContextManager[Any] = config.patch(freezing=True)
        return setting
