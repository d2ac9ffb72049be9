"""The commands print what the library returns, and distinguish invalid input from internal errors."""

import errno
import json
import signal
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import samplecx as sx

pytest_plugins = ["support.cli_fixtures"]
pytestmark = pytest.mark.integration

PRINT_IMPORTED_LIBRARIES = """
import sys
from samplecx.cli.app import app
app(sys.argv[1:], standalone_mode=False)
print({name.partition(".")[0] for name in sys.modules} & {"numba", "sympy", "pandas", "matplotlib", "numpy"})
"""


def reject_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


def test_n_command_json_matches_the_api_result(cli):
    run = cli("n", "bastani-fd", "--eps", 0.1, "--set", "step=0.02", "--set", "T=7", "--seed", 3, "--json")
    result = sx.sample_complexity(sx.load("bastani-fd", T=7), sx.FD(step=0.02), eps=0.1, seed=3)
    assert json.loads(run.stdout) == result.to_dict()
    assert (result.rollouts, result.settings["step"], run.stderr) == (2 * result.n, 0.02, "")


def test_non_finite_values_are_printed_as_null(cli):
    values = json.loads(
        cli("n", "linear", "--eps", 1, "--set", "beta=1e99", "--json").stdout, parse_constant=reject_constant
    )
    assert (values["n"], values["interval"][1], values["variance"]) == (None, None, None)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("n linear --eps nan", "eps must be a finite number"),
        ("n linear --eps x", "--eps"),
        ("n linear --epss 1", "--eps,"),
        ("n lineal --eps 1", "did you mean 'linear'"),
        ("n linear --eps 1 --set beta", "NAME=VALUE"),
        ("n linear --eps 1 --set beta:=fast", "requires a JSON value"),
        ("n linear --eps 1 --set beta=fast", "beta must be a finite number"),
        ("n linear --eps 1 --set step=0.1", "setting of the estimator fd"),
        ("compare linear --eps 1 --thetas missing.npy", "missing.npy: No such file"),
        ("verify bastani.thm-4.6.uper", "did you mean 'bastani.thm-4.6.upper'"),
        ("verify missing.toml", "cannot read missing.toml"),
        ("sweep linear --vary eps=0.3,0.5 --set problem=1", "--set does not accept 'problem'"),
        (r"--escaped n linear\x --eps 1", "invalid escape sequence"),
        ("n linear --eps 1 --out /dev/null/out", "cannot write to /dev/null/out"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_status_2(cli, command, message, tmp_path):
    run = cli(*command.split())
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert message in run.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "error",
    [
        ValueError("operands could not be broadcast together"),
        np.linalg.LinAlgError("Singular matrix"),
        TypeError("unsupported operand"),
        OSError(errno.EMFILE, "Too many open files"),
        FileNotFoundError(errno.ENOENT, "No such file or directory", "internal/page.html"),
    ],
    ids=repr,
)
def test_internal_error_prints_a_traceback_and_exits_with_status_1(run_main, monkeypatch, error):
    monkeypatch.setattr(sx.Result, "to_dict", Mock(side_effect=error))
    stderr = run_main("n", "linear", "--eps", 0.5, "--json", "--out", "out", exit_status=1).err
    assert stderr.startswith("Traceback")
    assert f"{type(error).__name__}: {error}" in stderr
    assert "samplecx: " not in stderr


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (sx.InputError("eps must be positive"), "eps must be positive"),
        (PermissionError(errno.EACCES, "Permission denied", "out/a"), "cannot access out/a: Permission denied"),
    ],
)
@pytest.mark.parametrize("out_option", ["--out out", "--out=out"])
def test_input_error_or_os_error_on_user_path_exits_with_status_2(run_main, monkeypatch, error, message, out_option):
    monkeypatch.setattr(sx.Result, "to_dict", Mock(side_effect=error))
    output = run_main("n", "linear", "--eps", 0.5, "--json", *out_option.split(), exit_status=2)
    assert output.err == f"samplecx: {message}\n"


@pytest.mark.parametrize("command", ["accuracy linear --n 5", "bounds liu.lem-8", "problems"])
def test_json_output_loads_with_read_result(run_main, tmp_path, command):
    (tmp_path / "a.json").write_text(text := run_main(*command.split(), "--json").out)
    loaded = sx.read_result("a.json")
    assert (loaded.content if isinstance(loaded, sx.Listing) else loaded.to_dict()) == json.loads(text)


def test_importing_the_package_loads_no_other_submodule(python):
    script = "import sys, samplecx; dir(samplecx); print(*sorted(x for x in sys.modules if 'samplecx.' in x))"
    assert python("-c", script).stdout == "samplecx.concurrency\n"


def test_every_public_name_resolves_to_its_definition():
    assert [getattr(sx, name).__name__ for name in sx.__all__] == sx.__all__


def test_commands_import_only_required_libraries(python):
    assert python("-c", PRINT_IMPORTED_LIBRARIES, "--help").stdout.endswith("set()\n")
    python("-c", PRINT_IMPORTED_LIBRARIES, "n", "linear", "--eps", 1)
    assert python("-c", PRINT_IMPORTED_LIBRARIES, "n", "linear", "--eps", 1).stdout.endswith("{'numpy'}\n")


def test_problems_command_lists_default_settings(cli):
    assert "beta=1.0 T=5 sigma=0.01 d=1" in cli("problems").stdout


def test_bounds_command_prints_the_solved_point(run_main):
    stdout = run_main("bounds", "liu.lem-9", "--eps", 1, "--problem", "two-states", "--set", "H=60").out
    assert stdout.splitlines()[1].split()[:2] == ["at", "two-states"]


def test_compare_rejects_a_scalar_thetas_file(run_main, tmp_path):
    np.save(tmp_path / "scalar.npy", 1.0)
    stderr = run_main("compare", "linear", "--eps", 1, "--thetas", "scalar.npy", exit_status=2).err
    assert "thetas must be a sequence" in stderr


def test_out_option_writes_result_and_figure_to_output_directory(cli, tmp_path):
    np.save(tmp_path / "run.npy", [[-0.2], [-0.4]])
    assert "n*" in cli("n", "bastani-mb", "--eps", 0.2, "--out", "out").stdout
    run = cli("compare", "linear", "-e", "mb", "--eps", 0.5, "--thetas", "run.npy", "--out", "out")
    assert "checkpoint 1" in run.stdout
    assert json.loads((tmp_path / "out/result.json").read_text())["format"] == 1
    assert all((tmp_path / f"out/{name}.png").read_bytes().startswith(b"\x89PNG") for name in ("result", "comparison"))


def test_verify_prints_verdicts_if_default_directory_is_unwritable(cli, tmp_path):
    (tmp_path / "samplecx-report").touch()
    run = cli("verify", "bastani.thm-4.10.upper")
    assert run.returncode == 0, run.stderr
    assert "holds" in run.stdout
    assert "No report was written" in run.stderr


def test_sigint_returns_a_partial_result():
    script = """
import samplecx as sx
def print_stage(stage, done, planned):
    if stage == "counting" and not done:
        print("counting", flush=True)
result = sx.sample_complexity(sx.load("bastani-mb"), eps=0.001, max_draws=10**13, progress=print_stage)
print(result.label, result.interrupted, result.interval.low <= result.exact)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "counting\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate()[0] == "partial True True\n"
