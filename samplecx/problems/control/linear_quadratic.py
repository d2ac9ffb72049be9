"""Exact gradients and values of linear-quadratic problems, recognised from their traced graphs.

With affine dynamics and policy and a quadratic reward, the state's mean and covariance follow a closed-form
forward recursion, and the quadratic value function follows a backward recursion.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from samplecx.compiler.ir.autodiff import build_vjp_graph
from samplecx.compiler.ir.interpreter import compute_degree, evaluate_graph
from samplecx.problems.baseline import QuadraticValue
from samplecx.problems.control.system import System

type Coefficients = tuple[np.ndarray, np.ndarray]


def is_linear_quadratic(system: System) -> bool:
    return all(noise.df > 2 for noise in system.noises.values()) and has_linear_quadratic_form(system)


def has_linear_quadratic_form(system: System) -> bool:
    """Return True if `system` has affine dynamics and policy and a quadratic reward, for any additive noise."""
    limits = {"policy": ((1,), 1), "step": ((0, 1), 1), "reward": ((0, 1), 2)}
    if system.structure.memory_size or "physical" in system.noises:
        return False
    return all(
        compute_degree(graph, variables) <= limit
        for name, (variables, limit) in limits.items()
        for graph in system.functions[name].graphs
    )


class _Model:
    """The coefficients at each step, over z = (s, a), obtained by differentiating the traced graphs."""

    def __init__(self, system: System) -> None:
        self.system, self.problem = system, system.problem
        self.state_size, self.action_size = system.structure.state_size, system.structure.action_size
        self._origin = self._split_inputs(np.zeros(self.state_size + self.action_size))
        self._step, self._reward, self._policy = (system.functions[name] for name in ("step", "reward", "policy"))
        self.get_dynamics = _memoize_per_step(self._linearise_step, self._step.is_time_varying)
        self.get_reward = _memoize_per_step(self._expand_reward, self._reward.is_time_varying)
        self.get_policy = _memoize_per_step(self._linearise_policy, self.problem.policy.is_open_loop)

    def _split_inputs(self, z: np.ndarray) -> list[np.ndarray]:
        return [z[..., : self.state_size], z[..., self.state_size :], self.problem.randomization_means]

    def _linearise_step(self, t: int) -> Coefficients:
        """Return the Jacobian and the offset of the dynamics at step `t`."""
        jacobian = np.hstack(self._step.compute_vjp(t, self._origin, [np.eye(self.state_size)], (0, 1)))
        return jacobian, self._step.compute_outputs(t, self._origin)[0][0]

    def _expand_reward(self, t: int) -> Coefficients:
        """Return half the Hessian of the reward at step `t`, and its gradient at the origin."""
        graph, constants = self._reward.get_graph(t)
        gradient, inputs = build_vjp_graph(graph, (0, 1)), [*self._origin, np.ones(1)]
        basis = self._split_inputs(np.eye(self.state_size + self.action_size))[:2]
        hessian = np.hstack(evaluate_graph(build_vjp_graph(gradient, (0, 1)), [*inputs, *basis], constants))
        return hessian / 2, np.hstack(evaluate_graph(gradient, inputs, constants))[0]

    def compute_rewards(self, points: np.ndarray) -> np.ndarray:
        """Return the reward at `points[t]` for each t, from the user's expression instead of its expansion."""
        traced, rewards = self._reward, np.zeros(len(points))
        for phase, graph in enumerate(traced.graphs):
            rows = traced.phases == phase if traced.is_time_varying else slice(None)
            rewards[rows] = evaluate_graph(graph, self._split_inputs(points[rows]), traced.constants[rows])[0][:, 0]
        return rewards

    def _build_policy_inputs(self, t: int, states: np.ndarray) -> list[np.ndarray]:
        policy = self.problem.policy
        return [(policy.theta[t] if policy.is_open_loop else policy.theta).ravel(), states, np.zeros(0)]

    def _linearise_policy(self, t: int) -> Coefficients:
        """Return the gain and the offset of the policy at step `t`."""
        inputs = self._build_policy_inputs(t, np.zeros(self.state_size))
        [gain] = self._policy.compute_vjp(t, inputs, [np.eye(self.action_size)], (1,))
        return gain, self._policy.compute_outputs(t, inputs)[0][0]

    def compute_theta_cotangent(self, t: int, centre: np.ndarray, gain: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Propagate the cotangents `gain` and `action`, the latter at state `centre`, to theta."""
        shifted = centre + np.diag(np.maximum(1.0, 1e-6 * np.abs(centre)))
        columns = gain.T / (shifted - centre).diagonal()[:, None]  # a column of the gain is a difference of actions

        def compute_vjp(states: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
            return self._policy.compute_vjp(t, self._build_policy_inputs(t, states), [cotangents], (0,))[0]

        from_gain = (compute_vjp(shifted, columns) - compute_vjp(centre, columns)).sum(axis=0)
        return compute_vjp(centre, action)[0] + from_gain

    def compute_covariance(self, name: str, t: int) -> np.ndarray:
        size = self.action_size if name == "action" else self.state_size
        return noise.compute_covariance(t) if (noise := self.system.noises.get(name)) else np.zeros((size, size))

    def compute_closed_loop(self, t: int) -> Coefficients:
        """Return `lift` and the covariance of e at step `t`, where z = lift·s + (0, e) relative to the means."""
        gain, _ = self.get_policy(t)
        covariance = gain @ self.compute_covariance("observation", t) @ gain.T + self.compute_covariance("action", t)
        return np.vstack([np.eye(self.state_size), gain]), covariance


def _memoize_per_step(compute: Callable[[int], Coefficients], is_time_varying: bool) -> Callable[[int], Coefficients]:
    cached = lru_cache(maxsize=1000)(compute)
    return cached if is_time_varying else lambda t: cached(0)


@np.errstate(all="ignore")
def compute_log_growth_rate(system: System) -> float:
    """Return the log spectral radius of the closed-loop transition of `system` over the horizon, per time step."""
    model, problem = _Model(system), system.problem
    is_time_varying = problem.policy.is_open_loop or system.functions["step"].is_time_varying
    step_count = problem.horizon - 1 if is_time_varying else 1
    transition, log_norm = np.eye(model.state_size), 0.0
    for t in range(step_count):
        A, B = np.hsplit(model.get_dynamics(t)[0], [model.state_size])
        transition = (A + B @ model.get_policy(t)[0]) @ transition
        if not 0 < (size := np.abs(transition).max()) < np.inf:
            return -np.inf
        transition, log_norm = transition / size, log_norm + np.log(size)
    return float(log_norm + np.log(np.abs(np.linalg.eigvals(transition)).max())) / max(step_count, 1)


@np.errstate(all="ignore")  # an overflow gives a non-finite result
def compute_exact_solution(system: System) -> tuple[np.ndarray, QuadraticValue]:
    """Return the gradient of J and the value function of `system`, including its action noise if it has any.

    All terms are expanded about the mean trajectory, so a distant set point causes no cancellation error.
    """
    model, problem = _Model(system), system.problem
    horizon, n = problem.horizon, model.state_size
    value, means = QuadraticValue.create_zero_function(horizon, n), np.zeros((horizon, n + model.action_size))
    covariances = value.square  # each is read just before the value replaces it
    means[0, :n], covariances[0] = problem.s0, model.compute_covariance("start", 0)
    for t in range(horizon):
        gain, offset = model.get_policy(t)
        means[t, n:] = gain @ means[t, :n] + offset
        if t + 1 < horizon:
            slope, drift = model.get_dynamics(t)
            lift, action_covariance = model.compute_closed_loop(t)
            loop, B = slope @ lift, slope[:, n:]
            means[t + 1, :n] = slope @ means[t] + drift
            propagated = loop @ covariances[t] @ loop.T + B @ action_covariance @ B.T
            covariances[t + 1] = propagated + model.compute_covariance("process", t)
    value.centre[:] = means[:, :n]
    value.constant[:] = problem.gamma ** np.arange(horizon) * model.compute_rewards(means)

    centre, rows = np.median(value.centre, axis=0), []
    gain_cotangent, action_cotangent = np.zeros((model.action_size, n)), np.zeros(model.action_size)
    for t in reversed(range(horizon)):
        square, linear = (problem.gamma**t * part for part in model.get_reward(t))  # of Q[t], in z
        linear = linear + 2 * square @ means[t]
        if t + 1 < horizon:
            slope, _ = model.get_dynamics(t)
            square, linear = square + slope.T @ value.square[t + 1] @ slope, linear + value.linear[t + 1] @ slope
            noise_term = np.vdot(value.square[t + 1], model.compute_covariance("process", t))
            value.constant[t] += value.constant[t + 1] + noise_term
        lift, action_covariance = model.compute_closed_loop(t)
        action_cotangent = action_cotangent + linear[n:]
        gain_cotangent = gain_cotangent + np.outer(linear[n:], value.centre[t] - centre)
        gain_cotangent += 2 * square[n:] @ lift @ covariances[t]
        gain_cotangent += 2 * square[n:, n:] @ lift[n:] @ model.compute_covariance("observation", t)
        if problem.policy.is_open_loop or t == 0:
            rows.append(model.compute_theta_cotangent(t, centre, gain_cotangent, action_cotangent))
            gain_cotangent, action_cotangent = np.zeros_like(gain_cotangent), np.zeros_like(action_cotangent)
        value.square[t], value.linear[t] = lift.T @ square @ lift, linear @ lift
        value.constant[t] += np.vdot(square[n:, n:], action_covariance)
    return np.concatenate(rows[::-1]) + 0.0, value
