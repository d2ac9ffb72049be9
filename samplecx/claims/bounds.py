"""Solving a claim's bound for n or eps, and comparing it with a measured n*. Solving simulates only the constants."""

from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Any

from samplecx import validation
from samplecx.api.results.complexity import Result
from samplecx.claims import decision, grid, problem_factory, schema
from samplecx.claims.catalog import ClaimSource, load_catalog, reject_unlisted_models, select_claims
from samplecx.claims.description import describe_constants, format_number
from samplecx.claims.evidence import VerdictKind
from samplecx.claims.formulas.parser import MATH_CONSTANTS, Number, mp
from samplecx.claims.measurement_cache import MeasurementCache
from samplecx.claims.points import MAX_N, Point, build_axes, resolve_point, substitute_problem
from samplecx.claims.quantities.constants import PROBLEM_CONSTANTS
from samplecx.claims.quantities.context import ProblemKind
from samplecx.claims.quantities.registry import PARAMETER_DEFAULTS
from samplecx.claims.schema import Claim, Part
from samplecx.errors import InputError
from samplecx.estimators.registry import ESTIMATOR_SETTINGS
from samplecx.formatting import convert_to_json_value
from samplecx.problems.base import Problem
from samplecx.runtime.executor import create_interruptible_executor
from samplecx.stats.optimize import bisect_integer, bisect_log_scale

_ALPHA = 0.005  # for each sequential test and each measured constant, in addition to the result's own
_EPS_CANDIDATES = [10.0**power for power in (*range(-100, -10, 10), *range(-10, 10), *range(10, 101, 10))]
_EPS_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Bound:
    """The solution of a claim's bound for the variable `name`, which is "n" or "eps"."""

    id: str
    side: str
    name: str
    solution: Number | None  # an int, a float or an mpmath number
    point: Point
    verdict: VerdictKind | None = None

    @property
    def value(self) -> float | None:
        """The solution as a float: None where the claim does not apply, and infinite beyond float64."""
        return None if self.solution is None else float(self.solution)

    @property
    def log10(self) -> float | None:
        return None if self.solution is None else float(mp.log10(self.solution))

    def __repr__(self) -> str:
        value, point = self.solution, self.point
        if value is None:
            reason = point.inapplicable_reason or point.undecided_reason or f"no {self.name} satisfies the bound"
            return f"{self.id}: not applicable: {reason}"
        number = f"{int(value):,}" if self.name == "n" and value < 1e12 else format_number(value, 6)
        text = f"{self.name} = {number} suffices" if self.side == "upper" else f"{self.name} must be at least {number}"
        text += "".join(f" at its own {name}" for name in point.computed_settings)
        text += f"; {self.verdict}" if self.verdict else ""
        inexact = {name: x for name, x in point.constants.items() if x.low != x.high}
        estimates = ", ".join(f"{name} = {format_number(x.estimate, 3)} ({x.kind})" for name, x in inexact.items())
        return f"{self.id}: {text}; with {estimates}" if inexact else f"{self.id}: {text}"

    def to_dict(self) -> dict[str, Any]:
        solution = {"id": self.id, "side": self.side, self.name: self.value, "log10": self.log10}
        details = {"settings": self.point.values, "constants": describe_constants(self.point), "text": repr(self)}
        return convert_to_json_value(solution | {"verdict": self.verdict and self.verdict.value} | details)


def _solve_claim(cache: MeasurementCache, claim: Claim, values: grid.Values, n: int | None, eps: float | None) -> Bound:
    """Solve `claim` for the minimum n at `eps`, or for the minimum eps at `n`. The other argument is None."""
    quantity = claim.quantity_definition
    bounds_error = claim.side == "upper" and (quantity.is_probability or quantity.is_error_quantile)
    if claim.rate or not (quantity.is_sample_size or bounds_error):
        kind = "a rate" if claim.rate else f"the {claim.side} bound on {claim.quantity}"
        raise InputError(f"{claim.source_location} cannot be solved for n or eps, because it is {kind}")

    def resolve_candidate_point(n: int | None, eps: float | None) -> Point:
        parameters = {name: x for name, x in (("n", n), ("eps", eps)) if name in quantity.required}
        return resolve_point(cache, claim, claim.parts[0], values | parameters)

    def is_within_threshold(n: int, eps: float | None) -> bool:
        threshold = n if quantity.is_sample_size else eps
        if quantity.is_probability:
            threshold = values.get("delta", PARAMETER_DEFAULTS["delta"])
        return (bound := resolve_candidate_point(n, eps).bound) is not None and bound.value <= threshold

    create_bound = partial(Bound, claim.id, claim.side, "n" if n is None else "eps")
    if n is None:
        if quantity.is_sample_size:
            point = resolve_candidate_point(None, eps)
            return create_bound(point.bound and max(1, mp.ceil(point.bound.value)), point)
        min_n = (
            bisect_integer(lambda x: is_within_threshold(x, eps), 0, MAX_N) if is_within_threshold(MAX_N, eps) else None
        )
        return create_bound(min_n, resolve_candidate_point(min_n or MAX_N, eps))
    if quantity.is_error_quantile:
        point = resolve_candidate_point(n, None)
        return create_bound(point.bound and point.bound.value, point)
    if (index := next((i for i, x in enumerate(_EPS_CANDIDATES) if is_within_threshold(n, x)), None)) is None:
        return create_bound(None, resolve_candidate_point(n, 1.0))
    low, high = _EPS_CANDIDATES[max(index - 1, 0)], _EPS_CANDIDATES[index]
    min_eps = bisect_log_scale(lambda x: is_within_threshold(n, x), low, high, _EPS_TOLERANCE)
    return create_bound(min_eps, resolve_candidate_point(n, min_eps))


