"""Compiled gradients of idiomatic NumPy code, compared with finite differences of the plain functions."""

import math
from dataclasses import dataclass
from functools import partial
from random import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import array, zeros
from numpy.random import rand
from scipy import stats
from scipy.linalg import solve
from scipy.special import erf
from support import reference

import samplecx as sx
from samplecx.compiler.tracing.call import TracingError

MATRIX = np.array([[0.5, 0.1, -0.2], [0.0, 0.4, 0.3], [0.2, -0.1, 0.6]])
GENERATOR = np.random.default_rng(0)
WAYPOINTS = np.arange(30.0).reshape(10, 3) / 30


def create_problem(step, reward=lambda s, a: np.sum(np.sin(s)) - a @ a, **options):
    options = {"s0": [0.3, -0.5, 0.8], "horizon": 4, "noise": 0.1} | options
    return sx.ControlProblem(step, reward, sx.LinearPolicy([[0.2, -0.3, 0.1], [0.4, 0.1, -0.2]]), **options)


def assert_matches_plain_numpy(problem):
    np.testing.assert_allclose(sx.draw(problem, "mb", 3), reference.compute_mb_draws(problem, 3), rtol=2e-7, atol=2e-8)


def fill_vector(s, a):
    out = np.zeros(3)
    out[0] = s[1] * a[0]
    out[1:] = s[:2] + a
    out[2] += 0.3
    view = out[:2]
    view *= 0.5
    out[out > 0.6] = 0.6
    return out


def fill_matrix(s, a):
    m = 2 * np.eye(3)
    m[0, 1] = m[1, 0] = np.cos(s[2])
    m[2, :2] = a
    return np.linalg.solve(m, s) + np.linalg.det(m) * np.linalg.inv(m)[0] / 9


def fill_copy_of_global(s, a):
    m = MATRIX.copy()
    m[0, 1] = s[0] * a[0]
    return m @ s


def solve_with_pivoting(s, a):
    matrix = np.array([[0, 1 + a[0] ** 2, s[0]], [2, s[1], 0], [s[2], 0.1, 3]])
    return np.linalg.solve(matrix, np.stack([s, s], 1))[:, 1]


def mutate_copies(s, a):
    s = s.copy()
    s[:2] += a
    x = s[2]
    x += 1
    total = MATRIX[0].copy()
    total += s
    return total * x / 3


def compute_derivative(s, a):
    x, y, z = s
    return array([y, -np.sin(x) + a[0], a[1] - z * abs(z)])


def integrate_runge_kutta(s, a, dt=0.1):
    for _ in range(2):
        k = [compute_derivative(s, a)]
        for fraction in (0.5, 0.5, 1):
            k.append(compute_derivative(s + fraction * dt * k[-1], a))
        s = s + dt * sum(w * x for w, x in zip((1, 2, 2, 1), k, strict=True)) / 6
    return s


def create_closure(gain):
    def clip_action(v):
        out = zeros(3)
        out[:2] = np.clip(np.array([v[0], v[1]]), -0.2, gain)
        return out

    return lambda s, a: s + clip_action(a)


def step_with_local_import(s, a):
    import numpy as xp

    out = xp.empty(3)
    out[:] = [max(s[0], a[0]), min([s[1], a[1], 0.2]), float(s[2]) * np.float64(a[0])]
    return out.astype(float)


@dataclass(frozen=True)
class Vehicle:
    drag: float

    def compute_force(self, s):
        out = np.zeros_like(MATRIX[0])
        out[0] = -self.drag * s[0]
        return out

    def __call__(self, s, a):
        return s + self.compute_force(s) + np.append(a, 0.0)


class Frames:
    @staticmethod
    def clip_position(x, y):
        return np.clip(np.array([x, y, 0]), -0.3, 0.3)


class HeavyVehicle(Vehicle):
    def compute_force(self, s):
        return 2 * super().compute_force(s)


MODES = {"even": [fill_vector], "odd": [mutate_copies]}


def step_with_time_index(s, a, t):
    if t == 0:
        return s + np.array([a[0], a[1], 0])
    return MATRIX @ s + WAYPOINTS[t] * a[t % 2] + math.sin(t)


