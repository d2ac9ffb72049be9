"""Conversion of a python-control or SciPy linear system, or its matrices, into a linear-quadratic regulator."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.linalg import expm, solve_discrete_are

from samplecx import validation
from samplecx.errors import InputError
from samplecx.problems.builtin.linear import lqr, validate_cross_weight
from samplecx.problems.control.problem import ControlProblem

DEFAULT_GAIN = "optimal-for-10R"
_MAX_REPORTED_GAIN_SIZE = 24
_MAX_CONDITION_NUMBER = 1e12
_REGULARISATION = 1e-6  # relative to Q, so that modes with no cost are stabilised too


def from_statespace(system: Any, *, dt: float | None = None, **settings: Any) -> ControlProblem:
    """Return the regulator a = −K s on `system`, a python-control or SciPy `StateSpace`. C and D are not used.

    A continuous-time system requires `dt`, and is discretised by zero-order hold. Q, R, `noise` and `horizon`
    are per step. The settings are those of `lqr`; by default Q and R are identities, s0 is all ones,
    `horizon` is 50 and `noise` 0.1. Without K, the gain is the one that would be optimal for ten times R.
    """
    if not is_statespace(system):
        raise InputError(
            f"system must be a StateSpace of python-control or SciPy, got {type(system).__name__}; "
            "convert a transfer function with control.ss(G) or G.to_ss()"
        )
    if system.dt is None and hasattr(system, "isdtime"):  # in SciPy, None means continuous
        raise InputError("system has an unspecified timebase (dt=None); create it with dt=0, or with its time step")
    if system.dt and dt is not None and system.dt is not True and dt != system.dt:
        raise InputError(f"dt={dt} conflicts with system, which is in discrete time with dt={system.dt:g}")
    if np.any(system.D) or not np.array_equal(system.C, np.eye(len(system.A))):
        settings.setdefault("skip", ["C", "D"])
    return build_regulator(system.A, system.B, not system.dt, dt=dt, **settings).with_metadata(name="statespace")


def is_statespace(system: object) -> bool:
    return all(hasattr(system, name) for name in ("A", "B", "C", "D", "dt"))


def build_regulator(
    A: ArrayLike,
    B: ArrayLike,
    is_continuous: bool,
    *,
    dt: float | None = None,
    Q: ArrayLike = 1,
    R: ArrayLike = 1,
    N: ArrayLike | None = None,
    K: ArrayLike | None = None,
    s0: ArrayLike = 1,
    horizon: int = 50,
    noise: Any = 0.1,
    start_noise: Any = 0,
    observation_noise: Any = 0,
    gamma: float = 1,
    skip: object = None,
) -> ControlProblem:
    """Return the `lqr` problem. A scalar `Q`, `R` or `s0` is broadcast, and a vector `Q` or `R` is the diagonal.

    `skip` lists the unused variables of the source, and is only reported.
    """
    A, B = validate_system(A, B)
    if is_continuous:
        if dt is None:
            raise InputError("a continuous-time system requires the time step dt; pass it as in --set dt=0.05")
        A, B = _discretise_system(A, B, validation.validate_float("dt", dt, above=0))
    state_size, action_size = B.shape
    weights = _expand_matrix("Q", Q, state_size), _expand_matrix("R", R, action_size)
    if is_default_gain := K is None or (isinstance(K, str) and K == DEFAULT_GAIN):
        gain = _compute_default_gain(A, B, *weights, validate_cross_weight(N, *B.shape))
        K = DEFAULT_GAIN
    else:
        gain = validation.validate_array("K", K, 2)
    gain = gain.T if gain.shape == (state_size, 1) == B.shape else gain
    start = validation.validate_array("s0", s0).ravel()
    start = np.repeat(start, state_size) if start.size == 1 else start
    step_noise = noise.ravel() if isinstance(noise, np.ndarray) and noise.size == state_size else noise
    options: dict[str, Any] = {"start_noise": start_noise, "observation_noise": observation_noise, "gamma": gamma}
    problem = lqr(A, B, *weights, K=gain, s0=start, N=N, horizon=horizon, noise=step_noise, **options)
    theta = problem.theta if is_default_gain and gain.size <= _MAX_REPORTED_GAIN_SIZE else None
    report: dict[str, object] = {"dt": dt if is_continuous else None, "Q": Q, "R": R, "N": N, "K": K, "s0": s0}
    report |= {"theta": theta, "noise": noise, "skip": skip}
    report |= {name: x for name, x in options.items() if np.ndim(x) or x != (1 if name == "gamma" else 0)}
    return problem.with_metadata(
        settings={**validation.filter_serializable_settings(report), "horizon": problem.horizon}
    )


def validate_system(A: ArrayLike, B: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return `A` and `B` as matrices of compatible shapes. A row vector `B` is transposed."""
    A, B = validation.validate_array("A", A, 2), validation.validate_array("B", B, 2)
    B = B.T if B.shape == (1, len(A)) else B
    if A.shape != (len(B), len(B)):
        raise InputError(f"A must be square with as many rows as B, got shapes {A.shape} and {B.shape}")
    return A, B


