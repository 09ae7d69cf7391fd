"""Related images count once, and images in two roles not at all: in every number and every page."""

import json
import shutil
from hashlib import md5
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from pipeline import UserError
from tests.app.headless import draw, table
from tests.samples import make_images, write_folder, write_models

pytestmark = pytest.mark.filterwarnings("ignore:.*misclassified")

METRICS = "SELECT auroc, auroc_low, auroc_high, fpr95_id_pos, aupr_in FROM metrics WHERE run = ?"
IN_ORDER = " ORDER BY score, member"
LEFT_OUT = "SELECT dataset, source, left_out FROM samples WHERE left_out IS NOT NULL ORDER BY ALL"


@pytest.fixture(autouse=True)
def _registered(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = write_models(tmp_path)[1]
    for name in ("run", "clean"):
        cli("register", name, *flags, "--classes", "a,b,c")


def scenes(count, seed, cells=5):
    """Smooth pictures, which stay recognisable when they are resized or turned."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, cells, cells, 3), np.uint8)
    return np.array([Image.fromarray(each).resize((32, 32), Image.BICUBIC) for each in coarse])


def labelled(count, seed):
    return scenes(count, seed), np.arange(count) % 3


def joined(*sets):
    return tuple(map(np.concatenate, zip(*sets, strict=True)))


def test_shared_images_change_no_number(project, query):
    fit, test, held, far = labelled(90, 0), labelled(60, 1), labelled(70, 2), scenes(40, 3) // 2
    both = labelled(3, 4)
    clean, run = project["clean"], project["run"]
    clean.score(fit=fit, id=test, calibration=held, ood={"far": far}, corrupt="blur")
    from_fit, from_held = ((images[:9], labels[:9]) for images, labels in (fit, held))
    run.score(
        id=joined(from_fit, test, from_held, both),
        calibration=joined(held, from_fit),
        ood={"far": np.concatenate([both[0], far, fit[0][:4]])},
        corrupt="blur",
    )
    run.score(fit=fit, id=joined(from_fit, test, from_held, both))  # known only afterwards

    counts = "SELECT dataset, left_out, count(*) FROM samples WHERE left_out IS NOT NULL"
    assert set(query(f"{counts} AND dataset NOT LIKE '%blur%' GROUP BY ALL")) == {
        ("id", "also in the fit data", 9),
        ("id", "also in 'calibration'", 9),
        ("id", "also in 'far'", 3),
        ("calibration", "also in the fit data", 9),
        ("far", "also in the fit data", 4),
        ("far", "also in 'id'", 3),
    }
    for text in (
        METRICS + IN_ORDER,
        "SELECT samples, error, nll, ece FROM classification WHERE run = ? ORDER BY 1, 3",
        "SELECT aurc FROM selective WHERE run = ? ORDER BY dataset, score, member",
        "SELECT auroc FROM ablation WHERE run = ? ORDER BY score, members",
        "FROM roc_points(?, 'far', 'avg_energy')",
        "SELECT samples, flagged FROM threshold_counts(?, 'avg_msp', 0.3)",
    ):
        np.testing.assert_allclose(query(text, "run"), query(text, "clean"), 1e-4, 1e-6)
    found, expected = (each.calibrate("avg_energy", false_alarm=0.2) for each in (run, clean))
    assert found.threshold == pytest.approx(expected.threshold)
    assert found.rates.equals(expected.rates)
    slices = [each.report(by="class", score="avg_energy").to_frame() for each in (run, clean)]
    assert slices[0]["samples"].tolist() == slices[1]["samples"].tolist()
    assert "9 also in the fit data" in repr(run.report())
    detector = run.export("bundle", "avg_energy", onnx=False)
    assert detector.detect(test[0]).ood.sum() == expected.rates["flagged"][0]
    assert len(run.logits("id")[0]) == 81


def test_edited_copies_of_training_images_are_left_out(cli, query):
    train, test = scenes(120, 0), scenes(60, 1)
    write_folder(Path("train"), train, [f"{'abc'[n % 3]}/{n}.png" for n in range(120)])
    write_folder(Path("test"), test, [f"{'abc'[n % 3]}/{n}.png" for n in range(60)])
    Image.fromarray(train[0]).resize((48, 48)).save("test/a/larger.png")
    Image.fromarray(train[3]).save("test/a/lossy.jpg", quality=80)
    Image.fromarray(np.rot90(train[6])).save("test/a/turned.png")
    assert "3 copied from the fit data" in cli("score", "run", "--id", "test", "--fit", "train").err
    names = ["a/larger.png", "a/lossy.jpg", "a/turned.png"]
    assert [source for _, source, _ in query(LEFT_OUT)] == names
    assert query("SELECT role, count(*) FROM images GROUP BY 1 ORDER BY 1") == [
        ("id", 63),
        ("training", 120),
    ]
    rows = json.loads(cli("audit", "run", "--format", "json", "--stored-only").out)
    assert rows[0]["examples"][0] == "a/larger.png = a/0.png"
    cli("score", "run", "--id", "test::together=none", "--overwrite")
    assert query(LEFT_OUT) == []


def write_shots(folder, count, name):
    """Three shots of each scene, each a little shifted and at another exposure."""
    for n, scene in enumerate(scenes(count, 0, cells=9)):
        shots = [scene[k : k + 30, k : k + 30] * (1 - k / 9) for k in range(3)]
        names = [f"{'abc'[n % 3]}/{name(n, k)}" for k in range(3)]
        write_folder(Path(folder), np.array(shots).astype(np.uint8), names)


def test_shots_of_one_scene_stay_in_one_role(cli, query):
    def parts(folder):
        return "--fit", f"{folder}::part=0-70%", "--calibration", f"{folder}::part=70-100%"

    write_shots("shots", 60, lambda n, k: f"leaf{n}_aug{k}.png")
    error = cli("score", "run", *parts("shots"), code=2).err
    assert "so that related ones stay together" in error
    write_shots("export", 60, lambda n, k: f"leaf{n}_png.rf.{md5(bytes([n, k])).hexdigest()}.png")
    cli("score", "run", *parts("export"))
    assert query("SELECT count(*), count(DISTINCT group_id), count(left_out) FROM samples") == [
        (54, 18, 0)
    ]


def test_what_is_known_of_the_training_images_lasts(cli, query):
    train = scenes(60, 0)
    np.savez("train.npz", images=train, labels=np.arange(60) % 3)
    np.save("test.npy", np.concatenate([train[:8, :, ::-1], scenes(20, 1)]))
    counted = "SELECT count(left_out) FROM samples WHERE run = ?"
    brief = ["--arch", "nets.py:Tiny", "--size", 16, "--members", 1, "--epochs", 1]
    cli("train", "own", "--data", "train.npz", *brief)
    assert query("SELECT count(source) FROM images") == [(60,)]
    cli("score", "own", "--id", "test.npy", "--no-fit")
    cli("score", "run", "--id", "test.npy", "--fit", "train.npz")
    cli("score", "run", "--fit", "train.npz::rows=30-60")
    cli("rescore", "run", "--as", "copy")
    assert [query(counted, run) for run in ("own", "run", "copy")] == [[(8,)]] * 3
    assert query("SELECT count(*) FROM images WHERE run = 'copy' AND role = 'training'") == [(30,)]


def test_one_video_is_left_out_of_the_paired_tests(cli):
    np.save("test.npy", scenes(30, 0))
    np.save("far.npy", scenes(30, 1) // 2)
    write_folder(Path("clip"), scenes(9, 2), [f"frame_{n}.png" for n in range(9)])
    cli("score", "run", "--id", "test.npy", "--ood", "far.npy", "--ood", "clip")
    assert "'clip' of 'run', since it is one group" in cli("compare", "run").out


def write_manifest(name, patients, seed):
    names = [f"{name}/{n}.png" for n in range(len(patients))]
    write_folder(Path(), scenes(len(names), seed), names)
    rows = (f"{path},p{patient}" for path, patient in zip(names, patients, strict=True))
    Path(f"{name}.csv").write_text("\n".join(["path,patient_id", *rows]))
    return f"{name}.csv"


def test_a_patient_stays_in_one_role(cli, query, follow):
    test = write_manifest("test", np.arange(30) // 2, 1)
    cli("score", "run", "--id", test, "--fit", write_manifest("train", np.arange(60) // 2 + 14, 0))
    Path("train.csv").unlink()
    assert [why for *_, why in query(LEFT_OUT)] == ["in a group of the fit data"] * 2
    leaky = write_manifest("held", np.arange(20) + 20, 2)
    assert "in a group of the fit data" in cli("score", "run", "--calibration", leaky, code=2).err

    error = cli("score", "run", "--fit", write_manifest("new", np.arange(60) % 9, 3), code=2).err
    assert query("SELECT dataset FROM datasets") == [("id",)]
    follow(error)
    assert query("FROM datasets") == []


def test_groups_outlast_their_manifest_and_reach_the_dashboard(cli, db, query):
    cli("score", "run", "--calibration", write_manifest("held", np.arange(140) % 70, 0))
    shutil.move("held.csv", "elsewhere.csv")
    cli("calibrate", "run", "--score", "avg_energy")
    [(threshold, samples)] = query("SELECT threshold, samples FROM thresholds")
    assert samples == 70
    page = draw(db, "threshold", run="run", score="avg_energy")
    assert table(page, "saved")[1][3] == repr(threshold)
    assert f"Preview: {threshold!r}" in " ".join(each.value for each in page.markdown).replace(
        "\\", ""
    )

    cli("score", "run", "--calibration", "elsewhere.csv::together=none")
    assert query("FROM thresholds") == []


def test_repeats_give_the_intervals_and_tests_of_the_distinct_images(project, query):
    test, far, batch = scenes(40, 0), scenes(30, 1) // 5 * 4, scenes(35, 2) // 4 * 3
    project["clean"].score(id=test, ood={"far": far}, unlabelled={"new": batch})
    sets = {"ood": {"far": far.repeat(3, 0)}, "unlabelled": {"new": batch.repeat(4, 0)}}
    project["run"].score(id=np.tile(test, (5, 1, 1, 1)), **sets)
    columns = METRICS.replace(", aupr_in", "") + IN_ORDER
    np.testing.assert_allclose(query(columns, "run"), query(columns, "clean"), atol=1e-9)
    ours, theirs = (project[name].compare().to_frame() for name in ("run", "clean"))
    np.testing.assert_allclose(ours["p_value"], theirs["p_value"], atol=1e-9)
    ours, theirs = (project[name].drift().to_frame() for name in ("run", "clean"))
    assert ours["samples"].tolist() == theirs["samples"].tolist() == [35]
    with pytest.raises(UserError, match="the split has 20: its 100 images are copies"):
        project["run"].calibrate("avg_energy", split=0.5)


def test_runs_that_leave_out_other_samples_are_compared_on_those_of_both(project, query):
    fit, test, far = labelled(60, 0), labelled(50, 1), scenes(40, 2) // 4 * 3
    given = joined((fit[0][:10], fit[1][:10]), test)
    project["run"].score(fit=fit, id=given, ood={"far": far})
    project["clean"].score(id=given, ood={"far": far})
    values = "SELECT value FROM counted_scores WHERE run = 'run' AND score = 'avg_energy'"
    scores = np.ravel(query(f"{values} ORDER BY dataset DESC, sample"))
    found = project.compare(["run", "clean"], score="avg_energy").to_frame()
    expected = roc_auc_score([0] * 50 + [1] * 40, scores)
    assert found["auroc"].tolist() == pytest.approx([expected] * 2)


@pytest.mark.parametrize("role", ["id", "shift", "ood"])
def test_the_training_set_is_no_test_set(cli, db, role):
    np.savez("train.npz", **dict(zip(("images", "labels"), make_images(30), strict=True)))
    before = db.read_bytes()
    for source in ("train.npz", "train.npz::sample=20"):
        error = cli("score", "run", "--fit", "train.npz", f"--{role}", source, code=2).err
        assert "are the same images" in error
    assert db.read_bytes() == before
    assert "--unlabelled scores any images" in error
    cli("score", "run", "--fit", "train.npz", "--unlabelled", "train.npz")


def test_a_constant_score_gets_no_threshold(project):
    run = project["run"]
    run.score(calibration=scenes(60, 0), custom_score={"flat": lambda logits: 0 * logits[:, 0]})
    with pytest.raises(UserError, match="avg_flat is the same for all images"):
        run.calibrate("avg_flat")
