import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tiltlab.analysis.bands import Curve, SeedMean, holm
from tiltlab.stats import Bootstrap, Estimate


def curve_of(values, counted=None):
    """`values` is (items, checkpoints)."""
    changes = [Estimate(samples, len(values)) for samples in Bootstrap(range(len(values))).mean(values).T]
    return Curve(changes, np.ones(len(changes), bool) if counted is None else np.array(counted))


def test_one_checkpoint_is_a_paired_t_test():
    values = np.random.default_rng(0).normal(0.4, 1, 25)
    test, curve = stats.ttest_1samp(values, 0), curve_of(values[:, None])
    low, high = test.confidence_interval()
    assert curve.half_width()[0] == pytest.approx((high - low) / 2, rel=0.06)
    assert np.log(curve.p()[0]) == pytest.approx(np.log(test.pvalue), rel=0.1)


@pytest.mark.parametrize(("memory", "slack"), [(0, 1.01), (0.9, 1.03), (0.99, 1.08)])
def test_band_is_just_wider_than_the_brute_force_largest_t(memory, slack):
    rng = np.random.default_rng(0)
    correlation = memory ** np.abs(np.subtract.outer(np.arange(20), np.arange(20)))
    largest = np.abs(rng.multivariate_normal(np.zeros(20), correlation, 100_000)).max(axis=1)
    curve = curve_of(rng.multivariate_normal(np.zeros(20), correlation, 1000))
    assert 0.995 < (curve.half_width() / curve.error)[0] / np.quantile(largest, 0.95) < slack


def test_repeated_and_invalid_checkpoints_do_not_widen_the_band():
    values = np.random.default_rng(0).normal(size=(30, 3))
    alone = curve_of(values[:, :1]).half_width()[0]
    assert curve_of(values[:, [0, 0, 0]]).half_width()[0] == pytest.approx(alone)
    assert curve_of(values, [True, False, False]).half_width()[0] == pytest.approx(alone)
    assert curve_of(values).half_width()[0] > 1.15 * alone


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(4, 30))
def test_band_touches_zero_at_the_p_value(seed, checkpoints, items):
    curve = curve_of(np.random.default_rng(seed).normal(0.7, 1, (items, checkpoints)).cumsum(axis=1))
    for index, p in enumerate(curve.p()):
        if p < 1:
            assert curve.half_width(p)[index] == pytest.approx(abs(curve.value[index]), rel=1e-4)


def test_no_spread_means_certainty():
    assert curve_of(np.tile([0.0, 1.0], (10, 1))).p() == pytest.approx([1, 0], abs=1e-12)


def test_seeds_without_item_noise_give_a_t_test_over_seeds():
    values = [4.0, 6.5, 9.0]
    mean = SeedMean([Estimate(np.full(100, value), 30) for value in values])
    test = stats.ttest_1samp(values, 0)
    assert (mean.value - mean.half_width(), mean.value + mean.half_width()) == pytest.approx(
        test.confidence_interval()
    )
    assert mean.p() == pytest.approx(test.pvalue)


def test_seeds_that_agree_keep_the_uncertainty_of_their_items():
    one = Estimate(Bootstrap(range(20)).mean(np.random.default_rng(0).normal(size=20)), 20)
    assert SeedMean([one] * 3).half_width() == pytest.approx(one.interval[1] - one.value)


@given(st.lists(st.floats(0, 1), max_size=8), st.floats(0.001, 0.999))
def test_holm_rejects_what_the_step_down_procedure_does(p, alpha):
    rejected = 0
    while rejected < len(p) and sorted(p)[rejected] * (len(p) - rejected) < alpha:
        rejected += 1
    assert sorted(np.array(p)[holm(p) < alpha]) == sorted(p)[:rejected]
