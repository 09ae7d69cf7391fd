import json
import re
import shutil

import pytest
import torch

from pipeline.scores.curation import undefined_log_odds
from pipeline.training.optimisers import Schedule
from pipeline.training.settings import PRESETS
from tests.samples import NETS, write_noise, write_npz


def same(one, other):
    return len(one) == len(other) and all(
        a.keys() == b.keys() and all(a[name].equal(b[name]) for name in a)
        for a, b in zip(one, other, strict=True)
    )


def epochs_in(result):
    """The numbers of the epochs that a command says it trained."""
    return [int(number) for number in re.findall(r"epoch (\d+)/", result.err)]


@pytest.mark.parametrize("method", ["ensemble", "oe", "bnn", "bayes-oe"])
def test_every_method_learns_and_resumes_to_the_same_weights(
    train, cli, weights, query, interrupted, tmp_path, method
):
    flags = ["--members", 2, "--dropout", 0.2]
    flags += [] if method == "bayes-oe" else ["--learning-rate", 0.05]
    flags += ["--noise-epochs", 4] if method in ("bnn", "bayes-oe") else []
    whole = train("whole", *flags, method=method)
    with interrupted("epoch 2/"):
        broken = train("broken", *flags, method=method, code=130)
    assert query("SELECT run FROM runs") == [("whole",)]
    resumed = train("broken", *flags, method=method)
    assert "resumes after epoch 2" in resumed.err
    assert epochs_in(broken) + epochs_in(resumed) == epochs_in(whole)
    assert same(weights("whole"), weights("broken"))
    assert not same(weights("whole")[:1], weights("whole")[1:])
    curves = "SELECT chain, epoch, loss, accuracy, undef_bias FROM training WHERE run = ?"
    assert sorted(query(curves, "whole")) == sorted(query(curves, "broken"))

    cli("score", "whole", "--id", write_npz(tmp_path / "test.npz", seed=1), "--no-fit")
    assert query("SELECT error FROM classification WHERE member IS NULL")[0][0] < 0.1


@pytest.mark.slow
def test_more_members_train_and_score_only_the_new_ones(train, cli, weights, query, tmp_path):
    train("grown", "--members", 2)
    test, noise = write_npz(tmp_path / "test.npz", seed=1), write_noise(tmp_path / "noise.npy")
    cli("score", "grown", "--id", test, "--ood", noise)
    assert epochs_in(cli("train", "grown", "--members", 3)) == [1, 2, 3, 4]
    assert "first 2 of 3 members" in cli("report", "grown").out
    cli("score", "grown")
    train("direct", "--members", 3)
    cli("score", "direct", "--id", test, "--ood", noise)
    assert same(weights("grown"), weights("direct"))
    scores = "SELECT dataset, score, member, sample, value FROM scores WHERE run = ? ORDER BY ALL"
    assert query(scores, "grown") == query(scores, "direct")


def test_other_settings_need_overwrite(train, db, query):
    train("run", "--members", 2)
    before = db.read_bytes()
    assert "already has" in train("run", "--members", 2).err
    assert "epochs = 4" in train("run", "--epochs", 1, code=2).err
    assert "--overwrite" in train("run", "--members", 1, code=2).err
    assert db.read_bytes() == before
    train("run", "--members", 1, "--epochs", 1, "--overwrite")
    assert query("SELECT count(*) FROM training") == [(1,)]
    assert len(list(db.parent.rglob("*.safetensors"))) == 1


def test_a_run_without_its_weights_is_not_grown(train, db, weights):
    train("run", "--members", 1)
    shutil.rmtree(f"{db}.files")
    assert "weights or its code are missing" in train("run", "--members", 2, code=2).err
    train("run", "--members", 1, "--overwrite")
    assert len(weights("run")) == 1


def test_a_pretrained_network_keeps_its_batch_statistics(train, tmp_path, weights):
    """Old checkpoints have statistics, but no count of the steps that made them."""
    made = "\ndef made():\n    net = Tiny()\n    net.bn.running_var.fill_(0.01)\n    return net\n"
    (tmp_path / "own.py").write_text(NETS + made)
    train("run", "--arch", f"{tmp_path}/own.py:made", "--members", 1, "--epochs", 1)
    [saved] = weights("run")
    assert saved["bn.running_var"].min() >= 0.01 * 0.9**3


def test_flags_override_the_config_and_all_is_stored(cli, tmp_path, query):
    write_npz(tmp_path / "train.npz")
    text = 'data = "train.npz"\r\nepochs = 9\r\nlearning-rate = 0.02\r\nmembers = 2\r\nseed = 3\r\n'
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig")
    cli("train", "run", "--config", tmp_path / "c.toml", "--epochs", 1)
    config = json.loads(query("SELECT config FROM runs")[0][0])
    expected = {"epochs": 1, "learning_rate": 0.02, "seeds": [3001, 3002], "size": 16}
    assert config.items() >= expected.items()
    assert config["versions"]["torch"] == torch.__version__.split("+")[0]


