"""`--precision int8`: one quantised network for fitting, calibration and the bundle."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from pipeline import Detector, Project, Scorer, UserError
from pipeline.runtime import script
from pipeline.runtime.onnx_bundle import load_bundle
from pipeline.runtime.session import Session
from store.analysis.run_results import RunResults
from store.analysis.updates import new_site_advice
from store.db.reader import Store
from store.wording import Flags, use_wording
from tests import one_class, samples
from tests.serving import FORM, ask, encoded, form
from tests.stored import copy_store, values

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")

INPUT = {"size": 16, "mean": 0.5, "std": 0.25}
LENIENT = {"false_alarm": 0.2, "confidence": 0.8}
IMAGES = samples.make_images(6, seed=5)[0]
EXTREME = np.indices((16, 16, 3)).sum(0)[None].astype(np.uint8) % 2 * 255
WITH_EXTREME = np.concatenate([EXTREME, IMAGES])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with the store of an `auto` run in int8, its bundle and its data."""
    folder = tmp_path_factory.mktemp("int8")
    data, arch = samples.write_npz(folder / "data.npz", 120), samples.write_transformer(folder)[1]
    given = {"data": data, "arch": arch, "export": folder / "bundle", **INPUT, **LENIENT}
    result = Project(folder / "ood.duckdb", quiet=True).auto("run", precision="int8", **given)
    result.run.score(unlabelled={"new": IMAGES}, batch_size=1)
    return folder


@pytest.fixture
def run(made, project, db):
    copy_store(made / "ood.duckdb", db)
    return project["run"]


@pytest.fixture
def other_cpu(monkeypatch):
    """Let onnxruntime give other results, as a kernel that saturates would."""
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda s, x, n: run(s, [e.clip(-0.3, 0.3) for e in x], n))


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_the_features_are_quantised_and_all_is_fitted_on_them(run, made, tmp_path):
    network = samples.write_transformer(tmp_path)[0]
    network.fc = nn.Identity()
    features = run.features("new")
    assert 1e-4 < relative_error(features, network(samples.as_input(IMAGES)).numpy()) < 0.02
    # The heads are not quantised: their logits are an affine function of the features.
    h, logits = run.features("calibration"), run.logits("calibration")[0]
    h = np.c_[h, np.ones(len(h))].astype(np.float64)
    assert len(h) > h.shape[1]
    np.testing.assert_allclose(h @ np.linalg.lstsq(h, logits)[0], logits, atol=1e-4)

    images, labels = samples.make_images(120)
    fitted = Project(made / "ood.duckdb").sql("SELECT source FROM images WHERE role = 'training'")
    rows = [int(re.findall(r"\d+", each)[-1]) for each in fitted.source]
    run.score(unlabelled={"training": images[rows]})
    scorer = Scorer("mahalanobis").fit(features=run.features("training"), labels=labels[rows])
    expected = scorer.score(features=features)
    np.testing.assert_allclose(values(run, "new", "mahalanobis", 1), expected, rtol=1e-4)


def test_a_score_does_not_depend_on_its_batch(run, made, tmp_path, capsys, monkeypatch):
    run.score(unlabelled={"mixed": WITH_EXTREME}, batch_size=7)
    assert np.array_equal(run.features("mixed")[1:], run.features("new"))

    bundle, names = made / "bundle", [f"{n}.png" for n in range(7)]
    found = {"Detector": Detector(bundle).detect(WITH_EXTREME).score}
    capsys.readouterr()
    folder = samples.write_folder(tmp_path / "images", WITH_EXTREME, names)
    monkeypatch.setattr("sys.argv", ["detect.py", str(folder), "--format", "json"])
    script.main(bundle)
    found["detect.py"] = [each["score"] for each in json.loads(capsys.readouterr().out)]
    with Project(quiet=True).serve(bundle, port=0) as server:
        body = form(zip(names, map(encoded, WITH_EXTREME), strict=True))
        found["server"] = [each["score"] for each in ask(server.url, body=body, headers=FORM)[1]]
    preprocess = onnxruntime.InferenceSession(bundle / "preprocess.onnx")
    inputs = np.concatenate([preprocess.run(None, {"image": each})[0] for each in WITH_EXTREME])
    inputs[0] *= 1000
    plain = onnxruntime.InferenceSession(bundle / "detector.onnx")
    found["onnxruntime"] = plain.run(["score"], {"images": inputs})[0]
    for name, scores in found.items():
        expected = values(run, "new", "avg_fused")
        np.testing.assert_allclose(scores[1:], expected, 1e-4, 1e-4, err_msg=name)


def test_the_bundle_has_no_float32_network_and_its_readme_runs(made, monkeypatch):
    assert not [*made.glob("bundle/*.pt2"), *made.glob("bundle/*.safetensors")]
    weight = samples.write_transformer(made)[0].qkv.weight.numpy()
    content = (made / "bundle/detector.onnx").read_bytes()
    assert not any(each[0].tobytes() in content for each in (weight, weight.T))
    monkeypatch.chdir(made / "bundle")
    readme = (made / "bundle/README.md").read_text()
    [usage] = re.findall(r"```python\n(import numpy.*?)```", readme, re.S)
    exec(usage, names := {})
    assert names["ood"].shape == (1,)


