"""Deterministic policies. Each is a NumPy function of its parameters, traced like the system."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from samplecx.compiler.tracing.numpy_functions import apply_relu
from samplecx.errors import InputError
from samplecx.validation import validate_array, validate_choice, validate_vector

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"relu": apply_relu, "tanh": np.tanh}


class Policy:
    """A policy defined by `fn(theta, s) -> a`, or by `fn(theta, s, m) -> (a, m)` with m initialized to `memory`.

    `fn` receives `theta` in its original shape; gradients are flattened in row-major order.
    """

    is_open_loop = False  # whether step t reads theta[t] alone
    state_size: int | None = None  # the size of s, where the parameters fix it

    def __init__(self, fn: Callable[..., Any], theta: ArrayLike, memory: ArrayLike | None = None) -> None:
        if not callable(fn):
            raise InputError(f"Policy fn must be callable, got {type(fn).__name__}")
        self.fn = fn
        self.theta = validate_array("theta", theta)
        self.memory = None if memory is None else validate_array("memory", memory)

    @property
    def initial_memory(self) -> np.ndarray:
        return np.zeros(0) if self.memory is None else self.memory

    def at(self, theta: ArrayLike) -> Self:
        values = validate_array("theta", theta)
        if values.shape != self.theta.shape and (values.size != self.theta.size or values.squeeze().ndim > 1):
            raise InputError(f"theta has shape {values.shape}; expected {self.theta.shape} or ({self.theta.size},)")
        policy = copy.copy(self)
        policy.theta = values.reshape(self.theta.shape)
        return policy


class LinearPolicy(Policy):
    """A linear policy a = W s, where `W` has shape (action_dimension, state_dimension)."""

    def __init__(self, W: ArrayLike) -> None:
        super().__init__(lambda weights, s: weights @ s, validate_array("W", W, 2))
        self.state_size = self.theta.shape[1]


class OpenLoopPolicy(Policy):
    """An open-loop policy whose action at time step t is `actions[t]`, a vector or a scalar."""

    is_open_loop = True

    def __init__(self, actions: ArrayLike) -> None:
        values = validate_array("actions", actions)
        rows = validate_array("actions", values[:, None] if values.ndim == 1 else values, 2)
        super().__init__(lambda row, s: row, rows)


class MLPPolicy(Policy):
    """An MLP of `layers` `W @ x + b`, with `activation` after each hidden layer. theta is W1, b1, W2, …, row-major."""

    def __init__(self, layers: Sequence[tuple[ArrayLike, ArrayLike]], activation: str = "relu") -> None:
        activate = _ACTIVATIONS[validate_choice("activation", activation, _ACTIVATIONS)]
        arrays = _validate_layers(layers)
        shapes = [weights.shape for weights, _ in arrays]

        def compute_action(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
            start = 0
            for layer, (rows, columns) in enumerate(shapes):
                end = start + rows * columns
                x = theta[start:end].reshape(rows, columns) @ (activate(x) if layer else x) + theta[end : end + rows]
                start = end + rows
            return x

        super().__init__(compute_action, np.concatenate([part.ravel() for layer in arrays for part in layer]))
        self.state_size = shapes[0][1]


class AffinePolicy(MLPPolicy):
    """An affine policy a = W s + b. theta is `W` in row-major order, followed by `b`."""

    def __init__(self, W: ArrayLike, b: ArrayLike) -> None:
        super().__init__([(W, b)])


def _validate_layers(layers: Sequence[tuple[ArrayLike, ArrayLike]]) -> list[tuple[np.ndarray, np.ndarray]]:
    if not (isinstance(layers, Sequence) and layers and all(isinstance(x, Sequence) and len(x) == 2 for x in layers)):
        raise InputError(f"layers must be a non-empty list of (W, b) pairs, got {' '.join(repr(layers).split()):.60}")
    arrays = [(validate_array(f"W{i}", w, 2), validate_vector(f"b{i}", b)) for i, (w, b) in enumerate(layers, 1)]
    for i, (weights, bias) in enumerate(arrays, 1):
        if bias.shape != weights.shape[:1]:
            raise InputError(f"b{i} has shape {bias.shape}, but W{i} of shape {weights.shape} has {len(weights)} rows")
        if i > 1 and weights.shape[1] != len(previous := arrays[i - 2][0]):
            raise InputError(f"W{i} has shape {weights.shape}, but W{i - 1} has {len(previous)} outputs")
    return arrays
