"""The verdicts on claimed exponents."""

import pytest
from support.claims import verify_claim

import samplecx as sx


@pytest.mark.parametrize(
    ("formula", "over", "expected"),
    [
        ({"upper": "log(1 / eps)^3 / eps^2"}, {"eps": {"min": 0.02, "max": 0.16}}, ["consistent"]),
        ({"upper": "1 / eps"}, {"eps": {"min": 0.02, "max": 0.16}}, ["inconsistent"]),
        ({"lower": "1 / eps^3"}, {"eps": {"min": 0.02, "max": 0.16}}, ["inconsistent"]),
        ({"lower": "1 / eps"}, {"eps": {"min": 0.02, "max": 0.16}}, ["consistent"]),
        ({"upper": "1 / eps^2 + 1000 / eps"}, {"eps": {"min": 0.02, "max": 0.16}}, ["consistent"]),
        ({"upper": "max(1, sigma^2 / eps^2)"}, {"T": 12, "beta": 1, "eps": {"min": 0.1, "max": 0.5}}, ["consistent"]),
        ({"upper": "1"}, {"eps": 0.2, "delta": [0.3, 0.1, 0.03, 0.01]}, ["consistent", "undecided"]),
        ({"upper": "T^2"}, {"eps": 0.05, "beta": 1.0, "T": {"min": 3, "max": 6}}, ["consistent", "undecided"]),
        ({"lower": "1 / eps^2"}, {"eps": {"min": 0.5, "max": 50.0}}, ["undecided"]),
    ],
)
def test_rate_verdict_accounts_for_logarithms_shifts_and_small_n(formula, over, expected):
    assert verify_claim(problem="bastani-mb", rate=True, over=over, **formula).verdict in expected


def test_logarithm_inside_exponent_is_not_removed():
    keys = {"problem": "bastani-mb", "quantity": "variance", "rate": True, "over": {"beta": {"min": 2.0, "max": 16.0}}}
    assert verify_claim(upper="T^2 * exp(2 * T * log(beta))", **keys).verdict == "consistent"
    keys["over"] |= {"T": 12}
    assert verify_claim(upper="beta^T * log(beta)", **keys).verdict == "inconsistent"


@pytest.mark.parametrize(
    ("limit", "values"),
    [(1, [0.9, 0.99, 0.999, 0.9999]), (3, {"min": 3.0001, "max": 3.1}), (-2, {"min": -2.1, "max": -2.0001})],
)
@pytest.mark.parametrize(
    ("formula", "expected"),
    [("abs(x - c)^-2", "consistent"), ("abs(log(x / c))^-2", "consistent"), ("abs(x - c)^-1", "inconsistent")],
)
def test_rate_toward_finite_limit_uses_distance_from_limit(limit, values, formula, expected):
    def create_problem(x):
        return sx.load("noise", sigma=1 / abs(x - limit))

    keys = {"rate": True, "tight": True, "toward": {"x": limit}, "over": {"x": values, "c": limit}}
    [rate] = (verdict := verify_claim(problem=create_problem, quantity="variance", upper=formula, **keys)).rates
    assert (verdict.verdict, rate.fitted.value) == (expected, pytest.approx(-2))
    assert "the exponent in |x " in str(rate)


def test_asymptotic_limit_of_gamma_defaults_to_one():
    over = {"gamma": {"min": 0.8, "max": 0.99}, "horizon": 2000}
    verdict = verify_claim(
        problem="bandit", estimator="value", quantity="variance", upper="1/(1-gamma)", rate=True, over=over
    )
    assert (verdict.verdict, verdict.rates[0].fitted.value) == ("consistent", pytest.approx(-1, abs=0.05))
