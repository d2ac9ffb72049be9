"""Draws per second for the whole job (draw, running mean, failures at every n), compared with hand-written JAX.

    python studies/speed/throughput.py [--avx2] [WORKLOAD ...]

`--avx2` restricts both implementations to the instructions that most laptops have.
They run alternately, and the best run of each is reported. Compile time is excluded.
"""

import os
import sys
import time

import jax_baseline
import numpy as np
from workloads import WORKLOADS, WorkloadPair

import samplecx as sx

N, SECONDS, REPEAT_COUNT = 32, 1.0, 4


def measure_samplecx_rate(pair: WorkloadPair, replications: int, threads: int | None = None) -> float:
    truth, start = np.zeros(pair.problem.theta.size), time.perf_counter()
    sx.failure_curve(
        pair.problem, pair.estimator, eps=1, n_max=N, replications=replications, truth=truth, threads=threads
    )
    return N * replications / (time.perf_counter() - start)


def main() -> None:
    print("| workload | samplecx draws/s | JAX draws/s | ratio | two threads / one |\n|---|---|---|---|---|")
    names = [argument for argument in sys.argv[1:] if argument != "--avx2"]
    if "--avx2" in sys.argv:  # each is read on first use
        os.environ |= {"XLA_FLAGS": "--xla_cpu_max_isa=AVX2", "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
    for name in names or WORKLOADS:
        pair, replications = WORKLOADS[name](), 64
        for _ in range(4):
            replications = 64 * max(1, round(measure_samplecx_rate(pair, replications) * SECONDS / N / 64))
        rates = [
            [
                jax_baseline.measure_throughput(pair.baseline, SECONDS, N)["draws_per_second"],
                *(measure_samplecx_rate(pair, replications, threads) for threads in (None, 2, 1)),
            ]
            for _ in range(REPEAT_COUNT)
        ]
        jax_rate, samplecx_rate, two_threads, one_thread = np.max(rates, axis=0)
        ratio = samplecx_rate / jax_rate
        scaling = two_threads / one_thread
        print(
            f"| {name} | {samplecx_rate:.2e} | {jax_rate:.2e} | {ratio:.1f} | {scaling:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
