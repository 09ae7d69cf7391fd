"""Runs of imported scores: members, later imports and fingerprints."""

import json

import numpy as np
import pytest

from pipeline.imports.score_sets import ScoreSet
from store.records import Series
from tests.pipeline.imports.score_files import auroc, make_scores, stored, write_csv, write_wide

OOD = ("--higher", "ood")


def write_members(path, members):
    rows = [
        (name, sample, member, "energy", value)
        for member, scores in members.items()
        for name, values in scores.items()
        for sample, value in enumerate(values)
    ]
    order = np.random.default_rng(0).permutation(len(rows))
    return write_csv(path, "dataset,sample,member,score,value", [rows[at] for at in order])


def test_members_are_averaged_and_ablated_and_survive_an_export(cli, query, tmp_path):
    members = {seed: make_scores(seed) for seed in range(3)}
    result = cli("import-scores", "r", write_members(tmp_path / "t.csv", members), *OOD)
    assert "'0' is 1" in result.err
    rows = query("SELECT members, auroc FROM ablation WHERE dataset = 'svhn'")
    assert len(rows) == 7
    for subset, found in rows:
        means = [np.mean([members[m - 1][name] for m in subset], 0) for name in ("id", "svhn")]
        assert found == pytest.approx(auroc(*means))

    (tmp_path / "export.csv").write_text(cli("sql", "FROM scores", "--format", "csv").out)
    assert "--higher" in cli("import-scores", "again", tmp_path / "export.csv", code=2).err
    cli("import-scores", "again", tmp_path / "export.csv", *OOD)
    for view in ("scores", "metrics", "ablation"):
        text = f"SELECT * EXCLUDE (run) FROM {view} WHERE run = ? ORDER BY ALL"
        assert query(text, "again") == query(text, "r")


def test_no_average_is_over_other_members_than_the_id_sets(cli, query, tmp_path):
    one, two = make_scores(1), make_scores(2)
    cli("import-scores", "r", write_wide(tmp_path / "1.csv", one), *OOD, "--member", 1)
    del two["textures"]
    result = cli("import-scores", "r", write_wide(tmp_path / "2.csv", two), *OOD, "--member", 2)
    assert "no average on textures" in result.err
    [(dataset, found)] = query("SELECT dataset, auroc FROM metrics WHERE score = 'avg_energy'")
    assert dataset == "svhn"
    assert found == pytest.approx(auroc(one["id"] + two["id"], one["svhn"] + two["svhn"]))


def test_one_models_score_is_reported_and_calibrated_by_its_name(cli, query, tmp_path):
    scores = make_scores() | {"calibration": np.arange(200) / 8}
    cli("import-scores", "r", write_wide(tmp_path / "t.csv", scores), *OOD)
    records = json.loads(cli("report", "--format", "json").out)["runs"]
    assert {record["score"] for record in records} == {"energy"}
    found = json.loads(cli("calibrate", "r", "--score", "energy", "--format", "json").out)
    assert (found["rank"], found["threshold"]) == (196, pytest.approx(195 / 8))

    cli("import-scores", "r", write_wide(tmp_path / "u.csv", scores, "other"), *OOD)
    assert query("SELECT score FROM thresholds") == [("energy",)]
    path = tmp_path / "t.csv"
    assert (
        "--member 1 --overwrite" in cli("import-scores", "r", path, *OOD, "--member", 1, code=2).err
    )
    cli("import-scores", "r", path, *OOD, "--member", 1, "--overwrite")
    series = query("SELECT DISTINCT score, member FROM scores ORDER BY 1")
    assert series == [("avg_energy", None), ("energy", 1), ("other", None)]


