"""The verdicts on the whole catalog, verified once and compared with independently derived values."""

import json
import math
import shlex

import pytest

import samplecx as sx
from samplecx.claims.results import Verdicts

pytestmark = pytest.mark.slow

FAILING_IDS = {
    *(
        f"bastani.{name}"
        for name in ("thm-3.1", "thm-4.7.positive", "thm-4.10.lower", "thm-4.10.lower.rate", "sec-1.fd")
    ),
    *(f"bastani.sec-{name}" for name in ("3.common-noise", "4.linear.bias", "4.linear.rate")),
    *(f"bastani.lem-{name}" for name in ("G.6", "G.7", "H.4", "H.7", "H.8")),
    *(f"liu.{name}" for name in ("thm-1", "thm-2", "thm-3", "thm-4", "lem-7b", "lem-9", "lem-10", "lem-10.centred")),
}
INCONCLUSIVE = {f"liu.thm-{k}.repaired": "undecided" for k in (1, 2, 3)} | {"liu.thm-4.tabular": "not applicable"}


@pytest.fixture(scope="module")
def verdicts() -> Verdicts:
    return sx.verify()


def select_points(verdicts, claim_id, **settings):
    points = verdicts[claim_id].to_dict()["points"]
    return [point for point in points if settings.items() <= point["settings"].items()]


def test_only_known_false_catalog_claims_fail_verification(verdicts):
    assert {verdict.id for verdict in verdicts.failures} == FAILING_IDS
    others = {v.id: v.verdict for v in verdicts if v.id not in FAILING_IDS and v.verdict not in ("holds", "consistent")}
    assert others == INCONCLUSIVE
    assert "not refuted" in verdicts["liu.thm-1.repaired"].format_summary()
    json.dumps(verdicts.to_dict(), allow_nan=False)


def test_every_interval_covers_exact_n(verdicts):
    simulated = verdicts.points().dropna(subset=["exact", "label"])
    assert len(simulated) > 200
    assert simulated["exact"].between(simulated["low"], simulated["high"]).all()


@pytest.mark.parametrize(
    ("claim_id", "part", "n", "bound", "measured"),
    [
        ("liu.thm-1", 0, 58_169, 1.35859, 3.48678),
        ("liu.thm-2", 0, 3_256_904, 1.00055, 1.23276),
        ("liu.thm-2", 1, 1_578_651_594, 1.00288, 1.959964 * 5e5 / math.sqrt(1_578_651_594)),
        ("liu.thm-3", 0, 4_699_846, 1.00162, 32.5661),
        ("liu.thm-4", 0, 10**10, 0.016517, 0.164333),
        ("liu.lem-7b", 0, None, 15.5934, 32.5661),
        ("liu.lem-9", 0, 100, 4.946e-11, 0.056888),
        ("liu.lem-10", 0, 10**7, 4.343e-12, 1),
        ("liu.lem-10.centred", 0, 100, 1.217e-4, 0.056888),
        ("bastani.lem-H.8", 0, 1, 2.9274e-8, 2.58028e-8),
        ("bastani.thm-3.1", 0, None, 0.02, 1 - math.exp(-1 / 8)),
        ("bastani.sec-4.linear.bias", 0, None, 0, 1e-4),
    ],
)
def test_counterexample_matches_derived_value(verdicts, claim_id, part, n, bound, measured):
    row = verdicts[claim_id].witnesses[part].row
    assert (row["settings"].get("n"), row["bound"]) == (n, pytest.approx(bound, rel=1e-4, abs=0))
    assert row["low"] * (1 - 1e-5) <= measured <= row["high"] * (1 + 1e-5)


def test_verdict_summary_reports_evidence_and_vacuous_points(verdicts):
    phrases = {"liu.thm-1": "exact bias", "liu.thm-4": "multinomial", "bastani.lem-H.8": "exact law"}
    phrases |= {"bastani.thm-4.7.lower": "vacuous at 18", "bastani.thm-4.10.lower.repaired": "tuned step only"}
    for claim_id, phrase in phrases.items():
        assert phrase in verdicts[claim_id].format_summary()
    assert {point["ground"] for point in select_points(verdicts, "bastani.thm-4.10.upper")} == {"exact law"}


def test_ladder_mdp_satisfies_theorem_4_with_slack(verdicts):
    [point] = select_points(verdicts, "liu.thm-4", n=36_270_671)
    assert (point["verdict"], point["bound"]) == ("holds", pytest.approx(2.00006, abs=1e-5))
    assert 18 / point["constants"]["zeta"]["value"] == pytest.approx(153.96007)
    assert point["low"] < 0.00129 < point["high"]


@pytest.mark.parametrize("claim_id", ["bastani.thm-4.10.lower", "bastani.sec-4.linear.rate", "liu.lem-9"])
@pytest.mark.integration
def test_replay_command_reproduces_counterexample_interval(verdicts, cli, claim_id):
    witness = verdicts[claim_id].to_dict()["witness"]
    replay = json.loads(cli(*shlex.split(witness["command"])[1:], "--json").stdout)
    assert (replay["claims"][0]["witness"] if "claims" in replay else replay)["interval"] == witness["interval"]


def test_unit_reward_claims_do_not_apply_to_other_problems():
    verdicts = sx.verify("liu.thm", "liu.lem-7", "liu.lem-8", problem="riverswim")
    assert {verdict.verdict for verdict in verdicts} == {"not applicable"}
    assert "reward_max <= 1" in verdicts["liu.lem-8"].format_summary()
    assert "an MDP" in sx.verify("liu.lem-8", problem="linear").claims[0].format_summary()
