"""Tests of the input formats and the validation of `TabularProblem`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import samplecx as sx
from samplecx.errors import InputError
from samplecx.problems.mdp import exact
from samplecx.problems.mdp.markov_chain import MarkovChain


def test_sparse_and_rounded_inputs_produce_the_same_gradient():
    P, R = np.full((3, 2, 3), 0.333), np.arange(6.0).reshape(3, 2)
    expected_problem = sx.TabularProblem(np.full((3, 2, 3), 1 / 3), R, gamma=0.9, terminal=[2])
    for matrix in (P, P.astype(np.float32), sparse.csr_array(P.reshape(6, 3))):
        problem = sx.TabularProblem(matrix, R, gamma=0.9, terminal=[2])
        assert sx.true_gradient(problem).value == pytest.approx(sx.true_gradient(expected_problem).value)
    P[2] = 0
    assert exact.compute_value(MarkovChain.from_problem(sx.TabularProblem(P, R, gamma=0.9)), None) == pytest.approx(
        0.5 + 0.3 * 3 / 0.4
    )


@pytest.mark.parametrize(
    ("row", "deviation"),
    [
        ([0.1, 0.2, 0.7], None),
        ([0.333, 0.333, 0.333], 0.001),
        ([0.063, 0.938, 0], 0.001),
        ([0.0333, 0.967, 0], 0.0003),
        ([0.33333334, 0.33333334, 0.33333334], 2e-8),
        (np.float32([0.333, 0.333, 0.333]), 0.001),
    ],
)
def test_rounded_distribution_is_normalised_and_reported(row, deviation):
    for P, start in ((np.tile(row, (3, 1, 1)), 0), (np.eye(3)[:, None], row)):
        problem = sx.TabularProblem(P, np.ones(3), gamma=1, horizon=50, start=start)
        assert problem.settings.get("normalise_within") == deviation
        assert exact.compute_value(MarkovChain.from_problem(problem), 50) == pytest.approx(50, rel=1e-12)


@pytest.mark.parametrize("row", [[0.996, 0, 0], [0.999999, 0, 0], [0.5, 0.498, 0], [0.3, 0.3, 0.3], [0.5012, 0.5, 0]])
def test_probability_sum_error_above_rounding_error_requires_normalise_within(row):
    for P, start in ((np.tile(row, (3, 1, 1)), 0), (np.eye(3)[:, None], row)):
        with pytest.raises(ValueError, match=f"sum to {sum(row):g}, not 1") as caught:
            sx.TabularProblem(P, np.ones(3), gamma=0.9, start=start)
        tolerance = float(str(caught.value).partition("normalise_within=")[2].split()[0])
        problem = sx.TabularProblem(P, np.ones(3), gamma=0.9, start=start, normalise_within=tolerance)
        assert problem.settings["normalise_within"] == tolerance


@given(st.integers(0, 10**6), st.integers(2, 9), st.sampled_from([".3f", ".4f", ".6f", ".3g", ".5g", ".2e"]))
def test_distribution_rounded_by_any_number_format_is_accepted(seed, size, number_format):
    rows = np.random.default_rng(seed).dirichlet(np.ones(size), (size, 30))
    printed = np.vectorize(lambda x: float(format(x, number_format)))(rows)
    problem = sx.TabularProblem(printed, np.ones(size), gamma=0.5)
    assert problem.transitions.sparse_matrix == pytest.approx(rows.reshape(-1, size), abs=0.005)


def test_pymdptoolbox_and_quantecon_layouts_are_accepted():
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(3), (3, 3)), rng.normal(size=(3, 3, 3))

    def compute_gradient(P, R):
        return sx.true_gradient(sx.TabularProblem(P, R, gamma=0.9)).value

    P_list, R_list = ([sparse.csr_matrix(array[:, action]) for action in range(3)] for array in (P, R))
    assert compute_gradient(P_list, R_list) == pytest.approx(compute_gradient(P, R))
    assert compute_gradient(tuple(P_list), R[:, 0, 0]) == pytest.approx(compute_gradient(P, R[:, [0] * 3, 0]))
    with pytest.raises(ValueError, match=r"may be R\[a, s, s'\] or"):
        compute_gradient(P_list, R)
    is_masked = np.eye(3, dtype=bool)
    expected = compute_gradient(np.where(is_masked[..., None], 0, P), R[..., 0])
    assert compute_gradient(P, np.where(is_masked, -np.inf, R[..., 0])) == pytest.approx(expected)
    with pytest.raises(ValueError, match="every action of state 1 has a reward of -inf"):
        compute_gradient(P, [0, -np.inf, 0])
    with pytest.raises(ValueError, match="has a reward of nan"):
        compute_gradient(P, np.ma.array(R[..., 0], mask=is_masked))


def build_unnormalised_transitions():
    P = np.full((3, 2, 3), 1 / 3)
    P[2, 1, 0] = 0.3
    return P


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"P": build_unnormalised_transitions()}, "state 2, action 1 sum to 0.966667"),
        ({"P": build_unnormalised_transitions() * [-1, 2, 2]}, "state 0, action 0 has a probability of -0.33"),
        ({"P": np.full((2, 3, 3), 1 / 3)}, "transpose"),
        ({"R": np.zeros((2, 3))}, r"expected \(3, 2\)"),
        ({"gamma": None}, "pass gamma"),
        ({"gamma": 1}, "pass a horizon"),
        ({"start": [0.5, 0.2, 0.2]}, "sum to 0.9"),
        ({"start": [[1], [1, 2]]}, "start must"),
        ({"terminal": [[1], [1, 2]]}, "terminal must be a state"),
        ({"start": 3}, "start must be at most 2"),
        ({"theta": np.zeros((2, 3))}, "theta has shape"),
        ({"gamma": 1 - 1e-9}, "over the limit"),
    ],
)
def test_invalid_mdp_raises_input_error(change, message):
    with pytest.raises(InputError, match=message):
        sx.TabularProblem(**{"P": np.full((3, 2, 3), 1 / 3), "R": np.zeros((3, 2)), "gamma": 0.9} | change)


def test_terminal_argument_accepts_list_set_mask_and_index():
    P, R = np.full((3, 2, 3), 1 / 3), np.arange(6.0).reshape(3, 2)
    P[0, 1], R[0, 1] = 0, -np.inf
    actual = [sx.true_gradient(sx.TabularProblem(P, R, gamma=0.9, terminal=x)).value for x in ([2], {2}, [0, 0, 1], 2)]
    assert actual[0].any()
    assert np.array(actual) == pytest.approx(np.tile(actual[0], (4, 1)))
