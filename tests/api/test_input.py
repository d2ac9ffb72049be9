"""Invalid input raises an `InputError` of one line that names the cause."""

from typing import get_type_hints

import numpy as np
import pytest

import samplecx as sx
from samplecx.api.options import RunKeywords, RunOptions
from samplecx.errors import InputError

MB = sx.load("bastani-mb")
POLICY = sx.LinearPolicy([[1.0, 0.0]])


def create_system(step=lambda s, a: s, reward=lambda s, a: s[0], policy=POLICY, **options):
    return sx.ControlProblem(step, reward, policy, **({"s0": [0, 1], "horizon": 3, "noise": 0.1} | options))


def create_regulator(**changes):
    matrices = {"A": np.eye(2), "B": [[0], [1]], "Q": np.eye(2), "R": 1, "K": [[0, 1]]} | changes
    return sx.lqr(**matrices, s0=[0, 1], horizon=3, noise=0.1)


INVALID_CALLS = [
    (lambda: sx.sample_complexity(MB, eps=0), "eps must be greater than 0"),
    (lambda: sx.sample_complexity(MB, eps=np.nan), "eps must be a finite number, not nan"),
    (lambda: sx.sample_complexity(MB, eps="0.1"), "eps must be a finite number"),
    (lambda: sx.sample_complexity(MB), "exactly one of eps and rel_eps"),
    (lambda: sx.sample_complexity(MB, eps=1, delta=1), "delta must lie strictly between 0 and 1"),
    (lambda: sx.sample_complexity(MB, eps=1, confidence=95), "confidence must lie strictly"),
    (lambda: sx.sample_complexity(MB, eps=1, seed=-1), "seed must be at least 0"),
    (lambda: sx.sample_complexity(MB, eps=1, threads=0), "threads must be at least 1"),
    (lambda: sx.sample_complexity(MB, eps=1, truth=[0, 0]), r"truth has shape \(2,\)"),
    (lambda: sx.sample_complexity(MB, "gpomdb", eps=1), "did you mean 'gpomdp'"),
    (lambda: sx.sample_complexity("linear", eps=1), "problem must be"),
    (lambda: sx.sample_complexity(sx.load("cartpole"), sx.PG(0.1, "exact"), eps=1), "linear-quadratic problems only"),
    (lambda: sx.failure_curve(MB, eps=1, n_max=10**9), "n_max must be at most"),
    (lambda: sx.draw(MB, "fd", 10), "cannot tune step"),
    (lambda: sx.load("bastani_mb"), "did you mean 'bastani-mb'"),
    (lambda: sx.load("linear", sigam=1), "did you mean 'sigma'"),
    (lambda: sx.load("bastani-mb", T=2), "T must be at least 3"),
    (lambda: sx.load("bastani-mb", T=4.5), "T must be an integer"),
    (lambda: sx.load("bastani-mb", T=10**12), "T must be at most"),
    (lambda: sx.load("lqr", sigma=-1), "sigma must be at least 0"),
    (lambda: sx.FD(step=0), "step must be greater than 0"),
    (lambda: sx.FD(scheme="centre"), "did you mean 'central'"),
    (lambda: MB.at([1, 2]), r"theta has shape \(2,\)"),
    (lambda: create_system(step=lambda s, a: np.append(s, a)), r"step must return the shape of s0, \(2,\), .* \(3,\)"),
    (lambda: create_system(reward=lambda s, a: s), r"reward must return one number, but returned shape \(2,\)"),
    (lambda: create_system(reward=lambda s, a: None), "reward fails .* returned None"),
    (
        lambda: create_system(step=lambda s, a: s + a[1]),
        r"step fails on s of shape \(2,\) and a of shape \(1,\) at test_input",
    ),
    (lambda: create_system(s0=[0, 1, 2]), r"take 2 states .* s0 has shape \(3,\)"),
    (lambda: create_system(s0=[0, np.inf]), "s0 .* must be finite"),
    (lambda: create_system(noise=[1, 2, 3, 4]), r"noise has shape \(4,\); expected \(2,\)"),
    (lambda: create_system(noise=[[1, 2], [2, 1]]), "positive semidefinite"),
    (lambda: create_system(noise=np.eye(2), horizon=2), "may be a covariance or deviations"),
    (lambda: create_system(noise=sx.Noise(1, law="student-t")), "df must be given if and only if"),
    (lambda: create_system(step=lambda s, a, k=0: s), "k=0 may be the time step or a constant"),
    (lambda: create_system(gamma=1.5), "gamma must be at most 1"),
    (lambda: create_system(step=lambda s, a, mass=1: s, randomize={"mas": (1, 2)}), "did you mean 'mass'"),
    (lambda: create_system(policy=sx.OpenLoopPolicy([1, 2])), "the horizon is 3"),
    (lambda: sx.MLPPolicy([(np.ones((3, 2)), np.ones(3)), (np.ones((1, 4)), 0)]), r"W2 has shape \(1, 4\)"),
    (lambda: create_regulator(K=np.eye(2)), r"K has shape \(2, 2\), but 2 states and 1 actions need \(1, 2\)"),
    (lambda: create_regulator(A=[[1, np.nan], [0, 1]]), r"A \(shape \(2, 2\)\) must be finite"),
    (lambda: sx.from_sampler(lambda rng, size: np.zeros((2, size))), r"shape \(2, 3\)"),
]


@pytest.mark.parametrize(("call", "message"), INVALID_CALLS)
def test_invalid_input_is_rejected_before_compilation(call, message, monkeypatch):
    monkeypatch.setattr("samplecx.compiler.backends.cpu.CPU.load_kernel", None)
    with pytest.raises(InputError, match=message) as error:
        call()
    assert "\n" not in str(error.value)


def create_large_state_system():
    """Return a system whose return is near zero, but whose state is large enough to round a tiny step away."""
    policy = sx.Policy(lambda theta, s: theta, [0.0])
    return create_system(lambda s, a: s + a, lambda s, a: s[0] - 1000, policy, s0=[1000], noise=0)


@pytest.mark.parametrize(
    ("problem", "estimator", "eps"),
    [
        (sx.load("linear"), "mb", 1e-17),
        (sx.load("linear", sigma=0), "mb", 1e-15),
        (sx.load("linear", sigma=0), "fd", 1e-12),
        (sx.load("linear", sigma=0), sx.FD(1e-18), 0.1),
        (sx.load("linear", theta=0), sx.FD(1e-17), 0.1),
        (sx.load("linear"), sx.PG(1e-20), 0.1),
        (sx.load("bastani-fd"), sx.FD(1e-320), 0.1),
        (sx.load("bastani-fd"), sx.FD(1e-20), 0.1),
        (sx.load("bastani-mb"), "mb", 1e-30),
        (sx.load("bastani-mb"), "mb", 1e-200),
        (create_large_state_system(), sx.FD(1e-15), 0.1),
    ],
)
def test_value_below_float64_resolution_is_rejected(problem, estimator, eps):
    with pytest.raises(InputError, match="below what float64 can resolve"):
        sx.sample_complexity(problem, estimator, eps=eps)


def test_run_keywords_match_the_fields_of_run_options():
    assert get_type_hints(RunKeywords) == get_type_hints(RunOptions)


def test_misspelled_run_option_raises_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'sead'"):
        sx.sample_complexity(MB, eps=1, sead=1)
