"""Tests of the generalised Pareto tail fit against closed forms."""

import math

import numpy as np
import pytest
from scipy import stats

from samplecx.stats.tails import TailFit


def build_symmetric_sample(distribution, size=50_000):
    """Return a sample with mean 0 whose distances from the mean are evenly spaced quantiles of `distribution`."""
    distances = distribution.ppf((np.arange(size) + 0.5) / size)
    return np.r_[distances, -distances][:, None]


@pytest.mark.parametrize("shape", [-0.5, 0.0, 0.15])
def test_tail_fit_recovers_generalised_pareto_parameters(shape):
    distribution = stats.genpareto(shape, scale=3.0)
    fit = TailFit.from_sample(build_symmetric_sample(distribution))
    assert fit.warning is None
    assert fit.shape == pytest.approx(shape, abs=0.02)
    assert fit.scale == pytest.approx(3.0 + shape * fit.threshold, rel=0.02)
    assert fit.exceedance_rate == pytest.approx(distribution.sf(fit.threshold), rel=0.01)
    assert fit.compute_exceedance_probability(distribution.isf(1e-4)) == pytest.approx(1e-4, rel=0.15)


@pytest.mark.parametrize("shape", [-0.5, 0.0, 0.3])
@pytest.mark.parametrize("distance", [2.5, 7.0, 50.0])
def test_exceedance_probability_matches_survival_function(shape, distance):
    fit = TailFit(None, threshold=2.0, exceedance_rate=0.01, scale=3.0, shape=shape)
    expected = 0.01 * stats.genpareto.sf(distance, shape, loc=2.0, scale=3.0)
    assert fit.compute_exceedance_probability(distance) == pytest.approx(expected, rel=1e-12, abs=0)
    assert fit.compute_exceedance_probability(1.0) == 0


def test_bulk_fraction_matches_truncated_second_moment():
    fit = TailFit.from_sample(build_symmetric_sample(stats.expon))
    assert fit.bulk_fraction == pytest.approx(stats.gamma.cdf(fit.threshold, 3), rel=1e-3)


def test_power_law_below_dominance_threshold_is_flagged_by_hill_index():
    sample = build_symmetric_sample(stats.pareto(2.3), size=1000)
    assert f"Hill's tail index is {1 / 2.3:.1f}" in TailFit.from_sample(sample).warning


def test_dominant_draw_is_reported_with_its_variance_fraction():
    sample = np.r_[np.tile([1.0, -1.0], 5000), 100.0][:, None]
    assert "one of 10,001 draws has 50% of the variance" in TailFit.from_sample(sample).warning


def test_nonfinite_draws_are_reported():
    assert TailFit.from_sample(np.array([[1.0], [math.inf], [math.nan]])).warning == "2 of 3 draws overflowed"


def test_constant_sample_has_no_heavy_tail():
    fit = TailFit.from_sample(np.full((1000, 2), 0.1))
    assert fit.warning is None
    assert fit.compute_exceedance_probability(1e9) == 0


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_tail_fit_is_scale_equivariant(scale):
    sample = build_symmetric_sample(stats.expon, size=2000)
    expected, actual = TailFit.from_sample(sample), TailFit.from_sample(scale * sample)
    assert actual.shape == pytest.approx(expected.shape)
    assert actual.threshold / scale == pytest.approx(expected.threshold)
