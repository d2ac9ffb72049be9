"""The problem, experiment and sampler for estimates that the user's Python function draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from samplecx import validation
from samplecx.compiler.codegen.rng import Streams
from samplecx.errors import InputError
from samplecx.isolation.generators import monitor_global_usage
from samplecx.isolation.object_graph import create_isolated_copies
from samplecx.isolation.recording import AccessLog
from samplecx.montecarlo.experiment import FLOAT64_EPSILON, Experiment, SamplerSet
from samplecx.montecarlo.reference import ReferenceTolerance, estimate_reference
from samplecx.montecarlo.target import Target, create_estimated_target, create_given_target
from samplecx.problems.base import Problem
from samplecx.problems.blackbox.replicas import CreateReplicas, Replicas, ReplicaSpec
from samplecx.problems.blackbox.replicator import Replicator
from samplecx.problems.control.outliers import widen_reference_error
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.python_sampler import DrawFunction, PythonSampler
from samplecx.runtime.sampler import Sampler

_CONTINUOUS_TRIAL_SIZE, _DISCRETE_TRIAL_SIZE = 3, 32  # a few discrete draws may be equal by chance
_MAX_REPEATED_TRIALS = 6

type SampleFunction = Callable[[np.random.Generator, int], ArrayLike]


@dataclass(frozen=True)
class FunctionSampler(PythonSampler):
    """A sampler that calls replicas of the user's function."""

    replicator: Replicator
    dimension: int

    @property
    def operations_per_draw(self) -> float:
        return 1000.0 * self.dimension  # an estimate of the cost of NumPy's generators, in kernel operations

    @property
    def min_batch_size(self) -> int:
        return max(1, 1024 // self.dimension)

    @property
    def access_log(self) -> AccessLog:
        """Return the log of the user's code's read accesses, which determines whether checkpoints are valid."""
        return self.replicator.access_log

    def create_draw_function(self) -> DrawFunction:
        def draw_rows(rng: np.random.Generator, size: int, check_stopped: Callable[[], None]) -> np.ndarray:
            initial_state = rng.bit_generator.state
            seed = rng.bit_generator.random_raw()

            def call_replica(create_replicas: CreateReplicas, max_concurrent: int) -> np.ndarray:
                rng.bit_generator.state = initial_state  # also for a call that the replicator repeats
                return _call_replica(create_replicas(seed, 1), rng, size)

            return self.replicator.run_on_replicas(call_replica)

        return draw_rows


def _call_sampler(fn: SampleFunction, rng: np.random.Generator, size: int) -> np.ndarray:
    result = fn(rng, size)
    try:
        draws = np.asarray(result)
    except ValueError as error:
        raise InputError(f"fn(rng, size={size}) must return an array: {validation.format_error(error)}") from None
    if not draws.ndim or len(draws) != size or not draws.size or draws.dtype.kind not in "biuf":
        raise InputError(f"fn(rng, size={size}) must return {size} real rows, got {draws.dtype} of shape {draws.shape}")
    return draws.reshape(size, -1)


def _call_replica(replicas: Replicas, rng: np.random.Generator, size: int) -> np.ndarray:
    if replicas.activate:
        replicas.activate(0)
    return _call_sampler(replicas.objects[0][0], rng, size)


def _run_trial(size: int, replicas: Replicas, seed: int) -> Iterator[np.ndarray]:
    yield _call_replica(replicas, np.random.default_rng(seed), size).copy()


class SampleFunctionProblem(Problem):
    """A function `fn(rng, size)` that draws estimates, with an optional true gradient."""

    name = "sampler"
    estimator = None

    def __init__(self, fn: SampleFunction, truth: ArrayLike | None = None) -> None:
        if not callable(fn):
            raise InputError(f"fn must be a function of (rng, size), got {type(fn).__name__}")
        [replica] = create_isolated_copies(fn)
        with monitor_global_usage():
            draws = _call_sampler(replica, np.random.default_rng(0), _CONTINUOUS_TRIAL_SIZE)
        self.fn = fn
        self.dimension = draws.shape[1]
        self.machine_epsilon = float(np.finfo(draws.dtype).eps) if draws.dtype.kind == "f" else 0.0
        self.is_continuous = draws.dtype.kind == "f" and len(np.unique(draws, axis=0)) == len(draws)
        self.truth = None if truth is None else validation.validate_truth(truth, self.dimension)

    def create_experiment(self, estimator: object, deterministic_target: bool = False) -> Experiment:
        return SampleFunctionExperiment(self, None)


@dataclass(frozen=True)
class SampleFunctionExperiment(Experiment):
    problem: SampleFunctionProblem

    @cached_property
    def _sampler(self) -> Sampler:
        """Return a sampler on copies of the problem's function, in its state at the first access."""
        run_trial = partial(_run_trial, _CONTINUOUS_TRIAL_SIZE if self.problem.is_continuous else _DISCRETE_TRIAL_SIZE)
        spec = ReplicaSpec("the sampler", (self.problem.fn,), run_trial, "rng", is_reusable=True, is_interleaved=False)
        replicator = Replicator(spec)
        [first_draws] = replicator.trial_outputs

        def are_draws_repeated(create_replicas: CreateReplicas, max_concurrent: int) -> bool:
            trials = (next(run_trial(create_replicas(seed, 1), seed)) for seed in range(1, 1 + _MAX_REPEATED_TRIALS))
            return all(np.array_equal(draws, first_draws) for draws in trials)

        if (first_draws != first_draws[0]).any() and replicator.run_on_replicas(are_draws_repeated):
            raise InputError(
                "the sampler fn returns the same sequence of draws at every call, so they would not be independent; "
                "draw from its argument rng instead of a generator with a fixed seed"
            )
        return FunctionSampler(replicator, self.problem.dimension)

    @property
    def relative_precision(self) -> float:
        return max(self.problem.machine_epsilon, FLOAT64_EPSILON)

    def build_untuned_sampler(self) -> Sampler:
        return self._sampler

    def compute_target(self, executor: ChunkExecutor, tolerance: ReferenceTolerance) -> Target:
        if self.problem.truth is not None:
            return create_given_target(self.problem.truth, self._sampler.dimension)
        reference = estimate_reference(executor, self._sampler, tolerance)
        target = create_estimated_target(reference, "the estimates' own mean", "a reference run")
        return widen_reference_error(executor, self._sampler, target, tolerance.alpha)

    def build_samplers(self, executor: ChunkExecutor, streams: Streams, max_draws: float) -> SamplerSet:
        return SamplerSet(self._sampler, None if self.problem.truth is None else self._sampler)


def from_sampler(fn: SampleFunction, truth: ArrayLike | None = None) -> SampleFunctionProblem:
    """Return a problem from `fn(rng, size)`, which returns independent estimates as an array of shape (size, d).

    Only copies of `fn` are called. If `truth` is None, the target is the mean of `fn`, estimated by a reference run.
    """
    return SampleFunctionProblem(fn, truth)
