"""A bundle runs by itself with `detect.py`, and `Detector` and `detect` need no torch."""

import ast
import csv
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from PIL import Image

from pipeline import Detector, Project, UserError
from pipeline.bundles.detector import BUILT_IN_NAMES
from pipeline.data.spec import BUILT_INS
from tests import one_class, samples
from tests.awkward import write_awkward, write_bad
from tests.bundles import RUN, assert_same_rows

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")

LIGHT = {"numpy", "PIL", "pillow_heif", "onnxruntime"}
OF_THE_SERVER = {"starlette", "uvicorn", "python_multipart", "prometheus_client", "anyio"}
HEAVY = {"torch", "pandas", "scipy", "sklearn", "duckdb", "pyarrow", "onnx"}

WITHOUT = """
import runpy, sys

class Absent:
    def find_spec(self, name, path=None, target=None):
        if name in {absent!r}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
"""
AS_SCRIPT = "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def python(code, *arguments, absent=HEAVY):
    command = [sys.executable, "-P", "-c", WITHOUT.format(absent=absent) + code, *arguments]
    return subprocess.run(command, env=samples.ENVIRONMENT, capture_output=True, text=True)


def script(bundle, *arguments):
    return python(
        AS_SCRIPT,
        bundle / "detect.py",
        *arguments,
        absent={*HEAVY, "pydantic", "pipeline", "store"},
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_awkward(tmp_path_factory.mktemp("awkward") / "photos")


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "my bundle")


def test_the_runtime_imports_only_its_requirements(bundle):
    imported = set()
    for path in bundle.glob("ood_runtime/*.py"):
        found = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add(node.module.partition(".")[0])
        imported |= found - OF_THE_SERVER if path.stem.startswith("server") else found
    assert imported - sys.stdlib_module_names == LIGHT
    required = set(re.findall(r"^[\w-]+", (bundle / "requirements.txt").read_text(), re.M))
    assert required >= {"numpy", "pillow", "pillow-heif", "onnxruntime"}


def test_the_script_prints_what_torch_computes_for_a_source(cli, copy, photos, tmp_path):
    arguments = [photos, photos / "plain.png", "--format", "json"]
    done = script(copy, *arguments)
    assert done.returncode == 0, done.stderr
    # With an option, the folder is read as scoring reads it.
    on_torch = shutil.copytree(copy, tmp_path / "torch", ignore=shutil.ignore_patterns("*.onnx"))
    expected = cli("detect", on_torch, f"{photos}::labels=none", *arguments[1:], "--all")
    rows = json.loads(expected.out.replace("::labels=none", ""))
    assert_same_rows(json.loads(done.stdout), rows)
    assert len(rows) > 20
    assert "repeated image once" in expected.err
    assert set(done.stderr.splitlines()) <= set(expected.err.splitlines())
    assert done.stderr.count("Left out") == expected.err.count("Left out") == 1


