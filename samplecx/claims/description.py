"""Descriptions of claims and findings, as text and as JSON values."""

from typing import Any

from samplecx.api.labels import Label
from samplecx.claims.decision import Finding
from samplecx.claims.evidence import EvidenceKind
from samplecx.claims.formulas.parser import Number, mp
from samplecx.claims.formulas.typeset import typeset_formula
from samplecx.claims.points import Point
from samplecx.claims.rates import Rate
from samplecx.claims.schema import Claim
from samplecx.formatting import format_interval, format_settings


def format_number(number: Number, digits: int = 4) -> str:
    """Format `number`, which may be an mpmath number beyond the range of float64, to `digits` significant digits."""
    fits_float = not number or 1e-300 < abs(number) < 1e300
    return f"{float(number):.{digits}g}" if fits_float else mp.nstr(mp.mpf(number), digits)


def format_quantity(claim: Claim) -> str:
    return claim.quantity_definition.label + (" about its own mean" if claim.against == "mean" else "")


def describe_claim(claim: Claim, dialect: str | None = None) -> dict[str, Any]:
    """Return the fields of `claim` as JSON values, with its formulas typeset in `dialect` or else as source text."""

    def format_formula(text: str) -> str:
        return typeset_formula(text, dialect) if dialect else text

    return {
        "formula": format_formula(claim.bound.text),
        "of": claim.of and format_formula(claim.of.text),
        "let": [[format_formula(name), format_formula(formula.text)] for name, formula in claim.let.items()],
        "assume": [format_formula(condition.text) for condition in claim.assume],
        "subject": format_quantity(claim),
        "problem": ", ".join(dict.fromkeys(part.factory.name for part in claim.parts)),
        "estimator": ", ".join(dict.fromkeys(part.estimator for part in claim.parts if part.estimator)),
        **{key: getattr(claim, key) for key in ("side", "relation", "quantity", "rate", "source", "status", "reading")},
    }


def describe_constants(point: Point) -> dict[str, dict[str, float | str]]:
    return {name: {"value": constant.estimate, "kind": constant.kind} for name, constant in point.constants.items()}


def describe_finding(finding: Finding) -> dict[str, Any]:
    point, result, measured = finding.point, finding.result, finding.measured
    bound = point.bound.value if point.bound else None
    settings = result.settings if result else dict(point.case.settings if point.case else ())
    return {
        "problem": point.part.factory.name,
        "estimator": point.scope and point.scope.constants.context.estimator,
        "settings": dict(point.values),
        "verdict": finding.verdict.value,
        "ground": finding.evidence.message,
        **{key: getattr(finding, key) for key in ("vacuous", "searched", "exact")},
        "bound": None if bound is None else float(bound),
        "log10_bound": float(mp.log10(bound)) if bound is not None and bound > 0 else None,
        "measured": measured and float(measured.estimate),
        "low": measured and float(measured.low),
        "high": measured and float(measured.bounds[1]),
        **{key: result and getattr(result, key) for key in ("n", "n_stable", "label")},
        "interval": result.counted if result else measured and measured.bounds,
        "step": settings.get("step"),
        "constants": describe_constants(point),
    }


def describe_rate(rate: Rate) -> dict[str, Any]:
    return {
        "variable": rate.name,
        "problem": rate.findings[0].point.part.factory.name,
        "verdict": rate.verdict.value,
        "claimed": rate.claimed,
        "fitted": rate.fitted and rate.fitted.value,
        "interval": rate.fitted and [rate.fitted.low, rate.fitted.high],
        "text": str(rate),
    }


def _format_measurement(claim: Claim, finding: Finding) -> str:
    if claim.quantity_definition.is_sample_size and finding.evidence.kind is EvidenceKind.EXACT_DISTRIBUTION:
        return f"the exact law gives n* = {finding.exact:,}"
    if result := finding.result:
        is_unreachable = result.label == Label.UNREACHABLE
        text = "no large n suffices" if is_unreachable else f"n* is {format_interval(*result.counted)}"
        text += f" at step {result.settings['step']:g}" if "step" in result.settings else ""
        is_sequential = finding.evidence.kind is EvidenceKind.SEQUENTIAL_TEST
        return f"{text}, and a sequential test refutes the bound" if is_sequential else text
    measured = finding.measured
    assert measured
    end = f"at least {measured.low:.6g}" if claim.side == "upper" else f"at most {measured.high:.6g}"
    value = f"{measured.estimate:.6g}" + ("" if measured.is_exact else f" ({end})")
    name = f"{claim.quantity_definition.label} of {claim.of.text}" if claim.of else format_quantity(claim)
    article = "" if claim.quantity_definition.is_probability else "the "
    return f"{article}{name} is {value}, by {measured.evidence.kind.article}{measured.evidence.message}"


def format_violation(claim: Claim, finding: Finding) -> str:
    point = finding.point
    assert point.bound
    location = f"on {point.part.factory.name}" + (f" at {format_settings(point.values)}" if point.values else "")
    bound = format_number(point.bound.value, 4 if claim.quantity_definition.is_sample_size else 6)
    return f"{location} the {claim.side} bound is {bound}, but {_format_measurement(claim, finding)}"
