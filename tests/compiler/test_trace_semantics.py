"""Tests that a traced system either computes the same values as its plain functions or is rejected."""

import copy
import itertools
import time
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import reference

import samplecx as sx
from samplecx.compiler.tracing.call import TracingError
from samplecx.problems.control.system import System

WEIGHTS = np.array([1.0, 2.0, -0.5])
BUFFER = np.zeros(3)
GAIN = [[0.02, -0.03, 0.01], [0.04, 0.01, -0.02]]


def step_with_drift(s, a):
    """Return a state further from the start, so that thresholds near 2 are crossed late in a rollout."""
    return s + np.array([0.45, 0.3 + a[0], a[1] - 0.4])


def compute_quadratic_reward(s, a):
    return -0.01 * s @ s - a @ a


def create_problem(step=step_with_drift, reward=compute_quadratic_reward, **options):
    options = {"s0": [0.13, 0.21, -0.17], "horizon": 12, "noise": 0.05} | options
    return sx.ControlProblem(step, reward, sx.LinearPolicy(GAIN), **options)


def assert_matches_plain_rollouts(problem):
    np.testing.assert_allclose(sx.draw(problem, "mb", 2), reference.compute_mb_draws(problem, 2), rtol=1e-5, atol=1e-6)


def write_through_helper(s):
    def subtract_excess(target):
        target -= np.maximum(s - 2, 0)

    values = 2 * WEIGHTS
    subtract_excess(values)
    return values


def write_through_alias(s):
    values = WEIGHTS.copy()
    alias = values
    values *= np.maximum(s, 2)
    return alias


def write_positional_out(s):
    values = np.ones(3)
    np.multiply(s, s > 2, values)
    return values


def write_global_buffer(s):
    np.subtract(s, 2, out=BUFFER)
    return np.maximum(BUFFER, 0)


def write_constants_in_place(s):
    matrix, order = np.zeros((3, 3)), np.array([3.0, 1.0, 2.0])
    np.fill_diagonal(matrix, [1, 2, 3])
    order.sort()
    np.asarray(order)[0] = 5
    return matrix @ (order * np.maximum(s - 2, 0))


def assign_to_integers(s):
    levels = np.zeros_like(s, dtype=int)
    levels[:] = s * (s > 2)
    counts = np.zeros(3, int)
    counts += s > 1
    return levels + counts + np.where(s > 3, 1, 0) // 2 + WEIGHTS[np.ones(3, int)]


def count_python_booleans(s):
    x, y, z = s.tolist()
    return ((x > 2) + (y > 2) - (z < -2)) * (float(s[0]) > 1) + ((s[0] > 2) + (s[1] > 2))


FACTORS = {
    "helper": write_through_helper,
    "alias": write_through_alias,
    "positional out": write_positional_out,
    "global buffer": write_global_buffer,
    "constants": write_constants_in_place,
    "integer array": assign_to_integers,
    "Python booleans": count_python_booleans,
    "bit masks": lambda s: (abs(s).astype(int) & 5) + (abs(s).astype(int) | 2) - (abs(s).astype(int) ^ 3),
    "integer inversion": lambda s: ~(s > 2).astype(int),
    "joined masks": lambda s: np.append(s[:2] > 2, s[2] < -2) + np.concatenate([s[1:] > 1, [True]]),
    "Boolean products": lambda s: (s > 1) @ (s > 2) + np.diff(s > 2).sum() + np.full(3, s[0], int),
}


@pytest.mark.parametrize("name", FACTORS)
def test_numpy_write_and_dtype_semantics_are_traced(name):
    assert_matches_plain_rollouts(create_problem(reward=lambda s, a: np.sum(np.sin(s) * FACTORS[name](s))))


class Plant:
    def __init__(self):
        self.queue, self.call_count, self.peak, self.log = [0.0] * 9, 0, np.zeros(3), []

    def step_with_delay(self, s, a):
        self.queue.append(a[0])
        return step_with_drift(s, [self.queue.pop(0), a[1]])

    def step_with_counter(self, s, a):
        self.call_count += 1
        return step_with_drift(s, a)

    def step_with_rare_disturbance(self, s, a):
        """Add a disturbance at the seventh call, above a threshold that no validation rollout or probe reaches."""
        self.call_count += 1
        return step_with_drift(s, a) + (self.call_count == 7) * np.maximum(s - 1e6, 0)

    def step_with_rare_latch(self, s, a):
        self.peak = np.maximum(self.peak, s - 1e6)
        self.call_count += 1
        return step_with_drift(s, a) - self.peak

    def step_with_time_and_counter(self, s, a, t):
        self.call_count += 1
        return step_with_drift(s, a) * (self.call_count < 12)

    def step_with_log(self, s, a):
        self.log.append((time.perf_counter(), s.copy()))
        return step_with_drift(s, a)

    def compute_reward_with_counter(self, s, a):
        return compute_quadratic_reward(s, a) * (self.call_count < 8)


