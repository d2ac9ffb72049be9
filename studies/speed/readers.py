"""Table loading compared with pandas, resampling compared with NumPy, and the memory used for a wide array.

    python studies/speed/readers.py [table | resampling | wide]...

Times are the best of several runs. Requires Linux.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import samplecx as sx

RNG = np.random.default_rng(0)


def measure_min_seconds(function, repeat_count: int = 5) -> float:
    def measure_seconds() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return min(measure_seconds() for _ in range(repeat_count))


def run_python(code: str) -> str:
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def benchmark_table(directory: Path) -> None:
    states, actions, branching = 50_000, 4, 5
    state, action, _ = np.indices((states, actions, branching)).reshape(3, -1)
    rows = pd.DataFrame({"idstatefrom": state, "idaction": action, "idstateto": RNG.integers(0, states, len(state))})
    rows["probability"] = RNG.dirichlet(np.ones(branching), states * actions).ravel()
    rows["reward"] = RNG.normal(size=len(rows)).round(3)
    named = rows.assign(**{name: "s" + rows[name].astype(str) for name in ("idstatefrom", "idstateto")})
    path = directory / "table.csv"
    for name, frame, csv_options in [
        ("numbered", rows, {}),
        ("named", named, {}),
        ("0,5;", rows, {"sep": ";", "decimal": ","}),
    ]:
        frame.to_csv(path, index=False, **csv_options)
        baseline = measure_min_seconds(partial(pd.read_csv, path, **csv_options))
        measured = measure_min_seconds(
            lambda: (path.touch(), sx.load(path, gamma=0.9))
        )  # touch() invalidates the cache
        print(f"a million rows, {name}: {measured:.2f} s, {measured / baseline:.2f} times pandas' {baseline:.2f} s")
        baseline = measure_min_seconds(
            partial(run_python, f"import pandas; pandas.read_csv('{path}', **{csv_options})"), 3
        )
        measured = measure_min_seconds(partial(run_python, f"import samplecx; samplecx.load('{path}', gamma=0.9)"), 3)
        print(f"  with start-up: {measured:.2f} s, {measured / baseline:.2f} times pandas' {baseline:.2f} s")


def count_failures_with_numpy(rows: np.ndarray, replications: int, n_max: int) -> np.ndarray:
    sums, failures = np.zeros((replications, rows.shape[1]), rows.dtype), np.zeros(n_max, int)
    for n in range(1, n_max + 1):
        sums += rows[RNG.integers(0, len(rows), replications)]
        failures[n - 1] = (np.einsum("ij,ij->i", sums, sums) >= n * n).sum()
    return failures


def benchmark_resampling(directory: Path) -> None:
    rows = RNG.normal(size=(10_000, 1000))
    block_sizes = (16, 32, 64, 256)
    baseline = max(
        65_536 / measure_min_seconds(lambda size=size: count_failures_with_numpy(rows, size, 65_536 // size), 3)
        for size in block_sizes
    )
    samples, results = sx.from_samples(rows), []
    seconds = measure_min_seconds(lambda: results.append(sx.sample_complexity(samples, eps=0.5, threads=2)), 3)
    measured = results[0].draws / seconds
    print(
        f"10,000 × 1,000: the search draws {measured:.3g} rows a second, "
        f"{measured / baseline:.1f} times NumPy's {baseline:.3g}"
    )


def benchmark_wide(directory: Path) -> None:
    rows = np.lib.format.open_memmap(directory / "wide.npy", "w+", float, (1000, 100_000))
    for row in rows:
        row[:] = 0.3 + RNG.normal(size=row.size)
    rows.flush()
    start = time.perf_counter()
    output = run_python(
        f"import samplecx as sx; result = sx.sample_complexity(sx.load('{directory}/wide.npy'), rel_eps=0.1)\n"
        "peak = int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
        "print(tuple(result.interval), result.label, f'{peak / 2**20:.2f} GB')"
    )
    print(f"1,000 × 100,000, where n* is 1,120: {output.strip()}, {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for case in sys.argv[1:] or ["table", "resampling", "wide"]:
            globals()[f"benchmark_{case}"](Path(scratch))
