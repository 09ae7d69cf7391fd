"""import-logits with features, fit data and the last layer."""

import numpy as np
import pytest
import torch

from pipeline import Scorer
from tests.stored import values

RNG = np.random.default_rng(0)
CENTRES = RNG.uniform(0, 3, (2, 4, 12))
HEAD = {"weight": CENTRES.astype(np.float32) / 4, "bias": 1 - (CENTRES**2).sum(-1) / 8}


def outputs(count, spread=1.0):
    """Of two members."""
    labels = np.arange(count) % 4
    features = np.abs(CENTRES[:, labels] + RNG.normal(0, spread, (2, count, 12))).astype("f4")
    logits = features @ HEAD["weight"].transpose(0, 2, 1) + HEAD["bias"][:, None]
    return {"logits": logits.astype("f4"), "features": features, "labels": labels}


def only(arrays, *names):
    return {name: arrays[name] for name in names}


TEST, HELD, FAR = outputs(40), outputs(80), outputs(30, 3)
FIT = only(outputs(1030), "features", "labels")
EVERYTHING = [
    "--id",
    "test.npz",
    "--ood",
    "far.npz",
    "--calibration",
    "held.npz",
    "--fit",
    "fit.npz",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, arrays in {"test": TEST, "held": HELD, "far": FAR, "fit": FIT | HEAD}.items():
        np.savez(name, **arrays)


def check_scores(run, names, fit=FIT, **settings):
    for name in names:
        expected = (
            Scorer(name, **settings).fit(**fit, **HEAD).score(**only(FAR, "logits", "features"))
        )
        np.testing.assert_allclose(values(run, "far", name), expected, 1e-7, 1e-9, err_msg=name)


def test_it_gets_every_score_and_can_be_rescored_tuned_and_calibrated(cli, project, query):
    words = ["import-logits", "run", *EVERYTHING[2:]]  # without id, whose metrics take longer
    cli(*words)
    assert "up to date" in cli(*words).err
    cli("rescore", "run", "--with", "all", "--as", "all")
    names = [n if "ens_" in n or "mutual" in n else f"avg_{n}" for n in Scorer.names()]
    names.remove("avg_few_shot")
    check_scores(project["all"], names)
    np.testing.assert_array_equal(project["run"].features("far", 2), FAR["features"][1])
    cli("calibrate", "run", "--score", "avg_fused")
    [(threshold,)] = query("SELECT threshold FROM thresholds")
    assert np.isclose(values(project["run"], "calibration", "avg_fused"), threshold, 1e-3).any()
    assert "knn_k" in cli("tune", "run", "--ood", "far", "--score", "knn").out.replace("-", "_")
    cli("audit", "run")
    for words in (
        ["export", "run", "out", "--score", "avg_fused"],
        ["score", "run", "--id", "noise"],
    ):
        assert "imported" in cli(*words, code=2).err


def test_fit_data_and_the_head_can_come_later_and_from_python(project, query):
    def left_out():
        return dict(query("SELECT score, left_out FROM score_info WHERE left_out IS NOT NULL"))

    tensors = {name: torch.tensor(each) for name, each in FAR.items()}
    project.import_logits("run", ood={"far": tensors})
    assert "no fit data" in left_out()["knn"]
    project.import_logits("run", fit=FIT)
    assert "knn" not in left_out()
    assert "weight and bias" in left_out()["vim"]
    run = project.import_logits("run", fit=FIT | HEAD)
    assert left_out() == {}
    check_scores(run, ["avg_vim", "avg_mahalanobis"])


def test_partly_labelled_fit_data(cli, project):
    labels = np.where(np.arange(1030) < 1000, np.nan, FIT["labels"])
    np.savez("fit.npz", **FIT | HEAD | {"labels": labels})
    done = cli("import-logits", "run", "--ood", "far.npz", "--fit", "fit.npz")
    assert "1,000 fit images" in done.err
    labelled = {"features": FIT["features"][:, 1000:], "labels": FIT["labels"][1000:]}
    check_scores(project["run"], ["avg_rmds"], labelled)
    check_scores(project["run"], ["avg_react"])


@pytest.mark.parametrize("kind", ["features", "logits"])
def test_a_sample_in_two_roles_is_left_out_and_many_are_refused(cli, query, kind):
    names = {"logits", kind}
    np.savez("test.npz", **only(TEST, *names))
    for count, code in [(30, 2), (3, 0)]:
        np.savez("held.npz", **{n: np.concatenate([HELD[n], TEST[n][:, :count]], 1) for n in names})
        done = cli(
            "import-logits", "run", "--id", "test.npz", "--calibration", "held.npz", code=code
        )
        assert ("same images" if code else "3 ") in done.err
    assert query("SELECT sample FROM samples WHERE left_out IS NOT NULL") == [(0,), (1,), (2,)]


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("far", only(FAR, "logits"), "far.npz has no features"),
        ("far", FAR | {"features": FAR["features"][:, 1:]}, "must agree"),
        ("far", FAR | {"features": FAR["features"][..., 1:]}, "features of width 11"),
        ("far", FAR | {"features": FAR["features"][:, ::-1]}, "far.npz are not features @"),
        ("far", FAR | {"features": FAR["features"] * np.nan}, "member 1's features"),
        ("fit", only(TEST, "logits"), "no array named 'features'"),
        ("fit", only(HELD, "features"), "same images"),
        ("fit", FIT | {"labels": FIT["labels"] + 1}, "the label 4"),
        ("fit", FIT | only(HEAD, "weight"), "no `bias`"),
        ("fit", FIT | HEAD | {"weight": HEAD["weight"][0]}, "(2, classes, 12)"),
        ("fit", FIT | HEAD | {"weight": HEAD["weight"][::-1]}, "are not features @"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_stored(cli, db, name, arrays, message):
    np.savez(name, **arrays)
    assert message in cli("import-logits", "run", *EVERYTHING, code=2).err
    assert not db.exists()
    assert not list(db.parent.glob("*.files/**/*.npy"))


def test_a_run_of_logits_gains_features_only_as_a_whole(cli, project, query):
    project.import_logits("run", calibration=HELD["logits"], ood={"far": FAR["logits"]})
    done = cli("import-logits", "run", "--calibration", "held.npz", "--overwrite")
    assert "has no features, so these are not used" in done.err
    assert "'far'" in cli("import-logits", "run", "--fit", "fit.npz", "--overwrite", code=2).err
    assert len(query("FROM datasets")) == 2
    cli("import-logits", "run", *EVERYTHING[2:], "--overwrite")
    check_scores(project["run"], ["avg_fused"])
