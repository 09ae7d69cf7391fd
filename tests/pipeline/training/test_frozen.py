import json
from urllib.error import URLError

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from pipeline import ResultWarning, UserError
from pipeline.training.frozen import choose_penalty, fit_head
from tests.samples import as_input, make_images, tiny_network, write_models, write_npz

INPUT = {"size": 16, "mean": 0.5, "std": 0.25}


def clusters(count, spread, seed=0, width=160):
    labels = np.arange(count) % 4
    centres = np.random.default_rng(99).normal(size=(4, width)) * spread + 5
    noise = np.random.default_rng(seed).normal(size=(count, width))
    return (centres[labels] + noise).astype(np.float32), labels


def test_a_head_is_scikit_learns_logistic_regression_at_any_scale():
    features, labels = clusters(120, 0.2)
    penalty, variance = 0.1, features.var(0).sum()
    oracle = LogisticRegression(C=1 / (penalty * variance), tol=1e-10, max_iter=5000)
    expected = oracle.fit(features.astype(float), labels).predict_proba(features)
    for scale in (1, 1000):
        logits = fit_head(features * scale, labels, penalty).logits(features * scale)
        np.testing.assert_allclose(torch.tensor(logits).softmax(1), expected, atol=2e-3)


def test_the_penalty_follows_the_evidence_and_copies_are_held_out_together():
    noise, labels = clusters(80, 0)
    assert choose_penalty(noise, labels) >= 0.3
    assert choose_penalty(*clusters(80, 1)) <= 0.01
    copies = np.repeat(np.arange(80), 3)
    assert choose_penalty(noise[copies], labels[copies], groups=copies) >= 0.3
    assert choose_penalty(noise[:2], labels[:2]) > 0


def test_heads_differ_and_their_ensemble_loses_no_accuracy():
    features, labels = clusters(160, 0.25)
    test, truth = clusters(2000, 0.25, seed=1)
    penalty = choose_penalty(features, labels)
    heads = [fit_head(features, labels, penalty, seed) for seed in (None, 2, 3, 4, 5)]
    p = torch.tensor(np.stack([each.logits(test) for each in heads])).softmax(-1).numpy()
    assert (p[1].argmax(1) != p[2].argmax(1)).mean() > 0.1
    assert (p.mean(0).argmax(1) == truth).mean() > heads[0].accuracy(test, truth) - 0.02


def test_the_backbone_sees_each_image_once(cli, db, query, project, seen, tmp_path, monkeypatch):
    [network, _], flags = write_models(tmp_path)
    cli("register", "parent", *flags)
    names = ("w", "x")
    data = write_npz(tmp_path / "train.npz", 40, names=names)
    held_out = write_npz(tmp_path / "held.npz", 20, seed=1, names=names)
    train = ["train", "run", "--init", "parent", "--frozen", "--data", data, "--members", 2]
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.training.frozen.fit_head", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.train("run", init="parent", frozen=True, data=data, validation=held_out)
    cli(*train, "--validation", held_out)
    cli("remove", "parent")
    cli("train", "run", "--members", 4)
    run = project["run"].score(id=held_out).score(fit=data)
    assert sum(seen) == 60
    assert {"avg_knn", "avg_fused"} <= set(run.scores()["score"])
    images, labels = make_images(20, seed=1, classes=2)
    np.testing.assert_allclose(run.features("id", 4), network.features(as_input(images)), atol=1e-5)
    accuracies = (run.logits("id").argmax(-1) == labels).mean(1).tolist()
    assert min(accuracies) > 0.9
    stored = query("SELECT validation_accuracy FROM training ORDER BY chain")
    assert [each for (each,) in stored] == accuracies
    assert len(list(db.with_name("ood.duckdb.files").rglob("*.safetensors"))) == 1 + 4
    assert "same images" in cli("score", "run", "--calibration", data, code=2).err
    assert json.loads(query("SELECT config FROM runs")[0][0])["frozen"]


