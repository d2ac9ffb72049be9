"""The commands that sweep a setting, list bounds, and compare bounds with a result."""

import json

import pytest

pytestmark = pytest.mark.integration


def test_sweep_command_prints_exponent_and_writes_files(cli, tmp_path):
    sweep = json.loads(cli("sweep", "bastani-mb", "--vary", "eps=0.05:0.2", "--out", "out", "--json").stdout)
    assert sweep["exponents"]["eps"]["value"] == pytest.approx(-2, abs=0.15)
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {"sweep.json", "sweep.png", "sweep.csv"}


def test_bounds_command_typesets_catalog(cli):
    assert "2 · exp((−n) · ε² / (2 · L²))" in cli("bounds").stdout


def test_bounds_command_solves_claim_for_n(cli):
    assert "n = 738 suffices" in cli("bounds", "liu.lem-8", "--eps", 0.1).stdout


def test_violated_inline_bound_exits_with_status_1_under_strict(cli):
    bounds = "--upper", "variance / (delta * eps^2)", "--lower", "1e4 * T"
    process = cli("n", "linear", "--eps", 0.2, *bounds, "--strict", "--json")
    assert process.returncode == 1
    assert [bound["verdict"] for bound in json.loads(process.stdout)["bounds"]] == ["holds", "violated"]
