"""Copies of an environment behave as the user's object does, or the error names the cause."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import FrozenLakeEnv

import samplecx as sx
from samplecx.errors import InputError
from samplecx.problems.blackbox.problem import BlackBoxProblem

COMMON_FD = sx.FD(0.25, common_noise=True)


class Accumulator(gym.Env):
    """An environment whose reward is `gain` times the sum of two actions, so d(return)/d(bias) = 2 * gain."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-9, 9, (1,))
    gain, observation = 1.0, (0.0,)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.total, self.step_count = 0.0, 0
        return self.observation, {}

    def step(self, action):
        assert self.step_count < 2 and self.action_space.contains(action)
        self.total, self.step_count = self.total + float(action[0]), self.step_count + 1
        is_done = self.step_count == 2
        return self.observation, is_done * self.gain * self.total, is_done, False, {}


class Rebuilt(Accumulator, gym.utils.EzPickle):
    def __init__(self):
        gym.utils.EzPickle.__init__(self)


class Native(Accumulator):
    total = property(lambda self: self.memory[0], lambda self, value: self.memory.__setitem__(0, value))

    def __init__(self):
        self.memory = ctypes.pointer(ctypes.c_double())


class RebuiltNative(Native, gym.utils.EzPickle):
    def __init__(self):
        Native.__init__(self)
        gym.utils.EzPickle.__init__(self)


def draw_gains(env, size=64, **options):
    return sx.draw(sx.from_gymnasium(env, horizon=5), COMMON_FD, size, **options)[:, -1] / 2


@pytest.mark.parametrize("cls", [Accumulator, Rebuilt, Native, RebuiltNative])
def test_attributes_and_closures_apply_to_each_environment_copy(cls):
    env = cls()
    env.gain, env.total = 3.0, 7.0
    wrapped = gym.wrappers.TransformReward(env, lambda reward: reward + (env.step_count == 2) * env.total)
    assert draw_gains(gym.wrappers.RecordEpisodeStatistics(wrapped)) == pytest.approx(4)
    assert not hasattr(env, "step_count") and (cls is Native or env.total == 7)


def test_instance_level_method_override_is_called():
    env = Accumulator()
    step = env.step
    env.step = lambda action: step(2 * action)
    assert draw_gains(env) == pytest.approx(2)


@pytest.mark.integration
def test_attribute_set_after_construction_is_copied_to_worker_process():
    env = gym.make("Pendulum-v1").unwrapped
    env.__class__ = type("Pendulum", (type(env), gym.utils.EzPickle), {})
    gym.utils.EzPickle.__init__(env)
    env.g = 1.0
    problem, options = sx.from_gymnasium(env, horizon=3), {"eps": 9, "n_max": 2, "replications": 64, "truth": [0] * 4}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        remote = sx.failure_curve(problem, sx.PG(1, "none"), executor=executor, **options)
    assert remote.failures.tolist() == sx.failure_curve(problem, sx.PG(1, "none"), **options).failures.tolist()


GAIN_SOURCES = {
    "private": lambda env, seed: env.rng.random(),
    "np_random": lambda env, seed: env.np_random.random(),
    "space": lambda env, seed: (env.observation_space.sample()[0] + 1.0) / 2,
    "global": lambda env, seed: np.random.random(),
    "seeded global": lambda env, seed: np.random.seed(seed) or np.random.random(),
    "legacy": lambda env, seed: np.random.RandomState(seed).random(),
}


@pytest.mark.parametrize("draw_gain", GAIN_SOURCES.values(), ids=GAIN_SOURCES)
def test_each_environment_copy_has_an_independent_random_stream(draw_gain):
    class RandomGain(Accumulator):
        rng = np.random.default_rng(0)

        def reset(self, seed=None, options=None):
            self.gain = float(draw_gain(self, seed))
            return super().reset()

    state = repr(np.random.get_state())
    gains = draw_gains(RandomGain(), 256, threads=1)
    assert len(set(gains)) == 256 and gains.mean() == pytest.approx(0.5, abs=0.08) and gains.min() >= 0
    assert np.array_equal(gains, draw_gains(RandomGain(), 256, threads=3))
    assert repr(np.random.get_state()) == state and RandomGain.rng.random() == np.random.default_rng(0).random()


def test_dependence_on_earlier_episodes_raises_input_error():
    class Curriculum(Accumulator):
        def reset(self, seed=None, options=None):
            self.gain += 1
            return super().reset(seed)

    with pytest.raises(InputError, match="keeps state from one episode to the next"):
        draw_gains(Curriculum())


@pytest.mark.parametrize(
    "convert",
    [
        lambda reward, rng: (np.array([[reward]]), False, {}),
        lambda reward, rng: (np.float32(reward), np.array([False]), {"contacts": [0] * rng.integers(3)}),
        lambda reward, rng: (reward, 0, {"event": rng.choice([None, 1, "text"])}),
        lambda reward, rng: (reward, None, None),
    ],
)
def test_loosely_typed_step_results_are_accepted(convert):
    class Loose(Accumulator):
        def step(self, action):
            observation, reward, terminated, _, _ = super().step(action)
            reward, truncated, info = convert(reward, self.np_random)
            return observation, reward, terminated, truncated, info

    assert draw_gains(Loose()) == pytest.approx(1)


