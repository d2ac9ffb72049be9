"""Every result type can be saved and loaded, and so can every file that a release wrote."""

import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import samplecx as sx
from samplecx.formatting import convert_to_json_value

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
RELEASE_DIRECTORY = DATA_DIRECTORY / "release-0.1.0"
RELEASED_FILES = sorted(str(path.relative_to(RELEASE_DIRECTORY)) for path in RELEASE_DIRECTORY.glob("*/*.json"))
VARIANCE_CLAIM = {"problem": "linear", "quantity": "variance", "upper": "sigma^2", "over": {"sigma": [0.1, 0.2]}}
RESULT_FACTORIES = {
    "result": lambda: sx.sample_complexity(sx.load("bastani-pg"), rel_eps=0.1),
    "result-predicted": lambda: sx.sample_complexity(sx.load("bastani-mb"), eps=1e-12, max_draws=10**6),
    "accuracy": lambda: sx.accuracy(sx.load("bastani-pg"), n=30),
    "failure": lambda: sx.failure_probability(sx.load("linear"), n=3, cosine=0.5, precision=1, max_draws=10**5),
    "comparison": lambda: sx.compare(sx.load("linear"), ["mb", sx.MB(), "fd"], eps=0.5, precision=0.5),
    "curve": lambda: sx.failure_curve(sx.load("bastani-mb"), eps=0.3, n_max=1500, replications=50),
    "training": lambda: sx.train(sx.load("linear"), "mb", rate=0.001, steps=100, starts=[[-0.2], [-0.4]]),
    "sweep": lambda: sx.sweep("bastani-mb", eps=[0.1, 0.2], claims=["bastani.thm-4.6"], precision=0.5),
    "sweep-unbounded": lambda: sx.sweep("linear", sx.FD(0.8), eps=[0.001, 0.5], max_draws=30_000),
    "uniform": lambda: sx.uniform(sx.load("coin"), "value", n=10, steps=2),
    "uniform-eps": lambda: sx.uniform(sx.load("coin"), "value", eps=0.3, steps=2, points=4),
    "stationary": lambda: sx.stationary_points(sx.load("ladder"), n=10**4, radius=2, replications=60),
    "stationary-unmatched": lambda: sx.stationary_points(sx.load("ladder"), n=3, radius=2, replications=20),
    "stationary-empty": lambda: sx.stationary_points(sx.load("two-states"), n=100, replications=5),
    "verdicts": lambda: sx.verify(sx.claim("variance", **VARIANCE_CLAIM)),
}
UNPLOTTABLE_RESULTS = {"training", "uniform-eps", "stationary-empty"}


def remove_type_tags(value):
    if isinstance(value, dict):
        return {key: remove_type_tags(item) for key, item in value.items() if key != "type"}
    return list(map(remove_type_tags, value)) if isinstance(value, list) else value


def read_released_file(name):
    return sx.read_result(RELEASE_DIRECTORY / name), json.loads((RELEASE_DIRECTORY / name).read_text())


def test_every_exported_result_type_has_a_round_trip_case():
    classes = [value for name in sx.__all__ if isinstance(value := getattr(sx, name), type)]
    tags = [cls.type_tag for cls in classes if issubclass(cls, sx.BaseResult) and cls is not sx.BaseResult]
    assert sorted(tags) == sorted({name.partition("-")[0] for name in RESULT_FACTORIES} | {"listing"})


@pytest.mark.parametrize("name", RESULT_FACTORIES)
def test_result_is_equal_after_save_and_load(name, tmp_path):
    result = RESULT_FACTORIES[name]()
    loaded = sx.read_result(result.save(tmp_path))
    assert type(loaded) is type(result)
    assert loaded.to_saved_dict() == result.to_saved_dict()
    assert loaded == result == sx.read_result(tmp_path) == pickle.loads(pickle.dumps(loaded))
    assert str(loaded) == str(result)
    if hasattr(result, "_repr_html_"):
        assert loaded._repr_html_() == result._repr_html_()
    if hasattr(result, "to_frame"):
        assert loaded.to_frame().to_csv() == result.to_frame().to_csv()
    if name not in UNPLOTTABLE_RESULTS:
        assert loaded.plot(Figure().subplots()).has_data()
    saved = json.loads((tmp_path / f"{result.type_tag}.json").read_text())
    assert (saved["type"], saved["format"]) == (name.partition("-")[0], 1)
    assert saved["versions"]["numpy"] == loaded.versions["numpy"] == np.__version__


