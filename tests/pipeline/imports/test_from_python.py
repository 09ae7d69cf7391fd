"""Importing what a notebook has: arrays, tensors, DataFrames and dicts."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special

from pipeline import UserError
from tests.pipeline.imports.score_files import auroc, make_scores, stored
from tests.synthetic import make_logits

SCORES = {name: make_scores()[name] for name in ("id", "svhn")}
COLUMNS = {"dataset": ["id"] * 40 + ["svhn"] * 30, "value": np.r_[SCORES["id"], SCORES["svhn"]]}
LOGITS, LABELS = make_logits(2, 30, 4, 3.0, 0)
FAR = make_logits(2, 20, 4, 1.0, 1)[0]


@pytest.mark.parametrize(
    "given",
    [
        {"files": pd.DataFrame(COLUMNS).astype({"dataset": "category"})},
        {"files": pd.DataFrame(COLUMNS).set_index("dataset")},
        {"files": COLUMNS},
        {"files": {"svhn": {"ood": np.arange(70) >= 40, "value": torch.tensor(COLUMNS["value"])}}},
        {"files": SCORES},
        {"id": SCORES["id"].tolist(), "ood": {"svhn": pd.Series(SCORES["svhn"])}},
        {
            "id": {"value": SCORES["id"][:, None]},
            "ood": {"svhn": torch.tensor(SCORES["svhn"], requires_grad=True)},
        },
    ],
)
def test_scores_in_any_form_are_the_same_run(project, query, given):
    assert project.import_scores("r", higher="ood", **given).name == "r"
    assert {name: stored(query, name, "value") for name in SCORES} == {
        name: values.tolist() for name, values in SCORES.items()
    }
    assert query("SELECT auroc FROM metrics") == [(pytest.approx(auroc(*SCORES.values())),)]


def test_dicts_stand_for_named_values_and_imports_keep_their_names(project, query):
    values = COLUMNS["value"]
    frame = pd.DataFrame({"origin": COLUMNS["dataset"], "a": values, "b": -values})
    options = {"score": {"energy": "a", "ens_msp": "b"}, "column": {"dataset": "origin"}}
    project.import_scores("r", frame, higher={"ens_msp": "id", None: "ood"}, member=0, **options)
    assert stored(query, "id", "energy", 1) == stored(query, "id", "ens_msp", 1)
    assert set(query("SELECT score, label, level, member_score, version FROM score_info")) == {
        ("energy", "energy", "member", None, None),
        ("ens_msp", "ens_msp (negated)", "member", None, None),
        ("avg_energy", "Average energy", "average", "energy", None),
        ("avg_ens_msp", "Average ens_msp (negated)", "average", "ens_msp", None),
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"files": COLUMNS}, "higher='ood'"),
        ({"files": COLUMNS | {"e": [0.5, 0.6]}}, "columns of one length"),
        ({"id": [0.5, float("nan")], "higher": "id"}, "<id>, row 2.*nan is not finite"),
        ({"id": LOGITS}, r"project\.import_logits"),
        ({"ood": list(SCORES.values()), "higher": "id"}, "Rename it .ood={NAME"),
    ],
)
def test_errors_speak_python(project, db, given, message):
    with pytest.raises(UserError, match=message) as caught:
        project.import_scores("r", **given)
    assert "--" not in str(caught.value)
    assert not db.exists()


def test_logits_from_tensors_are_those_from_a_file(project, query, tmp_path):
    tensors = [torch.tensor(each, requires_grad=True) for each in LOGITS]
    labelled = {"logits": tensors, "labels": torch.tensor(LABELS)}
    project.import_logits("r", id=labelled, ood={"far": FAR}, classes=list("abcd"))
    energy = -special.logsumexp(LOGITS[1].astype("f8"), -1)
    assert stored(query, "id", "energy", 2) == pytest.approx(energy)
    error = query("SELECT error FROM classification WHERE member = 1")
    assert error == [(pytest.approx((LOGITS[0].argmax(-1) != LABELS).mean()),)]
    np.savez(tmp_path / "test.npz", logits=LOGITS, labels=LABELS)
    project.import_logits("f", id=tmp_path / "test.npz", ood=FAR)
    rows = "SELECT score, member, auroc FROM metrics WHERE run = ? ORDER BY ALL"
    assert query(rows, "f") == query(rows, "r")


def test_bfloat16_and_bad_logits(project, query):
    half = torch.tensor(FAR[0]).bfloat16()
    project.import_logits("r", id=half)
    assert stored(query, "id", "max_logit", 1) == (-half.float().amax(-1)).tolist()
    with pytest.raises(UserError, match="probabilities=True"):
        project.import_logits("p", id=special.softmax(FAR, -1))
    with pytest.raises(UserError, match="differ in shape"):
        project.import_logits("p", id=(LOGITS[0], LABELS))
