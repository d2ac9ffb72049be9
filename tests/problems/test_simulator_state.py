"""Tests of black boxes and samplers that have hidden state or their own random generators."""

import collections
import ctypes
import functools
import itertools
import random
import threading
import time
import types

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import samplecx as sx

COMMON_FD = sx.FD(0.01, common_noise=True)


def create_problem(step, reward=lambda s, a: -(s[0] ** 2), horizon=6, noise=0):
    policy = sx.LinearPolicy([[-0.3]])
    return sx.ControlProblem(step, reward, policy, s0=[1.0], horizon=horizon, noise=noise, black_box=True)


def compute_plain_slope(create_step):
    def compute_return(gain):
        step, s, total = create_step(), np.ones(1), 0.0
        for _ in range(6):
            total, s = total - s[0] ** 2, step(s, gain * s)
        return total

    return (compute_return(-0.29) - compute_return(-0.31)) / 0.02


def create_delay_queue():
    queue = collections.deque([np.zeros(1)] * 2)
    return lambda s, a: (queue.append(a), 0.9 * s + queue.popleft())[1]


def create_clock():
    clock = itertools.count()
    return lambda s, a: 0.9 * s + a * np.cos(next(clock))


def create_array_filter():
    state = np.zeros(300_000)

    def compute_next_state(s, a):
        state[0] = 0.5 * state[0] + a[0]
        return 0.9 * s + state[0]

    return compute_next_state


def create_class_counter():
    class Plant:
        call_count = 0

        def step(self, s, a):
            Plant.call_count += 1
            return 0.9 * s + a / Plant.call_count

    return Plant().step


def create_module_counter():
    source = "n = 0\ndef step(s, a):\n global n\n n += 1\n return 0.9 * s + a / n"
    exec(source, vars(module := types.ModuleType("plant")))
    return lambda s, a: module.step(s, a)


def create_self_seeding_step():
    started = []

    def compute_next_state(s, a):
        if not started:
            started.append((np.random.seed(7), random.seed(7)))
        return 0.9 * s + a + np.random.normal() + random.gauss()

    return compute_next_state


@pytest.mark.parametrize(
    "create_step",
    [
        create_delay_queue,
        create_clock,
        create_array_filter,
        create_class_counter,
        create_module_counter,
        create_self_seeding_step,
    ],
)
def test_each_rollout_starts_from_initial_simulator_state(create_step):
    problem = create_problem(step := create_step())
    assert sx.draw(problem, COMMON_FD, 64) == pytest.approx(compute_plain_slope(create_step))
    assert step(np.ones(1), np.ones(1)) == create_step()(np.ones(1), np.ones(1))


@pytest.mark.parametrize("create_flags", [list, lambda: np.zeros(1), lambda: [0.0] * 500])
def test_rare_state_change_does_not_leak_between_rollouts(create_flags):
    """The trial runs are unlikely to see the write. The return counts the steps after the first rare event."""

    def create_step(flags):
        def compute_next_state(s, a, rng):
            if rng.random() < 0.01:
                flags[:1] = [1.0]
            return a + (len(flags) and flags[0]) * (a + 1)

        return compute_next_state

    flags, reward = create_flags(), lambda s, a: s[0]
    problem = create_problem(create_step(flags), reward, horizon=3)
    draws = sx.draw(problem, COMMON_FD, 2000)[:, 0]
    assert np.mean(~np.isclose(draws, 1 - 0.6)) == pytest.approx(1 - 0.99**2, abs=0.012)
    assert not np.any(flags)


def test_rollouts_sharing_a_handle_that_resets_at_the_first_step_are_not_interleaved():
    memory = ctypes.c_double()

    def compute_next_state(s, a, t):
        memory.value = a[0] + 0.5 * memory.value * (t > 0)
        return 0.9 * s + memory.value

    assert sx.draw(create_problem(compute_next_state), COMMON_FD, 32) == pytest.approx(
        compute_plain_slope(create_array_filter)
    )


def create_noise_sources():
    generator, legacy, python = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    frozen, imported = scipy.stats.norm(), np.random.standard_normal
    values = pd.Series([-1.0, 1.0])
    return {
        "np.random": lambda: np.random.normal(),
        "imported": imported,
        "random": lambda: random.gauss(),
        "scipy": lambda: frozen.rvs(),
        "inside a library": lambda: values.sample().iloc[0],
        "Generator": generator.normal,
        "RandomState": legacy.normal,
        "Random": python.gauss,
        "spawned": lambda: generator.spawn(1)[0].normal(),
    }


def get_global_states():
    return repr(np.random.get_state()), np.random.get_bit_generator(), random.getstate()


