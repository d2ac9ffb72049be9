"""The systems of Bastani's lower bounds (Appendices A to C; see docs/bastani.md), and the `sine` system."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from samplecx.problems.control.problem import MAX_HORIZON, ControlProblem
from samplecx.problems.noise import Noise
from samplecx.problems.policies import LinearPolicy, Policy
from samplecx.stats import distributions
from samplecx.validation import validate_float, validate_integer


def _build_constants(growth: float, reward_slope: float = 1.0) -> dict[str, float]:
    """Return the paper's Lipschitz constants at theta = 0, for `growth` and `reward_slope`."""
    return {"Lbar_ftheta": max(abs(growth), 1.0), "Lbar_Rtheta": reward_slope, "L_Rtheta": reward_slope, "smooth": 1}


def _validate_settings(beta: float, horizon: int, sigma: float) -> tuple[float, int, float]:
    beta = validate_float("beta", beta)
    horizon = validate_integer("T", horizon, minimum=3, maximum=MAX_HORIZON)
    return beta, horizon, validate_float("sigma", sigma, minimum=0)


def _create_first_step_noise(stds: list[float], horizon: int) -> Noise:
    return Noise(np.outer(np.arange(horizon) == 0, stds))


@np.errstate(over="ignore")
def _compute_power(base: float, exponent: int) -> float:
    return float(np.float64(base) ** exponent)


def build_bastani_mb(beta: float = 1.2, T: int = 6, sigma: float = 0.1, s0: float = 0.0) -> ControlProblem:
    """The system is s' = beta s + a with a = theta s. Noise acts on the first step, and the final reward is s."""
    beta, T, sigma = _validate_settings(beta, T, sigma)
    error = distributions.GaussianError(0.0, (T - 2) * _compute_power(beta, T - 3) * sigma)
    return ControlProblem(
        lambda s, a: beta * s + a,
        lambda s, a, t: s[0] if t == T - 1 else 0.0,
        LinearPolicy([[0.0]]),
        s0=[validate_float("s0", s0)],
        horizon=T,
        noise=_create_first_step_noise([sigma], T),
    ).with_metadata(
        exact_gradient=None if s0 else np.zeros_like,
        exact_distributions=distributions.restrict_to_mb(error),
        declared_constants=_build_constants(beta),
    )


def build_bastani_pg(beta: float = 1.0, T: int = 5, sigma: float = 1.0) -> ControlProblem:
    """The system is s' = s + a, then s' = beta s, with a = theta. Only a is noisy, and the final reward is s."""
    beta, T, sigma = _validate_settings(beta, T, sigma)
    chi_square = distributions.ChiSquareError(_compute_power(beta, T - 2))

    def find_distribution(estimator: str, settings: Mapping[str, Any]) -> distributions.ChiSquareError | None:
        return chi_square if estimator == "pg" and settings["baseline"] == "exact" else None

    return ControlProblem(
        lambda s, a, t: s + a if t == 0 else beta * s,
        lambda s, a, t: s[0] if t == T - 1 else 0.0,
        Policy(lambda theta, s: theta, [0.0]),
        s0=[0.0],
        horizon=T,
        noise=0.0,
    ).with_metadata(
        estimator="pg",
        estimator_settings={"action_noise": sigma or 1.0},  # the distribution of a draw is the same for every scale
        exact_distributions=distributions.ExactDistributions(find_distribution),
        declared_constants=_build_constants(beta),
    )


def _compute_phi(x: np.ndarray | float) -> np.ndarray:
    """Return `x`·|`x`| on [-1, 1], extended linearly with slope 2."""
    clipped = np.clip(x, -1.0, 1.0)
    return clipped * np.abs(clipped) + 2 * (x - clipped)


def build_bastani_fd(beta: float = 1.0, T: int = 5, sigma: float = 0.01, d: int = 1) -> ControlProblem:
    """Each of d copies is (s, p)' = (s + noise, p + theta), then beta (s, p). The final reward is s + phi(p)."""
    beta, T, sigma = _validate_settings(beta, T, sigma)
    d = validate_integer("d", d, maximum=10_000)
    gain = _compute_power(beta, T - 2)

    def find_distribution(estimator: str, settings: Mapping[str, Any]) -> distributions.GaussianError | None:
        if estimator != "fd" or (settings["directions"], settings["scheme"]) != ("coordinate", "central"):
            return None
        step = settings["step"]
        std = 0.0 if settings["common_noise"] else gain * sigma * math.sqrt(d / 2) / step
        is_finite = abs(gain * step) < 1e300
        return distributions.GaussianError(float(_compute_phi(gain * step)) / step, std, d) if is_finite else None

    return ControlProblem(
        lambda s, a, t: np.concatenate([s[:d], s[d:] + a]) if t == 0 else beta * s,
        lambda s, a, t: np.sum(s[:d] + _compute_phi(s[d:])) if t == T - 1 else 0.0,
        Policy(lambda theta, s: theta, np.zeros(d)),
        s0=np.zeros(2 * d),
        horizon=T,
        noise=_create_first_step_noise([sigma] * d + [0.0] * d, T),
    ).with_metadata(
        estimator="fd",
        exact_gradient=lambda theta: 2 * gain * np.minimum(np.abs(gain * theta), 1),
        exact_distributions=distributions.ExactDistributions(find_distribution),
        declared_constants=_build_constants(beta, math.sqrt(5 * d)),
    )


def build_sine(T: int = 5, sigma: float = 0.1) -> ControlProblem:
    """The system s' = tanh(s) + a + noise, with a = theta and reward sin(s), meets all of Bastani's assumptions."""
    T, sigma = validate_integer("T", T, maximum=MAX_HORIZON), validate_float("sigma", sigma, minimum=0)
    policy = Policy(lambda theta, s: theta, [0.0])
    return ControlProblem(
        lambda s, a: np.tanh(s) + a, lambda s, a: np.sin(s[0]), policy, s0=[0.0], horizon=T, noise=sigma
    ).with_metadata(declared_constants=_build_constants(math.sqrt(2)))