def test_non_finite_fields_of_an_overflowed_result_load_as_none(tmp_path):
    result = sx.sample_complexity(sx.load("linear", beta=1e99), eps=1)
    loaded = sx.read_result(result.save(tmp_path))
    assert loaded == result
    assert (loaded.n, loaded.interval.high, loaded.variance) == (None, None, None)


def test_loaded_result_preserves_target_and_failure_curve(tmp_path):
    result = RESULT_FACTORIES["result"]()
    loaded = sx.read_result(result.save(tmp_path))
    np.testing.assert_array_equal(loaded.target.value, result.target.value)
    np.testing.assert_array_equal(loaded.curve.rate, result.curve.rate[loaded.curve.n - 1])
    assert loaded.versions["samplecx"] == sx.__version__
    assert "interval for n*" in loaded.plot(Figure().subplots()).get_legend_handles_labels()[1]


@pytest.mark.parametrize(("name", "array_names"), [("curve", ["n", "failures"]), ("training", ["steps", "thetas"])])
def test_loaded_arrays_preserve_shape_and_dtype(name, array_names, tmp_path):
    result = RESULT_FACTORIES[name]()
    loaded = sx.read_result(result.save(tmp_path))
    for array_name in array_names:
        np.testing.assert_array_equal(getattr(loaded, array_name), getattr(result, array_name), strict=True)


def test_saving_loaded_verdicts_does_not_overwrite_the_html_report(tmp_path):
    page = RESULT_FACTORIES["verdicts"]().save(tmp_path)
    content = page.read_bytes()
    loaded = sx.read_result(page)
    assert loaded.save(tmp_path).name == "verdicts.json"
    assert page.read_bytes() == content
    with pytest.raises(sx.InputError, match="run verify again"):
        loaded.figures()


@pytest.mark.parametrize("name", RELEASED_FILES)
def test_released_file_loads_with_every_field(name, tmp_path):
    loaded, saved = read_released_file(name)
    assert loaded.type_tag == Path(name).stem.partition("-")[0]
    assert loaded.versions == saved.pop("versions", None)
    saved.pop("format", None)
    if isinstance(loaded, sx.Listing):
        assert loaded.content == saved
    else:
        values = remove_type_tags(loaded.to_dict() if name.startswith("json") else loaded.to_saved_dict())
        assert {key: values[key] for key in saved} == saved
        for key in saved.keys() - {"target", "target_value", "curve", "exponents", "estimators", "contenders"}:
            assert convert_to_json_value(getattr(loaded, key)) == saved[key], key
    assert str(loaded)
    assert sx.read_result(loaded.save(tmp_path)) == loaded


def test_released_result_restores_its_target_and_curve():
    result, saved = read_released_file("out/result.json")
    assert result.target.value.tolist() == saved["target_value"]
    assert result.curve.failures.tolist() == saved["curve"]["failures"]


def test_released_result_restores_its_bounds():
    result, _ = read_released_file("json/result-bounds.json")
    assert [bound["verdict"] for bound in result.bounds] == ["holds", "violated"]
    assert result.bounds[0]["text"] in str(result)


def test_released_sweep_restores_exponents_and_unbounded_intervals():
    sweep, saved = read_released_file("out/sweep.json")
    assert [sweep.exponents["eps"].low, sweep.exponents["eps"].high] == saved["exponents"]["eps"]["interval"]
    assert sweep.plot(Figure().subplots()).has_data()
    assert read_released_file("out/sweep-open.json")[0].rows[0]["high"] == math.inf