def test_a_later_import_adds_and_never_replaces_unasked(cli, query, db, tmp_path):
    first, second = make_scores(0), make_scores(1)
    first["cifar"], second["cifar"] = first.pop("id"), second.pop("id")
    textures = write_wide(tmp_path / "x.csv", {"textures": first.pop("textures")})
    path = write_wide(tmp_path / "t.csv", first)
    cli("import-scores", "r", path, *OOD, "--id", "cifar")
    cli("import-scores", "r", textures, *OOD)
    cli("import-scores", "r", write_wide(tmp_path / "u.csv", second, "knn"), *OOD)
    assert query("SELECT count(DISTINCT dataset), count(*) FROM metrics") == [(2, 4)]

    before = db.read_bytes()
    assert "up to date" in cli("import-scores", "r", path, *OOD).err
    assert "--overwrite" in cli("import-scores", "r", write_wide(path, second), *OOD, code=2).err
    flipped = cli("import-scores", "r", textures, "--higher", "id", "--overwrite", code=2)
    assert "was imported with --higher ood" in flipped.err
    assert db.read_bytes() == before

    cli("import-scores", "r", path, *OOD, "--overwrite")
    assert stored(query, "id", "energy") == stored(query, "id", "knn") == second["cifar"].tolist()
    write_wide(textures, {"textures": [5.5, 6.5]})
    assert "20 samples there and 2 here" in cli("import-scores", "r", textures, *OOD, code=2).err
    assert "loses 'knn'" in cli("import-scores", "r", textures, *OOD, "--overwrite").err
    assert query("SELECT score, auroc FROM metrics WHERE dataset = 'textures'") == [("energy", 1)]


def test_later_scores_are_matched_by_source(cli, query, tmp_path):
    def add(name, header, rows, code=0):
        path = write_csv(tmp_path / name, header, rows)
        return cli("import-scores", "r", f"id={path}", *OOD, code=code).err

    add("1.csv", "path,label,a", [("x.png", 0, 0.5), ("y.png", 1, 1.5)])
    add("2.csv", "path,b", [("y.png", 3.5), ("x.png", 2.5)])
    assert stored(query, "id", "b") == [2.5, 3.5]
    assert "has x.png, z.png" in add("3.csv", "path,c", [("y.png", 0.5), ("z.png", 0.6)], 2)
    assert "sample 0 has another label" in add("4.csv", "label,c", [(1, 0.5), (0, 0.6)], 2)


@pytest.mark.parametrize(
    ("one", "other", "paired"),
    [
        ("a.png b.png", "a.png b.png", True),
        ("a.png b.png", "b.png a.png", False),
        ("a.png a.png", "a.png a.png", False),
        ("17 18", "17 18", False),
        ("id.npy#0 id.npy#1", "id.npy#0 id.npy#1", False),
    ],
)
def test_only_distinct_sources_prove_the_same_samples(one, other, paired):
    first, second = (
        ScoreSet("id", "id", "t.csv", {Series("s"): np.array(values)}, names.split(), None, {})
        for names, values in ((one, [0.5, 1.5]), (other, [0.7, 1.7]))
    )
    assert (first.fingerprint == second.fingerprint) == paired


def test_a_backwards_score_warns(cli, tmp_path):
    path = write_wide(tmp_path / "t.csv", make_scores())
    assert "under 50%" in cli("import-scores", "r", path, "--higher", "id").err
    assert "Warning" not in cli("import-scores", "r", path, *OOD, "--overwrite").err


def test_one_file_is_not_both_id_and_ood(cli, tmp_path):
    path = write_csv(tmp_path / "t.csv", "s", [[0.5]])
    assert "given twice" in cli("import-scores", "r", f"id={path}", f"x={path}", *OOD, code=2).err


def test_another_kind_of_run_is_refused(cli, query, tmp_path):
    np.save(tmp_path / "logits.npy", np.random.default_rng(0).normal(size=(5, 3)))
    cli("import-logits", "r", "--id", tmp_path / "logits.npy")
    path = write_wide(tmp_path / "t.csv", make_scores())
    assert "imported-logits" in cli("import-scores", "r", path, *OOD, "--overwrite", code=2).err
    assert query("SELECT dataset FROM datasets") == [("id",)]
