import re
import shlex
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binom
from torch import nn

from pipeline import Detector, Project, ResultWarning, UserError
from pipeline.auto import job
from tests.hub import tiny_hub_model
from tests.samples import make_images, write_folder, write_models, write_npz

INPUT = {"size": 16, "mean": 0.5, "std": 0.25}


def backbone():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 12, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def flat(text):
    return " ".join(text.split())


def test_a_folder_becomes_a_detector_though_interrupted(cli, project, seen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pipeline.bundles.export.has_onnx", lambda: False)
    tiny_hub_model(tmp_path / "backbone")
    images, labels = make_images(180)
    names = [f"{'abc'[label]}/{row}.png" for row, label in enumerate(labels)]
    twins = [name.replace(".png", " copy.png") for name in names[:30]]
    write_folder(tmp_path / "photos", [*images, *images[:30]], names + twins)
    auto = ["auto", "pets", "--data", "photos", "--export", "my detector"]
    with monkeypatch.context() as patch:
        patch.setattr(job, "score_run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.auto("pets", data="photos", arch="hf:backbone")
    screen = cli(*auto).out

    run = project["pets"]
    photos = run.samples().assign(photo=lambda rows: rows["source"].str.replace(" copy", ""))
    assert (photos.groupby("photo")["dataset"].nunique() == 1).all()
    trained = [n for n in names + twins if n.replace(" copy", "") not in set(photos["photo"])]
    assert sum(seen) == len(photos) + len(trained) == 210
    assert f"210 in 3 classes: {len(trained)} to train on" in flat(screen)
    assert "there are 180 groups" in flat(screen)

    [saved] = run.thresholds().itertuples()
    assert saved.samples == photos.query("dataset == 'calibration'")["photo"].nunique() == 59
    assert f"Score {saved.score}." in flat(screen)
    assert f"Threshold {saved.threshold!r}," in flat(screen)
    assert "At most 5% false alarms with 95% confidence" in flat(screen)
    error = run.classification(dataset="id", member=None)["error"].item()
    assert f"Accuracy {1 - error:.1%}" in flat(screen)
    assert re.search("Catches +Unknown", screen)
    assert len(screen.splitlines()) <= 24

    first = run.samples(dataset="id")["source"][0]
    stored = run.scores(dataset="id", score=saved.score, sample=0)["value"].item()
    found = Detector("my detector").detect(Image.open(f"photos/{first}"))
    assert found.score[0] == pytest.approx(stored, rel=1e-3, abs=1e-3)
    step = shlex.split(screen.splitlines()[-1])
    assert step == ["Next", "ood-pipeline", "detect", "my detector", "SOURCE"]

    passes = sum(seen)
    monkeypatch.setattr(job, "export_run", lambda *_: 1 / 0)
    assert cli(*auto).out == screen
    assert sum(seen) == passes
    assert "is a bundle already" in cli("auto", "other", *auto[2:], code=2).err


def test_stated_groups_stay_in_one_part(project):
    images, labels = make_images(300, classes=2)
    data = {"images": images, "labels": labels, "classes": ["<b>", "dog"]}
    data["groups"] = np.arange(300) // 6 * 2 + labels
    with pytest.raises(UserError) as refusal:
        project.auto("<i>", data=data, arch=backbone(), **INPUT)
    assert binom.sf(0, 40, 0.05) == pytest.approx(0.871, abs=1e-3)
    assert binom.sf(0, 40, 0.072) < 0.95 < binom.sf(0, 40, 0.073)
    for words in ("confidence=0.871 or false_alarm=0.073", "add 48 more"):
        assert words in str(refusal.value)
    result = project.auto("<i>", data=data, arch=backbone(), confidence=0.871, **INPUT)
    samples = result.run.samples()
    videos = samples["source"].str.extract(r"group (\d+)")[0]
    assert (samples.groupby(videos)["dataset"].agg(["nunique", "size"]) == [1, 3]).all(axis=None)

    [saved] = result.run.thresholds().itertuples()
    assert saved.samples == 40
    assert (result.score, result.caught, len(result.comparison)) == ("avg_fused", None, 0)
    assert "default" in result.reason
    assert result.accuracy == 1
    page = result._repr_html_()
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    with pytest.raises(UserError, match=r"\.export\(FOLDER, score='avg_fused'\)"):
        _ = result.detector


def colour_backbone():
    """Its features describe a picture's colours, wherever they are."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 64, 1), nn.Tanh(), nn.Conv2d(64, 64, 1), nn.ReLU()
    layers[0].weight.data *= 10
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_cropped_and_turned_copies_stay_together_and_count_once(project):
    rng, images = np.random.default_rng(0), []
    for _ in range(160):
        scene = rng.integers(0, 256, (3, 3), np.uint8)[rng.integers(0, 3, (16, 16))]
        scene = scene.repeat(3, 0).repeat(3, 1)
        images += [scene[:40, :40], np.rot90(scene[7:47, 4:44])]
    data = np.stack(images), np.arange(320) // 2 % 2
    result = project.auto("run", data=data, arch=colour_backbone(), **{**INPUT, "size": 40})

    samples = result.run.samples()
    rows = samples["source"].str.extract(r"\[(\d+)")[0].astype(int)
    assert (samples.groupby([rows // 2, "dataset"]).size() == 2).mean() > 0.97
    assert result.run.thresholds()["samples"].item() == 59


def test_the_edges_of_wide_images_are_seen(project):
    rng, labels = np.random.default_rng(0), np.arange(150) % 2
    images = rng.integers(0, 100, (150, 16, 64, 3), np.uint8)
    images[np.arange(150), :, :12, labels] = 255
    result = project.auto("run", data=(images, labels), arch=backbone(), **INPUT)
    assert result.accuracy == 1


def test_a_moved_store_keeps_working(tmp_path):
    photos, first = write_npz(tmp_path / "photos.npz", 150), tmp_path / "first"
    first.mkdir()
    Project(first / "ood.duckdb").auto("run", data=photos, arch=backbone(), **INPUT)
    moved = Project(first.rename(tmp_path / "moved") / "ood.duckdb")
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResultWarning)
        moved["run"].score()
    moved.train("run", members=6)
    moved["run"].score()
    assert moved["run"].datasets()["members"].tolist() == [6, 6]


def test_a_split_that_parts_related_images_is_not_resumed(project, monkeypatch):
    images, labels = make_images(150)
    data = np.concatenate([images, images[:, ::-1] // 2 + 60]), np.tile(labels, 2)
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.auto.images.find_groups", lambda images: np.arange(300))
        patch.setattr(job, "score_run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.auto("run", data=data, arch=backbone(), **INPUT)
    with pytest.raises(UserError, match="related images in different parts"):
        project.auto("run", data=data, arch=backbone(), **INPUT)


def test_images_that_cannot_be_split_are_refused_before_any_work(cli, db, tmp_path):
    names = [f"{name}/frame_{n}.png" for name in "ab" for n in range(20)]
    folder = write_folder(tmp_path / "clips", make_images(40)[0], names)
    message = cli("auto", "run", "--data", folder, "--arch", "resnet18", code=2).err
    assert "too few independent images: 2," in message
    assert "::together=none" in message
    assert not db.exists()


def test_a_run_that_was_made_otherwise_is_kept_unless_overwritten(project):
    data = make_images(150)
    project.train("run", data=data, members=1, epochs=1, size=16)
    with pytest.raises(UserError, match=r"'run' exists.*overwrite=True"):
        project.auto("run", data=data, arch=backbone(), **INPUT)
    result = project.auto("run", data=data, arch=backbone(), overwrite=True, **INPUT)
    assert result.run.features("id").shape[1] == 12


def test_without_the_extra_or_the_network_it_says_how_to_get_the_weights(
    cli, tmp_path, monkeypatch
):
    def offline(*_, **__):
        raise OSError("No connection.")

    auto = ["auto", "run", "--data", write_npz(tmp_path / "data.npz")]
    monkeypatch.setattr("transformers.PreTrainedConfig.get_config_dict", offline)
    message = cli(*auto, code=2).err
    assert "hf download facebook/dinov2-small --local-dir FOLDER" in message
    assert "--arch" in message
    monkeypatch.setattr("pipeline.models.huggingface.find_spec", lambda _: None)
    assert "pip install 'transformers" in cli(*auto, code=2).err


def test_a_ranking_on_generated_noise_alone_says_so(cli, tmp_path):
    cli("register", "run", *write_models(tmp_path, members=1)[1])
    known, other = write_npz(tmp_path / "id.npz"), write_npz(tmp_path / "other.npz", seed=1)
    cli("score", "run", "--id", known, "--ood", "static=gaussian::count=20")
    note = "rests on generated noise alone (static)"
    assert note in cli("report", "run").out
    cli("score", "run", "--ood", other)
    assert note in cli("compare", "run", "--score", "energy", "--dataset", "static").out
    assert "noise alone" not in cli("compare", "run", "--score", "energy").out
    assert "noise alone" not in cli("report", "run").out
