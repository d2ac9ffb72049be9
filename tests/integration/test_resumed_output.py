"""A resumed run replaces its own cut-short result, and no other."""

import json

import numpy as np
import pytest

import samplecx as sx

pytest_plugins = ["support.cli_fixtures"]
pytestmark = pytest.mark.integration

MODEL = """
import numpy as np, samplecx as sx
def draw_samples(rng, size):
    return rng.normal(1, np.load("scale.npy"), size)
problem = sx.from_sampler(draw_samples, truth=1)
"""


def interrupt_first_stage(stage, completed_draws, planned_draws):
    raise KeyboardInterrupt


def interrupt_counting(stage, completed_draws, planned_draws):
    if stage == "counting":
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "command",
    [
        "n linear -e fd --rel-eps 0.3",
        "n riverswim --rel-eps 2",
        "n rows.npy --cosine 0.9",
        "n model.py:problem --eps 0.5",
        "n gym:CartPole-v1 --set horizon=10 --eps 50 --max-draws 2000",
        "accuracy linear -e pg --n 5",
        "accuracy linear --n 2 --eps 0.3",
        "compare linear --eps 0.5",
        "sweep linear --vary eps=0.3,0.5",
    ],
)
def test_resumed_command_overwrites_its_interrupted_result(run_main, tmp_path, command):
    np.save("rows.npy", np.random.default_rng(0).normal(1, 1, (500, 2)))
    np.save("scale.npy", 1.0)
    (tmp_path / "model.py").write_text(MODEL)
    arguments = [*command.split(), "--precision", 0.5, "--out", "out", "--json"]
    cut_short = run_main(*arguments, "--budget", 1e-6).out
    complete = run_main(*arguments).out
    [path] = (tmp_path / "out").glob("*.json")
    assert cut_short != complete
    assert json.loads(path.read_text()).get("draws") == json.loads(complete).get("draws")


def test_interrupted_results_with_different_inputs_are_not_overwritten(tmp_path):
    def create_problem(gain):
        policy = sx.LinearPolicy([[-0.3]])
        return sx.ControlProblem(lambda s, a: gain * s + a, lambda s, a: -s @ s, policy, s0=[1], horizon=5, noise=0.1)

    def save_result(gain=0.9, estimator="mb", **options):
        result = sx.sample_complexity(create_problem(gain), estimator, **{"eps": 0.1} | options)
        return result.save(tmp_path).name

    changes = [{}, {"gain": 0.8}, {"estimator": "fd"}, {"estimator": sx.FD(0.1)}, {"truth": [1]}, {"seed": 1}]
    changes += [{"eps": 0.2}, {"delta": 0.1}, {"max_draws": 10**6}]
    names = [save_result(**change, progress=interrupt_first_stage) for change in changes]
    assert [sx.read_result(tmp_path / name).cut_short for name in set(names)] == [True] * len(changes)
    assert [save_result(**change) for change in reversed(changes)] == names[::-1]


def test_interrupted_result_is_not_overwritten_when_sampler_data_differs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)

    def save_result(scale, progress):
        np.save("scale.npy", scale)
        result = sx.sample_complexity(sx.load("model.py:problem"), eps=0.5, checkpoint="out", progress=progress)
        return result.save("out").name

    names = [save_result(1.0, interrupt_counting), save_result(2.0, None), save_result(1.0, None)]
    assert names == ["result.json", "result-1.json", "result.json"]
