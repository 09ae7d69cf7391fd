"""The torch engines, and the choice of the fastest engine for a member.

A long job on the CPU benchmarks all engines, and caches the timings and any ONNX model in the run's
folder. A damaged cache file is treated as missing.
"""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from pipeline.data.prefetching import prefetch
from pipeline.device import Compute, in_bfloat16
from pipeline.models.engines.base import (
    Engine,
    EquivalenceCheck,
    batch_size_of,
    check_images,
    split_cores,
)
from pipeline.models.engines.graphs import (
    export_program,
    simplify_graph,
    to_layer_graph,
    trace_and_fold,
)
from pipeline.models.engines.kernels import (
    WINOGRAD_MIN_BATCH,
    fuse_layers,
    has_winograd,
    pack_linear_layers,
    record_shapes,
    worth_packing,
)
from pipeline.models.engines.onnx import OnnxEngine, has_onnx, to_onnx
from pipeline.models.network import Network, probe_images, takes_channels_last
from pipeline.progress import Progress
from store.db.files import (
    DamagedFileError,
    Files,
    delete,
    key,
    read_checked,
    read_json,
    write_checked,
    write_json,
)
from store.errors import UserError
from store.records import Member
from store.wording import option

LONG_JOB = 90
"""A benchmark takes about 20 seconds, and is worth it from this many seconds of work."""
_FEW_IMAGES = 256
_ROUNDS = 3
_MIN_GAIN = 0.02
"""A smaller relative gain is treated as noise."""


@dataclass(frozen=True)
class Workload:
    """The member that needs an engine, and the number of images that it will process."""

    files: Files
    run: str
    member: Member
    images: int
    progress: Progress

    @property
    def folder(self) -> Path:
        return engines_folder(self.files, self.run)


class TorchEngine:
    """The default engine, which needs no set-up time.

    It runs the first form that works: a "fused" graph (CPU only), a "folded" one, or "eager".
    """

    def __init__(self, network: Network, compute: Compute, bfloat16: bool = False) -> None:
        device, preprocess = compute.device, network.spec.preprocess
        self._device, self._bfloat16, self._compiled = device, bfloat16, compute.compiled
        self.batch_size = batch_size_of(preprocess, compute)
        channels_last = takes_channels_last(network.body, preprocess)
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        images = check_images(preprocess).contiguous(memory_format=self.layout)
        self.check = EquivalenceCheck(network, images)
        """Verifies any other engine for this network."""

        def traced_and_fused() -> _FusedEngine:
            graph = trace_and_fold(network)
            record_shapes(graph, images)
            return _FusedEngine(
                graph, self.batch_size, bool(compute.batch_size), "fused", self.layout
            )

        plain_cpu = device.type == "cpu" and not (bfloat16 or compute.compiled)
        engine = self.check.try_rewrite(traced_and_fused) if plain_cpu else None
        # A network's own Python code may not be safe in threads.
        self.thread_safe = engine is not None
        self._module: Any = engine
        if engine:
            self.form, self.batch_size = engine.form, engine.batch_size
            return
        graph = self.check.try_rewrite(lambda: trace_and_fold(network))
        self.form = "eager" if graph is None else "folded"
        module: nn.Module = network if graph is None else graph
        if plain_cpu and worth_packing(module):
            module = self.check.try_rewrite(lambda: pack_linear_layers(module)) or module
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
            # torch.compile wraps a backend's error, and exposes it as `inner_exception`.
            cause = getattr(error, "inner_exception", None)
            if cause is None:
                raise
            raise UserError(
                f"torch.compile failed: {cause}. Leave out {option('compile', True)}, which "
                "changes only the speed."
            ) from error
        return logits.float(), features.float()

    def _freezing(self) -> AbstractContextManager[Any]:
        """Let `torch.compile` treat weights as constants. This must be set while it traces."""
        if not self._compiled:
            return nullcontext()
        from torch._inductor import config

        setting: AbstractContextManager[Any] = config.patch(freezing=True)
        return setting


def choose_engine(
    network: Network, compute: Compute, bfloat16: bool = False, work: Workload | None = None
) -> Engine:
    """Return the verified engine that will finish the work soonest, counting its set-up time."""
    quick = TorchEngine(network, compute, bfloat16)
    plain_cpu = compute.device.type == "cpu" and not (bfloat16 or compute.compiled)
    if work is None or not plain_cpu or compute.engine == "quick":
        return quick
    wants_fastest = compute.engine == "fastest"
    if work.images < _FEW_IMAGES and not wants_fastest:
        return quick
    exported, path = _ExportedEngines(network, compute, quick, work), _benchmark_path(work, quick)
    try:
        timings = read_json(path)
    except DamagedFileError:
        if not wants_fastest and work.images * _rough_seconds_per_image(quick, network) < LONG_JOB:
            return quick
        timings = _benchmark(quick, exported, network, work)
        write_json(path, timings)
    best = timings["best"]
    gain = work.images * (timings["paces"][quick.form] - timings["paces"][best])
    if best == quick.form or not (
        wants_fastest or exported.is_ready(best) or gain > timings["set_up"][best]
    ):
        return quick
    return exported.engine(best) or quick


def engines_folder(files: Files, run: str) -> Path:
    """Return the folder of a run's cached engine timings and ONNX models."""
    return files.run_folder(run) / "engines"


