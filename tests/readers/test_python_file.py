"""Loading a Python file applies and records settings, and restores the state of the process."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import samplecx as sx
from samplecx.errors import InputError


def test_string_defaults_are_not_recorded_in_settings(tmp_path):
    (tmp_path / "model.py").write_text(
        "import samplecx as sx\n"
        "def make(T: Undefined = 3, gains=(1, 2), key='hunter2', login=['me', ('hunter2', 1)], mode='a'):\n"
        "    return sx.load('linear', horizon=T)\n"
    )
    problem = sx.load(f"{tmp_path}/model.py:make", mode="b")
    assert problem.settings == {"T": 3, "gains": (1, 2), "mode": "b"}
    result = sx.sample_complexity(problem, rel_eps=5, max_draws=10**4)
    assert "hunter2" not in f"{problem} {result} {result.save(tmp_path / 'out').read_text()}"


def test_settings_apply_to_mdp_returned_by_model_function(tmp_path):
    (tmp_path / "model.py").write_text("import samplecx as sx\nmake = lambda: sx.load('riverswim')")
    assert sx.load(f"{tmp_path}/model.py:make", gamma=0.5).gamma == 0.5
    with pytest.raises(InputError, match=r"noise does not apply to the result of .*; valid settings: gamma"):
        sx.load(f"{tmp_path}/model.py:make", noise=1)


MODEL = """
import dataclasses, samplecx as sx, model_events
print("loading")
model_events.started[{index}].set()
model_events.may_finish[{index}].wait(30)
@dataclasses.dataclass
class Settings:
    horizon: "int" = {index} + 2
problem = sx.load("linear", horizon=Settings().horizon)
"""


def test_overlapping_loads_restore_process_state(tmp_path, monkeypatch, capsys):
    events = type(sys)("model_events")
    events.started, events.may_finish = ([threading.Event(), threading.Event()] for _ in range(2))
    monkeypatch.setitem(sys.modules, "model_events", events)
    stdout, arguments, futures = sys.stdout, sys.argv.copy(), []
    with ThreadPoolExecutor(2) as pool:
        for index in range(2):
            (path := tmp_path / f"model{index}.py").write_text(MODEL.format(index=index))
            futures.append(pool.submit(sx.load, f"{path}:problem"))
            assert events.started[index].wait(30)
        print("result")
        for index in range(2):
            events.may_finish[index].set()
            assert futures[index].result().horizon == index + 2
    assert sys.stdout is stdout and sys.argv == arguments and "samplecx_model" not in sys.modules
    assert capsys.readouterr() == ("result\n", "loading\nloading\n")


def test_stdout_is_restored_when_model_raises(tmp_path):
    (tmp_path / "model.py").write_text("import io, sys\nsys.stdout = io.StringIO()\n1 / 0\n")
    stdout = sys.stdout
    with pytest.raises(InputError, match=r"line 3.*ZeroDivisionError"):
        sx.load(f"{tmp_path}/model.py:problem")
    assert sys.stdout is stdout


@pytest.mark.parametrize("name", ["label", "path", "function", "own"])
def test_model_parameter_accepts_any_name(name, tmp_path):
    (tmp_path / "model.py").write_text(
        f"import samplecx as sx\nmake = lambda {name}=2: sx.load('linear', horizon={name})"
    )
    assert sx.load(f"{tmp_path}/model.py:make", **{name: 4}).horizon == 4


def test_reader_settings_are_preserved_unless_equal_to_a_string_default(tmp_path):
    (tmp_path / "mdp.csv").write_text("state,action,next_state,probability,reward,note\n0,0,0,0.98,1,x\n0,1,0,1,0,y\n")
    (tmp_path / "model.py").write_text(
        "import samplecx as sx\n"
        f"def make(column='note'):\n    return sx.load({str(tmp_path / 'mdp.csv')!r}, gamma=0.9, "
        "skip=column, normalise_within=0.05)\n"
        "def make_fixed(key='e'):\n    return make()\n"
    )
    assert sx.load(f"{tmp_path}/model.py:make_fixed").settings == {"skip": ["note"], "normalise_within": 0.05}
    assert sx.load(f"{tmp_path}/model.py:make").settings == {"normalise_within": 0.05}
