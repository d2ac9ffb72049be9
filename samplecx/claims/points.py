"""Resolution of a claim at one point into a `Case` to measure and the value of the bound."""

import contextlib
import math
from collections.abc import Collection, Mapping
from copy import replace
from dataclasses import dataclass, field
from typing import Any

from samplecx import validation
from samplecx.claims.formulas.interval_arithmetic import Enclosure
from samplecx.claims.formulas.parser import Formula, UndefinedValueError, mp, round_if_near_integer
from samplecx.claims.grid import Axis, Values, parse_axis
from samplecx.claims.measurement_cache import Case, MeasurementCache
from samplecx.claims.problem_factory import create_factory
from samplecx.claims.quantities.constants import Constant
from samplecx.claims.quantities.context import ProblemKind, UnmeasurableError
from samplecx.claims.quantities.registry import PARAMETER_DEFAULTS
from samplecx.claims.schema import Claim, Part
from samplecx.claims.scope import Scope
from samplecx.errors import InputError
from samplecx.estimators.registry import ESTIMATOR_SETTINGS, NAMED_ESTIMATORS
from samplecx.stats.optimize import bisect_integer

MAX_N = 10**18
# Constants that describe the measured problem itself, so that a claim cannot assume another value for them.
_STRUCTURAL_CONSTANTS = ("T", "H", "horizon", "gamma", "sigma", "sigma_xi", "d", "dTheta", "dS", "dA", "S", "A")


@dataclass(frozen=True)
class Point:
    """A claim at one point. `case`, `bound` and `scope` are None if the claim is inapplicable or undefined there."""

    part: Part
    values: Values  # under the names that the claim uses
    case: Case | None = None
    bound: Enclosure | None = None
    scope: Scope | None = None
    computed_settings: tuple[str, ...] = ()  # the settings that the claim computes under `let`
    inapplicable_reason: str | None = None
    undecided_reason: str | None = None  # why the bound has no value here, or may not apply
    constants: Mapping[str, Constant] = field(default_factory=dict)


def _list_parameter_names(claim: Claim, setting_names: Collection[str]) -> list[str]:
    """Return the parameter names of `claim`'s quantity. If n is in `setting_names`, it is not the batch size."""
    quantity = claim.quantity_definition
    batch_size = ["n"] if quantity.takes_batch_size and "n" not in setting_names else []
    return [*quantity.required, *quantity.optional, *batch_size]


def _list_known_names(claim: Claim, part: Part) -> list[str]:
    settings = part.factory.list_settings()
    return [*_list_parameter_names(claim, settings), "eps", "delta", *settings, *claim.let, *claim.variables]


def select_overrides(claim: Claim, part: Part, overrides: Mapping[str, Any]) -> Values:
    """Return the `overrides` that apply to `claim`, or to the problem or the estimator of `part`."""
    estimator = NAMED_ESTIMATORS.get(str(part.estimator).lower())
    excluded = {name for name in ESTIMATOR_SETTINGS if estimator and name not in vars(estimator)} - part.over.keys()
    return {name: x for name, x in overrides.items() if name in _list_known_names(claim, part) and name not in excluded}


def build_axes(claim: Claim, part: Part, overrides: Mapping[str, Any]) -> dict[str, Axis]:
    """Return the validated axes of `part`, with `overrides` replacing its values under any alias."""
    resolve_alias = part.factory.resolve_alias
    overridden = set(map(resolve_alias, overrides))
    over = {name: x for name, x in part.over.items() if name in overrides or resolve_alias(name) not in overridden}
    over |= {name: [x] if name == "theta" else x for name, x in overrides.items()}
    if unknown := over.keys() - (known := _list_known_names(claim, part)):
        raise validation.build_name_error(f"setting of {part.factory.name}:", min(unknown), known)
    _reject_unused_names(claim, part)
    for name in claim.quantity_definition.required:
        if name not in over and name not in claim.let and name not in PARAMETER_DEFAULTS:
            raise InputError(f"{name} must be set under [claim.over] for the quantity {claim.quantity}")
    return {name: parse_axis(name, spec) for name, spec in over.items()}


