import numpy as np
from scipy import stats

from tests import real
from tests.stored import values


def test_every_shared_score_ranks_samples_as_pytorch_ood_does(real_data, cli, project, tmp_path):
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
    found, run = {}, project["run"]
    for name, expected in theirs.items():
        rows = unclipped if name in ("entropy", "gen") else slice(None)
        found[name] = stats.spearmanr(values(run, "id", name, 1)[rows], expected[rows])[0]
    of_members = run.score_info(level="member").query("left_out.isna()")["score"]
    assert set(found) == set(of_members) - {"undef_logit", "fused"}
    assert {name: value for name, value in found.items() if value < 0.999} == {}
