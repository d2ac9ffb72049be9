"""The benchmark workloads, each as a samplecx problem with its estimator and as hand-written JAX."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import jax
import jax.numpy as jnp
import jax_baseline as baseline
import jax_normals
import numpy as np
from jax import lax

import samplecx as sx


@dataclass(frozen=True)
class WorkloadPair:
    problem: sx.ControlProblem | sx.TabularProblem
    estimator: object
    baseline: baseline.Workload


def create_pendulum(layers, horizon):
    def take_step(s, a):
        speed = s[1] + 0.05 * (np.sin(s[0]) + a[0])
        return np.array([s[0] + 0.05 * speed, speed])

    def compute_reward(s, a):
        return -(s[0] ** 2 + 0.1 * s[1] ** 2 + 0.001 * a[0] ** 2)

    return sx.ControlProblem(take_step, compute_reward, sx.MLPPolicy(layers), s0=[1, 0], horizon=horizon, noise=0.01)


def build_shallow_pendulum(hidden=100, horizon=50):
    w, b, v, c = baseline.create_pendulum_weights(hidden)
    return WorkloadPair(create_pendulum([(w.T, b), (v, c)], horizon), "mb", baseline.build_pendulum_mb(hidden, horizon))


def build_deep_pendulum(widths=(2, 64, 64, 1), horizon=50, batch_size=32):
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=(b, a)) / a, 0.1 * rng.normal(size=b)) for a, b in pairwise(widths)]

    def estimate_gradient(z):
        """Compute each layer's cotangents in one reverse pass and sum them by one product, the fastest form found."""

        def compute_return(probes):
            def take_step(s, step_inputs):
                zt, offsets = step_inputs
                x, activations = s, []
                for i, ((w, b), offset) in enumerate(zip(layers, offsets, strict=True)):
                    activations.append(jax.nn.relu(x) if i else x)
                    x = w @ activations[-1] + b + offset
                speed = s[1] + 0.05 * (jnp.sin(s[0]) + x[0])
                reward = -(s[0] ** 2 + 0.1 * s[1] ** 2 + 0.001 * x[0] ** 2)
                return jnp.stack([s[0] + 0.05 * speed, speed]) + 0.01 * zt, (reward, activations)

            rewards, activations = lax.scan(take_step, jnp.array([1.0, 0.0]), (z, probes))[1]
            return rewards.sum(), activations

        cotangents, activations = jax.grad(compute_return, has_aux=True)(
            [jnp.zeros((horizon, len(b))) for _, b in layers]
        )
        return jnp.concatenate(
            [part for g, x in zip(cotangents, activations, strict=True) for part in ((g.T @ x).ravel(), g.sum(0))]
        )

    problem = create_pendulum(layers, horizon)
    return WorkloadPair(
        problem, "mb", baseline.Workload(estimate_gradient, (horizon, 2), problem.theta.size, batch_size)
    )


def build_pendulum_by_products(hidden=100, horizon=50, batch_size=256):
    """Return the pendulum with a baseline made of matrix products, as a ReLU network is linear for a fixed mask."""
    w, b, v, c = baseline.create_pendulum_weights(hidden)
    first = np.vstack([w, b])

    def compute_relu_mask(x, y):
        return (x[..., None] * w[0] + y[..., None] * w[1] + b > 0).astype(float)

    def compute_return(probes, z):
        def take_step(s, step_inputs):
            (x, y), (zt, probe) = s, step_inputs
            gains = compute_relu_mask(x, y) @ (first * v).T
            a = gains[0] * x + gains[1] * y + gains[2] + c[0] + probe
            speed = y + 0.05 * (jnp.sin(x) + a)
            reward = -(x * x + 0.1 * y * y + 0.001 * a * a)
            return (x + 0.05 * speed + 0.01 * zt[0], speed + 0.01 * zt[1]), (reward, x, y)

        rewards, *states = lax.scan(take_step, (jnp.float64(1), jnp.float64(0)), (z, probes))[1]
        return rewards.sum(), states

    def estimate_gradient(z):
        cotangents, (x, y) = jax.grad(compute_return, has_aux=True)(jnp.zeros(horizon), z)
        sums = jnp.stack([cotangents * x, cotangents * y, cotangents]) @ compute_relu_mask(x, y)
        return jnp.concatenate([(sums * v).ravel(), (sums * first).sum(0), cotangents.sum()[None]])

    return replace(
        build_shallow_pendulum(),
        baseline=baseline.Workload(estimate_gradient, (horizon, 2), 4 * hidden + 1, batch_size),
    )


