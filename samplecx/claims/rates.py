"""Exponents fitted to measurements, and their comparison with the exponents of a rate claim."""

import contextlib
import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samplecx.claims.decision import Finding
from samplecx.claims.evidence import VerdictKind
from samplecx.claims.formulas.parser import Formula, Number, UndefinedValueError, mp
from samplecx.claims.grid import Approach, Values
from samplecx.claims.points import Point
from samplecx.claims.quantities.context import Measurement
from samplecx.claims.quantities.registry import PARAMETER_DEFAULTS
from samplecx.claims.schema import Claim, Part
from samplecx.claims.scope import Scope

MIN_FITTED_N = 10  # below it, rounding up dominates n*
_DEFAULT_LIMITS = {"eps": 0.0, "delta": 0.0, "step": 0.0, "gamma": 1.0, "discount": 1.0}  # for others it is infinity
_MAX_GAP, _MAX_GAP_BOUND = 0.2, 0.5  # for a consistent exponent: on the gap's estimate, and on its upper bound
_PERSISTENT_GAP_RATIO = 0.75  # a gap is transient if it shrinks to less than this fraction toward the limit
_PROBE_RATIO = 1e9


@dataclass(frozen=True, kw_only=True)
class Exponent:
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:z.2f} in [{self.low:.2f}, {self.high:.2f}]"


def is_usable_for_fit(measured: Measurement | None, claim: Claim) -> bool:
    minimum = MIN_FITTED_N if claim.quantity_definition.is_sample_size else 0
    return measured is not None and 0 < measured.low <= measured.high < math.inf and measured.estimate >= minimum


def fit_exponent(weights: np.ndarray, measurements: Sequence[Measurement]) -> Exponent:
    """Return `weights @ log(measurements)` with its range over their intervals, which has their joint coverage."""
    lows, estimates, highs = np.log([[float(x.low), float(x.estimate), float(x.high)] for x in measurements]).T
    low, high = (float(weights @ np.where(weights > 0, a, b)) for a, b in ((lows, highs), (highs, lows)))
    return Exponent(value=float(weights @ estimates), low=low, high=high)


@dataclass(frozen=True)
class Rate:
    """The verdict on the exponent in the setting `name`, fitted on the 50% of the points nearest to the limit."""

    name: str
    findings: tuple[Finding, ...]
    verdict: VerdictKind
    reason: str = ""
    claimed: float | None = None
    fitted: Exponent | None = None
    limit: float = math.inf  # if it is finite, exponents are in the distance from it

    def __str__(self) -> str:
        if self.fitted is None or self.claimed is None:
            return f"{self.name}: {self.reason}"
        variable = self.name if self.limit in (0, math.inf) else f"|{self.name} - {self.limit:g}|".replace("- -", "+ ")
        return f"the exponent in {variable} is {self.fitted}, against {round(self.claimed, 2):zg} claimed{self.reason}"


class _Gap(NamedTuple):
    """The difference between a fitted exponent and the bound that the claim sets on it."""

    estimate: float
    low: float
    high: float
    claimed: float
    fitted: Exponent


def get_variable_limit(claim: Claim, part: Part, name: str) -> float:
    limits = {part.factory.resolve_alias(key): limit for key, limit in claim.toward.items()}
    return limits.get(part.factory.resolve_alias(name), _DEFAULT_LIMITS.get(name, math.inf))


def _evaluate_formula(claim: Claim, formula: Formula, point: Point, **overrides: object) -> Number:
    assert point.scope and point.case
    values = {**PARAMETER_DEFAULTS, **point.values, **dict(point.case.parameters), **overrides}
    return Scope(claim, values, point.scope.constants).enclose_formula(formula).value


def _compute_log_bound(claim: Claim, point: Point, **overrides: object) -> float:
    if (value := _evaluate_formula(claim, claim.bound, point, **overrides)) <= 0:
        raise UndefinedValueError(f"an exponent requires a positive bound, got {mp.nstr(value, 4)}")
    return float(mp.log(value))


def _list_limit_probes(claim: Claim, name: str, point: Point, approach: Approach) -> list[Values]:
    """Return three values of `name` and its aliases, each `_PROBE_RATIO` times closer to `approach.limit`."""
    limit = 0 if approach.limit == math.inf else mp.mpf(repr(approach.limit))
    offset = mp.mpf(repr(point.values[name])) - limit
    resolve_alias = point.part.factory.resolve_alias
    names = {name} | {x for x in claim.variables if resolve_alias(x) == resolve_alias(name)}
    return [
        dict.fromkeys(names, limit + offset * mp.mpf(_PROBE_RATIO) ** (approach.direction_sign * k)) for k in (1, 2, 3)
    ]


def _remove_logarithms(claim: Claim, point: Point, probes: list[Values]) -> Claim:
    """Return `claim` with 1 for each logarithmic factor, except one that vanishes at the limit like a power."""

    def is_decaying_as_power(logarithm: Formula) -> bool:
        with contextlib.suppress(UndefinedValueError):
            near, far = (abs(_evaluate_formula(claim, logarithm, point, **probe)) for probe in probes[:2])
            return bool(far < near / 10)
        return False

    lets = {name: formula.remove_logarithms(is_decaying_as_power) for name, formula in claim.let.items()}
    return claim.model_copy(update={"let": lets, claim.side: claim.bound.remove_logarithms(is_decaying_as_power)})