@pytest.mark.parametrize(
    ("step", "reward"),
    [
        ("step_with_delay", None),
        ("step_with_rare_disturbance", None),
        ("step_with_rare_latch", None),
        ("step_with_time_and_counter", None),
        ("step_with_counter", "compute_reward_with_counter"),
    ],
)
def test_step_function_with_hidden_state_is_rejected_without_mutating_the_state(step, reward):
    plant = Plant()
    problem = create_problem(getattr(plant, step), getattr(plant, reward) if reward else compute_quadratic_reward)
    with pytest.raises(TracingError, match="black_box=True"):
        sx.draw(problem, "mb", 1)
    np.testing.assert_equal(vars(plant), vars(Plant()))


def test_state_that_does_not_affect_the_result_is_accepted():
    plant = Plant()
    draws = sx.draw(create_problem(plant.step_with_log), "mb", 2)
    np.testing.assert_array_equal(draws, sx.draw(create_problem(), "mb", 2))
    assert plant.log == []


START_TIME, COUNTER, SEEDED = time.monotonic(), itertools.count(), stats.uniform()
SEEDED.random_state = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda s, a: step_with_drift(s, a) * (time.monotonic() - START_TIME < 1e6), "clock"),
        (lambda s, a: step_with_drift(s, a) * (next(COUNTER) < 10), "arguments only"),
        (lambda s, a: step_with_drift(s, a) * (stats.uniform.rvs() > 1e-9), "random numbers"),
        (lambda s, a: step_with_drift(s, a) * (SEEDED.rvs() > 1e-9), "random numbers"),
        (lambda s, a: step_with_drift(s, a).astype(np.float32), "float32"),
        (lambda s, a: step_with_drift(s, a) + (s.astype(np.uint8) - 1), "uint8"),
        (lambda s, a: step_with_drift(s, a) + (s.astype(int) & a[0].astype(int)), "two integers"),
    ],
)
def test_untraceable_semantics_raise_tracing_error_with_cause(step, cause):
    with pytest.raises(TracingError, match=f"{cause}.*black_box=True"):
        sx.draw(create_problem(step), "mb", 1)


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda s, a, dt: s, "dt"),
        (lambda s, a, next_state: s, "next_state"),
        (lambda s, a, timestep: s, "timestep"),
        (lambda s, a, *, params: s, "params"),
        (lambda s, a, mass, t: s, "mass"),
    ],
)
def test_required_argument_is_not_bound_to_the_time_index(function, argument):
    with pytest.raises(ValueError, match=f"step's argument {argument} has no value"):
        create_problem(function)


def test_index_argument_receives_the_time_index():
    def step(s, a, k, *, dt):
        return step_with_drift(s, a) * (1 - dt * k)

    expected = sx.draw(create_problem(lambda s, a, t: step(s, a, t, dt=0.01)), "mb", 2)
    np.testing.assert_array_equal(sx.draw(create_problem(partial(step, dt=0.01)), "mb", 2), expected)


def test_unresolvable_annotation_is_ignored():
    def step(s: UndefinedName, a):  # noqa: F821
        return step_with_drift(s, a)

    assert_matches_plain_rollouts(create_problem(step))


KINKS = {  # name: (function, the mean of its one-sided slopes at 0)
    "sign times minimum": (lambda x: np.sign(x) * np.minimum(abs(x), 2), 1),
    "sign times root": (lambda x: np.sign(x) * np.sqrt(x * x), 1),
    "two branches": (lambda x: np.where(x > 0, x, 0) + np.where(x < 0, x, 0), 1),
    "nested maxima": (lambda x: np.maximum(np.maximum(x, 0), 0) - np.maximum(-x, 0), 1),
    "shifted": (lambda x: np.sign((x + 1) - 1) * abs(x), 1),
    "one branch": (lambda x: np.where(x > 0, x, 0), 0.5),
    "absolute value": (lambda x: abs(x) + 3 * x, 3),
    "fractional power": (lambda x: (x * x) ** 0.75 + x, 1),
    "clipped logarithm": (lambda x: np.maximum(np.log(x * x), -5) + 5 + x, 1),
    "saturated reciprocal": (lambda x: np.exp(-1 / x**2) + np.minimum(1 / x**2, 0) + x, 1),
}


@pytest.mark.parametrize("name", KINKS)
def test_derivative_at_a_nondifferentiable_point_is_the_mean_of_one_sided_derivatives(name):
    function, slope = KINKS[name]
    problem = sx.ControlProblem(
        lambda s, a: s + 0.1 * function(a), lambda s, a: -s @ s, sx.LinearPolicy([[0.0]]), s0=[1.0], horizon=5, noise=0
    )
    assert sx.draw(problem, "mb", 1)[0] == pytest.approx([-2 * slope], rel=1e-5)


def test_discrete_state_on_a_threshold_is_not_perturbed():
    def step(s, a):
        return np.array([s[0] + np.where(s[1] > 0, 5 * a[0], a[0]), s[1]])

    problem = sx.ControlProblem(step, lambda s, a: s[0], sx.LinearPolicy([[0.0, 0.0]]), s0=[1, 0], horizon=2, noise=0)
    assert sx.draw(problem, "mb", 1)[0].tolist() == [1, 0]


