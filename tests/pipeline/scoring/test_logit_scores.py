import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.scores import logit_scores
from pipeline.scores.ensemble_scores import ensemble_scores
from pipeline.scoring.member_scores import prepared
from store.records import Member


def ours(logits):
    z = prepared(torch.as_tensor(logits), 1.0)
    names = ("msp", "entropy", "energy", "max_logit", "gen")
    found = {name: getattr(logit_scores, name)(z) for name in names}
    return found | {"undef_logit": logit_scores.undef_logit(z, Member(1))}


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
    return singles, ensemble_scores(p.mean(0), singles["entropy"], singles["undef_logit"])


def test_members_that_disagree_completely():
    singles, found = joint([[[0.0, -math.inf]], [[-math.inf, 0.0]]])
    assert singles["entropy"].abs().max() == 0
    assert found["ens_entropy"].item() == pytest.approx(math.log(2))
    assert found["mutual_information"].item() == pytest.approx(math.log(2))


def test_identical_members_have_no_mutual_information_and_one_member_has_none_at_all():
    logits = torch.randn(1, 500, 7, generator=torch.Generator().manual_seed(0)) * 5
    singles, found = joint(logits.repeat(3, 1, 1))
    assert 0 <= found["mutual_information"].min() <= found["mutual_information"].max() < 1e-14
    torch.testing.assert_close(found["ens_undef_logit"], singles["undef_logit"][0])
    assert "mutual_information" not in joint(logits)[1]


def test_ens_undef_logit_is_the_log_odds_of_the_mean_probability():
    singles, found = joint(torch.randn(4, 50, 5, generator=torch.Generator().manual_seed(0)) * 4)
    torch.testing.assert_close(
        found["ens_undef_logit"], singles["undef_logit"].sigmoid().mean(0).logit()
    )