def prune_onnx_cache(files: Files, run: str, members: Sequence[Member]) -> None:
    """Delete the cached ONNX models of members that are no longer in the run."""
    for path in list(engines_folder(files, run).glob("*.onnx")):
        if path.stem not in {each.digest for each in members}:
            delete(path)


class _FusedEngine:
    """Runs a graph with recorded shapes on fused layers, in float32 on the CPU."""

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
        self._module = fuse_layers(graph, batch_size if fixed else _winograd_batch_size(batch_size))
        grows = has_winograd(self._module) and not fixed
        self.batch_size = _winograd_batch_size(batch_size) if grows else batch_size

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            logits, features = self._module(images.contiguous(memory_format=self._layout))
        return logits.float(), features.float()


def _winograd_batch_size(batch_size: int) -> int:
    return max(batch_size, WINOGRAD_MIN_BATCH)


class _ExportedEngines:
    """The engines based on `torch.export`, each built on first use."""

    def __init__(
        self, network: Network, compute: Compute, quick: TorchEngine, work: Workload
    ) -> None:
        self._network, self._compute, self._check = network, compute, quick.check
        self._layout = quick.layout
        self._batch_size = batch_size_of(network.spec.preprocess, compute)
        self._images = (
            probe_images(network.spec.preprocess).contiguous(memory_format=quick.layout),
        )
        self.onnx_path = work.folder / f"{work.member.digest}.onnx"
        self._graph = cache(self._simplified)
        self._made: dict[str, Engine | None] = {}
        self.makers: dict[str, Callable[[], Engine]] = {"exported": self._exported}
        if has_onnx():
            self.makers["onnxruntime"] = self._onnx

    def is_ready(self, form: str) -> bool:
        """Whether the engine is already built or cached."""
        return form in self._made or (form == "onnxruntime" and self.onnx_path.exists())

    def engine(self, form: str) -> Engine | None:
        """Return the engine, or None if it can't be built or gives different outputs."""
        if form not in self._made:
            # Use scoring's thread count, since onnxruntime reloads the model for each count.
            with split_cores(thread_safe=True) as cores:
                cores.set_threads()
                self._made[form] = self._check.try_rewrite(self.makers[form])
        return self._made[form]

    def _simplified(self) -> fx.GraphModule:
        return simplify_graph(export_program(self._network, self._images).module())

    def _exported(self) -> Engine:
        graph, fixed = to_layer_graph(self._graph()), bool(self._compute.batch_size)
        return _FusedEngine(graph, self._batch_size, fixed, "exported", self._layout)

    def _onnx(self) -> Engine:
        with suppress(DamagedFileError):
            return OnnxEngine(bytes(read_checked(self.onnx_path)), self._batch_size)
        program = export_program(self._graph(), self._images)
        content = to_onnx(program, ["images"], ["logits", "features"])
        write_checked(self.onnx_path, content)
        return OnnxEngine(content, self._batch_size)


def _benchmark_path(work: Workload, quick: TorchEngine) -> Path:
    """Return the cache file, which is specific to the architecture, machine and libraries."""
    member = work.member
    design = [member.arch, member.parameters, member.network["preprocess"], quick.form]
    machine = [dict(torch.cpu.get_capabilities()), torch.get_num_threads(), quick.batch_size]
    return work.folder / f"trial-{key(design, machine, torch.__version__, has_onnx())}.json"


def _benchmark(
    quick: Engine, exported: _ExportedEngines, network: Network, work: Workload
) -> dict[str, object]:
    """Measure each engine's seconds per image and set-up time, and pick the best."""
    engines, set_up = [quick], {quick.form: 0.0}
    with work.progress.task("Trying engines", len(exported.makers) + _ROUNDS) as task:
        for form in exported.makers:
            started = time.perf_counter()
            if engine := exported.engine(form):
                engines.append(engine)
                set_up[form] = time.perf_counter() - started
            task.advance()
        # Alternate and keep the best time of each, since a shared machine's speed drifts.
        paces = dict.fromkeys(set_up, float("inf"))
        for _ in range(_ROUNDS):
            for engine in engines:
                images = probe_images(network.spec.preprocess, engine.batch_size)
                paces[engine.form] = min(paces[engine.form], _seconds_per_image(engine, images))
            task.advance()
    best = min(paces, key=paces.__getitem__)
    if paces[best] > (1 - _MIN_GAIN) * paces[quick.form]:
        best = quick.form
    if best != "onnxruntime":
        delete(exported.onnx_path)
    if best != quick.form:
        times = paces[quick.form] / paces[best]
        work.progress.note(f"The engine {best!r} is {times:.2f} times as fast here, and is used.")
    return {"best": best, "paces": paces, "set_up": set_up}


def _rough_seconds_per_image(engine: Engine, network: Network) -> float:
    """Time a batch of three images. The equivalence check has already warmed up that shape."""
    return _seconds_per_image(engine, probe_images(network.spec.preprocess, 3))


def _seconds_per_image(engine: Engine, images: Tensor) -> float:
    """Time an engine with the cores split as in scoring."""
    with split_cores(engine.thread_safe) as cores:

        def run(_: int) -> None:
            cores.set_threads()
            engine(images.clone(memory_format=torch.channels_last))

        started = time.perf_counter()
        list(prefetch(run, range(cores.workers), cores.workers))
        return (time.perf_counter() - started) / (len(images) * cores.workers)