def _compute_limit_exponents(claim: Claim, points: list[Point], probes: list[Values], direction: int) -> list[float]:
    """Return the exponent of the dominant term of `claim` at `probes`, unless it is non-power or a constant varies."""
    first = points[0].constants
    constants = (item for point in points for item in point.constants.items())
    varying = {key: x for key, x in constants if not math.isclose(x.estimate, first.get(key, x).estimate)}
    if unbounded := [key for key, constant in varying.items() if constant.high == math.inf]:
        raise UndefinedValueError(f"constant {min(unbounded)} is a sampled estimate, so its exponent is unknown")
    if not varying:
        with contextlib.suppress(UndefinedValueError):
            log_bounds = [_compute_log_bound(claim, points[-1], **probe) for probe in probes]
            near, far = np.diff(log_bounds) / (direction * math.log(_PROBE_RATIO))
            return [float(far)] if abs(near - far) < 0.01 else []
    return []


def evaluate_rate(claim: Claim, name: str, findings: Sequence[Finding]) -> Rate:
    """Compare the exponent in `name` that is fitted to `findings` with the exponent of `claim`.

    The verdict is inconsistent only if the gap exceeds `_compute_allowed_gap` and does not decrease toward the limit.
    """
    limit = get_variable_limit(claim, findings[0].point.part, name)
    approach = Approach.from_values(name, limit, [finding.point.values[name] for finding in findings])
    rate = Rate(name, tuple(findings), VerdictKind.UNDECIDED, limit=limit)
    if all(finding.verdict is VerdictKind.NOT_APPLICABLE for finding in findings):
        return replace(rate, verdict=VerdictKind.NOT_APPLICABLE, reason=findings[0].evidence.message)
    usable = [finding for finding in findings if is_usable_for_fit(finding.measured, claim)]
    usable.sort(key=lambda finding: approach.direction_sign * approach.to_coordinate(finding.point.values[name]))
    if len(usable) < 3:
        minimum = f" and n* of {MIN_FITTED_N} or more" if claim.quantity_definition.is_sample_size else ""
        return replace(rate, reason=f"a fit requires 3 points with closed intervals{minimum}, found {len(usable)}")
    points = [finding.point for finding in usable]
    probes = _list_limit_probes(claim, name, points[-1], approach)
    power_claim = _remove_logarithms(claim, points[-1], probes)
    try:
        limit_exponents = _compute_limit_exponents(power_claim, points, probes, approach.direction_sign)
        power_logs, full_logs = (np.array([_compute_log_bound(c, p) for p in points]) for c in (power_claim, claim))
    except UndefinedValueError as error:
        return replace(rate, reason=str(error))

    def compute_gap(indices: slice, log_bounds: np.ndarray) -> _Gap:
        logs = np.log([[approach.to_coordinate(point.values[name])] for point in points[indices]])
        [weights] = np.linalg.pinv(logs - logs.mean(axis=0))  # those of the least-squares slope
        fitted = fit_exponent(weights, [finding.measured for finding in usable[indices] if finding.measured])
        outward_sign = approach.direction_sign * (1 if claim.side == "upper" else -1)
        gaps = []
        for claimed in (float(weights @ log_bounds[indices]), *limit_exponents):
            sign = (np.sign(fitted.value - claimed) or 1) if claim.tight else outward_sign
            ends = [sign * (exponent - claimed) for exponent in (fitted.value, fitted.low, fitted.high)]
            gaps.append(_Gap(ends[0], min(ends), max(ends), claimed, fitted))
        return min(gaps, key=lambda gap: gap.estimate)  # the terms' coefficients are free, so either term may dominate

    half = len(usable) // 2 + 1
    gap = compute_gap(slice(-half, None), power_logs)
    rate = replace(rate, claimed=gap.claimed, fitted=gap.fitted)
    if gap.estimate <= _MAX_GAP and gap.high <= _MAX_GAP_BOUND:
        return replace(rate, verdict=VerdictKind.CONSISTENT)
    is_large = gap.low > _compute_allowed_gap(claim, name, approach, usable[-1], gap)
    is_persistent = gap.estimate >= _PERSISTENT_GAP_RATIO * compute_gap(slice(half), power_logs).estimate
    if is_large and is_persistent and compute_gap(slice(-half, None), full_logs).low > _MAX_GAP:
        return replace(rate, verdict=VerdictKind.INCONSISTENT)
    return replace(rate, reason=", which logarithms, small values or noise may explain")


def _compute_allowed_gap(claim: Claim, name: str, approach: Approach, last: Finding, gap: _Gap) -> float:
    """Return the tolerance for `gap`: 0.1 plus the local exponent at `last` of log² x or of an integer offset of 3."""
    assert last.measured
    x = last.point.values[name]
    slope = min(abs(gap.claimed), abs(gap.fitted.value))
    if isinstance(x, int) and approach.limit == math.inf:
        return 0.1 + max(2 / math.log(max(x, 2)), 3 * slope / x)
    if (
        claim.quantity_definition.is_sample_size and name != "delta"
    ):  # x has units, so the logarithm of n* replaces its own
        return 0.1 + 2 * max(slope, 1) / math.log(max(last.measured.estimate, MIN_FITTED_N))
    return 0.1 + 2 / max(abs(math.log(approach.to_coordinate(x))), 1)
