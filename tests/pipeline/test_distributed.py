"""Two real ranks on loopback, started by torchrun."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.samples import (
    COMMAND,
    ENVIRONMENT,
    as_input,
    make_images,
    tiny_network,
    write_noise,
    write_npz,
)

SCORES = "SELECT dataset, score, member, sample, value FROM scores WHERE run = ? ORDER BY ALL"


@pytest.fixture
def launch(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "train.npz")
    write_noise(tmp_path / "noise.npy")
    started = []

    def start(*arguments, command=COMMAND):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--no-python"]
        loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OOD_DB": str(db)}
        started.append(
            subprocess.Popen(
                [*torchrun, *command, *map(str, arguments), "--device", "cpu"],
                env=ENVIRONMENT | loopback, stderr=subprocess.PIPE, text=True,
            )
        )  # fmt: skip
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def finish(process):
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return errors


def weights(db, query, run):
    paths = query("SELECT weights FROM members WHERE run = ? ORDER BY member", run)
    return [load_file(f"{db}.files/{path}") for (path,) in paths]


@pytest.mark.skipif(sys.platform != "linux", reason="It finds the ranks through /proc")
@pytest.mark.slow
def test_dealt_members_and_sharded_scores_equal_one_process_even_after_a_kill(
    launch, cli, db, query, tmp_path
):
    flags = ["--data", "train.npz", "--members", 3, "--epochs", 25, "--batch-size", 30]
    job = launch("train", "dealt", *flags)
    while not list(tmp_path.glob("*.files/runs/*/training/*/chain-002/state.pt")):
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.01)
    ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(ranks[-1]), signal.SIGKILL)
    job.communicate(timeout=300)
    assert job.returncode != 0
    assert not db.exists()
    assert "Member 2 of dealt: resumes" in finish(launch("train", "dealt", *flags))
    cli("train", "alone", *flags, "--device", "cpu")
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(weights(db, query, "dealt"), weights(db, query, "alone"), **exactly)

    sets = ["--id", write_npz(tmp_path / "test.npz", 2049, seed=1), "--ood", "noise.npy"]
    finish(launch("score", "dealt", *sets))
    cli("score", "alone", *sets, "--device", "cpu")
    assert len(query(SCORES, "dealt")) >= (2049 + 40) * (15 * 4 + 4)
    assert query(SCORES, "dealt") == query(SCORES, "alone")


LINEAR = """
from torch import nn

def linear(num_classes):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, num_classes))
    network[0].unused = nn.Linear(2, 2)
    return network
"""
LISTING_THREADS = """
import atexit, pathlib, sys
from pipeline.cli import main

tasks = pathlib.Path("/proc/self/task")
names = lambda: [path.read_text() for path in tasks.glob("*/comm")]
atexit.register(lambda: print("Threads at exit", names(), file=sys.stderr))
main()
"""


def test_ranks_that_share_a_chain_reach_one_process_s_weights(launch, cli, db, query, tmp_path):
    """Without BatchNorm or dropout, the mean of the ranks' gradients is the whole batch's."""
    (tmp_path / "own.py").write_text(LINEAR)
    flags = ["--data", "train.npz", "--outliers", "noise.npy", "--arch", "own.py:linear"]
    flags += ["--method", "bayes-oe", "--members", 2, "--epochs", 3, "--batch-size", 20]
    flags += ["--learning-rate", 0.05]
    log = finish(launch("train", "shared", *flags, command=[sys.executable, "-c", LISTING_THREADS]))
    assert log.count("Threads at exit") == 2
    assert "gloo" not in log  # one that is left can abort the process as it ends
    cli("train", "alone", *flags, "--device", "cpu")
    torch.testing.assert_close(weights(db, query, "shared"), weights(db, query, "alone"))
    curve = "SELECT loss, accuracy, undef_bias FROM training WHERE run = ? ORDER BY epoch"
    assert query(curve, "shared") == [pytest.approx(row, rel=1e-4) for row in query(curve, "alone")]


@pytest.mark.slow
@pytest.mark.parametrize("members", [1, 2], ids=["sharing a chain", "a chain each"])
def test_ranks_record_the_images_that_each_other_decoded(launch, cli, query, tmp_path, members):
    """The first epoch drops 10 images, draws 8 of 40 outliers, and must validate without them."""
    images, labels = make_images(60)
    others = make_images(60, seed=1)[0]
    held_out = np.concatenate([images, others]), np.concatenate([(labels + 1) % 3, labels])
    np.savez(tmp_path / "held.npz", images=held_out[0], labels=held_out[1])
    flags = ["--data", "train.npz", "--outliers", "noise.npy", "--validation", "held.npz"]
    flags += ["--method", "oe", "--augment", "resized-crop", "--members", members, "--epochs", 2]
    flags += ["--batch-size", 25, "--outlier-batch-size", 4]
    assert "leaves out 60 training images" in finish(launch("train", "ranks", *flags))
    cli("train", "alone", *flags, "--augment", "none", "--device", "cpu")
    seen = "SELECT role, sample, digest FROM images WHERE run = ? ORDER BY ALL"
    assert query(seen, "ranks") == query(seen, "alone")
    assert len(query(seen, "ranks")) == 100


SCRIPT = """
import os, sys
import torch
import torch.distributed as dist
from pipeline import Project, UserError
from tests.samples import make_images, tiny_network

rank, project = int(os.environ["RANK"]), Project(quiet=True)
images = {"id": make_images(20, 1)[0], "ood": {"far": make_images(30, 2)[0]}}
run = project.register("live", [tiny_network(0), tiny_network(1)], size=16, mean=0.5, std=0.25)
run.score(**images)
try:
    run.score(ood={"part": make_images(9, 3 + rank)[0]})
except UserError as error:
    print(error, file=sys.stderr)
project.train("first", data="train.npz", members=1, epochs=1, device="cpu")
assert not dist.is_initialized()

dist.init_process_group("gloo")
mine = dist.group.WORLD
project.train("second", data="train.npz", members=1, epochs=1, device="cpu").score(**images)
assert run.rescore(as_="copy", temperature=2).logits("far").shape == (2, 30, 3)
total = torch.tensor(rank + 1)
dist.all_reduce(total)
assert dist.group.WORLD is mine and total == 3
dist.destroy_process_group()

os.environ["OOD_ONE_PROCESS"] = "1"
if rank == 0:
    run.score(ood="gaussian::count=4")
"""


@pytest.mark.slow
def test_a_script_calls_again_and_again_with_and_without_a_group_of_its_own(
    launch, project, db, query, tmp_path
):
    (tmp_path / "script.py").write_text(SCRIPT)
    log = finish(launch(command=[sys.executable, "script.py"]))
    assert log.count("The ranks have different images for 'part'") == 2
    for dataset, images in {"id": make_images(20, 1)[0], "far": make_images(30, 2)[0]}.items():
        expected = torch.stack([tiny_network(seed)(as_input(images)) for seed in (0, 1)])
        torch.testing.assert_close(torch.tensor(project["live"].logits(dataset)), expected)
    torch.testing.assert_close(weights(db, query, "first"), weights(db, query, "second"))
    counts = query("SELECT run, count(*) FROM datasets GROUP BY run ORDER BY run")
    assert counts == [("copy", 2), ("live", 3), ("second", 2)]
