"""Tests of the saddlepoint correction against closed forms."""

import math

import numpy as np
import pytest
from scipy import optimize, stats

from samplecx.stats.saddlepoint import _ExponentialTilt, estimate_inflation_factor, find_worst_direction

PROBABILITIES = (np.arange(100_000) + 0.5) / 100_000


def test_tilt_of_rademacher_values_matches_relative_entropy():
    tilt = _ExponentialTilt.from_values(np.tile([1.0, -1.0], 500), 0.4)
    assert tilt.rate == pytest.approx(stats.entropy([0.7, 0.3], [0.5, 0.5]), rel=1e-6)
    assert tilt.slope == pytest.approx(math.atanh(0.4), rel=1e-3)
    assert tilt.standard_deviation == pytest.approx(math.sqrt(1 - 0.4**2), rel=1e-3)


@pytest.mark.parametrize("n", [50, 400])
def test_tail_probability_of_exponential_mean_matches_gamma_tail(n):
    values = stats.expon.ppf(PROBABILITIES)
    tilt = _ExponentialTilt.from_values(values - values.mean(), 0.3)
    assert tilt.compute_tail_probability(n) == pytest.approx(stats.gamma.sf(1.3 * n, n), rel=0.05, abs=0)


@pytest.mark.parametrize("bias", [0.0, 0.3, -0.3])
def test_gaussian_values_have_no_tail_inflation(bias):
    factor, relative_error = estimate_inflation_factor(2 * stats.norm.ppf(PROBABILITIES), bias, 1.0, 1e-9)
    assert factor == pytest.approx(1, abs=0.002)
    assert relative_error == pytest.approx(math.sqrt(2 / len(PROBABILITIES)), rel=0.15)  # that of a sample variance


def test_inflation_of_exponential_values_matches_gamma_tail():
    def compute_log_ratio(n):
        return math.log((stats.gamma.sf(1.3 * n, n) + stats.gamma.cdf(0.7 * n, n)) / 1e-9)

    expected = optimize.brentq(compute_log_ratio, 100, 1000) / (stats.norm.isf(0.5e-9) / 0.3) ** 2
    assert expected > 1.1
    assert estimate_inflation_factor(stats.expon.ppf(PROBABILITIES), 0.0, 0.3, 1e-9)[0] == pytest.approx(
        expected, rel=0.005
    )


@pytest.mark.parametrize(("scale", "radius"), [(0.0, 1.0), (1.0, 4.0), (1.0, 10.0)])
def test_inflation_is_none_if_radius_is_near_or_beyond_sample_range(scale, radius):
    assert estimate_inflation_factor(scale * stats.norm.ppf(PROBABILITIES), 0.0, radius, 1e-9) is None


def test_worst_case_direction_of_gaussian_rows_is_principal_axis():
    rows = np.random.default_rng(0).normal(size=(20_000, 3)) * [1, 3, 1]
    direction = find_worst_direction(rows, np.zeros(3), 1.0, np.full((1, 3), 3**-0.5))
    assert np.abs(direction) == pytest.approx([0, 1, 0], abs=0.03)


def test_worst_case_direction_is_aligned_with_skewed_tail():
    rng = np.random.default_rng(0)
    rows = np.column_stack([-rng.exponential(size=20_000), rng.normal(size=20_000)])
    assert find_worst_direction(rows, np.zeros(2), 0.6, np.eye(2)) == pytest.approx([-1, 0], abs=0.1)
