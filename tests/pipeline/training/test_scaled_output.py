import json

import pytest
import torch

from tests.samples import NETS

BRIEF = ["--members", 1, "--epochs", 1]
STILL = [*BRIEF, "--learning-rate", 1e-12, "--temperature", 0]
COSINE = NETS.replace(
    "self.fc(self.features(x))",
    "9 * nn.functional.normalize(self.features(x)) @ nn.functional.normalize(self.fc.weight).T",
)


@pytest.fixture
def config(query):
    return lambda run: json.loads(query("SELECT config FROM runs WHERE run = ?", run)[0][0])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (True, 0.1, 1, 0.1)),
        (["--learning-rate", 0.2], (True, 0.2, 1, 0.1)),
        (["--temperature", 0.5], (True, 0.1, 0.5, 0.1)),
        (["--no-scaled-output"], (False, 0.5, 0.1, 0.9)),
    ],
)
def test_it_is_the_default_whatever_else_is_set(train, config, flags, expected):
    said = train("run", *BRIEF, *flags, method="bayes-oe").err
    names = ("scaled_output", "learning_rate", "temperature", "friction")
    assert tuple(config("run")[name] for name in names) == expected
    assert ("the scaled form" if expected[0] else "the unscaled form") in said


def test_stored_members_give_z_and_warm_starts_give_u(train, weights):
    train("plain", *BRIEF)
    train("child", *STILL, "--init", "plain", "--scaled-output", method="bayes-oe")
    train("grandchild", *STILL, "--init", "child", "--scaled-output", method="bayes-oe")
    train("unscaled", *STILL, "--init", "plain", "--no-scaled-output", method="bayes-oe")
    [plain] = weights("plain")
    for run, factor in [("child", 0.1), ("grandchild", 0.1), ("unscaled", 1)]:
        [found] = weights(run)
        torch.testing.assert_close(found["fc.weight"], plain["fc.weight"] * factor)
        torch.testing.assert_close(found["fc.bias"], plain["fc.bias"] * factor)
        torch.testing.assert_close(found["hidden.weight"], plain["hidden.weight"])


def test_a_head_that_cannot_be_divided_is_refused_or_trained_unscaled(train, config, tmp_path):
    (tmp_path / "own.py").write_text(COSINE)
    flags = [*BRIEF, "--arch", f"{tmp_path}/own.py:Tiny"]
    refused = train("run", *flags, "--scaled-output", method="bayes-oe", code=2)
    assert "Use --no-scaled-output" in refused.err
    assert "trained unscaled" in train("run", *flags, method="bayes-oe").err
    assert (config("run")["scaled_output"], config("run")["temperature"]) == (False, 0.1)


def test_an_unscaled_run_grows_so(train, cli, config):
    train("run", "--members", 1, "--no-scaled-output", method="bayes-oe")
    cli("train", "run", "--members", 2, "--chains", 2)
    assert (config("run")["scaled_output"], config("run")["seeds"]) == (False, [1, 2])
    assert "trained with --no-scaled-output" in cli("train", "run", "--scaled-output", code=2).err
    train("run", *BRIEF, "--overwrite", method="bayes-oe")
    assert config("run")["scaled_output"]
