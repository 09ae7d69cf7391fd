"""One new file in pipeline/scores is all that a new score takes."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.app import headless
from tests.samples import ENVIRONMENT, write_models, write_noise, write_npz

DECLARATIONS = """
from pipeline.scores.declaration import Setting, ensemble_score, member_score

RANK = Setting("gap_rank", int, 2, "The class that gap measures down to.", {"ge": 2})


@member_score(label="Gap", definition="z₍ᵣ₎ − z₍₁₎", paper="Nobody, 2026", settings=[RANK])
def gap(logits, gap_rank):
    top = logits.topk(gap_rank).values
    return top[:, -1] - top[:, 0]


@ensemble_score(label="Widest gap", definition="The least `gap`", uses={"gaps": gap})
def widest_gap(gaps):
    return gaps.amin(0)
"""

# In a process of its own, since the front ends are built from the declarations on import.
USE = """
import inspect, json, sys
import pipeline.scores
pipeline.scores.__path__.append("more")

from docs.generated import scores_table, settings_table
assert not {"numpy", "pydantic", "torch"} & set(sys.modules)
from pipeline.cli import main

def shell(*words):
    sys.argv = ["ood-pipeline", *map(str, words)]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, words

shell("score", "--help")
assert "torch" not in sys.modules
shell("register", "run", *json.loads(open("flags.json").read()), "--classes", "a,b,c")
sets = ["--id", "id.npz", "--ood", "far.npy", "--calibration", "held.npz"]
shell("score", "run", *sets, "--gap-rank", 3)

import pytest
from pipeline import Project, UserError
run = Project()["run"]
assert "gap_rank" in inspect.signature(run.score).parameters
run.rescore(as_="second", gap_rank=2)
with pytest.raises(UserError, match="'gap' is a built-in score's"):
    run.rescore(custom_score={"gap": lambda logits: logits[:, 0]})
run.calibrate("widest_gap", members=[1, 3])
found = run.export("bundle", "widest_gap", members=[1, 3]).detect("far.npy")
json.dump([found.score.tolist(), scores_table(), settings_table()], open("found.json", "w"))
"""


@pytest.mark.slow
def test_a_score_declared_in_one_file_shows_everywhere(tmp_path, db, project, query):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/gap.py").write_text(DECLARATIONS, encoding="utf-8")
    (tmp_path / "flags.json").write_text(json.dumps(write_models(tmp_path, 3)[1]))
    write_npz(tmp_path / "id.npz", 20)
    write_npz(tmp_path / "held.npz", 60, seed=1)
    write_noise(tmp_path / "far.npy", 10)
    done = subprocess.run(
        [sys.executable, "-P", "-c", USE],
        cwd=tmp_path,
        env=ENVIRONMENT | {"COLUMNS": "200"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "The class that gap" in done.stdout

    ranked = np.sort(project["run"].logits("far").astype(float))
    stored = (
        "SELECT value FROM scores WHERE run = ? AND dataset = 'far' AND score = ? ORDER BY sample"
    )
    for run, rank in (("run", 3), ("second", 2)):
        gaps = ranked[..., -rank] - ranked[..., -1]
        np.testing.assert_allclose(np.ravel(query(stored, run, "avg_gap")), gaps.mean(0))
        np.testing.assert_allclose(np.ravel(query(stored, run, "widest_gap")), gaps.min(0))
    subsets = "SELECT count(*) FROM ablation WHERE run = 'run' AND score = 'widest_gap'"
    assert query(subsets) == [(2**3 - 1,)]

    detected, scores, settings = json.loads((tmp_path / "found.json").read_text())
    expected = (ranked[..., 0] - ranked[..., -1])[[0, 2]].min(0)
    np.testing.assert_allclose(detected, expected, atol=1e-4)
    assert "| `gap` | logits | z₍ᵣ₎ − z₍₁₎ | Nobody, 2026 | 1 |" in scores
    assert "| `widest_gap` | the ensemble |" in scores
    assert "| `--gap-rank` | `gap_rank` |" in settings

    page = " ".join(each.proto.body for each in headless.draw(db, "overview").get("html"))
    assert "Average gap" in page
    assert "Widest gap" in page
