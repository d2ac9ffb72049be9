"""The experiment that resamples an array of estimates for inference about their population."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from samplecx.compiler.codegen.builder import KernelBuilder
from samplecx.compiler.codegen.gather import TRANSPOSE_LANES, emit_row_gather
from samplecx.compiler.codegen.rng import Streams, emit_random_words
from samplecx.compiler.codegen.values import INT
from samplecx.errors import InputError
from samplecx.montecarlo.bias import AnalyticMoments
from samplecx.montecarlo.experiment import Experiment, SamplerSet
from samplecx.montecarlo.metrics import convert_chord_to_angle
from samplecx.montecarlo.reference import ReferenceTolerance
from samplecx.montecarlo.target import MarginInputs, Target, TargetKind, format_with_bounds
from samplecx.problems.samples.array import SampleArrayProblem
from samplecx.problems.samples.duplicates import select_independent_rows
from samplecx.runtime.executor import ChunkExecutor
from samplecx.runtime.sampler import KernelSampler, Sampler, build_kernel_sampler
from samplecx.stats.covariance import CenteredRows, CovarianceSummary, DirectionalVariance
from samplecx.stats.linalg import compute_norm, is_contiguous_float
from samplecx.stats.mean_bounds import are_draws_constant, bound_unsampled_shift
from samplecx.stats.moments import RunningMoments

_MIN_USABLE_FRACTION = 0.1  # of eps or of the norm; passing at less would take over 100 times the draws
_BIAS_TEST_ALPHA = 0.005
_MAX_ASSUMED_DELTA = 0.05  # where the failure probability is the unknown
_TAIL_SAMPLE_ELEMENTS = 4_000_000
_MIN_TAIL_SAMPLE_SIZE = 64


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SampleArrayTarget(Target):
    """A target whose margins account for the sampling error of a finite array."""

    covariance: CovarianceSummary
    alpha: float
    search_value: np.ndarray  # `value` in the coordinates of the search's sampler
    norm_bounds: tuple[float, float]  # confidence bounds on the norm
    bias_error: float = 0.0  # the error bound of the bias, if it is significant
    directional_variance: DirectionalVariance | None = None  # set if the criterion is a cosine

    advice = "more rows are needed"
    is_resampled = True

    @property
    def search_center(self) -> np.ndarray:
        return self.search_value

    @property
    def formatted_norm(self) -> str:
        return format_with_bounds(self.norm, *self.norm_bounds)

    def bound_norm(self) -> tuple[float, float]:
        return self.norm_bounds

    def require_nonzero_norm(self, option_name: str, rounding_error: float) -> None:
        low, high = self.norm_bounds
        if low == high:
            Target(self.value, 0.0, self.of, self.method).require_nonzero_norm(option_name, rounding_error)
        elif not low > _MIN_USABLE_FRACTION * self.norm:
            raise InputError(
                f"more rows are needed: {option_name} requires a nonzero gradient, but {self.covariance.row_count:,} "
                f"rows only bound its norm between {low:.2g} and {high:.2g}, so the noise scale is at least "
                f"{(self.covariance.standard_deviation / high) ** 2:.2g}; add rows, or pass eps instead"
            )

    def compute_margins(self, eps: float, inputs: MarginInputs) -> tuple[float, float]:
        n = inputs.n or 1
        min_delta = self.compute_min_probability(n)
        if not (delta := inputs.delta):
            delta = float(np.clip(self.covariance.estimate_failure_probability(n, eps), min_delta, _MAX_ASSUMED_DELTA))
        low, high = (bound / self.norm if inputs.relative else 1.0 for bound in self.norm_bounds)
        bias_fraction = self.bias_error / eps
        min_error = 0.0
        if self.directional_variance and inputs.relative:
            cosine, sine = convert_chord_to_angle(inputs.relative)
            ratio = self.directional_variance.bound_orthogonal_ratio(self.norm, self.alpha) if low < high else 1.0
            low, high = low / ratio, high * ratio
            bias_fraction = self.bias_error / self.norm / sine
            min_error = self.directional_variance.compute_relative_error(delta, cosine, sine)
        min_ratio, max_ratio = self.covariance.bound_error_ratio(eps, delta, self.alpha, inputs.n, min_error)
        passing = (low - bias_fraction) / max_ratio
        failing = (high + bias_fraction) / max(min_ratio, 1e-50)
        return 1 - passing if passing > _MIN_USABLE_FRACTION else 1.0, min(failing - 1, 1e100)

    def compute_min_probability(self, n: float) -> float:
        """Return the probability that all `n` draws fall in a region of the population that the rows do not cover."""
        return max((1 - self.alpha ** (1 / self.covariance.row_count)) ** n, 1e-300)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"norm_interval": list(self.norm_bounds), "rows": self.covariance.row_count}


@dataclass(frozen=True, eq=False)
class _Population:
    """The resampling distribution: the centred rows, scaled to unbiased variance, about a corrected mean."""

    centered: CenteredRows
    covariance: CovarianceSummary
    mean: np.ndarray
    is_biased: bool  # the rows contradict the given truth

    @staticmethod
    def from_problem(problem: SampleArrayProblem, truth: np.ndarray | None) -> _Population:
        centered = CenteredRows.from_problem(problem, truth)
        covariance = CovarianceSummary.from_rows(centered)
        if truth is None or centered.truth is None:
            sample_norm = compute_norm(centered.mean)
            shrinkage = covariance.estimate_mean_norm(sample_norm, 0.5)[1] / sample_norm if sample_norm else 0
            return _Population(centered, covariance, centered.mean * shrinkage, False)
        max_distance = covariance.compute_confidence_radius(_BIAS_TEST_ALPHA) + 1e-12 * compute_norm(truth)
        is_biased = compute_norm(problem.mean - truth) > max_distance
        return _Population(centered, covariance, centered.mean if is_biased else centered.truth, is_biased)

    def build_sampler(self) -> Sampler:
        scale = self.centered.unit * math.sqrt(self.covariance.row_count / (self.covariance.row_count - 1))
        return _build_resampler(self.centered.rows, scale, self.mean - scale * self.centered.center)

    def compute_moments(self, target: np.ndarray) -> AnalyticMoments:
        bias = self.mean - target
        return AnalyticMoments(bias, compute_norm(bias), 0.0, self.covariance.standard_deviation**2, True)


@dataclass(frozen=True)
class SampleArrayExperiment(Experiment):
    problem: SampleArrayProblem

    @property
    def _independent_problem(self) -> SampleArrayProblem:
        """Return the problem with duplicate rows removed."""
        cache = self.problem.cache
        if "independent" not in cache:
            indices = select_independent_rows(self.problem.rows)
            cache["independent"] = None if indices is None else SampleArrayProblem(self.problem.rows[indices])
        return cache["independent"] or self.problem

    @property
    def independent_rows(self) -> np.ndarray:
        return self._independent_problem.rows

    def _get_population(self, truth: np.ndarray | None) -> _Population:
        key = None if truth is None else truth.tobytes()
        cached = self.problem.cache.get("population")
        if cached is None or cached[0] != key:
            self.problem.cache["population"] = cached = key, _Population.from_problem(self._independent_problem, truth)
        return cached[1]

    def _bound_unsampled_shift(self, alpha: float, direction: np.ndarray | None = None) -> float:
        """Return a bound at `alpha` on the shift of the population mean along `direction` due to unsampled draws."""
        rows = self.independent_rows
        max_count = max(_MIN_TAIL_SAMPLE_SIZE, _TAIL_SAMPLE_ELEMENTS // rows.shape[1])
        sample = rows[:: math.ceil(len(rows) / max_count)].astype(float)
        moments = replace(RunningMoments.from_columns(sample.T), finite_count=len(rows))
        return bound_unsampled_shift(
            moments, sample, alpha, direction, math.inf if are_draws_constant(moments) else 0.0
        )

    def widen_target_bounds(self, target: Target) -> Target:
        assert isinstance(target, SampleArrayTarget)
        if target.kind is TargetKind.GIVEN:
            return target
        low, high = target.norm_bounds
        inward, outward = (self._bound_unsampled_shift(target.alpha, x) for x in (-target.value, None))
        return replace(target, error=target.error + outward, norm_bounds=(max(0.0, low - inward), high + outward))

    def with_target(self, target: Target) -> Self:
        return replace(self, problem=self.problem.with_truth(target.value)) if target.kind is TargetKind.GIVEN else self

    def build_untuned_sampler(self) -> Sampler:
        return self._get_population(self.problem.truth).build_sampler()

    def build_given_target(self, truth: Any, tolerance: ReferenceTolerance) -> Target:
        return self._build_target(self.problem.with_truth(truth).truth, tolerance)

    def compute_target(self, executor: ChunkExecutor, tolerance: ReferenceTolerance) -> Target:
        return self._build_target(self.problem.truth, tolerance)

    def _build_target(self, truth: np.ndarray | None, tolerance: ReferenceTolerance) -> SampleArrayTarget:
        """Return the target for `truth`. For a cosine, `truth` sets only the direction and the rows set the norm."""
        if not tolerance.is_direction_only:
            return self._build_euclidean_target(truth, tolerance.alpha)
        changes: dict[str, Any] = {}
        if truth is not None and truth.any():
            covariance = self._get_population(truth).covariance
            sample_norm = compute_norm(self._independent_problem.mean)
            low, estimate, high = covariance.estimate_mean_norm(sample_norm, tolerance.alpha)
            truth = truth * (estimate / compute_norm(truth))
            changes = {"method": "given, at the rows' length", "norm_bounds": (low, high)}
        population = self._get_population(truth)
        variance = DirectionalVariance.from_rows(population.centered, population.covariance)
        return replace(self._build_euclidean_target(truth, tolerance.alpha), directional_variance=variance, **changes)

    def _build_euclidean_target(self, truth: np.ndarray | None, alpha: float) -> SampleArrayTarget:
        population = self._get_population(truth)
        mean = self._independent_problem.mean
        radius = population.covariance.compute_confidence_radius(alpha)
        row_count, total_count = len(self.independent_rows), len(self.problem.rows)
        duplicates = f" that remain of {total_count:,} without duplicates" if row_count < total_count else ""
        assumption = f"the {row_count:,} rows{duplicates} are independent draws, and represent their population's tails"
        fields: dict[str, Any] = {"covariance": population.covariance, "alpha": alpha, "search_value": population.mean}
        if truth is None:
            low, estimate, high = population.covariance.estimate_mean_norm(compute_norm(mean), alpha)
            labels = "the population's mean", "from the rows, corrected for their sampling noise", assumption
            fields["norm_bounds"] = low, high
            return SampleArrayTarget(mean, radius, *labels, explicit_norm=estimate, kind=TargetKind.ESTIMATED, **fields)
        if population.is_biased:
            fields["search_value"] = population.centered.truth
            fields["bias_error"] = radius + self._bound_unsampled_shift(alpha, truth - mean)
        else:
            assumption += f", and have no bias; a test would detect one of about {radius:.2g}"
        fields["norm_bounds"] = (compute_norm(truth),) * 2
        return SampleArrayTarget(truth, 0.0, "the given vector", "given", assumption, kind=TargetKind.GIVEN, **fields)

    def build_samplers(self, executor: ChunkExecutor, streams: Streams, max_draws: float) -> SamplerSet:
        rows = self.problem.rows
        population = self._get_population(self.problem.truth)
        # Only `draw` has no limit on draws, and only `draw` justifies copying rows that a kernel cannot read in place.
        raw_sampler = _build_resampler(rows) if is_contiguous_float(rows) or max_draws == math.inf else None
        return SamplerSet(population.build_sampler(), None, population.compute_moments, raw_sampler)


def _build_resampler(rows: np.ndarray, scale: float = 1.0, shift: np.ndarray | None = None) -> KernelSampler:
    """Return a sampler whose draws are `scale` times a uniformly chosen row of `rows`, plus `shift`."""
    rows = rows if is_contiguous_float(rows) else np.ascontiguousarray(rows, float)
    count, size = rows.shape
    shift = np.zeros(size) if shift is None else shift
    arguments = {"rows": 0, "count": count, "size": size, "scale": scale, "shift": shift}
    operations = 40 + 8.0 * size  # dominated by memory reads
    sampler = build_kernel_sampler(
        _emit_resampling_kernel, rows.itemsize, arguments, lanes=TRANSPOSE_LANES, dimension=size, operations=operations
    )
    return replace(sampler, arguments={**sampler.arguments, "rows": rows})  # not converted to float64


def _emit_resampling_kernel(code: KernelBuilder, itemsize: int) -> None:
    size = code.get_scalar("size", INT)
    word = code.allocate_stack(1, INT)
    for draw in code.emit_loop(code.count):
        emit_random_words(code, code.rng_state, word, code.to_value(1, INT))
        # The high half of word · count is uniform on the rows, to within count / 2^64.
        rows = [
            word.view_as_type(INT)[lane].multiply_high_word(code.get_scalar("count", INT)) for lane in range(code.lanes)
        ]
        for i, values in emit_row_gather(code, code.get_array("rows"), itemsize, [row * size for row in rows], size):
            code.tile[draw * size + i] = values * code.get_scalar("scale") + code.get_array("shift")[i]
