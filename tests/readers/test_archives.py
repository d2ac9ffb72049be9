"""Each variable of a .mat or .npz file is used or reported, and one that could change the model is never ignored."""

import struct

import control
import numpy as np
import pytest
from scipy import io, sparse

import samplecx as sx
from samplecx.errors import InputError

A, B, K = np.array([[0.9, 0.2], [0.0, 0.8]]), np.array([[0.1], [1.0]]), np.array([[0.3, 0.4]])
PLANT = {"A": A, "B": B, "K": K}
CROSS, MASS = np.array([[0.3], [-0.2]]), np.array([[2.0, 0.5], [0.0, 1.5]])
RNG = np.random.default_rng(0)
P, R = RNG.dirichlet(np.ones(3), (3, 2)), RNG.normal(size=(3, 2))
MDP = {"P": P, "R": R, "gamma": 0.9}


@pytest.fixture(params=["npz", "mat"])
def load_archive(request, tmp_path):
    def save_and_load(variables, **settings):
        path = tmp_path / f"workspace.{request.param}"
        np.savez(path, **variables) if request.param == "npz" else io.savemat(path, variables)
        problem = sx.load(path, **settings)
        assert_same_gradient(sx.load(path, **problem.settings), problem)
        return problem

    return save_and_load


def assert_same_gradient(actual, expected):
    np.testing.assert_allclose(sx.true_gradient(actual).value, sx.true_gradient(expected).value, rtol=1e-9, atol=1e-12)


def build_regulator(A=A, B=B, horizon=50, cross=0 * CROSS):
    return sx.ControlProblem(
        lambda s, a: A @ s + B @ a,
        lambda s, a: -(s @ s + a @ a + 2 * s @ cross @ a),
        sx.Policy(lambda gain, s: -gain @ s, K),
        s0=[1, 1],
        horizon=horizon,
        noise=0.1,
    )


def test_unused_archive_variables_are_reported(load_archive):
    unrelated = {"C": [[1, 0]], "D": 0, "r": 0.03, "q": 7.0, "k": 5, "E": [[0.5 + 1j], [0.5 - 1j]], "S": np.eye(2)}
    unrelated |= {"T": np.arange(9.0), "Gamma": B, "title": "cart", "Q": np.zeros((0, 0)), "P": np.eye(2), "M": 2.0}
    problem = load_archive(PLANT | unrelated | {"Ts": 0.1, "N": 0})
    assert problem.settings["skip"] == list(unrelated)
    assert_same_gradient(problem, build_regulator())


def test_descriptor_matrix_is_applied(load_archive):
    problem = load_archive({"E": MASS, "A": MASS @ A, "B": MASS @ B, "K": K})
    assert problem.settings["E"] == "E"
    assert_same_gradient(problem, build_regulator())
    sampled = control.ss(A, B, np.eye(2), 0).sample(0.1)
    problem = load_archive({"M": MASS, "A": MASS @ A, "B": MASS @ B, "K": K}, dt=0.1, E="M")
    assert_same_gradient(problem, build_regulator(sampled.A, sampled.B))


@pytest.mark.parametrize("variables", [{"N": CROSS}, {"S": CROSS}, {"S": CROSS.T}, {"N": CROSS, "S": np.eye(2)}])
def test_cross_weight_is_applied(load_archive, variables):
    assert_same_gradient(load_archive(PLANT | variables), build_regulator(cross=CROSS))
    default_gain = load_archive({"A": A, "B": B, "K": np.zeros((0, 0))} | variables).theta
    assert default_gain == pytest.approx(control.dlqr(A, B, np.eye(2), 10, CROSS)[0][0], rel=1e-4)


@pytest.mark.parametrize(
    ("variables", "settings"),
    [
        (PLANT | {"T": 7}, {}),
        (PLANT | {"H": 7.0}, {}),
        (PLANT | {"N": 7}, {"horizon": "N"}),
        (PLANT | {"T": 0.7}, {"horizon": 7}),
        ({"a": A, "b": B, "k": K, "Horizon": 7}, {}),
        ({"A": A, "B": B, "K_lqr": K, "T": 7}, {"K": "K_lqr"}),
        ({"Ad": A, "Bd": B, "A": -A, "B": -B, "E": MASS, "K": K, "T": 7}, {}),
        (PLANT | {"Qf": np.eye(2), "T": 7}, {"skip": "Qf"}),
    ],
)
def test_variable_names_resolve_to_settings(load_archive, variables, settings):
    assert_same_gradient(load_archive(variables, **settings), build_regulator(horizon=7))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (PLANT | {"E": np.diag([1.0, 0])}, "E is singular"),
        (PLANT | {"M": MASS}, "M may be the descriptor matrix"),
        (PLANT | {"T": 10, "Ts": 0.1}, "T may be the horizon"),
        (PLANT | {"N": 20}, "N may be the horizon"),
        (PLANT | {"Qf": np.eye(2)}, "terminal weight"),
        (PLANT | {"W": np.eye(2)}, "W may be .* --set noise="),
        (PLANT | {"s0": [1, 0], "x0": [0, 1]}, "s0, x0 may each be s0"),
        ({"A": A, "B": B, "k": K}, "k may be K"),
        ({"A": A, "B": np.eye(2), "S": np.eye(2)}, "S may be the cross weight"),
        (MDP | {"cost": -2 * R}, "R, cost may each be R"),
        (MDP | {"mu": [0.2, 0.3, 0.5]}, "mu may be the start distribution"),
        (MDP | {"done": np.eye(3, 2)}, "done may be the terminal states"),
        (MDP | {"action_mask": R > 0}, "action mask"),
        (MDP | {"P": P * [[[1]], [[1]], [[0]]]}, "state 2 has a reward but no transitions"),
        (MDP | {"P": 0.998 * P}, "sum to 0.998"),
    ],
)
def test_ambiguous_or_invalid_archive_variable_raises_input_error(load_archive, variables, message):
    with pytest.raises(InputError, match=message):
        load_archive(variables)