def test_fine_tuning_starts_from_each_member_and_c_is_learned_and_used(
    train, cli, project, weights, query, tmp_path
):
    train("plain", "--members", 2)
    train("tuned", "--members", 2, "--init", "plain", "--learning-rate", 1e-9, method="oe")
    for before, after in zip(weights("plain"), weights("tuned"), strict=True):
        torch.testing.assert_close(before["fc.weight"], after["fc.weight"])
    train("bayes", "--init", "plain", "--undef-bias", -3, "--members", 2, method="bayes-oe")
    biases = [c for (c,) in query("SELECT undef_bias FROM members WHERE run = 'bayes'")]
    assert len({-3, *biases}) == 3
    cli("score", "bayes", "--id", write_npz(tmp_path / "test.npz", seed=1), "--no-fit")
    logits = torch.tensor(project["bayes"].logits("id")).double()
    at_zero = undefined_log_odds(logits, 10, 0.0)
    found = query("SELECT value FROM scores WHERE score = 'undef_logit' ORDER BY member, sample")
    expected = torch.tensor(biases)[:, None] + at_zero
    assert [value for (value,) in found] == pytest.approx(expected.flatten().tolist(), abs=1e-3)


def test_a_diverged_chain_keeps_its_finished_samples(train, query, monkeypatch):
    rate = Schedule.learning_rate
    monkeypatch.setattr(Schedule, "learning_rate", lambda s, e, t: 1e30 if e > 2 else rate(s, e, t))
    error = train("run", "--members", 2, "--cycles", 2, method="bnn", code=2).err
    assert "diverged in epoch 3" in error
    assert query("SELECT member, epoch FROM members") == [(1, 2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "oe"], "Give --outliers"),
        (["--method", "bayes-oe"], "Give --outliers"),
        (["--method", "bnn", "--members", 50], "at most 4 samples"),
        (["--method", "bayesoe"], "Did you mean 'bayes-oe'"),
        (["--arch", "resnet5O"], "Did you mean 'resnet50'"),
        (["--arch", "wrn-11-2"], "10, 16, 22"),
        (["--preset", "paper1"], "paper1-resnet50"),
        (["--epochs", 0], "'epochs' cannot be 0"),
        (["--mean", "0.5,0.5"], "R,G,B"),
        (["--mean", "125.3,123,113.9"], "Divide yours by 255"),
        (["--data", "gaussian"], "no labels"),
        (["--data", "nowhere.npz"], "no file or folder"),
        (["--init", "none"], "no store"),
        (["--device", "gpu"], "Unknown device"),
    ],
)
def test_mistakes_exit_2_and_change_nothing(train, tmp_path, flags, message):
    assert message in train("run", *flags, code=2).err
    assert not list(tmp_path.glob("ood.duckdb*"))


def test_a_users_network_that_flattens_with_view_trains(train, tmp_path, query):
    code = NETS.replace(".mean((2, 3))", ".view(len(x), -1, 12).mean(1)")
    (tmp_path / "own.py").write_text(code)
    train("run", "--arch", f"{tmp_path}/own.py:Tiny", "--members", 1)
    assert query("SELECT parameters FROM members") == [(3 * 12 * 9 + 12 + 24 + 39,)]


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.toml")))
@pytest.mark.slow
def test_each_full_scale_preset_takes_real_steps_and_is_scored(cli, tmp_path, query, preset):
    data, noise = write_npz(tmp_path / "d.npz", 4, size=32), write_noise(tmp_path / "o.npy", 4)
    flags = ["--preset", preset, "--data", data, "--members", 1, "--epochs", 1, "--batch-size", 2]
    flags += ["--outliers", noise, "--outlier-batch-size", 2] if "oe-" in preset else []
    if "bnn" in preset or "bayes" in preset:
        flags += ["--cycles", 1, "--samples-per-cycle", 1, "--noise-epochs", 1]
    cli("train", "run", *flags)
    test = write_npz(tmp_path / "test.npz", 4, seed=1, size=32)
    cli("score", "run", "--id", test, "--ood", "gaussian::count=2", "--no-fit")
    parameters = 23_514_179 if "resnet50" in preset else 2_243_546 - 7 * 129
    assert query("SELECT parameters FROM members") == [(parameters,)]
    assert query("SELECT count(*) FROM metrics WHERE score = 'ens_entropy'") == [(1,)]
