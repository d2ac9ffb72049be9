import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import reference

import samplecx as sx
from samplecx.compiler.backends.cpu import CPU
from samplecx.compiler.codegen.rng import Streams
from samplecx.problems.control.samplers import build_sampler
from samplecx.problems.control.system import System

COMMAND = ("n", "bastani-mb", "--eps", 0.2, "--json")
SCRIPT = """
import sys, samplecx as sx
print(sx.sample_complexity(sx.load("bastani-mb"), eps=0.2).to_dict(), "numba" in sys.modules)
"""


def test_changing_a_run_time_argument_does_not_recompile(compilations):
    def estimate_all(beta, T, sigma, theta, eps):
        for name in ("bastani-mb", "bastani-pg", "bastani-fd", "linear"):
            problem = sx.load(name, beta=beta, T=T, sigma=sigma).at([theta])
            sx.sample_complexity(problem, eps=eps, precision=0.5)

    estimate_all(1.1, 5, 0.01, 0.0, 0.5)
    compilations.clear()
    for numbers in [(1, 3, 0.02, 0.0, 0.3), (0.5, 40, 1, 0.1, 2), (2, 4, 0, -1, 9), (0, 7, 0.1, 0, 1)]:
        estimate_all(*numbers)
    assert compilations == []


def test_redefined_helpers_and_globals_are_retraced(compilations):
    notebook = {"np": np, "__name__": "__main__"}
    exec("GAIN = 2.0\ndef helper(x): return GAIN * x\ndef reward(s, a): return helper(a[0])", notebook)
    policy = sx.Policy(lambda theta, s: theta, [3.0])
    problem = sx.ControlProblem(lambda s, a: s, notebook["reward"], policy, s0=[0], horizon=1, noise=0)
    assert sx.draw(problem, "mb", 1) == 2
    compilations.clear()
    exec("GAIN = 5.0", notebook)
    assert (sx.draw(problem, "mb", 1), compilations) == (5, [])
    exec("def helper(x): return GAIN * x**2", notebook)
    assert sx.draw(problem, "mb", 1) == sx.true_gradient(problem).value == 30


@pytest.mark.integration
def test_disk_cache_is_reused_and_corrupt_entries_are_recompiled(python, tmp_path):
    def run_script():
        result, _, compiled = python("-c", SCRIPT, SAMPLECX_CACHE_DIR=tmp_path / "cache").stdout.strip().rpartition(" ")
        return result, compiled

    result, compiled = run_script()
    assert ("certified" in result, compiled) == (True, "True")
    assert run_script() == (result, "False")
    first, second, third = (tmp_path / "cache").iterdir()
    first.write_bytes(first.read_bytes()[:500])
    second.write_bytes(third.read_bytes())
    third.write_bytes(b"")
    assert run_script() == (result, "True")
    assert run_script() == (result, "False")


@pytest.mark.integration
def test_editing_package_source_invalidates_cache(python, tmp_path):
    shutil.copytree(Path(sx.__file__).parent, tmp_path / "samplecx")
    script = """if True:
        import samplecx as sx
        policy = sx.Policy(lambda theta, s: theta, [1.0])
        problem = sx.ControlProblem(lambda s, a: s, lambda s, a: a[0] * (3 - s[0]), policy, s0=[2], horizon=1, noise=0)
        print(sx.draw(problem, "mb", 1)[0, 0])
    """
    before = float(python("-c", script).stdout)
    source = tmp_path / "samplecx/compiler/codegen/primitives.py"
    source.write_text(source.read_text() + 'LOWERING_RULES["subtract"] = LOWERING_RULES["add"]\n')
    assert (before, float(python("-c", script).stdout)) == (1, 5)


@pytest.mark.integration
def test_concurrent_processes_share_one_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMPLECX_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "samplecx", *map(str, COMMAND)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    outputs = {process.communicate()[0] for process in processes} | {subprocess.check_output(command)}
    assert len(outputs) == 1
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


def test_unpickled_sampler_returns_identical_draws():
    sampler = build_sampler(sx.MB(), System.from_problem(sx.load("linear")))
    copy = pickle.loads(pickle.dumps(sampler))
    assert (reference.draw_samples(copy, 5, Streams(0)) == reference.draw_samples(sampler, 5, Streams(0))).all()


@pytest.mark.integration
def test_unwritable_cache_directory_is_ignored(cli, tmp_path):
    (tmp_path / "file").touch()
    blocked = cli(*COMMAND, SAMPLECX_CACHE_DIR=tmp_path / "file/cache")
    assert (blocked.returncode, blocked.stderr, blocked.stdout) == (0, "", cli(*COMMAND).stdout)


def test_register_widths_4_and_8_produce_identical_draws(monkeypatch, compilations):
    def draw_with_width(register_width):
        monkeypatch.setattr(CPU, "register_width", register_width)
        monkeypatch.setattr(CPU, "cache_key", f"width {register_width}")
        monkeypatch.setattr(CPU, "_functions", {})
        return sx.draw(sx.load("pendulum", horizon=5), "mb", 40)

    np.testing.assert_allclose(draw_with_width(4), draw_with_width(8), rtol=1e-11, atol=1e-15)
    assert {8, 16} <= {kernel.lanes for kernel in compilations}
