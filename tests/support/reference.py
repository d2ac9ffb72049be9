"""Plain NumPy reference implementations of the kernels, which use the same random numbers."""

import numpy as np

import samplecx as sx
from samplecx.compiler.codegen.rng import Streams
from samplecx.compiler.codegen.ziggurat import emit_normals
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampler import build_kernel_sampler
from samplecx.runtime.sampling import draw_rows


def _emit_normals(code, _):
    size = code.get_scalar("size", code.count.element_type)
    emit_normals(code, code.tile, code.count * size)


def draw_samples(sampler, replications, streams):
    with ChunkExecutor() as executor:
        return draw_rows(executor, sampler, streams, replications, "")


def draw_normals(replications, size, seed=0, stage="draw", lanes=16):
    """Return the first `size` standard normals of each replication's stream."""
    sampler = build_kernel_sampler(_emit_normals, None, {"size": size}, lanes=lanes, dimension=size, operations=size)
    return draw_samples(sampler, replications, Streams(seed).derive_child(stage))


def split_noise(problem, z, action_noise=None):
    """Return one rollout's Gaussian noise by source, consuming the normals `z` in the kernel's order."""
    horizon, noise = problem.horizon, {}
    for name, steps in (("process", horizon - 1), ("start", 1), ("observation", horizon)):
        scales = problem.noises[name].scales
        scales = np.broadcast_to(scales, (max(steps, len(scales)), *scales.shape[1:]))[:steps]
        noise[name] = np.zeros((horizon, problem.s0.size))
        for t in range(steps):
            if scales[t:].any():
                unit = np.array([next(z) for _ in problem.s0])
                noise[name][t] = scales[t] * unit if scales[t].ndim == 1 else scales[t] @ unit
    first, second = ([next(z) for _ in problem.ranges] for _ in range(2))
    uniform = np.exp(-(np.square(first) + np.square(second)) / 2)
    noise["physical"] = np.array(
        [low + (high - low) * u for (low, high), u in zip(problem.ranges.values(), uniform, strict=True)]
    )
    size = problem.build_calls()["policy"][0].output_sizes[0]
    noise["action"] = np.array(
        [[action_noise * next(z) if action_noise else 0.0 for _ in range(size)] for _ in range(horizon)]
    )
    return noise


def compute_action(problem, theta, t, observation, memory, xp=np):
    policy = problem.policy
    theta = theta.reshape(policy.theta.shape)
    if policy.memory is not None:
        action, memory = policy.fn(theta, observation, memory)
        return xp.atleast_1d(action), memory
    return xp.atleast_1d(policy.fn(theta[t] if policy.is_open_loop else theta, observation)), None


def simulate_rollout(problem, theta, noise, calls, xp=np):
    """Return the states and the discounted rewards of one rollout at `theta`."""
    step, reward = (calls[name][0] for name in ("step", "reward"))
    s, memory, states, rewards = problem.s0 + noise["start"][0], problem.policy.memory, [], []
    for t in range(problem.horizon):
        a, memory = compute_action(problem, theta, t, s + noise["observation"][t], memory, xp)
        a = a + noise["action"][t]
        states.append(s)
        rewards.append(problem.gamma**t * xp.sum(reward.invoke(reward.function, t, s.copy(), a, noise["physical"])[0]))
        s = step.invoke(step.function, t, s.copy(), a, noise["physical"])[0] + noise["process"][t]
    return states, rewards


def differentiate_numerically(function, theta, step=1e-4):
    """Return the derivatives of `function` at `theta`, by fourth-order central differences."""
    rows = []
    for offset in step * np.eye(theta.size):
        near, far = (np.subtract(function(theta + k * offset), function(theta - k * offset)) for k in (1, 2))
        rows.append((8 * near - far) / (12 * step))
    return np.array(rows)


def compute_mb_draws(problem, size, seed=0):
    calls, rows = problem.build_calls(), []
    for z in draw_normals(size, 4 * problem.horizon * problem.s0.size + 20, seed):
        noise = split_noise(problem, iter(z))
        rows.append(
            differentiate_numerically(
                lambda theta, noise=noise: sum(simulate_rollout(problem, theta, noise, calls)[1]), problem.theta, 1e-5
            )
        )
    return np.array(rows)


def is_within_sampling_error(sample, mean, sigmas=4.5):
    return (np.abs(sample.mean(axis=0) - mean) <= sigmas * sample.std(axis=0) / np.sqrt(len(sample)) + 1e-9).all()


def create_noise_problem(noise, dimension=1):
    """Return a problem on which one MB draw is one value of `noise`."""
    return sx.ControlProblem(
        lambda s, a: s,
        lambda s, a: s @ a,
        sx.Policy(lambda theta, s: theta, np.zeros(dimension)),
        s0=np.zeros(dimension),
        horizon=1,
        noise=0,
        start_noise=noise,
    )
