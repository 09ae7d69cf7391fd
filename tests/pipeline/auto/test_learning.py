"""Learning from reviewed images, and updating a detector."""

import shutil

import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut
from sklearn.preprocessing import normalize
from torch import nn

from pipeline import Project, Scorer, UserError
from tests.samples import make_images, write_folder, write_models, write_npz

INPUT = {"size": 16, "mean": 0.5, "std": 0.25}


def backbone(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 12, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def tinted(count, seed, by=22):
    """Images of the first class with a little too much green, which `fused` often misses."""
    images = make_images(3 * count, seed)[0][::3].copy()
    images[..., 1] += by
    return images


def add_photos(folder, images, labels, start=0):
    names = [f"{'abcd'[label]}/{start + row}.png" for row, label in enumerate(labels)]
    return write_folder(folder, images, names)


def flat_folder(folder, images):
    return write_folder(folder, images, [f"{row}.png" for row in range(len(images))])


def stored(run, dataset, score):
    return run.scores(dataset=dataset, score=score).sort_values("sample")["value"].to_numpy()


@pytest.mark.parametrize("count", [1, 7, 400])
def test_the_score_is_its_equation(count):
    rng = np.random.default_rng(count)
    labels, weight = np.arange(60) % 3, rng.normal(size=(3, 20))
    train = (rng.normal(size=(60, 20)) + weight[labels]).astype(np.float32).astype(np.float64)
    outliers = rng.normal(size=(count, 20)) + weight[0] + np.eye(20)[0] * 4
    new = np.concatenate([outliers[:3] + 0.1, rng.normal(size=(30, 20)) * 2])
    given = {"features": train, "labels": labels, "weight": weight, "bias": 0}
    found = Scorer("few_shot").fit(**given, outliers=outliers).score(features=new)

    def inputs(features):
        return np.c_[normalize(features - train.mean(0)), np.ones(len(features))]

    x, y = inputs(np.r_[train, outliers]), np.arange(60 + count) >= 60
    ridge, folds = Ridge(1, fit_intercept=False), list(LeaveOneOut().split(x))[:60]
    normal = np.array([ridge.fit(x[rest], y[rest]).predict(x[one])[0] for rest, one in folds])
    z = (ridge.fit(x, y).predict(inputs(new)) - normal.mean()) / normal.std()
    fused = Scorer("fused").fit(**given)
    missed = expit(3.5 - fused.score(features=outliers)).sum() / (count + 0.5)
    trust = max(0.2, 1 - missed**3)
    learned = np.maximum(0, z - 2.5 * trust) + (1 - trust) * np.minimum(z, 1)
    expected = trust * fused.score(features=new) + 0.7 * learned
    np.testing.assert_allclose(found, expected, atol=1e-8)
    with pytest.raises(UserError, match=r"`outliers`, shaped \(samples, 20\)"):
        Scorer("few_shot").fit(**given)


def test_any_run_with_features_learns_from_outliers(cli, project, seen, tmp_path):
    networks, flags = write_models(tmp_path)
    cli("register", "run", *flags)
    fit, test = write_npz(tmp_path / "fit.npz", 90), write_npz(tmp_path / "id.npz", 150, seed=1)
    near = tinted(60, 2)
    flat_folder(tmp_path / "near", near)
    known = flat_folder(tmp_path / "known", near[:8])
    shutil.copytree(known, mixed := tmp_path / "mixed")
    write_folder(mixed, make_images(90)[0][:1], ["normal.png"])
    (tmp_path / "empty").mkdir()
    (shutil.copytree(known, tmp_path / "broken") / "bad.png").write_bytes(b"no image")

    score = ["score", "run", "--id", test, "--ood", tmp_path / "near"]
    assert "--fit" in cli(*score, "--outliers", known, code=2).err
    assert "--outliers" in cli(*score, "--fit", fit, "--with", "few_shot", code=2).err
    for bad, words in ((fit, "cannot also be a normal"), ("empty", "empty"), ("broken", "bad.png")):
        assert words in cli(*score, "--fit", fit, "--outliers", tmp_path / bad, code=2).err
    assert not seen
    assert "normal.png is" in cli(*score, "--fit", fit, "--outliers", mixed, code=2).err

    # Both sources have the first four, which count once.
    cli(*score, "--fit", fit, "--outliers", known, "--outliers", f"{known}::rows=0-4")
    run = project["run"]
    with torch.no_grad():
        features = [
            [net.features(torch.tensor(x).permute(0, 3, 1, 2) / 255 * 4 - 2) for net in networks]
            for x in (make_images(90)[0], near[:8])
        ]
    heads = {name: [getattr(net.fc, name) for net in networks] for name in ("weight", "bias")}
    scorer = Scorer("avg_few_shot").fit(
        features=features[0], labels=np.arange(90) % 3, outliers=features[1], **heads
    )
    expected = scorer.score(features=[run.features("id", member) for member in (1, 2)])
    np.testing.assert_allclose(stored(run, "id", "avg_few_shot"), expected, atol=2e-3)
    auroc = run.metrics(member=None).set_index("score")["auroc"]
    assert auroc["avg_few_shot"] > auroc["avg_fused"]
    assert run.samples(dataset="near")["left_out"].notna().sum() == 8

    run.score(fit=make_images(90)[0], outliers=near[8:10])  # without labels, and in memory
    assert not np.allclose(stored(run, "id", "avg_few_shot"), expected, atol=0.01)
    assert run.samples(dataset="near")["left_out"].notna().sum() == 2


def test_an_update_learns_reuses_features_and_is_compared(project, seen, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.bundles.export.has_onnx", lambda: False)
    photos = add_photos(tmp_path / "photos", *make_images(240))
    first = project.auto("v1", data=photos, arch=backbone(), **INPUT)
    near = tinted(80, 1)
    first.run.score(ood={"near": near}, unlabelled={"today": tinted(10, 2)})
    before = first.run.scores(), first.run.thresholds()

    grey = make_images(30, 3)[0].mean(-1, keepdims=True).repeat(3, -1).astype(np.uint8)
    add_photos(photos, grey, [3] * 30, 240)
    outliers = [flat_folder(tmp_path / "outliers", tinted(10, 2)), near[:2]]
    tested = first.run.samples(dataset="id")["source"].tolist()
    inliers = add_photos(tmp_path / "inliers", *make_images(4, 4))
    shutil.copy(photos / tested[0], inliers / tested[0])
    shutil.copy(photos / "d/240.png", inliers / "a/also in the data.png")
    unlabelled = flat_folder(tmp_path / "unlabelled", make_images(3, 5)[0])
    update = {"data": photos, "outliers": outliers, "inliers": [inliers, unlabelled], **INPUT}
    seen.clear()
    second = project.auto("v2", arch=backbone(), export=tmp_path / "v2", **update)
    assert sum(seen) == 30 + 5 + 3
    assert second.score == "avg_few_shot"
    assert "Training adds 7 reviewed inliers" in " ".join(repr(second).split())

    held_out = second.run.samples()
    test = held_out.query("dataset == 'id'")["source"].tolist()
    assert set(tested) < set(test)
    assert held_out["source"].str.startswith("d/").groupby(held_out["dataset"]).any().all()
    assert first.run.scores().equals(before[0])
    assert first.run.thresholds().equals(before[1])

    table = second.comparison.fillna({"dataset": "outliers"}).set_index(["metric", "dataset"])
    assert table["images"].tolist() == [len(test), len(test), 12, 78]
    found = second.detector.detect([photos / each for each in test])
    right = np.array(found.class_name) == [each[0] for each in test]
    expected = [right.mean(), found.ood.mean(), second.detector.detect(near[2:]).ood.mean()]
    assert table["after"].iloc[[0, 1, 3]].tolist() == pytest.approx(expected)
    assert table["before"]["accuracy", "id"] == pytest.approx(
        first.accuracy * len(tested) / len(test)
    )
    today, others = (
        stored(first.run, name, first.score) >= first.threshold for name in ("today", "near")
    )
    expected = [np.r_[today, others[:2]].mean(), others[2:].mean()]
    assert table["before"]["caught"].tolist() == pytest.approx(expected)
    assert table["after"]["caught", "near"] > table["before"]["caught", "near"]
    interval = binomtest(round(12 * second.caught), 12).proportion_ci(method="wilson")
    assert second.caught_interval == pytest.approx(tuple(interval))

    # A store that has the same split, but none of the features, gives the same scores.
    shutil.copytree(project.db.parent, copy := tmp_path.with_name(f"{tmp_path.name}-copy"))
    scratch = Project(copy / project.db.name)
    scratch.remove("v2")
    for features in copy.rglob("*.features.npy"):
        features.unlink()
    seen.clear()
    with pytest.warns(match="no comparison"):
        again = scratch.auto("v2", arch=backbone(), **update)
    assert sum(seen) >= 270
    assert again.threshold == pytest.approx(second.threshold, rel=1e-4)
    np.testing.assert_allclose(
        stored(again.run, "id", again.score), stored(second.run, "id", second.score), atol=1e-3
    )

    seen.clear()
    assert repr(project.auto("v2", arch=backbone(), export=tmp_path / "v2", **update)) == repr(
        second
    )
    assert not seen
    with pytest.raises(UserError, match="made of other images"):
        project.auto("v2", data=photos, arch=backbone(), **INPUT)


def test_the_forecast_holds_each_outlier_out(project):
    """Outliers that are as alike as normal images can be memorised, but not predicted."""
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Conv2d(3, 256, 16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    outliers = make_images(12, 1)[0]
    result = project.auto("run", data=make_images(160), outliers=outliers, arch=wide, **INPUT)
    result.run.score(unlabelled={"learned": outliers})
    assert (stored(result.run, "learned", result.score) >= result.threshold).mean() > 0.7
    assert result.caught < 0.2
    assert "Most OOD images like the confirmed outliers will pass" in result.warnings[0]

    other = project.auto(
        "other", data=make_images(160), outliers=outliers, arch=backbone(), **INPUT
    )
    rows = other.comparison.set_index("metric")
    assert rows["before"]["accuracy"] == result.accuracy
    assert "caught" not in rows.index


def test_marking_an_image_of_the_data_does_not_move_it_in_the_split(tmp_path):
    """Taking the flagged images out of calibration would void the guarantee."""
    (images, labels), parts = make_images(400), []
    for name, marked in (("marked", images[160:260]), ("unmarked", None)):
        project = Project(tmp_path / f"{name}.duckdb")
        first = images[:160], labels[:160]
        project.auto("v1", data=first, inliers=marked, arch=backbone(), **INPUT)
        result = project.auto("v2", data=(images, labels), inliers=marked, arch=backbone(), **INPUT)
        parts.append(result.run.samples()[["dataset", "source"]])
    assert parts[0].equals(parts[1])

    project.remove("v1")
    renamed = {"images": images, "labels": labels, "classes": ["x", "y", "z"]}
    again = project.auto("v2", data=renamed, arch=backbone(), overwrite=True, **INPUT)
    assert again.run.samples()[["dataset", "source"]].equals(parts[1])


def test_bad_reviewed_images_are_refused_before_any_work(project, seen, tmp_path):
    photos = add_photos(tmp_path / "photos", *make_images(160))
    (tmp_path / "empty").mkdir()
    write_folder(tmp_path / "new class", tinted(1, 1), ["z/0.png"])
    for given, words in (
        ({"outliers": photos / "a"}, "cannot also be a normal image"),
        ({"outliers": tinted(2, 1), "inliers": tinted(2, 1)}, "cannot also be a normal image"),
        ({"outliers": tmp_path / "empty"}, "empty"),
        ({"inliers": tmp_path / "new class"}, "Add a new class to"),
    ):
        with pytest.raises(UserError, match=words):
            project.auto("run", data=photos, arch=backbone(), **given, **INPUT)
    assert not seen
    with pytest.raises(UserError, match="cannot also be a normal image"):
        project.auto("run", data=photos, outliers=make_images(160)[0][:1], arch=backbone(), **INPUT)
    assert not project.db.exists()
