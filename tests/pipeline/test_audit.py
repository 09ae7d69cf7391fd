"""`audit`, on runs with planted faults."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from pipeline import UserError
from pipeline.audit.checks import compare_sizes
from tests.samples import make_images, write_folder, write_models, write_noise, write_npz


@pytest.fixture
def audit(cli):
    def run(*flags, code=0):
        rows = json.loads(cli("audit", "r", "--format", "json", *flags, code=code).out)
        return {(row["check"], row["subject"]): row for row in rows}

    return run


def having(rows, status):
    return {at for at, row in rows.items() if row["status"] == status}


def folder_of(path, count, seed, size=16):
    images, labels = make_images(count, seed, size)
    write_folder(path, images, [f"{'abc'[label]}/{at}.png" for at, label in enumerate(labels)])
    return images


def register(cli, folder):
    cli("register", "r", *write_models(folder)[1], "--classes", "a,b,c")


def test_a_sound_run_has_no_findings_until_its_sources_change(cli, audit, db, tmp_path):
    register(cli, tmp_path)
    unscored = audit("--strict")
    assert having(unscored, "clean") == {("identical members", "members")}

    folder_of(tmp_path / "test", 9, 0)
    folder_of(tmp_path / "held", 6, 3)
    listing = tmp_path / "held" / "list.txt"
    listing.write_text("a/0.png a\nb/1.png b\n")
    sets = ["--id", tmp_path / "test", "--ood", write_noise(tmp_path / "far.npy")]
    sets += ["--calibration", listing, "--ood", "gaussian::count=9"]
    cli("score", "r", *sets, "--fit", write_npz(tmp_path / "fit.npz", seed=1))
    before, rows = db.read_bytes(), audit("--strict")
    assert having(rows, "finding") == having(rows, "not checked") == set()
    assert rows["original size", "id and gaussian"]["status"] == "not applicable"

    (tmp_path / "test/a/0.png").write_bytes((tmp_path / "test/a/0.png").read_bytes()[:200])
    (tmp_path / "far.npy").unlink()
    write_npz(tmp_path / "fit.npz", seed=2)
    listing.write_text("a/0.png a\nb/1.png c\n")
    rows = audit("--strict", code=1)
    changed = {("changed source", name) for name in ("id", "far", "fit data", "calibration")}
    assert having(rows, "finding") == changed | {("unreadable now", "id")}
    assert having(rows, "not checked") == {("unreadable now", "far")}
    assert rows["unreadable now", "id"]["examples"][0].startswith("a/0.png is truncated")
    assert rows["changed source", "calibration"]["examples"] == ["b/1.png"]
    assert db.read_bytes() == before


def test_planted_faults_are_counted_and_named(cli, audit, db, tmp_path):
    flags = write_models(tmp_path)[1]
    cli("register", "r", *flags, *flags[:2], "--classes", "a,b,c")
    test, fit = folder_of(tmp_path / "test", 9, 0), folder_of(tmp_path / "fit", 12, 1)
    copies = ["a/copy.bmp", "c/wrong.png", "a/leak.png"]
    write_folder(tmp_path / "test", [test[0], test[1], fit[3]], copies)
    (tmp_path / "test/b/empty.png").touch()
    folder_of(tmp_path / "large", 12, 2, size=64)
    write_folder(tmp_path / "large", test[4:6], ["x.png", "y.png"])
    sets = ["--id", tmp_path / "test", "--ood", tmp_path / "large", "--fit", tmp_path / "fit"]
    cli("score", "r", *sets, "--skip-unreadable")

    rows = audit()
    found = {at: (rows[at]["count"], rows[at]["examples"]) for at in having(rows, "finding")}
    assert found == {
        ("shared images", "id and large"): (2, ["b/4.png = x.png", "c/5.png = y.png"]),
        ("shared images", "id and fit data"): (1, ["a/leak.png = a/3.png"]),
        ("duplicates", "id"): (2, ["a/0.png = a/copy.bmp", "b/1.png = c/wrong.png"]),
        ("conflicting labels", "id"): (1, ["b/1.png (b) = c/wrong.png (c)"]),
        ("skipped files", "id"): (1, ["b/empty.png is empty"]),
        ("unreadable now", "id"): (1, ["b/empty.png is empty"]),
        ("identical members", "members 1, 3"): (2, []),
        ("original size", "id and large"): (None, []),
    }
    expected = roc_auc_score([0] * 12 + [1] * 14, [16] * 14 + [64] * 12)
    assert rows["original size", "id and large"]["auroc"] == pytest.approx(expected)
    assert "16×16 and 64×64" in rows["original size", "id and large"]["detail"]
    assert "a/leak.png = a/3.png" in cli("audit", "r").out
    table = csv.DictReader(io.StringIO(cli("audit", "r", "--format", "csv").out))
    assert [(row["check"], row["subject"]) for row in table] == list(rows)

    alone = shutil.copy(db, tmp_path / "alone.duckdb")
    assert having(audit("--db", alone), "finding") == set(found)
    assert not (tmp_path / "alone.duckdb.files").exists()
    blind = audit("--db", alone, "--stored-only")
    assert having(blind, "finding") == set(found) - {("unreadable now", "id")}
    assert blind["shared images", "id and fit data"]["examples"] == ["a/leak.png = a/3.png"]
    assert ("changed source", "id") in having(blind, "not checked")


def test_training_data_and_outliers_are_read_from_their_sources(cli, audit, tmp_path):
    images = folder_of(tmp_path / "train", 12, 0)
    (tmp_path / "train/a/empty.png").touch()
    outliers = np.load(write_noise(tmp_path / "outliers.npy", 12))
    np.save(tmp_path / "outliers.npy", np.concatenate([outliers, images[2:3]]))
    flags = ["--method", "oe", "--outliers", tmp_path / "outliers.npy", "--epochs", 1]
    cli("train", "r", "--data", tmp_path / "train", *flags, "--skip-unreadable")
    rows = audit()
    shared = rows["shared images", "training data and training outliers"]
    assert shared["examples"] == ["c/2.png = outliers.npy[12]"]
    assert rows["skipped files", "training"]["examples"] == ["a/empty.png"]

    np.save(tmp_path / "far.npy", np.concatenate([outliers[:3], 255 - outliers]))
    cli("score", "r", "--id", write_npz(tmp_path / "id.npz", 9, 5), "--ood", tmp_path / "far.npy")
    assert audit()["shared images", "far and training outliers"]["count"] == 3

    np.save(tmp_path / "outliers.npy", outliers[1:])
    assert audit()["shared images", "far and training outliers"]["count"] == 3
    shutil.rmtree(tmp_path / "ood.duckdb.files")
    assert audit()["shared images", "far and training outliers"]["count"] == 3


def test_imported_logits_have_only_their_members_checked(cli, audit, tmp_path):
    logits = np.random.default_rng(0).normal(size=(2, 3, 8, 4))
    logits[1, 2] = logits[1, 0]
    np.save(tmp_path / "id.npy", logits[0])
    np.save(tmp_path / "far.npy", logits[1])
    cli("import-logits", "r", "--id", tmp_path / "id.npy", "--ood", tmp_path / "far.npy")
    rows = audit()
    assert having(rows, "finding") == {("identical members", "members 1, 3")}
    assert "equal on far." in rows["identical members", "members 1, 3"]["detail"]
    assert having(rows, "clean") == set()


def test_imported_scores_that_repeat_a_dataset(cli, audit, tmp_path):
    (tmp_path / "t.csv").write_text("dataset,s\nid,0.5\nid,0.7\nfar,0.5\nfar,0.7\n")
    cli("import-scores", "r", tmp_path / "t.csv", "--higher", "ood")
    rows = audit()
    assert having(rows, "finding") == {("shared images", "id and far")}
    assert having(rows, "clean") == set()


@pytest.mark.parametrize(
    ("inliers", "outliers", "status"),
    [
        ([224] * 20, [32] * 20, "finding"),
        ([64] * 20, [32, 128] * 10, "finding"),
        ([32] * 20, [33] * 20, "clean"),
        (range(200, 500, 10), range(220, 520, 10), "clean"),
        ([32] * 20, [64], "not checked"),
    ],
)
def test_sizes_must_both_separate_and_differ(inliers, outliers, status):
    sizes = [np.array([sides, sides]).T for sides in (inliers, outliers)]
    assert compare_sizes("id and far", *sizes).status == status


@pytest.mark.filterwarnings("ignore:.*misclassified")
def test_images_in_memory_are_audited_from_python(cli, project, tmp_path):
    register(cli, tmp_path)
    run, (images, labels) = project["r"], make_images(9, 0)
    others, other_labels = make_images(9, 1)
    others[4] = others[0]
    run.score(id=(images, labels), fit=(others, other_labels))
    table = run.audit().set_index(["check", "subject"])
    assert table.loc[("duplicates", "fit data"), ["status", "count"]].tolist() == ["finding", 1]
    assert table.loc[("changed source", "id"), "status"] == "not applicable"
    assert (table["status"] == "finding").sum() == 1
    with pytest.raises(UserError, match=r"1 finding: duplicates \(fit data\)") as raised:
        run.audit(strict=True)
    assert len(raised.value.results) == len(table)
