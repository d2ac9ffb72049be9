"""Tests of bisection on a monotone predicate."""

import math

import pytest

from samplecx.stats.optimize import bisect_integer, bisect_log_scale


@pytest.mark.parametrize("threshold", [1, 2, 12_345, 10**30])
def test_integer_bisection_returns_exact_threshold(threshold):
    assert bisect_integer(lambda n: n >= threshold, 0, 10**30) == threshold


def test_integer_bisection_stops_at_significant_bits():
    threshold = 3**200
    assert 0 <= bisect_integer(lambda n: n >= threshold, 0, 10**300, significant_bits=20) - threshold <= threshold >> 19


@pytest.mark.parametrize("threshold", [1e-250, 1.0, 1e250])
def test_log_scale_bisection_meets_relative_tolerance(threshold):
    assert 1 <= bisect_log_scale(lambda x: x >= threshold, 1e-300, 1e300) / threshold <= 1 + 1e-7


def test_log_scale_bisection_returns_infinity_if_predicate_fails_at_upper_bound():
    assert bisect_log_scale(lambda x: x >= 5, 1, 2) == math.inf
