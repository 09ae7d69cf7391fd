"""Users' own scores, and scores that are nothing but rounding errors."""

import threading

import numpy as np
import pytest
import torch
from scipy import special

from pipeline import Project, ResultWarning, UserError
from tests import stored
from tests.samples import write_models, write_noise, write_npz
from tests.synthetic import make_logits


@pytest.fixture
def run(cli, project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("register", "run", *write_models(tmp_path, 1)[1], "--classes", "a,b,c")
    write_npz("id.npz", 12)
    write_noise("far.npy", 9)
    return project["run"]


@pytest.fixture
def imported(cli, tmp_path):
    def make(transform, *flags, members=2):
        flags = list(flags)
        for seed, name in enumerate(("id", "ood")):
            logits = make_logits(members, 200, 5, 6 - 5 * seed, seed)[0]
            np.save(tmp_path / f"{name}.npy", transform(logits))
            flags += [f"--{name}", f"{'far=' if seed else ''}{tmp_path}/{name}.npy"]
        cli("import-logits", "run", *flags)

    return make


def values(db, dataset, score):
    return stored.values(Project(db)["run"], dataset, score, 1)


def test_a_closure_is_stored_as_it_was_when_given(run, cli, db):
    weights = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)
    with pytest.raises(UserError, match="lambda has no name"):
        run.score(id="id.npz", custom_score=lambda logits: logits @ weights)
    run.score(id="id.npz", custom_score={"mix": lambda logits: logits @ weights})
    weights.zero_()
    cli("score", "run", "--ood", "far.npy")
    for name in ("id", "far"):
        np.testing.assert_allclose(values(db, name, "mix"), run.logits(name)[0] @ [1.0, 2, 3])


def test_a_function_that_cannot_be_stored_says_so_and_works_here(run, db, monkeypatch):
    lock = threading.Lock()

    def first(logits):
        with lock:
            return logits[:, 0]

    with pytest.warns(ResultWarning, match="cannot be stored"):
        run.score(id="id.npz", custom_score=first)
    np.testing.assert_array_equal(values(db, "id", "first"), run.logits("id")[0, :, 0])
    monkeypatch.setattr("pipeline.models.structure._IN_THIS_PROCESS", {})
    with pytest.raises(UserError, match="Give it again"):
        run.score(ood="far.npy")
    run.rescore(drop_score="first").score(ood="far.npy")


READER = """
from pathlib import Path

def scaled(logits):
    if {condition}:
        return logits[:, 0] * float(Path({path}).read_text())
    return logits[:, 0]
"""


@pytest.mark.parametrize(
    ("path", "condition", "copied"),
    [
        ("__file__).with_name('factor.txt'", "True", True),
        ("'code/factor.txt'", "True", False),
        ("'code/factor.txt'", "len(logits) != 8", False),
    ],
    ids=["beside it", "elsewhere", "not in a trial"],
)
def test_a_file_that_a_score_reads_never_mixes_two_versions(
    run, cli, db, tmp_path, path, condition, copied
):
    (tmp_path / "code").mkdir()
    code = READER.format(path=path, condition=condition)
    (tmp_path / "code/mine.py").write_text(code)
    (tmp_path / "code/factor.txt").write_text("2")
    custom, factor = ["--custom-score", "code/mine.py:scaled"], 2
    cli("score", "run", "--id", "id.npz", *custom)
    (tmp_path / "code/factor.txt").write_text("3")
    if copied:
        (tmp_path / "code/mine.py").unlink()
        cli("score", "run", "--ood", "far.npy")
    else:
        assert "has changed" in cli("score", "run", "--ood", "far.npy", code=2).err
        cli("score", "run", "--ood", "far.npy", *custom)
        factor = 3
    for name in ("id", "far"):
        expected = factor * run.logits(name)[0, :, 0].astype(float)
        np.testing.assert_allclose(values(db, name, "scaled"), expected)


def test_on_probabilities_only_scores_that_need_logits_are_left_out(imported, project, cli):
    imported(lambda logits: special.softmax(logits, -1), "--probabilities")

    def margin(logits):
        return logits.topk(2).values.diff()[:, 0]

    run = project["run"].rescore(
        custom_score={"lse": lambda logits: -logits.logsumexp(-1), "margin": margin}
    )
    assert {"margin", "lse"} & set(run.metrics()["score"]) == {"margin"}
    assert "Left out: energy, max_logit, lse. They need logits" in cli("report").out


def test_rounding_noise_gets_no_auroc(imported, project, cli, query):
    imported(lambda logits: np.repeat(logits, 3, 0), members=1)
    noise = {
        "zero": lambda logits: logits.float().log_softmax(-1).double().exp().sum(-1),
        "tiny": lambda logits: -1e-30 * logits.amax(-1),
    }
    project["run"].rescore(custom_score=noise)
    tied = {name for (name,) in query("SELECT score FROM metrics WHERE auroc = 0.5")}
    assert tied == {"mutual_information", "zero", "avg_zero"}
    assert query("SELECT DISTINCT auroc FROM ablation WHERE score = 'mutual_information'") == [
        (0.5,)
    ]
    assert "Constant up to rounding" in cli("report").out
    # Curves are drawn from the samples, and must see the same ties.
    curve = project["run"].plot.roc(score="mutual_information").data[0]
    np.testing.assert_allclose(curve.x, curve.y)


def test_confident_scores_are_no_rounding_noise(imported, query):
    imported(lambda logits: logits + 60 * (logits == logits.max(-1, keepdims=True)))
    assert query("SELECT max(value) < 1e-20 FROM scores WHERE score = 'msp'") == [(True,)]
    assert query("SELECT min(auroc) > 0.8 FROM metrics WHERE score = 'msp'") == [(True,)]