def test_released_stationary_points_restore_infinite_distances():
    result, saved = read_released_file("out/stationary-unmatched.json")
    assert result.distance == math.inf
    assert result.to_frame()["value"].tolist() == [point["value"] for point in saved["points"]]
    with pytest.raises(sx.InputError):  # release 0.1.0 did not save the objective's curves
        result.plot()


def test_released_verdicts_restore_their_tables_and_counterexamples():
    verdicts, saved = read_released_file("out/verdicts.json")
    assert [verdict.id for verdict in verdicts.failures] == ["violated", "rate"]
    assert verdicts["violated"].command == saved["claims"][0]["witness"]["command"]
    assert verdicts["huge"].slack == {"least": math.inf, "greatest": math.inf}
    assert verdicts.to_frame()["formula"].tolist() == ["c / eps", "1e400", "sigma"]
    assert verdicts.points()["id"].value_counts().to_dict() == {"violated": 1, "huge": 1, "rate": 3}


def test_saving_a_loaded_result_preserves_package_versions(tmp_path):
    saved = json.loads((RELEASE_DIRECTORY / "out/result.json").read_text())
    (tmp_path / "old.json").write_text(json.dumps(saved | {"versions": {"numpy": "1.0"}}))
    assert sx.read_result(sx.read_result(tmp_path / "old.json").save(tmp_path)).versions == {"numpy": "1.0"}


def test_read_result_on_a_directory_selects_the_same_file_as_release_0_1_0(tmp_path):
    with pytest.raises(sx.InputError, match="contains no saved result"):
        sx.read_result(tmp_path)
    for name in ("sweep", "result"):
        shutil.copy(RELEASE_DIRECTORY / f"out/{name}.json", tmp_path)
        assert sx.read_result(tmp_path).type_tag == name
    shutil.copy(RELEASE_DIRECTORY / "out/accuracy.json", tmp_path)
    with pytest.raises(sx.InputError, match=r"accuracy\.json, result\.json"):
        sx.read_result(tmp_path)


def test_result_files_load_without_the_counted_interval_field():
    result = sx.read_result(DATA_DIRECTORY / "result-1.json")
    assert (result.n, result.interval, result.counted, result.settings["step"]) == (23, (21, 24), (21, 24), 0.05)
    assert str(result).startswith("n* = 23, in [21, 24], certified at 95%")
    comparison = sx.read_result(DATA_DIRECTORY / "comparison-1.json")
    assert (comparison.cheapest, comparison["fd"].interval.high) == ("mb", 174)
    assert comparison.to_frame()["seconds"][0] == pytest.approx(3.78e-06, rel=0.01)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:200], "as JSON"),
        (lambda text: "[1]", "expected a JSON object"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"format": 1', '"format": 1, "type": "table"'), "got 'table'"),
        (lambda text: text.replace('"format": 1', '"format": 1, "type": "sweep"'), "not a valid Sweep file"),
        (lambda text: text.replace('"n": 23', '"n": "23"'), "n must have type int, got '23'"),
        (lambda text: text.replace('"notes"', '"remarks"'), "key 'notes' is missing"),
        (lambda text: '{"format": 1, "claims": []}', "contains no result"),
        (lambda text: '{"name": "another program"}', "contains no result"),
    ],
)
def test_invalid_result_file_raises_input_error(corrupt_text, message, tmp_path):
    (tmp_path / "a.json").write_text(corrupt_text((DATA_DIRECTORY / "result-1.json").read_text()))
    with pytest.raises(sx.InputError, match=message):
        sx.read_result(tmp_path / "a.json")


def test_html_repr_escapes_the_problem_name():
    problem = sx.load("bastani-mb").with_metadata(name="<b>mine")
    markup = sx.sample_complexity(problem, eps=0.5)._repr_html_()
    assert "&lt;b&gt;mine" in markup and "<b>" not in markup and "certified" in markup
