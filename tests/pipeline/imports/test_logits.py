import shutil

import numpy as np
import pytest
import torch
from scipy import special
from sklearn.metrics import top_k_accuracy_score

from tests.stored import values
from tests.synthetic import add_run, make_logits, reference_scores

LOGITS, LABELS = make_logits(3, 1100, 12, 3.0, 0)
OUTLIERS = make_logits(3, 50, 12, 1.0, 1)[0]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez_compressed("test.npz", logits=LOGITS, labels=LABELS)
    np.save("far.npy", OUTLIERS)


def test_imported_logits_give_the_reference_scores_and_later_imports_add(cli, project, query):
    cli("import-logits", "run", "--ood", "far.npy")
    cli("import-logits", "run", "--id", "test.npz")
    run = project["run"]
    for series, expected in reference_scores(LOGITS).items():
        np.testing.assert_allclose(values(run, "id", *series), expected, atol=1e-12)
    top5 = 1 - top_k_accuracy_score(LABELS, LOGITS[1], k=5)
    assert query("SELECT top5_error FROM classification WHERE member = 2") == [
        (pytest.approx(top5),)
    ]
    assert query("SELECT count(*) FROM metrics") == [(6 * 4 + 4,)]


def test_the_ablation_equals_importing_each_subset(cli, query):
    cli("import-logits", "all", "--id", "test.npz", "--ood", "far.npy")
    np.save("test.npy", LOGITS[[0, 2]])
    np.save("far.npy", OUTLIERS[[0, 2]])
    cli("import-logits", "two", "--id", "test.npy", "--ood", "far.npy")
    columns = "SELECT score, auroc, fpr95_id_pos, fpr95_ood_pos"
    ablation = query(f"{columns} FROM ablation WHERE run = 'all' AND members = [1, 3] ORDER BY 1")
    assert len(ablation) == 10
    assert ablation == query(
        f"{columns} FROM metrics WHERE run = 'two' AND member IS NULL ORDER BY 1"
    )


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", "<i4"])
def test_one_member_of_any_number_type(cli, query, dtype):
    np.save("one.npy", np.asfortranarray([[1000, 0, -1000], [50, 0, 0], [40, 0, 0]], dtype))
    cli("import-logits", "run", "--id", "one.npy")
    msp = query("SELECT value FROM scores WHERE score = 'ens_msp' ORDER BY sample")
    np.testing.assert_allclose(msp, 2 * np.exp([[-1000], [-50], [-40]]), rtol=1e-12)
    assert not query("FROM scores WHERE score = 'mutual_information'")


def spoiled(value):
    logits = LOGITS.copy()
    logits[1, 1050, 3] = value
    return {"logits": logits}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (spoiled(np.nan), "Member 2 has NaN logits for sample 1050"),
        (spoiled(np.inf), "Member 2 has infinite logits for sample 1050"),
        ({"logits": special.softmax(LOGITS, -1)}, "are probabilities"),
        ({"logits": special.log_softmax(LOGITS, -1)}, "are log-probabilities"),
        ({"logits": LOGITS[:2]}, "must agree"),
        ({"logits": LOGITS[0, 0]}, "shaped (12,)"),
        ({"logits": LOGITS.swapaxes(0, 1)}, "(members, samples, classes)"),
        ({"logits": LOGITS, "labels": LABELS[1:]}, "one label a sample"),
        ({"logits": LOGITS, "labels": LABELS + 1}, "the label 12"),
        ({"logits": OUTLIERS}, "the same images"),
        ({"outputs": LOGITS}, "only: outputs"),
    ],
)
def test_bad_logits_are_named_and_nothing_is_made(cli, tmp_path, arrays, message):
    np.savez("bad.npz", **arrays)
    assert message in cli("import-logits", "r", "--id", "bad.npz", "--ood", "far.npy", code=2).err
    assert not list(tmp_path.glob("ood.duckdb*"))


def test_probabilities_on_request_leave_out_energy(cli, query):
    np.save("p.npy", np.array([[[1.0, 0]], [[0, 1.0]]]))
    cli("import-logits", "run", "--id", "p.npy", "--probabilities")
    found = dict(query("SELECT score, value FROM scores WHERE member IS NULL"))
    assert "avg_energy" not in found
    parts = [found[name] for name in ("ens_entropy", "avg_entropy", "mutual_information")]
    assert parts == pytest.approx([np.log(2), 0, np.log(2)])


def test_nothing_is_replaced_without_overwrite(cli, db, query):
    add_run(db, "trained")
    cli("import-logits", "run", "--ood", "far.npy")
    before = db.read_bytes()
    np.save("far.npy", OUTLIERS[:, :20])
    assert "--overwrite" in cli("import-logits", "run", "--ood", "far.npy", code=2).err
    np.save("fewer.npy", OUTLIERS[:2])
    for run, role in (("trained", "--id"), ("run", "--ood")):
        assert "remove" in cli("import-logits", run, role, "fewer.npy", "--overwrite", code=2).err
    assert db.read_bytes() == before
    cli("import-logits", "run", "--ood", "far.npy", "--overwrite")
    assert query("SELECT samples FROM datasets WHERE run = 'run'") == [(20,)]


@pytest.mark.parametrize(
    "made",
    [
        lambda z: torch.tensor(z).bfloat16().log_softmax(-1).float().numpy(),
        lambda z: special.softmax(z, -1).round(2),
        lambda z: (100 * special.softmax(z, -1)).round(1),
    ],
    ids=["bfloat16 logs", "two decimals", "percent"],
)
def test_coarse_probabilities_are_not_taken_for_logits(cli, query, made):
    np.save("coarse.npy", made(OUTLIERS))
    assert "not logits" in cli("import-logits", "run", "--id", "coarse.npy", code=2).err
    cli("import-logits", "run", "--id", "coarse.npy", "--probabilities")
    found = query("SELECT value FROM scores WHERE score = 'msp' AND member = 1 ORDER BY sample")
    expected = 1 - special.softmax(OUTLIERS[0], -1).max(-1)
    assert np.ravel(found) == pytest.approx(expected, abs=0.02)


def test_a_database_without_its_folder_takes_no_half_results(cli, db, query):
    cli("import-logits", "run", "--id", "test.npz")
    shutil.rmtree(f"{db}.files")
    assert "Import them again" in cli("import-logits", "run", "--ood", "far.npy", code=2).err
    cli("import-logits", "run", "--id", "test.npz", "--ood", "far.npy")
    assert query("SELECT count(*) FROM ablation WHERE score = 'ens_entropy'") == [(7,)]
