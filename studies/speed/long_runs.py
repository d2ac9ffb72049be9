"""The overhead of a cluster, of checkpoints and of one shared pass, and the overrun of a time budget.

    python studies/speed/long_runs.py [cluster | checkpoints | pairs | budget]...

The variants run alternately, and the best run of each is reported. The cluster listens on loopback only.
"""

import subprocess
import sys
import tempfile
import time

import samplecx as sx
from samplecx.api.pairs import sample_complexities

REPEAT_COUNT = 3
PROBLEM, EPS = sx.load("bastani-mb"), 0.005  # n* = 73,000


def measure_min_seconds(*functions):
    def measure_seconds(function):
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    repeats = [list(map(measure_seconds, functions)) for _ in range(REPEAT_COUNT)]
    return [min(times) for times in zip(*repeats, strict=True)]


def run_search(**options):
    return sx.sample_complexity(PROBLEM, eps=EPS, **options)


def benchmark_cluster():
    from distributed import Client

    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with Client(n_workers=2, threads_per_worker=1, **loopback_options) as client:
        threads, workers = measure_min_seconds(lambda: run_search(threads=2), lambda: run_search(executor=client))
    print(f"two threads {threads:.2f} s, two Dask workers {workers:.2f} s: {threads / workers:.0%} of the speed")


def benchmark_checkpoints():
    def run_with_checkpoints():
        with tempfile.TemporaryDirectory() as directory:
            run_search(checkpoint=directory)

    plain, checkpointed = measure_min_seconds(run_search, run_with_checkpoints)
    print(f"without checkpoints {plain:.2f} s, with them {checkpointed:.2f} s: {plain / checkpointed:.0%} of the speed")


def benchmark_accuracy_pairs():
    pairs = [(0.01 * 2 ** (step / 4), delta) for step in range(6) for delta in (0.05, 0.1)]
    together, separate, hardest = measure_min_seconds(
        lambda: sample_complexities(PROBLEM, "mb", pairs),
        lambda: [sx.sample_complexity(PROBLEM, eps=eps, delta=delta) for eps, delta in pairs],
        lambda: sx.sample_complexity(PROBLEM, eps=0.01),
    )
    print(f"{len(pairs)} pairs in one pass {together:.2f} s, one by one {separate:.2f} s, the hardest {hardest:.2f} s")


def benchmark_budget():
    for arguments in ("bastani-mb --eps 0.002", "pendulum --rel-eps 0.02", "cartpole -e pg --rel-eps 0.2"):
        command = [sys.executable, "-m", "samplecx", "n", *arguments.split(), "--budget"]
        subprocess.run([*command, "2"], capture_output=True, check=True)  # compiles
        start = time.perf_counter()
        output = subprocess.run([*command, "5"], capture_output=True, text=True, check=True).stdout
        print(f"{arguments} --budget 5: {time.perf_counter() - start:.1f} s, {output.splitlines()[0]}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("cluster", "checkpoints", "pairs", "budget"):
        globals()[f"benchmark_{name}"]()
