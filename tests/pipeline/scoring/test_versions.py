"""A run keeps its scores, their versions and their fitted state, until it is rescored."""

import json

import numpy as np
import pytest
import torch

from pipeline.scores.fit import Head
from pipeline.scores.registry import SCORES
from pipeline.scores.scorer import FeatureScorer
from pipeline.scoring.detection import DetectionScorer, restored_scorer
from store.analysis.run_results import RunResults
from store.analysis.thresholds import DetectionScore
from store.db.reader import Store
from tests.samples import as_input, make_images, write_models, write_noise, write_npz
from tests.stored import unpack

VERSIONS = "SELECT score, version FROM score_info WHERE run = ? AND level <> 'average'"
VALUES = "SELECT value FROM scores WHERE dataset = ? AND score = ? ORDER BY member, sample"


@pytest.fixture
def released(tmp_path, monkeypatch):
    unpack("format-1", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small(cli, tmp_path, monkeypatch):
    """Two members with 12 features, fitted on 10 images of each class."""
    monkeypatch.chdir(tmp_path)
    cli("register", "run", *write_models(tmp_path)[1], "--classes", "a,b,c")
    sets = ["--id", write_npz("id.npz", 20), "--fit", write_npz("fit.npz", 30, seed=1)]
    return cli("score", "run", *sets).err


def test_a_released_run_keeps_its_scores_until_it_is_rescored(released, cli, query, db):
    recipes = "SELECT recipe FROM _store.datasets_data WHERE dataset <> 'new' ORDER BY dataset_id"
    before, thresholds = query(recipes), query("FROM thresholds")
    [(source,)] = query("SELECT source FROM datasets WHERE run = 'trained' AND dataset = 'id'")
    cli("score", "trained", "--shift", f"new={source}")
    assert query(recipes) == before
    assert query("FROM thresholds") == thresholds != []
    assert "fused" not in dict(query(VERSIONS, "trained"))
    with Store.open(db) as store:
        for series in store.series("trained"):
            old, new = (store.scores("trained", name, *series) for name in ("id", "new"))
            np.testing.assert_allclose(new, old, rtol=1e-6, atol=1e-9, err_msg=str(series))
    assert "no longer keep an earlier release" in cli("rescore", "trained").err
    newest = {name: score.version for name, score in SCORES.items()}
    assert dict(query(VERSIONS, "trained")) == newest | {"spread": None}
    [(scoring,)] = query("SELECT scoring FROM _store.runs_data WHERE run = 'trained'")
    assert json.loads(scoring)["knn_k"] == 3


@pytest.mark.parametrize("name", ["she", "fused"])
def test_a_custom_score_replaces_a_feature_score_of_its_name(released, cli, query, tmp_path, name):
    (tmp_path / "mine.py").write_text(f"def {name}(logits):\n    return -logits.amax(-1)\n")
    refused = cli("rescore", "logits", "--custom-score", f"entropy=mine.py:{name}", code=2)
    assert "is a built-in score's" in refused.err
    done = cli("rescore", "logits", "--custom-score", f"mine.py:{name}")
    assert "stays the custom score" in done.err
    own = VALUES.replace("WHERE", "WHERE run = 'logits' AND")
    assert query(own, "far", f"avg_{name}") == query(own, "far", "avg_max_logit") != []
    assert dict(query(VERSIONS, "logits"))[name] is None


def test_the_k_that_was_used_is_said(small, cli, query):
    label = "SELECT label FROM score_info WHERE score = 'knn'"
    assert "knn uses k = 2" in small
    assert query(label) == [("kNN (k = 2)",)]
    assert "knn uses" not in cli("rescore", "run", "--knn-k", 20).err
    assert query(label) == [("kNN",)]


def test_more_images_fit_nothing_again_and_damaged_state_is_rebuilt(
    small, cli, query, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        for owner, name in [(torch.linalg, "eigh"), (torch, "cdist"), (np, "percentile")]:
            patch.setattr(owner, name, None)
        cli("score", "run", "--ood", write_noise("far.npy", 10))
    kept = sorted(tmp_path.glob("*.files/runs/*/fit/*/*/*.npz"))
    assert len(kept) > 10
    for index, path in enumerate(kept):
        whole = path.read_bytes()
        middle = whole.index(b"\n", whole.index(b"'shape'")) + 2
        garbled = whole[:middle] + bytes([whole[middle] ^ 0xFF]) + whole[middle + 1 :]
        path.write_bytes([garbled, whole[:middle], b""][index % 3])
    cli("rescore", "run", "--as", "again")
    values = "SELECT value FROM scores WHERE run = ? ORDER BY dataset, score, member, sample"
    assert query(values, "again") == query(values, "run")


def test_every_score_can_be_restored_without_its_store(small, db, tmp_path):
    with Store.open(db) as store:
        run = RunResults(store, "run")
        for name in filter(run.of_ensemble, run.labels):
            scorer = DetectionScorer(run, DetectionScore(name))
            outputs = scorer.stored("id", np.arange(20))
            scorer(outputs)
            description, tensors = scorer.saved()
            restored = restored_scorer(json.loads(json.dumps(description)), tensors, tmp_path)
            np.testing.assert_allclose(restored(outputs)[1], store.scores("run", "id", name))
            has_bank = any(each.dtype == torch.float32 for each in tensors.values())
            assert has_bank == (name == "avg_knn")


def test_heads_on_one_backbone_are_fitted_once_and_scored_apart(cli, project, db, tmp_path):
    networks, flags = write_models(tmp_path)
    own = {f"fc.{name}": value for name, value in networks[1].fc.state_dict().items()}
    torch.save(networks[0].state_dict() | own, tmp_path / "m1.pt")
    cli("register", "run", *flags, "--classes", "a,b,c")
    sets = [
        "--id",
        write_npz(tmp_path / "id.npz", 9),
        "--fit",
        write_npz(tmp_path / "fit.npz", 30, 1),
    ]
    cli("score", "run", *sets)
    assert len(list(tmp_path.rglob("fit-*.npz"))) == 1
    assert len(list(tmp_path.rglob("residual_space-*.npz"))) == 2
    images, labels = make_images(30, seed=1)
    head = Head(networks[1].fc.weight, networks[1].fc.bias)
    alone = FeatureScorer(networks[0].features(as_input(images)), torch.tensor(labels), head)
    features = torch.tensor(project["run"].features("id", 2))
    with Store.open(db) as store:
        for name in ("knn", "rmds_norm", "vim", "fused"):
            found = store.scores("run", "id", name, 2)
            np.testing.assert_allclose(found, alone(name, features), 1e-3, 1e-3, err_msg=name)