def build_cartpole(horizon=50, batch_size=1024):
    def compute_return(gain, z):
        def take_step(s, zt):
            x, velocity, angle, angular_velocity = s
            a = sum(k * part for k, part in zip(gain, s, strict=True))
            sin, cos = jnp.sin(angle), jnp.cos(angle)
            acceleration = (a + 0.05 * angular_velocity**2 * sin) / 1.1
            angular_acceleration = (9.81 * sin - cos * acceleration) / (0.5 * (4 / 3 - 0.1 / 1.1 * cos**2))
            rates = (
                velocity,
                acceleration - 0.05 / 1.1 * angular_acceleration * cos,
                angular_velocity,
                angular_acceleration,
            )
            reward = -(x**2 + 0.1 * velocity**2 + 10 * angle**2 + 0.1 * angular_velocity**2 + 0.001 * a**2)
            return [s[i] + 0.02 * rates[i] + 0.01 * zt[i] for i in range(4)], reward

        return lax.scan(take_step, [jnp.float64(x) for x in (0, 0, 0.1, 0)], z)[1].sum()

    workload = baseline.Workload(
        lambda z: jnp.stack(jax.grad(compute_return)([1.0, 2.0, 30.0, 6.0], z)), (horizon, 4), 4, batch_size
    )
    return WorkloadPair(sx.load("cartpole", horizon=horizon), "mb", workload)


def _build_matrix_return(states, actions):
    """Return the LQR's return function, using matrix products, which are faster with many states, and its gain."""
    a, b, gain = baseline.create_lqr_matrices(states, actions)

    def compute_return(k, z):
        def take_step(s, zt):
            u = -(k @ s)
            return a @ s + b @ u + 0.1 * zt, -(s @ s) - 0.1 * (u @ u)

        return lax.scan(take_step, jnp.ones(states), z)[1].sum()

    return compute_return, gain


def build_large_lqr(states=20, actions=5, horizon=20, batch_size=256):
    compute_return, gain = _build_matrix_return(states, actions)
    workload = baseline.Workload(
        lambda z: jax.grad(compute_return)(gain, z).ravel(), (horizon, states), gain.size, batch_size
    )
    return WorkloadPair(sx.load("lqr", states=states, actions=actions, horizon=horizon), "mb", workload)


def build_lqr_fd(step=0.01, horizon=20, batch_size=256):
    compute_return, gain = _build_matrix_return(4, 2)
    perturbations = step * np.eye(gain.size).reshape(-1, *gain.shape)

    def estimate_gradient(z):
        returns = jax.vmap(compute_return)(gain + np.concatenate([perturbations, -perturbations]), z)
        return (returns[: gain.size] - returns[gain.size :]) / (2 * step)

    workload = baseline.Workload(estimate_gradient, (2 * gain.size, horizon, 4), gain.size, batch_size)
    return WorkloadPair(sx.load("lqr", horizon=horizon), sx.FD(step=step), workload)


def build_tabular(states=16, actions=4, horizon=50, batch_size=512):
    P, R, pi = baseline.create_mdp_tables(states, actions)
    problem = sx.TabularProblem(P, R, gamma=0.9, horizon=horizon, theta=np.log(pi))
    return WorkloadPair(problem, "gpomdp", baseline.build_tabular_pg(states, actions, horizon, batch_size))


def with_faster_normals(name):
    pair = WORKLOADS[name]()
    return replace(pair, baseline=replace(pair.baseline, sampler=jax_normals.draw_normals))


WORKLOADS: dict[str, Callable[[], WorkloadPair]] = {
    "linear-mb": lambda: WorkloadPair(sx.load("linear"), "mb", baseline.build_linear_mb()),
    "lqr-mb": lambda: WorkloadPair(sx.load("lqr"), "mb", baseline.build_lqr_mb()),
    "lqr-pg": lambda: WorkloadPair(sx.load("lqr"), sx.PG(action_noise=0.3, baseline="none"), baseline.build_lqr_pg()),
    "lqr-fd": build_lqr_fd,
    "pendulum-mb": build_shallow_pendulum,
    "tabular-pg": build_tabular,
    "tabular-2-by-2-pg": lambda: build_tabular(2, 2, batch_size=1024),
    "tabular-60-by-3-200-steps-pg": lambda: build_tabular(60, 3, 200, batch_size=256),
    "tabular-500-by-6-pg": lambda: build_tabular(500, 6, batch_size=64),
    "cartpole-mb": build_cartpole,
    "lqr-20-states-mb": build_large_lqr,
    "lqr-6-states-200-steps-mb": lambda: WorkloadPair(
        sx.load("lqr", states=6, actions=3, horizon=200), "mb", baseline.build_lqr_mb(6, 3, 200, batch_size=256)
    ),
    "pendulum-32-wide-120-steps-mb": lambda: build_shallow_pendulum(32, 120),
    "pendulum-300-wide-25-steps-mb": lambda: build_shallow_pendulum(300, 25),
    "pendulum-64-64-mb": build_deep_pendulum,
    **{f"{name}-tuned-jax": lambda name=name: with_faster_normals(name) for name in ("linear-mb", "lqr-mb", "lqr-pg")},
    "pendulum-mb-tuned-jax": build_pendulum_by_products,
}