def _reject_unused_names(claim: Claim, part: Part) -> None:
    """Raise `InputError` for a name under `over` or `toward` that affects neither the measurement nor a formula."""
    settings = part.factory.list_settings()
    used = {*_list_parameter_names(claim, settings), *settings, *claim.variables} - {
        *claim.quantity_definition.unused_settings
    }
    if unused := part.over.keys() - used:
        raise InputError(f"{min(unused)} under [claim.over] has no effect on the quantity {claim.quantity}; remove it")
    varied = [name for each in claim.parts for name in each.over]
    resolve_alias = part.factory.resolve_alias
    for name in claim.toward:
        if not claim.in_catalog and resolve_alias(name) not in map(resolve_alias, (*varied, *claim.variables)):
            raise validation.build_name_error("name under toward:", name, varied)


def _reject_unapplied_values(scope: Scope, part: Part, values: Values, settings: Values) -> None:
    """Raise `InputError` if one of `values` or `settings` differs from the value that the measurement uses."""
    context = scope.constants.context
    if not scope.claim.in_catalog:
        for name in (values.keys() - settings.keys()).intersection(_STRUCTURAL_CONSTANTS):
            with contextlib.suppress(UnmeasurableError):
                actual = scope.constants[name].estimate
                if not math.isclose(actual, validation.validate_float(name, values[name])):
                    raise InputError(
                        f"{name} = {values[name]} under [claim.over] cannot be applied: {context.problem.name} has "
                        f"{name} = {actual:g}, and no such setting; pass `problem` as a function of {name}"
                    )
    for name in sorted(settings.keys() & context.problem.estimator_settings.keys() - part.factory.parameter_names):
        estimator = context.experiment.estimator
        if not (estimator and hasattr(estimator, name) and replace(estimator, **{name: settings[name]}) == estimator):
            raise InputError(f"{name} = {settings[name]} cannot be applied to the estimator {context.experiment.name}")


def resolve_point(cache: MeasurementCache, claim: Claim, part: Part, values: Values) -> Point:
    """Return `claim` at `values`, with its hypotheses checked and its bound evaluated."""
    if claim.systems and part.factory.name not in claim.systems:
        reason = f"the {claim.side} bound is claimed only for {', '.join(claim.systems)}, not {part.factory.name}"
        return Point(part, values, inapplicable_reason=reason)
    try:
        return _evaluate_point(cache, claim, part, values)
    except UnmeasurableError as error:
        return Point(part, values, inapplicable_reason=str(error))
    except UndefinedValueError as error:
        return Point(part, values, undecided_reason=str(error))


