"""The adapter that runs a Gymnasium environment as a black-box simulator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
lazy import gymnasium

from samplecx.errors import InputError
from samplecx.problems.blackbox.problem import OPERATIONS_PER_MICROSECOND, Simulator, VectorEnvironment
from samplecx.problems.blackbox.replicas import Replicas, ReplicaSpec, Trial
from samplecx.readers.base import convert_user_error

_SEED_LIMIT = 1 << 31  # an environment may pass its seed on to a library that takes a 32-bit integer


@dataclass(frozen=True, eq=False)
class GymnasiumSimulator(Simulator):
    env: Any
    is_vectorised: bool  # run the array implementation from `gymnasium.make_vec` instead of copies of `env`
    can_terminate = True

    @property
    def batch_size(self) -> int:
        return 2048 if self.is_vectorised else 32

    @property
    def step_operation_count(self) -> float:
        return OPERATIONS_PER_MICROSECOND * (0.25 if self.is_vectorised else 25)

    @property
    def action_limits(self) -> tuple[np.ndarray, np.ndarray] | None:
        space = self.env.action_space
        return None if hasattr(space, "n") else (space.low.ravel(), space.high.ravel())

    def create_replica_spec(self, run_trial: Trial) -> ReplicaSpec:
        objects = () if self.is_vectorised else (self.env,)
        source = "self.np_random"
        return ReplicaSpec("the environment", objects, run_trial, source, is_reusable=True, is_interleaved=True)

    def create_vector_env(self, size: int) -> VectorEnvironment:
        return _NativeVectorEnv(self.env, size) if self.is_vectorised else _ReplicaVectorEnv(self.env, size)


def _convert_actions(space: gymnasium.Space, actions: np.ndarray) -> np.ndarray:
    if hasattr(space, "n"):
        return (actions + space.start).astype(space.dtype)
    return np.clip(actions.reshape(-1, *space.shape), space.low, space.high).astype(space.dtype)


@dataclass(eq=False)
class _NativeVectorEnv(VectorEnvironment):
    """An adapter for Gymnasium's native vectorised implementation of `env`."""

    env: Any
    size: int

    def start_episodes(self, seed: int, replicas: Replicas) -> np.ndarray:
        self.vector_env = gymnasium.make_vec(self.env.spec, len(replicas.objects))
        return np.array(self.vector_env.reset(seed=seed)[0], float).reshape(self.vector_env.num_envs, -1)

    def apply_actions(self, t: int, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        actions = _convert_actions(self.vector_env.single_action_space, actions)
        observations, rewards, terminated, truncated, _ = self.vector_env.step(actions)
        return np.array(observations, float).reshape(len(actions), -1), np.array(rewards, float), terminated | truncated


class _ReplicaVectorEnv(VectorEnvironment):
    """An adapter that steps the replicas sequentially. `SyncVectorEnv` would also batch `info`, which may fail."""

    def __init__(self, env: gymnasium.Env, size: int) -> None:
        self.size = size
        self.action_space = env.action_space
        self.observation_size = gymnasium.spaces.flatdim(env.observation_space)
        self.flatten = _create_flattener(env.observation_space)

    def start_episodes(self, seed: int, replicas: Replicas) -> np.ndarray:
        self.envs = [env for (env,) in replicas.objects]
        self.activate = replicas.activate
        self.ended = np.zeros(len(self.envs), bool)
        observations = np.zeros((len(self.envs), self.observation_size))
        seeds = np.random.default_rng(seed).integers(_SEED_LIMIT, size=len(self.envs)).tolist()
        for i, env in enumerate(self.envs):
            if self.activate:
                self.activate(i)
            try:
                result = env.reset(seed=seeds[i])
                if not (isinstance(result, tuple | list) and len(result) == 2):
                    raise InputError(f"reset must return (observation, info), got {result!r:.60}")
                observations[i] = self.flatten(result[0])
            except Exception as error:
                raise convert_user_error("the environment's reset failed", error) from error
        return observations

    def apply_actions(self, t: int, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        observations = np.zeros((len(actions), self.observation_size))
        rewards = np.zeros((len(actions), 1))
        actions = _convert_actions(self.action_space, actions)
        for i in np.flatnonzero(~self.ended).tolist():
            if self.activate:
                self.activate(i)
            try:
                observation, reward, terminated, truncated, _ = self.envs[i].step(actions[i])
                if reward is None:
                    raise InputError("step must return a numeric reward, got None")
                rewards[i] = reward
                if terminated or truncated:  # no action depends on the last observation
                    self.ended[i] = True
                else:
                    observations[i] = self.flatten(observation)
            except Exception as error:
                raise convert_user_error(f"the environment's step failed for t={t}", error) from error
        return observations, rewards[:, 0], self.ended


def _create_flattener(space: gymnasium.Space) -> Callable[[object], np.ndarray]:
    """Return `gymnasium.spaces.flatten` for `space`, with a check for values that it would round, wrap or reorder."""
    spaces = gymnasium.spaces
    shape = space.shape

    def reject_observation(observation: object) -> NoReturn:
        detail = f" of shape {observation.shape}" if isinstance(observation, np.ndarray) else ""
        raise InputError(f"observation {observation!r:.60}{detail} does not match its observation_space {space!s:.80}")

    def flatten_box(observation: object) -> np.ndarray:
        values = np.asarray(observation)  # neither clipped to the bounds of `space` nor cast to its dtype
        has_wrong_shape = values.shape != shape and values.squeeze().shape != tuple(n for n in shape if n != 1)
        is_fractional = space.dtype.kind != "f" and values.dtype.kind == "f" and (values % 1).any()
        if has_wrong_shape or observation is None or is_fractional:
            reject_observation(observation)
        return values.ravel()

    def encode_one_hot(observation: object) -> np.ndarray:
        values = np.asarray(observation)
        if values.size != 1 or values.dtype.kind not in "biuf" or values.item() - start not in range(size):
            reject_observation(observation)
        encoded = np.zeros(size)
        encoded[int(values.item()) - start] = 1
        return encoded

    def flatten_parts(observation: Any) -> np.ndarray:
        if set(observation.keys() if hasattr(observation, "keys") else range(len(observation))) != flatteners.keys():
            reject_observation(observation)
        return np.concatenate([flatten(observation[key]) for key, flatten in flatteners.items()])

    def flatten_generic_space(observation: object) -> np.ndarray:
        value = observation
        if shape and (values := np.asarray(observation)).size == math.prod(shape):
            value = values.astype(space.dtype) if np.array_equal(values.astype(space.dtype), values) else values
        if not space.contains(value):
            reject_observation(observation)
        return spaces.flatten(space, value)

    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        flatteners = {key: _create_flattener(part) for key, part in parts}
        return flatten_parts
    if isinstance(space, spaces.Discrete):
        start, size = int(space.start), int(space.n)
        return encode_one_hot
    return flatten_box if isinstance(space, spaces.Box) else flatten_generic_space
