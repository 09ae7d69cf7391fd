"""Searching the scores' settings on validation data."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from pipeline import Project, ResultWarning, UserError
from pipeline.data.spec import SourceSpec
from pipeline.scoring.member_scores import seeded_rows
from pipeline.tuning import job
from store.db.reader import Store
from tests.optional_scores import CENTROIDS
from tests.samples import as_input, make_images, write_models, write_npz
from tests.stored import values


def auroc(inliers, outliers):
    return roc_auc_score([0] * len(inliers) + [1] * len(outliers), np.r_[inliers, outliers])


def test_the_search_reads_no_test_or_calibration_set(full_run, db, tmp_path, monkeypatch):
    """It runs with their files taken away, and with their scores and images out of reach."""
    with Store.open(db) as store:
        folders = [
            store.files.root / each.folder
            for each in store.datasets("run")
            if each.dataset != "near"
        ]
    search, opened, open_source = job._search, set(), SourceSpec.open

    def without_them(*arguments):
        with monkeypatch.context() as patch:
            for name in ("scores", "metrics", "predictions"):
                patch.setattr(Store, name, None)
            patch.setattr(
                SourceSpec, "open", lambda ref, **k: opened.add(ref.name) or open_source(ref, **k)
            )
            hidden = [folder.rename(tmp_path / folder.name) for folder in folders]
            found = search(*arguments)
        for place, folder in zip(hidden, folders, strict=True):
            place.rename(folder)
        return found

    monkeypatch.setattr(job, "_search", without_them)
    trials = full_run.tune(ood="near").trials
    assert len(folders) == 3
    assert opened == {"near", "fit"}
    tunable = {"knn", "vim", "react", "scale", "nci", "odin", "ash", "dice", "nnguide", "adascale"}
    assert set(trials["score"]) == tunable & set(full_run.metrics()["score"])
    assert len(set(trials["score"])) >= 9
    [scoring] = Project(full_run._files.database).sql("SELECT scoring FROM runs")["scoring"]
    for _, tried in trials.groupby("score"):
        [chosen] = tried[tried["chosen"]].itertuples()
        assert chosen.auroc == tried["auroc"].max()
        assert chosen.settings.items() <= json.loads(scoring).items()
    assert set(full_run.metrics()["dataset"]) == set(full_run.ablation()["dataset"]) == {"far"}
    assert full_run.datasets(dataset="near")["role"].tolist() == ["validation"]


def test_held_out_fit_images_are_not_their_own_neighbours(every_score, full_run, cli):
    folder, networks = every_score
    for score in ("avg_knn", "avg_energy"):
        full_run.calibrate(score)
    held = np.isin(np.arange(150), seeded_rows(150, 30))
    expected = dict.fromkeys((1, 5, 10, 20, 50, 100), 0)
    for member, network in enumerate(networks, start=1):
        train = normalize(network.features(as_input(make_images(150, seed=3)[0])))
        queries = np.r_[train[held], normalize(full_run.features("near", member))]
        distances, _ = NearestNeighbors().fit(train[~held]).kneighbors(queries, 100)
        expected = {k: total + distances[:, k - 1] for k, total in expected.items()}
    expected = {k: auroc(each[:30], each[30:]) for k, each in expected.items()}
    best = max(expected, key=expected.get)

    done = cli("tune", "run", "--ood", "near", "--score", "knn", "--format", "json")
    [row] = json.loads(done.out)
    assert (row["after"], row["auroc_after"]) == (best, pytest.approx(expected[best]))
    assert "avg_knn" in done.err
    assert full_run.thresholds()["score"].tolist() == ["avg_energy"]
    assert "near" not in cli("report", "run", "--format", "csv").out

    again = cli("score", "run", "--ood", folder / "near.npy", "--overwrite")
    assert "stays validation data" in again.err
    assert "stays validation data" in cli("score", "run", "--ood", f"twin={folder}/near.npy").err
    assert set(full_run.metrics()["dataset"]) == {"far"}


def test_the_validation_auroc_is_that_of_the_stored_scores(full_run, tmp_path):
    (tmp_path / "mine.py").write_text(CENTROIDS)
    full_run.score(
        shift={"val": write_npz(tmp_path / "val.npz", 20, seed=9)},
        custom_score=f"{tmp_path}/mine.py:Centroids",
        odin_temperature=0.01,
        odin_epsilon=0.5,
    )
    with pytest.warns(ResultWarning, match="No OOD set is left"):
        result = full_run.tune(
            ood=["near", "far"], id="val", score=["odin", "adascale", "Centroids"]
        )
    frame = result.to_frame().set_index("setting")
    assert frame.loc["odin_epsilon", "after"] < frame.loc["odin_epsilon", "before"]
    for row in frame.itertuples():
        inliers, *outliers = (
            values(full_run, n, f"avg_{row.score}") for n in ("val", "near", "far")
        )
        assert row.auroc_after == pytest.approx(
            np.mean([auroc(inliers, each) for each in outliers])
        )
    assert "odin_epsilon" in repr(result)
    with pytest.raises(UserError, match="'val' is not an OOD set"):
        full_run.tune(ood="val")


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({}, "Name an OOD set"),
        ({"ood": "id"}, "not an OOD set"),
        ({"ood": "near", "id": "id"}, "tests the run"),
        ({"ood": "near", "id": "calibration"}, "guarantee fails"),
        ({"ood": "near", "score": "energy"}, "Unknown score with settings"),
    ],
)
def test_a_refusal_changes_nothing(full_run, keywords, error):
    with pytest.raises(UserError, match=error):
        full_run.tune(**keywords)
    assert "validation" not in set(full_run.datasets()["role"])


def test_copies_of_calibration_images_do_not_tune(every_score, full_run):
    full_run.score(shift={"copy": f"{every_score[0]}/held.npz::part=0-50%"})
    with pytest.raises(UserError, match="without 30 images that calibration has too"):
        full_run.tune(ood="near", id="copy")


@pytest.fixture
def small_run(every_score, cli, project, tmp_path):
    """One member with the usual scores, which is quicker to score again."""
    folder = every_score[0]
    cli("register", "run", *write_models(tmp_path, 1)[1], "--classes", "a,b,c")
    return project["run"].score(
        id=folder / "id.npz", ood=folder / "near.npy", fit=folder / "fit.npz"
    )


@pytest.mark.filterwarnings("ignore:.*misclassified")
def test_fit_images_and_corrupted_test_images_do_not_tune(small_run):
    fit, new = make_images(150, seed=3)[0][:3], make_images(4, seed=9)[0]
    small_run.score(shift={"copy": np.concatenate([fit, new])}, corrupt="blur")
    with pytest.raises(UserError, match="without 3 images that the fit data has too"):
        small_run.tune(ood="near", id="copy")
    with pytest.raises(UserError, match="corrupted copy of the images that test"):
        small_run.tune(ood="near", id="id-blur-1")


@pytest.mark.filterwarnings("ignore:.*misclassified")
def test_the_role_goes_with_the_images_and_outlives_their_dataset(every_score, small_run, tmp_path):
    near, val = every_score[0] / "near.npy", write_npz(tmp_path / "val.npz", 20, seed=9)
    assert len(small_run.score(shift={"val": val}).selective(dataset="val"))
    with pytest.warns(ResultWarning, match="No OOD set is left"):
        small_run.tune(ood="near", id="val", score="knn")
    assert set(small_run.classification()["dataset"]) == {"id"}
    assert set(small_run.selective()["dataset"]) == {"id"}
    val.rename(tmp_path / "moved.npz")
    with pytest.raises(UserError, match=r"too, with shift=\{'val'"):
        small_run.score(with_="odin")
    val = tmp_path / "moved.npz"

    small_run.remove(dataset="val")
    for given in ({"calibration": val}, {"calibration": f"{val}::part=0-50%"}, {"id": val}):
        with pytest.raises(UserError, match="'val' that tuned the scores are the same images"):
            small_run.score(**given, overwrite=True)
    small_run.score(ood={"near": make_images(8, seed=11)[0]}, overwrite=True)
    small_run.score(ood={"back": near})
    assert set(small_run.metrics()["dataset"]) == {"near"}
    assert small_run.datasets(role="validation")["dataset"].tolist() == ["back"]


def test_imported_logits_stay_validation_data(project):
    def sharp(logits, power=1.0):
        return -logits.abs().pow(power).mean(-1)

    sharp.candidates = {"power": [0.5, 2]}
    inliers, val, near, far = np.random.default_rng(0).normal(size=(4, 20, 3))
    given = {"id": inliers, "ood": {"near": near, "far": far}, "shift": {"val": val}}
    run = project.import_logits("run", **given)
    run.rescore(custom_score=sharp)
    run.tune(ood="near", id="val")
    for overwrite in (False, True):
        project.import_logits("run", **given, overwrite=overwrite)
        assert set(run.datasets(role="validation")["dataset"]) == {"near", "val"}
    run.remove(dataset="val")
    with pytest.raises(UserError, match="'val' that tuned the scores"):
        project.import_logits("run", calibration=val)


def test_odin_is_passed_over_where_a_test_set_has_moved(full_run, tmp_path):
    full_run.score(shift={"gone": write_npz(tmp_path / "gone.npz", 6, seed=9)})
    (tmp_path / "gone.npz").unlink()
    with pytest.warns(ResultWarning, match="odin is not tuned.*gone.npz"):
        result = full_run.tune(ood="near", score=["odin", "knn"])
    assert set(result.trials["score"]) == {"knn"}
