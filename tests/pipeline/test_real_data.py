import csv

import numpy as np
import pytest
from scipy import stats

from pipeline.scores.registry import SCORES
from store.db.reader import Store
from tests import real


def test_the_published_errors_and_the_expected_metrics(real_data, cli, query):
    cli("register", "resnets", *real.register_flags(real_data))
    sets = [f"--ood={real_data}/{name}.npz" for name in ("cifar100-2k", "textures", "mnist-2k")]
    cli("score", "resnets", "--id", real_data / "cifar10-test.npz", *sets)
    errors = query("SELECT round(100 * error, 2) FROM classification ORDER BY member NULLS LAST")
    assert errors == [(8.27,), (7.37,), (6.90,), (6.61,), (5.46,)]
    names = ["auroc", "fpr95_id_pos", "fpr95_ood_pos", "aupr_in", "aupr_out"]
    rows = query(f"SELECT dataset, score, member, {', '.join(names)} FROM metrics")
    found = {(dataset, score, str(member or "")): rest for dataset, score, member, *rest in rows}
    with (real_data / "cifar10-resnets/expected-metrics.csv").open() as file:
        expected = list(csv.DictReader(file))
    assert len(expected) == 69
    for row in expected:
        auroc, *others = found[row["dataset"], row["score"], row["member"]]
        assert auroc == pytest.approx(float(row["auroc"]), abs=0.0005), row
        assert others == pytest.approx([float(row[name]) for name in names[1:]], abs=0.005), row


def test_every_shared_score_ranks_samples_as_pytorch_ood_does(real_data, cli, db, tmp_path):
    fit, labels = real.load(real_data, "cifar10-train-15k", 1000)
    images = np.concatenate(
        [real.load(real_data, n, 300)[0] for n in ("cifar10-test", "cifar100-2k")]
    )
    np.savez(tmp_path / "fit.npz", images=fit, labels=labels)
    np.save(tmp_path / "mixed.npy", images)
    cli("register", "run", *real.register_flags(real_data, ["resnet20"]))
    cli("score", "run", "--id", tmp_path / "mixed.npy", "--fit", tmp_path / "fit.npz")
    [network] = real.networks(real_data, ["resnet20"])
    theirs = real.peer_scores(network, images, fit, labels)
    # Its entropy and GEN raise probabilities to 1e-7, so they are ours only where none is below.
    unclipped = (network(real.normalised(images)).softmax(-1).amin(-1) > 1e-7).numpy()
    assert unclipped.sum() > 100
    found = {}
    with Store.open(db) as store:
        for name, values in theirs.items():
            rows = unclipped if name in ("entropy", "gen") else slice(None)
            found[name] = stats.spearmanr(store.scores("run", "id", name, 1)[rows], values[rows])[0]
    assert set(found) == {n for n, s in SCORES.items() if s.level == "member"} - {
        "undef_logit",
        "fused",
    }
    assert {name: value for name, value in found.items() if value < 0.999} == {}
