"""The Kolmogorov-Smirnov test, against SciPy."""

import numpy as np
import pytest
from scipy.stats import ks_2samp, kstwobign

from store.stats.two_sample import ks_test


@pytest.mark.parametrize("seed", range(30))
def test_small_samples_get_the_exact_p_value(seed):
    rng = np.random.default_rng(seed)
    m, n = rng.integers(1, 150, 2)
    # Rounding makes ties.
    one, other = rng.normal(size=m).round(seed % 3), rng.normal(seed % 4 / 2, size=n).round(2)
    expected = ks_2samp(one, other, method="exact")
    assert ks_test(one, other) == pytest.approx((expected.statistic, expected.pvalue), 1e-6, 0)


@pytest.mark.parametrize("shift", [0, 0.05, 0.3])
def test_large_samples_get_the_limiting_distribution(shift):
    rng = np.random.default_rng(0)
    one, other = rng.normal(size=3000), rng.normal(shift, size=2000)
    expected = kstwobign.sf(ks_2samp(one, other).statistic * 1200**0.5)
    assert ks_test(one, other).p_value == pytest.approx(expected, 1e-6, 0)
    assert ks_test(one, one).p_value == pytest.approx(1, 1e-4)