ARRAYS, SCALARS = st.sampled_from(["s", "u", "v", "w", "WEIGHTS"]), st.sampled_from(["2", "0.5", "True", "x", "a[0]"])
TARGETS = st.sampled_from(["u", "v", "w", "s"])
EXPRESSIONS = st.recursive(
    ARRAYS | st.sampled_from(["(s > 2)", "(s < -1)", "np.arange(3)", "np.zeros(3)", "BUFFER", "np.zeros_like(s, int)"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from([*"+-*>&|", "=="]), inner | SCALARS)
        | st.builds("np.{}{}, {})".format, st.sampled_from(["maximum(", "minimum(", "where(s > 1, "]), inner, inner)
        | st.builds("{}.astype({})".format, inner, st.sampled_from(["int", "bool", "float", "np.int32", "np.float32"]))
        | st.builds("{}({})".format, st.sampled_from(["np.cumsum", "np.asarray", "np.array", "abs", "np.floor"]), inner)
        | st.builds("{}{}".format, inner, st.sampled_from(["[::-1]", ".copy()", ".clip(0, 3)"]))
    ),
    max_leaves=3,
)
STATEMENTS = (
    st.builds("{} = {}".format, TARGETS, EXPRESSIONS)
    | st.builds("{} {}= {}".format, TARGETS, st.sampled_from("+-*"), EXPRESSIONS | SCALARS)
    | st.builds("{}[:] = {}".format, TARGETS, EXPRESSIONS | SCALARS)
    | st.builds("{}[1:] += {}[:2]".format, TARGETS, EXPRESSIONS)
    | st.builds("{}[s > 2] = {}".format, TARGETS, SCALARS)
    | st.builds("np.maximum({}, 2, out={})".format, EXPRESSIONS, TARGETS)
    | st.builds("add_in_place({}, {})".format, TARGETS, EXPRESSIONS)
    | st.builds("x = {}{}".format, EXPRESSIONS, st.sampled_from([".sum()", ".tolist()[0] + (x > 1)", ".max()", "[1]"]))
)
TEMPLATE = """
def add_in_place(target, value):
    target += value

def step(s, a):
    start, u, v, w, x = s.copy(), np.zeros(3), 1.0 * WEIGHTS, s * 0.7, float(s[0])
    {}
    return step_with_drift(start, a) + 0.1 * np.sin(1.0 * u + 2.0 * v + 3.0 * w + 4.0 * s + 5.0 * x)
"""


def compile_step(statements):
    namespace = {
        "np": np,
        "step_with_drift": step_with_drift,
        "WEIGHTS": WEIGHTS.copy(),
        "BUFFER": np.zeros(3),
        "__name__": "generated",
    }
    exec(TEMPLATE.format("\n    ".join(statements)), namespace)
    return namespace["step"]


@pytest.mark.slow
def test_generated_step_functions_match_the_untraced_rollout_or_are_rejected():
    outcomes = []

    @settings(max_examples=300)
    @given(st.lists(STATEMENTS, min_size=1, max_size=4))
    def check_program(statements):
        try:
            problem = create_problem(step := compile_step(statements))
        except ValueError:  # NumPy itself rejects the program
            return
        initial_globals = copy.deepcopy([step.__globals__[name] for name in ("WEIGHTS", "BUFFER")])
        try:
            traced = System.from_problem(problem).functions["step"]
        except TracingError as error:
            assert "black_box=True" in str(error)
            outcomes.append("rejected")
            return
        np.testing.assert_equal([step.__globals__[name] for name in ("WEIGHTS", "BUFFER")], initial_globals)
        rng, state = np.random.default_rng(1), problem.s0
        for _ in range(30):  # on other noise than the product's own check, and for longer
            action = GAIN @ state
            actual = traced.compute_outputs(0, [state, action, np.zeros(0)])[0][0]
            state = step(state.copy(), action)
            np.testing.assert_allclose(actual, state, rtol=1e-6, atol=1e-6)
            state = state + 0.3 * rng.normal(size=3)
        outcomes.append("matched")

    check_program()
    assert outcomes.count("matched") > 4 * outcomes.count("rejected") > 0


def test_score_of_a_nondifferentiable_policy_averages_one_sided_derivatives():
    def create_scalar_problem(fn):
        policy = sx.Policy(fn, [0.0])
        return sx.ControlProblem(lambda s, a: s + a, lambda s, a: -s @ s, policy, s0=[1.0], horizon=3, noise=0.1)

    kinked = create_scalar_problem(lambda k, s: np.sign(k * s) * np.minimum(abs(k * s), 2))
    smooth = create_scalar_problem(lambda k, s: k * s)
    estimator = sx.PG(0.5, baseline="none")
    np.testing.assert_allclose(sx.draw(kinked, estimator, 8), sx.draw(smooth, estimator, 8), rtol=1e-8)
