"""Evaluation of one claim at one point, which produces a verdict and its evidence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from samplecx.api.complexity import compute_exact_sample_size, decide_sample_size
from samplecx.api.labels import Label
from samplecx.api.options import AccuracySpec, RunOptions
from samplecx.api.results.complexity import Result
from samplecx.claims.evidence import Evidence, EvidenceKind, VerdictKind
from samplecx.claims.formulas.interval_arithmetic import Enclosure
from samplecx.claims.formulas.parser import Number, mp
from samplecx.claims.measurement_cache import Case, MeasurementCache
from samplecx.claims.points import Point
from samplecx.claims.quantities.context import ROUND_COUNT, Measurement, UnmeasurableError, measure_closed_interval
from samplecx.claims.quantities.sampling import TAIL_ASSUMPTION
from samplecx.claims.schema import Claim

TESTS_PER_POINT = 3  # an interval, a sequential test, and the constants
_MAX_SIMULATED_N = 1e9
_ROUNDING_WIDTH = 4e-9  # an interval of at most this relative width counts as exact
_SEQUENTIAL_DRAW_FACTOR = 10  # a sequential test may use this many times the draws of the search


@dataclass(frozen=True)
class Finding:
    """The verdict on a claim at one point."""

    point: Point
    verdict: VerdictKind
    evidence: Evidence  # the method that decided the verdict, or the reason why it is undecided
    measured: Measurement | None = None
    exact: float | None = None  # n* from an exact distribution
    vacuous: bool = False
    searched: bool = False  # the counterexample search suggested the point

    @property
    def result(self) -> Result | None:
        return self.measured.result if self.measured else None

    @property
    def bound_ratio(self) -> Number | None:
        """The bound divided by the measurement, as an mpmath number, or None if that is undefined."""
        if self.vacuous or not (self.measured and self.point.bound):
            return None
        is_exact = self.evidence.kind is EvidenceKind.EXACT_DISTRIBUTION
        value = self.exact if self.exact and is_exact else self.measured.estimate
        return self.point.bound.value / value if 0 < value < math.inf else None


def evaluate_claim_at_point(cache: MeasurementCache, claim: Claim, point: Point) -> Finding:
    """Return the verdict on `claim` at `point`. For a rate claim, only measure `point` for the exponent fit."""
    if point.case is None:
        verdict = VerdictKind.NOT_APPLICABLE if point.inapplicable_reason else VerdictKind.UNDECIDED
        return Finding(point, verdict, Evidence.from_reason(point.inapplicable_reason or point.undecided_reason))
    decide_bound = _decide_sample_size_bound if claim.quantity_definition.is_sample_size else _decide_quantity_bound
    try:
        if claim.rate:
            return _measure_rate_point(cache, claim, point)
        finding = decide_bound(cache, claim, point)
    except UnmeasurableError as error:
        return Finding(point, VerdictKind.NOT_APPLICABLE, Evidence.from_reason(error))
    assert finding.measured
    if point.undecided_reason and finding.verdict is VerdictKind.VIOLATED:
        evidence = Evidence.from_reason(point.undecided_reason)
        return replace(finding, verdict=VerdictKind.UNDECIDED, evidence=evidence, vacuous=False)
    assumptions = (constant.assumption for constant in point.constants.values())
    return replace(finding, measured=finding.measured.with_assumptions(*assumptions))


def measure_point(cache: MeasurementCache, claim: Claim, point: Point, round_index: int) -> Measurement:
    assert point.case and point.scope
    if claim.quantity_definition.is_sample_size:
        return _measure_sample_size(cache, point.case)[0]
    if claim.of is None:
        return cache.measure_quantity(point.case, claim.quantity_definition, round_index)
    if formula := point.scope.bind_sample_formula(claim.of):
        return cache.measure_quantity(point.case, claim.quantity_definition, round_index, formula)
    value, low, high = map(float, point.scope.enclose_formula(claim.of))
    if low == high:
        return Measurement.from_exact(value, Evidence(EvidenceKind.CALCULATION))
    evidence = Evidence(EvidenceKind.CALCULATION, "estimated constants")
    return Measurement(evidence, low=low, estimate=value, high=high, is_final=True)


def _measure_rate_point(cache: MeasurementCache, claim: Claim, point: Point) -> Finding:
    first_round = 1 if claim.quantity_definition.is_supremum else 0
    measured = measure_closed_interval(lambda index: measure_point(cache, claim, point, index), first_round)
    if measured.searched:
        measured = replace(measured, assumption="the supremum scales as the largest error that was found")
    return Finding(point, VerdictKind.FITTED, measured.evidence, measured)


def _compare_with_bound(measured: Measurement, bound: Enclosure, is_upper: bool) -> VerdictKind | None:
    """Return the verdict on `measured` that holds over the interval `bound`, if any, allowing for rounding error."""
    low, high = measured.bounds
    if low > bound.high if is_upper else high < bound.low:
        return VerdictKind.VIOLATED
    if measured.is_exact or high - low <= _ROUNDING_WIDTH * abs(measured.estimate) < math.inf:
        low, high = high, low
    return VerdictKind.HOLDS if (high <= bound.low if is_upper else low >= bound.high) else None


def _find_undecided_reason(claim: Claim, measured: Measurement, bound: Enclosure) -> Evidence:
    if measured.result and measured.high == math.inf:
        return Evidence.from_reason(f"the search found no upper bound on n* within {measured.result.draws:,} draws")
    if math.isnan(measured.estimate):
        return Evidence.from_reason(measured.evidence.message)
    if measured.searched or (claim.quantity_definition.is_supremum and measured.high == math.inf):
        return Evidence.from_reason("not refuted; a searched supremum cannot confirm an upper bound")
    reason = "the interval contains the bound" if bound.is_exact else "the bound's constants are too uncertain"
    return Evidence.from_reason(measured.unbounded_reason or reason)


def _decide_quantity_bound(cache: MeasurementCache, claim: Claim, point: Point) -> Finding:
    assert point.bound
    bound = point.bound
    is_upper = claim.side == "upper"
    is_vacuous = (
        bound.low >= 1 and claim.quantity_definition.is_probability if is_upper else bound.high <= 0 and not claim.of
    )
    best = None
    for round_index in range(ROUND_COUNT):
        measured = measure_point(cache, claim, point, round_index)
        if verdict := _compare_with_bound(measured, bound, is_upper):
            if measured.is_low_unconditional and (verdict is VerdictKind.VIOLATED) == is_upper:
                measured = replace(measured, assumption=None)
            return Finding(point, verdict, measured.evidence, measured, vacuous=is_vacuous)
        best = best if best and math.isnan(measured.estimate) else measured
        if measured.is_final or (measured.searched and is_upper and measured.estimate <= bound.high):
            break
    assert best
    return Finding(point, VerdictKind.UNDECIDED, _find_undecided_reason(claim, best, bound), best)


def _measure_exact_n(n: float) -> Measurement:
    return Measurement(Evidence(EvidenceKind.EXACT_DISTRIBUTION), low=n, estimate=n, high=n, is_final=True)


def _measure_sample_size(cache: MeasurementCache, case: Case) -> tuple[Measurement, float | None]:
    """Return the measured n* of `case` and its exact value, if known. Skip the search above `_MAX_SIMULATED_N`."""
    context = cache.get_context(case)
    eps, delta = context.parameters["eps"], context.parameters["delta"]
    exact = compute_exact_sample_size(context.problem, context.estimator, eps, delta)
    if exact is not None and _MAX_SIMULATED_N < exact < math.inf:
        return _measure_exact_n(exact), exact
    result = cache.search_sample_size(case)
    return convert_to_measurement(result), exact if result.exact is None else result.exact


def convert_to_measurement(result: Result) -> Measurement:
    low, high = result.counted
    estimate = result.n if result.n and result.n_stable and result.label != Label.PREDICTED else math.nan
    tail_assumption = TAIL_ASSUMPTION if result.label == Label.UNREACHABLE and result.bias_error else None
    evidence = Evidence(EvidenceKind.INTERVAL)
    measured = Measurement(evidence, low=low, estimate=estimate, high=high or math.inf, result=result)
    return measured.with_assumptions(tail_assumption, result.target.assumption if result.target else None)


def _decide_sample_size_bound(cache: MeasurementCache, claim: Claim, point: Point) -> Finding:
    """Evaluate the bound N on n* at `point`. An upper bound applies to all n ≥ ⌈N⌉, a lower bound to all n < N."""
    assert point.case and point.bound
    case = point.case
    is_upper = claim.side == "upper"
    bound = Enclosure(*(max(1, mp.ceil(end)) for end in point.bound))
    measured, exact = _measure_sample_size(cache, case)
    result = measured.result
    exact_verdict = None if exact is None else _compare_with_bound(_measure_exact_n(exact), bound, is_upper)

    def iterate_tests() -> Iterator[tuple[VerdictKind | None, EvidenceKind]]:
        if result and is_upper and result.label == Label.UNREACHABLE and bound.high < math.inf:
            yield VerdictKind.VIOLATED, EvidenceKind.BIAS
        yield _compare_with_bound(measured, bound, is_upper), measured.evidence.kind
        if result and bound.is_exact and exact_verdict is not VerdictKind.HOLDS:
            yield _run_test_at_worst_n(cache, case, bound, is_upper), EvidenceKind.SEQUENTIAL_TEST
        yield exact_verdict, EvidenceKind.EXACT_DISTRIBUTION

    for verdict, kind in iterate_tests():
        if verdict:
            return Finding(point, verdict, Evidence(kind), measured, exact, vacuous=not is_upper and bound.high == 1)
    return Finding(point, VerdictKind.UNDECIDED, _find_undecided_reason(claim, measured, point.bound), measured, exact)


def _run_test_at_worst_n(cache: MeasurementCache, case: Case, bound: Enclosure, is_upper: bool) -> VerdictKind | None:
    """Run a sequential test on independent draws, at the n whose measured failure rate most contradicts `bound`."""
    result = cache.search_sample_size(case)
    if (curve := result.curve) is None or result.counted.high is None:
        return None
    is_claimed = curve.n >= int(bound.value) if is_upper else curve.n < int(bound.value)
    if not is_claimed.any():
        return None
    failure_rates = curve.rate[is_claimed]
    n = int(curve.n[is_claimed][np.argmax(failure_rates) if is_upper else np.argmin(failure_rates)])
    max_draws = min(_SEQUENTIAL_DRAW_FACTOR * result.draws, result.settings["max_draws"])
    options = replace(RunOptions(**cache.search_options), max_draws=max_draws)
    context = cache.get_context(case)
    spec = AccuracySpec(**context.parameters)
    passed = decide_sample_size(context.problem, context.estimator, n, spec, options, result)
    if passed is None or not (is_upper or passed):  # one failing n does not show that all smaller ones fail
        return None
    return VerdictKind.HOLDS if passed == is_upper else VerdictKind.VIOLATED
