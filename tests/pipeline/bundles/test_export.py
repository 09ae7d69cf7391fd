"""What `export` writes, and when it refuses to."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import Detector
from pipeline.bundles.module import DetectorModule, load_groups, torch_engines
from pipeline.bundles.program import traced
from pipeline.scores.registry import SCORES
from pipeline.scoring.detection import DetectionScorer
from store.analysis.run_results import RunResults
from store.analysis.thresholds import DetectionScore
from store.db.publish import publish
from store.db.reader import Store
from tests import samples
from tests.bundles import RUN, write_small_bundle
from tests.synthetic import reference_scores

ALONE = """
import json, sys

class Absent:
    def find_spec(self, name, path=None, target=None):
        if name in ("pipeline", "store", "app", "nets", "torchvision", "duckdb"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
import numpy as np, onnxruntime, torch

images = np.load("images.npy")
program = torch.export.load("detector.pt2").module()
session = onnxruntime.InferenceSession("detector.onnx")
runs = [lambda x: program(torch.tensor(x)), lambda x: session.run(None, {"images": x})]
batches = images[:1], images[1:3], images[3:]
print(json.dumps([
    [np.concatenate(part).tolist() for part in zip(*map(run, batches))] for run in runs
]))
"""


def manifest_of(folder):
    return json.loads((folder / "bundle.json").read_text())


def test_the_program_runs_without_this_project_and_in_onnxruntime(bundle, stored, tmp_path):
    images = np.r_[
        np.load(bundle.parent / "id.npz")["images"], np.load(bundle.parent / "static.npy")
    ]
    moved = shutil.copytree(bundle, tmp_path / "moved")
    np.save(moved / "images.npy", samples.as_input(images).contiguous())
    done = subprocess.run([sys.executable, "-I", "-c", ALONE], cwd=moved, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    expected = np.array(stored("id") + stored("static"))
    flagged = expected >= manifest_of(bundle)["threshold"]
    assert 0 < flagged.sum() < len(flagged)
    p = sum(samples.tiny_network(seed)(samples.as_input(images)).softmax(-1) for seed in (0, 1))
    for predictions, scores, verdicts in json.loads(done.stdout):
        assert scores == pytest.approx(expected, abs=1e-5)
        assert verdicts == flagged.tolist()
        assert predictions == p.argmax(-1).tolist()


def test_the_bundle_describes_itself_and_holds_no_paths(bundle, query, small_store):
    manifest, card = manifest_of(bundle), (bundle / "README.md").read_text()
    [(threshold,)] = query("SELECT threshold FROM thresholds", path=small_store)
    assert (manifest["format"], manifest["threshold"]) == (3, threshold)
    assert manifest["classes"] == ["a", "b", "c"]
    assert [each["against"] for each in manifest["checks"]] == ["images"] * 3
    for said in ("at most 5% false alarms with 95% confidence", "independent draws", "| static |"):
        assert said in card
    # Other tests run this bundle's script, which leaves bytecode.
    for path in (each for each in bundle.rglob("*") if each.is_file() and each.suffix != ".pyc"):
        for secret in (str(bundle.parent), sys.prefix, "site-packages", "scoring/"):
            assert secret.encode() not in path.read_bytes(), path.name
    assert sum(p.stat().st_size for p in bundle.iterdir() if p.suffix != ".onnx") < 200_000


@pytest.mark.parametrize("score", SCORES)
def test_every_score_traces_for_any_batch_size(small_store, stored, score):
    choice = DetectionScore(score, 2 if SCORES[score].level == "member" else None)
    with Store.open(small_store) as store, torch.no_grad():
        chosen = DetectionScorer(RunResults(store, RUN), choice)
        chosen(chosen.stored("id", np.arange(3)))
        groups = load_groups(store.files, RUN, chosen.members)
        exported = traced(DetectorModule(groups, chosen.joint, 0.0, None, torch_engines("float32")))
    images = samples.as_input(np.load(small_store.with_name("id.npz"))["images"])
    program = exported.module()
    found = torch.cat([program(batch)[1] for batch in images.split([1, 89])])
    assert found.tolist() == pytest.approx(stored("id", *choice.series), rel=1e-3, abs=1e-4)
    assert any(len(each) == 240 for each in exported.constants.values() if each.ndim) == (
        score == "knn"
    )
    assert program(images[:1] * torch.nan)[2].tolist() == [True]


def test_a_subset_of_unlike_members_with_a_temperature(cli, tmp_path):
    networks, flags = samples.write_models(tmp_path, members=3)
    sizes = ["--size", 16, "--size", 16, "--size", 8]
    cli("register", "r", *flags[:6], *sizes, "--mean", 0.5, "--std", 0.25)
    held = samples.write_npz(tmp_path / "held.npz", 70)
    cli("score", "r", "--calibration", held, "--temperature", 2)
    choice, folder = ["--score", "mutual_information", "--members", "1,3"], tmp_path / "b"
    cli("calibrate", "r", *choice[:2])
    refused = cli("export", "r", folder, *choice, code=2).err
    assert "ood-pipeline calibrate r --score mutual_information --members 1,3" in refused
    cli("calibrate", "r", *choice)
    cli("export", "r", folder, *choice)
    (tmp_path / "nets.py").unlink()
    assert [(m["member"], m["input"]) for m in manifest_of(folder)["members"]] == [(1, 0), (3, 1)]
    large = samples.make_images(5, seed=9)[0]
    small = [Image.fromarray(each).resize((8, 8), Image.BILINEAR) for each in large]
    logits = [networks[0](samples.as_input(large)), networks[2](samples.as_input(small))]
    expected = reference_scores(np.array(logits) / 2)["mutual_information", None]
    assert Detector(folder).detect(large).score == pytest.approx(expected, abs=1e-5)


def test_copies_of_one_image_at_the_threshold_stay_accepted(cli, own_store, db, tmp_path, stored):
    images = np.load(own_store / "held.npz")["images"]
    ordered = images[np.argsort(stored("calibration", "energy", 1))]
    ordered[150:] = ordered[150]
    np.save(tmp_path / "tied.npy", np.random.default_rng(0).permutation(ordered))
    cli("score", RUN, "--calibration", f"{tmp_path}/tied.npy::together=none", "--overwrite")
    cli("remove", RUN, "--dataset", "id")  # which has the high scores that were replaced
    (tmp_path / "tied.npy").unlink()
    folder = write_small_bundle(db, tmp_path / "b", "energy", "--member", 1)
    manifest, card = manifest_of(folder), (folder / "README.md").read_text()
    assert 1e-5 < manifest["threshold"] - manifest["guarantee"]["threshold"] < 1e-3
    assert manifest["checks"][0]["against"] == "outputs"
    assert "tie just below" in card
    assert "preprocessing was not checked" in card
    detector = Detector(folder)
    assert not detector.detect(ordered).ood.any()
    assert not detector.detect(ordered[-1]).ood.any()


def test_the_rates_are_those_of_a_threshold_that_was_raised(own_store, db, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.bundles.export.clear_of_ties", lambda *given: given[-1] + 100)
    manifest = manifest_of(write_small_bundle(db, tmp_path / "b", "energy", "--member", 1))
    assert {each["flagged"] for each in manifest["rates"]} == {0}


def test_a_bundle_that_would_give_other_scores_is_not_written(cli, own_store, db, tmp_path):
    cli("calibrate", RUN, "--score", "avg_energy")
    with publish(db) as writer:
        writer.rows("UPDATE _store.members_data SET network = replace(network, '0.25', '0.26')")
    before = set(tmp_path.iterdir())
    refused = cli("export", RUN, tmp_path / "b", "--score", "avg_energy", code=2)
    assert "detector.pt2 differs from the stored scores by a relative" in refused.err
    assert set(tmp_path.iterdir()) == before


def test_custom_scores_export_if_torch_can_trace_them(cli, own_store, db, tmp_path, stored):
    code = tmp_path / "mine.py"
    code.write_text(
        "def gap(logits):\n    top = logits.topk(2).values\n    return top[:, 1] - top[:, 0]\n"
        "def plain(logits):\n    return -logits.numpy().max(1)\n"
    )
    cli("rescore", RUN, "--custom-score", f"{code}:gap", "--custom-score", f"{code}:plain")
    folder = write_small_bundle(db, tmp_path / "b", "avg_gap")
    found = Detector(folder).detect(own_store / "id.npz")
    assert found.score == pytest.approx(stored("id", "avg_gap", path=db), abs=1e-4)
    cli("calibrate", RUN, "--score", "avg_plain")
    before = manifest_of(folder)
    refused = cli("export", RUN, folder, "--score", "avg_plain", "--overwrite", code=2)
    assert "cannot trace" in refused.err
    assert manifest_of(folder) == before


def test_only_a_bundle_is_overwritten_and_only_when_asked(cli, bundle, own_store, tmp_path):
    cli("calibrate", RUN, "--score", "msp", "--member", 1)
    export = ["export", RUN, "--score", "msp", "--member", 1]
    old, photos = shutil.copytree(bundle, tmp_path / "old"), tmp_path / "photos"
    photos.mkdir()
    for folder in (old, photos):
        (folder / "notes.txt").write_text("mine")
    assert "Add --overwrite" in cli(*export, old, code=2).err
    assert "not a bundle" in cli(*export, photos, "--overwrite", code=2).err
    assert "is a file" in cli(*export, photos / "notes.txt", "--overwrite", code=2).err
    assert "notes.txt" in cli(*export, old, "--overwrite", code=2).err
    (old / "notes.txt").unlink()
    cli(*export, old, "--overwrite", "--no-onnx")
    assert not (old / "detector.onnx").exists()
    assert manifest_of(old)["score"] == "msp"


def test_runs_that_cannot_ship_are_refused(cli, own_store, tmp_path):
    cli("calibrate", RUN, "--score", "avg_energy")
    cli("rescore", RUN, "--temperature", 3)
    export = [tmp_path / "b", "--score", "avg_energy"]
    assert "no threshold" in cli("export", RUN, *export, code=2).err
    cli("score", RUN, "--precision", "bfloat16")
    assert "--precision float32" in cli("export", RUN, *export, "--onnx", code=2).err
    np.save(tmp_path / "logits.npy", np.random.default_rng(0).normal(size=(60, 3)))
    cli("import-logits", "logits", "--calibration", tmp_path / "logits.npy")
    assert "no networks" in cli("export", "logits", *export, code=2).err
    assert not (tmp_path / "b").exists()
