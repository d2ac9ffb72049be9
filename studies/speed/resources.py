"""Compile time, memory, growth with the horizon, and the latency of Ctrl-C.

    python studies/speed/resources.py

Each case runs in a separate process. Requires Linux or macOS.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time

PRELUDE = """
import resource, sys, time, numpy as np, samplecx as sx
def create_network_problem(*widths):
    pendulum, rng = sx.load("pendulum"), np.random.default_rng(0)
    layers = [(rng.normal(size=(b, a)) / a, np.zeros(b)) for a, b in zip(widths, widths[1:])]
    return sx.ControlProblem(pendulum.step, pendulum.reward, sx.MLPPolicy(layers), s0=[0.1, 0], horizon=50, noise=0.01)
def create_tracking_problem(horizon):
    step, reward = lambda s, a, t: 0.9 * s + a, lambda s, a, t: -np.tanh(s[0] - np.sin(0.1 * t)) ** 2
    return sx.ControlProblem(step, reward, sx.LinearPolicy(-0.3), s0=[1], horizon=horizon, noise=0.1)
start = time.perf_counter()
"""
REPORT = """
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(time.perf_counter() - start, peak)
"""
COMPILE_CASES = {
    "linear": "sx.load('linear')",
    "50-state LQR": "sx.load('lqr', states=50, actions=25)",
    "10,501-parameter network": "create_network_problem(2, 100, 100, 1)",
    "quadrotor": "sx.load('quadrotor')",
}
HORIZON_CASES = {
    "quadrotor, 512 draws": "sx.draw(sx.load('quadrotor', horizon={}), 'mb', 512)",
    "50-state LQR, exact gradient and 512 draws": (
        "p = sx.load('lqr', states=50, horizon={}); sx.true_gradient(p); sx.draw(p, 'mb', 512)"
    ),
    "functions of t, 512 draws": "sx.draw(create_tracking_problem({}), 'mb', 512)",
}
SEARCH = """
problem = sx.load("bastani-mb", beta=1, T=3, sigma=1)
assert sx.sample_complexity(problem, eps=1.96 / {} ** 0.5, max_draws=10**11).label == "certified"
"""


def measure_script(code: str, cache_directory: str) -> tuple[float, float]:
    environment = os.environ | {"SAMPLECX_CACHE_DIR": cache_directory}
    seconds, megabytes = subprocess.check_output(
        [sys.executable, "-c", PRELUDE + code + REPORT], env=environment
    ).split()
    return float(seconds), float(megabytes)


def measure_interrupt_latency(arguments: str, delay: float) -> float:
    command = [sys.executable, "-m", "samplecx", *arguments.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        time.sleep(delay)
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as cache_directory:
        for name, problem in COMPILE_CASES.items():
            (cold, _), (warm, _) = (
                measure_script(f"sx.draw({problem}, 'mb', 1)", f"{cache_directory}/{name}") for _ in range(2)
            )
            print(f"first draw, {name}: {cold:.1f} s cold, {warm:.1f} s warm")
        for name, code in HORIZON_CASES.items():
            _, base, short, long = (
                measure_script(code.format(horizon), cache_directory) for horizon in (10, 10, 2500, 10_000)
            )
            time_ratio, memory_ratio = ((b - zero) / (a - zero) for zero, a, b in zip(base, short, long, strict=True))
            print(f"{name}: 4 times the horizon takes {time_ratio:.1f} times the time and {memory_ratio:.1f} times the")
            print(f"  memory; {long[0]:.1f} s and {long[1]:.0f} MB at 10,000 steps")
        for n in (1e2, 1e4, 1e6):
            seconds, megabytes = measure_script(SEARCH.format(n), f"{cache_directory}/{n}")
            print(f"search with n* = {n:.0e}, cold: {seconds:.1f} s, {megabytes:.0f} MB")
    for arguments in (
        "n bastani-mb --eps 0.001 --max-draws 1e13",
        "n pendulum -e fd --rel-eps 0.2 --max-draws 1e6",
        "verify",
    ):
        latency = max(measure_interrupt_latency(arguments, delay) for delay in (2, 3.5, 5))
        print(f"Ctrl-C in `samplecx {arguments}`: {latency:.2f} s")


if __name__ == "__main__":
    main()
