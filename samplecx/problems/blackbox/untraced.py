"""A control problem whose step and reward are called untraced, on one replica for each rollout."""

import itertools
from dataclasses import dataclass

import numpy as np

from samplecx import validation
from samplecx.compiler.tracing.call import CallSpec, format_error_location
from samplecx.errors import InputError
from samplecx.problems.blackbox.problem import OPERATIONS_PER_MICROSECOND, BlackBoxProblem, Simulator, VectorEnvironment
from samplecx.problems.blackbox.replicas import Replicas, ReplicaSpec, Trial
from samplecx.problems.control.problem import ControlProblem


def convert_to_black_box(problem: ControlProblem) -> BlackBoxProblem:
    calls = problem.build_calls()
    simulator = UntracedSimulator(problem, calls["step"][0], calls["reward"][0])
    size = calls["policy"][0].output_sizes[0]
    horizon, gamma = problem.horizon, problem.gamma
    return BlackBoxProblem(simulator, problem.policy, problem.s0, size, is_discrete=False, horizon=horizon, gamma=gamma)


@dataclass(frozen=True, eq=False)
class UntracedSimulator(Simulator):
    problem: ControlProblem
    step: CallSpec
    reward: CallSpec
    can_terminate = False
    batch_size = 128
    step_operation_count = 6 * OPERATIONS_PER_MICROSECOND
    action_limits = None

    def create_replica_spec(self, run_trial: Trial) -> ReplicaSpec:
        """Return a spec with `run_trial` whose objects are `step`, `reward` and their `rng`, reseeded per replica."""
        objects = self.step.function, self.reward.function, np.random.default_rng(0)
        source = "an argument called rng"
        return ReplicaSpec("step or reward", objects, run_trial, source, is_reusable=False, is_interleaved=True)

    def create_vector_env(self, size: int) -> _UntracedVectorEnvironment:
        return _UntracedVectorEnvironment(self, self.problem, size)


@dataclass(eq=False)
class _UntracedVectorEnvironment(VectorEnvironment):
    simulator: UntracedSimulator
    problem: ControlProblem
    size: int

    def start_episodes(self, seed: int, replicas: Replicas) -> np.ndarray:
        self.replicas = replicas
        [self.rng] = np.random.default_rng(seed).spawn(1)
        self.states = self._add_noise(self.problem.s0, "start", 0)
        self.physical = list(self._add_noise(self.problem.randomization_means, "physical", 0))
        return self._add_noise(self.states, "observation", 0)

    def _add_noise(self, values: np.ndarray, name: str, t: int) -> np.ndarray:
        count = len(self.replicas.objects)
        values = np.broadcast_to(values, (count, values.shape[-1])).copy()
        if (noise := self.problem.noises.get(name)) and (scale := noise.get_scale(t)).any():
            normals = self.rng.standard_normal((*noise.normals_shape, count))
            values += noise.transform_normals(normals, np.diag(scale) if scale.ndim == 1 else scale).T
        return values

    def apply_actions(self, t: int, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Call `reward`, then `step` unless `t` is the last step, on each replica with copies of the arguments.

        A rollout that has overflowed remains NaN, as in a kernel, and is not passed to the user's code again.
        """
        is_last = t + 1 == self.problem.horizon
        rewards, next_states = np.full(len(actions), np.nan), np.full(self.states.shape, np.nan)
        reward_call, step_call, shape = self.simulator.reward, self.simulator.step, self.states.shape[1:]
        is_finite = (np.isfinite(self.states).all(axis=1) & np.isfinite(actions).all(axis=1)).tolist()
        arguments = self.states.copy(), actions.copy(), self.states.copy(), actions.copy(), self.physical
        rows = enumerate(zip(self.replicas.objects, *arguments, strict=True))
        for i, ((step, reward, rng), reward_s, reward_a, s, a, physical) in itertools.compress(rows, is_finite):
            if self.replicas.activate:
                self.replicas.activate(i)
            try:
                [result] = (call := reward_call).invoke(reward, t, reward_s, reward_a, physical, rng)
                rewards[i] = result if isinstance(result, float) else _flatten_result(result, 1)[0]
                if not is_last:
                    [result] = (call := step_call).invoke(step, t, s, a, physical, rng)
                    is_flat = type(result) is np.ndarray and result.shape == shape
                    next_states[i] = result if is_flat else _flatten_result(result, shape[0])
            except OverflowError:
                continue
            except Exception as error:
                cause = f"{type(error).__name__}: {validation.format_error(error)}"
                raise InputError(f"{call.name} fails at t = {t}{format_error_location(error)}: {cause}") from error
        if is_last:
            return self.states, rewards, np.zeros(len(actions), bool)
        self.states = self._add_noise(next_states, "process", t)
        return self._add_noise(self.states, "observation", t + 1), rewards, np.zeros(len(actions), bool)


def _flatten_result(result: object, size: int) -> np.ndarray:
    if result is None or (values := np.asarray(result)).size != size:
        raise InputError(f"expected a result of size {size}, got {result!r:.60}")
    return values.ravel()
