"""What can be known of the GPU path without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pipeline import ResultWarning, UserError
from pipeline import device as devices
from pipeline.progress import Progress
from tests.samples import ENVIRONMENT, make_images, tiny_network


@pytest.mark.slow
def test_every_job_keeps_its_tensors_on_one_device(tmp_path):
    checks = Path(__file__).with_name("against_cpu.py")
    words = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'inner'}", checks]
    variables = ENVIRONMENT | {"OOD_TEST_DEVICE": "simulated", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.fixture
def run(project):
    return project.register("run", tiny_network(0), size=16, mean=0.5, std=0.25)


@pytest.fixture
def idle_gpu(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_GPU_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("built_for", "cause"), [(None, "without CUDA"), ("13.0", "CUDA 13.0")])
def test_a_gpu_that_torch_cannot_use_is_named(run, idle_gpu, monkeypatch, built_for, cause):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    with pytest.warns(ResultWarning, match=f"has an NVIDIA GPU.*{cause}.*device='cpu'"):
        run.score(id=make_images(4)[0])
    with pytest.raises(UserError, match=cause):
        run.score(device="cuda")


class Warnings(Progress):
    def __init__(self):
        self.said = []

    def warn(self, text, category=None):
        self.said.append(text)


def test_a_gpu_that_is_hidden_or_unwanted_is_not_mentioned(idle_gpu, monkeypatch):
    progress = Warnings()
    with devices.own_torch_settings():
        devices.choose_device("cpu", progress)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        devices.choose_device("auto", progress)
    assert progress.said == []


@pytest.mark.parametrize(("ranks", "warnings"), [(2, 0), (4, 1)])
def test_ranks_that_share_a_gpu_are_told(monkeypatch, ranks, warnings):
    chosen, progress = [], Warnings()
    with devices.own_torch_settings(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(torch.cuda, "set_device", chosen.append)
        patch.setattr(torch.cuda, "current_device", lambda: chosen[-1])
        patch.setenv("LOCAL_RANK", str(ranks - 1))
        patch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        assert devices.choose_device("auto", progress) == torch.device("cuda:1")
    assert len(progress.said) == warnings
    assert all("4 ranks share 2 GPUs" in each for each in progress.said)


def test_tf32_stays_off_until_the_last_of_two_overlapping_passes_ends():
    convolutions, first = torch.backends.cudnn.conv, devices.without_tf32()
    before = convolutions.fp32_precision
    first.__enter__()
    with devices.without_tf32():
        first.__exit__(None, None, None)
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == before == "tf32"


def test_weights_that_do_not_fit_on_the_gpu_are_a_clear_error(run, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("pipeline.scoring.forward.load_predictor", full)
    with pytest.raises(UserError, match=r"ran out of memory.*device='cpu'"):
        run.score(id=make_images(4)[0])
