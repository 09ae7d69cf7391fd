"""The choice of a member's engine: torch, or onnxruntime where that finishes a long job sooner."""

import time

import torch
from torch import Tensor

from pipeline.device import Compute
from pipeline.models.engines.base import Engine, batch_size_of, split_cores
from pipeline.models.engines.onnx import OnnxEngine, has_onnx
from pipeline.models.engines.pytorch import TorchEngine, fastest_torch_engine
from pipeline.models.network import Network, probe_images
from pipeline.progress import Progress
from pipeline.runtime.prefetching import prefetch

LONG_JOB = 120
"""Converting a network to ONNX takes about 10 seconds, and pays from this many seconds of work."""
_FEW_IMAGES = 256
_WORTH_REWRITING = 48
"""Tracing and checking a faster form costs more than it saves on fewer images."""
_ROUNDS = 3


def choose_engine(
    network: Network, compute: Compute, precision: str, images: int, progress: Progress
) -> Engine:
    """Return the inference engine for a network, given how many images it will process."""
    bfloat16 = precision == "bfloat16"
    rewrite = compute.compiled or compute.engine != "auto" or images >= _WORTH_REWRITING
    on_torch = fastest_torch_engine(network, compute, bfloat16, rewrite)
    can_convert = compute.device.type == "cpu" and not (bfloat16 or compute.compiled) and has_onnx()
    if not can_convert or compute.engine == "quick":
        return on_torch
    if compute.engine == "auto" and not _is_long_job(on_torch, network, images):
        return on_torch
    with progress.task("Trying onnxruntime", 1) as task:
        on_onnx = _onnx_engine(network, compute)
        gain = _speed_up(on_onnx, on_torch, network) if on_onnx else 0.0
        task.advance()
    if on_onnx is None or gain <= 1:
        return on_torch
    progress.note(f"onnxruntime is {gain:.2f} times as fast as torch here, and is used.")
    return on_onnx


def seconds_per_image(engine: Engine, images: Tensor) -> float:
    """Time an engine with the cores split as in scoring."""
    with split_cores(engine.thread_safe) as cores:

        def run(_: int) -> None:
            cores.set_threads()
            with torch.no_grad():
                engine(images)

        started = time.perf_counter()
        list(prefetch(run, range(cores.workers), cores.workers))
        return (time.perf_counter() - started) / (len(images) * cores.workers)


def _is_long_job(engine: Engine, network: Network, images: int) -> bool:
    if images < _FEW_IMAGES:
        return False
    # The equivalence check has already warmed up a batch of three.
    return images * seconds_per_image(engine, probe_images(network.spec.preprocess, 3)) >= LONG_JOB


def _onnx_engine(network: Network, compute: Compute) -> Engine | None:
    """Return None if the network cannot be converted, or then gives other outputs."""
    plain, preprocess = TorchEngine(network), network.spec.preprocess
    check = plain.check_against(network)
    # Use scoring's thread count, since onnxruntime reloads the model for each count.
    with split_cores(thread_safe=True) as cores:
        cores.set_threads()
        return check.try_rewrite(
            lambda: OnnxEngine(plain, probe_images(preprocess), batch_size_of(preprocess, compute))
        )


def _speed_up(engine: Engine, other: Engine, network: Network) -> float:
    """Return how many times faster `engine` is than `other`, from the best time of each.

    The two are timed alternately, because a machine's speed drifts.
    """

    def seconds(each: Engine) -> float:
        return seconds_per_image(each, probe_images(network.spec.preprocess, each.batch_size))

    ours, theirs = zip(*((seconds(engine), seconds(other)) for _ in range(_ROUNDS)), strict=True)
    return float(min(theirs) / min(ours))