@pytest.mark.usefixtures("run", "other_cpu")
def test_another_cpu_is_refused_with_a_remedy(made, cli, follow, project, tmp_path):
    data = samples.write_noise(tmp_path / "noise.npy", 3)
    assert "does not reproduce" in cli("detect", made / "bundle", data, code=2).err
    with pytest.raises(UserError, match="does not reproduce"):
        load_bundle(made / "bundle")  # as detect.py does
    update = {"data": made / "data.npz", "arch": samples.write_transformer(made)[1], **INPUT}
    with pytest.raises(UserError, match="other results in int8"):  # it would reuse features
        project.auto("v2", outliers=data, precision="int8", **update, **LENIENT)
    project["run"].remove(dataset="new")
    refusal = cli("score", "run", "--ood", data, code=2).err
    assert "other results in int8" in refusal
    follow(refusal)
    assert "noise" in cli("score", "run", "--ood", data).err


@pytest.mark.slow
def test_another_cpu_is_refused_even_if_the_test_images_keep_their_scores(
    project, tmp_path, request
):
    network = samples.write_transformer(tmp_path)[0]
    network.fc.weight.mul_(1e-3)  # so that all images get much the same energy
    network.fc.bias.add_(100)
    run = project.register("run", network, classes=list("abc"), **INPUT)
    run.score(calibration=samples.write_npz(tmp_path / "a.npz"), precision="int8")
    run.calibrate("avg_energy", **LENIENT)
    run.export(tmp_path / "bundle", "avg_energy")
    request.getfixturevalue("other_cpu")
    with pytest.raises(UserError, match="features differ"):
        Detector(tmp_path / "bundle")


def test_a_cpu_that_only_rounds_otherwise_is_accepted(run, made, monkeypatch):
    exact, generator = Session.run, np.random.default_rng(0)

    def rounding(session, images, threads):
        errors = (generator.normal(0, 1e-4, each.shape).astype(np.float32) for each in images)
        return exact(session, list(map(np.add, images, errors)), threads)

    monkeypatch.setattr(Session, "run", rounding)
    expected, spread = values(run, "new", "avg_fused"), np.ptp(values(run, "id", "avg_fused"))
    again = values(run.score(unlabelled={"again": IMAGES[::-1]}), "again", "avg_fused")[::-1]
    for found in (again, *(Detector(made / "bundle").detect(IMAGES).score for _ in range(5))):
        assert 0 < abs(found - expected).max() < 0.15 * spread


def test_what_cannot_work_is_refused(run, made, cli, tmp_path, monkeypatch):
    def refusal(*arguments):
        return " ".join(cli(*arguments, code=2).err.split())

    assert "--device cpu" in refusal("score", "run", "--device", "cuda")
    assert "--device cpu" in refusal("auto", "run", "--data", made / "data.npz", "--device", "cuda")
    assert "Leave out --compile" in refusal("score", "run", "--compile")
    assert "no gradients" in refusal("score", "run", "--with", "odin")
    export = "export", "run", tmp_path / "bundle", "--score", "avg_fused"
    assert "Leave out --no-onnx" in refusal(*export, "--no-onnx")
    auto = "auto", "run", "--data", made / "data.npz", "--precision"
    assert "runs in int8" in refusal(*auto, "float32")
    assert "int8" in refusal(*auto, "int4")
    assert "--frozen" in refusal("train", "t", "--data", made / "data.npz", "--precision", "int8")
    with pytest.raises(UserError, match="device='cpu'"):
        Detector(made / "bundle", device="cuda")
    monkeypatch.setattr("pipeline.models.engines.int8.has_onnx", lambda: False)
    assert "pip install" in refusal("score", "run")
    monkeypatch.setattr("pipeline.bundles.loading.has_onnxruntime", lambda: False)
    assert "pip install" in refusal("detect", made / "bundle", made / "data.npz")


@pytest.mark.slow
def test_a_convolutional_network_is_refused(cli, follow, tmp_path, query):
    cli("register", "r", *samples.write_models(tmp_path, members=1)[1])
    score = "score", "r", "--id", samples.write_npz(tmp_path / "id.npz", 6)
    assert "convolutions" in cli(*score, "--precision", "int8", code=2).err
    assert not query("FROM datasets")
    cli(*score, "--with", "odin")
    follow(cli(*score, "--precision", "int8", code=2).err)
    assert not query("FROM scores WHERE score = 'odin'")


def test_the_run_keeps_its_precision(run, made, project, db):
    before = run.features("id"), run.thresholds()
    for path in db.parent.glob("*.files/runs/*/data/*/*/*.features.npy"):
        if len(np.load(path)) != len(IMAGES):  # which were in memory
            path.unlink()
    project.auto("run", data=made / "data.npz", **LENIENT)
    copy = run.score().rescore(as_="copy").score(unlabelled={"again": IMAGES[::-1]})
    assert np.array_equal(run.features("id"), before[0])
    assert run.thresholds().threshold.equals(before[1].threshold)
    assert np.array_equal(copy.features("again")[::-1], run.features("new"))
    with Store.open(db) as store, use_wording(Flags()):
        assert "--precision int8" in new_site_advice(RunResults(store, "run"))[-1]