def create_observing_env(space, observation):
    env = Accumulator()
    env.observation_space, env.observation = space, observation
    return env


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (spaces.Box(0, 1, (2,)), [[1.5, 0.5]], [1.5, 0.5]),
        (spaces.Box(0, 9, (1,), int), 3.0, [3]),
        (spaces.Discrete(2, start=-1), 0, [0, 1]),
        (spaces.Dict(a=spaces.MultiDiscrete([2]), b=spaces.MultiBinary(1)), {"b": [1], "a": [1.0]}, [0, 1, 1]),
        (spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, ())]), [np.array(0), 0.5], [1, 0, 0.5]),
    ],
)
def test_observation_is_passed_to_policy_unchanged(space, observation, expected):
    problem = sx.from_gymnasium(create_observing_env(space, observation), horizon=2)
    assert sx.draw(problem, COMMON_FD, 1)[0, :-1] / 2 == pytest.approx(expected)


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (spaces.Box(0, 1, (3,)), [0.5]),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2))),
        (spaces.Box(0, 1, (1,)), None),
        (spaces.Box(0, 9, (1,), int), [0.5]),
        (spaces.Discrete(3), -1),
        (spaces.Discrete(3), 1.5),
        (spaces.MultiDiscrete([2, 2]), [2, 0]),
        (spaces.MultiBinary(1), [0.5]),
        (spaces.Dict(a=spaces.Discrete(2)), {"a": 0, "b": 1}),
        (spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (2,))]), ([0, 0], [0])),
    ],
)
def test_observation_outside_its_space_raises_input_error(space, observation):
    with pytest.raises(InputError, match="does not match its observation_space"):
        draw_gains(create_observing_env(space, observation))


@pytest.mark.parametrize("options", [{}, {"scheme": "forward", "directions": "sphere"}, {"scheme": "one-point"}])
def test_step_below_action_resolution_raises_input_error(options):
    def draw_slopes(bias, dtype):
        env = Accumulator()
        env.action_space = spaces.Box(-9, 9, (1,), dtype)
        return sx.draw(sx.from_gymnasium(env, horizon=2, theta=[0, bias]), sx.FD(1e-7, **options), 32)

    with pytest.raises(InputError, match=r"step=1e-07 is too small.*float32"):
        draw_slopes(3, np.float32)
    assert draw_slopes(3, np.float64)[:, 1].all()
    assert draw_slopes(0, np.float32)[:, 1].mean() == pytest.approx(2, rel=0.4)


def test_time_limit_is_the_default_horizon_of_a_tabular_environment():
    limited = gym.wrappers.TimeLimit(gym.make("FrozenLake-v1"), 9)
    assert sx.from_gymnasium(limited, gamma=0.9).target_horizon == 9
    assert sx.load("gym:FrozenLake-v1", gamma=0.99).target_horizon == 100
    assert sx.load("gym:FrozenLake-v1", gamma=0.99, horizon=300).target_horizon == 300
    assert sx.load("gym:FrozenLake-v1", gamma=0.99, target="infinite").target_horizon is None
    with pytest.raises(InputError, match="time limit, 9"):
        sx.from_gymnasium(limited, gamma=0.9, horizon=10)


def test_builtin_transition_table_is_used_only_if_step_and_reset_are_not_overridden():
    class Renamed(FrozenLakeEnv):
        pass

    class Logged(FrozenLakeEnv):
        def step(self, action):
            return super().step(action)

    class TimeLimit(gym.RewardWrapper):
        def reward(self, reward):
            return -reward

    patched = FrozenLakeEnv()
    patched.reset = lambda **_: (setattr(patched, "s", 14) or 14, {})
    assert isinstance(sx.from_gymnasium(Renamed(), gamma=0.9), sx.TabularProblem)
    assert isinstance(sx.from_gymnasium(Logged(), gamma=0.9, black_box=False), sx.TabularProblem)
    for env in (Logged(), TimeLimit(FrozenLakeEnv()), patched):
        assert isinstance(sx.from_gymnasium(env, gamma=0.9, horizon=5), BlackBoxProblem)
    with pytest.raises(InputError, match="reset returned state 14"):
        sx.from_gymnasium(patched, gamma=0.9, black_box=False)


class Coin(gym.Env):
    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)
    initial_state_distrib = (1, 0)

    def __init__(self, probability=0.5, cost=0):
        self.P = [[[(0.5, 0, 0.1 * a, False), (0.5, 1, 1, True)] for a in range(2)]] * 2
        self.probability, self.cost = probability, cost

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        _, state, reward, terminated = self.P[0][action][int(self.np_random.random() < self.probability)]
        return state, reward - self.cost, terminated, False, {}


def test_custom_transition_table_is_validated_against_the_step_method():
    assert isinstance(sx.from_gymnasium(Coin(), gamma=0.9), sx.TabularProblem)
    for env in (Coin(probability=0.6), Coin(cost=0.01)):
        assert isinstance(sx.from_gymnasium(env, gamma=0.9, horizon=5), BlackBoxProblem)
        with pytest.raises(InputError, match=r"black box because action . in state 0 returned"):
            sx.from_gymnasium(env, gamma=0.9)
