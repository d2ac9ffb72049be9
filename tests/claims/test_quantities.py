"""The measurement of the quantities that a claim can bound."""

import pytest
from support.claims import load_without_exact_distribution, verify_claim

import samplecx as sx
from samplecx.claims.evidence import Evidence, EvidenceKind
from samplecx.claims.quantities.context import Measurement
from samplecx.claims.quantities.registry import QUANTITIES, register_quantity


@pytest.mark.parametrize(("quantity", "expected"), [("variance", 0.16), ("second_moment", 0.16 + 25), ("bias", 0)])
def test_sampled_moment_interval_covers_true_value(quantity, expected):
    keys = {"problem": load_without_exact_distribution(T=6, s0=1.0), "quantity": quantity}
    verdict = verify_claim(**keys, upper=f"1.05 * {expected} + 0.005")
    [point] = verdict.to_dict()["points"]
    assert verdict.verdict == "holds"
    assert point["low"] <= expected <= point["high"]
    assert verify_claim(**keys, lower=f"1.05 * {expected} + 0.005").verdict == "violated"


@pytest.mark.parametrize("bound", [{"lower": "1e-8"}, {"upper": "1e-12"}])
def test_mean_of_all_zero_draws_is_undecided(bound):
    """The true means, 2^-20 and 1.6e-10, are positive but too small to detect with 5,000 draws."""
    keys = {"quantity": "mean", "max_draws": 5000, **bound}
    assert verify_claim(problem="chain", estimator="value", of="x1", **keys).verdict == "undecided"
    assert verify_claim(problem="noise", of="max(x1 - 6, 0)", **keys).verdict == "undecided"


@pytest.mark.parametrize(
    ("estimator", "quantity"), [("pg", "bias"), ("pg", "variance"), ("fd", "bias"), ("value", "variance")]
)
def test_rounding_error_does_not_violate_zero_bound(estimator, quantity):
    over = {"target": "truncated"} | ({"step": 0.001} if estimator == "fd" else {})
    verdict = verify_claim(problem="flat-bandit", estimator=estimator, quantity=quantity, upper="0", over=over)
    assert verdict.verdict in ("holds", "undecided")


def create_normal_problem():
    return sx.from_sampler(lambda rng, size: rng.normal(2, 3, size), truth=1.5)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"quantity": "variance"}, 9 / 25),
        ({"quantity": "second_moment"}, 4 + 9 / 25),
        ({"quantity": "bias"}, 0.5),
        ({"quantity": "mean", "of": "draw_error^2"}, 0.25 + 9 / 25),
    ],
)
def test_batch_size_applies_to_sampled_quantities(keys, expected):
    verdict = verify_claim(problem=create_normal_problem(), **keys, upper=str(1.1 * expected), over={"n": 25})
    [point] = verdict.to_dict()["points"]
    assert verdict.verdict == "holds"
    assert 0.9 * expected < point["low"] <= expected <= point["high"]


def test_batch_size_applies_to_exact_quantities_and_not_to_constants():
    keys = {"problem": "two-states", "over": {"n": [1, 7, 1000]}}
    for side in ("upper", "lower"):
        assert verify_claim(quantity="variance", **keys, **{side: "variance / n"}).verdict == "holds"
        formula = "second_moment - variance * (1 - 1 / n)"
        assert verify_claim(quantity="second_moment", **keys, **{side: formula}).verdict == "holds"


def test_model_parameter_named_n_is_not_treated_as_batch_size():
    def create_problem(n):
        return sx.load("noise", d=n)

    assert verify_claim(problem=create_problem, quantity="variance", lower="n", over={"n": 5}).verdict == "holds"


def test_registered_quantity_is_measured_in_claims_and_sweeps(request):
    request.addfinalizer(lambda: QUANTITIES.pop("inverse_n"))

    @register_quantity("inverse_n", "reciprocal of n", required=("n",))
    def measure_inverse_n(context, round_index):
        return Measurement.from_exact(1 / context.batch_size, Evidence(EvidenceKind.CALCULATION))

    verdict = verify_claim(problem="noise", quantity="inverse_n", upper="0.2", over={"n": [4, 10]})
    assert "the reciprocal of n is 0.25" in verdict.witness["text"]
    assert sx.sweep("noise", quantity="inverse_n", n=[1, 10]).exponents["n"].value == pytest.approx(-1)
