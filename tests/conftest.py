import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, which slows concurrent tests

import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from samplecx.compiler.backends.cpu import CPU

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolated_cache(tmp_path_factory):
    os.environ["SAMPLECX_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def compilations(monkeypatch):
    """The kernels that this process compiles during the test."""
    compiled, original = [], CPU.compile_kernel
    monkeypatch.setattr(
        CPU, "compile_kernel", lambda kernel, symbol: compiled.append(kernel) or original(kernel, symbol)
    )
    return compiled


@pytest.fixture
def python(tmp_path):
    def run_python(*args, **env):
        command, environment = [sys.executable, *map(str, args)], os.environ | {k: str(v) for k, v in env.items()}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    return run_python


@pytest.fixture
def cli(python):
    return lambda *args, **env: python("-m", "samplecx", *args, **env)
