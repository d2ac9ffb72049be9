"""Tests that a copy of a simulator with native state behaves like the original, or is rejected with the cause."""

import ctypes
import multiprocessing
import os
import random
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial

import gymnasium as gym
import numpy as np
import pytest

import samplecx as sx
from samplecx.isolation.fork import call_in_child_process
from samplecx.isolation.object_graph import create_isolated_copies

COMMON_FD = sx.FD(0.25, common_noise=True)


class Engine:
    """A mock engine whose native memory contains a gain and an action limit, accessible only through methods."""

    def __init__(self):
        self._memory = (ctypes.c_double * 2)(1, 9)

    def set_value(self, index, value):
        self._memory[index] = value

    def compute_reward(self, action):
        return self._memory[0] * min(action, self._memory[1])


class Bandit(gym.Env, gym.utils.EzPickle):
    """An environment whose reward has the engine's gain as its derivative in the policy's bias."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-9, 9, (1,))

    def __init__(self, engine_class=Engine):
        gym.utils.EzPickle.__init__(self, engine_class)
        self.engine, self.rng = engine_class(), np.random.default_rng()

    def reset(self, seed=None, options=None):
        return [0.0], {}

    def step(self, action):
        noise = self.rng.random() + np.random.random() + random.random()
        return [0.0], self.engine.compute_reward(float(action[0])) + noise, False, False, {}


def draw_gains(env):
    return sx.draw(sx.from_gymnasium(env, horizon=10), COMMON_FD, 32)[:, -1] / 10


def test_native_handle_is_accepted_and_original_is_not_modified():
    env = Bandit()
    state, attributes = env.rng.bit_generator.state, dict(vars(env))
    assert draw_gains(env) == pytest.approx(1)
    assert env.rng.bit_generator.state == state and vars(env) == attributes


@pytest.mark.parametrize(("index", "value"), [(0, 3), (1, 0.1)], ids=["gain", "limit of large actions"])
def test_native_setting_missing_from_a_rebuilt_handle_raises_value_error(index, value):
    env = Bandit()
    env.engine.set_value(index, value)
    with pytest.raises(
        ValueError, match=r"copy of the environment returns other results: copying Bandit.*native setting"
    ):
        draw_gains(env)


def test_unverifiable_rebuilt_handle_raises_value_error(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(ValueError, match="cannot be compared with it in a forked process"):
        draw_gains(Bandit())


def create_aliased_step(kind):
    """Return a step function that writes to `target` and reads the same memory through `array`."""
    if kind == "pointer":
        array = np.zeros(1)
        target = array.ctypes.data_as(ctypes.POINTER(ctypes.c_double))
    else:
        target = (ctypes.c_double * 1)() if kind == "ctypes array" else bytearray(1)
        array = np.frombuffer(target, float if kind == "ctypes array" else np.uint8)

    def compute_next_state(s, a):
        target[0] = 0
        before, target[0] = float(array[0]), 2
        return s + a * (array[0] - before)

    return compute_next_state


@pytest.mark.parametrize("kind", ["pointer", "ctypes array", "bytearray"])
def test_array_aliasing_native_memory_raises_value_error(kind):
    step, policy = create_aliased_step(kind), sx.LinearPolicy([[-0.3]])
    problem = sx.ControlProblem(step, lambda s, a: s[0], policy, s0=[1], horizon=3, noise=0, black_box=True)
    with pytest.raises(ValueError, match="detach an array view from its native buffer"):
        sx.draw(problem, COMMON_FD, 1)


class ViewEngine(bytearray):
    """A mock of a native object that can be copied, whose property has a compiled getter and returns a view."""

    values = property(partial(np.frombuffer, dtype=float))

    def __init__(self, data=bytes(24)):
        super().__init__(data)

    def compute_reward(self, action):
        return self.values[2] * action


class RareGain(gym.Wrapper):
    """A wrapper that sets the gain through a view, for actions that no trial run takes."""

    def __init__(self, env):
        super().__init__(env)
        self.view = env.engine.values[::-2]

    def step(self, action):
        self.view[0] = 3 * (abs(action[0]) > 5)
        return self.env.step(action)


@pytest.mark.integration
def test_copied_view_of_native_property_aliases_copied_owner():
    env = RareGain(Bandit(ViewEngine))
    problem = sx.from_gymnasium(env, horizon=1)
    assert sx.draw(problem, sx.FD(6, common_noise=True), 32)[:, -1] == pytest.approx(3)
    assert not env.view.any()
    options = {"eps": 0.01, "n_max": 1, "replications": 32, "truth": [0, 3]}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        curve = sx.failure_curve(problem, sx.FD(6, common_noise=True), executor=executor, **options)
    assert not curve.failures.any()


def test_copied_struct_of_native_property_aliases_copied_owner():
    class Options(ctypes.c_double):
        values = property(np.frombuffer)

    get_options = lru_cache(Options.from_address)  # pybind11 also returns one wrapper for one address

    class Model(bytearray):
        options = property(partial(lambda self: get_options(np.frombuffer(self).ctypes.data)))

    model = Model(8)
    copied_model, options, values = create_isolated_copies(model, model.options, model.options.values)
    options.value = 2
    values += 1
    assert np.frombuffer(copied_model) == 3 and np.frombuffer(model) == 0


@pytest.mark.parametrize(
    "function", [lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: threading.Event().wait()]
)
def test_call_in_child_returns_none_on_exception_crash_or_timeout(function):
    assert call_in_child_process(function, (), 0.2) is None


def test_child_process_does_not_duplicate_buffered_output(tmp_path):
    with open(tmp_path / "log", "w") as log:
        log.write("parent ")
        assert call_in_child_process(lambda: print("child", file=log, flush=True) or 7, [log], 30) == 7
    assert (tmp_path / "log").read_text() == "parent child\n"
