"""A network with no head: features and no logits, from registering to detection."""

import csv
import io
import json
import pickle
import re

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from pipeline import Detector, Project, Scorer, UserError
from tests import one_class
from tests.one_class import PREPROCESS, RUN, SCORE, make_parts
from tests.samples import as_input, make_images
from tests.stored import copy_store, values

CSV = "--format", "csv"


def features_of(images):
    return one_class.backbone()(as_input(images)).double().numpy()


def distances(new, means, deviations):
    """The least squared Mahalanobis distance, with the covariance of `deviations`."""
    precision = np.linalg.inv(deviations.T @ deviations / len(deviations))
    return cdist(new, means, "mahalanobis", VI=precision).min(1) ** 2


@pytest.fixture
def run(one_class_db, db):
    """A copy of the shared run, in the store that `cli` and `query` use."""
    copy_store(one_class_db, db)
    return Project(db)[RUN]


def test_it_has_the_scores_of_features_and_no_predictions(run, query):
    fit, new = features_of(make_parts(130, 1)), features_of(make_parts(30, 4, defective=True))
    np.testing.assert_allclose(run.features("defects"), new, atol=1e-5)
    for score, (old, h) in {
        "mahalanobis": (fit, new),
        "mahalanobis_norm": (normalize(fit), normalize(new)),
    }.items():
        expected = distances(h, old.mean(0)[None], old - old.mean(0))
        np.testing.assert_allclose(values(run, "defects", score), expected, rtol=0.02)
    scores = {score.removeprefix("avg_") for (score,) in query("SELECT score FROM scores")}
    assert scores == {"knn", "mahalanobis", "mahalanobis_norm"}
    assert run.classes == []
    for view in ("predictions", "classification", "selective"):
        assert query(f"FROM {view}") == []
    with pytest.raises(UserError, match="no logits"):
        run.logits("id")


def test_what_needs_a_classifier_is_refused(run, cli):
    for arguments in (["calibrate", RUN, "--score", "energy"], ["score", RUN, "--with", "odin"]):
        assert "the network has no head" in " ".join(cli(*arguments, code=2).err.split())
    with pytest.raises(UserError, match="the network has no head"):
        run.rescore(custom_score={"top": lambda logits: -logits.amax(1)})
    run.rescore(custom_score={"length": lambda features: features.norm(dim=1)})
    expected = np.linalg.norm(run.features("id"), axis=1)
    np.testing.assert_allclose(values(run, "id", "length"), expected, rtol=1e-6)


def test_it_needs_fit_data_and_uses_any_classes_of_that(project):
    run = project.register("run", one_class.backbone(), **PREPROCESS)
    (images, labels), new = make_images(150), make_images(9, seed=1)
    with pytest.raises(UserError, match="Give those with fit="):
        run.score(id=new)
    run.score(id=new, fit=(images, 10 * labels))
    fit = features_of(images)
    means = np.stack([fit[labels == each].mean(0) for each in range(3)])
    expected = distances(features_of(new[0]), means, fit - means[labels])
    np.testing.assert_allclose(values(run, "id", "mahalanobis"), expected, rtol=0.02)
    assert run.samples()["label"].isna().all()
    # A set that is sorted by class has similar neighbours, and is no video.
    images, labels = make_images(90, seed=2)
    images[labels == 0] //= 2
    run.score(calibration=(images[labels.argsort()], np.sort(labels)))
    assert run.calibrate(score=SCORE).threshold > values(run, "calibration", SCORE).max()


