"""Closed streams lose no result, control characters are escaped, and replay commands run as printed."""

import json
import logging
import os
import re
import shlex
import subprocess
import sys
import unicodedata
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samplecx as sx
from samplecx.formatting import escape_control_characters, unescape_text

pytest_plugins = ["support.cli_fixtures"]
pytestmark = pytest.mark.integration

CONTROL_TEXT = "a\x1b[2J\x07\x9b\r\u202e\x7fz"
VARIANCE_CLAIM = {"id": "c", "problem": "linear", "quantity": "variance", "upper": "sigma^2", "over": {"sigma": 0.1}}
COMMANDS = {
    "n linear --eps 0.5 --out out": "result.png",
    "accuracy linear --n 5 --json --out out": "accuracy.png",
    "compare linear -e mb --eps 0.5 --out out": "comparison.png",
    "sweep linear --vary eps=0.3,0.5 --out out": "sweep.png",
    "uniform coin -e value --n 10 --steps 2 --out out": "uniform.png",
    "stationary ladder --n 10000 --radius 2 --replications 20 --out out": "stationary.png",
    "verify claims.toml --out out": "report.html",
    "bounds": None,
    "problems": None,
    "--help": None,
}


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {format_toml(x)}" for key, x in value.items()) + "}"
    return f"[{', '.join(map(format_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def write_claim(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"claim = [{format_toml(VARIANCE_CLAIM | changes)}]")


def find_control_characters(text):
    return {x for x in text if x != "\n" and unicodedata.category(x) in ("Cc", "Cf", "Cs")}


@pytest.fixture
def run_shell(tmp_path):
    def run_command(command, **streams):
        function = f'samplecx() {{ {shlex.quote(sys.executable)} -m samplecx "$@"; }}; '
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.run(["sh", "-c", function + command], cwd=tmp_path, text=True, check=False, **streams)

    return run_command


@pytest.fixture
def open_broken_pipe():
    def open_writer():
        reader, writer = os.pipe()
        os.close(reader)
        return open(writer, "w", buffering=1)

    return open_writer


@pytest.mark.parametrize("command", COMMANDS)
def test_broken_pipe_does_not_abort_a_command(run_main, open_broken_pipe, monkeypatch, tmp_path, command):
    write_claim(tmp_path / "claims.toml")
    with open_broken_pipe() as stdout, open_broken_pipe() as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        run_main(*command.split())
    if file_name := COMMANDS[command]:
        assert (tmp_path / "out" / file_name).exists()


def test_broken_pipe_does_not_change_the_exit_status(run_shell, open_broken_pipe, tmp_path):
    write_claim(tmp_path / "claims.toml")
    with open_broken_pipe() as pipe:
        run = run_shell("samplecx verify claims.toml --strict", stdout=pipe)
        assert (run.returncode, run.stderr) == (1, "Wrote samplecx-report/report.html\n")
        assert run_shell("samplecx n lineal --eps 1", stderr=pipe).returncode == 2


def test_process_with_closed_descriptors_saves_its_result(run_shell, tmp_path):
    assert run_shell("samplecx accuracy linear --n 5 --eps 0.1 --out out >&- 2>&-").returncode == 0
    assert sx.read_result(tmp_path / "out").n == 5


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_stdout_write_error_is_reported_after_the_result_is_saved(run_shell, tmp_path):
    run = run_shell("samplecx accuracy linear --n 5 --eps 0.1 --out out >/dev/full")
    assert run.returncode == 2
    assert "cannot write to standard output" in run.stderr
    assert sx.read_result(tmp_path / "out").n == 5


def test_unencodable_stdout_characters_are_printed_as_escape_sequences(cli):
    assert r"\u2264" in cli("bounds", "liu.lem-8", PYTHONIOENCODING="ascii").stdout


def test_main_restores_streams_logging_and_warnings(run_main):
    def get_state():
        logger = logging.getLogger("samplecx")
        return sys.stdout, sys.stderr, warnings.showwarning, [*logger.handlers], logger.level, logger.propagate

    before = get_state()
    run_main("n", "linear", "--eps", 0.5)
    assert get_state() == before


