"""The built wheel, in a folder where the user has files named like its packages."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import numpy as np
import pytest

from tests.app.server import ROOT, first_visit, free_port, serving
from tests.hub import need_hub, tiny_hub_model
from tests.samples import make_images, write_folder

PACKAGES = ("app", "pipeline", "store")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [path] = folder.glob("*.whl")
    return path


def test_the_wheel_has_every_file_of_the_packages(wheel):
    found = [path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.is_file()]
    expected = {path.relative_to(ROOT).as_posix() for path in found if path.suffix != ".pyc"}
    expected |= {"_ood_pipeline.py"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if "dist-info" not in name} == expected


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """A new environment with the wheel in it. The dependencies are borrowed from this one."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder)
    [site] = folder.glob("lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install"]
    subprocess.run([*pip, "--no-deps", "--no-index", wheel], check=True, capture_output=True)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin", site


def run(words, folder, **variables):
    environment = os.environ | {"PYTHONPATH": ""} | variables
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_example_script_runs_from_it(installed, tmp_path, query):
    python = installed[0] / "python"
    where = run([python, "-c", "import pipeline; print(pipeline.__file__)"], tmp_path)
    assert where.stdout.startswith(str(installed[1]))
    done = run([python, shutil.copy(ROOT / "examples" / "own_networks.py", tmp_path)], tmp_path)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"Strangers flagged: (\d+)%", done.stdout)[1]) > 30
    [(auroc,)] = query("SELECT max(auroc) FROM metrics", path=tmp_path / "digits.duckdb")
    assert auroc > 0.9


@pytest.fixture(params=["tiny", pytest.param("published", marks=pytest.mark.slow)])
def default_backbone(request, tmp_path, monkeypatch):
    """The model that `auto` downloads, or a tiny one under its name in an offline cache."""
    if request.param == "published":
        need_hub("facebook/dinov2-small")
        return
    cached, revision = tmp_path / "hub/models--facebook--dinov2-small", "0" * 40
    tiny_hub_model(cached / "snapshots" / revision)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(revision)
    monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_the_first_example_of_the_readme_runs_from_it(installed, default_backbone, tmp_path):
    images, labels = make_images(150, size=32)
    write_folder(tmp_path / "photos", images, [f"{'abc'[c]}/{n}.png" for n, c in enumerate(labels)])
    stripes = np.tile(np.uint8([0, 0, 255, 255]), (32, 8))
    write_folder(tmp_path / "new-photos", [images[0], stripes], ["known.png", "stripes.png"])
    shell, python, *_ = re.findall(r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    install, *commands = shell.splitlines()
    assert install.startswith("pip install")
    assert "onnx" in install
    path = f"{installed[0]}{os.pathsep}{os.environ['PATH']}"
    done = run(["sh", "-ec", "\n".join(commands)], tmp_path, PATH=path)
    assert done.returncode == 0, done.stderr
    assert "stripes.png" in done.stdout
    alone = run([installed[0] / "python", "detector/detect.py", "new-photos"], tmp_path)
    assert re.findall("true|false", alone.stdout) == ["false", "true"], alone.stderr
    script = f"{python}print(verdicts.ood.tolist())"
    done = run([installed[0] / "python", "-c", script], tmp_path)
    assert done.stdout == "[False, True]\n", done.stderr


@pytest.mark.parametrize("name", ["pipeline", "store"])
def test_a_users_module_that_shadows_ours_is_named(installed, tmp_path, name):
    (tmp_path / f"{name}.py").write_text("MINE = 1")
    (tmp_path / "script.py").write_text("from pipeline import Project")
    python, advice = installed[0] / "python", f"Your own {tmp_path / name}.py shadows"
    assert f"{tmp_path / name}.py" in run([python, "script.py"], tmp_path).stderr
    assert run([python, "-P", "script.py"], tmp_path).returncode == 0
    command = run([installed[0] / "ood-pipeline", "--help"], tmp_path, PYTHONPATH=str(tmp_path))
    assert (command.returncode, advice in command.stderr) == (2, True)


def test_the_demo_and_the_dashboard_run_from_it(installed, tmp_path, query):
    (scripts, site), work = installed, tmp_path
    for name in PACKAGES:
        (work / f"{name}.py").write_text("raise SystemExit('the user\\'s own')")
    # A smaller recipe, which also proves that this copy runs and not the checkout.
    recipe = site / "pipeline/experiments/files/demo.toml"
    shorter = recipe.read_text().replace("epochs = 30", "epochs = 4").replace("members = 5", "")
    shorter = re.sub(r"\[arms\.(ensemble|bnn|bayes-oe)]", r"\g<0>\nmembers = 2", shorter)
    recipe.write_text(re.sub(r"count=\d+", "count=20", shorter))
    program, variables = scripts / "ood-pipeline", {"PYTHONPATH": ""}
    demo = run([program, "demo"], work)
    assert demo.returncode == 0, demo.stderr
    assert "held-out-digits" in demo.stdout
    trained = "SELECT method, max(epoch) FROM runs JOIN training USING (run) GROUP BY 1 ORDER BY 1"
    methods = ("bayes-oe", "bnn", "ensemble", "oe")
    assert query(trained, path=work / "ood.duckdb") == [(method, 4) for method in methods]
    port = free_port()
    with serving([program, "app", f"--port={port}"], port, work, **variables) as address:
        config, text = first_visit(address)
    assert not config.gather_usage_stats
    assert "held-out-digits" in text
