"""`compare` and `gate` on synthetic stores."""

import csv
import io
import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.stored import add_unscored_member, edit
from tests.synthetic import DATASETS, add_run, reference_scores


def aurocs(made):
    """By series, then by OOD dataset."""
    scores = {name: reference_scores(logits) for name, (logits, _) in made.items()}
    ids = scores.pop("id")
    return {
        series: {
            name: roc_auc_score(np.repeat([0, 1], len(values)), np.r_[values, own[series]])
            for name, own in scores.items()
        }
        for series, values in ids.items()
    }


def compared(cli, *arguments):
    return json.loads(cli("compare", *arguments, "--format", "json").out)


def test_the_ranking_matches_scikit_learn_and_the_stored_metrics(cli, db, query):
    expected = aurocs(add_run(db, samples=2000))
    [ranking] = compared(cli, "run", "--all-members")["rankings"]
    rows = ranking["scores"]
    means = {series: np.mean([*each.values()]) for series, each in expected.items()}
    assert {(r["score"], r["member"]): r["auroc"] for r in rows} == pytest.approx(means)
    assert [r["auroc"] for r in rows] == pytest.approx(sorted(means.values(), reverse=True))
    assert (rows[0]["tied"], rows[0]["difference"], rows[-1]["tied"]) == (True, 0, False)
    for row in rows:
        assert row["difference"] == pytest.approx(row["auroc"] - rows[0]["auroc"])
        assert row["p_corrected"] >= row["p_value"]
        assert row["fpr95_id_pos_low"] < row["fpr95_id_pos"] < row["fpr95_id_pos_high"]
        cost = 1 if row["member"] else 3
        assert (row["members"], row["seconds_per_image"]) == (cost, pytest.approx(cost * 1e-3))
    for held, other in zip(ranking["held_out"], ["far", "near"], strict=True):
        chosen = max(expected.values(), key=lambda each: each[other])
        assert held["auroc"] == pytest.approx(chosen[held["dataset"]])
        assert held["best_auroc"] == pytest.approx(
            max(each[held["dataset"]] for each in expected.values())
        )
    [one] = compared(cli, "run", "--dataset", "far", "--score", "ens_msp")["rankings"]
    names = ["auroc_low", "auroc_high", "fpr95_id_pos", "fpr95_ood_pos"]
    [stored] = query(
        f"SELECT {', '.join(names)} FROM metrics WHERE dataset = 'far' AND score = 'ens_msp'"
    )
    assert [one["scores"][0][name] for name in names] == pytest.approx(stored)
    assert one["held_out"] == []


def test_runs_pair_only_on_the_same_samples(cli, db):
    add_run(db, "a", samples=100)
    add_run(db, "b", samples=100, seed=1, datasets={n: DATASETS[n] for n in ("id", "far")})
    add_run(db, "other id", samples=101)
    add_run(db, "other ood", samples=100, datasets={"id": DATASETS["id"], "x": DATASETS["far"]})
    found = compared(cli, "a", "other id", "b", "other ood")
    assert [(each["runs"], each["datasets"]) for each in found["rankings"]] == [
        (["a", "b"], ["far"]),
        (["other id"], ["near", "far"]),
        (["other ood"], ["x"]),
    ]
    table = cli("compare", "a", "other id", "b", "other ood").out
    assert "'other id' is not paired with 'a': their ID samples differ" in table
    assert "no OOD dataset of the same samples" in table
    assert "Left out: 'near' of 'a'" in table


def test_datasets_pair_by_content_and_count_once(cli, db):
    add_run(db, "a", samples=60)
    add_run(db, "b", samples=60, datasets={"id": DATASETS["id"], "x": ("ood", 4, None)})
    edit(db, "UPDATE _store.datasets_data SET fingerprint = 'same' WHERE role = 'ood'")
    found = compared(cli, "a", "b", "--score", "ens_msp")
    [ranking] = found["rankings"]
    assert ranking["datasets"] == ["near"]
    assert [row["difference"] for row in ranking["scores"]] == [0, 0]
    assert "'far' of 'a', since it has the same samples as 'near'" in found["notes"][0]


