"""The verification of claims against simulation."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Any

from samplecx import validation
from samplecx.claims import grid
from samplecx.claims.catalog import ClaimSource, reject_unlisted_models, select_claims
from samplecx.claims.counterexamples import CounterexampleSearch, compute_required_violation
from samplecx.claims.decision import TESTS_PER_POINT, Finding, evaluate_claim_at_point
from samplecx.claims.description import describe_finding, describe_rate, format_violation
from samplecx.claims.evidence import EvidenceKind, VerdictKind
from samplecx.claims.measurement_cache import MeasurementCache
from samplecx.claims.points import build_axes, resolve_point, select_overrides, substitute_problem
from samplecx.claims.rates import evaluate_rate, get_variable_limit
from samplecx.claims.reproduce import format_claim_command, format_finding_command
from samplecx.claims.results import Counterexample, Verdict, Verdicts
from samplecx.claims.schema import Claim, Part, prefix_errors
from samplecx.errors import InputError
from samplecx.runtime.executor import create_interruptible_executor

_SEARCH_EVALUATIONS = 90
_THOROUGH_FACTOR = 8
_RATE_PRECISION = 0.1
_MAX_RANGE_GRID_POINTS = 64  # beyond this, only the counterexample search covers the ranges
_SUGGESTIONS_WITH_GRID, _SUGGESTIONS_WITHOUT_GRID = 3, 16


def verify(
    *sources: ClaimSource | Iterable[ClaimSource],
    claim: str | None = None,
    part: int | None = None,
    problem: object = None,
    settings: Mapping[str, Any] | None = None,
    models: Collection[str] = (),
    thorough: bool = False,
    confidence: float = 0.95,
    seed: int = 0,
    threads: int | None = None,
    max_draws: int | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Verdicts:
    """Verify claims from `claim()`, from TOML files, or from the catalog by id prefix (by default the whole catalog).

    `claim` selects one id, and `part` one of its tables under `over`. `problem` and `settings` override the claims.
    A claim file may run only the Python models in `models`. `thorough` screens more points. With probability
    `confidence` no simulated verdict is incorrect. `max_draws` is per point. `progress(id, done, total)` counts claims.
    """
    alpha = 1 - validation.validate_probability("confidence", confidence)
    seed = validation.validate_integer("seed", seed, minimum=0)
    claims = select_claims(*sources)
    if claim is not None:
        if claim not in (ids := [each.id for each in claims]):
            raise validation.build_name_error("claim", claim, ids)
        claims = [claims[ids.index(claim)]]
    if part is not None:
        part = validation.validate_integer("part", part, maximum=min(len(each.parts) for each in claims))
        claims = [each.with_parts([each.parts[part - 1]]) for each in claims]
    if problem is None:
        for each in claims:
            reject_unlisted_models(each, [models] if isinstance(models, str) else models)
    plans = _plan_claims(claims, problem, settings or {}, _THOROUGH_FACTOR if thorough else 1)
    test_count = TESTS_PER_POINT * max(sum(plan.point_count for parts in plans.values() for plan in parts), 1)
    verdicts = []
    with create_interruptible_executor(threads) as executor:
        cache = MeasurementCache(executor, _truncate_alpha(alpha / test_count), seed, max_draws)
        rate_cache = replace(cache, precision=_RATE_PRECISION, results={})
        for each in (each for each in plans if not each.in_catalog):  # report a misspelt name before any measurement
            with prefix_errors(each.source_location):
                for plan in plans[each]:
                    resolve_point(cache, each, plan.part, grid.select_first_point(plan.axes))
        for index, (each, parts) in enumerate(plans.items()):
            if progress:
                progress(each.id, index, len(plans))
            with prefix_errors(each.source_location):
                verdict = _verify_rate(rate_cache, each, parts) if each.rate else _verify_bound(cache, each, parts)
            overrides = {name: x for plan in parts for name, x in plan.overrides.items()}
            command = format_claim_command(cache, each, None, overrides, sum(x.point_count for x in parts), thorough)
            verdicts.append(replace(verdict, replay_command=command))
    return Verdicts(tuple(verdicts), confidence, seed)


def _truncate_alpha(alpha: float) -> float:
    """Round `alpha` down to one significant digit, which shortens the commands that reproduce a finding."""
    unit = 10.0 ** math.floor(math.log10(alpha) + 1e-9)
    return float(f"{math.floor(alpha / unit + 1e-6) * unit:.0e}")


@dataclass(frozen=True)
class _PartPlan:
    """The points at which one part of a claim is measured."""

    part: Part
    overrides: grid.Values
    axes: dict[str, grid.Axis]
    slices: dict[str, list[grid.Values]]  # for a rate, by varied name; for a bound, the grid under the key ""
    suggestion_count: int = 0  # the points that the counterexample search adds
    evaluation_count: int = 0  # the points that it screens

    @property
    def point_count(self) -> int:
        return sum(map(len, self.slices.values())) + self.suggestion_count


def _plan_part(claim: Claim, part: Part, settings: Mapping[str, Any], budget_factor: int) -> _PartPlan:
    overrides = select_overrides(claim, part, settings)
    axes = build_axes(claim, part, overrides)
    if claim.rate:
        slices = grid.build_rate_slices(axes, {name: get_variable_limit(claim, part, name) for name in axes})
        if not (slices or overrides or claim.in_catalog):
            raise InputError(f"rate = true requires a range or a list under [claim.over], got {part.over}")
        return _PartPlan(part, overrides, axes, slices)
    ranges = {name: axis for name, axis in axes.items() if isinstance(axis, grid.Range) and axis.low < axis.high}
    if ranges and grid.count_points(axes) > _MAX_RANGE_GRID_POINTS * budget_factor:
        points = grid.build_grid(axes | {name: [axis.interpolate_value(0.5)] for name, axis in ranges.items()})
        suggestion_count = _SUGGESTIONS_WITHOUT_GRID
    else:
        points = grid.build_grid(axes)
        is_exhaustive = all(x.is_integer and len(grid.list_values(x)) > x.high - x.low for x in ranges.values())
        suggestion_count = 0 if is_exhaustive and "theta" not in ranges else _SUGGESTIONS_WITH_GRID
    return _PartPlan(part, overrides, axes, {"": points}, suggestion_count, _SEARCH_EVALUATIONS * budget_factor)


def _plan_claims(
    claims: list[Claim], problem: object, settings: Mapping[str, Any], budget_factor: int
) -> dict[Claim, list[_PartPlan]]:
    """Return the plans for `claims`, on `problem` if not None. Reject any of `settings` that no claim uses."""
    plans = {}
    for claim in claims:
        with prefix_errors(claim.source_location):
            claim = claim if problem is None else substitute_problem(claim, problem)
            plans[claim] = [_plan_part(claim, part, settings, budget_factor) for part in claim.parts]
    if unused := set(settings).difference(*(plan.overrides for parts in plans.values() for plan in parts)):
        first = next(iter(plans))
        with prefix_errors(first.source_location):
            build_axes(first, first.parts[0], {min(unused): 1})  # for an unknown name, this suggests the nearest
        raise InputError(f"setting {min(unused)} does not apply to the estimators of the selected claims")
    return plans


def _verify_bound(cache: MeasurementCache, claim: Claim, plans: list[_PartPlan]) -> Verdict:
    all_findings, counterexamples = [], []
    for plan in plans:
        resolve = partial(resolve_point, cache, claim, plan.part)
        points = list(plan.slices[""])
        findings = [evaluate_claim_at_point(cache, claim, resolve(values)) for values in points]
        if plan.suggestion_count:
            search = CounterexampleSearch(cache, claim, plan.part, plan.axes)
            for values in search.suggest_points(plan.suggestion_count, plan.evaluation_count):
                if values not in points:
                    points.append(values)
                    findings.append(replace(evaluate_claim_at_point(cache, claim, resolve(values)), searched=True))
        if violations := [finding for finding in findings if finding.verdict is VerdictKind.VIOLATED]:
            worst = _select_counterexample(violations)
            command = format_finding_command(cache, claim, worst)
            text = format_violation(claim, worst)
            counterexamples.append(Counterexample(text, command, describe_finding(worst), worst))
        all_findings += findings
    return Verdict(claim, tuple(all_findings), tuple(counterexamples))


def _select_counterexample(violations: list[Finding]) -> Finding:
    """Return the simplest of the `violations` at the minimum n that reach `compute_required_violation`."""

    def compute_log_violation(finding: Finding) -> float:
        ratio = finding.bound_ratio
        return math.inf if not ratio or ratio < 0 else abs(math.log(min(max(ratio, 1e-300), 1e300)))

    def compute_complexity(finding: Finding) -> tuple[bool, int, int]:
        values = [x for item in finding.point.values.values() for x in (item if isinstance(item, tuple) else [item])]
        mantissas = (f"{x:g}".partition("e")[0] for x in values if not isinstance(x, str))
        digit_count = sum(len(text.strip("-0.").replace(".", "")) for text in mantissas)
        integer_sum = sum(abs(x) for x in values if isinstance(x, int))
        return finding.evidence.kind is EvidenceKind.SEQUENTIAL_TEST, digit_count, integer_sum

    min_n = min(finding.point.values.get("n", 0) for finding in violations)
    violations = [finding for finding in violations if finding.point.values.get("n", 0) == min_n]
    threshold = compute_required_violation(max(map(compute_log_violation, violations)))
    return min((x for x in violations if compute_log_violation(x) >= threshold), key=compute_complexity)


def _verify_rate(cache: MeasurementCache, claim: Claim, plans: list[_PartPlan]) -> Verdict:
    rates, counterexamples = [], []
    for plan in plans:
        for name, line in plan.slices.items():
            findings = [evaluate_claim_at_point(cache, claim, resolve_point(cache, claim, plan.part, x)) for x in line]
            rates.append(rate := evaluate_rate(claim, name, findings))
            if rate.verdict is VerdictKind.INCONSISTENT:
                command = format_claim_command(cache, claim, plan.part, plan.overrides, plan.point_count)
                text = f"on {plan.part.factory.name}, {rate}"
                counterexamples.append(Counterexample(text, command, describe_rate(rate)))
    all_findings = tuple(finding for rate in rates for finding in rate.findings)
    return Verdict(claim, all_findings, tuple(counterexamples), tuple(rates))
