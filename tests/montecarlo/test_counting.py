import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference

import samplecx as sx
from samplecx.compiler.codegen.rng import Streams
from samplecx.montecarlo.counting import ReplicationSchedule, compute_bin_ends, count_failures
from samplecx.montecarlo.criterion import FailureCriterion
from samplecx.problems.control.samplers import build_sampler
from samplecx.problems.control.system import System
from samplecx.runtime.executor import ChunkExecutor


def compute_running_errors(replications, horizon, dimension, target):
    z = reference.draw_normals(replications, horizon * dimension, stage="curve").reshape(
        replications, horizon, dimension
    )
    return np.linalg.norm(z.cumsum(axis=1) / np.arange(1, horizon + 1)[:, None] - target, axis=2), z


@pytest.mark.parametrize("dimension", [1, 3, 20])
def test_failure_counts_match_numpy(dimension):
    truth = np.full(dimension, 0.02)
    curve = sx.failure_curve(
        reference.create_noise_problem(1.0, dimension), "mb", eps=0.4, n_max=300, replications=77, truth=truth
    )
    assert (curve.failures == (compute_running_errors(77, 300, dimension, truth)[0] >= 0.4).sum(axis=0)).all()


def test_failure_counts_with_wide_bins_and_multiple_tolerances_match_numpy():
    ends, replications = np.array([1, 2, 3, 10, 11, 50, 200]), np.array([45, 45, 40, 33, 17, 16, 3])
    sampler = build_sampler(sx.MB(), System.from_problem(reference.create_noise_problem(1.0, 2)))
    criterion = FailureCriterion(np.zeros(2), 0.3, (0.5, 1, 1.5))
    with ChunkExecutor() as executor:
        counts = count_failures(
            executor, sampler, criterion, ReplicationSchedule(ends, replications), Streams(0).derive_child("curve"), ""
        )
    errors, z = compute_running_errors(45, 200, 2, 0)
    for i, (start, end, size) in enumerate(zip([0, *ends], ends, replications, strict=False)):
        failing = errors[:size, start:end] >= 0.3 * np.array(criterion.tolerances)[:, None, None]
        assert (counts.any_failure_count[:, i] == failing.any(axis=2).sum(axis=1)).all()
        assert (counts.all_failure_count[:, i] == failing.all(axis=2).sum(axis=1)).all()
    peaks = [np.linalg.norm(z[i, : ends[replications > i].max()], axis=1).max() / 0.3 for i in range(45)]
    assert counts.peaks == pytest.approx(sorted(peaks, reverse=True))
    assert executor.draw_count == counts.schedule.draw_count == 45 * 2 + 40 + 33 * 7 + 17 + 16 * 39 + 3 * 150


@given(st.integers(1, 10**9))
def test_bins_cover_every_n_with_bounded_count_and_width(horizon):
    ends = compute_bin_ends(horizon)
    widths = np.diff(ends, prepend=0)
    assert ends[-1] == horizon
    assert ((widths >= 1) & (widths <= np.maximum(1, ends >> 14))).all()
    assert len(ends) < 300_000


def count_curve_failures(sigma, eps, seed):
    return sx.failure_curve(sx.load("bastani-mb", sigma=sigma), eps=eps, n_max=80, replications=200, seed=seed).failures


@given(st.floats(0.01, 1), st.floats(1, 5), st.integers(0, 2**40))
def test_failure_counts_are_nondecreasing_in_sigma(sigma, factor, seed):
    assert (count_curve_failures(sigma * factor, 0.2, seed) >= count_curve_failures(sigma, 0.2, seed)).all()


@given(st.floats(-200, 200), st.integers(0, 2**40))
def test_failure_counts_are_invariant_to_joint_scaling_of_eps_and_sigma(power, seed):
    assert (count_curve_failures(0.1 * 10**power, 0.2 * 10**power, seed) == count_curve_failures(0.1, 0.2, seed)).all()