def test_one_member_competes_once_and_csv_keeps_names_text(cli, db):
    add_run(db, "=one", members=1, samples=60)
    rows = list(csv.DictReader(io.StringIO(cli("compare", "=one", "--format", "csv").out)))
    assert sorted(row["score"] for row in rows) == ["energy", "entropy", "max_logit", "msp"]
    assert {row["run"] for row in rows} == {"'=one"}


def test_compare_refuses_what_it_cannot_rank(cli, db):
    add_run(db, samples=20)
    add_run(db, "no ood", datasets={"id": DATASETS["id"]}, samples=20)
    add_run(db, "tiny", samples=1)
    assert "only 20 independent samples" in cli("compare", "run").out
    for arguments, cause in [
        (["nope"], "Unknown run"),
        (["run", "no ood"], "needs an ID and an OOD"),
        (["tiny"], "one sample"),
        (["run", "--score", "enrgy"], "Did you mean 'energy'"),
        (["run", "--dataset", "id"], "Unknown OOD dataset"),
        (["run", "--member", 4], "no member 4"),
    ]:
        assert cause in cli("compare", *arguments, code=2).err
    add_unscored_member(db)
    assert "adds the others" in cli("compare", "run", code=2).err


def test_the_gate_holds_each_dataset_or_the_mean_to_its_bound(cli, db, query):
    expected = aurocs(add_run(db))
    near, far = expected["avg_energy", None].values()
    gate = ["gate", "run", "--score", "avg_energy", "--format", "json"]
    cli(*gate, "--min", f"auroc={near - 1e-6}")
    above_near = ["--min", f"auroc={near + 1e-6}"]
    rows = json.loads(cli(*gate, *above_near, code=1).out)
    assert [(r["value"], r["passed"]) for r in rows] == [
        (pytest.approx(near), False),
        (pytest.approx(far), True),
    ]
    cli(*gate, *above_near, "--dataset", "far")
    [mean] = json.loads(cli(*gate, *above_near, "--mean").out)
    assert mean["value"] == pytest.approx((near + far) / 2)
    cli(*gate, "--min", f"auroc_low={near - 1e-6}", code=1)
    [(fpr,)] = query("SELECT max(fpr95_ood_pos) FROM metrics WHERE score = 'msp' AND member = 2")
    [(error,)] = query("SELECT error FROM classification WHERE member = 2")
    single = ["gate", "run", "--score", "msp", "--member", 2, "--max"]
    cli(*single, f"fpr95_ood_pos={fpr}", "--max", f"error={error}")
    cli(*single, f"fpr95_ood_pos={fpr - 1e-9}", code=1)
    cli(*single, f"error={error - 1e-9}", code=1)


def test_the_gate_never_passes_without_checking(cli, db):
    add_run(db, samples=20, labelled=False)
    add_run(db, "no ood", datasets={"id": DATASETS["id"]}, samples=20)
    for words, cause in [
        ("--score avg_msp", "Give a bound"),
        ("--score nope --min auroc=0.5", "Unknown score"),
        ("--score msp --min auroc=0.5", "--member"),
        ("--score avg_msp --min auc=0.5", "Unknown metric"),
        ("--score avg_msp --max auroc=0.5", "--min"),
        ("--score avg_msp --max fpr95_id_pos=40", "fraction"),
        ("--score avg_msp --min auroc=nan", "fraction"),
        ("--score avg_msp --min auroc=0", "Tighten"),
        ("--score avg_msp --min auroc", "METRIC=VALUE"),
        ("--score avg_msp --min auroc=0.5 --dataset nope", "Unknown OOD dataset"),
        ("--score avg_msp --min auroc_low=0.5 --mean", "without --mean"),
        ("--score avg_msp --max error=0.5", "labels"),
    ]:
        result = cli("gate", "run", *words.split(), code=2)
        assert cause in result.err
        assert result.out == ""
    bound = ["--score", "avg_msp", "--min", "auroc=0.1"]
    assert "no metrics" in cli("gate", "no ood", *bound, code=2).err
    add_unscored_member(db)
    assert "adds the others" in cli("gate", "run", *bound, code=2).err