@pytest.mark.slow
def test_growing_gives_the_heads_of_one_training_and_overwriting_keeps_features(
    project, weights, seen
):
    keywords = {"data": make_images(30), "arch": tiny_network(0), "frozen": True, **INPUT}
    project.train("whole", members=3, **keywords)
    project.train("grown", members=1, **keywords)
    project.train("grown", members=3, **keywords)
    torch.testing.assert_close(weights("grown"), weights("whole"), rtol=0, atol=0)
    run = project.train("grown", members=2, seed=1, overwrite=True, **keywords)
    run.score(id=make_images(9, seed=1))
    assert sum(seen) == 30 + 30 + 9
    assert "avg_knn" in set(run.scores()["score"])


def test_a_headless_module_in_bfloat16_is_scored_in_bfloat16(project, query, seen):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    keywords = {"arch": backbone, "frozen": True, "precision": "bfloat16", **INPUT}
    images, labels = make_images(9, seed=1)
    run = project.train("run", data=make_images(30), **keywords).score(id=(images, labels))
    assert sum(seen) == 39
    with torch.no_grad():
        error = np.abs(run.features("id") - backbone(as_input(images)).numpy()).max()
    assert 1e-5 < error < 0.02
    assert (run.logits("id").argmax(-1) == labels).all()


@pytest.mark.parametrize("library", ["timm", "headless timm", "torchvision"])
@pytest.mark.slow
def test_a_librarys_published_weights_are_the_backbone(project, monkeypatch, library):
    import timm
    from torchvision import models

    torch.manual_seed(0)
    if library == "torchvision":
        arch, kind, published = "shufflenet_v2_x0_5", "_Torchvision", models.shufflenet_v2_x0_5()
    else:
        arch, kind = "timm:test_resnet", "_Timm"
        published = timm.create_model("test_resnet", num_classes=0 if "headless" in library else 7)
    images, labels = make_images(12, size=32)
    for _ in range(20):  # BatchNorm statistics that suit the weights
        published(as_input(images))
    monkeypatch.setattr(
        f"pipeline.models.architectures.libraries.{kind}.pretrained", lambda _: published
    )
    keywords = INPUT | {"size": 32, "members": 1}
    run = project.train("run", data=(images, labels), arch=arch, frozen=True, **keywords)
    run.score(id=255 - images, no_fit=True)
    published.fc = nn.Identity()
    with torch.no_grad():
        expected = published.eval()(as_input(255 - images))
    np.testing.assert_allclose(run.features("id"), expected, rtol=1e-3, atol=1e-3)


def test_without_a_network_the_error_says_how_to_get_the_weights(project, monkeypatch, tmp_path):
    def unreachable(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", unreachable)
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", unreachable)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    remedies = {
        "squeezenet1_1": f"download https://.*pth on .* into {tmp_path}/hub/checkpoints",
        "timm:test_resnet": "hf download timm/test_resnet.r160_in1k --cache-dir FOLDER",
    }
    for arch, remedy in remedies.items():
        with pytest.raises(UserError, match=f"no route.*{remedy}"):
            project.train("run", data=make_images(6), arch=arch, frozen=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"frozen": True}, "needs a network that comes with weights, and cnn has none"),
        ({"pretrained": True}, "needs a network that comes with weights"),
        ({"frozen": True, "pretrained": False}, "needs the published weights"),
        ({"frozen": True, "method": "oe"}, "cannot use the method oe"),
        ({"frozen": True, "method": "bnn"}, "cannot use the method bnn"),
        ({"pretrained": True, "method": "bnn"}, "would wipe out"),
        ({"pretrained": True, "init": "other"}, "Give one"),
    ],
)
def test_what_cannot_be_is_refused(project, keywords, message):
    with pytest.raises(UserError, match=message):
        project.train("run", data=make_images(6), **keywords)


def test_naming_the_commonest_class_is_guessing_however_accurate(project):
    images, _ = make_images(120)
    labels = (np.random.default_rng(0).random(120) < 0.1).astype(int)
    with pytest.warns(ResultWarning, match="no better than guessing for member 1"):
        project.train("run", data=(images, labels), arch=tiny_network(0), frozen=True, **INPUT)


def test_useless_features_are_warned_of(project):
    images, labels = make_images(120)
    shuffled = np.random.default_rng(0).permutation(labels)
    with pytest.warns(ResultWarning) as warned:
        project.train(
            "run", data=(images, shuffled), arch=tiny_network(0), frozen=True, epochs=9, **INPUT
        )
    said = " ".join(str(each.message) for each in warned)
    assert "don't tell these classes apart" in said