@pytest.mark.parametrize("text", [CONTROL_TEXT, "a\udcffz"])
@pytest.mark.parametrize(
    ("arguments", "exit_status"),
    [
        ("n {}.npy --eps 0.5 --out {}", 0),
        ("n {}.npy --eps 0.5 --json", 0),
        ("accuracy {}.npy --n 5", 0),
        ("compare {}.py:p -e mb --eps 0.5", 0),
        ("sweep {}.py:create_problem --vary eps=0.3,0.5 --set tag={} --out {}", 0),
        ("verify {}.toml --out {}", 0),
        ("verify {}.toml --problem {}.py:p --out {}", 0),
        ("bounds {}.toml", 0),
        ("bounds {}.toml --latex", 0),
        ("n {}.csv --eps 1", 2),
        ("n linear --eps 1 --{}", 2),
    ],
)
def test_control_characters_are_escaped(run_main, tmp_path, text, arguments, exit_status):
    np.save(tmp_path / f"{text}.npy", np.random.default_rng(0).normal(1, 1, (500, 2)))
    model = f"import warnings, samplecx as sx\nwarnings.warn({text!a})\np = sx.load('linear')\n"
    (tmp_path / f"{text}.py").write_text(model + "def create_problem(tag=''): return p")
    write_claim(tmp_path / f"{text}.toml", **dict.fromkeys(["id", "source", "status", "reading"], CONTROL_TEXT))
    output = "".join(run_main(*(x.replace("{}", text) for x in arguments.split()), exit_status=exit_status))
    written = [path.read_text() for path in tmp_path.glob("*/*") if path.suffix in (".csv", ".tex", ".html", ".json")]
    assert find_control_characters("".join([output, *written])) == set()
    assert re.search(r"a\\(x1b|u001b|udcff)", output)


def test_repr_escapes_control_characters():
    problem = sx.load("linear").with_metadata(name=CONTROL_TEXT)
    claim = sx.claim(**VARIANCE_CLAIM | {"id": CONTROL_TEXT})
    for result in (sx.sample_complexity(problem, eps=0.5), sx.compare(problem, "mb", eps=0.5), sx.verify(claim)):
        assert find_control_characters(repr(result)) == set()
        assert r"a\x1b[2J" in repr(result)


@given(st.text(st.sampled_from("\\xun0f'é定😀\x00\n\x1b\x9b\u2028\udcff")))
def test_escaped_argument_decodes_to_the_original(text):
    assert unescape_text(escape_control_characters(text.replace("\\", "\\\\"))) == text


MODELS = {
    "over": [{"problem": "linear", "eps": 0.5}, {"problem": "my model.py:create_problem", "eps": 0.5}],
    "quantity": "n",
}
PG = {"estimator": "pg", "upper": "1e-9", "over": {"action_noise": 0.1}}


@pytest.mark.parametrize(
    ("file_name", "changes", "options"),
    [
        ("-draft.toml", {"id": "--help"}, {}),
        ("it's $HOME/a *.toml", {"id": "定理 `1`; \\n !"}, {}),
        ("tab\there/c.toml", {"id": f"{CONTROL_TEXT}\x00\n\\x41"}, {}),
        ("c.toml", MODELS | {"upper": "1e6"}, {"models": ["my model.py:create_problem"]}),
        ("c.toml", {"upper": "1e6"}, {"problem": "my model.py:create_problem", "settings": {"tag": "a=b 'c'"}}),
        ("c.toml", {"upper": "1e6"}, {"settings": {"sigma": {"min": 0.1, "max": 0.2}, "T": range(4, 6)}}),
        ("c.toml", {"upper": "1e6"}, {"settings": {"sigma": np.array([0.1, 1 / 3]), "theta": np.array([[-1 / 3]])}}),
        ("c.toml", PG | {"upper": "1e9"}, {"settings": {"baseline": ["none", "exact"]}, "seed": 3, "max_draws": 1e6}),
        ("c.toml", {"estimator": "mb", "over": {"sigma": 0.1, "step": 2}}, {"problem": "my model.py:create_problem"}),
        ("c.toml", PG, {"settings": {"whole_return": True, "baseline": "none"}}),
    ],
)
def test_replay_command_reproduces_the_claim_points(run_main, tmp_path, file_name, changes, options):
    (tmp_path / "my model.py").write_text(
        "import samplecx as sx\ndef create_problem(tag='', sigma=0.1, step=1): return sx.load('linear')"
    )
    write_claim(tmp_path / file_name, **changes)
    [verdict] = sx.verify(f"./{file_name}", **options)
    assert find_control_characters(verdict.command) == set()
    script = 'samplecx() { printf "%s\\0" "$@"; }; ' + verdict.command
    arguments = subprocess.check_output(["sh", "-c", script], text=True).split("\0")[:-1]
    [replayed] = json.loads(run_main(*arguments, "--json").out)["claims"]
    assert (replayed["id"], replayed["points"]) == (verdict.id, verdict.to_dict()["points"])


def test_replay_command_accepts_a_problem_filename_with_a_leading_dash(run_main, run_shell, tmp_path):
    np.save(tmp_path / "-rows\t.npy", np.random.default_rng(0).normal(1, 1, (500, 2)))
    write_claim(tmp_path / "c.toml", problem="-rows\t.npy", quantity="n", upper="2", over={"eps": 0.5})
    command = run_main("verify", "c.toml").out.partition("Replay:\n")[2].splitlines()[0]
    [claim] = json.loads((tmp_path / "samplecx-report/verdicts.json").read_text())["claims"]
    assert json.loads(run_shell(f"{command} --json").stdout)["counted"] == claim["witness"]["interval"]
