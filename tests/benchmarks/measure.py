"""Timing a piece of work in a process of its own, so that neither side tunes the other's."""

import multiprocessing
import os
import platform
import re
import resource
import statistics
import sys
import time
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Measured:
    seconds: float
    megabytes: float
    result: Any

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


class Clock:
    seconds = 0.0

    @contextmanager
    def running(self):
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


def _child(work, arguments, pipe):
    clock = Clock()
    result = work(clock, *arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pipe.send((clock.seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), result))


def _anonymous_megabytes(pid):
    with suppress(OSError, TypeError):
        return (
            int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
        )
    return 0


def measure(work, *arguments):
    """Run `work(clock, *arguments)`. Memory is the main process's peak, mapped files aside."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(work, arguments, sender))
    process.start()
    sender.close()
    peak = 0
    while not receiver.poll(0.02):
        peak = max(peak, _anonymous_megabytes(process.pid))
    seconds, resident, result = receiver.recv()
    process.join()
    return Measured(seconds, peak or resident, result)


def seconds_of(work, *arguments, **keywords):
    started = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - started


def in_turns(*sides):
    """The median of five of each side's times. In turns, since a shared machine's speed drifts."""
    turns = [[side() for side in sides] for _ in range(5)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def command(clock, *arguments):
    """An `ood-pipeline` command, timed like the baselines: from when the libraries are imported."""
    import torch._dynamo  # noqa: F401
    import torchvision  # noqa: F401

    import pipeline.scoring.job
    import pipeline.training.job  # noqa: F401
    from pipeline.cli import cli

    with clock.running(), open(os.devnull, "w") as quiet, redirect_stderr(quiet):  # noqa: PTH123
        cli(list(map(str, arguments)), standalone_mode=False)


def device():
    """The device that the commands choose, without their tuning of the process."""
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def real_data():
    return Path(os.environ["OOD_TEST_DATA"]).resolve()


def compare(ours, baseline, against, target):
    print(f"  ours: {ours}\n  {against}: {baseline}")
    print(f"  => {baseline.seconds / ours.seconds:.2f} times as fast (target {target})", flush=True)


def machine():
    import torch

    name = platform.processor()
    with suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    where = torch.cuda.get_device_name() if device().type == "cuda" else device().type
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, on {where}"