@pytest.mark.parametrize("name", create_noise_sources())
def test_generator_draws_are_independent_and_determined_by_seed(name):
    draw_noise = create_noise_sources()[name]
    black_box = create_problem(lambda s, a: a * draw_noise(), lambda s, a: s[0], horizon=2)
    states = get_global_states()
    samples = sx.from_sampler(lambda rng, size: [draw_noise() for _ in range(size)])
    for problem, estimator in ((black_box, COMMON_FD), (samples, None)):
        draws = sx.draw(problem, estimator, 400, threads=1)[:, 0]
        assert (draws.mean(), draws.var()) == pytest.approx((0, 1), abs=0.25)
        assert len(set(draws.round(9))) == (2 if name == "inside a library" else 400)
        assert np.array_equal(draws, sx.draw(problem, estimator, 400, threads=3)[:, 0])
        assert not np.array_equal(draws[:32], sx.draw(problem, estimator, 32, seed=1)[:, 0])
    assert get_global_states() == states


@pytest.mark.parametrize("draw_noise", [lambda rng, size: rng.normal(size=size), lambda _, size: np.random.randn(size)])
def test_common_noise_is_unaffected_by_extra_draws_in_another_rollout(draw_noise):
    """Rollouts near s = 0 draw a different count of numbers at the two values of theta."""

    def compute_next_state(s, a, rng):
        return s + a + draw_noise(rng, 1 + (s[0] > 0))[0]

    draws = sx.draw(create_problem(compute_next_state, lambda s, a: s[0], horizon=4), COMMON_FD, 512)
    assert np.mean(np.abs(draws) > 20) < 0.02


def test_global_generator_state_advanced_by_another_thread_is_not_reset():
    values, stop = [], threading.Event()

    def draw_until_stopped():
        while not stop.wait(1e-4):
            values.append(np.random.random())

    thread = threading.Thread(target=draw_until_stopped)
    thread.start()
    try:
        sx.draw(create_problem(lambda s, a, rng: (time.sleep(1e-4), s + a + rng.random())[1]), COMMON_FD, 32)
    finally:
        stop.set()
        thread.join()
    assert len(set(values)) == len(values) > 10


@pytest.mark.parametrize(
    ("draw_noise", "message"),
    [
        (lambda: np.random.default_rng().normal(), "unseeded random generator"),
        (time.perf_counter_ns, "a clock"),
        ((float(x) for x in itertools.count()).__next__, "refers to generator"),
    ],
)
def test_irreproducible_simulator_raises_value_error(draw_noise, message):
    with pytest.raises(ValueError, match=f"step or reward returns different results for the same seed.*{message}"):
        sx.draw(create_problem(lambda s, a: s + a + draw_noise() % 1000), COMMON_FD, 32)
    with pytest.raises(ValueError, match=f"the sampler returns different results for the same seed.*{message}"):
        sx.draw(sx.from_sampler(lambda rng, size: np.full(size, draw_noise() % 1000)), 32)


@pytest.mark.parametrize("is_native", [False, True])
def test_sampler_with_scratch_state_matches_a_stateless_sampler(is_native):
    class Sampler:
        def __init__(self):
            self.scale = ctypes.c_double() if is_native else collections.UserDict()
            self.call_count = 0

        def __call__(self, rng, size):
            self.scale.value, self.call_count = rng.random(), self.call_count + 1
            time.sleep(1e-3)
            return self.scale.value * rng.random(size)

    sampler = Sampler()
    expected = sx.draw(sx.from_sampler(lambda rng, size: rng.random() * rng.random(size)), 20_000)
    assert np.array_equal(sx.draw(sx.from_sampler(sampler), 20_000, threads=4), expected)
    assert sampler.call_count == 0


def create_cursor():
    data, position = np.arange(1e5), 0

    def draw_samples(rng, size):
        nonlocal position
        position += size
        return data[position - size : position]

    return draw_samples


def create_cached_constant():
    cache = {}
    return lambda rng, size: rng.normal(size=size) + cache.setdefault("mean", rng.normal())


@pytest.mark.parametrize("create_sampler", [create_cursor, create_cached_constant])
def test_sampler_that_depends_on_earlier_calls_raises_value_error(create_sampler):
    with pytest.raises(ValueError, match="keeps state from one call to the next"):
        sx.draw(sx.from_sampler(create_sampler()), 100)


def test_sampler_with_a_fixed_seed_raises_value_error():
    with pytest.raises(ValueError, match="same sequence of draws at every call"):
        sx.draw(sx.from_sampler(lambda rng, size: np.random.default_rng(0).random(size)), 100)


