"""Tests of time budgets, and of runs that resume from their checkpoints."""

import contextlib
import functools
import json
import logging
import random
import resource
import sqlite3
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support.assertions import is_covered

import samplecx as sx
from samplecx.montecarlo import reference as reference_runs
from samplecx.runtime import checkpoints
from samplecx.storage.fingerprint import compute_fingerprint

MB = sx.load("bastani-mb")


class ProgressRecorder:
    """A progress callback that records (stage, completed draws), and simulates Ctrl-C at call `interrupt_at`."""

    def __init__(self, interrupt_at=None):
        self.interrupt_at, self.calls = interrupt_at, []

    def __call__(self, stage, completed_draws, planned_draws):
        self.calls.append((stage, completed_draws))
        if len(self.calls) == self.interrupt_at:
            raise KeyboardInterrupt


def draw_normal(rng, size):
    return rng.normal(1, 1, size)


@pytest.mark.slow
@pytest.mark.parametrize(
    "run_estimate",
    [
        lambda **options: sx.sample_complexity(MB, eps=0.03, **options),
        lambda **options: sx.sample_complexity(sx.load("cartpole", T=10), "pg", rel_eps=0.5, precision=0.3, **options),
        lambda **options: sx.sample_complexity(sx.from_sampler(draw_normal), eps=0.3, precision=0.1, **options),
        lambda **options: sx.accuracy(MB, n=5000, **options),
        lambda **options: sx.failure_probability(MB, n=200, eps=0.1, **options),
    ],
)
def test_repeatedly_interrupted_run_equals_the_uninterrupted_result(run_estimate, tmp_path):
    recorder = ProgressRecorder()
    expected, calls = run_estimate(progress=recorder), len(recorder.calls)
    for retry_count in range(12):
        reference_runs._memory_cache.clear()
        result = run_estimate(
            checkpoint=tmp_path, progress=ProgressRecorder(calls * 2 // 3), threads=2 + retry_count % 2
        )
        if not result.interrupted:
            break
        assert result.label == "partial"
    assert retry_count > 0
    assert result == expected


@pytest.mark.slow
def test_checkpoint_is_ignored_after_a_change_of_inputs_or_corruption(tmp_path, monkeypatch):
    def get_resumed_draws(problem=MB, **changed):
        progress = ProgressRecorder()
        result = sx.sample_complexity(problem, **{"eps": 0.03} | changed, checkpoint=tmp_path, progress=progress)
        assert result == sx.sample_complexity(problem, **{"eps": 0.03} | changed)
        return next(count for stage, count in progress.calls if stage == "counting")

    def interrupt_counting(stage, completed_draws, planned_draws):
        if stage == "counting" and completed_draws:
            raise KeyboardInterrupt

    sx.sample_complexity(MB, eps=0.03, checkpoint=tmp_path, progress=interrupt_counting)
    assert (
        get_resumed_draws(seed=1)
        == get_resumed_draws(eps=0.0301)
        == get_resumed_draws(sx.load("bastani-mb", sigma=0.1001))
        == 0
    )
    with monkeypatch.context() as patched:
        patched.setattr("samplecx.runtime.sampling.SOURCE_DIGEST", "another version")
        assert get_resumed_draws() == 0
    original_files = {path: path.read_bytes() for path in (tmp_path / checkpoints.CHECKPOINT_DIRECTORY).iterdir()}
    assert get_resumed_draws() > 0
    for path, content in original_files.items():
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert get_resumed_draws() == 0


SOURCE = """
import numpy as np, threading
RATE, lock = 1e-9, threading.Lock()
class Rare:
    size = 10.0
    def add(self, rng, n): return self.size * (rng.random(n) < RATE)
def make(gain):
    def draw(rng, n, kinds=frozenset("abcdef")):
        with lock:
            return gain * Rare().add(rng, n) + 0.5 if draw else None
    return draw
draw = make(2)
"""


@pytest.mark.integration
def test_fingerprint_detects_code_changes_that_do_not_affect_the_draws(python):
    def compute_digest(source):
        exec(source, names := {"__name__": "__main__"})
        return compute_fingerprint(names["draw"]).digest

    edits = [("1e-9", "2e-9"), ("10.0", "11.0"), ("make(2)", "make(3)"), ("0.5", "0.6"), ("< RATE", "<= RATE")]
    assert len({compute_digest(SOURCE), *(compute_digest(SOURCE.replace(*edit)) for edit in edits)}) == 6
    script = f"{SOURCE}\nfrom samplecx.storage.fingerprint import *\nprint(compute_fingerprint(draw).digest)"
    first, second = (python("-c", script, PYTHONHASHSEED=seed).stdout for seed in (1, 2))
    assert first == second and len(first) == 65


def test_run_restarts_when_the_sampler_data_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_WRITES", 0)
    name = str(tmp_path / "scale.npy")
    for scale in (1.0, 2.0):
        np.save(name, scale)
        problem = sx.from_sampler(lambda rng, size: rng.normal(0, np.load(name), size), truth=0)
        result = sx.sample_complexity(problem, eps=1, precision=0.5, checkpoint=tmp_path)
        assert result.variance == pytest.approx(scale**2, rel=0.05)


READING_SAMPLERS = {
    "every call": "lambda rng, size: rng.normal(size=size) + np.load(name())[rng.integers(9999, size=size)]",
    "large calls": "lambda rng, size: rng.normal(size=size) + (size > 64 and np.load(name())[-1])",
    "first call": "lambda rng, size, memo={}: rng.normal(size=size) + (memo or memo.update(x=np.load(name())) or memo)"
    "['x'][rng.integers(9999, size=size)]",
    "cached early": "(load := functools.cache(lambda: np.load(name())), load())"
    " and (lambda rng, size: rng.normal(size=size) + load()[rng.integers(9999, size=size)])",
    "memory map": "lambda rng, size, x=np.load(name(), 'r'): rng.normal(size=size) + x[rng.integers(9999, size=size)]",
    "named only": "lambda rng, size, directory=directory, file='data.npy': rng.normal(size=size)",
}


@pytest.fixture
def is_resumed(tmp_path, monkeypatch):
    """Return a function that runs a sampler to the end, and returns whether its draws all came from checkpoints."""
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_WRITES", 0)

    def check_resumed(sampler):
        progress = ProgressRecorder()
        problem = sx.from_sampler(sampler, truth=0)
        sx.failure_probability(problem, n=20, eps=0.5, checkpoint=tmp_path / "out", progress=progress)
        return {stage for stage, _ in progress.calls} <= {"checkpoints"}

    return check_resumed


@pytest.mark.parametrize("source", READING_SAMPLERS.values(), ids=READING_SAMPLERS)
def test_checkpoint_is_invalidated_when_one_data_file_element_changes(source, tmp_path, is_resumed):
    def is_resumed_with(last_entry):
        np.save(tmp_path / "data.npy", np.append(np.zeros(9999), last_entry))
        namespace = {"__name__": "__main__", "np": np, "functools": functools, "directory": str(tmp_path)}
        exec("def name(): return directory + '/da' + 'ta.npy'", namespace)
        return is_resumed(eval(source, namespace))

    assert [is_resumed_with(entry) for entry in (0, 0, 1e-9, 1e-9)] == [False, True, False, True]


def test_sampler_with_a_log_file_and_an_unseeded_generator_is_resumed(tmp_path, is_resumed):
    def create_sampler():
        generator, path = np.random.default_rng(), str(tmp_path / "log.txt")

        def draw_sample(rng, size):
            with open(path, "a") as file:
                print(size, file=file)
            return generator.normal(size=size)

        return draw_sample

    assert [is_resumed(create_sampler()) for _ in range(2)] == [False, True]


def test_sampler_with_unobservable_data_is_not_resumed(is_resumed, caplog):
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:

        def draw_sample(rng, size):
            return rng.normal(*database.execute("select 0, 1").fetchone(), size)

        assert [is_resumed(draw_sample), is_resumed(draw_sample)] == [False, False]
    assert "cannot be resumed" in caplog.text


COMMAND = ["n", "bastani-mb", "--eps", "0.008", "--json", "--out", "out"]
FREQUENT_CHECKPOINT_SCRIPT = """
import sys
from samplecx.runtime import checkpoints
from samplecx.cli import app, output
checkpoints._SECONDS_BETWEEN_WRITES = 0.02
output.render_companions = lambda *args: ()
app.main()
"""


@pytest.fixture(scope="module")
def uninterrupted_result():
    return sx.sample_complexity(MB, eps=0.008)


@pytest.mark.slow
@pytest.mark.integration
def test_killed_process_resumes_from_its_checkpoint(tmp_path, uninterrupted_result):
    earlier = sx.accuracy(MB, n=5).save(tmp_path / "out")
    content, directory, delay_rng = (
        earlier.read_bytes(),
        tmp_path / "out" / checkpoints.CHECKPOINT_DIRECTORY,
        random.Random(0),
    )

    def read_checkpoints():
        return {path: path.read_bytes() for path in directory.glob("?" * 64)}

    for stages in (1, 2, 2):  # the pilot's count, then the round's
        before = read_checkpoints()
        with subprocess.Popen(
            [sys.executable, "-c", FREQUENT_CHECKPOINT_SCRIPT, *COMMAND], cwd=tmp_path, stdout=subprocess.PIPE
        ) as process:
            while process.poll() is None and (read_checkpoints() == before or len(read_checkpoints()) < stages):
                time.sleep(0.005)
            time.sleep(delay_rng.uniform(0, 0.1))
            process.kill()
    progress = ProgressRecorder()
    assert sx.sample_complexity(MB, eps=0.008, checkpoint=tmp_path / "out", progress=progress) == uninterrupted_result
    assert ("counting", 0) not in progress.calls
    assert earlier.read_bytes() == content


@pytest.mark.slow
@pytest.mark.integration
def test_disk_full_error_preserves_existing_results(tmp_path, uninterrupted_result):
    earlier = sx.sample_complexity(MB, eps=0.5).save(tmp_path / "out")
    content = earlier.read_bytes()

    def run_with_file_limit(limit):
        limited = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
        command = [sys.executable, "-B", "-c", limited + FREQUENT_CHECKPOINT_SCRIPT, *COMMAND]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    full = run_with_file_limit(4000)
    assert (full.returncode, json.loads(full.stdout)) == (2, uninterrupted_result.to_dict())
    assert "cannot write a checkpoint" in full.stderr and "cannot write out/result-1.json" in full.stderr
    assert earlier.read_bytes() == content and not list(tmp_path.rglob("*.draft"))
    assert run_with_file_limit(resource.RLIM_INFINITY).returncode == 0
    assert sx.read_result(tmp_path / "out/result-1.json") == uninterrupted_result


@pytest.mark.slow
def test_runs_with_a_time_budget_resume_to_the_uninterrupted_result(tmp_path, uninterrupted_result, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("samplecx.runtime.deadline.time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def advance_clock(stage, completed_draws, planned_draws):
        """Advance the clock so that the count takes three budgets, on a machine of any speed."""
        if stage == "counting":
            clock.seconds = max(clock.seconds, 3 * completed_draws / planned_draws)

    for resume_count in range(10):  # noqa: B007
        result = sx.sample_complexity(MB, eps=0.008, budget=1, checkpoint=tmp_path, progress=advance_clock)
        if not result.cut_short:
            break
        assert result.label == "partial"
        assert "repeat the run to resume" in result.notes[-1]
    assert resume_count > 0
    assert result == uninterrupted_result


def draw_slowly(rng, size):
    time.sleep(size * 2e-5)
    return rng.normal(1, 1, size)


def test_reference_run_does_not_exhaust_the_time_budget():
    sx.sample_complexity(sx.from_sampler(draw_normal), eps=1, precision=1)  # compiles
    result = sx.sample_complexity(sx.from_sampler(draw_slowly), eps=0.5, budget=1.5, confidence=0.999)
    assert (result.label, result.cut_short) == ("partial", True)
    assert result.interval.low > 1
    assert is_covered(result.interval, 16, allow_open=True)
    assert result.target.error < 0.25


def test_python_batch_size_is_a_fraction_of_the_completed_draws(capsys):
    """The deadline cannot interrupt a Python callback, so each call must be short."""

    def draw_and_print_size(rng, size):
        print(size)
        return rng.normal(0, 1, size)

    sx.failure_curve(sx.from_sampler(draw_and_print_size, truth=0), eps=1, n_max=5000, replications=1000, threads=1)
    sizes = list(map(int, capsys.readouterr().out.split()))
    assert max(size - total / 8 for size, total in zip(sizes[1:], np.cumsum(sizes), strict=False)) <= 32
    assert max(sizes) > 10_000


def test_run_is_retried_after_stage_timeout(monkeypatch):
    problem = sx.from_sampler(draw_normal)
    expected = sx.sample_complexity(problem, eps=0.3)
    monkeypatch.setattr("samplecx.api.preparation._REFERENCE_TIME_FRACTION", 0)
    assert sx.sample_complexity(problem, eps=0.3, budget=500) == expected


def test_python_sampler_has_a_default_time_budget_unless_max_draws_is_set(monkeypatch):
    monkeypatch.setattr("samplecx.api.options.DEFAULT_BUDGET_SECONDS", 0.05)
    problem = sx.from_sampler(draw_slowly, truth=1)
    assert "time budget" in sx.sample_complexity(problem, eps=0.01).notes[-1]
    assert not sx.sample_complexity(problem, eps=0.01, max_draws=10_000).cut_short
    assert not sx.sample_complexity(MB, eps=0.03).cut_short


def test_long_running_stage_logs_its_expected_duration(caplog):
    def delay_then_interrupt(stage, completed_draws, planned_draws):
        if stage == "counting" and completed_draws:
            raise KeyboardInterrupt
        time.sleep(1.1 * (stage == "counting"))

    with caplog.at_level(logging.INFO, "samplecx"):
        sx.sample_complexity(MB, eps=0.004, threads=4, progress=delay_then_interrupt)
    assert any(line.startswith("counting: ") and "draws, about" in line for line in caplog.messages)
