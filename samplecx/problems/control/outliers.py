"""The magnitude of outliers that a problem's structure permits, but that may be too rare to occur in a sample."""

import math
from dataclasses import replace

from samplecx.compiler.codegen.rng import Streams
from samplecx.compiler.ir.interpreter import compute_degree
from samplecx.montecarlo.experiment import Experiment
from samplecx.montecarlo.pilot import compute_pilot_size
from samplecx.montecarlo.target import Target
from samplecx.problems.control.experiment import ControlExperiment
from samplecx.problems.control.samplers import build_sampler
from samplecx.problems.control.system import System
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.means import estimate_mean
from samplecx.runtime.sampler import Sampler
from samplecx.runtime.sampling import draw_rows
from samplecx.stats.mean_bounds import are_draws_constant, bound_unsampled_shift
from samplecx.stats.moments import RunningMoments
from samplecx.stats.tails import TailFit

_PROBE_SIZE, _MAX_TAIL_SAMPLE_SIZE = 256, 20_000


def is_system_polynomial(system: System) -> bool:
    """Return True if the policy, step and reward of `system` are polynomials, which have no localized steep slope."""
    graphs = (graph for traced in system.functions.values() for graph in traced.graphs)
    return all(compute_degree(graph, (0, 1, 2)) < math.inf for graph in graphs)


def estimate_outlier_size(
    executor: ChunkExecutor, experiment: Experiment, mean: RunningMoments, *, for_bias: bool = False
) -> float:
    """Return a distance from `mean` that draws may reach, regardless of the sample's tail, or 0 if unknown.

    It is infinite for a constant sample unless the structure implies constant draws. With `for_bias`, all-zero draws
    are accepted if the estimator is biased by construction: FD, and MB on a discontinuous system.
    """
    estimator = experiment.estimator
    system = experiment.system if isinstance(experiment, ControlExperiment) else None
    if estimator is None:
        return math.inf if are_draws_constant(mean) else 0.0
    if system and (is_system_polynomial(system) or (system.is_deterministic and not estimator.perturbs_actions)):
        return 0.0
    if system and system.may_be_discontinuous and estimator.perturbs_parameters:
        # Rollouts on common noise seldom straddle a discontinuity. When they do, they differ as independent ones may.
        independent = build_sampler(estimator.with_independent_noise(), system)
        probe = estimate_mean(executor, independent, Streams(0, "outliers"), range(_PROBE_SIZE), "bias")
        return math.inf if are_draws_constant(probe) else probe.max_distance
    is_biased = system and (estimator.perturbs_parameters or (estimator.is_pathwise and system.may_be_discontinuous))
    is_explained = mean.value.any() or (for_bias and is_biased)
    return math.inf if are_draws_constant(mean) and not is_explained else 0.0


def widen_reference_error(executor: ChunkExecutor, sampler: Sampler, target: Target, alpha: float) -> Target:
    """Return `target`, an estimate of the mean of `sampler`, with a heavy-tail correction added to its error."""
    size = min(target.draws // 4, compute_pilot_size(sampler, math.inf, _MAX_TAIL_SAMPLE_SIZE))
    if not (0 < target.error < math.inf and size):
        return target
    sample = draw_rows(executor, sampler, Streams(0, "reference tail"), size, "reference", allow_timeout=True)
    if not TailFit.from_sample(sample).warning:
        return target
    moments = replace(RunningMoments.from_columns(sample.T), finite_count=target.draws)
    return replace(target, error=target.error + bound_unsampled_shift(moments, sample, alpha))
