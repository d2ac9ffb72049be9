"""Remote workers give the same result as local threads. Every server here listens on the loopback address only."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
from distributed import Client

import samplecx as sx
from samplecx.errors import ClusterError
from samplecx.runtime import cluster as cluster_module

pytestmark = pytest.mark.integration
MB = sx.load("bastani-mb")
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
SCRIPT = """
import sys
import numpy as np
import samplecx as sx
from distributed import Client

GRAVITY = 0.7

def advance_state(s, a):
    return np.array([s[0] + 0.1 * s[1], s[1] + 0.1 * (GRAVITY * np.sin(s[0]) + a[0])])

def draw_estimates(rng, size):
    return GRAVITY * rng.standard_normal((size, 2))

policy = sx.LinearPolicy([[-3, -2]])
system = sx.ControlProblem(advance_state, lambda s, a: -(s @ s), policy, s0=[1, 0], horizon=9, noise=0.1)
with Client(sys.argv[1]) as client:
    for problem in (system, sx.from_sampler(draw_estimates)):
        remote_result = sx.sample_complexity(problem, eps=0.2, precision=0.2, executor=client)
        print(remote_result.label, remote_result == sx.sample_complexity(problem, eps=0.2, precision=0.2))
"""


class LocalCluster:
    def __init__(self, directory):
        self.directory, self.processes = directory, []

    def start_cluster(self):
        self.start_process("scheduler", "--port", "0")
        self.workers = [self.start_worker() for _ in range(2)]
        self.client = Client(scheduler_file=self.directory / "scheduler.json", set_as_default=False, timeout=60)
        self.client.wait_for_workers(2, timeout=60)

    def start_process(self, kind, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{kind}", "--scheduler-file", "scheduler.json"]
        self.processes.append(
            subprocess.Popen([*command, *LOOPBACK_OPTIONS, *options], cwd=self.directory, stderr=subprocess.DEVNULL)
        )
        return self.processes[-1]

    def start_worker(self):
        return self.start_process("worker", "--nthreads", "1", "--no-nanny")

    def count_executed_tasks(self):
        return self.client.run(lambda dask_worker: dask_worker.state.executed_count)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    local_cluster = LocalCluster(tmp_path_factory.mktemp("dask"))
    try:
        local_cluster.start_cluster()
        yield local_cluster
        local_cluster.client.close(timeout=2)
    finally:
        for process in local_cluster.processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_builtin_problem_result_on_dask_equals_the_local_result(cluster, cli):
    address = cluster.client.scheduler.address
    run = cli("n", "bastani-mb", "--eps", 0.02, "--json", "--scheduler", address)
    assert (json.loads(run.stdout), run.stderr) == (sx.sample_complexity(MB, eps=0.02).to_dict(), "")
    assert all(count > 0 for count in cluster.count_executed_tasks().values())
    assert sx.accuracy(MB, n=999, executor=cluster.client) == sx.accuracy(MB, n=999)


@pytest.mark.slow
def test_user_script_result_on_dask_equals_the_local_result(cluster, python, tmp_path):
    before = sum(cluster.count_executed_tasks().values())
    (tmp_path / "mine.py").write_text(SCRIPT)
    assert python("mine.py", cluster.client.scheduler.address).stdout == "conditional True\n" * 2
    assert sum(cluster.count_executed_tasks().values()) > before + 8


def test_worker_exception_propagates_to_the_caller(cluster, monkeypatch):
    parent_pid = os.getpid()

    def draw_or_raise_remotely(rng, size):
        if os.getpid() != parent_pid:
            raise KeyError("lost")
        return rng.random(size)

    with pytest.raises(KeyError, match="lost"):
        sx.sample_complexity(sx.from_sampler(draw_or_raise_remotely, truth=0.5), eps=0.1, executor=cluster.client)
    monkeypatch.setattr(cluster_module, "SOURCE_DIGEST", "newer")
    with pytest.raises(ClusterError, match="another version of samplecx"):
        sx.sample_complexity(MB, eps=0.1, executor=cluster.client)


@pytest.mark.slow
def test_run_completes_after_worker_is_killed_and_raises_after_scheduler_is_killed(cluster):
    def create_killing_callback(process):
        def kill_process(stage, completed_draws, planned_draws):
            if stage == "counting" and completed_draws and process.poll() is None:
                process.send_signal(signal.SIGKILL)

        return kill_process

    remote_result = sx.sample_complexity(
        MB, eps=0.01, executor=cluster.client, progress=create_killing_callback(cluster.workers[0])
    )
    assert cluster.workers[0].wait(5) == -signal.SIGKILL
    assert remote_result == sx.sample_complexity(MB, eps=0.01)
    with pytest.raises(ClusterError, match="lost the connection to the workers"):
        sx.sample_complexity(
            MB, eps=0.005, executor=cluster.client, progress=create_killing_callback(cluster.processes[0])
        )


@pytest.mark.slow
def test_unreachable_scheduler_prints_one_line_error(cli, monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        run = cli("n", "bastani-mb", "--eps", 1, "--scheduler", address)
        assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
        assert f"cannot reach a Dask scheduler at {address}" in run.stderr
        reserved.listen()  # accepts connections, but never replies
        monkeypatch.setattr(cluster_module, "_CONNECT_SECONDS", 0.2)
        with pytest.raises(ClusterError, match="no response"), cluster_module.connect_to_scheduler(address):
            pass


@pytest.mark.slow
def test_standard_library_executor_results_equal_the_local_result():
    def run_comparison(executor=None):
        compared = sx.compare(sx.load("linear"), ["mb", "fd"], eps=0.3, precision=0.2, executor=executor)
        return compared["mb"], compared["fd"]

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes, ThreadPoolExecutor(3) as threads:
        assert run_comparison(processes) == run_comparison(threads) == run_comparison()
        noise, unseeded_rng = scipy.stats.norm(), np.random.default_rng()
        mixed = sx.from_sampler(lambda rng, size: noise.rvs(size) + unseeded_rng.normal(size=size), truth=0)
        assert sx.accuracy(mixed, n=5, executor=processes) == sx.accuracy(mixed, n=5)
        parent_pid = os.getpid()
        shifted = sx.from_sampler(lambda rng, size: rng.random(size) + (os.getpid() != parent_pid), truth=0.5)
        with pytest.raises(ValueError, match="different results on a worker"):
            sx.sample_complexity(shifted, eps=0.1, executor=processes)
        lock = threading.Lock()
        locked = sx.from_sampler(lambda rng, size: np.full(size, lock.locked()), truth=0)
        assert sx.sample_complexity(locked, eps=1, executor=threads).n == 1
        with pytest.raises(ValueError, match="cannot be sent"):
            sx.sample_complexity(locked, eps=1, executor=processes)
    with pytest.raises(ValueError, match="executor must be"):
        run_comparison("everywhere")
