"""Bounds that are solved, or compared with a measured n*."""

import math

import numpy as np
import pytest
from support.claims import create_pendulum

import samplecx as sx


def compare_with_bounds(problem, **options):
    return sx.bounds_beside(problem, sx.sample_complexity(problem, eps=0.1, precision=0.2), **options)


def test_control_problem_is_compared_with_control_bounds():
    [bound] = compare_with_bounds(create_pendulum())
    assert (bound.id, bound.verdict) == ("bastani.thm-4.6.upper", "holds")
    assert "smooth (no kink" in str(*compare_with_bounds(create_pendulum(np.abs)))


def test_mdp_is_compared_with_mdp_bounds_and_inline_formula():
    bounds = compare_with_bounds(sx.load("coin"), upper="50")
    assert [(bound.value, bound.verdict) for bound in bounds] == [(738, "holds"), (50, "violated")]


def test_model_parameters_do_not_shadow_catalog_names(tmp_path):
    (tmp_path / "m.py").write_text(
        "import samplecx as sx\n"
        "def create_problem(L=3, n=2, d=7):\n"
        "    assert (L, n, d) in [(3, 2, 7), (4, 2, 7)]\n"
        "    return sx.load('garnet', states=L, actions=n, gamma=0.5)\n"
    )
    for settings, states in (({}, 3), ({"L": 4}, 4)):
        bound = sx.solve_bound("liu.thm-1", n=10**6, problem=f"{tmp_path}/m.py:create_problem", settings=settings).value
        assert bound == pytest.approx(2 * math.sqrt(36 * 2 * states * math.log(2e7) / 1e6) + 18 * 20 * 2**1.5 / 1e6)


@pytest.mark.parametrize(
    ("claim_id", "settings", "n"),
    [
        ("bastani.thm-4.6.upper", {"beta": 1.2, "T": 6}, 184 * 10**22.6),
        ("bastani.thm-4.10.upper", {"beta": 1, "T": 5, "d": 1}, 22e22),
    ],
)
def test_large_bound_has_expected_order_of_magnitude(claim_id, settings, n):
    bound = sx.solve_bound(claim_id, eps=0.1, delta=0.05, settings=settings).value
    assert math.log10(bound / n) == pytest.approx(0, abs=0.05)


def test_bound_is_solved_for_n_and_for_eps():
    def solve_value(*args, **options):
        return sx.solve_bound(*args, **options).value

    assert solve_value("bastani.thm-4.10.lower", eps=0.1, settings={"beta": 1, "T": 10, "d": 1}) == 165
    assert solve_value("bastani.thm-4.7.lower", eps=0.1, delta=0.001, settings={"beta": 1, "T": 5}) == 23
    assert solve_value("liu.lem-8", eps=0.1) == 738
    assert solve_value("liu.lem-8", n=738) == pytest.approx(math.sqrt(2 * math.log(40) / 738))
    assert solve_value("liu.lem-9", eps=1) == 1_625_569
    assert solve_value("liu.lem-9", eps=1, settings={"H": 51}) is None
    assert solve_value("liu.thm-1", n=58_169) == pytest.approx(1.35859, abs=1e-5)
    assert solve_value("liu.thm-1", eps=100) == 58_169