def test_remedies_follow_a_change_of_precision(run, cli, follow, db, query):
    run.remove(dataset="new")
    follow(cli("rescore", "run", "--with", "odin", code=2).err)
    assert query("FROM scores WHERE score = 'odin'")
    with Store.open(db) as store, use_wording(Flags()):
        assert "--precision" not in new_site_advice(RunResults(store, "run"))[-1]


def test_an_update_in_float32_reuses_no_int8_features(run, made, project, tmp_path):
    network, arch = samples.write_transformer(made)
    update = project.auto("v2", data=made / "data.npz", arch=arch, **INPUT, **LENIENT)
    network.fc = nn.Identity()
    rows = [int(re.findall(r"\d+", each)[-1]) for each in update.run.samples(dataset="id").source]
    expected = network(samples.as_input(samples.make_images(120)[0][rows])).numpy()
    assert relative_error(update.run.features("id"), expected) < 1e-5
    assert set(update.comparison.metric) == {"accuracy", "false_alarms"}


@pytest.mark.slow
def test_a_one_class_detector_with_heat_maps_and_its_update(project, tmp_path):
    good = one_class.write_parts(tmp_path / "good", 80)
    given = {"data": good, "arch": samples.write_transformer(tmp_path)[1], **INPUT, **LENIENT}
    first = project.auto("v1", precision="int8", export=tmp_path / "v1", **given)
    defects = one_class.make_parts(12, 1, defective=True)
    first.run.score(ood={"defects": defects})
    found = first.detector.detect(defects, heatmaps=True)
    expected = values(first.run, "defects", "avg_patch_fused")
    np.testing.assert_allclose(found.score, expected, 1e-4)
    assert found.heatmaps[0].shape == (16, 16)

    reviewed = {"outliers": defects[:6], "inliers": one_class.make_parts(3, 2)}
    second = project.auto("v2", precision="int8", export=tmp_path / "v2", **reviewed, **given)
    assert np.array_equal(second.run.features("id"), first.run.features("id"))
    expected = values(second.run.score(ood={"d": defects[6:]}), "d", "avg_few_shot")
    np.testing.assert_allclose(second.detector.detect(defects[6:]).score, expected, 1e-4)

    # A score without patches runs the network in another graph.
    first.run.calibrate("avg_knn", **LENIENT)
    scores = first.run.export(tmp_path / "knn", "avg_knn").detect(defects).score
    np.testing.assert_allclose(scores, values(first.run, "defects", "avg_knn"), 1e-4)


class Curved(nn.Module):
    """A network whose logits are no linear function of any features."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images).sinh() * 3


@pytest.mark.slow
def test_an_ensemble_is_expanded_tuned_and_exported(project, db, tmp_path):
    network = samples.write_transformer(tmp_path)[0]
    sets = {n: samples.write_npz(tmp_path / f"{n}.npz", 60, s) for s, n in enumerate("abcd")}
    data = {"id": sets["a"], "calibration": sets["b"], "fit": sets["c"]}
    run = project.register("run", network, classes=list("abc"), **INPUT)
    run.score(**data, ood="gaussian::count=20", with_="all", precision="int8").tune(ood="gaussian")
    assert "odin" not in set(run.scores().score)
    for by in ("laplace", "views"):
        wider = run.expand(by, by=by, members=2).score(id=sets["a"], calibration=sets["b"])
        assert np.array_equal(wider.features("id"), run.features("id"))
        wider.calibrate("avg_energy")
        scores = wider.export(tmp_path / by, "avg_energy").detect(sets["a"]).score
        np.testing.assert_allclose(scores, values(wider, "id", "avg_energy"), 1e-5)

    for folder in db.parent.glob("*.files/runs/*/int8"):
        shutil.rmtree(folder)
    assert np.array_equal(run.score(unlabelled=sets["a"]).features("a"), run.features("id"))

    curved = project.register("curved", Curved(network), classes=list("abc"), **INPUT)
    logits = curved.score(id=sets["a"], precision="int8").logits("id")[0]
    with torch.no_grad():
        expected = Curved(network)(samples.as_input(samples.make_images(60)[0])).numpy()
    assert 1e-5 < relative_error(logits, expected) < 0.05


class Branching(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images if images.isfinite().all() else images.nan_to_num())


@pytest.mark.slow
def test_a_network_that_does_not_convert_is_refused(project, tmp_path):
    run = project.register("run", Branching(samples.write_transformer(tmp_path)[0]), **INPUT)
    with pytest.raises(UserError, match=r"no ONNX form.*precision='float32'"):
        run.score(id=IMAGES, precision="int8")
    assert run.score(id=IMAGES, precision="float32").logits("id").shape == (1, 6, 3)