def test_few_shot_without_a_head_is_its_equation():
    rng = np.random.default_rng(0)
    train = rng.normal(3, size=(100, 8)).astype(np.float32).astype(np.float64)
    outliers, new = rng.normal(3, size=(9, 8)) + 3 * np.eye(8)[0], rng.normal(3, 2, size=(30, 8))
    scorer = pickle.loads(pickle.dumps(Scorer("few_shot").fit(features=train, outliers=outliers)))

    def base(features):
        old = normalize(train)
        own, found = (
            distances(normalize(each), old.mean(0)[None], old - old.mean(0))
            for each in (train, features)
        )
        return (found - own.mean()) / own.std()

    def inputs(features):
        return np.c_[normalize(features - train.mean(0)), np.ones(len(features))]

    x, y = inputs(np.r_[train, outliers]), np.arange(109) >= 100
    ridge, others = Ridge(1, fit_intercept=False), ~np.eye(109, dtype=bool)
    normal = np.array([ridge.fit(x[others[n]], y[others[n]]).predict(x)[n] for n in range(100)])
    z = (ridge.fit(x, y).predict(inputs(new)) - normal.mean()) / normal.std()
    trust = max(0.2, 1 - (expit(3.5 - base(outliers)).sum() / 9.5) ** 3)
    learned = np.maximum(0, z - 2.5 * trust) + (1 - trust) * np.minimum(z, 1)
    expected = trust * base(new) + 0.7 * learned
    np.testing.assert_allclose(scorer.score(features=new), expected, rtol=1e-4, atol=1e-4)


def test_the_bundle_repeats_the_scores_and_names_no_class(run, one_class_db, one_class_bundle, cli):
    folder = one_class_db.parent / "defects"
    expected, found = values(run, "defects", SCORE), Detector(one_class_bundle)
    found = found.detect(folder)
    np.testing.assert_allclose(found.score, expected, rtol=1e-3)
    assert found.ood.all()
    assert (found.prediction, found.confidence, set(found.class_name)) == (None, None, {""})
    rows = csv.DictReader(io.StringIO(cli("detect", one_class_bundle, folder, "--all", *CSV).out))
    assert {(row["prediction"], row["class_name"], row["confidence"]) for row in rows} == {
        ("", "", "")
    }
    assert json.loads((one_class_bundle / "bundle.json").read_text())["rebuildable"]
    with (one_class_bundle / "detector.pt2").open("rb") as file:
        program = torch.export.load(file).module()
    prediction, score, *_ = program(as_input(make_parts(30, 4, defective=True)).contiguous())
    np.testing.assert_allclose(score, expected, rtol=1e-3)
    assert set(prediction.tolist()) == {-1}


def test_reports_drift_and_tuning_use_what_applies(run, cli):
    for arguments in (["report", RUN, "--all"], ["compare", RUN, "--all"], ["audit", RUN]):
        assert not re.search(r"(?i)error on|accuracy|energy|predicted|rmds", cli(*arguments).out)
    per_class = cli("calibrate", RUN, "--score", SCORE, "--per-class", code=2).err
    assert "has no classes" in per_class
    run.score(unlabelled={"tuesday": make_parts(40, 6, defective=True)})
    found = json.loads(cli("drift", RUN, "--format", "json", code=None).out)
    assert {each["dataset"]: each["drifted"] for each in found} == {
        "monday": False,
        "tuesday": True,
    }
    assert set(run.tune(ood="defects").to_frame()["score"]) == {"knn"}


def test_dropout_makes_members_that_differ_in_their_features(project):
    network = one_class.backbone()
    network.bn = torch.nn.Sequential(network.bn, torch.nn.Dropout2d(0.3))
    parent = project.register("one", network, **PREPROCESS)
    with pytest.raises(UserError, match="no head to draw"):
        parent.expand("laplace", by="laplace", fit=make_parts(20))
    run = parent.expand("masks", by="dropout", members=2)
    run.score(fit=make_parts(20), id=make_parts(5, 1))
    plain = features_of(make_parts(5, 1))
    for features in (run.features("id", 1), run.features("id", 2)):
        np.testing.assert_allclose(features, (features > 0) * plain / 0.7, atol=1e-5)
    assert not np.allclose(run.features("id", 1), run.features("id", 2))
