"""Sweeps of a quantity over one or two settings."""

import pytest
from support.claims import create_pendulum

import samplecx as sx


def test_two_setting_sweep_fits_exponents_and_overlays_claims():
    sweep = sx.sweep("bastani-mb", eps=[0.05, 0.1, 0.2], sigma=[0.1, 0.2], precision=0.1, claims="bastani.thm-4.6")
    assert sweep.exponents["eps"].low < -2 < sweep.exponents["eps"].high
    assert sweep.exponents["sigma"].low < 2 < sweep.exponents["sigma"].high
    frame = sweep.to_frame()
    assert frame["exact"].between(frame["low"], frame["high"]).all()
    assert (10 ** frame["log10 bastani.thm-4.6.lower"] / frame["exact"]).between(0.65, 0.68).all()
    assert "bastani.thm-4.6.lower.rate: consistent" in str(sweep)
    assert sweep.plot().get_xlabel() == "ε"


def test_sweep_measures_variance_of_loaded_problem():
    sweep = sx.sweep(sx.load("bastani-fd", T=3), sx.FD(step=0.1), quantity="variance", vary={"sigma": [0.1, 0.4]})
    assert list(sweep.to_frame()["estimate"]) == pytest.approx([0.5, 8])


def test_sweep_rejects_unknown_setting():
    with pytest.raises(sx.InputError, match="unknown setting of custom: 'mass'"):
        sx.sweep(create_pendulum(), eps=0.1, mass=[1, 2])


def test_sweep_rejects_claims_for_another_estimator():
    with pytest.raises(sx.InputError, match="claims has no bound for estimator='fd', quantity='n'"):
        sx.sweep("bastani-fd", eps=[0.1, 0.2], claims="bastani.thm-4.6")
