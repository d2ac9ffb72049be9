"""Time to a ±5% interval, compared with the JAX baseline under doubling and bisection, and start-up time.

    python studies/speed/answer.py [--eps 0.85]

At the default eps JAX takes about ten minutes. Each of its probes is 7,168 fresh replications. Compile time is
included for both, and samplecx starts from a cold cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import jax_baseline as baseline
from jax import lax

import samplecx as sx

DELTA = 0.05
BATCH_COUNT = 7
COMPILE_ONLY = (
    "import jax_baseline as b\n"
    "b.build_job(b.build_linear_mb(), 32).lower(b.jax.random.key(0), b.jnp.zeros(1), 1.0).compile()"
)


def bisect_with_jax(truth, eps):
    workload = baseline.build_lqr_mb()

    @jax.jit
    def count_failures(key, n):
        def add_draw(i, total):
            noise = workload.sampler(jax.random.fold_in(key, i), (*workload.noise_shape, workload.batch_size))
            return total + jax.vmap(workload.estimate_gradient, in_axes=-1)(noise)

        means = lax.fori_loop(0, n, add_draw, jnp.zeros((workload.batch_size, workload.parameter_count))) / n
        return (((means - truth) ** 2).sum(1) >= eps * eps).sum()

    low, high = 0, None
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        while high is None or high > max(low + 1, 1.1 * low):
            n = max(1, 2 * low) if high is None else (low + high) // 2
            failure_count = sum(
                pool.map(lambda key, n=n: int(count_failures(key, n)), jax.random.split(jax.random.key(n), BATCH_COUNT))
            )
            low, high = (n, high) if failure_count > DELTA * BATCH_COUNT * workload.batch_size else (low, n)
    return low + 1, high


def time_process(*arguments, cache_directory):
    start, environment = time.perf_counter(), os.environ | {"SAMPLECX_CACHE_DIR": cache_directory}
    run = subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=True,
    )
    return time.perf_counter() - start, run.stdout.partition("\n")[0]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--eps", type=float, default=0.85)
    eps = parser.parse_args().eps
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds, first_line = time_process(
            "-m", "samplecx", "n", "lqr", "--eps", str(eps), cache_directory=cache_directory
        )
        startup_seconds = min(
            time_process("-m", "samplecx", "n", "linear", "--eps", "0.5", cache_directory=cache_directory)[0]
            for _ in range(6)
        )
        compile_seconds = min(time_process("-c", COMPILE_ONLY, cache_directory=cache_directory)[0] for _ in range(5))
    print(
        f"tiny, warm: {startup_seconds:.2f} s; JAX's import and compile: {compile_seconds:.2f} s; "
        f"ratio {compile_seconds / startup_seconds:.1f}"
    )
    print(f"samplecx: {seconds:.1f} s, {first_line}", flush=True)
    start = time.perf_counter()
    interval = bisect_with_jax(sx.true_gradient(sx.load("lqr")).value, eps)
    jax_seconds = time.perf_counter() - start
    print(f"JAX: {jax_seconds:.0f} s, n* in {list(interval)}; ratio {jax_seconds / seconds:.0f}")


if __name__ == "__main__":
    main()
