"""Decoding in worker processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from pipeline import UserError
from pipeline.runtime.prefetching import MANY_IMAGES, Workers, prefetch_in_processes
from tests import samples

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks workers")


def arrays_of(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(0, 200, 2)
    whole = rng.random(shape)
    return os.getpid(), [whole, whole.T, whole[::2], rng.integers(0, 9, 3, np.uint8)]


@pytest.mark.parametrize("as_in_conda", [False, True])
def test_results_come_in_order_and_stay_as_they_were(monkeypatch, as_in_conda):
    if as_in_conda:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    found = list(prefetch_in_processes(arrays_of, range(60)))
    for seed, (process, arrays) in enumerate(found):
        assert process != os.getpid()
        for ours, expected in zip(arrays, arrays_of(seed)[1], strict=True):
            np.testing.assert_array_equal(ours, expected, strict=True)


def test_no_worker_or_file_outlives_a_loop_that_is_left_early():
    before = len(list(Path("/proc/self/fd").iterdir()))
    results = prefetch_in_processes(arrays_of, range(60))
    process, _ = next(results)
    results.close()
    assert not Path(f"/proc/{process}").exists()
    assert len(list(Path("/proc/self/fd").iterdir())) <= before


def test_a_loop_can_be_closed_after_its_pool(monkeypatch):
    """A second Ctrl-C in `train` leaves its loop, with cancelled jobs, to the garbage collector."""
    monkeypatch.setenv("OOD_WORKERS", "1")
    workers = Workers([time.sleep], maps=2)
    loop, slow = workers.map(time.sleep, [0] * 9), workers.map(time.sleep, [0, 0.3, 0])
    for each in (loop, slow, loop, loop):  # the last jobs of `loop` queue behind the slow one
        next(each)
    workers.close()
    closer = threading.Thread(target=loop.close, daemon=True)
    closer.start()
    closer.join(20)
    assert not closer.is_alive()


def test_a_worker_that_dies_is_an_error_whose_remedy_works(monkeypatch):
    here = os.getpid()

    def work(job):
        if os.getpid() != here:
            os.kill(os.getpid(), signal.SIGKILL)
        return job

    with pytest.raises(UserError, match=r"has died.*OOD_WORKERS"):
        list(prefetch_in_processes(work, range(9)))
    monkeypatch.setenv("OOD_WORKERS", "0")
    assert list(prefetch_in_processes(work, range(9))) == list(range(9))
    monkeypatch.setenv("OOD_WORKERS", "some")
    with pytest.raises(UserError, match="a whole number"):
        list(prefetch_in_processes(work, range(9)))


def test_workers_end_with_a_killed_parent():
    script = (
        "import os, time; from pipeline.runtime.prefetching import prefetch_in_processes as ahead\n"
        "for pid in ahead(lambda _: os.getpid(), range(99)): print(pid, flush=True); time.sleep(99)"
    )
    words = [sys.executable, "-c", script]
    with subprocess.Popen(words, env=samples.ENVIRONMENT, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.kill()
        # The workers hold the pipe too, so it ends only when they have.
        rest, _ = parent.communicate(timeout=60)
    assert rest == b""


@pytest.mark.slow
def test_a_large_folder_scores_as_on_threads_and_a_bad_file_is_named(
    project, tmp_path, monkeypatch
):
    images, _ = samples.make_images(MANY_IMAGES + 50)
    folder = samples.write_folder(
        tmp_path / "many", images, [f"{n:03}.png" for n in range(len(images))]
    )
    network = samples.tiny_network(0)
    runs = [project.register(name, network, size=16, mean=0.5, std=0.25) for name in "ab"]
    runs[0].score(id=folder, ood="gaussian::count=5")
    with monkeypatch.context() as patch:
        patch.setenv("OOD_WORKERS", "0")
        runs[1].score(id=folder, ood="gaussian::count=5")
    np.testing.assert_allclose(
        runs[0].logits("id")[0], network(samples.as_input(images)), atol=1e-5
    )
    assert runs[0].samples().drop(columns="run").equals(runs[1].samples().drop(columns="run"))
    # Its end is whole, so only decoding shows the damage.
    content = (folder / "200.png").read_bytes()
    (folder / "200.png").write_bytes(content[:60] + bytes(40) + content[100:])
    with pytest.raises(UserError, match=r"200\.png is truncated or damaged"):
        runs[0].score(shift={"damaged": folder})
