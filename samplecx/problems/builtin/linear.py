"""Linear-quadratic problems, whose gradients are known exactly."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samplecx.errors import InputError
from samplecx.problems.control.problem import ControlProblem
from samplecx.problems.noise import NoiseLike
from samplecx.problems.policies import LinearPolicy, Policy
from samplecx.validation import validate_array, validate_float, validate_integer


def lqr(
    A: ArrayLike,
    B: ArrayLike,
    Q: ArrayLike,
    R: ArrayLike,
    *,
    K: ArrayLike,
    s0: ArrayLike,
    horizon: int,
    noise: NoiseLike,
    N: ArrayLike | None = None,
    **options: Any,
) -> ControlProblem:
    """Return the regulator s' = A s + B a + noise with a = −K s and reward −(sᵀQs + aᵀRa + 2 sᵀNa).

    The gradient is with respect to `K`, in row-major order. `N` defaults to 0. `options` go to `ControlProblem`.
    """
    A, B, Q, R, K = (validate_array(name, value, 2) for name, value in zip("ABQRK", (A, B, Q, R, K), strict=True))
    B = B.T if B.shape == (1, len(A)) else B  # a single input may be given as a vector
    n, m = len(A), B.shape[1]
    for name, matrix, shape in zip("ABQRK", (A, B, Q, R, K), ((n, n), (n, m), (n, n), (m, m), (m, n)), strict=True):
        if matrix.shape != shape:
            raise InputError(f"{name} has shape {matrix.shape}, but {n} states and {m} actions need {shape}")
    state_cost, action_cost = _create_quadratic_form(Q), _create_quadratic_form(R)
    cross = validate_cross_weight(N, n, m)
    has_cross_weight = bool(cross.any())

    def compute_reward(s: np.ndarray, a: np.ndarray) -> np.ndarray:
        cost = state_cost(s) + action_cost(a)
        return -(cost + 2 * (s @ (cross @ a))) if has_cross_weight else -cost

    policy = Policy(lambda gain, s: -(gain @ s), K)
    policy.state_size = n
    options |= {"s0": s0, "horizon": horizon, "noise": noise}
    return ControlProblem(lambda s, a: A @ s + B @ a, compute_reward, policy, **options)


def validate_cross_weight(N: ArrayLike | None, state_count: int, action_count: int) -> np.ndarray:
    """Return `N` with shape (`state_count`, `action_count`). None or 0 means no cross weight."""
    shape = state_count, action_count
    cross = validate_array("N", 0 if N is None else N, 2)
    if cross.any() and cross.shape not in (shape, shape[::-1]):
        raise InputError(f"N has shape {cross.shape}; expected (state_count, action_count) = {shape}")
    return np.zeros(shape) if not cross.any() else cross if cross.shape == shape else cross.T


def _create_quadratic_form(matrix: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    diagonal = matrix.diagonal()
    if (matrix == np.diag(diagonal)).all():
        return lambda x: diagonal @ x**2
    return lambda x: x @ (matrix @ x)


def build_linear(beta: float = 0.9, theta: float = -0.3, sigma: float = 0.1, horizon: int = 10) -> ControlProblem:
    """The system is s' = beta s + a + noise with a = theta s and reward −s², starting from s = 1."""
    beta, sigma = validate_float("beta", beta), validate_float("sigma", sigma, minimum=0)
    policy = LinearPolicy(validate_float("theta", theta))
    return ControlProblem(
        lambda s, a: beta * s + a, lambda s, a: -(s[0] ** 2), policy, s0=[1.0], horizon=horizon, noise=sigma
    )


def build_lqr(states: int = 4, actions: int = 2, sigma: float = 0.1, horizon: int = 20) -> ControlProblem:
    """The system is a stable regulator of any size, with dense A, B and K."""
    n, m = validate_integer("states", states, maximum=500), validate_integer("actions", actions, maximum=500)
    i, k = np.arange(n), np.arange(m)
    A = 0.8 * np.eye(n) + 0.2 * np.cos(1 + i[:, None] + 2 * i) / n
    B = 0.5 * np.sin(1 + i[:, None] + 3 * k)
    K = 0.4 * np.cos(2 + 3 * k[:, None] + i) / n
    return lqr(A, B, np.eye(n), 0.1 * np.eye(m), K=K, s0=np.ones(n), horizon=horizon, noise=sigma)


def build_double_integrator(sigma: float = 0.01, horizon: int = 10) -> ControlProblem:
    """The system is Recht's double integrator with a stabilising but suboptimal gain."""
    A, B, Q = [[1, 1], [0, 1]], [[0], [1]], [[1, 0], [0, 0]]
    return lqr(A, B, Q, [[1]], K=[[0.2, 0.8]], s0=[-1, 0], horizon=horizon, noise=sigma)


def build_laplacian(sigma: float = 1.0, horizon: int = 50) -> ControlProblem:
    """The system is the unstable Laplacian of Dean et al. with the stabilising gain 0.2 I."""
    A = 1.01 * np.eye(3) + 0.01 * (np.eye(3, k=1) + np.eye(3, k=-1))
    identity = np.eye(3)
    return lqr(A, identity, 0.001 * identity, identity, K=0.2 * identity, s0=np.zeros(3), horizon=horizon, noise=sigma)
