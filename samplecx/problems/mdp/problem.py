"""A finite MDP with a softmax policy, and the validation of its arguments."""

import copy
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.problems.base import Problem
from samplecx.problems.mdp.normalisation import normalise_distributions
from samplecx.problems.mdp.softmax import Softmax
from samplecx.problems.mdp.transitions import Transitions
from samplecx.validation import validate_array, validate_choice, validate_float, validate_integer
lazy from samplecx.problems.mdp.experiment import TabularExperiment

MAX_HORIZON, MAX_STATE_STEPS = 1_000_000, 100_000_000
_MIN_DISCOUNT = 1e-6


class TabularProblem(Problem):
    """A softmax policy on a finite MDP, with J = E Σ gamma^t r[t] over t = 0 … horizon−1.

    `P` is `P[s, a, s']`, a SciPy sparse matrix with a row for each (s, a), or a list with a sparse matrix for each
    action. `R` is `R[s]`, `R[s, a]`, `R[s, a, s']`, or sparse like `P`. An action is unavailable if its row of P is
    all zero or its reward is −inf. A state with no action, or listed in `terminal`, ends the episode: no reward or
    score accrues there. `start` is a state or a distribution. The policy is π ∝ exp(theta[s, a]), or with
    `features[s, a, :]`, π ∝ exp(theta · features[s, a]); `theta` is 0 by default.

    A distribution that does not sum to 1 is normalised only if rounding explains the deviation, or if the deviation
    is at most `normalise_within`. `settings["normalise_within"]` is then an upper bound on the deviation.

    With `target="infinite"` rollouts are truncated at `horizon`, but estimates are compared with the infinite sum.
    If `horizon` is None, the target is the infinite sum, and rollouts are truncated where gamma^t reaches 1e-6.
    """

    estimator = "pg"
    gradient_estimators = ("pg", "gpomdp", "reinforce", "fd")
    setting_names = ("gamma", "horizon", "start", "target")

    def __init__(
        self,
        P: Any,
        R: Any = None,
        *,
        gamma: float | None = None,
        horizon: int | None = None,
        start: ArrayLike = 0,
        theta: ArrayLike | None = None,
        features: ArrayLike | None = None,
        target: str | None = None,
        terminal: object = (),
        normalise_within: float = 0.0,
    ) -> None:
        normalise_within = validate_float("normalise_within", normalise_within, minimum=0, maximum=0.5)
        rows = P if isinstance(P, Transitions) else Transitions.from_arrays(P, R, normalise_within)
        self.transitions = rows.with_terminal_states(build_terminal_mask(terminal, rows.state_count))
        if gamma is None:
            raise InputError(
                "an MDP requires a discount factor, got gamma=None; pass gamma from 0 to 1 (gamma=1 requires horizon)"
            )
        self.gamma = validate_float("gamma", gamma, minimum=0, maximum=1)
        default = "infinite" if horizon is None else "truncated"
        self.target = validate_choice("target", default if target is None else target, ("truncated", "infinite"))
        if self.gamma == 1 and (horizon is None or self.target == "infinite"):
            raise InputError("with gamma=1 the infinite sum may diverge: pass a horizon, and omit target='infinite'")
        self.horizon = _compute_horizon(self.gamma) if horizon is None else validate_integer("horizon", horizon)
        if self.horizon > min(MAX_HORIZON, MAX_STATE_STEPS // rows.state_count):
            raise InputError(
                f"horizon={self.horizon:,} with {rows.state_count:,} states is over the limit of {MAX_HORIZON:,} "
                f"steps and {MAX_STATE_STEPS:,} states × steps; decrease horizon"
            )
        self.start, start_deviation = _build_start_distribution(start, rows.state_count, normalise_within)
        self.policy = Softmax(self.transitions.action_mask, _validate_features(features, rows.action_mask.shape))
        self._assign_theta(np.zeros(self.parameter_count) if theta is None else theta)
        self.settings = {"gamma": self.gamma, "horizon": self.horizon, "target": self.target}
        if deviation := max(rows.sum_deviation, start_deviation):
            self.settings |= {"normalise_within": max(normalise_within, float(f"{deviation:.2g}"))}

    @property
    def target_horizon(self) -> int | None:
        return None if self.target == "infinite" else self.horizon

    @property
    def parameter_count(self) -> int:
        return self.policy.parameter_count

    def _assign_theta(self, theta: ArrayLike) -> np.ndarray:
        values, size = validate_array("theta", theta), self.parameter_count
        shape = self.policy.available.shape if self.policy.features is None else (size,)
        if values.shape != shape and (values.size != size or values.squeeze().ndim > 1):
            raise InputError(f"theta has shape {values.shape}; expected {' or '.join(map(str, {shape, (size,)}))}")
        self.theta = values.ravel()
        return self.theta

    def create_experiment(
        self, estimator: str | Estimator | None, deterministic_target: bool = False
    ) -> TabularExperiment:
        return TabularExperiment.from_problem(self, self.resolve_estimator(estimator))

    def with_settings(self, **changes: Any) -> TabularProblem:
        if not changes:
            return copy.copy(self)
        settings: dict[str, Any] = {"gamma": self.gamma, "start": self.start}
        if self.target != "infinite" or self.horizon != _compute_horizon(self.gamma):  # else it follows gamma
            settings |= {"horizon": self.horizon, "target": self.target}
        return TabularProblem(self.transitions, theta=self.theta, features=self.policy.features, **settings | changes)


def validate_mdp(problem: Problem, purpose: str) -> TabularProblem:
    """Return `problem` if it is an MDP, which `purpose` requires for exact values throughout a ball."""
    if not isinstance(problem, TabularProblem):
        raise InputError(f"for {purpose}, problem must be an MDP (a TabularProblem), got {problem!r:.80}")
    return problem


def _compute_horizon(gamma: float) -> int:
    return max(1, math.ceil(math.log(_MIN_DISCOUNT) / math.log(gamma) - 1e-9)) if gamma else 1


def build_terminal_mask(terminal: Any, state_count: int) -> np.ndarray:
    """Convert `terminal`, a state index, a collection of indices or a mask, to a mask of length `state_count`."""
    terminal = sorted(terminal) if isinstance(terminal, set | frozenset) else terminal
    try:
        values = np.ravel(() if terminal is None else terminal)
    except ValueError:
        raise InputError(f"terminal must be a state, a list of states or a mask, got {terminal!r:.80}") from None
    if values.size == state_count and np.isin(values, (0, 1)).all():
        if values.dtype != bool and state_count == 2:
            raise InputError(f"terminal={values.tolist()} is ambiguous with two states; pass a mask of True and False")
        return values.astype(bool)
    indices = [validate_integer("a terminal state", i, minimum=0, maximum=state_count - 1) for i in values.tolist()]
    return np.isin(np.arange(state_count), indices)


def _build_start_distribution(start: ArrayLike, state_count: int, normalise_within: float) -> tuple[np.ndarray, float]:
    """Return the distribution that `start` specifies, and the deviation of its sum from 1 before normalisation."""
    if not isinstance(start, list | tuple) and np.ndim(start) == 0:  # NumPy raises for a ragged list
        index = validate_integer("start", start, minimum=0, maximum=state_count - 1)
        return (np.arange(state_count) == index).astype(float), 0.0
    weights = validate_array("start", start).ravel()
    if weights.size != state_count or weights.min() < 0 or not weights.any():
        raise InputError(
            f"start must be a state, or {state_count} probabilities that sum to 1, "
            f"got {weights.size} values with minimum {weights.min():g} that sum to {weights.sum():.6g}"
        )
    support = np.flatnonzero(weights)
    weights[support], deviation = normalise_distributions(
        weights[support], np.zeros_like(support), normalise_within, lambda _: "start"
    )
    return weights, deviation


def _validate_features(features: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray | None:
    if features is None:
        return None
    values = validate_array("features", features)
    if values.shape[:2] != shape or values.ndim > 3:
        raise InputError(f"features has shape {values.shape}; expected ({shape[0]}, {shape[1]}, d)")
    return values.reshape(*shape, -1)
