"""Where a job's time goes: when its batches finish, how busy the GPU is, and a torch profile."""

import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import torch

from pipeline.progress import Progress, Task
from tests.benchmarks.measure import device

BATCH_MARK = "batch finished"
TOP = 6
# Categories of events in the profiler's trace.
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_ON_HOST = ("cpu_op", "cuda_runtime", "cuda_driver")


class Timeline(Progress, Task):
    """Records when a job's batches finish. Ours reports to it; a baseline calls `advance`."""

    def __init__(self):
        self.start = self.end = 0.0
        self.batches = []
        self.tasks = []
        """The description, start and end of each of our progress bars."""
        self.utilisation = []
        """The time and percentage of each of nvidia-smi's readings."""

    @contextmanager
    def running(self):
        with _gpu_utilisation(self.utilisation):
            self.start = time.time()
            yield
            self.end = time.time()

    @contextmanager
    def task(self, description, total, done=0):
        start = time.time()
        yield self if description.startswith(("Scoring ", "Member ")) else Task()
        self.tasks.append((description, start, time.time()))

    def advance(self, steps=1):
        with torch.profiler.record_function(BATCH_MARK):
            self.batches.append(time.time())

    @property
    def seconds(self):
        return self.end - self.start

    @property
    def to_first_batch(self):
        return self.batches[0] - self.start

    @property
    def after_last_batch(self):
        return self.end - self.batches[-1]

    def rate(self, images):
        """Images a second between the first batch and the last."""
        return images * (1 - 1 / len(self.batches)) / (self.batches[-1] - self.batches[0])

    def busy(self):
        """The GPU's mean utilisation over the whole job, and from its first batch to its last."""
        means = []
        for start, end in ((self.start, self.end), (self.batches[0], self.batches[-1])):
            readings = [percent for at, percent in self.utilisation if start <= at <= end]
            means.append(f"{statistics.mean(readings):.0f}%" if readings else "n/a")
        return means

    def describe_tasks(self):
        return "; ".join(
            f"{name} {start - self.start:.1f} to {end - self.start:.1f} s"
            for name, start, end in self.tasks
        )


@contextmanager
def _gpu_utilisation(readings):
    """Append nvidia-smi's readings during the block to the list."""
    if device().type != "cuda" or not shutil.which("nvidia-smi"):
        yield
        return
    which = f"--id=GPU-{torch.cuda.get_device_properties().uuid}"
    query = ["--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits"]
    words = ["nvidia-smi", which, *query, "--loop-ms=200"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as smi:
        try:
            yield
        finally:
            smi.terminate()
        readings += parse_utilisation(smi.stdout.read())


def parse_utilisation(text):
    """Parse lines such as `2026/03/01 12:00:00.250, 83`. MIG gives `[N/A]` for the percentage."""
    rows = (line.rpartition(", ") for line in text.splitlines())
    return [
        (datetime.strptime(stamp, "%Y/%m/%d %H:%M:%S.%f").timestamp(), int(percent))
        for stamp, _, percent in rows
        if stamp and percent.isdecimal()
    ]


def profile(work):
    """Run `work()` under torch's profiler, and return the lines of a report."""
    # By default the profiler records only the operators of the calling thread.
    everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=everywhere) as profiler:
        work()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        return describe_trace(json.loads(path.read_text(errors="replace"))["traceEvents"])


def describe_trace(events):
    """Summarise the middle half of a Chrome trace's batches, which leaves out start-up and end."""
    events = [each for each in events if each.get("ph") == "X"]
    marks = sorted(
        each["ts"]
        for each in events
        if each["name"] == BATCH_MARK and each["cat"] == "user_annotation"
    )
    marks = marks[len(marks) // 4 : len(marks) * 3 // 4 + 1]
    start, end, batches = marks[0], marks[-1], len(marks) - 1
    events = [each for each in events if start <= each["ts"] < end]
    on_gpu = [each for each in events if each.get("cat") in _ON_GPU]
    on_host = [each for each in events if each.get("cat") in _ON_HOST]

    lines = [f"{batches} batches under the profiler, {(end - start) / batches / 1000:.1f} ms each"]
    if on_gpu:
        waits = Counter(each["name"] for each in on_host if _synchronises(each["name"]))
        listed = ", ".join(f"{count / batches:.1f} {name}" for name, count in waits.most_common())
        lines[0] += f", the GPU {_covered(on_gpu, end) / (end - start):.0%} busy"
        lines.append(f"Synchronising calls a batch: {listed or 'none'}")
        lines.append(f"On the GPU, {len(on_gpu) / batches:,.0f} kernels and copies a batch:")
        lines += _top([(each["name"], each["dur"]) for each in on_gpu], batches)
    return [*lines, "On the host, by self time:", *_top(_self_times(on_host), batches)]


def _synchronises(name):
    """Whether a call to the CUDA runtime makes its thread wait for the GPU."""
    return name.endswith("Synchronize") or name in ("cudaMemcpy", "cudaFree")


def _covered(events, end):
    """The time up to `end` in which some event runs. Those of different streams overlap."""
    total, reached = 0.0, 0.0
    for each in sorted(events, key=lambda each: each["ts"]):
        stop = min(each["ts"] + each["dur"], end)
        total += max(0.0, stop - max(each["ts"], reached))
        reached = max(reached, stop)
    return total


def _self_times(events):
    """Each event's name, and its duration less that of the events nested in it."""
    times, open_calls = [], defaultdict(list)
    for each in sorted(events, key=lambda each: (each["ts"], -each["dur"])):
        callers = open_calls[each["tid"]]
        while callers and callers[-1][0] <= each["ts"]:
            callers.pop()
        if callers:
            times[callers[-1][1]][1] -= each["dur"]
        callers.append((each["ts"] + each["dur"], len(times)))
        times.append([each["name"], each["dur"]])
    return times


def _top(times, batches):
    microseconds, calls = Counter(), Counter()
    for name, duration in times:
        microseconds[name] += duration
        calls[name] += 1
    return [
        f"{total / batches / 1000:8.2f} ms {calls[name] / batches:7.1f} calls  {_short(name)}"
        for name, total in microseconds.most_common(TOP)
    ]


def _short(name):
    for noise in ("void ", "at::native::", "(anonymous namespace)::"):
        name = name.replace(noise, "")
    return name[:72]
