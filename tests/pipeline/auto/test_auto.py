import re
import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binom
from torch import nn

from pipeline import Detector, ResultWarning, UserError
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
    held_out = run.samples()["source"].str.replace(" copy", "")
    assert held_out.is_unique
    trained = [n for n in names + twins if n.replace(" copy", "") not in set(held_out)]
    assert sum(seen) == len(held_out) + len(trained)
    assert f"210 in 3 classes: {len(trained)} to train on, 59 to calibrate on" in flat(screen)
    assert run.audit().query("status == 'finding'")["check"].tolist() == ["duplicates"]
    assert "Warning The audit found duplicates" in flat(screen)

    [saved] = run.thresholds().itertuples()
    highest = run.scores(dataset="calibration", score=saved.score)["value"].max()
    assert saved.threshold == np.nextafter(highest, np.inf)
    assert f"Score {saved.score}." in flat(screen)
    assert f"Threshold {saved.threshold!r}," in flat(screen)
    assert "At most 5% false alarms with 95% confidence" in flat(screen)
    error = run.classification(dataset="id", member=None)["error"].item()
    assert f"Accuracy {1 - error:.1%}" in flat(screen)
    assert re.search(r"Catches +About \d+%", screen)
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
    stricter = flat(cli(*auto[:4], "--false-alarm", 0.04).out)
    assert "takes 74 to calibrate on, and there are 59" in stricter
    assert sum(seen) == passes
    assert "is a bundle already" in cli("auto", "other", *auto[2:], code=2).err
    (tmp_path / "photos" / names[-1]).unlink()
    assert "--overwrite" in cli(*auto, code=2).err


def test_with_too_few_images_it_says_what_holds_and_how_many_more(project, monkeypatch):
    pools, choose = [], job.choose_score
    monkeypatch.setattr(job, "choose_score", lambda *a: pools.append(a[0]) or choose(*a))
    images, labels = make_images(300, classes=2)
    data = {"images": images, "labels": labels, "classes": ["<b>", "dog"]}
    data["groups"] = np.arange(300) // 6 * 2 + labels
    with pytest.warns(ResultWarning):
        result = project.auto("<i>", data=data, arch=backbone(), **INPUT)
    samples = result.run.samples()
    videos = samples["source"].str.extract(r"group (\d+)")[0]
    assert (samples.groupby(videos)["dataset"].agg(["nunique", "size"]) == [1, 3]).all(axis=None)
    [pool] = pools
    assert len(pool.features) + len(samples) == 300
    for dataset in ("id", "calibration"):
        assert not (result.run.features(dataset)[:, None] == pool.features).all(-1).any()

    [saved] = result.run.thresholds().itertuples()
    assert saved.samples == 40
    assert saved.confidence == pytest.approx(binom.sf(0, 40, 0.05), abs=1e-3)
    assert binom.sf(0, 40, 0.072) < 0.95 < binom.sf(0, 40, 0.073)
    for words in ("87.1% confidence", "at most 7.3% false alarms with 95%", "Add 48 more"):
        assert words in result.warnings[0]
    assert (result.score, result.caught, len(result.held_out)) == ("avg_fused", None, 0)
    assert "default, untested" in result.reason
    assert result.accuracy == 1
    page = result._repr_html_()
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    assert "overwrite=True" in page
    with pytest.raises(UserError, match=r"\.export\(FOLDER, score='avg_fused'\)"):
        _ = result.detector


def test_images_that_cannot_be_split_are_refused_before_any_work(cli, db, tmp_path):
    names = [f"{name}/frame_{n}.png" for name in "ab" for n in range(20)]
    folder = write_folder(tmp_path / "clips", make_images(40)[0], names)
    message = cli("auto", "run", "--data", folder, "--arch", "resnet18", code=2).err
    assert "too few images" in message
    assert "::together=none" in message
    assert not db.exists()


def test_a_run_that_was_made_otherwise_is_kept_unless_overwritten(project):
    data = make_images(60)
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
    monkeypatch.setattr("pipeline.models.hub_access.find_spec", lambda _: None)
    assert "pip install 'ood-pipeline[hf]'" in cli(*auto, code=2).err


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
