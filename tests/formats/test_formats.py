"""What each released format stored opens whole."""

import json
import tarfile

import numpy as np
import pytest

from pipeline import Detector
from pipeline.runtime import manifest
from store.analysis.run_results import RunResults
from store.analysis.samples import Hit, pictures
from store.db import schema
from store.db.reader import Store
from tests.formats.write import FOLDER, NEW_IMAGES, TRAINING, defects, view_rows
from tests.stored import unpack, write_nothing

ARCHIVES = sorted(FOLDER.glob("format-*.tar.xz"))
SAME_VERSIONS = """
WITH versioned AS (FROM scores JOIN score_info USING (run, score))
SELECT old.value, new.value FROM versioned old JOIN versioned new USING (dataset, sample, score)
WHERE old.run = ? AND new.run = ? AND old.member IS NOT DISTINCT FROM new.member
AND old.version IS NOT DISTINCT FROM new.version
"""


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.split(".")[0])
def expected(request, tmp_path):
    """Unpacks a fixture, whose store becomes `db`."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


def test_todays_formats_have_a_fixture():
    with tarfile.open(FOLDER / f"format-{schema.FORMAT}.tar.xz") as archive:
        assert json.load(archive.extractfile("./bundle/bundle.json"))["format"] == manifest.FORMAT


def test_every_view_keeps_its_rows_and_columns(expected, db, cli):
    assert "avg_knn" in cli("report", "--format", "csv").out
    with Store.open(db) as store:
        assert pictures(RunResults(store, "trained"), [Hit("id", 0, 0)])[0].startswith(b"\xff\xd8")
    write_nothing(db)
    assert all(view["rows"] for view in expected["views"].values())
    columns = {name: view["columns"] for name, view in expected["views"].items()}
    found = view_rows(db, columns)
    rewritten = ("in_training", "nested_subsets", "versions", "ancestors")
    for view in ("runs", "members"):
        rows = zip(expected["views"].pop(view)["rows"], found.pop(view)["rows"], strict=True)
        for old, new in rows:
            for column, before, after in zip(columns[view], old, new, strict=True):
                if column not in ("config", "scoring", "network"):
                    assert after == before
                    continue
                # The migration adds the settings that the run left implicit.
                kept = {name: v for name, v in json.loads(before).items() if name not in rewritten}
                assert json.loads(after).items() >= kept.items()
    assert found == expected["views"]


def test_the_files_beside_it_still_give_scores_and_a_detector(expected, cli, query, tmp_path):
    for (run,) in query("SELECT run FROM runs WHERE run != 'scores'"):
        cli("rescore", run, "--as", f"{run} again")
        stored, again = zip(*query(SAME_VERSIONS, run, f"{run} again"), strict=True)
        assert len(stored) > 400
        assert again == pytest.approx(stored, rel=1e-4, abs=1e-6)
    cli("export", "trained", tmp_path / "new", "--score", "avg_knn", "--no-onnx")
    cli("score", "trained", "--ood", f"new={NEW_IMAGES}")
    rows = query(
        "SELECT value FROM scores WHERE dataset = 'new' AND score = 'avg_knn' ORDER BY sample"
    )
    assert [value for (value,) in rows] == pytest.approx(expected["verdicts"]["score"], abs=1e-5)


def test_a_run_is_up_to_date_and_grows_without_training_again(expected, cli, query, tmp_path):
    thresholds = query("FROM thresholds")
    [(source,)] = query("SELECT source FROM datasets WHERE run = 'trained' AND dataset = 'id'")
    assert "Stored again in" in cli("score", "trained", "--shift", f"again={source}").err
    assert query("FROM thresholds") == thresholds
    same = "SELECT value FROM scores WHERE dataset = ? AND run = ? ORDER BY score, member, sample"
    again, stored = (
        [value for (value,) in query(same, name, "trained")] for name in ("again", "id")
    )
    assert again == pytest.approx(stored, rel=1e-4, abs=1e-6)

    (tmp_path / "nets.py").write_bytes(
        next(tmp_path.glob("*.files/*/*/code/*/nets.py")).read_bytes()
    )
    network = ["--arch", f"{tmp_path}/nets.py:Tiny"]
    assert "already has its 2 members" in cli("train", "trained", *network).err
    [folder] = tmp_path.glob("*.files/runs/*/training/*")
    written = {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}
    cli("train", "trained", *network, "--members", 3, "--chains", 2)
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert list(folder.parent.iterdir()) == [folder]


def test_a_training_without_a_row_is_not_repeated(expected, cli, query, db, tmp_path):
    [(config,)] = query("SELECT config FROM runs WHERE run = 'trained'")
    form = "--scaled-output" if json.loads(config).get("scaled_output") else "--no-scaled-output"
    weights = query("SELECT weights FROM members WHERE run = 'trained' ORDER BY member")
    db.unlink()
    code = next(tmp_path.glob("*.files/runs/*/code/*/nets.py"))
    said = cli("train", "trained", *TRAINING, "--arch", f"{code}:Tiny", form).err
    assert "starts again" not in said
    assert query("SELECT weights FROM members ORDER BY member") == weights


def test_the_bundle_gives_its_verdicts(expected, tmp_path):
    found = Detector(tmp_path / "bundle").detect(NEW_IMAGES)
    for name, values in expected["verdicts"].items():
        assert getattr(found, name).tolist() == pytest.approx(values, abs=1e-5)


def test_format_2_keeps_its_groups_and_gives_no_void_guarantee(cli, query, follow, tmp_path):
    unpack("related-2", tmp_path)
    before = dict(query("SELECT run, threshold FROM thresholds"))
    for run in ("patients", "frames"):  # whose manifest and images are gone
        cli("calibrate", run, "--score", "avg_energy", "--false-alarm", 0.3)
    assert dict(query("SELECT run, threshold FROM thresholds")) == before

    def export(run, code):
        return cli("export", run, tmp_path / run, "--score", "avg_energy", "--no-onnx", code=code)

    follow(export("repeats", 2).err)
    assert "shares images with another set" in cli("report", "leaky").out
    [repaired] = follow(export("leaky", 2).err)
    follow(repaired.err.partition("Stored")[0])
    counts = {"patients": 20, "frames": 10, "repeats": 20, "leaky": 40}
    assert dict(query("SELECT run, samples FROM thresholds")) == counts
    export("leaky", 0)


def test_a_one_class_run_and_its_bundle_give_their_scores_and_heat_maps(cli, tmp_path):
    for archive in ARCHIVES[2:]:  # earlier formats had no such runs
        unpack(archive.name.split(".")[0], tmp_path)
        expected = json.loads((tmp_path / "expected.json").read_text())["one_class"]
        cli("export", "parts", tmp_path / "again", "--score", "avg_few_shot", "--no-onnx")
        for bundle in ("parts", "again"):
            found = Detector(tmp_path / bundle).detect(defects(), heatmaps=True)
            assert found.score == pytest.approx(expected["score"], 1e-4)
            np.testing.assert_allclose(found.heatmaps, expected["heatmaps"], atol=1e-4)
