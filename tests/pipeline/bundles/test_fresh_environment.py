"""Each kind of bundle runs in an environment that has only its requirements. It needs an index."""

import json
import shutil
import subprocess
import sys
import venv

import pytest

from tests import one_class, samples
from tests.awkward import write_awkward, write_bad
from tests.bundles import assert_same_rows
from tests.hub import tiny_hub_model
from tests.serving import FORM, ask, form, server_process

pytestmark = pytest.mark.slow

ENVIRONMENT = samples.ENVIRONMENT | {"PYTHONPATH": ""}


@pytest.fixture(scope="module")
def python(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install"]
    done = subprocess.run([*pip, "-r", bundle / "requirements.txt"], capture_output=True, text=True)
    if done.returncode and "connection" in done.stderr.lower():
        pytest.skip("pip reaches no index")
    assert done.returncode == 0, done.stderr
    return folder / "bin/python"


def test_the_environment_is_small_and_has_no_torch(python):
    files = [path for path in python.parents[1].glob("lib/**/*") if path.is_file()]
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    print(f"{megabytes:.0f} MB")
    assert 50 < megabytes < 300
    assert not list(python.parents[1].glob("lib/*/site-packages/torch*"))


def export(kind, cli, folder):
    """Write a bundle of that kind as `folder / "bundle"`."""
    target = folder / "bundle"
    if kind in ("per-class", "ensemble"):
        flags = samples.write_models(folder, members=3)[1][:6]
        cli("register", "r", *flags, *("--size", 16) * 2, "--size", 8, "--mean", 0.5, "--std", 0.25)
        cli("score", "r", "--calibration", samples.write_npz(folder / "held.npz", 300))
        score = ["--score", "avg_energy" if kind == "per-class" else "mutual_information"]
        cli("calibrate", "r", *score, *["--per-class"] * (kind == "per-class"))
        cli("export", "r", target, *score)
        return target
    tiny_hub_model(folder / "backbone")
    data = samples.write_npz(folder / "photos.npz", 180)
    if kind == "one-class":
        data = one_class.write_parts(folder / "parts", 180)
    outliers = ["--outliers", samples.write_noise(folder / "noise.npy", 8)] * (kind == "few-shot")
    cli(
        "auto",
        "r",
        "--data",
        data,
        "--arch",
        f"hf:{folder}/backbone",
        "--export",
        target,
        *outliers,
    )
    return target


@pytest.mark.parametrize("kind", ["auto", "one-class", "few-shot", "per-class", "ensemble"])
def test_the_script_and_the_server_give_the_verdicts_of_detect(kind, python, cli, tmp_path):
    bundle, photos = export(kind, cli, tmp_path), write_awkward(tmp_path / "awkward")
    manifest = json.loads((bundle / "bundle.json").read_text())
    assert bool(manifest["classes"]) == (kind != "one-class")
    assert bool(manifest["class_thresholds"]) == (kind == "per-class")
    assert ("few_shot" in manifest["score"]) == (kind == "few-shot")
    assert manifest["checks"][-1]["file"] == "preprocess.onnx"

    def detect(folder):
        return json.loads(cli("detect", folder, photos, "--all", "--format", "json").out)

    expected, without_onnx = detect(bundle), shutil.ignore_patterns("*.onnx")
    on_torch = detect(shutil.copytree(bundle, tmp_path / "torch", ignore=without_onnx))
    assert_same_rows(expected, on_torch, tolerance=1e-3)
    for name in ("detector.pt2", "rebuild.safetensors"):
        (bundle / name).unlink()

    script = [python, bundle / "detect.py"]
    done = subprocess.run(
        [*script, photos, "--format", "json"], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert_same_rows(json.loads(done.stdout), expected)

    files = [(str(n), (photos / row["source"]).read_bytes()) for n, row in enumerate(expected)]
    with server_process(*script, "--serve", environment=ENVIRONMENT) as (_, url):
        for path in write_bad(tmp_path / "bad").iterdir():
            assert 400 <= ask(url, body=path.read_bytes())[0] < 500
        status, served = ask(url, body=form(files), headers=FORM)
    assert status == 200, served
    unnamed = {"source": "", "input": ""}
    assert_same_rows(*([row | unnamed for row in rows] for rows in (served, expected)))
