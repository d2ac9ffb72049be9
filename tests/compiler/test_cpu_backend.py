"""Tests that the same kernels compile and run on other CPUs."""

import json
import platform
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

import samplecx as sx
from samplecx.compiler.backends.cpu import CPU

ARM = "aarch64-unknown-linux-gnu"


@pytest.mark.slow
def test_kernels_compile_for_arm(monkeypatch):
    kernels, load_kernel = set(), CPU.load_kernel
    monkeypatch.setattr(CPU, "load_kernel", lambda kernel: kernels.add(kernel) or load_kernel(kernel))
    sx.draw(sx.load("pendulum"), "mb", 1)
    sx.draw(sx.load("two-states"), sx.FD(0.1), 1)
    sx.accuracy(sx.load("garnet", states=30, horizon=3), n=2)
    sx.sample_complexity(sx.from_samples(1 + np.random.default_rng(0).normal(size=(200, 5))), cosine=0.9)
    monkeypatch.setattr(CPU, "register_width", 4)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple(ARM).create_target_machine(opt=1)
    for kernel in kernels:
        module = llvm.parse_assembly(str(CPU.build_module(kernel, "kernel")))
        module.triple = ARM
        called = set(re.findall(r"\bbl\s+(\S+)", arm.emit_assembly(module)))
        defined = {function.name for function in module.functions if not function.is_declaration}
        assert called - defined <= {"sin", "cos"}  # for large angles
    assert len(kernels) > 8


@pytest.mark.integration
@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86-64 code needs an x86-64 CPU")
@pytest.mark.parametrize("problem", ["lqr", "garnet"])
def test_kernel_compiled_for_an_older_cpu_returns_the_same_sample_size(cli, problem):
    baseline = cli("n", problem, "--rel-eps", 0.2, "--json", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="")
    native = sx.sample_complexity(sx.load(problem), rel_eps=0.2)
    assert [json.loads(baseline.stdout)[name] for name in ("n", "interval")] == [native.n, list(native.interval)]
