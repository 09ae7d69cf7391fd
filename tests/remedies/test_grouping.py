"""The remedies and next steps that `auto` prints work as printed."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.samples import make_images, write_folder, write_noise, write_npz

BACKBONE = """
import torch
from torch import nn


def build():
    torch.manual_seed(0)
    pooled = nn.Conv2d(3, 12, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*pooled, nn.Linear(12, 5))
"""


@pytest.fixture
def auto(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pipeline.bundles.export.has_onnx", lambda: False)
    Path("net.py").write_text(BACKBONE)
    network = ["--arch", "net.py:build", "--size", 16, "--mean", "0,0,0", "--std", "1,1,1"]
    return lambda data, *flags, code=0: cli(
        "auto", "run", "--data", data, *network, *flags, code=code
    )


def flat(text):
    return " ".join(text.split())


def test_too_few_images_are_refused_with_promises_that_they_can_keep(auto, db, tmp_path):
    names = [f"{'ab'[n % 2]}/frame_{n}.png" for n in range(60)]
    clips = write_folder(tmp_path / "clips", make_images(60, classes=2)[0], names)
    data = f"{clips}{re.search(r'::[a-z=]+', auto(clips, code=2).err)[0]}"
    message = flat(auto(data, code=2).err)
    assert not db.exists()
    confidence, false_alarm = re.findall(r"(--[a-z-]+) (0\.\d+)", message)
    auto(data, *confidence)
    auto(data, *false_alarm)


def test_a_backbone_with_random_weights_works_once_it_loads_its_own(auto, tmp_path):
    data = write_npz(tmp_path / "photos.npz", 60)
    torch.save(runpy.run_path("net.py")["build"]().state_dict(), "trained.pt")
    Path("net.py").write_text(unseeded := BACKBONE.replace("torch.manual_seed(0)", ""))
    assert "Make it load its trained weights" in flat(auto(data, "--false-alarm", 0.3, code=2).err)
    loading = "    network.load_state_dict(torch.load('trained.pt'))\n    return network\n"
    Path("net.py").write_text(unseeded.replace("return", "network =") + loading)
    assert "Threshold" in auto(data, "--false-alarm", 0.3).out


def test_nothing_changes_before_a_refusal_and_overwrite_names_what_it_deletes(
    auto, follow, project, tmp_path
):
    def bundle():
        manifest = json.loads(Path("bundle/bundle.json").read_text())
        assert manifest["guarantee"]["threshold"] == project["run"].thresholds()["threshold"].item()
        assert any("under 10 independent images" in each for each in manifest["warnings"])
        return manifest["guarantee"]["threshold"]

    images, labels = make_images(160, classes=2)
    labels[:4] = 2
    np.savez(data := tmp_path / "photos.npz", images=images, labels=labels)
    noise = write_noise(tmp_path / "static.npy")
    follow(auto(data, "--false-alarm", 0.08).out, FOLDER="bundle", SOURCE=noise)
    before = bundle()

    looser = ["--export", "bundle", "--false-alarm", 0.2]
    assert re.search("--overwrite.*static", flat(auto(data, *looser, code=2).err))
    assert re.search("takes 59 .* has 58.*--overwrite.*static", flat(auto(data, code=2).err))
    other = write_npz(tmp_path / "more.npz", 150)
    assert re.search("other images.*--overwrite.*static", flat(auto(other, code=2).err))
    assert bundle() == before

    screen = auto(data, *looser, "--overwrite").out
    assert bundle() < before
    assert "static" in project["run"].datasets()["dataset"].tolist()
    follow(screen.splitlines()[-1], SOURCE=noise)
