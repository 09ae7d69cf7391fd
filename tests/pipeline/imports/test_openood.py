"""OpenOOD's scores/NAME.npz."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from tests.pipeline.imports.score_files import auroc, make_scores, stored

LABELS = np.arange(40) % 4


def write(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    confs = {name: -values.astype("f4") for name, values in make_scores(seed).items()}
    for name, conf in confs.items():
        label = LABELS if name == "id" else np.full(len(conf), -1)
        pred = np.r_[np.full(4, 3), np.arange(4, len(conf)) % 4]
        np.savez(folder / name.replace("id", "cifar10"), pred=pred, conf=conf, label=label)
    return confs


def test_a_folder_is_imported_with_the_sign_flipped(cli, query, tmp_path):
    confs = write(tmp_path / "out" / "scores")
    (tmp_path / "out" / "ood.csv").write_text("dataset,AUROC\nsvhn,90.1\n")
    assert "id: cifar10 (40); ood: svhn (30)" in cli("import-scores", "r", tmp_path / "out").err
    assert stored(query, "id", "conf") == (-confs["id"]).tolist()
    truth, both = np.arange(70) < 40, np.r_[confs["id"], confs["svhn"]]
    expected = auroc(-confs["id"], -confs["svhn"]), average_precision_score(truth, both)
    [found] = query("SELECT auroc, aupr_in FROM metrics WHERE dataset = 'svhn'")
    assert found == pytest.approx(expected)
    assert query("SELECT dataset, error FROM classification") == [("id", 3 / 40)]
    assert query("SELECT DISTINCT dataset FROM samples WHERE label IS NOT NULL") == [("id",)]
    assert query("SELECT method, members, classes FROM runs") == [("imported-scores", 1, 0)]


def test_seeds_become_members(cli, query, tmp_path):
    confs = [write(tmp_path / f"s{seed}", seed) for seed in range(2)]
    for seed in range(2):
        cli("import-scores", "r", tmp_path / f"s{seed}", "--score", "msp", "--member", f"s{seed}")
    mean = {name: -(confs[0][name].astype("f8") + confs[1][name]) / 2 for name in confs[0]}
    found = query("SELECT auroc FROM metrics WHERE dataset = 'svhn' AND score = 'avg_msp'")
    assert found == [(pytest.approx(auroc(mean["id"], mean["svhn"])),)]
    assert query("SELECT member FROM classification ORDER BY 1") == [(1,), (2,)]


def test_two_labelled_sets_need_their_roles(cli, query, db, tmp_path):
    folder = tmp_path / "scores"
    write(folder)
    np.savez(folder / "cinic10", pred=LABELS, conf=np.linspace(0, 1, 40), label=LABELS)
    assert "--id NAME" in cli("import-scores", "r", folder, code=2).err
    assert "'cinic10'" in cli("import-scores", "r", folder, "--id", "cifar10", code=2).err
    assert not db.exists()
    cli("import-scores", "r", folder, "--id", folder / "cifar10.npz", "--shift", "cinic10")
    assert query("SELECT role FROM datasets WHERE dataset = 'cinic10'") == [("shift",)]


def test_placeholder_predictions_give_no_error_rate(cli, query, tmp_path):
    np.savez(tmp_path / "a", pred=np.zeros(5), conf=np.arange(5.0), label=np.zeros(5))
    cli("import-scores", "r", tmp_path / "a.npz")
    assert query("SELECT dataset FROM datasets") == [("id",)]
    assert query("FROM classification") == query("FROM predictions") == []


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        ({"conf": [0.5, np.nan]}, [], "nan in 'conf' for sample 1"),
        ({"conf": [0.5, 0.6], "label": [1]}, [], "2 values in 'conf' and 1 in 'label'"),
        ({"conf": [0.5, 0.6], "label": [1, -1]}, [], "mixes 1 OOD"),
        ({"conf": [0.5, 0.6], "label": [-1, -1]}, ["--id", "a"], "marks 'a' as OOD"),
        ({"conf": [0.5, 0.6], "label": [0, 1]}, ["--higher", "ood"], "higher conf means ID"),
        ({"conf": np.ones((3, 2))}, [], "not one number a sample"),
        ({"logits": np.ones((3, 2))}, [], "import-logits"),
    ],
)
def test_bad_archives_are_named(cli, db, tmp_path, arrays, flags, message):
    np.savez(tmp_path / "a", **arrays)
    error = cli("import-scores", "r", tmp_path / "a.npz", *flags, code=2).err
    assert message in error
    assert "a.npz" in error
    assert not db.exists()
