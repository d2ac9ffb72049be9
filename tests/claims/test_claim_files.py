"""Claim files: their parsing, their validation and their verdicts."""

import json
import math
import shlex

import pytest

import samplecx as sx
from samplecx.errors import InputError

CLAIM_TEMPLATE = """
[[claim]]
id = "mine"
problem = "bastani-mb"
{bound}

[claim.over]
eps = 0.1
beta = 1.2
T = 6
sigma = 0.1
"""  # n* is 184


def verify_file(tmp_path, text, **options):
    (tmp_path / "claims.toml").write_text(text)
    return sx.verify(tmp_path / "claims.toml", **options)["mine"]


def test_fd_upper_bound_uses_step_from_its_formula():
    verdicts = sx.verify(claim="bastani.thm-4.10.upper", settings={"eps": 0.1, "beta": 1, "T": 5, "d": 1})
    [point] = verdicts.points().itertuples()
    assert point.step == pytest.approx(0.1 / (88 * 5**5 * 5**0.5))
    assert math.log10(point.bound / point.exact) == pytest.approx(11.4, abs=0.05)


@pytest.mark.parametrize("change", [{"problem": "linear"}, {"settings": {"beta": 0.9}}])
def test_lower_bounds_do_not_apply_to_other_systems_or_settings(change):
    verdicts = sx.verify([f"bastani.thm-{number}.lower" for number in ("4.6", "4.7", "4.10")], **change)
    assert list(verdicts.to_frame()["verdict"]) == ["not applicable"] * 7


@pytest.mark.parametrize(
    ("bound", "expected"),
    [
        ("upper = 150", "violated"),
        ("upper = 175", "violated"),
        ("upper = 184", "holds"),
        ('upper = "1e400"', "holds"),
        ("upper = -3", "violated"),
        ("lower = 184", "holds"),
        ("lower = 195", "violated"),
        ('lower = "1e400"', "violated"),
        ('lower = "log(1 - beta)"', "undecided"),
        ('lower = "log(1 - beta)"\nassume = "beta < 1"', "not applicable"),
    ],
)
def test_bound_on_n_returns_expected_verdict(tmp_path, bound, expected):
    verdict = verify_file(tmp_path, CLAIM_TEMPLATE.format(bound=bound), confidence=0.999)
    assert verdict.verdict == expected
    assert (verdict.witness is not None) == (expected == "violated")
    json.dumps(verdict.to_dict(), allow_nan=False)


@pytest.mark.integration
@pytest.mark.slow
def test_near_tight_bound_is_undecided_or_refuted_by_reproducible_test(tmp_path, cli):
    text = '[[claim]]\nid = "mine"\nproblem = "linear"\nupper = {}\nover = {{ eps = 0.2 }}'
    n = sx.sample_complexity(sx.load("linear"), eps=0.2, precision=0.01).n
    assert verify_file(tmp_path, text.format(n), confidence=0.999).verdict == "undecided"
    witness = verify_file(tmp_path, text.format(round(0.92 * n)), confidence=0.999).witness
    assert witness["ground"] == "sequential test"
    [replayed] = json.loads(cli(*shlex.split(witness["command"])[1:], "--json").stdout)["claims"]
    assert replayed["witness"]["interval"] == list(witness["interval"])


def test_upper_bound_is_violated_when_bias_exceeds_eps(tmp_path):
    text = (
        '[[claim]]\nid = "mine"\nproblem = "bastani-fd"\nupper = "1e30"\nover = { eps = 0.1 }\nlet = { step = "2*eps" }'
    )
    assert verify_file(tmp_path, text).witness["ground"] == "bias"


def test_file_with_bom_crlf_en_dash_and_quoted_range_is_accepted(tmp_path):
    text = CLAIM_TEMPLATE.format(bound='Upper = "2 * log(2/delta) * ((T - 2) * beta^(T - 3) * sigma / eps)^2"')
    text = text.replace("T = 6", 'T = { min = 4, max = "7" }').replace("T - 2", "T – 2")
    verdict = verify_file(tmp_path, "\ufeff" + text.replace("\n", "\r\n\r\n"))
    assert [finding.point.values["T"] for finding in verdict.findings] == [4, 5, 6, 7]
    assert (verdict.verdict, verdict.slack["least"]) == ("holds", pytest.approx(1.92, rel=0.15))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLAIM_TEMPLATE.format(bound='upper = "sigam"'),
            "claims.toml, claim 'mine': unknown variable 'sigam'; did you mean 'sigma'",
        ),
        (
            CLAIM_TEMPLATE.format(bound='uper = "1"'),
            "claims.toml: claim 'mine': unknown key 'uper'; did you mean 'upper'",
        ),
        (CLAIM_TEMPLATE.format(bound='upper = "1 +"'), "malformed formula"),
        (CLAIM_TEMPLATE.format(bound=""), "exactly one of upper and lower"),
        (CLAIM_TEMPLATE.format(bound="upper = 1") + "bta = 2", "did you mean 'beta'"),
        (CLAIM_TEMPLATE.format(bound="upper = 1") + "delta = [0.1, 2]", "delta must lie strictly"),
        (CLAIM_TEMPLATE.format(bound="upper = 1") + "step = 0.1", "step is a setting of the estimator fd"),
        (CLAIM_TEMPLATE.format(bound="upper = 1") + '[claim.let]\na = "b"\nb = "a"', "circular definition .*a -> b"),
        (CLAIM_TEMPLATE.format(bound="upper = 1") * 2, "used twice"),
        (CLAIM_TEMPLATE.format(bound="upper = 1\nin_catalog = true"), "unknown key 'in_catalog'"),
        (CLAIM_TEMPLATE.format(bound='upper = 1\nproblem_kind = "pomdp"'), "problem_kind: .*'mdp'"),
        (CLAIM_TEMPLATE.format(bound="upper = 1") + 'estimator = ["mb", "pg"]', "estimator must be one name"),
        (CLAIM_TEMPLATE.format(bound="upper = 1") + 'problem = "a\\u0000.py"', "null character"),
        ("[[claim]", "line 1"),
        ("", r"at least one \[\[claim\]\] table"),
        ("x = " + "[" * 5000, "nested too deeply"),
    ],
)
def test_invalid_claim_file_raises_input_error(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        verify_file(tmp_path, text)


def test_path_with_null_character_raises_input_error():
    with pytest.raises(InputError, match="null character"):
        sx.verify("a\0.toml")
