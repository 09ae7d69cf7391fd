"""Fit data in which only some images have a label."""

import shutil

import numpy as np
import pytest

from tests.optional_scores import CENTROIDS
from tests.samples import make_images, write_folder, write_models, write_noise
from tests.stored import values

NEED_LABELS = ["avg_mahalanobis", "avg_rmds_norm", "avg_Centroids"]


@pytest.fixture
def score(cli, tmp_path, monkeypatch):
    """Scores a new run on the folder `train`, which has 20 images of each class."""
    monkeypatch.chdir(tmp_path)
    images, labels = make_images(60, seed=1)
    write_folder(tmp_path / "train", images, [f"{'abc'[c]}/{n}.png" for n, c in enumerate(labels)])
    (tmp_path / "mine.py").write_text(CENTROIDS)
    models = write_models(tmp_path, members=1)[1]
    sets = ["--ood", write_noise("far.npy", 12), "--fit", "train"]

    def run(name):
        cli("register", name, *models, "--classes", "a,b,c")
        return cli("score", name, *sets, "--custom-score", "mine.py:Centroids").err

    return run


def test_scores_that_need_labels_are_fitted_on_the_labelled_images(score, cli, project, tmp_path):
    score("clean")
    write_folder(tmp_path / "train", make_images(2, seed=2)[0], ["cover.png", "logo.png"])
    assert "leave out 2 fit images without one" in score("stray")
    for name in [*NEED_LABELS, "avg_fused", "avg_knn"]:
        clean, stray = (values(project[run], "far", name) for run in ("clean", "stray"))
        assert stray == pytest.approx(
            clean, **{"rel": 1e-3} if name in NEED_LABELS else {"abs": clean.std()}
        )
    cli("tune", "stray", "--ood", "far", "--score", "Centroids", "--score", "knn")
    cli("expand", "stray", "laplace", "--by", "laplace", "--members", 2)
    assert len(values(project["laplace"].score(ood="far.npy"), "far", "avg_fused")) == 12


def test_a_class_without_a_labelled_image_is_named(score, project, tmp_path):
    for path in list((tmp_path / "train/c").iterdir())[:5]:
        shutil.move(path, tmp_path / "train")
    shutil.rmtree(tmp_path / "train/c")
    assert "No fit image is labelled 'c'" in score("run")
    assert np.isfinite(values(project["run"], "far", "avg_fused")).sum() == 12
