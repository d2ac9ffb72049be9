"""Evaluation and differentiation of a `TracedFunction`, compared with closed forms."""

import pickle

import numpy as np
import pytest

from samplecx.compiler.tracing.call import CallSpec, TracingError
from samplecx.compiler.tracing.trace import trace_function, trace_functions

X = np.array([[0.5, -1.0], [2.0, 3.0], [0.1, 0.2]])
Y = np.array([1.5])
STEP_COUNT = 3


def create_call(function):
    return CallSpec("f", function, lambda f, t, x, y: f(t, x, y), (X[0], Y), (2, 1), "; a hint")


@pytest.fixture(scope="module")
def traced_function():
    call = create_call(lambda t, x, y: ((t + 1) * np.array([x[0] * x[1], np.sin(x[0]) * y[0]]), y**2))
    return trace_functions([call], {"f": STEP_COUNT}, ["f"])["f"]


@pytest.mark.parametrize(("t", "factor"), [(0, 1), (2, 3), (STEP_COUNT, 3)])
def test_compute_outputs_uses_the_constants_of_the_time_step_or_of_the_last_traced_step(traced_function, t, factor):
    first, second = traced_function.compute_outputs(t, [X, Y])
    np.testing.assert_allclose(first, factor * np.column_stack([X[:, 0] * X[:, 1], np.sin(X[:, 0]) * Y]))
    np.testing.assert_allclose(second, np.full((3, 1), 2.25))


def test_vjp_treats_omitted_cotangents_as_zero(traced_function):
    [omitted] = traced_function.compute_vjp(0, [X, Y], [np.array([0.0, 1.0])], wrt=(1,))
    [given] = traced_function.compute_vjp(0, [X, Y], [np.array([0.0, 1.0]), np.ones(1)], wrt=(1,))
    np.testing.assert_allclose(omitted[:, 0], np.sin(X[:, 0]))
    np.testing.assert_allclose(given[:, 0], np.sin(X[:, 0]) + 2 * Y)


def test_jacobian_matches_closed_form(traced_function):
    expected = [[[b, a, 0], [np.cos(a) * Y[0], 0, np.sin(a)]] for a, b in X]
    np.testing.assert_allclose(traced_function.compute_jacobian(1, [X, Y], wrt=(0, 1)), 2 * np.array(expected))


def test_untraceable_function_raises_picklable_tracing_error_with_hint():
    with pytest.raises(TracingError, match=r"^f cannot be traced .*; a hint$") as caught:
        trace_function(create_call(lambda t, x, y: (np.sort(x), y)))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.filterwarnings("error")
def test_probes_near_float_max_emit_no_warning():
    call = CallSpec("halve", lambda x: x / 2, lambda function, t, x: (function(x),), [np.array([1e308])], [1])
    outputs = trace_functions([call], {"halve": 1})["halve"].compute_outputs(0, [np.array([3.0])])
    assert outputs[0].item() == 1.5
