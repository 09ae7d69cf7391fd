"""`calibrate` on synthetic stores and imported logits."""

import json
import shlex

import numpy as np
import pytest
from scipy import stats

from store.analysis.run_results import RunResults
from store.analysis.thresholds import CalibrationSplit, DetectionScore, calibrate_command
from store.db.evaluation import ablation_subsets
from store.db.reader import Store
from store.stats.guarantee import FalseAlarmBound
from store.wording import Flags, use_wording
from tests.stored import add_unscored_member
from tests.synthetic import DATASETS, add_run, make_logits, reference_scores

ALL = DATASETS | {"calibration": ("calibration", 7.0, None), "blur": ("shift", 6.0, None)}


def calibrated(cli, *flags, run="run"):
    return json.loads(cli("calibrate", run, *flags, "--format", "json").out)


def test_the_threshold_and_its_rates(cli, db, query):
    made = add_run(db, samples=200, datasets=ALL)
    scores = {n: reference_scores(logits)["avg_energy", None] for n, (logits, _) in made.items()}
    found = calibrated(cli, "--score", "avg_energy")
    threshold = np.nextafter(np.sort(scores["calibration"])[195], np.inf)
    assert (found["threshold"], found["rank"], found["samples"]) == (threshold, 196, 200)
    assert [rate["dataset"] for rate in found["rates"]] == ["id", "near", "far", "blur"]
    for rate in found["rates"]:
        flagged = int((scores[rate["dataset"]] >= threshold).sum())
        wilson = stats.binomtest(flagged, 200).proportion_ci(method="wilson")
        assert (rate["flagged"], rate["rate"]) == (flagged, flagged / 200)
        assert (rate["low"], rate["high"]) == pytest.approx(tuple(wilson))
    assert query("SELECT dataset, score, member, members, threshold, rank FROM thresholds") == [
        ("calibration", "avg_energy", None, None, threshold, 196)
    ]
    again = cli("calibrate", "run", "--score", "avg_energy", "--false-alarm", 0.1)
    assert "at most 10% false alarms with 95% confidence" in again.out
    assert "replaces" in again.err
    cli("calibrate", "run", "--score", "energy", "--member", 2)
    assert query("SELECT member, false_alarm FROM thresholds ORDER BY 2") == [
        (2, 0.05),
        (None, 0.1),
    ]


def test_a_split_of_id_is_offered_and_left_out_of_the_rates(cli, db, query):
    values = reference_scores(add_run(db)["id"][0])["ens_entropy", None]
    assert "--split 50%" in cli("calibrate", "run", "--score", "ens_entropy", code=2).err
    found = calibrated(cli, "--score", "ens_entropy", "--split", 200, "--seed", 3)
    picked = CalibrationSplit(200, 3).mask(300)
    assert found["threshold"] == np.nextafter(np.sort(values[picked])[195], np.inf)
    rate = found["rates"][0]
    assert (rate["samples"], rate["flagged"]) == (
        100,
        (values[~picked] >= found["threshold"]).sum(),
    )
    assert query("SELECT dataset, samples, split_seed FROM thresholds") == [("id", 200, 3)]
    assert calibrated(cli, "--score", "ens_entropy", "--split", "29%")["samples"] == 87


def test_one_member_needs_no_member_flag(cli, db):
    add_run(db, members=1, samples=60, datasets=ALL)
    assert calibrated(cli, "--score", "energy")["member"] == 1


def test_a_subset_is_calibrated_on_its_own_scores(cli, tmp_path):
    logits, _ = make_logits(6, 200, 4, 5, 0)
    np.save(tmp_path / "held.npy", logits)
    cli("import-logits", "run", "--calibration", tmp_path / "held.npy")
    kept = ablation_subsets(6)
    derived = next((1, n) for n in range(2, 7) if (1, n) not in kept)
    for score in ("avg_energy", "ens_entropy", "mutual_information"):
        for subset in (kept[7], derived):
            found = calibrated(cli, "--score", score, "--members", f"{subset[1]},{subset[0]}")
            own = reference_scores(logits[np.array(subset) - 1])[score, None]
            assert found["threshold"] == pytest.approx(np.sort(own)[195], rel=1e-9)
            assert found["members"] == list(subset)
    assert calibrated(cli, "--score", "ens_msp", "--members", "1,2,3,4,5,6")["members"] is None


def test_a_threshold_that_id_disproves_is_refused(cli, db, query):
    add_run(db, datasets=DATASETS | {"calibration": ("calibration", 30.0, None)})
    asked = ["calibrate", "run", "--score", "avg_energy"]
    error = cli(*asked, code=2).err
    assert "disproves at most 5% false alarms" in error
    assert query("FROM thresholds") == []
    cli(*asked, *error.split("`")[1].split())
    assert query("SELECT dataset FROM thresholds") == [("id",)]


def test_mistakes_name_their_remedy_and_change_nothing(cli, db):
    add_run(db, samples=58, datasets=ALL)
    before = db.read_bytes()
    for words, cause in [
        ("--score avg_msp", "at least 59 independent calibration samples"),
        ("--score avg_msp --false-alarm 0.01 --confidence 0.99", "at least 459"),
        ("--score avg_msp --false-alarm 5", "0.05 for 5%"),
        ("--score energy", "--member (1 to 3), or take their mean with --score avg_energy"),
        ("--score energy --member 0", "no member 0"),
        ("--score energy --members 1,2", "avg_energy"),
        ("--score avg_msp --members 1,1", "twice"),
        ("--score avg_msp --members one", "such as 1,3"),
        ("--score mutual_information --members 2", "two members"),
        ("--score enrgy", "Did you mean 'energy'"),
        ("--score avg_msp --split 100%", "leave some"),
        ("--score avg_msp --split 0.5", "50%"),
        ("--score avg_msp --seed 1", "--split"),
    ]:
        assert cause in cli("calibrate", "run", *words.split(), code=2).err
    assert db.read_bytes() == before
    add_unscored_member(db)
    assert "adds the others" in cli("calibrate", "run", "--score", "avg_msp", code=2).err


@pytest.mark.parametrize("run", ["it's $(x); `y`", "--run"])
def test_the_shown_command_saves_the_threshold(cli, db, query, run):
    add_run(db, run)
    with Store.open(db) as store, use_wording(Flags(db)):
        results = RunResults(store, run)
        command = calibrate_command(results, DetectionScore("msp", 2), FalseAlarmBound(0.07, 0.9))
    cli(*shlex.split(command)[1:])
    assert query("SELECT run, member, false_alarm, confidence, samples FROM thresholds") == [
        (run, 2, 0.07, 0.9, 150)
    ]
