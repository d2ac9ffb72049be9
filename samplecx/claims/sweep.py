"""A sweep of a quantity over one or two settings, with its fitted exponents and overlaid claims."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import replace
from pathlib import Path
from typing import Any

import numpy as np

from samplecx import validation
from samplecx.api.identity import combine_keys
from samplecx.api.labels import Label
from samplecx.api.pairs import sample_complexities
from samplecx.claims import rates, schema
from samplecx.claims.catalog import ClaimSource, select_claims
from samplecx.claims.decision import Finding, convert_to_measurement, measure_point
from samplecx.claims.evidence import VerdictKind
from samplecx.claims.formulas.parser import mp
from samplecx.claims.grid import Values, build_grid, list_values, parse_axis
from samplecx.claims.measurement_cache import Case, MeasurementCache
from samplecx.claims.points import build_axes, resolve_point
from samplecx.claims.quantities.context import Measurement
from samplecx.claims.schema import Claim, Part, prefix_errors
from samplecx.claims.sweep_result import Sweep
from samplecx.errors import InputError
from samplecx.estimators.base import Estimator
from samplecx.estimators.registry import NAMED_ESTIMATORS
from samplecx.runtime.executor import create_interruptible_executor

type Row = tuple[Values, Measurement]


def sweep(
    problem: object,
    estimator: str | Estimator | None = None,
    *,
    vary: Mapping[str, Any] | None = None,
    quantity: str = "n",
    claims: Sequence[ClaimSource] = (),
    against: str = "target",
    precision: float = 0.05,
    confidence: float = 0.95,
    seed: int = 0,
    threads: int | None = None,
    max_draws: int | None = None,
    budget: float | None = None,
    executor: object = None,
    checkpoint: str | Path | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    **settings: Any,
) -> Sweep:
    """Measure n*, or another `quantity` of a claim, at every combination of the values of one or two settings.

    `vary={"eps": [0.1, 0.05]}` specifies them, as does a keyword with a list value. Other keywords fix `eps` or
    `rel_eps`, `delta`, `n` or a setting. `problem` is a name, a problem or a function of settings. `claims` are plotted
    over the points, and rate claims are verified. The intervals have joint coverage probability `confidence`.
    `budget`, `executor` and `checkpoint` are those of `sample_complexity`; the searches divide the budget evenly.
    """
    lists = {k: x for k, x in settings.items() if isinstance(x, list | tuple | range | np.ndarray) and k != "theta"}
    varied = {name: list_values(parse_axis(name, x), for_rate=True) for name, x in {**(vary or {}), **lists}.items()}
    if not 1 <= len(varied) <= 2:
        raise InputError(f"vary must name one or two settings, got {list(varied)}")
    fixed = {name: x for name, x in settings.items() if name not in varied and x is not None}
    if isinstance(estimator, Estimator):
        fixed = {name: x for name, x in vars(estimator).items() if x is not None and name not in varied} | fixed
        estimator = estimator.name
    swept = schema.claim("sweep", problem=problem, estimator=estimator, quantity=quantity, against=against, upper="1")
    _validate_options(swept, varied | fixed, has_claims=bool(claims), is_long_run=bool(budget or executor))
    is_relative = "rel_eps" in varied | fixed
    options = {"relative": is_relative, "budget": budget, "executor": executor, "checkpoint": checkpoint}
    part = replace(swept.parts[0], over=_rename_key(varied, "rel_eps", "eps"))
    grid = build_grid(build_axes(swept, part, _rename_key(fixed, "rel_eps", "eps")))
    alpha = (1 - validation.validate_probability("confidence", confidence)) / len(grid)
    integer_seed = validation.validate_integer("seed", seed, minimum=0)
    with create_interruptible_executor(threads) as chunk_executor:
        cache = MeasurementCache(chunk_executor, alpha, integer_seed, max_draws, precision)
        points = [resolve_point(cache, swept, part, values) for values in grid]
        if invalid := next((point for point in points if point.case is None), None):
            raise InputError(f"at {invalid.values}: {invalid.inapplicable_reason or invalid.undecided_reason}")
        cases = [point.case for point in points if point.case]
        estimator = cache.get_context(cases[0]).experiment.name
        overlaid = _select_overlaid_claims(claims, swept, estimator) if claims else []
        rows = []
        for index, (values, point, case) in enumerate(zip(grid, points, cases, strict=True)):
            if progress:
                progress("sweep", index, len(points))
            if swept.quantity_definition.is_sample_size and case not in cache.results:
                _search_case_group(cache, case, cases, options)
            result = cache.results.get(case)
            rows.append((values, convert_to_measurement(result) if result else measure_point(cache, swept, point, 1)))
        overlays = {claim.id: _build_overlay(cache, claim, part, rows, varied) for claim in overlaid}
    if is_relative:
        rows = [(_rename_key(values, "eps", "rel_eps"), measured) for values, measured in rows]
    table = tuple({name: values[name] for name in varied} | _describe_row(measured) for values, measured in rows)
    exponents = {name: exponent for name in varied if (exponent := _fit_pooled_exponent(swept, rows, name, varied))}
    key = combine_keys([result.run_key for result in cache.results.values()], varied, fixed, overlaid)
    name = part.factory.name
    return Sweep(name, estimator, swept.quantity, tuple(varied), fixed, seed, table, exponents, overlays, key)


def _validate_options(swept: Claim, settings: Values, has_claims: bool, is_long_run: bool) -> None:
    if "rel-eps" in settings:
        raise validation.build_name_error("setting", "rel-eps", ["rel_eps"])
    for fraction in np.ravel(settings.get("rel_eps", [])).tolist():
        validation.validate_float("rel_eps", fraction, above=0)
    is_relative = "rel_eps" in settings
    if not swept.quantity_definition.is_sample_size and (is_relative or is_long_run):
        raise InputError(f"rel_eps, budget and executor require quantity='n', got quantity={swept.quantity!r}")
    if is_relative and (has_claims or "eps" in settings):
        raise InputError(f"rel_eps={settings['rel_eps']} conflicts with eps and with claims, whose bounds use eps")
    if "eps" in swept.quantity_definition.required and not (is_relative or "eps" in settings):
        raise InputError(f"quantity {swept.quantity!r} requires a tolerance; pass or vary eps or rel_eps")


def _rename_key(values: Values, old: str, new: str) -> Values:
    return {new if name == old else name: x for name, x in values.items()}


def _select_overlaid_claims(sources: Sequence[ClaimSource], swept: Claim, estimator: str) -> list[Claim]:
    claims = [
        claim
        for claim in select_claims(sources)
        if (claim.quantity, claim.against) == (swept.quantity, swept.against)
        and any(str(part.estimator or estimator).lower() == estimator for part in claim.parts)
    ]
    if not claims:
        required = f"{estimator=}, quantity={swept.quantity!r}, against={swept.against!r}"
        raise InputError(f"claims has no bound for {required}")
    return claims


def _search_case_group(cache: MeasurementCache, case: Case, all_cases: list[Case], options: dict[str, Any]) -> None:
    """Search in one pass for n* at `case` and at the cases that differ only in eps and delta, and cache the results."""
    groups = defaultdict(list)
    for each in all_cases:
        groups[each.settings].append(each)
    if options["budget"] is not None:
        options = options | {"budget": validation.validate_float("budget", options["budget"], above=0) / len(groups)}
    pairs = [(dict(each.parameters)["eps"], dict(each.parameters)["delta"]) for each in groups[case.settings]]
    context = cache.get_context(case)
    results = sample_complexities(context.problem, context.estimator, pairs, **options, **cache.search_options)
    if any(result.interrupted for result in results):
        raise KeyboardInterrupt
    cache.results |= zip(groups[case.settings], results, strict=True)


def _describe_row(measured: Measurement) -> dict[str, Any]:
    row = {"estimate": float(measured.estimate), "low": float(measured.low), "high": float(measured.bounds[1])}
    if (result := measured.result) is None:
        return row | {"label": measured.evidence.message}
    label = result.label
    if result.counted.high is None and result.predicted and result.predicted_interval and label != Label.UNREACHABLE:
        low, high = result.predicted_interval
        row = {"estimate": float(math.ceil(result.predicted)), "low": float(low), "high": float(high or math.inf)}
        label = Label.PREDICTED
    tunable = dict.fromkeys(estimator.tuned_parameter for estimator in NAMED_ESTIMATORS.values())
    tuned = {f"tuned_{name}": result.settings[name] for name in tunable if name and name in result.settings}
    return row | {"label": label, "exact": result.exact, "rollouts": result.rollouts, **tuned}


def _group_slices[T](items: Iterable[tuple[Values, T]], name: str, varied: Collection[str]) -> list[list[T]]:
    """Group the `items` whose value of `name` is positive by their values of the other `varied` settings."""
    slices = defaultdict(list)
    for values, item in items:
        if isinstance(values[name], int | float) and values[name] > 0:
            slices[tuple(values[other] for other in varied if other != name)].append(item)
    return list(slices.values())


def _fit_pooled_exponent(swept: Claim, rows: list[Row], name: str, varied: Collection[str]) -> rates.Exponent | None:
    """Return the exponent in `name`, pooled over the values of the other setting, or None if no slope is defined."""
    slices = _group_slices(((row[0], row) for row in rows if rates.is_usable_for_fit(row[1], swept)), name, varied)
    logs = [[math.log(values[name]) for values, _ in line] for line in slices]
    centered = np.array([x - np.mean(line) for line in logs for x in line])
    measurements = [measured for line in slices for _, measured in line]
    return rates.fit_exponent(centered / (centered @ centered), measurements) if centered.any() else None


def _build_overlay(
    cache: MeasurementCache, claim: Claim, part: Part, rows: list[Row], varied: Collection[str]
) -> dict[str, Any]:
    """Return the log10 of the bound of `claim` at each of `rows` and, for a rate, the verdicts on its exponents."""
    with prefix_errors(claim.source_location):
        points = [resolve_point(cache, claim, part, values) for values, _ in rows]
    bounds = [point.bound.value if point.bound and not point.computed_settings else 0 for point in points]
    texts = []
    if all(point.inapplicable_reason for point in points):
        texts.append(f"not applicable: {points[0].inapplicable_reason}")
    elif claim.rate:
        findings = [Finding(p, VerdictKind.FITTED, x.evidence, x) for p, (_, x) in zip(points, rows, strict=True)]
        for name in varied:
            limit = rates.get_variable_limit(claim, part, name)
            usable = ((x.point.values, x) for x in findings if x.point.case and x.point.values[name] != limit)
            if slices := _group_slices(usable, name, varied):
                longest = max(slices, key=lambda line: sum(rates.is_usable_for_fit(x.measured, claim) for x in line))
                rate = rates.evaluate_rate(claim, name, sorted(longest, key=lambda x: x.point.values[name]))
                texts.append(f"{rate.verdict}; {rate}")
    logs = [float(mp.log10(bound)) if bound > 0 else math.nan for bound in bounds]
    return {"side": claim.side, "rate": claim.rate, "log10_bound": logs, "rates": texts}