def _evaluate_point(cache: MeasurementCache, claim: Claim, part: Part, values: Values) -> Point:
    all_settings = part.factory.list_settings()
    parameter_names = _list_parameter_names(claim, all_settings)
    setting_names = set(all_settings).difference(parameter_names)  # a user's model may have a parameter called n
    bindings: Values = {name: x for name, x in PARAMETER_DEFAULTS.items() if name not in claim.let} | values
    settings = {name: x for name, x in values.items() if name in setting_names}
    computable = setting_names.intersection(ESTIMATOR_SETTINGS) if claim.in_catalog else setting_names
    computed = tuple(name for name in claim.let if name in computable and name not in values)

    def create_scope() -> Scope:
        parameters = {"radius": bindings["radius"]} if "radius" in parameter_names and "radius" in bindings else {}
        return Scope(claim, bindings, cache.get_constants(_build_case(cache, claim, part, settings, parameters)))

    scope = create_scope()
    scope.validate_names(parameter_names)
    if reason := scope.check_hypotheses(skipped_name="n")[0]:  # first, since a formula may be undefined outside them
        return Point(part, values, inapplicable_reason=reason, constants=scope.used_constants)
    if claim.problem_kind not in (None, kind := ProblemKind.from_problem(scope.constants.context.problem)):
        raise UnmeasurableError(f"problem_kind is '{claim.problem_kind}', but {part.factory.name} is of kind '{kind}'")
    if computed:
        settings |= {name: _convert_to_builtin_number(scope[name].value) for name in computed}
        scope = create_scope()
    _reject_unapplied_values(scope, part, values, settings)
    if isinstance(bindings.get("n"), str):
        bindings["n"] = _evaluate_n_formula(scope, bindings)
        values = values | {"n": bindings["n"]}
        scope = create_scope()
    reason, undecided_reason = scope.check_hypotheses()
    if reason:
        return Point(part, values, inapplicable_reason=reason, constants=scope.used_constants)
    parameters = {
        x: _convert_to_builtin_number(scope[x].value) for x in parameter_names if x in bindings or x in claim.let
    }
    case = _build_case(cache, claim, part, settings, parameters)
    bound = Enclosure(*map(round_if_near_integer, scope.enclose_formula(claim.bound)))
    return Point(part, values, case, bound, scope, computed, None, undecided_reason, scope.used_constants)


def _build_case(cache: MeasurementCache, claim: Claim, part: Part, settings: Values, parameters: Values) -> Case:
    """Return the case for `settings` and `parameters`. A scalar theta is broadcast to all coordinates."""
    validated = tuple(sorted((name, _validate_parameter(name, x)) for name, x in parameters.items()))
    case = Case(part.factory, part.estimator, tuple(sorted((k, x) for k, x in settings.items() if k != "theta")))
    if (theta := settings.get("theta")) is not None:
        parameter_count = cache.get_context(case).problem.parameter_count
        if not isinstance(theta, tuple) and parameter_count > 1:
            theta = (theta,) * parameter_count
        case = replace(case, settings=(*case.settings, ("theta", theta)))
    return replace(case, parameters=validated, against=claim.against)


def _validate_parameter(name: str, value: object) -> float:
    if name in ("n", "points"):
        return validation.validate_integer(name, value, maximum=MAX_N)
    if name == "delta":
        return validation.validate_probability(name, value)
    return validation.validate_float(name, value, above=0)


def _evaluate_n_formula(scope: Scope, bindings: Values) -> int:
    """Evaluate the formula `bindings["n"]`, in which `least` is the minimum n that satisfies the hypotheses."""

    def satisfies_hypotheses(n: int) -> bool:
        return not any(Scope(scope.claim, bindings | {"n": n}, scope.constants).check_hypotheses())

    if not satisfies_hypotheses(MAX_N):
        raise UnmeasurableError(f"no n up to {MAX_N:.0e} satisfies the claim's hypotheses")
    min_n = bisect_integer(satisfies_hypotheses, 0, MAX_N)
    return int(mp.ceil(Formula.from_text(bindings["n"]).compute_value({"least": min_n})))


def _convert_to_builtin_number(number: object) -> int | float:
    value = round_if_near_integer(mp.mpf(repr(number) if isinstance(number, float) else number))
    return int(value) if mp.isint(value) and abs(value) <= MAX_N else float(value)


def substitute_problem(claim: Claim, problem: object) -> Claim:
    """Return `claim` restricted to its parts on `problem`, or else to its first part without catalog settings."""
    factory = create_factory(problem)
    if parts := tuple(part for part in claim.parts if part.factory == factory):
        return claim.with_parts(parts)
    first = claim.parts[0]
    dropped = set(first.factory.list_settings()).difference(ESTIMATOR_SETTINGS) if claim.in_catalog else set()
    over = {name: spec for name, spec in first.over.items() if name not in dropped}
    return claim.with_parts([replace(first, factory=factory, over=over)])