def test_lazy_sampler_initialisation_count_is_bounded(capsys):
    class Sampler:
        data = generator = None

        def __call__(self, rng, size):
            if self.data is None:
                print("loading")
                self.data, self.generator = np.arange(1e6), np.random.default_rng()
            return self.generator.choice(self.data, size) + self.generator.random(size)

    problem = sx.from_sampler(Sampler())
    draws = sx.draw(problem, 100_000)
    assert capsys.readouterr().out.count("loading") <= 4
    assert len(np.unique(draws)) == len(draws) and np.array_equal(draws, sx.draw(problem, 100_000))


def test_sampler_can_draw_from_a_black_box_problem():
    black_box = create_problem(lambda s, a: a * np.random.normal(), lambda s, a: s[0], horizon=2)
    problem = sx.from_sampler(lambda rng, size: sx.draw(black_box, COMMON_FD, size, int(rng.integers(1 << 30))))
    assert len(np.unique(sx.draw(problem, 64))) == 64


FORKING_SCRIPT = """
import os, signal, threading, time, numpy as np, samplecx as sx

def draw_gradients(step):
    problem = sx.ControlProblem(step, lambda s, a: s[0], sx.LinearPolicy(1), s0=[1], horizon=2, noise=0, black_box=True)
    return sx.draw(problem, sx.FD(0.1), 32)

def take_step(s, a):
    return a * np.random.normal()

def take_blocking_step(s, a):
    if threading.current_thread().name.startswith("ThreadPool"):
        is_running.set()
        may_finish.wait()
    return take_step(s, a)

expected, is_running, may_finish = draw_gradients(take_step), threading.Event(), threading.Event()
generator = np.random.get_bit_generator()
threading.Thread(target=draw_gradients, args=[take_blocking_step]).start()
is_running.wait()
if not (pid := os.fork()):
    signal.alarm(30)
    is_restored = np.random.get_bit_generator() is generator
    os._exit(0 if is_restored and np.array_equal(draw_gradients(take_step), expected) else 1)
may_finish.set()
print(os.waitpid(pid, 0)[1])
"""


@pytest.mark.integration
def test_child_process_forked_during_a_rollout_can_run_a_black_box_simulator(python):
    assert python("-c", FORKING_SCRIPT).stdout == "0\n"


POOL_SCRIPT = """
import multiprocessing, numpy as np, samplecx as sx

WEIGHTS = np.ones(2)

def scale_weights(seed):
    return WEIGHTS * seed

def draw_samples(rng, size):
    return pool.map(scale_weights, rng.random(size))

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(len(np.unique(sx.draw(sx.from_sampler(draw_samples), 64))))
"""


@pytest.mark.integration
def test_sampler_can_submit_its_functions_to_a_process_pool(python):
    assert python("-c", POOL_SCRIPT).stdout == "64\n"


@pytest.mark.parametrize("draw_noise", [np.random.random, random.random, functools.partial(np.random.normal, 0)])
def test_problem_construction_preserves_global_generator_state(draw_noise):
    state = repr(np.random.get_state()), random.getstate()
    create_problem(lambda s, a: s + a + draw_noise()).with_settings(horizon=3)
    assert (repr(np.random.get_state()), random.getstate()) == state


def create_policy_problem(policy):
    return sx.ControlProblem(lambda s, a: s, lambda s, a: a[0], policy, s0=[1.0], horizon=40, noise=0, black_box=True)


def test_policy_with_a_call_counter_raises_value_error():
    counter = itertools.count()
    policy = sx.Policy(lambda theta, s: theta * s * (next(counter) < 30), [1.0])
    with pytest.raises(ValueError, match="policy changes with the number of earlier calls"):
        sx.draw(create_policy_problem(policy), COMMON_FD, 1)


def apply_saturation(x):
    return np.sign(x) * np.minimum(np.abs(x), 2)


@pytest.mark.parametrize(
    "create_policy",
    [
        lambda activate: sx.Policy(lambda theta, s: activate(theta @ s), [[0.0]]),
        lambda activate: sx.Policy(lambda theta, s, m: (activate(m), m / 2 + theta @ s), [[0.0]], memory=[0.0]),
    ],
    ids=["memoryless", "recurrent"],
)
def test_policy_gradient_at_a_nondifferentiable_point_averages_one_sided_derivatives(create_policy):
    actual, expected = (
        sx.draw(create_policy_problem(create_policy(activate)), sx.PG(0.5, "none"), 32)
        for activate in (apply_saturation, lambda x: x)
    )
    assert actual == pytest.approx(expected, abs=1e-6) and expected.all()