def apply_descriptor_matrix(A: np.ndarray, B: np.ndarray, E: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return E⁻¹A and E⁻¹B for the descriptor system `E` dx/dt = `A`x + `B`u, or for its discrete-time form."""
    E = _expand_matrix("E", E, len(A))
    if (condition := np.linalg.cond(E / np.maximum(np.abs(E).max(axis=1)[:, None], 1e-300))) > _MAX_CONDITION_NUMBER:
        remedy = "eliminate the algebraic constraints, or pass --set skip=E"
        raise InputError(f"the descriptor matrix E is singular (condition number {condition:.2g}); {remedy}")
    return validate_system(np.linalg.solve(E, A), np.linalg.solve(E, B))


def _discretise_system(A: np.ndarray, B: np.ndarray, dt: float) -> tuple[np.ndarray, np.ndarray]:
    """Discretise the continuous-time system (`A`, `B`) with time step `dt` and a zero-order hold."""
    n, m = B.shape
    with np.errstate(all="ignore"):
        transition = expm(dt * np.block([[A, B], [np.zeros((m, n + m))]]))
    if not np.isfinite(transition).all():
        raise InputError(f"the matrix exponential of A * dt overflows for dt={dt:g}; reduce dt")
    return transition[:n, :n], transition[:n, n:]


def _expand_matrix(name: str, value: ArrayLike, size: int) -> np.ndarray:
    """Return `value`, which is a scalar, a diagonal or a full matrix, as a matrix of shape (`size`, `size`)."""
    values = validation.validate_array(name, value)
    if values.size in (1, size):
        return np.eye(size) * values.ravel()
    if values.shape != (size, size):
        raise InputError(f"{name} has shape {values.shape}; expected {(size, size)}, its diagonal, or a scalar")
    return values


def _compute_default_gain(A: np.ndarray, B: np.ndarray, Q: np.ndarray, R: np.ndarray, N: np.ndarray) -> np.ndarray:
    """Return the stabilising gain from the discrete Riccati equation for a regularised `Q` and 10 `R`."""
    Q = (Q + Q.T) / 2 + _REGULARISATION * (np.abs(Q).max() or 1) * np.eye(len(Q))
    R = 5 * (R + R.T)
    with suppress(ValueError), np.errstate(all="ignore"):  # LinAlgError is a ValueError
        cost = solve_discrete_are(A, B, Q, R, s=N if N.any() else None)
        gain = np.linalg.solve(R + B.T @ cost @ B, B.T @ cost @ A + N.T)
        if R.any() and _compute_spectral_radius(A - B @ gain) < 1:
            return gain
    raise InputError("K has no default, because the Riccati equation for Q and 10 R has no stabilising gain; pass K")


def _compute_spectral_radius(matrix: np.ndarray) -> float:
    return float(np.abs(np.linalg.eigvals(matrix)).max())


def is_likely_continuous(A: np.ndarray, B: np.ndarray, K: ArrayLike | None) -> bool:
    """Return True if `A` and `B` more likely define dx/dt = Ax + Bu. A discretised system has eigenvalues near 1."""
    if K is not None and not isinstance(K, str) and (gain := validation.validate_array("K", K)).size == B.size:
        closed_loop = validation.validate_array("A - BK", A - B @ gain.reshape(B.shape[::-1]))
        is_hurwitz = bool(np.linalg.eigvals(closed_loop).real.max() < 0)
        if is_hurwitz or _compute_spectral_radius(closed_loop) < 1:
            return is_hurwitz
    is_integrator = ((A != 0).sum(axis=1) == 1) & (A.max(axis=1) == 1) & (A.diagonal() == 0) & ~B.any(axis=1)
    is_decaying = np.linalg.eigvals(A).real.max() <= 1e-9 and A.any()
    return bool(is_decaying or _compute_spectral_radius(A) > 2 or (np.trace(A) <= 0 and is_integrator.any()))