def test_struct_fields_are_loaded_as_variables(tmp_path):
    path = tmp_path / "workspace.mat"
    io.savemat(path, {"sys": PLANT, "A": A, "plot": {"color": "r"}, "solver": {"color": "b", "inner": {"tol": 1e-6}}})
    assert sx.load(path).settings["skip"] == ["plot.color", "solver.color", "solver.inner.tol"]
    io.savemat(path, {"sys": PLANT, "old": {"A": 0.5 * A, "B": B}})
    with pytest.raises(InputError, match=r"sys\.A, old\.A may each be A"):
        sx.load(path)
    assert_same_gradient(sx.load(path, skip="old"), build_regulator())


@pytest.mark.parametrize("action_count", [2, 3])
@pytest.mark.parametrize("cell_names", ["P", "R", "PR"])
def test_cell_arrays_combine_with_dense_arrays(tmp_path, action_count, cell_names):
    rng = np.random.default_rng(0)
    arrays = {"P": rng.dirichlet(np.ones(3), (3, action_count)), "R": rng.normal(size=(3, action_count, 3))}
    variables = {name: array.transpose(0, 2, 1) for name, array in arrays.items()}
    for name in cell_names:
        variables[name] = np.empty(action_count, object)
        variables[name][:] = [sparse.csc_array(arrays[name][:, action]) for action in range(action_count)]
    io.savemat(tmp_path / "mdp.mat", variables)
    assert_same_gradient(sx.load(tmp_path / "mdp.mat", gamma=0.9), sx.TabularProblem(**arrays, gamma=0.9))


def test_mdp_reader_reports_unused_variables_and_rewards(load_archive):
    start, mask = [0.2, 0.3, 0.5], [False, False, True]
    variables = {"T": P, "r": R, "discount": 0.9, "H": 6, "initial_distribution": start, "is_terminal": mask}
    problem = load_archive(variables | {"V": np.ones(3), "A": 2, "B": 1})
    assert (problem.settings["skip"], problem.settings["terminal"]) == (["V", "A", "B", "R[terminal]"], [2])
    assert_same_gradient(problem, sx.TabularProblem(P, R, gamma=0.9, horizon=6, start=start, terminal=[2]))
    is_masked = np.eye(3, 2, dtype=bool)
    zeroed = load_archive(MDP | {"P": np.where(is_masked[..., None], 0, P)})
    masked = load_archive(MDP | {"R": np.where(is_masked, -np.inf, R)})
    assert (zeroed.settings["skip"], masked.settings.get("skip")) == (["R[unavailable]"], None)
    assert_same_gradient(zeroed, masked)
    assert load_archive(MDP | {"P": np.full((3, 2, 3), 0.333)}).settings["normalise_within"] == 0.001


def test_non_gradient_arrays_are_reported(load_archive):
    rows = np.random.default_rng(0).normal(size=(9, 3))
    problem = load_archive({"loss": rows[:, :1], "grads": rows, "lr": 0.1})
    assert (problem.rows.tolist(), problem.settings) == (rows.tolist(), {"skip": ["loss", "lr"]})
    assert load_archive({"w": rows, "b": rows, "lr": 0.1}, key="all", skip="lr").rows.shape == (9, 6)


def test_output_matrices_of_state_space_object_are_reported():
    assert sx.from_statespace(control.ss(A, B, [[1, 0]], 0, 0.1)).settings["skip"] == ["C", "D"]


@pytest.mark.parametrize("option", ["key", "skip"])
@pytest.mark.parametrize("value", [[["g"], ["g", "h"]], [np.ones((2, 2)), np.ones((2, 3))], {"g": 1}])
def test_nested_option_raises_input_error(load_archive, option, value):
    with pytest.raises(InputError, match=rf"\A{option} must be a single value or a flat list of values, got .*\Z"):
        load_archive({"g": R, "h": R}, **{option: value})


def test_key_accepts_an_array_of_names_when_the_file_is_cached(tmp_path, monkeypatch):
    monkeypatch.setattr("samplecx.readers.files._MIN_CACHED_AGE_NS", 0)
    np.savez(path := tmp_path / "gradients.npz", g=R, h=2 * R, unused=R)
    assert_same_gradient(sx.load(path, key=np.array(["g", "h"])), sx.from_samples(np.hstack([R, 2 * R])))


@pytest.mark.parametrize("distance_from_end", [27, 0, -100])
def test_corrupt_zip_header_offset_raises_input_error(tmp_path, distance_from_end):
    np.savez(path := tmp_path / "gradients.npz", g=R)
    data = bytearray(path.read_bytes())
    offset_field = data.index(b"PK\x01\x02") + 42  # in the entry of the central directory
    struct.pack_into("<I", data, offset_field, len(data) - distance_from_end)
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"\A.*the array g is corrupt.*\Z"):
        sx.load(path)
