"""Tests of the generalised chi-square distribution against closed forms."""

import math

import numpy as np
import pytest
from scipy import stats

from samplecx.stats.chisquare import GeneralizedChiSquare


@pytest.mark.parametrize("dimension", [1, 3, 10_000])
@pytest.mark.parametrize("bias", [0, 0.5, 0.999])
def test_extreme_tail_probability_matches_noncentral_chi_square(dimension, bias):
    distribution = GeneralizedChiSquare(np.ones(1), np.array([float(dimension)]), np.array([bias**2]))
    for delta in (0.9, 0.05, 1e-12):
        n = distribution.solve_sample_size(1.0, delta)
        assert stats.ncx2.sf(n, dimension, n * bias**2) == pytest.approx(delta, rel=1e-3)


def test_distribution_with_unequal_eigenvalues_matches_sum_of_exponentials():
    """Two pairs of equal variances give a sum of two exponentials."""
    distribution = GeneralizedChiSquare(np.array([3.0, 1.0]), np.array([2.0, 2.0]), np.zeros(2))
    for x in (1, 30, 200):
        assert distribution.compute_failure_probability(x, 1.0) == pytest.approx(
            1.5 * math.exp(-x / 6) - 0.5 * math.exp(-x / 2), rel=1e-6
        )