def test_the_product_needs_no_torch_and_runs_none_of_the_bundles_code(copy, photos):
    for path in copy.rglob("*.py"):
        path.write_text("raise SystemError")
    code = (
        "from pipeline import Detector, cli\n"
        "print(Detector(sys.argv[2]).detect(sys.argv[3]).to_json(), end='\\0')\n"
        "cli.main()"
    )
    done = python(code, "detect", copy, photos, "--all", "--format", "json", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    from_python, from_shell = map(json.loads, done.stdout.split("\0"))
    assert from_python == from_shell
    assert_same_rows(from_python, json.loads(Detector(copy).detect(photos).to_json()))


def test_a_detector_with_no_classes_leaves_their_columns_empty(one_class_bundle, one_class_db):
    done = script(one_class_bundle, one_class_db.parent / "defects")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    run = Project(one_class_db)[one_class.RUN]
    stored = run.scores(dataset="defects", score=one_class.SCORE).sort_values("sample")["value"]
    assert [float(row["score"]) for row in rows] == pytest.approx(stored.tolist(), rel=1e-3)
    assert {row["prediction"] + row["class_name"] + row["confidence"] for row in rows} == {""}


def test_the_script_names_bad_files_and_its_remedies_work(bundle, tmp_path):
    folder, image = write_bad(tmp_path / "bad"), samples.make_images(1)[0][0, ..., 0]
    Image.fromarray(image).save(folder / "good.png")
    refused = script(bundle, folder)
    assert (refused.returncode, refused.stdout) == (2, "")
    with pytest.raises(UserError) as error:
        Detector(bundle).detect(f"{folder}::labels=none")
    assert refused.stderr.partition("Repair")[0].endswith(str(error.value).partition("Repair")[0])
    Image.fromarray(image.astype(np.uint16) * 16).save(deep := tmp_path / "deep.png")
    [bits, _] = re.findall(r"::bits=\d+", script(bundle, deep).stderr)
    [skip] = re.findall(r"--[\w-]+", refused.stderr.partition("Repair")[2])
    good, same = csv.DictReader(io.StringIO(script(bundle, folder, f"{deep}{bits}", skip).stdout))
    assert float(same["score"]) == pytest.approx(float(good["score"]), abs=1e-6)


def test_the_script_refuses_an_edited_or_damaged_bundle(copy, photos):
    written = (copy / "bundle.json").read_text()
    (copy / "bundle.json").write_text(json.dumps(json.loads(written) | {"threshold": 0.0}))
    assert "was edited at 'threshold'" in script(copy, photos).stderr
    (copy / "bundle.json").write_text(written)
    with (copy / "detector.onnx").open("ab") as file:
        file.write(b"damage")
    done = script(copy, photos)
    assert (done.returncode, done.stdout) == (2, "")
    assert "detector.onnx is missing, or is not the file that was exported" in done.stderr


def test_a_bundle_that_has_run_can_be_replaced(cli, copy, own_store, photos, monkeypatch):
    monkeypatch.delitem(samples.ENVIRONMENT, "PYTHONDONTWRITEBYTECODE", raising=False)
    assert script(copy, photos / "plain.png").returncode == 0
    assert list(copy.rglob("__pycache__"))
    cli("calibrate", RUN, "--score", "avg_energy")
    monkeypatch.setattr("pipeline.bundles.export.has_onnx", lambda: False)
    said = cli("export", RUN, copy, "--score", "avg_energy", "--overwrite").err
    assert not list(copy.glob("*runtime*"))
    assert "onnxruntime>=1.20" in shlex.split(said.split("`")[1])


def test_another_onnxruntime_must_reproduce_the_stored_results(bundle, monkeypatch):
    import onnxruntime

    from pipeline.runtime.onnx_bundle import load_bundle

    exported, exact = onnxruntime.__version__, onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime, "__version__", "9.9")
    assert load_bundle(bundle).manifest.run == RUN
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: [x * 2 for x in exact(*a)])
    with pytest.raises(UserError, match=f"scores differ.*onnxruntime=={exported}"):
        load_bundle(bundle)


def test_it_runs_with_no_temporary_folder(bundle, photos, monkeypatch):
    expected = Detector(bundle).detect(photos).score
    monkeypatch.setattr(tempfile, "tempdir", str(photos / "absent"))
    monkeypatch.setitem(sys.modules, "pipeline.bundles.torch_bundle", None)
    assert Detector(bundle).detect(photos).score.tolist() == expected.tolist()


def test_a_folder_named_like_a_built_in_set_stays_ambiguous(bundle, photos, tmp_path, monkeypatch):
    assert set(BUILT_IN_NAMES) == {name.replace("-", "") for name in BUILT_INS}
    (tmp_path / "digits").symlink_to(photos)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="both a built-in set"):
        Detector(bundle).detect("digits")
    assert len(Detector(bundle).detect("./digits")) > 20
