"""The sample variables and the Lipschitz constants of a traced system, both computed from its rollouts."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samplecx.claims.quantities.context import Column, MeasurementContext, UnmeasurableError
from samplecx.compiler.ir.interpreter import compute_degree
from samplecx.problems.baseline import compute_reward_to_go
from samplecx.problems.control import linear_quadratic
from samplecx.problems.control.experiment import ControlExperiment
from samplecx.problems.control.system import System
from samplecx.problems.control.trajectory_sampler import build_trajectory_sampler

_NO_MEMORY = np.zeros(0)  # the third input of each function of a memoryless system
_LINE_COUNT, _ROLLOUTS_PER_POINT = 48, 256
_LINE_STEP = 1e-3
_STANDARD_ERROR_MULTIPLE = 6
# The traced functions that each of the paper's functions is composed of. The suffix "theta" means the closed loop.
COMPONENTS = {"f": ["step"], "R": ["reward"], "pi": ["policy"]}
COMPONENTS |= {"ftheta": ["step", "policy"], "Rtheta": ["reward", "policy"]}
_MAX_ROLLOUTS, _MAX_TIME_STEPS, _MAX_ELEMENTS = 32, 8, 4_000_000
_RELATIVE_STEP = 1e-4
_NONSMOOTH_OPS = {"where", "relu", "maximum", "minimum", "absolute", "sign", "floor", "rint", "remainder", "sqrt"}


def get_system(context: MeasurementContext) -> System:
    return context.require_type(context.experiment, ControlExperiment, "a traced dynamical system").system


def build_memoryless_system(context: MeasurementContext) -> System:
    """Return the system with action noise. Reject policy memory, an open-loop policy, and non-process noise."""
    system = get_system(context)
    if system.structure.memory_size or system.problem.policy.is_open_loop or system.noises.keys() - {"process"}:
        name = context.problem.name
        raise UnmeasurableError(f"problem {name!r} requires a memoryless state-feedback policy and only process noise")
    action_noise = context.experiment.settings.get("action_noise")
    return system.with_action_noise(action_noise) if action_noise else system


@dataclass(frozen=True)
class Trajectories:
    """A batch of rollouts. Each public property is a sample variable, under its name in claim files."""

    system: System
    states: np.ndarray  # [t, rollout, coordinate]
    actions: np.ndarray
    rewards: np.ndarray

    @staticmethod
    def from_rollouts(context: MeasurementContext, round_index: int, rollout_count: int) -> Trajectories:
        system = build_memoryless_system(context)
        rows = context.draw_rows(build_trajectory_sampler(system), "variables", round_index, rollout_count)
        steps = rows.reshape(rollout_count, system.problem.horizon, -1).swapaxes(0, 1)
        state_size = system.structure.state_size
        return Trajectories(system, steps[..., :state_size], steps[..., state_size:-1], steps[..., -1])

    @cached_property
    def _action_noise(self) -> np.ndarray:
        policy, theta = self.system.functions["policy"], self.system.problem.theta
        mean_actions = [policy.compute_outputs(0, [theta, states, _NO_MEMORY])[0] for states in self.states]
        return self.actions - np.array(mean_actions)

    @property
    def mean_noise(self) -> np.ndarray:
        """The mean norm of the process noise over time. The last step's noise is never drawn, and counts as 0."""
        total = np.zeros(self.rewards.shape[1])
        for t in range(len(self.states) - 1):
            inputs = [self.states[t], self.actions[t], _NO_MEMORY]
            noiseless = self.system.functions["step"].compute_outputs(t, inputs)[0]
            total += np.linalg.norm(self.states[t + 1] - noiseless, axis=1)
        return total / len(self.states)

    @property
    def mean_action_noise(self) -> np.ndarray:
        return np.linalg.norm(self._action_noise, axis=2).mean(axis=0)

    @property
    def return_error(self) -> Column:
        returns = self.rewards.sum(axis=0)
        error = _STANDARD_ERROR_MULTIPLE * returns.std() / math.sqrt(len(returns))
        return Column.from_norms(np.abs(returns - returns.mean()), error)

    @property
    def advantage(self) -> np.ndarray:
        if not linear_quadratic.is_linear_quadratic(self.system):
            raise UnmeasurableError(f"advantage requires a linear-quadratic problem, got {self.system.problem.name!r}")
        value_function = linear_quadratic.compute_exact_solution(self.system)[1]
        values = [value_function.compute_values(t, states) for t, states in enumerate(self.states)]
        return np.abs(compute_reward_to_go(self.rewards) - values).max(axis=0)

    @property
    def score_per_noise(self) -> np.ndarray:
        if "action" not in self.system.noises:
            raise UnmeasurableError("score_per_noise requires PG with action_noise, but action_noise is unset")
        policy, theta = self.system.functions["policy"], self.system.problem.theta
        ratios = []
        for states, noise in zip(self.states, self._action_noise, strict=True):
            directions = noise / np.linalg.norm(noise, axis=1, keepdims=True)
            theta_cotangent = policy.compute_vjp(0, [theta, states, _NO_MEMORY], [directions], (0, 1))[0]
            ratios.append(np.linalg.norm(theta_cotangent, axis=1))
        return np.max(ratios, axis=0) / self.system.noises["action"].scales[0, 0] ** 2


