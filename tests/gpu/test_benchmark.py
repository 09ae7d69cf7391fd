"""The GPU benchmark and its wheels, as far as they can be checked without a GPU."""

import subprocess
import sys
import tomllib
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.benchmarks.gpu import CASES, compare_logits
from tests.benchmarks.profiling import BATCH_MARK, describe_trace, parse_utilisation
from tests.samples import ENVIRONMENT

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_case_runs_on_the_cpu_and_its_sides_agree(case):
    variables = ENVIRONMENT | {"OOD_CASES": case, "CUDA_VISIBLE_DEVICES": ""}
    words = [sys.executable, "-m", "tests.benchmarks", "gpu"]
    done = subprocess.run(words, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("under the profiler") == (3 if "score" in case else 2), done.stdout


def test_logits_of_other_images_do_not_pass_for_rounding():
    logits = 100 + np.random.default_rng(0).normal(size=(3, 50, 10))
    assert compare_logits(logits + 0.01, logits, half_precision=True)[0]
    assert not compare_logits(logits + 0.01, logits, half_precision=False)[0]
    for wrong in (np.roll(logits, 1, 1), logits[:, 1:], logits * np.nan):
        assert not compare_logits(wrong, logits, half_precision=True)[0]


def test_the_profile_of_a_trace_with_known_times():
    # Category, name, thread, and start and duration within a batch of 10 ms.
    batch = [
        ("user_annotation", BATCH_MARK, 1, 0, 0.01),
        ("gpu_user_annotation", BATCH_MARK, 7, 1, 9),
        ("cpu_op", "aten::copy_", 1, 1, 8),
        ("cuda_runtime", "cudaStreamSynchronize", 1, 2, 5),
        ("cpu_op", "aten::pin_memory", 2, 2, 1),
        ("kernel", "void conv", 7, 1, 2),
        ("kernel", "void conv", 7, 4, 2),
        ("gpu_memcpy", "Memcpy HtoD", 8, 5, 2),
    ]
    events = [
        {"ph": "X", "cat": kind, "name": name, "tid": thread}
        | {"ts": (10 * number + start) * 1000, "dur": duration * 1000}
        for number in range(8)
        for kind, name, thread, start, duration in batch
    ]
    assert [" ".join(line.split()) for line in describe_trace(events)] == [
        "4 batches under the profiler, 10.0 ms each, the GPU 50% busy",
        "Synchronising calls a batch: 1.0 cudaStreamSynchronize",
        "On the GPU, 3 kernels and copies a batch:",
        "4.00 ms 2.0 calls conv",
        "2.00 ms 1.0 calls Memcpy HtoD",
        "On the host, by self time:",
        "5.00 ms 1.0 calls cudaStreamSynchronize",
        "3.00 ms 1.0 calls aten::copy_",
        "1.00 ms 1.0 calls aten::pin_memory",
    ]


def test_readings_without_a_percentage_are_left_out():
    text = "2026/03/01 12:00:00.250, 83\n2026/03/01 12:00:00.450, [N/A]\n2026/03/01 12:0"
    assert parse_utilisation(text) == [(datetime(2026, 3, 1, 12, 0, 0, 250_000).timestamp(), 83)]


def test_the_wheels_have_versions_that_the_project_admits():
    lines = (ROOT / "tests/gpu/wheels.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [each for each in map(Requirement, project["dependencies"]) if each.name in pinned]
    assert {"duckdb", "pydantic"} <= {each.name for each in needs}
    assert [each for each in needs if pinned[each.name] not in each.specifier] == []
