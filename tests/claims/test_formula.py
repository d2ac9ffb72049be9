"""Parsing, evaluation, interval arithmetic and typesetting of formulas."""

import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samplecx.claims.formulas.interval_arithmetic import Enclosure, compute_enclosure, evaluate_condition
from samplecx.claims.formulas.parser import Condition, Formula, UndefinedValueError, mp
from samplecx.claims.formulas.typeset import typeset_formula
from samplecx.errors import InputError

VALUES = {"beta": 1.5, "gamma": 0.9, "lambda": 0.25, "E": 3, "S": 4, "N": 5, "Q": 6, "eps": 0.1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("beta * gamma * lambda * E * S * N * Q", 121.5),
        ("2 * S^2 + 1", 33),
        ("-S^2", -16),
        ("2^3^2", 512),
        ("S / 2 / 4 - N - 1", -5.5),
        ("log(e) + ln(E) + log2(8) + log10(1e3)", 7 + math.log(3)),
        ("min(N, Q, 7) * max(1, sqrt(S)) + abs(-1) + floor(2.5) + exp(0)", 14),
        ("ceil(1 / eps^2) + ceil(0.3 / 0.1)", 103),
        ("λ · π / ε", 2.5 * math.pi),
        ("1e400 / 1e399 + beta^3000 / beta^2999", 11.5),
    ],
)
def test_formula_evaluates_to_expected_value(text, expected):
    assert float(Formula.from_text(text).compute_value(VALUES)) == pytest.approx(expected, rel=1e-14)


def test_literal_beyond_float64_range_does_not_overflow():
    assert float(mp.log10(Formula.from_text("1e400").compute_value({}))) == 400


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2 * (eps", "never closed"),
        ("", "malformed formula"),
        ("eps.real", "is not allowed"),
        ("__import__('os')", "unknown function"),
        ("lgo(2)", "did you mean 'log'"),
        ("log(2, 3)", "cannot take 2 arguments"),
        ("[1][0]", "is not allowed"),
        ("'text'", "is not allowed"),
        ("True", "is not allowed"),
        ("eps < 1", "is not allowed"),
        ("eps # 2", "# is not allowed"),
        ("9^9^9^9", "is outside 1e±"),
        ("1e99999999999", "limited"),
        ("-" * 1500 + "1", "nested"),
        ("1+" * 5000 + "1", "characters at most"),
    ],
)
def test_malformed_formula_raises_input_error_with_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        Formula.from_text(text)


@pytest.mark.parametrize("text", ["log(-S)", "1 / (S - 4)", "sqrt(1 - S)", "Q^Q^Q^Q", "log(S - 4)"])
def test_formula_without_real_value_raises_undefined_value_error(text):
    with pytest.raises(UndefinedValueError):
        Formula.from_text(text).compute_value(VALUES)


def test_undefined_value_error_names_the_operands_and_variables():
    with pytest.raises(UndefinedValueError, match=r"log\(-1.0\), computed from N, S, is not a real number"):
        Formula.from_text("2 * log(S - N)").compute_value(VALUES)


def test_comparison_treats_rounding_error_as_equality():
    assert evaluate_hypothesis("0 < 3 * eps <= 0.3 and S != N")
    assert not evaluate_hypothesis("0 < 3 * eps < 0.3")


FORMULAS = st.recursive(
    st.sampled_from([*VALUES, "2", "7", "0.1", "1e-30", "2.5e400"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*/^"), inner)
        | st.builds("{}({})".format, st.sampled_from(["log", "sqrt", "abs", "-", "log2"]), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(FORMULAS)
def test_generated_formula_has_a_finite_value_or_raises_input_error(text):
    try:
        formula = Formula.from_text(text)
        value = formula.compute_value(VALUES)
    except InputError:
        return
    assert formula.variables == VALUES.keys() & set(re.findall(r"\w+", text))
    assert isinstance(value, mp.mpf) and mp.isfinite(value)


def evaluate_hypothesis(text, **ranges):
    variables = {name: Enclosure.from_exact(x) for name, x in VALUES.items()} | ranges
    return evaluate_condition(Condition.from_text(text), lambda formula: compute_enclosure(formula, variables))


def test_hypothesis_is_undecided_if_enclosure_contains_its_threshold():
    estimated = {"L": Enclosure(2, 2, math.inf)}
    expected = {"L >= 1": True, "L <= 1": False, "L <= 5": None, "L == 3": None}
    assert {text: evaluate_hypothesis(text, **estimated) for text in expected} == expected


@pytest.mark.parametrize(
    "text",
    ["x * y - x", "x^2 / (y + 4)", "abs(x)^y", "exp(-x * y)", "max(x, y)^3", "1 / x", "log(y + 3) * cos(x)", "2^x"],
)
@given(st.lists(st.floats(-2, 2).filter(lambda x: abs(x) > 1e-3), min_size=6, max_size=6))
def test_enclosure_contains_value_at_any_interior_point(text, numbers):
    (a, x, b), (c, y, d) = sorted(numbers[:3]), sorted(numbers[3:])
    enclosure = compute_enclosure(Formula.from_text(text), {"x": Enclosure(x, a, b), "y": Enclosure(y, c, d)})
    assert (
        enclosure.low - 1e-9 * (1 + abs(enclosure.low))
        <= enclosure.value
        <= enclosure.high + 1e-9 * (1 + abs(enclosure.high))
    )


def test_enclosure_of_unbounded_constant_preserves_finite_lower_bound():
    variables = {"L": Enclosure(2, 2, math.inf)}
    assert compute_enclosure(Formula.from_text("3 * L^2 * log(L)"), variables)[1:] == (
        pytest.approx(12 * math.log(2)),
        mp.inf,
    )
    assert compute_enclosure(Formula.from_text("exp(-1 / L)"), variables)[1:] == (pytest.approx(math.exp(-0.5)), 1)


def test_quantile_functions_match_reference_values():
    assert Formula.from_text("z(0.025)").compute_value({}) == pytest.approx(1.959963985)
    assert Formula.from_text("chi2_n(0.1, 0.05)").compute_value({}) == 768


def test_removing_logarithms_also_removes_quantiles_and_rounding():
    assert Formula.from_text("ceil(2 * log(x) * z(1 / x) / x^2)").remove_logarithms().compute_value({"x": 4}) == 0.125


def test_typesetting_preserves_precedence_and_escapes_markup():
    text = "-(a - (b + eps))^2 / (2 * G_g) * sqrt(lambda) - a / b / 3"
    assert typeset_formula(text, "text") == "(−(a − (b + ε))²) / (2 · G_g) · √(λ) − a / b / 3"
    assert typeset_formula("(a / b)^-x_1", "latex").replace(" ", "") == r"{\left(\frac{a}{b}\right)}^{-x_{1}}"
    assert "<mo>&lt;</mo>" in typeset_formula("a < b", "mathml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("α * η / ε^2", r"\frac{\alpha\,\eta}{{\varepsilon}^{2}}"),
        ("Δε + Δt + μ_min + σ_ξ", r"\Delta\varepsilon+\Delta\mathrm{t}+\mu_{\mathrm{min}}+\sigma_{\xi}"),
        ("误差 + шаг_1 + x_ж + ώρεσ", r"\textrm{误差}+\textrm{шаг\_1}+x_{\textrm{ж}}+\textrm{ώρεσ}"),
    ],
)
def test_latex_output_preserves_non_latin_names(text, expected):
    assert typeset_formula(text, "latex").replace(" ", "") == expected
