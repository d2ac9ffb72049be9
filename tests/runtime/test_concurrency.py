"""Threads and forks neither deadlock nor change process-wide state."""

import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import pytest

import samplecx as sx
from samplecx.concurrency import suppress_warnings
from samplecx.report.plots import style

# A thread enters `run_blocked_section`, and stays there until the fork has returned or a timeout has passed.
FORK_SCRIPT = """
import faulthandler, os, sys, threading, warnings
import samplecx as sx
from samplecx.compiler.backends.cpu import CPU
entered, forked, parent = threading.Event(), threading.Event(), os.getpid()
def block_thread():
    if os.getpid() == parent and not entered.is_set():
        entered.set()
        forked.wait(1)
def check_child():
    assert sx.draw(sx.load("linear"), "mb", 1).size == 1
{}
thread = threading.Thread(target=run_blocked_section)
thread.start()
entered.wait()
if not (child := os.fork()):
    faulthandler.dump_traceback_later(60, exit=True)
    checker = threading.Thread(target=lambda: (check_child(), print("child finished", flush=True)))
    checker.start()
    checker.join()
    os._exit(0)
forked.set()
thread.join()
os.waitpid(child, 0)
"""
BLOCKED_SECTIONS = {
    "kernel compiler": """
compile_kernel = CPU.compile_kernel
CPU.compile_kernel = lambda *arguments: (block_thread(), compile_kernel(*arguments))[1]
run_blocked_section = check_child
""",
    "numba compiler": """
from numba.core.compiler_lock import global_compiler_lock
run_blocked_section = global_compiler_lock(block_thread)
""",
    "llvmlite": """
import llvmlite.binding as llvm
def run_blocked_section():
    with llvm.ffi.lib._lock:
        block_thread()
""",
    "lazy import": """
class Finder:
    def find_spec(name, path, target):
        if name == "samplecx.api.draws":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (block_thread(), execute(module))
            return spec
import importlib.machinery
sys.meta_path.insert(0, Finder)
run_blocked_section = check_child
""",
    "figure style": """
import matplotlib
from samplecx.report.plots import style
run_blocked_section = style.apply_style()(block_thread)
def check_child():
    style.create_axes()
    assert not matplotlib.rcParams["axes.grid"]
""",
}


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("section", BLOCKED_SECTIONS)
def test_child_process_runs_after_a_fork_while_another_thread_holds_a_lock(python, tmp_path, section):
    run = python("-c", FORK_SCRIPT.format(BLOCKED_SECTIONS[section]), SAMPLECX_CACHE_DIR=tmp_path / "empty")
    assert (run.stdout, "Exception ignored" in run.stderr) == ("child finished\n", False), run.stderr


def run_overlapping(create_context):
    """Try to enter a second context in another thread before the first one exits, and exit it afterwards."""
    entered, exited = threading.Event(), threading.Event()

    def enter_second_context():
        with create_context():
            entered.set()
            exited.wait()

    with create_context():
        (thread := threading.Thread(target=enter_second_context)).start()
        entered.wait(0.2)
    exited.set()
    thread.join()


def test_overlapping_style_contexts_restore_rcparams():
    before = matplotlib.rcParams.copy()
    run_overlapping(style.apply_style)
    assert dict.__eq__(matplotlib.rcParams, before)


def test_overlapping_warning_suppressions_restore_the_filters():
    before = list(warnings.filters)
    run_overlapping(suppress_warnings)
    assert warnings.filters == before


def test_rcparam_set_during_figure_rendering_is_preserved():
    with matplotlib.rc_context():
        with style.apply_style():
            matplotlib.rcParams["savefig.dpi"] = 17
        assert matplotlib.rcParams["savefig.dpi"] == 17


def test_multithreaded_results_and_figures_match_serial_execution():
    def compute_figure(seed):
        result = sx.sample_complexity(sx.load("bastani-mb"), eps=0.2, seed=seed)
        return result, style.render_figure(result.plot(style.create_axes()).figure, "png", dpi=30)

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(compute_figure, range(4))) == list(map(compute_figure, range(4)))


@pytest.mark.integration
def test_command_does_not_change_the_matplotlib_backend(python):
    script = "import matplotlib\nfrom samplecx.cli.app import app\n"
    script += "app('n linear --eps 0.5 --out out'.split(), standalone_mode=False)\nprint(matplotlib.get_backend())"
    assert python("-c", script, MPLBACKEND="svg").stdout.endswith("\nsvg\n")
