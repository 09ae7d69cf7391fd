"""`patch_knn` and `patch_fused`, against NumPy, and the files that they are computed from."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from pipeline import Detector, Scorer, UserError
from pipeline.models import patch_cache
from pipeline.models.predictors import Backbone
from tests import one_class
from tests.one_class import PREPROCESS, make_parts, write_parts
from tests.samples import as_input, make_images, tiny_network, write_models
from tests.stored import values

FIT, TEST = make_parts(12, 1), np.r_[make_parts(5, 2), make_parts(4, 3, defective=True)]


def convolutional():
    """Four stages, and the outputs of the first and third as (N, rows, columns, channels)."""
    torch.manual_seed(0)
    shapes = (3, 6, 1), (6, 8, 2), (8, 10, 1), (10, 12, 2)
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, step, 1), nn.ReLU(True)) for a, b, step in shapes]
    network = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 3))

    def blocks(x):
        early, late = (network[:n](x).permute(0, 2, 3, 1).numpy() for n in (1, 3))
        return early.reshape(-1, 8, 2, 8, 2, 6).mean((2, 4)), late

    return network.eval().requires_grad_(False), blocks


def transformer():
    """Four blocks with a class token and two registers, and the patches of the first and third."""
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    sizes = {"img_size": 16, "patch_size": 2, "embed_dim": 16, "depth": 4, "num_heads": 2}
    network = timm.models.VisionTransformer(**sizes, num_classes=3, reg_tokens=2)

    def blocks(x):
        found = network.forward_intermediates(x, [0, 2], intermediates_only=True)
        return [each.permute(0, 2, 3, 1).numpy() for each in found]

    return network.eval().requires_grad_(False), blocks


def patches_of(blocks, images):
    standard = [
        (each - each.mean(-1, keepdims=True)) / np.sqrt(each.var(-1, keepdims=True) + 1e-5)
        for each in blocks(as_input(images))
    ]
    joined = standard[1].astype(float)
    joined[..., : standard[0].shape[-1]] += standard[0]
    joined = joined.reshape(len(images), 64, -1)
    return joined / np.linalg.norm(joined, axis=-1, keepdims=True)


def oracle(patches, bank):
    distances = 1 - (patches @ bank.reshape(-1, bank.shape[-1]).T).max(-1)
    return np.sort(distances)[:, -math.ceil(distances.shape[1] / 100) :].mean(-1)


@pytest.mark.parametrize("make", [convolutional, transformer])
def test_the_scores_equal_numpy(project, make):
    network, blocks = make()
    run = project.register("run", network, **PREPROCESS)
    run.score(fit=FIT, id=TEST, with_="patch_fused")
    bank, patches = patches_of(blocks, FIT), patches_of(blocks, TEST)
    expected = oracle(patches, bank)
    # The bank is stored in float16.
    np.testing.assert_allclose(values(run, "id", "avg_patch_knn"), expected, atol=2e-4)

    left_out = [oracle(bank[[n]], np.delete(bank, n, 0))[0] for n in range(len(bank))]
    of_patches = (expected - np.mean(left_out)) / np.std(left_out)
    features = run.score(unlabelled={"fit": FIT}).features("fit")
    weight = np.square((features / np.linalg.norm(features, axis=1)[:, None]).mean(0)).sum()
    # What is left must be the whole image's score, on some scale.
    rest = values(run, "id", "avg_patch_fused") - weight * of_patches
    whole = values(run, "id", "avg_mahalanobis_norm")
    line = np.polyfit(whole, rest, 1)
    assert line[0] > 0
    np.testing.assert_allclose(rest, np.polyval(line, whole), atol=0.02 * np.ptp(of_patches))


def test_a_scored_run_gains_it_and_follows_new_fit_data(cli, follow, project, db, tmp_path):
    fit, other = write_parts(tmp_path / "fit", 12, 1), write_parts(tmp_path / "other", 12, 5)
    test = write_parts(tmp_path / "test", 6, 2)
    cli("register", "run", *write_models(tmp_path)[1])
    assert "--fit" in cli("score", "run", "--id", test, "--with", "patch_knn", code=2).err
    cli("score", "run", "--id", test, "--fit", fit, "--with", "all")
    assert "patch_knn" not in set(project["run"].scores()["score"])
    assert "score run --with patch_knn" in cli("rescore", "run", "--with", "patch_knn", code=2).err

    def scores(*flags, name="run"):
        cli("score", name, *flags)
        return values(project[name], "id", "avg_patch_knn")

    first = scores("--with", "patch_knn")
    assert "--patch-bank-size" in cli("rescore", "run", "--patch-bank-size", 9, code=2).err
    assert (scores("--patch-bank-size", 9) > first).all()
    moved = scores("--fit", other, "--patch-bank-size", 8192)
    cli("register", "new", *write_models(tmp_path)[1])
    fresh = scores("--id", test, "--fit", other, "--with", "patch_knn", name="new")
    assert not np.allclose(moved, first)
    np.testing.assert_allclose(moved, fresh, rtol=1e-5)

    for path in db.parent.glob("*.files/runs/*/*/*/*/*.patch_*.npy"):
        path.write_bytes(path.read_bytes()[:-9])
    assert "Rebuilt" in cli("score", "new").err
    cli("rescore", "new", "--temperature", 2)
    np.testing.assert_allclose(values(project["new"], "id", "avg_patch_knn"), fresh, rtol=1e-5)


def test_it_is_refused_where_there_are_no_patches(project):
    network = nn.Sequential(nn.Flatten(), nn.Linear(768, 8), nn.ReLU(), nn.Linear(8, 3))
    with pytest.raises(UserError, match="no feature map and no patch tokens"):
        project.register("run", network, **PREPROCESS).score(fit=FIT, id=TEST, with_="patch_knn")
    with pytest.raises(UserError, match="arrays are not enough"):
        Scorer("patch_knn")
    made = project.auto("flat", data=make_parts(30), arch=network, confidence=0.3, **PREPROCESS)
    assert made.score == "avg_mahalanobis_norm"


def test_a_new_member_without_patches_is_refused_while_the_run_has_them(project):
    flat = nn.Sequential(nn.Flatten(), nn.Linear(768, 8), nn.ReLU(), nn.Linear(8, 3))
    members = [tiny_network(0), flat]
    run = project.register("run", members[:1], **PREPROCESS)
    run.score(fit=FIT, id=TEST, with_="patch_fused")
    with pytest.raises(UserError, match=r"Member 2 .*rescore\(drop_score='patch_knn'\)"):
        project.register("run", members, **PREPROCESS)
    run.rescore(drop_score="patch_knn")
    run = project.register("run", members, **PREPROCESS).score(fit=FIT, id=TEST)
    assert run.logits("id").shape == (2, 9, 3)


def test_images_in_memory_are_asked_for_until_the_run_has_it(project):
    run = project.register("run", one_class.backbone(), **PREPROCESS).score(fit=FIT, id=TEST)
    with pytest.raises(UserError, match=r"Give them with fit=SOURCE\.$"):
        run.score(with_="patch_knn")
    with pytest.raises(UserError, match="Give its images too, with id=SOURCE"):
        run.score(with_="patch_knn", fit=FIT)
    run.score(with_="patch_knn", fit=FIT, id=TEST)
    assert len(values(run, "id", "avg_patch_knn")) == len(TEST)


def test_a_custom_score_keeps_its_name_and_rules_out_the_patch_scores(project):
    run = project.register("run", one_class.backbone(), **PREPROCESS)
    run.score(fit=FIT, id=TEST, custom_score={"patch_knn": lambda features: features[:, 0]})
    with pytest.raises(UserError, match="A custom score has that name"):
        run.score(fit=FIT, id=TEST, with_="patch_fused")
    np.testing.assert_allclose(values(run, "id", "avg_patch_knn"), run.features("id")[:, 0])


def test_a_labelled_ensemble_exports_it(project, tmp_path):
    run = project.register("run", [tiny_network(0), tiny_network(1)], **PREPROCESS)
    images, labels = make_images(12)
    run.score(fit=(images, labels), id=TEST, calibration=make_parts(9, 7), with_="patch_knn")
    run.calibrate(score="avg_patch_knn", false_alarm=0.3, confidence=0.8)
    run.export(tmp_path / "bundle", score="avg_patch_knn")
    found = Detector(tmp_path / "bundle").detect(TEST)
    np.testing.assert_allclose(found.score, values(run, "id", "avg_patch_knn"), atol=1e-6)
    assert found.ood[5:].all()


def test_auto_runs_the_backbone_once_an_image_unless_the_cache_is_full(project, monkeypatch):
    seen, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda *a: seen.append(len(a[1])) or forward(*a))
    usual = {"data": make_parts(40), "false_alarm": 0.2, "confidence": 0.8, **PREPROCESS}
    cached = project.auto("cached", arch=one_class.backbone(), **usual)
    assert (cached.score, sum(seen)) == ("avg_patch_fused", 40)
    cached = values(cached.run, "calibration", cached.score)

    monkeypatch.setattr(patch_cache, "MAX_BYTES", 0)
    again = project.auto("cached", arch=one_class.backbone(), overwrite=True, seed=1, **usual)
    again = project.auto("cached", arch=one_class.backbone(), overwrite=True, **usual)
    assert sum(seen) > 80
    np.testing.assert_allclose(values(again.run, "calibration", again.score), cached, atol=1e-3)
