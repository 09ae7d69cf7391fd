"""A bundle after edits, in another version of torch, and around killed exports and closed pipes."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch

from pipeline import Detector, DetectorWarning, ResultWarning, UserError
from pipeline.bundles.folder import whole_folder
from pipeline.bundles.loading import read_manifest
from tests import samples
from tests.bundles import RUN
from tests.formats.write import NEW_IMAGES
from tests.stored import unpack


@pytest.fixture(autouse=True)
def _without_onnxruntime(monkeypatch):
    monkeypatch.setattr("pipeline.bundles.loading.has_onnxruntime", lambda: False)


@pytest.fixture
def other_torch(monkeypatch):
    """Call it, and torch can no longer load any program."""

    def refuse(*_):
        raise RuntimeError("Serialized schema version 8 does not match our current 9")

    return lambda: monkeypatch.setattr(torch.export, "load", refuse)


def edit(folder, **changes):
    path = folder / "bundle.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def old(request, tmp_path):
    unpack(f"format-{request.param}", tmp_path)
    return tmp_path / "bundle"


def test_an_edit_of_an_old_bundle_takes_effect_or_is_refused_with_its_cause(old):
    manifest = json.loads((old / "bundle.json").read_text())
    before, [steps] = Detector(old).detect(NEW_IMAGES), manifest["inputs"]
    middle, names = float(np.median(before.score)), [f"{each}!" for each in manifest["classes"]]
    edit(old, threshold=middle, classes=names)
    with pytest.warns(ResultWarning, match="threshold .* was edited"):
        after = Detector(old).detect(NEW_IMAGES)
    assert after.ood.tolist() == (before.score >= middle).tolist() != before.ood.tolist()
    assert after.class_name == [f"{each}!" for each in before.class_name]
    for changes, cause in [
        ({"classes": names[1:]}, "the networks predict"),
        ({"inputs": [steps | {"size": 4}]}, r"\(3, 4, 4\), and the program takes"),
        ({"inputs": [steps | {"std": [0, 0, 0]}]}, "inputs.0.std.0.*greater than 0"),
        ({"guarantee": manifest["guarantee"] | {"false_alarm": 0.001}}, "not what rank"),
    ]:
        edit(old, **manifest | changes)
        with pytest.raises(UserError, match=cause):
            Detector(old)


def test_an_old_bundle_says_that_its_guarantee_is_void(cli, old):
    before = cli("detect", old, NEW_IMAGES, "--format", "csv")
    assert "Warning" not in before.err
    void = "The float tensors of 'calibration' did not fit the run's mean and std."
    edit(old, warnings=[void, "This bundle may need torch 2.14.1, since it cannot be rebuilt."])
    after = cli("detect", old, NEW_IMAGES, "--format", "csv")
    assert after.out == before.out
    assert f"guarantee of this bundle is void. {void}" in after.err
    assert "need torch" not in after.err


@pytest.mark.filterwarnings("ignore::pipeline.DetectorWarning")
def test_only_the_class_names_of_a_bundle_can_be_edited(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    manifest = json.loads((folder / "bundle.json").read_text())
    for name, value in {
        "threshold": manifest["threshold"] * 1.01,
        "class_thresholds": [0.1, 0.2, 0.3],
        "inputs": [manifest["inputs"][0] | {"mean": [0, 0, 0]}],
        "pixel_range": "0-1023",
        "score": "avg_energy",
        "members": manifest["members"][:1],
        "guarantee": manifest["guarantee"] | {"confidence": 0.99},
        "classes": ["a", "b"],
    }.items():
        edit(folder, **manifest | {name: value})
        with pytest.raises(UserError, match=f"was edited at .*'{name}'"):
            Detector(folder)
    edit(folder, **json.loads((folder / "rebuild.json").read_text())["exported"])
    edit(folder, classes=list("xyz"))
    assert set(Detector(folder).detect(NEW_IMAGES).class_name) <= set("xyz")


def test_what_limits_a_detector_is_shown_wherever_it_is_used(cli, own_store, tmp_path):
    np.save(tmp_path / "alike.npy", samples.make_images(40, seed=8)[0])
    cli("score", RUN, "--ood", tmp_path / "alike.npy")
    cli("calibrate", RUN, "--score", "energy", "--member", 1)
    cli("export", RUN, tmp_path / "b", "--score", "energy", "--member", 1, "--no-onnx")
    assert "% of alike" in cli("detect", tmp_path / "b", "gaussian::count=1").err
    assert "% of alike" in (tmp_path / "b/README.md").read_text().partition("## Limits")[2]
    with pytest.warns(DetectorWarning) as shown:
        kept = Detector(tmp_path / "b").warnings
    assert [str(each.message) for each in shown] == kept
    assert any("% of alike" in each for each in kept)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_manifest_reads_as_an_editor_saves_it(bundle, tmp_path, encoding):
    manifest = json.loads((bundle / "bundle.json").read_text())
    manifest["classes"][0] = "élan"
    text = json.dumps(manifest, indent=1, ensure_ascii=False)
    (tmp_path / "bundle.json").write_text(text, encoding, newline="\r\n")
    assert read_manifest(tmp_path).classes == manifest["classes"]
    (tmp_path / "bundle.json").write_text(text.replace(",", ",,", 1), encoding)
    with pytest.raises(UserError, match=r"bundle\.json is not valid JSON.*line 2"):
        read_manifest(tmp_path)


def test_a_bundle_is_rebuilt_where_torch_cannot_load_it(bundle, stored, tmp_path, other_torch):
    folder = shutil.copytree(bundle, tmp_path / "moved")
    [code] = json.loads((folder / "bundle.json").read_text())["code"]
    assert "which a rebuild runs" in (folder / "README.md").read_text()
    other_torch()
    with pytest.warns(ResultWarning, match="schema version 8.*was rebuilt"):
        found = Detector(folder, trust_code=True).detect(bundle.parent / "id.npz")
    assert found.score == pytest.approx(stored("id"), abs=1e-5)
    with (folder / code).open("a") as file:
        file.write("raise SystemError('ran')")
    with pytest.raises(UserError, match="not the file that was exported"):
        Detector(folder, trust_code=True)


def test_a_rebuild_that_gives_other_results_is_refused(bundle, other_torch, monkeypatch):
    other_torch()
    monkeypatch.setattr(torch, "relu", torch.nn.functional.gelu)
    with pytest.raises(UserError, match="Rebuilding it failed: its scores differ"):
        Detector(bundle, trust_code=True)


def test_a_program_that_loads_in_another_torch_but_runs_wrong_is_rebuilt(
    bundle, stored, tmp_path, monkeypatch
):
    def load(file, load=torch.export.load):
        program = load(file)
        next(iter(program.parameters())).data.neg_()
        return program

    folder = shutil.copytree(bundle, tmp_path / "copy")
    edit(folder, versions={"torch": "2.0.0"})
    monkeypatch.setattr(torch.export, "load", load)
    with pytest.warns(ResultWarning, match="differ from the kept ones.*was rebuilt"):
        found = Detector(folder, trust_code=True).detect(bundle.parent / "id.npz")
    assert found.score == pytest.approx(stored("id"), abs=1e-5)


def heads_on_one_backbone(count):
    """Networks whose only large tensor, of 384 KiB, is in their common part."""
    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(768, 128), torch.nn.Tanh()
    return [torch.nn.Sequential(*layers, torch.nn.Linear(128, 3)).eval() for _ in range(count)]


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
@pytest.mark.slow
def test_live_heads_on_loaders_per_class(project, tmp_path, other_torch):
    nets, images = heads_on_one_backbone(3), samples.make_images(300)[0]
    inputs = samples.as_input(images)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs), 32)
    run = project.register("r", nets, classes=list("abc"), size=16, mean=0.5, std=0.25)
    run.score(calibration=loader)
    limits = run.calibrate("avg_energy", per_class=True, false_alarm=0.2).class_thresholds
    detector = run.export(tmp_path / "b", "avg_energy", onnx=True)
    logits = torch.stack([net(inputs) for net in nets]).detach().double()
    energy, predicted = -logits.logsumexp(-1).mean(0), logits.softmax(-1).mean(0).argmax(-1)
    gap = energy.numpy() - limits["threshold"].to_numpy()[predicted]
    assert limits["threshold"].nunique() > 1
    assert list(detector.class_thresholds.values()) == pytest.approx(limits["threshold"], abs=1e-4)
    alone = torch.export.load(tmp_path / "b/detector.pt2").module()
    assert (alone(inputs)[2].numpy() == (gap > 0))[abs(gap) > 1e-4].all()
    assert sum(each.target == torch.ops.aten.tanh.default for each in alone.graph.nodes) == 1
    files = [p for p in (tmp_path / "b").rglob("*.*") if p.suffix != ".onnx"]
    assert 768 * 128 * 4 < sum(each.stat().st_size for each in files) < 1.3 * 768 * 128 * 4
    assert "| Predicted class |" in (tmp_path / "b/README.md").read_text()
    other_torch()
    for found in (detector.detect(loader), project.detect(tmp_path / "b", images, trust_code=True)):
        frame = found.to_frame()
        assert frame["score"].tolist() == pytest.approx(energy.tolist(), abs=1e-5)
        assert (frame["ood"] == (gap > 0))[abs(gap) > 1e-4].all()
        assert not found.excess
    assert "of 300" in found._repr_html_()
    assert detector.detect(images[gap > 1e-4]).excess


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
def test_a_bundle_keeps_the_pixel_range(project, bundle, tmp_path):
    images = samples.make_images(60)[0]
    images[0] //= 16
    deep = images.astype(np.uint16) * 16
    run = project.register("r", [samples.tiny_network(0)], size=16, mean=0.5, std=0.25)
    run.score(calibration={"images": deep, "bits": 12}).calibrate("energy")
    detector = run.export(tmp_path / "b", "energy", onnx=False)
    expected = -samples.tiny_network(0)(samples.as_input(images[:2])).logsumexp(-1).numpy()
    assert deep[0].max() <= 255
    for form in (deep[:2], list(deep[:2]), deep[:2].astype(np.float32), deep[0]):
        found = detector.detect(form).score
        assert found == pytest.approx(expected[: len(found)], abs=1e-5)
    with pytest.raises(UserError, match="bits="):
        Detector(bundle).detect(deep[:2])


def test_adding_a_member_keeps_the_threshold_of_a_subset(project, query):
    nets = heads_on_one_backbone(4)
    settings = {"size": 16, "mean": 0.5, "std": 0.25}
    run = project.register("r", nets[:3], **settings)
    run.score(calibration=samples.make_images(60)[0])
    for score in ("avg_energy", "ens_entropy"):
        run.calibrate(score, members=[1, 3])
    before = query("FROM thresholds ORDER BY ALL")
    project.register("r", nets, **settings).score(calibration=samples.make_images(60)[0])
    assert query("SELECT members FROM datasets") == [(4,)]
    assert query("FROM thresholds ORDER BY ALL") == before


def test_export_leaves_a_protected_store_untouched_and_sweeps_up(cli, bundle, own_store, db):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in (db, *files.rglob("*"))}

    files, out = db.with_name(f"{db.name}.files"), db.with_name("out")
    shutil.rmtree(files / "locks")
    for fitted in list(files.rglob("fit-*")):
        fitted.unlink()
    db.chmod(0o444)
    killed = out / f".{'0' * 32}.partial"
    killed.mkdir(parents=True)
    (out / ".mine.partial").mkdir()
    before = stamps()
    with whole_folder(out / "running", overwrite=False) as running:
        killed.mkdir(exist_ok=True)
        cli("export", RUN, out / "b", "--score", "avg_knn", "--no-onnx")
        assert (running.exists(), killed.exists()) == (True, False)
    assert stamps() == before
    assert sorted(path.name for path in out.iterdir()) == [".mine.partial", "b", "running"]


def test_a_closed_pipe_does_not_change_the_exit_status(cli, bundle, own_store, monkeypatch):
    gate = ["gate", RUN, "--score", "avg_knn", "--dataset", "static"]
    detect = ["detect", bundle, "--fail-on-excess", "--format", "csv", bundle.parent / "id.npz"]
    for arguments, code in [
        ([*gate, "--min", "auroc=0.01"], 0),
        ([*gate, "--min", "auroc=0.01", "--max", "error=0"], 1),
        (detect, 0),
        ([*detect, bundle.parent / "static.npy"], 1),
    ]:
        reading, writing = os.pipe()
        os.close(reading)
        with os.fdopen(writing, "w", buffering=1) as pipe, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", pipe)
            last = cli(*arguments, code=code).err.splitlines()[-1]
            assert last.startswith(("Passed", "Failed", "Flagged"))
