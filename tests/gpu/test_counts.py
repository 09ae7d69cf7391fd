"""`score` does no more of what costs time on a GPU than it must."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from pipeline.runtime.prefetching import MANY_IMAGES
from pipeline.scoring import forward
from tests.gpu.counting import counting
from tests.samples import ENVIRONMENT, make_images, tiny_network, write_folder

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


def test_threads_shapes_and_waits_on_a_simulated_device(tmp_path):
    checks = Path(__file__).with_name("on_simulated.py")
    words = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'inner'}", checks]
    variables = ENVIRONMENT | {"PYTEST_ADDOPTS": ""}
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.fixture
def run(project):
    return project.register("run", [tiny_network(0), tiny_network(1)], size=16, mean=0.5, std=0.25)


def write_images(folder, count, seed):
    names = [f"{folder.name}{chr(97 + n % 26)}{n * 7919:x}.png" for n in range(count)]
    return write_folder(folder, make_images(count, seed)[0], names)


def test_one_pool_decodes_each_image_once_for_all_members(run, tmp_path, monkeypatch):
    """The corrupted sets, which threads decode, come between the others."""
    monkeypatch.setenv("OOD_WORKERS", "2")
    ood, fit = (write_images(tmp_path / name, MANY_IMAGES, len(name)) for name in ("far", "train"))
    sets = {"id": make_images(4)[0], "corrupt": "brightness", "ood": ood, "fit": fit}
    with counting() as counts:
        run.score(**sets, device="cpu")
    assert sum("decode" in each for each in counts.pools) == 1
    assert list(counts.decodes.values()) == [1] * 2 * MANY_IMAGES


@pytest.mark.parametrize("images", [8, MANY_IMAGES], ids=["on threads", "in processes"])
def test_decoding_starts_before_the_first_member_is_loaded(run, tmp_path, monkeypatch, images):
    folder, load, decoded = write_images(tmp_path / "id", images, 0), forward.load_predictor, []

    def slow_load(*arguments):
        deadline = time.monotonic() + 10
        while not counts.decoded_so_far() and time.monotonic() < deadline:
            time.sleep(0.01)
        decoded.append(bool(counts.decoded_so_far()))
        return load(*arguments)

    monkeypatch.setattr(forward, "load_predictor", slow_load)
    with counting() as counts:
        run.score(id=folder, device="cpu")
    assert decoded == [True, True]
    assert list(counts.decodes.values()) == [1] * images
