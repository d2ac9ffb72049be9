"""The constants and flags that a formula reads from its problem."""

import math

import numpy as np
import pytest
from support.claims import create_pendulum, verify_claim

import samplecx as sx


def test_verdict_with_a_sampled_constant_is_decided_only_if_valid_over_its_entire_range():
    def verify_bound(**bound):
        return verify_claim(problem=create_pendulum(), over={"eps": 0.02}, **bound)

    verdict = verify_bound(upper="1e6 * L_f")
    [point] = verdict.to_dict()["points"]
    assert (verdict.verdict, point["constants"]["L_f"]["kind"]) == ("holds", "sampled estimate")
    assert 1.04 < point["constants"]["L_f"]["value"] < np.linalg.norm([[1, 0.05, 0], [0.05, 1, 0.05]], 2)
    assert verify_bound(upper="L_f").verdict == "undecided"
    assert verify_bound(lower="1e6 * L_f").verdict == "violated"
    assert verify_bound(upper="T * dS * dA * dTheta * sigma / 2").verdict == "violated"
    assert verify_bound(upper="variance / (delta * eps^2)").verdict == "holds"


def test_lipschitz_constant_of_linear_step_is_exact():
    [point] = verify_claim(problem="linear", quantity="bias", upper="L_f").to_dict()["points"]
    assert point["constants"]["L_f"] == {"value": pytest.approx(math.hypot(0.9, 1)), "kind": "exact"}


@pytest.mark.parametrize("source", ["noise", "start_noise", "observation_noise"])
@pytest.mark.parametrize(
    ("noise", "flag", "expected"),
    [
        (sx.Noise(1.0, law="student-t", df=9), "sub_gaussian", "not applicable"),
        (sx.Noise(0.0, law="student-t", df=9), "sub_gaussian", "violated"),
        (1.0, "sub_gaussian and smooth and linear and deterministic == 0", "violated"),
        (1.0, "deterministic", "not applicable"),
    ],
)
def test_assumption_flags_account_for_every_noise_source(source, noise, flag, expected):
    noises = {"noise": 0} | {source: noise}
    problem = sx.ControlProblem(
        lambda s, a: a, lambda s, a: s[0], sx.LinearPolicy([[0.5]]), s0=[1], horizon=3, **noises
    )
    assert verify_claim(problem=problem, quantity="largest", of="1", upper="0", assume=flag).verdict == expected


def test_assumption_flags_account_for_pg_noise_and_black_box_simulators():
    keys = {"quantity": "largest", "of": "1", "upper": "0"}
    noiseless = create_pendulum().with_settings(noise=0)
    assert verify_claim(problem=noiseless, estimator="pg", assume="deterministic", **keys).verdict == "not applicable"
    assert (
        verify_claim(problem=noiseless.with_settings(black_box=True), assume="sub_gaussian", **keys).verdict
        == "undecided"
    )
