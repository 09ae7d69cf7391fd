"""A threshold goes when its scores change, and the warning gives the command that sets it again."""

import shlex

import numpy as np
import pytest

from pipeline import ResultWarning
from tests.stored import edit, unpack
from tests.synthetic import make_logits

HOW = "SELECT * EXCLUDE (threshold, created_at) FROM thresholds ORDER BY ALL"


def printed(text, start):
    return [line.strip() for line in text.splitlines() if line.strip().startswith(start)]


def test_rescoring_a_released_store_gives_the_command_that_calibrates(cli, query, tmp_path):
    unpack("format-1", tmp_path)
    # Unlike most, this score has the same last digit on every processor.
    cli("calibrate", "trained", "--score", "avg_max_logit")
    cli("calibrate", "trained", "--score", "avg_mahalanobis", "--false-alarm", 0.2)
    before, said = query(HOW), cli("rescore", "trained", "--knn-k", 4).err
    lines = printed(said, "ood-pipeline calibrate")
    assert ("avg_max_logit",) in (kept := query("SELECT score FROM thresholds"))
    assert 0 < len(lines) == len(before) - len(kept)
    for line in lines:
        cli(*shlex.split(line)[1:])
    assert query(HOW) == before


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
def test_each_is_set_again_as_it_was_and_one_whose_score_went_is_named(project, query, db):
    logits = [make_logits(3, 300, 3, 5, seed)[0] for seed in range(2)]
    run = project.import_logits("it's", id=logits[0], calibration=logits[1])
    run.rescore(custom_score={"gap": lambda logits: -logits.std(-1)})
    # videos of 7 frames, which a split keeps whole
    edit(
        db,
        "UPDATE _store.samples_data SET source = 'cam' || (sample // 7) || '/frame_' || "
        "sample % 7 || '.png' WHERE dataset_id = 1",
    )
    run.calibrate("ens_entropy", members=[1, 3], per_class=True, confidence=0.9)
    run.calibrate("msp", member=2, split=0.3, seed=4)
    before = query(HOW), query("SELECT class, rank, samples FROM class_thresholds ORDER BY 1")
    run.calibrate("avg_gap")
    with pytest.warns(ResultWarning) as caught:
        run.rescore(temperature=2, drop_score="gap")
    said = "\n".join(str(each.message) for each in caught)
    assert "no longer has avg_gap" in said
    assert not query(HOW)
    for line in printed(said, "project["):
        eval(line)
    assert query(HOW) == before[0]
    assert query("SELECT class, rank, samples FROM class_thresholds ORDER BY 1") == before[1]


def test_importing_other_scores_gives_the_command_too(cli, query, tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 100))
    importing = ["import-scores", "r", "--id", tmp_path / "id.npy", "--higher", "ood"]
    np.save(tmp_path / "id.npy", values[0])
    cli(*importing)
    cli("calibrate", "r", "--score", "value", "--split", 70)
    before = query(HOW)
    np.save(tmp_path / "id.npy", values[1])
    [line] = printed(cli(*importing, "--overwrite").err, "ood-pipeline calibrate")
    cli(*shlex.split(line)[1:])
    assert query(HOW) == before