STEPS = {
    "slices": lambda s, a: np.concatenate([s[::-1][:2] * a, [s[-1] - s[0]]]),
    "stacks": lambda s, a: (
        np.vstack([s, np.hstack((a, 1.0)), np.roll(s, 1)]).T.mean(axis=1) + np.stack([a[0], a[1], 2])
    ),
    "products": lambda s, a: MATRIX.T @ s + s @ MATRIX + np.dot(np.outer(s, a), a) + MATRIX.dot(s) * s.dot(s) / 5,
    "cross": lambda s, a: (
        np.cross(s, [a[0], 1, a[1]]) / np.linalg.norm(s) + np.linalg.norm(a, 1) + np.linalg.norm(s, np.inf)
    ),
    "powers": lambda s, a: np.sin(
        s**3 + (1 + s**2) ** -1.5 + 2 ** a[0] + (2 + a[1]) ** 0.5 + (3 + s) ** -2 + np.abs(s) ** (2 + a[0])
    ),
    "logs": lambda s, a: (
        np.exp(-s) * np.log(2 + a[0]) + np.sqrt(1 + s * s) + np.log1p(a[1] ** 2) - np.logaddexp(s, a[0])
    ),
    "angles": lambda s, a: (
        np.tan(s / 3) + np.arctan2(s, a[0]) / 4 + np.arcsin(np.sin(s) / 2) * np.arccos(np.tanh(a[1]))
    ),
    "more angles": lambda s, a: (np.sinh(s) + np.cosh(a[0]) + np.arctan(s) + np.hypot(s, a[1]) + np.deg2rad(s)) / 4,
    "wrapping": lambda s, a: (5 * s + a[0]) % 1.3 + np.floor(s) + s // 0.7 * a[1] + np.sign(s) * a[0] + np.fmod(s, 0.4),
    "choices": lambda s, a: (
        np.where((s > 0) & ~(s > 0.7) | (a[0] < -0.2), s * a[1], np.minimum(s, a[0])) + (s > 0.1) * s
    ),
    "guarded branch": lambda s, a: np.where(s > 0, np.sqrt(s) * np.log(s), a[0]) + np.maximum(s, a[1]).clip(max=0.5),
    "reductions": lambda s, a: np.cumsum(s) * s.max() + np.prod(a) + np.outer(s, a).sum(axis=1) + np.diff(s).min(),
    "diagonals": lambda s, a: np.diag(s) @ np.tile(a, 2)[:3] + np.trace(np.triu(np.outer(s, s))) + s[[2, 2, 0]],
    "trace method": lambda s, a: s + np.outer(s, s).trace() * a[0] / 9,
    "keyword operands": lambda s, a: np.linalg.solve(np.eye(3) + np.outer(s, b=s), b=s) + np.dot(a, b=a),
    "a list": lambda s, a: [s[1], 0.5, a[0] * s[2]],
    "filling": fill_vector,
    "filling a matrix": fill_matrix,
    "filling a copy of a global": fill_copy_of_global,
    "pivoting": solve_with_pivoting,
    "mutating": mutate_copies,
    "runge-kutta": integrate_runge_kutta,
    "partial": partial(integrate_runge_kutta, dt=0.05),
    "closure": create_closure(0.1),
    "inner import": step_with_local_import,
    "object": Vehicle(0.3),
    "method": Vehicle(0.2).__call__,
    "time": step_with_time_index,
    "time with a default": lambda s, a, time=0: s + a[0] * np.cos(time),
    "subclass": HeavyVehicle(0.2),
    "static method": lambda s, a: s + Frames.clip_position(*a) + HeavyVehicle(0.1).compute_force(s),
    "helpers in containers": lambda s, a, t: MODES["odd" if t % 2 else "even"][0](s, a),
    "type checks": lambda s, a: np.sin(s + a[0]) if isinstance(s, np.ndarray) and np.isscalar(a[0]) else s,
    "steep sigmoids": lambda s, a: s + a[0] + 1 / (1 + np.exp(-3000 * s)) + 1 / np.cosh(4000 * a[1]),
}


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("name", STEPS)
def test_traced_gradient_matches_numpy_reference(name):
    assert_matches_plain_numpy(create_problem(STEPS[name]))


def test_norm_has_zero_gradient_at_the_zero_vector():
    def step(s, a):
        return s - 0.1 * np.linalg.norm(a) * np.append(a, 0) + np.append(a, 0)

    problem = create_problem(step, s0=[0, 0, 0], noise=0)
    assert (sx.draw(problem, "mb", 1) == 0).all()


@pytest.mark.parametrize(("n", "m"), [(13, 1), (14, 3), (17, 13), (5, 20), (30, 6)])
def test_gradient_matches_numpy_reference_for_dimensions_compiled_as_loops(n, m):
    rng = np.random.default_rng(n)
    A, B, order = rng.normal(size=(n, n)) / n, rng.normal(size=(m, n)) / m, rng.permutation(n)

    def step(s, a):
        mixed = np.tanh(A.T @ s[order] + a @ B) - s.mean() + (np.outer(s, a) * B.T).sum(axis=1) * 0.1
        return np.concatenate([mixed[1:], mixed[:1]]) + (np.stack([s, mixed]) @ A @ A)[1] / np.linalg.norm(s)

    policy = sx.Policy(
        lambda theta, s: np.sin(theta) * s.sum() + theta @ theta + (B @ s) * theta[::-1], rng.normal(size=m) / m
    )
    reward = lambda s, a: s @ A @ s + np.sum(a**2) + s[::2].sum() * s[3]  # noqa: E731
    assert_matches_plain_numpy(sx.ControlProblem(step, reward, policy, s0=rng.normal(size=n), horizon=4, noise=0.1))


