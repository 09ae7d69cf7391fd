"""The built wheel, in a folder where the user has files named like its packages."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.app.server import ROOT, first_visit, free_port, serving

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
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if "dist-info" not in name} == expected


def test_the_demo_and_the_dashboard_run_from_it(wheel, tmp_path, query):
    site, work = tmp_path / "site", tmp_path / "work"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*install, "--target", site, wheel], check=True, capture_output=True)
    work.mkdir()
    for name in PACKAGES:
        (work / f"{name}.py").write_text("raise SystemExit('the user\\'s own')")
    # Fewer epochs, which also proves that this copy runs and not the checkout.
    recipe = site / "pipeline/experiments/files/demo.toml"
    recipe.write_text(recipe.read_text().replace("epochs = 30", "epochs = 4"))
    program, variables = site / "bin" / "ood-pipeline", {"PYTHONPATH": str(site)}
    demo = subprocess.run(
        [program, "demo"], cwd=work, env=os.environ | variables, capture_output=True, text=True
    )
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
