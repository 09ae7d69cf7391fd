import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.scores.registry import SCORES
from pipeline.scores.scorer import EnsembleScorer, OutputScorer, prepared
from pipeline.scores.settings import ScoreSettings
from store.records import Member

SETTINGS = ScoreSettings.newest()


def ours(logits):
    batch = OutputScorer(SETTINGS, Member(1)).batch(torch.as_tensor(logits), None)
    names = ("msp", "entropy", "energy", "max_logit", "gen", "undef_logit")
    return {name: batch(SCORES[name]) for name in names}


@mpmath.workdps(120)
def exact(row):
    total = mpmath.fsum(mpmath.exp(z) for z in row)
    p = sorted((mpmath.exp(z) / total for z in row), reverse=True)
    agreement = mpmath.fsum(each**10 for each in p)
    return {
        "msp": 1 - p[0],
        "entropy": -mpmath.fsum(each * mpmath.log(each) for each in p),
        "energy": -mpmath.log(total),
        "max_logit": -max(row),
        "gen": mpmath.fsum((each * (1 - each)) ** mpmath.mpf("0.1") for each in p[:100]),
        "undef_logit": mpmath.log((1 - agreement) / agreement),
    }


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from([2, 3, 10, 130]), st.sampled_from([0, 0.1, 3, 30]), st.integers(0, 999))
def test_scores_equal_high_precision_arithmetic(classes, spread, seed):
    row = np.random.default_rng(seed).normal(0, spread, classes)
    found = ours(row[None])
    for name, value in exact(row.tolist()).items():
        assert found[name].item() == pytest.approx(float(value), rel=1e-9, abs=0), name


@pytest.mark.parametrize("classes", [2, 100, 1000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_confident_logits_give_finite_scores_in_order(classes, dtype):
    logits = torch.zeros(5, classes, dtype=dtype)
    logits[:, 0] = torch.tensor([1000, 50, 40, 5, 0])
    logits[0, -1] = -1000
    for name, values in ours(logits).items():
        assert values.isfinite().all(), name
        assert (values.diff() > 0).all(), name


def test_a_masked_class_counts_as_absent():
    masked, short = ours([[1.0, -math.inf, 3.0]]), ours([[1.0, 3.0]])
    for name, values in short.items():
        torch.testing.assert_close(masked[name], values)
    assert all(values.isfinite().all() for values in ours([[2.0, -math.inf]]).values())


def joint(logits):
    singles = ours(logits)
    p = prepared(torch.as_tensor(logits), 1.0).softmax(-1)
    scorer = EnsembleScorer(SETTINGS, {"mean_probabilities": p.mean(0)}, singles)
    names = ("ens_msp", "ens_entropy", "mutual_information", "ens_undef_logit")
    return singles, {name: scorer(SCORES[name]) for name in names}


def test_members_that_disagree_completely():
    singles, found = joint([[[0.0, -math.inf]], [[-math.inf, 0.0]]])
    assert singles["entropy"].abs().max() == 0
    assert found["ens_entropy"].item() == pytest.approx(math.log(2))
    assert found["mutual_information"].item() == pytest.approx(math.log(2))


def test_identical_members_have_no_mutual_information():
    logits = torch.randn(1, 500, 7, generator=torch.Generator().manual_seed(0)) * 5
    singles, found = joint(logits.repeat(3, 1, 1))
    assert 0 <= found["mutual_information"].min() <= found["mutual_information"].max() < 1e-14
    torch.testing.assert_close(found["ens_undef_logit"], singles["undef_logit"][0])


def test_ens_undef_logit_is_the_log_odds_of_the_mean_probability():
    singles, found = joint(torch.randn(4, 50, 5, generator=torch.Generator().manual_seed(0)) * 4)
    torch.testing.assert_close(
        found["ens_undef_logit"], singles["undef_logit"].sigmoid().mean(0).logit()
    )