UNARY = [np.sin, np.cos, np.tanh, np.negative, np.arctan, lambda x: x / (1 + x**2), lambda x: np.exp(-x * x), np.flip]
BINARY = [np.add, np.subtract, np.multiply, lambda x, y: np.tanh(x @ y) * x, lambda x, y: np.sqrt(1 + x * x + y * y)]
TREES = st.recursive(
    st.sampled_from(["s", "a", "mix"]),
    lambda inner: st.tuples(st.sampled_from(UNARY), inner) | st.tuples(st.sampled_from(BINARY), inner, inner),
    max_leaves=6,
)


@pytest.mark.slow
@given(TREES, TREES, st.sampled_from([1, 2, 5, 14]), st.integers(1, 4))
def test_gradients_of_generated_systems_match_finite_differences(step_tree, reward_tree, size, horizon):
    mixer = np.cos(np.arange(size * size)).reshape(size, size) / size

    def evaluate_tree(tree, s, a):
        if isinstance(tree, str):
            return {"s": s, "a": a, "mix": mixer @ s}[tree]
        return tree[0](*(evaluate_tree(branch, s, a) for branch in tree[1:]))

    problem = sx.ControlProblem(
        lambda s, a: np.tanh(evaluate_tree(step_tree, s, a)) + 0.2 * a,
        lambda s, a: evaluate_tree(reward_tree, s, a).sum(),
        sx.Policy(lambda theta, s: theta * s + 0.1, np.linspace(-0.5, 0.4, size)),
        s0=np.linspace(0.2, 0.7, size),
        horizon=horizon,
        noise=0.2,
    )
    assert_matches_plain_numpy(problem)


def branch_on_state(s, a):
    if s[0] > 0:
        return s
    return -s


def catch_tracing_error(s, a):
    try:
        return s if s[0] > 0 else -s
    except Exception:
        return s


def fill_integer_array(s, a):
    out = np.array([0, 0, 0])
    out[0] = s[0]
    return out


@pytest.mark.parametrize(
    ("step", "line", "hint"),
    [
        (branch_on_state, "if s[0] > 0:", "np.where"),
        (catch_tracing_error, "return s if", "np.where"),
        (lambda s, a: s * math.sin(s[0]), "math.sin", "np.sin for math.sin"),
        (lambda s, a: erf(s), "erf(s)", "erf cannot be traced"),
        (lambda s, a: np.sort(s), "np.sort", "sort cannot be traced"),
        (lambda s, a: s + WAYPOINTS[int(s[0])], "WAYPOINTS[int", "np.floor"),
        (lambda s, a: s + s[s > 0].sum(), "s[s > 0]", "np.where"),
        (lambda s, a: s + (5 if np.random.rand() < 1e-9 else 0), "np.random.rand", "noise="),
        (lambda s, a: s * (GENERATOR.random() > 1e-9), "GENERATOR.random", "noise="),
        (lambda s, a: s * (random() > 1e-9), "random()", "noise="),
        (lambda s, a: s * (rand() > 1e-9), "rand()", "noise="),
        (lambda s, a: s + np.sum(s, where=[True, False, True]), "np.sum", "sum cannot be traced with where="),
        (lambda s, a: solve(MATRIX, s), "solve(MATRIX, s)", "cannot be traced"),
        (fill_integer_array, "out[0] = s[0]", "integer"),
    ],
)
def test_untraceable_operation_is_reported_with_source_line_and_hint(step, line, hint):
    with pytest.raises(TracingError, match=r"step cannot be traced at test_tracing.py, line \d+") as caught:
        sx.draw(create_problem(step), "mb", 1)
    assert line in str(caught.value)
    assert hint in str(caught.value)


@pytest.mark.parametrize("step", [lambda s, a: s + stats.norm.rvs(), lambda s, a: s if type(s) is np.ndarray else -s])
def test_function_that_differs_from_its_trace_is_rejected(step):
    with pytest.raises(TracingError, match="must depend on its arguments only"):
        sx.draw(create_problem(step), "mb", 1)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_np_matrix_operators_follow_numpy_semantics():
    A, B, K, start = (np.matrix(text) for text in ("1 0.1; 0 1", "0; 0.1", "1 2", "1; 0"))
    options = {"s0": start, "horizon": 5, "noise": 0.1}
    expected = sx.true_gradient(sx.lqr(A.A, B.A, np.eye(2), 0, K=K.A, **options | {"s0": [1, 0]})).value
    for step in [
        lambda s, a: A * s.reshape(2, 1) + B * a,
        lambda s, a: s * A.T + a[0] * B.T,
        lambda s, a: A * np.matrix(s).T + B * a[0],
        lambda s, a: A @ s + B @ a,
    ]:
        problem = sx.ControlProblem(step, lambda s, a: -s @ s, sx.LinearPolicy(-K), **options)
        np.testing.assert_allclose(sx.true_gradient(problem).value, -expected)
