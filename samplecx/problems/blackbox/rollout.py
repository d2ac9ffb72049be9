"""Rollouts of a policy on a black box. The policy is traced, and evaluated in NumPy for many rollouts at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from samplecx.compiler.ir.interpreter import count_operations
from samplecx.compiler.tracing.comparison import RecordedCall
from samplecx.compiler.tracing.trace import trace_function
from samplecx.compiler.tracing.traced_function import TracedFunction
from samplecx.problems.blackbox.problem import OPERATIONS_PER_MICROSECOND, BlackBoxProblem, VectorEnvironment
from samplecx.problems.blackbox.replicas import EXPLORATORY_SEED, CreateReplicas, Replicas
from samplecx.problems.control.plain_rollouts import (
    compute_kink_offset,
    differs_from_mean_slope,
    has_equal_operands,
    list_branches,
)
from samplecx.problems.control.problem import build_policy_call
lazy from samplecx.problems.blackbox.replicator import Replicator

type StopCheck = Callable[[], None]  # raises if the run has been stopped
_MAX_TRIAL_STEPS = 1000
_TRIAL_ACTION_NOISE, _EXPLORATORY_ACTION_NOISE = 1e-3, 0.5
_THETA_AND_MEMORY = (0, 2)  # indices of the policy's inputs


class Tape(NamedTuple):
    """The record of a batch of rollouts, indexed by step and then by rollout. Rows are 0 after an episode ends."""

    observations: list[np.ndarray]
    memories: list[np.ndarray]
    actions: list[np.ndarray]  # arbitrary after the episode ends
    scores: list[np.ndarray]  # of the action taken, with respect to the policy's outputs
    rewards: list[np.ndarray]  # discounted
    is_active: list[np.ndarray]

    @property
    def returns(self) -> np.ndarray:
        return np.sum(self.rewards, axis=0)


def _merge_tapes(tapes: list[Tape]) -> Tape:
    """Concatenate the rollouts of `tapes`, zero-padding them to the maximum length."""
    step_count = max(len(tape.rewards) for tape in tapes)

    def merge_field(series: tuple[list[np.ndarray], ...]) -> list[np.ndarray]:
        padded = [steps + [np.zeros_like(steps[0])] * (step_count - len(steps)) for steps in series]
        return list(map(np.concatenate, zip(*padded, strict=True)))

    return tapes[0] if len(tapes) == 1 else Tape(*map(merge_field, zip(*tapes, strict=True)))


@dataclass(frozen=True)
class TracedPolicy:
    """The traced policy of `problem`, whose `function` maps (theta, observation, memory) to (outputs, memory)."""

    problem: BlackBoxProblem
    function: TracedFunction

    def get_parameter_slice(self, t: int) -> slice:
        """Return the slice of theta that step `t` reads."""
        size = self.problem.policy.theta[0].size if self.problem.policy.is_open_loop else 0
        return slice(t * size, (t + 1) * size or None)

    def _create_memory(self, count: int) -> np.ndarray:
        return np.tile(self.problem.policy.initial_memory.ravel(), (count, 1))

    def iterate_steps(
        self, env: VectorEnvironment, replicas: Replicas, thetas: np.ndarray, seed: int, action_noise: float | None
    ) -> Iterator[Tape]:
        """Run one rollout on each of `replicas`, and yield their tape after each step."""
        tape = Tape([], [], [], [], [], [])
        rng = np.random.default_rng([seed, 1])  # the simulator may seed its own generator with `seed` alone
        sample_actions = _sample_softmax if self.problem.is_discrete else partial(_add_action_noise, action_noise)
        observations = env.start_episodes(seed, replicas)
        memory = self._create_memory(len(observations))
        is_active = np.ones(len(observations), bool)
        for t in range(self.problem.horizon):
            inputs = [thetas[:, self.get_parameter_slice(t)], observations, memory]
            outputs, next_memory = self.function.compute_outputs(t, inputs)
            actions, scores = sample_actions(outputs, rng)
            next_observations, rewards, has_ended = env.apply_actions(t, actions)
            rewards = np.where(np.isfinite(outputs).all(axis=1), rewards, np.nan)
            tape.observations.append(observations)
            tape.memories.append(memory)
            tape.actions.append(actions)
            tape.scores.append(np.where(is_active[:, None], scores, 0.0))
            tape.rewards.append(np.where(is_active, rewards, 0.0) * self.problem.gamma**t)
            tape.is_active.append(is_active)
            yield tape
            if not (is_active := is_active & ~has_ended).any():
                break
            observations = np.where(is_active[:, None], next_observations, 0.0)
            memory = np.where(is_active[:, None], next_memory, 0.0)

    def run_trial(self, replicas: Replicas, seed: int) -> Iterator[np.ndarray]:
        """Yield each step's observation and reward on `replicas`. Action noise exposes action-dependent state."""
        noise = _EXPLORATORY_ACTION_NOISE if seed == EXPLORATORY_SEED else _TRIAL_ACTION_NOISE
        env = self.problem.simulator.create_vector_env(1)
        steps = self.iterate_steps(env, replicas, self.problem.theta[None], seed, noise)
        for _ in range(_MAX_TRIAL_STEPS):
            with np.errstate(all="ignore"):
                if (tape := next(steps, None)) is None:
                    return
            yield np.append(tape.observations[-1], tape.rewards[-1])

    def replay_inputs(self, theta: np.ndarray, observations: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Yield the policy's inputs at each step, recomputing its memory from `theta` and `observations`."""
        memory = self._create_memory(len(observations[0]))
        for t, observation in enumerate(observations):
            yield (inputs := [theta[None, self.get_parameter_slice(t)], observation, memory])
            memory = self.function.compute_outputs(t, inputs)[1] if memory.size else memory

    def has_inconsistent_kink(self, trial_outputs: list[np.ndarray]) -> bool:
        """Return True if `trial_outputs` has a kink where the chain rule differs from the mean one-sided derivative."""
        observations = [output[None, :-1] for output in trial_outputs]

        def record_perturbed_calls(sign: int) -> list[RecordedCall]:
            theta = self.problem.theta + sign * compute_kink_offset(self.problem.theta)
            return [RecordedCall(t, x, (), True) for t, x in enumerate(self.replay_inputs(theta, observations))]

        function = self.function
        if not (
            list_branches(function.graphs[0], "policy")
            and has_equal_operands("policy", function, centre := record_perturbed_calls(0))
        ):
            return False
        return differs_from_mean_slope(
            "policy", function, [centre, record_perturbed_calls(1), record_perturbed_calls(-1)]
        )

    def backpropagate_scores(self, theta: np.ndarray, tape: Tape, weights: np.ndarray) -> np.ndarray:
        """Return each rollout's scores with respect to `theta`, summed over steps with `weights[step, rollout]`."""
        gradient = np.zeros((weights.shape[1], theta.size))
        memory_cotangent = np.zeros_like(tape.memories[0])
        for t in reversed(range(len(weights))):
            inputs = [theta[None, self.get_parameter_slice(t)], tape.observations[t], tape.memories[t]]
            cotangents = [weights[t, :, None] * tape.scores[t], memory_cotangent]
            theta_cotangent, memory_cotangent = self.function.compute_vjp(t, inputs, cotangents, _THETA_AND_MEMORY)
            gradient[:, self.get_parameter_slice(t)] += np.where(tape.is_active[t][:, None], theta_cotangent, 0.0)
            memory_cotangent = np.where(tape.is_active[t][:, None], memory_cotangent, 0.0)
        return gradient


class RolloutRunner:
    """A runner of rollout batches on replicas of a simulator. The constructor runs the trials."""

    def __init__(self, problem: BlackBoxProblem) -> None:
        call = build_policy_call(problem.policy, problem.observation, problem.horizon)[0]
        self.policy = TracedPolicy(problem, trace_function(call, problem.horizon))
        self.replicator = Replicator(problem.simulator.create_replica_spec(self.policy.run_trial))
        self._is_on_kink = self.policy.has_inconsistent_kink(self.replicator.trial_outputs)

    @property
    def problem(self) -> BlackBoxProblem:
        return self.policy.problem

    @property
    def step_operation_count(self) -> float:
        [graph] = self.policy.function.graphs
        numpy_overhead = 20 * len(graph.instructions) * OPERATIONS_PER_MICROSECOND / self.problem.simulator.batch_size
        return self.problem.simulator.step_operation_count + numpy_overhead + 300 * count_operations(graph)

    def run_rollouts(
        self, env: VectorEnvironment, check_stopped: StopCheck, thetas: np.ndarray, seed: int, noise_std: float | None
    ) -> Tape:
        """Run `env.size` rollouts. `thetas` has one row, or one per rollout. Equal `seed` values yield equal noise."""

        def run_groups(create_replicas: CreateReplicas, max_concurrent: int) -> Tape:
            tapes = []
            for first in range(0, env.size, max_concurrent):
                check_stopped()
                count = min(max_concurrent, env.size - first)
                group_seed = seed + (first << 64)
                rows = thetas[first : first + count] if len(thetas) > 1 else thetas
                replicas = create_replicas(group_seed, count)
                steps = self.policy.iterate_steps(env, replicas, rows, group_seed, noise_std)
                tapes.append(next(steps))
                for _ in steps:
                    check_stopped()
            return _merge_tapes(tapes)

        return self.replicator.run_on_replicas(run_groups)

    def measure_rounding_error(self, tape: Tape) -> np.ndarray:
        """Return the sums of squares, at two steps, of FD's action perturbation and of its rounding error.

        The perturbation is relative to the unperturbed policy's actions on the observations of `tape`.
        """
        sums, limits = np.zeros(2), self.problem.simulator.action_limits
        if limits is None or limits[0].dtype not in (np.float16, np.float32):
            return sums
        for t in {0, len(tape.rewards) // 2}:
            inputs = [self.problem.theta[self.policy.get_parameter_slice(t)], tape.observations[t], tape.memories[t]]
            actions = np.array([tape.actions[t], self.policy.function.compute_outputs(t, inputs)[0]]).clip(*limits)
            actions = actions[:, tape.is_active[t] & np.isfinite(actions).all(axis=(0, 2))]
            errors = actions.astype(limits[0].dtype) - actions
            sums += np.square([actions[0] - actions[1], errors[0] - errors[1]]).sum(axis=(1, 2))
        return sums

    def backpropagate_scores(self, tape: Tape, weights: np.ndarray) -> np.ndarray:
        """Return the scores of `tape` times `weights` at theta or, at a kink, their mean over theta ± the offset."""
        theta, gradients = self.problem.theta, []
        if not self._is_on_kink:
            return self.policy.backpropagate_scores(theta, tape, weights)
        for side in theta + np.outer((1, -1), compute_kink_offset(theta)):
            memories = [memory for _, _, memory in self.policy.replay_inputs(side, tape.observations)]
            gradients.append(self.policy.backpropagate_scores(side, tape._replace(memories=memories), weights))
        return np.mean(gradients, axis=0)


def _sample_softmax(logits: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    actions = (probabilities.cumsum(axis=1)[:, :-1] <= rng.random((len(logits), 1))).sum(axis=1)
    return actions, (actions[:, None] == np.arange(logits.shape[1])) - probabilities


def _add_action_noise(std: float | None, means: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    if std is None:
        return means, np.zeros((len(means), 0))
    normals = rng.standard_normal(means.shape)
    return means + std * normals, normals / std
