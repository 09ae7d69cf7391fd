"""Compiled and bfloat16 passes, against the plain network."""

import os
import shutil

import numpy as np
import pytest
import torch

from pipeline import Detector, UserError
from tests.samples import as_input, make_images, write_models

IMAGES = make_images(20)[0]


@pytest.fixture
def network(cli, tmp_path):
    [made], flags = write_models(tmp_path, 1)
    cli("register", "run", *flags)
    return made


@pytest.mark.filterwarnings("ignore:This CPU lacks bfloat16")
def test_bfloat16_is_used_and_differs_from_float32_by_its_rounding(network, project):
    run = project["run"].score(id=IMAGES, precision="bfloat16")
    logits, inputs = run.logits("id")[0], as_input(IMAGES)
    np.testing.assert_array_equal(logits, torch.tensor(logits).bfloat16().float())
    # bfloat16 keeps 8 bits, and a few roundings add up.
    for found, exact in ((logits, network(inputs)), (run.features("id"), network.features(inputs))):
        np.testing.assert_allclose(found, exact, rtol=0, atol=4 * 2**-8 * float(exact.abs().max()))
    run.score(id=IMAGES, precision="float32")
    np.testing.assert_allclose(run.logits("id")[0], network(inputs), atol=1e-5)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_outputs_equal_the_plain_networks(network, project, backend):
    """`aot_eager` traces as `inductor` does, and then generates no code."""
    if backend == "inductor" and not os.environ.get("OOD_TEST_COMPILE"):
        pytest.skip("Building kernels takes half a minute: set OOD_TEST_COMPILE=1")
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance(force_backend=None if backend == "inductor" else backend):
        run = project["run"].score(id=IMAGES, compile=True, device="cpu")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    np.testing.assert_allclose(run.logits("id")[0], network(as_input(IMAGES)), atol=1e-5)
    np.testing.assert_allclose(run.features("id"), network.features(as_input(IMAGES)), atol=1e-5)


def test_a_compiler_that_fails_is_named_with_the_way_round_it(network, project):
    def broken(graph, inputs):
        raise OSError("No working C++ compiler found")

    torch.compiler.reset()
    with (
        torch.compiler.set_stance(force_backend=broken),
        pytest.raises(UserError, match=r"No working C\+\+ compiler.*Leave out compile=True"),
    ):
        project["run"].score(id=IMAGES, compile=True, device="cpu")


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
def test_a_run_in_bfloat16_exports_a_bundle_in_bfloat16(network, project, tmp_path, monkeypatch):
    run = project["run"].score(id=IMAGES, calibration=make_images(80, 1)[0], precision="bfloat16")
    run.calibrate("energy", member=1)
    run.export(tmp_path / "bundle", "energy", member=1)
    stored = run.scores(dataset="id", score="energy").value
    exact = -network(as_input(IMAGES)).logsumexp(-1).numpy()
    loaded = Detector(tmp_path / "bundle")
    assert [(loaded.threshold,)] == list(
        project.sql("SELECT threshold FROM thresholds").itertuples(False)
    )
    monkeypatch.setattr(torch.export, "load", lambda _: 1 / 0)
    for detector in (loaded, Detector(tmp_path / "bundle", trust_code=True)):
        found = detector.detect(IMAGES).score
        assert np.abs(found - stored).mean() < np.abs(found - exact).mean() / 4
    assert "They run in bfloat16" in (tmp_path / "bundle/README.md").read_text()


def test_a_long_job_points_out_bfloat16_where_the_device_has_it(network, cli, monkeypatch):
    monkeypatch.setattr("pipeline.device._LONG_PASS", 0)
    for count, present in enumerate([False, True], start=1):
        monkeypatch.setattr("pipeline.device.has_bfloat16", lambda _, present=present: present)
        said = cli("score", "run", "--ood", f"set{count}=gaussian::count={count}").err
        assert ("--precision bfloat16" in said) == present


def test_compiling_makes_the_weights_constants(network, project):
    inputs = []

    def backend(graph, examples):
        inputs.append(len(examples))
        return graph

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        project["run"].score(id=IMAGES, compile=True, device="cpu")
    assert inputs == [1]