def solve_bound(
    source: ClaimSource,
    *,
    eps: float | None = None,
    n: int | None = None,
    delta: float | None = None,
    problem: object = None,
    settings: Mapping[str, Any] | None = None,
    models: Sequence[str] = (),
) -> Bound:
    """Solve the claim `source` for n at `eps`, or for eps at `n`. Other values default to those of its first point."""
    if (eps is None) == (n is None):
        raise InputError(f"expected exactly one of eps and n, got eps={eps} and n={n}")
    matches = select_claims(source)
    if len(matches := [claim for claim in matches if claim.id.lower() == str(source).lower()] or matches) > 1:
        raise InputError(f"source {source} matches {len(matches)} claims; pass one id, such as {matches[0].id}")
    claim = matches[0] if problem is None else substitute_problem(matches[0], problem)
    if problem is None:
        reject_unlisted_models(claim, models)
    overrides = dict(settings or {})
    if delta is not None:
        overrides["delta"] = validation.validate_probability("delta", delta)
    n = None if n is None else validation.validate_integer("n", n, maximum=MAX_N)
    eps = None if eps is None else validation.validate_float("eps", eps, above=0)
    values = grid.select_first_point(build_axes(claim, claim.parts[0], overrides))
    with create_interruptible_executor(None) as executor:
        return _solve_claim(MeasurementCache(executor, _ALPHA, seed=0), claim, values, n, eps)


def _is_applicable_claim(claim: Claim, problem: Problem, result: Result) -> bool:
    """Return True if the catalog's `claim` is a bound for this kind of `problem` and the estimator of `result`."""
    is_for_problem = not claim.systems or problem.name in claim.systems
    is_for_kind = claim.problem_kind is ProblemKind.from_problem(problem)
    return is_for_problem and is_for_kind and claim.parts[0].estimator == result.estimator


def parse_inline_claims(problem: Problem, upper: Sequence[str], lower: Sequence[str]) -> list[Claim]:
    """Return a claim on n* for each formula in `upper` and `lower`. Reject a variable undefined for `problem`."""
    claims = [
        schema.claim(f"{side} {text}", **{side: text})
        for side, texts in (("upper", upper), ("lower", lower))
        for text in ([texts] if isinstance(texts, str) else texts)
    ]
    known = ["eps", "delta", *problem.settings, *ESTIMATOR_SETTINGS, *PROBLEM_CONSTANTS, *MATH_CONSTANTS]
    if unknown := {name for claim in claims for name in claim.variables}.difference(known):
        raise validation.build_name_error("variable", min(unknown), known)
    return claims


def bounds_beside(
    problem: Problem, result: Result, *, upper: Sequence[str] = (), lower: Sequence[str] = (), papers: bool = True
) -> list[Bound]:
    """Compare `result` with the formulas `upper` and `lower` and, if `papers`, the catalog's bounds for `problem`."""
    claims = parse_inline_claims(problem, upper, lower)
    if result.eps is None or "cosine" in result.settings:
        raise InputError(f"bounds require an eps result, got eps={result.eps}, cosine={result.settings.get('cosine')}")
    if papers:
        claims = [claim for claim in load_catalog() if _is_applicable_claim(claim, problem, result)] + claims
    settings = {name: result.settings[name] for name in ESTIMATOR_SETTINGS if result.settings.get(name) is not None}
    part = Part(problem_factory.create_factory(problem), problem.estimator and result.estimator, over={})
    bounds = []
    with create_interruptible_executor(None) as executor:
        cache = MeasurementCache(executor, _ALPHA, result.seed + 1, result.settings["max_draws"])
        for claim in (each.with_parts([part]) for each in claims):
            values = {"delta": result.delta} | {name: x for name, x in settings.items() if name not in claim.let}
            bound = _solve_claim(cache, claim, values, None, result.eps)
            bounds.append(replace(bound, verdict=_decide_bound_verdict(cache, claim, bound, result)))
    return bounds


def _decide_bound_verdict(cache: MeasurementCache, claim: Claim, bound: Bound, result: Result) -> VerdictKind | None:
    """Return the verdict of `result` on `bound`, or None if `claim` computes settings that `result` did not use."""
    point = bound.point
    if point.computed_settings:
        return None
    if bound.solution is None:
        return VerdictKind.NOT_APPLICABLE
    if claim.quantity_definition.is_probability:  # the n that a tail bound gives is an upper bound on n*
        is_exact = point.bound is not None and point.bound.is_exact
        claim = schema.claim(upper=str(bound.solution)).with_parts(claim.parts)
        point = resolve_point(cache, claim, point.part, {name: x for name, x in point.values.items() if name != "n"})
        assert point.bound
        point = point if is_exact else replace(point, bound=replace(point.bound, low=1))
    assert point.case
    cache.results[point.case] = result
    return decision.evaluate_claim_at_point(cache, claim, point).verdict
