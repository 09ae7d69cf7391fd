"""The scores that a run has only on request."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from pipeline import UserError
from pipeline.scores import registry
from pipeline.scores.adascale import FitShifts, activation_shift, adascale
from pipeline.scores.declaration import InapplicableError
from pipeline.scores.fit import Head
from pipeline.scores.odin import input_gradient
from pipeline.scores.scorer import FeatureScorer
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.perturbation import Perturber
from tests import peers, real
from tests.samples import as_input, make_images, tiny_network
from tests.stored import values

OWN_TESTS = {"few_shot", "patch_knn", "patch_fused"}
OPTIONAL_SCORES = {n: each for n, each in registry.OPTIONAL_SCORES.items() if n not in OWN_TESTS}
FROM_FEATURES = [name for name, score in OPTIONAL_SCORES.items() if not score.perturbations]

needs_peers = pytest.mark.skipif(
    "OOD_TEST_PEERS" not in os.environ, reason="OOD_TEST_PEERS is not set"
)


def test_each_equals_its_oracle_and_averages_over_members(every_score, full_run):
    folder, networks = every_score
    fit, labels = make_images(150, seed=3)
    images = as_input(np.load(folder / "near.npy"))
    theirs = [
        peers.optional_scores(each, each.fc, images, as_input(fit), labels, [0.25] * 3)
        for each in networks
    ]
    assert set(theirs[0]) == set(OPTIONAL_SCORES)
    for name in OPTIONAL_SCORES:
        expected = np.stack([each[name] for each in theirs])
        tolerance = {"rtol": 0, "atol": 1e-3 * expected.std(), "err_msg": name}
        np.testing.assert_allclose(values(full_run, "near", name, 2), expected[1], **tolerance)
        np.testing.assert_allclose(
            values(full_run, "near", f"avg_{name}"), expected.mean(0), **tolerance
        )


@needs_peers
def test_each_ranks_as_its_oracle_on_the_real_networks(real_data, cli, project, tmp_path):
    fit, labels = real.load(real_data, "cifar10-train-15k", 100)
    images = np.concatenate(
        [real.load(real_data, name, 100)[0] for name in ("cifar10-test", "cifar100-2k")]
    )
    cli("register", "run", *real.register_flags(real_data))
    run = project["run"].score(id=images, fit=(fit, labels), with_="all")
    found = {name: [] for name in OPTIONAL_SCORES}
    for member, network in enumerate(real.networks(real_data), start=1):
        inputs = map(real.normalised, (images, fit))
        theirs = peers.optional_scores(network, network.linear, *inputs, labels, real.STD)
        for name, expected in theirs.items():
            found[name].append(stats.spearmanr(values(run, "id", name, member), expected)[0])
    print({name: f"{min(each):.5f}" for name, each in found.items()})
    # AdaSCALE jumps where rounding moves a gradient's rank, so it is held to its equation below.
    assert min(found.pop("adascale")) > 0.99
    assert {name: each for name, each in found.items() if min(each) < 0.999} == {}


@needs_peers
@torch.no_grad()
def test_adascale_equals_its_equation_on_the_real_networks_in_float64(real_data):
    images, fit = (
        real.normalised(real.load(real_data, name, 50)[0]).double()
        for name in ("cifar100-2k", "cifar10-train-15k")
    )
    for network in real.networks(real_data):
        forward = partial(peers.outputs, network.double(), network.linear)
        shift, usual = (activation_shift(images=x, network=forward) for x in (images, fit))
        head = Head(network.linear.weight, network.linear.bias)
        ours = adascale.function(forward(images)[1], head, shift, FitShifts(usual), 75, 85)
        np.testing.assert_allclose(ours, peers.adascale(network, network.linear, images, fit), 1e-9)


def test_they_come_and_go_without_touching_the_rest(every_score, full_run, cli, monkeypatch):
    before = {name: values(full_run, "far", f"avg_{name}") for name in OPTIONAL_SCORES}
    threshold = full_run.calibrate("avg_knn").threshold
    full_run.rescore(drop_score=list(OPTIONAL_SCORES))
    assert not set(full_run.metrics()["score"]) & set(OPTIONAL_SCORES)
    assert "Add --with ash" in cli("rescore", "run", "--ash-percentile", 80, code=2).err
    assert "Did you mean 'odin'" in cli("score", "run", "--with", "odn", code=2).err
    for flags in (["--with", "odin"], ["--with", "adascale"], ["--odin-epsilon", 0.01]):
        assert "a pass through the network" in cli("rescore", "run", *flags, code=2).err
    assert "score run --with odin --with adascale" in cli("rescore", "run", "--with", "all").err
    assert set(full_run.metrics()["score"]) & set(OPTIONAL_SCORES) == set(FROM_FEATURES)

    # Only what is damaged is computed again, though the job is about another dataset.
    [path, *_] = sorted(full_run._files.root.glob("runs/*/data/*/*/*.perturbed_msp-*.npy"))
    path.write_bytes(path.read_bytes()[:-9])
    calls, compute = [], Perturber.values
    monkeypatch.setattr(Perturber, "values", lambda *a: calls.append(a[1].name) or compute(*a))
    full_run.score(ood=every_score[0] / "far.npy", with_=["odin", "adascale"], batch_size=7)
    assert calls == ["perturbed_msp"]
    for name, expected in before.items():
        np.testing.assert_allclose(values(full_run, "far", f"avg_{name}"), expected, 1e-7)
    assert full_run.thresholds()["threshold"].tolist() == [threshold]


def test_a_custom_score_keeps_its_name(full_run, cli, tmp_path):
    (tmp_path / "mine.py").write_text("def odin(logits):\n    return -logits.amax(-1)\n")
    given = cli("rescore", "run", "--custom-score", f"{tmp_path}/mine.py:odin")
    for done in (given, cli("score", "run", "--with", "all")):
        assert "'odin' is also a built-in score's name" in done.err
    own, expected = (values(full_run, "far", name) for name in ("avg_odin", "avg_max_logit"))
    np.testing.assert_array_equal(own, expected)
    assert full_run.score_info(score="odin")["label"].tolist() == ["odin (custom)"]


def test_export_says_why_not_and_writes_nothing(full_run, tmp_path):
    full_run.calibrate("avg_odin", members=[2])
    with pytest.raises(UserError, match="cannot be exported: it takes a gradient"):
        full_run.export(tmp_path / "bundle", "avg_odin", members=[2])
    assert not (tmp_path / "bundle").exists()


def scorer(labels, **settings):
    generator = torch.Generator().manual_seed(0)
    features, weight = (torch.rand(rows, 12, generator=generator) for rows in (30, 3))
    # The bias centres the logits, so that every class is predicted.
    head = Head(weight - 0.5, -(weight - 0.5) @ features.mean(0))
    labels = head(features).argmax(-1) if labels == "right" else labels
    settings = ScoreSettings.newest(**settings, versions=dict.fromkeys(OPTIONAL_SCORES))
    return FeatureScorer(features, labels, head, settings)


def test_the_others_trace_for_any_batch_size_and_take_any_features():
    fitted = scorer("right")

    class Scores(nn.Module):
        def forward(self, features):
            batch = fitted.batch(fitted.head(features), features)
            return [batch(OPTIONAL_SCORES[name]) for name in FROM_FEATURES]

    features = torch.randn(7, 12, generator=torch.Generator().manual_seed(1)).double()
    features[0], features[1] = 0, -features[1].abs()
    expected = Scores()(features)
    shapes = {"features": {0: torch.export.Dim("batch", min=1)}}
    program = torch.export.export(Scores(), (features[:3],), dynamic_shapes=shapes).module()
    assert all(each.isfinite().all() for each in expected)
    torch.testing.assert_close(program(features), expected)


@pytest.mark.parametrize(
    ("name", "labels", "settings", "reason"),
    [
        ("she", None, {}, "need class labels"),
        ("she", torch.zeros(30), {}, "has none"),
        ("nnguide", None, {"nnguide_k": 31}, "above the 30"),
        ("odin", None, {}, "needs the images"),
    ],
)
def test_a_score_that_does_not_apply_says_why(name, labels, settings, reason):
    with pytest.raises(InapplicableError, match=reason):
        scorer(labels, **settings)(name, torch.ones(2, 12))


def test_a_network_without_gradients_is_refused():
    with pytest.raises(InapplicableError, match="No gradient"):
        input_gradient(lambda x: (x.detach(), x), torch.ones(2, 3), lambda z: z.amax(-1))


class Kinked(nn.Module):
    """Its output is its input, and its gradient is NaN."""

    def forward(self, images):
        return images + (0 * images).sqrt()


@pytest.mark.parametrize("score", ["odin", "adascale"])
def test_a_gradient_that_is_not_finite_is_refused(project, score):
    network = nn.Sequential(Kinked(), tiny_network(0))
    run = project.register("run", network, size=16, mean=0.5, std=0.25)
    with pytest.raises(UserError, match=f"'{score}' takes gradients.*gradient is not finite"):
        run.score(id=make_images(4)[0], fit=make_images(12, seed=1), with_=score)
