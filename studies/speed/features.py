"""Cold time, warm time and peak memory of every command, on a typical input and on one ten times its size.

python studies/speed/features.py [NAME ...]
"""

import os
import subprocess
import sys
import tempfile
import time

CASES = {
    "n, exact target": ("n lqr --set states=5 --rel-eps 0.05", "n lqr --set states=50 --rel-eps 0.05"),
    "n, reference run": ("n cartpole --set horizon=30 --rel-eps 0.2", "n cartpole --set horizon=300 --rel-eps 0.2"),
    "n, tuned FD": ("n linear -e fd --rel-eps 0.1", "n linear -e fd --set horizon=100 --rel-eps 0.1"),
    "n, MDP": tuple(f"n garnet --set states={s} --set actions=10 --rel-eps 0.5" for s in (1000, 10_000)),
    "n, Hessian": tuple(f"n garnet -e hessian --set states={s} --set horizon=10 --eps 3" for s in (2, 6)),
    "n, predicted": ("n lqr --set states=5 --rel-eps 1e-6", "n lqr --set states=50 --rel-eps 1e-6"),
    "n, with its figure": ("n linear --rel-eps 0.1 --out out", "n linear --rel-eps 0.03 --out out"),
    "accuracy": ("accuracy lqr --n 100", "accuracy lqr --n 1000"),
    "compare": ("compare double-integrator --rel-eps 0.2", "compare double-integrator --set horizon=100 --rel-eps 0.2"),
    "sweep": ("sweep linear --vary eps=0.1:0.8", "sweep linear --vary eps=0.03:0.8"),
    "uniform": tuple(f"uniform garnet --set states={s} --set horizon=20 --n 100" for s in (5, 50)),
    "stationary": tuple(f"stationary corridor --n 1e6 --radius 2 --replications {r}" for r in (200, 2000)),
    "verify": ("verify bastani.lem-G", "verify"),
    "bounds": ("bounds liu.lem-9 --eps 1", "bounds"),
}


def measure_command(command, directory):
    start, environment = time.perf_counter(), os.environ | {"SAMPLECX_CACHE_DIR": f"{directory}/cache"}
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        [sys.executable, "-m", "samplecx", *command.split()], cwd=directory, env=environment, **redirections
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"samplecx {command} failed with exit code {os.waitstatus_to_exitcode(status)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


if __name__ == "__main__":
    print("| feature | cold | warm | ten times the size, warm | ratio | peak memory |\n|---|---|---|---|---|---|")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as directory:
            (cold, _), (warm, _), (_, peak), (large, _) = (
                measure_command(command, directory) for command in CASES[name] for _ in range(2)
            )
        print(
            f"| {name} | {cold:.1f} s | {warm:.1f} s | {large:.1f} s | {large / warm:.1f} | {peak:.0f} MB |", flush=True
        )
