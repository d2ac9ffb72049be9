"""The search for REINFORCE's largest error over a ball, compared with hand-written JAX.

    python studies/speed/supremum.py

Both implementations try 48 fixed points and then 100 random moves, each against the exact gradient. JAX draws a
replication's uniforms once and replays them. Compile time is excluded, and the best run of each is reported.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax_baseline import create_mdp_tables

import samplecx as sx

GAMMA = 0.9
THREADS = 2
REPEAT_COUNT = 3
CASES = [(2, 2, 52, 100, 200), (2, 2, 52, 2000, 16), (16, 4, 50, 500, 32), (100, 3, 30, 200, 64)]


def build_jax_search(P, R, horizon, n):
    states, actions = R.shape
    cdf = jnp.asarray(P.reshape(-1, states).cumsum(1))
    rewards = jnp.asarray(R.ravel())
    discounts = GAMMA ** np.arange(horizon)

    def compute_value(theta):
        pi = jax.nn.softmax(theta.reshape(R.shape))
        return lax.scan(lambda v, _: ((pi * (R + GAMMA * P @ v)).sum(1), None), jnp.zeros(states), length=horizon)[0][0]

    def invert_cdf(table, row, u):
        k = jnp.zeros_like(row)
        for bit in reversed(range((table.shape[1] - 1).bit_length())):
            k += (u >= table.at[row, k + (1 << bit) - 1].get(mode="clip")).astype(jnp.int32) << bit
        return jnp.minimum(k, table.shape[1] - 1)

    def compute_error(theta, exact, uniforms):
        pi = jax.nn.softmax(theta.reshape(R.shape))

        def take_step(carry, step_inputs):
            (s, total), (u, discount) = carry, step_inputs
            pair = s * actions + invert_cdf(pi.cumsum(1), s, u[0])
            return (invert_cdf(cdf, pair, u[1]), total + discount * rewards[pair]), pair

        (_, returns), pairs = lax.scan(take_step, (jnp.zeros(n, jnp.int32), jnp.zeros(n)), (uniforms, discounts))
        w = jnp.zeros(R.size).at[pairs].add(jnp.broadcast_to(returns, pairs.shape)).reshape(R.shape)
        return jnp.linalg.norm((w - pi * w.sum(1, keepdims=True)).ravel() / n - exact)

    initial_points = np.random.default_rng(0).normal(size=(48, R.size))
    initial_points = jnp.asarray(initial_points / np.linalg.norm(initial_points, axis=1, keepdims=True))
    initial_gradients = jax.vmap(jax.grad(compute_value))(initial_points)

    def search_supremum(key):
        uniforms, moves = jax.random.uniform(key, (horizon, 2, n)), jax.random.normal(key, (100, R.size))
        errors = lax.map(lambda x: compute_error(*x, uniforms), (initial_points, initial_gradients))

        def try_move(best, move):
            moved = (best[0] + move) / jnp.maximum(1, jnp.linalg.norm(best[0] + move))
            error = compute_error(moved, jax.grad(compute_value)(moved), uniforms)
            return (jnp.where(error > best[1], moved, best[0]), jnp.maximum(error, best[1])), None

        strides = np.geomspace(0.3, 0.005, 100)[:, None]
        return lax.scan(try_move, (initial_points[errors.argmax()], errors.max()), strides * moves)[0][1]

    return jax.jit(jax.vmap(search_supremum))


def time_median_supremum(job):
    start = time.perf_counter()
    return np.median(job()), time.perf_counter() - start


def compare_with_jax(states, actions, horizon, n, replications):
    P, R, _ = create_mdp_tables(states, actions)
    problem, search_supremum = sx.TabularProblem(P, R, gamma=GAMMA, horizon=horizon), build_jax_search(P, R, horizon, n)
    keys = jax.random.split(jax.random.key(0), (replications // 4, 4))

    def run_samplecx():
        return sx.uniform(problem, "reinforce", n=n, replications=replications, threads=THREADS).suprema

    def run_jax():
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda part: np.asarray(search_supremum(part)), keys))

    run_samplecx()  # both calls compile
    search_supremum(keys[0]).block_until_ready()
    (supremum, seconds), (jax_supremum, jax_seconds) = np.min(
        [[time_median_supremum(run_samplecx), time_median_supremum(run_jax)] for _ in range(REPEAT_COUNT)], axis=0
    )
    suprema = f"{supremum:.3g}, {jax_supremum:.3g}"
    sizes = f"{states} × {actions}, H = {horizon}, n = {n}, {replications} replications"
    print(
        f"| {sizes} | {seconds:.2f} s | {jax_seconds:.2f} s | {jax_seconds / seconds:.1f} | {suprema} |",
        flush=True,
    )


if __name__ == "__main__":
    print("| MDP | samplecx | JAX | ratio | median suprema |\n|---|---|---|---|---|")
    for case in CASES:
        compare_with_jax(*case)