def sample_value_derivatives(context: MeasurementContext, round_index: int) -> list[Column]:
    """Return the first and second differences of J along random lines in (s0, theta), on common random numbers."""
    system = build_memoryless_system(context)
    sampler = build_trajectory_sampler(system)
    rng = np.random.default_rng([context.seed, round_index])
    center = np.concatenate([system.problem.s0, system.problem.theta])

    def draw_returns(point: np.ndarray) -> np.ndarray:
        s0, theta = np.split(point, [system.structure.state_size])
        rows = context.draw_rows(sampler.with_arguments(s0=s0, theta=theta), "lines", round_index, _ROLLOUTS_PER_POINT)
        return rows.reshape(len(rows), system.problem.horizon, -1)[..., -1].sum(axis=1)

    rows = []
    for distance in np.geomspace(0.01, 1, _LINE_COUNT):
        point = center + distance * rng.normal(size=len(center))
        line = rng.normal(size=len(center))
        left, middle, right = (draw_returns(point + k * _LINE_STEP * line / np.linalg.norm(line)) for k in (-1, 0, 1))
        quotients = np.array([(right - left) / (2 * _LINE_STEP), (right - 2 * middle + left) / _LINE_STEP**2])
        error = _STANDARD_ERROR_MULTIPLE * quotients.std(axis=1) / math.sqrt(len(middle)) + 1e-8 * np.abs(middle).max()
        rows.append([np.abs(quotients.mean(axis=1)), error])
    return [Column.from_norms(values, errors) for values, errors in np.array(rows).T]


def is_system_smooth(context: MeasurementContext) -> bool:
    system = get_system(context)
    graphs = (graph for function in system.functions.values() for graph in function.graphs)
    ops = {instruction.op for graph in graphs for instruction in graph.instructions}
    return not system.may_be_discontinuous and ops.isdisjoint(_NONSMOOTH_OPS)


def is_system_linear(context: MeasurementContext) -> bool:
    functions = get_system(context).functions
    state_inputs = {"step": (0, 1), "policy": (1, 2)}
    return all(compute_degree(graph, state_inputs[x]) <= 1 for x in state_inputs for graph in functions[x].graphs)


def is_function_affine(system: System, name: str) -> bool:
    """Return True if the function `name` of `system` is affine and fully sampled, so its sampled slope is exact."""
    functions = [system.functions[component] for component in COMPONENTS[name]]
    is_fully_sampled = system.problem.horizon <= _MAX_TIME_STEPS or not any(f.is_time_varying for f in functions)
    graphs = (graph for function in functions for graph in function.graphs)
    return is_fully_sampled and all(compute_degree(graph, (0, 1)) <= 1 for graph in graphs)


def _compute_jacobians(system: System, t: int, thetas: np.ndarray, states: np.ndarray) -> dict[str, list[np.ndarray]]:
    """Return each function's arguments and Jacobian at `t`, `thetas` and `states`. The closed loop's are (theta, s)."""
    policy = system.functions["policy"]
    actions = policy.compute_outputs(t, [thetas, states, _NO_MEMORY])[0]
    policy_jacobian = policy.compute_jacobian(t, [thetas, states, _NO_MEMORY], (0, 1))
    policy_arguments = np.hstack([thetas, states])
    jacobians = {"pi": [policy_arguments, policy_jacobian]}
    for name, component in (("f", "step"), ("R", "reward")):
        jacobian = system.functions[component].compute_jacobian(t, [states, actions, _NO_MEMORY], (0, 1))
        closed_loop = jacobian[..., states.shape[1] :] @ policy_jacobian
        closed_loop[..., thetas.shape[1] :] += jacobian[..., : states.shape[1]]
        jacobians |= {name: [np.hstack([states, actions]), jacobian], f"{name}theta": [policy_arguments, closed_loop]}
    return jacobians


@np.errstate(all="ignore")
def estimate_max_slopes(context: MeasurementContext) -> dict[str, np.ndarray]:
    """Return lower bounds on each function's and its Jacobian's Lipschitz constants, from slopes at visited states."""
    trajectories = Trajectories.from_rollouts(context, 0, _MAX_ROLLOUTS)
    system = trajectories.system
    theta, state_size = system.problem.theta, system.structure.state_size
    rng = np.random.default_rng(context.seed)
    rollout_count = max(1, _MAX_ELEMENTS // (_MAX_TIME_STEPS * state_size * (theta.size + state_size)))
    max_slopes = {name: np.zeros(2) for name in COMPONENTS}
    for t in np.unique(np.linspace(0, system.problem.horizon - 1, _MAX_TIME_STEPS).round().astype(int)):
        states = trajectories.states[t, :rollout_count]
        arguments = np.tile(theta, (len(states), 1)), states
        perturbed = (x + _RELATIVE_STEP * (1 + np.abs(x)) * rng.normal(size=x.shape) for x in arguments)
        at_states, nearby = _compute_jacobians(system, t, *arguments), _compute_jacobians(system, t, *perturbed)
        for name, maxima in max_slopes.items():
            (x, jacobian), (near_x, near_jacobian) = at_states[name], nearby[name]
            valid = np.isfinite(jacobian + near_jacobian).all(axis=(1, 2)) & (x != near_x).any(axis=1)
            slopes, changes = (np.linalg.norm(m[valid], 2, axis=(1, 2)) for m in (jacobian, near_jacobian - jacobian))
            gradient_slopes = (changes - 1e-12 * slopes) / np.linalg.norm(near_x - x, axis=1)[valid]
            np.maximum(maxima, [slopes.max(initial=0), gradient_slopes.max(initial=0)], out=maxima)
    return max_slopes
