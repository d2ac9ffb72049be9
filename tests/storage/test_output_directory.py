"""Runs that share an output directory keep each other's results, and each result keeps its own files."""

import contextlib
import json
import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import samplecx as sx
from samplecx.storage.output_directory import OutputDirectory, RunKey

pytest_plugins = ["support.cli_fixtures"]

RELEASED_DIRECTORY = Path(__file__).parents[1] / "data" / "directory-0.1.0"
CLAIM = '[[claim]]\nid = "{}"\nproblem = "linear"\nquantity = "variance"\nupper = "{}"\nover.sigma = [0.1, 0.2]\n'


def read_visible_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {str(x): (directory / x).read_bytes() for x in paths if not any(part.startswith(".") for part in x.parts)}


def write_run(directory, value, key=None, figure=None):
    companions = [] if figure is None else [("run.png", figure)]
    return (
        OutputDirectory(directory)
        .write_run("run.json", {"value": value}, ["run.png"], companions, key)["run.json"]
        .name
    )


def test_distinct_inputs_write_distinct_files_and_identical_inputs_reuse_one_file(tmp_path):
    def load_samples(seed):
        np.save(tmp_path / "rows.npy", np.random.default_rng(seed).normal(1, 1, (500, 2)))
        return sx.load(tmp_path / "rows.npy")

    linear, options = sx.load("linear"), {"eps": 0.5, "precision": 0.5}
    result_factories = [
        lambda: sx.sample_complexity(linear, **options),
        lambda: sx.sample_complexity(linear, **options, seed=1),
        lambda: sx.sample_complexity(linear, **options, delta=0.1),
        lambda: sx.sample_complexity(linear, **options | {"eps": 0.4}),
        lambda: sx.sample_complexity(linear, sx.FD(0.1), **options),
        lambda: sx.sample_complexity(linear.at([-0.1]), **options),
        lambda: sx.sample_complexity(sx.load("bastani-mb"), **options),
        lambda: sx.sample_complexity(load_samples(0), **options),
        lambda: sx.sample_complexity(load_samples(1), **options),
        lambda: sx.accuracy(linear, n=5, precision=0.5),
        lambda: sx.accuracy(linear, n=6, precision=0.5),
        lambda: sx.failure_probability(linear, n=1, **options, max_draws=10**5),
        lambda: sx.failure_probability(linear, n=2, **options, max_draws=10**5),
        lambda: sx.compare(linear, ["mb"], **options),
        lambda: sx.compare(linear, ["mb", sx.FD(0.1)], **options),
    ]
    results = [create_result() for create_result in result_factories]
    paths = [result.save(tmp_path / "out") for result in results]
    assert [sx.read_result(path) for path in paths] == results
    assert [create_result().save(tmp_path / "out") for create_result in reversed(result_factories)] == paths[::-1]
    assert len(read_visible_files(tmp_path / "out")) == len(result_factories)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("n linear --eps 0.5 --precision 0.5", "result{}.json result{}.png"),
        ("accuracy linear --n 5 --precision 0.5", "accuracy{}.json accuracy{}.png"),
        ("compare linear -e mb --eps 0.5 --precision 0.5", "comparison{}.json comparison{}.png"),
        ("sweep linear --vary eps=0.3,0.5 --precision 0.5", "sweep{}.json sweep{}.png sweep{}.csv"),
        ("uniform coin -e value --n 10 --steps 2", "uniform{}.json uniform{}.png"),
        ("stationary ladder --n 10000 --radius 2 --replications 20", "stationary{}.json stationary{}.png"),
    ],
)
def test_output_files_of_one_run_have_the_same_numeric_suffix(run_main, tmp_path, command, names):
    run_main(*command.split(), "--out", "out")
    first_files = read_visible_files(tmp_path / "out")
    run_main(*command.split(), "--out", "out", "--seed", 1)
    assert first_files.items() <= read_visible_files(tmp_path / "out").items()
    run_main(*command.split(), "--out", "out", "--seed", 1, "--threads", 1)
    expected = {name.format(suffix) for name in names.split() for suffix in ("", "-1")}
    assert read_visible_files(tmp_path / "out").keys() == expected


def test_saved_result_includes_the_printed_bounds(run_main, tmp_path):
    printed = json.loads(run_main("n", "linear", "--eps", 0.5, "--upper", "1e6", "--json", "--out", "out").out)
    assert json.loads((tmp_path / "out/result.json").read_text())["bounds"] == printed["bounds"]
    assert sx.read_result(tmp_path / "out").n == printed["n"]


def test_report_for_different_claims_is_saved_to_separate_files(tmp_path):
    def save_report(claim_id, formula):
        (tmp_path / "claims.toml").write_text(CLAIM.format(claim_id, formula))
        return sx.verify(tmp_path / "claims.toml").save(tmp_path / "out").name

    assert save_report("a", "sigma^2") == "report.html"
    first_files = read_visible_files(tmp_path / "out")
    assert [save_report("a", "1000"), save_report("a", "sigma^2")] == ["report-1.html", "report.html"]
    files = read_visible_files(tmp_path / "out")
    assert first_files.items() <= files.items()
    expected = (
        "report-1.html verdicts-1.json verdicts-1.csv verdicts-1.tex points-1.csv figures-1/a.png figures-1/a.pdf"
    )
    assert files.keys() - first_files.keys() == set(expected.split())
    for path in (tmp_path / "out").glob("[rvp]*-1.*"):
        path.unlink()
    assert save_report("b", "1000") == "report-2.html"  # figures-1/ still has the figures of claim a


def test_interrupted_run_is_overwritten_only_by_a_run_with_the_same_key(tmp_path):
    cut_short = RunKey("inputs", "data", True)
    assert write_run(tmp_path, 1, cut_short._replace(sampler_digest="")) == "run.json"
    assert write_run(tmp_path, 2, cut_short, b"partial") == "run.json"
    assert write_run(tmp_path, 3, cut_short._replace(sampler_digest="other data")) == "run-1.json"
    assert write_run(tmp_path, 4, cut_short._replace(input_digest="other inputs")) == "run-2.json"
    assert write_run(tmp_path, 5) == "run-3.json"
    assert write_run(tmp_path, 6, cut_short._replace(cut_short=False)) == "run.json"
    assert not list(tmp_path.glob("*.png"))


def test_complete_result_is_not_overwritten_by_an_interrupted_run(tmp_path):
    complete = RunKey("inputs", "", False)
    write_run(tmp_path, 1, complete, b"figure")
    files = read_visible_files(tmp_path)
    assert write_run(tmp_path, 2, complete._replace(cut_short=True)) == "run-1.json"
    assert write_run(tmp_path, 1, complete) == "run.json"
    assert read_visible_files(tmp_path) == files


@pytest.mark.parametrize("name", ["run.json", "run.png"])
def test_user_created_or_modified_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("the user's")
    assert write_run(tmp_path, 1, figure=b"figure") == "run-1.json"
    (edited := tmp_path / name.replace(".", "-1.")).write_text("edited")
    assert write_run(tmp_path, 1) == "run-2.json"
    assert ((tmp_path / name).read_text(), edited.read_text()) == ("the user's", "edited")
    with pytest.raises(sx.InputError, match="cannot write to"):
        OutputDirectory(tmp_path / name / "inside").check_writable()


def test_result_is_saved_if_figure_rendering_is_interrupted(tmp_path):
    def render_figures():
        raise KeyboardInterrupt
        yield

    with pytest.raises(KeyboardInterrupt):
        OutputDirectory(tmp_path).write_run("run.json", {"value": 1}, ["run.png"], render_figures())
    assert json.loads((tmp_path / "run.json").read_text())["value"] == 1


def write_numbered_run(directory, value):
    return write_run(directory, value, figure=str(value).encode())


@pytest.mark.integration
@pytest.mark.skipif(os.name != "posix", reason="the directory lock needs flock")
@pytest.mark.parametrize("use_processes", [False, True])
def test_concurrent_writers_save_each_result_exactly_once(tmp_path, use_processes):
    values = [value for value in range(20) for _ in range(2)]
    if use_processes:
        with multiprocessing.get_context("spawn").Pool(3) as pool:
            names = pool.starmap(write_numbered_run, [(tmp_path, value) for value in values], chunksize=1)
    else:
        with ThreadPoolExecutor(8) as executor:
            names = list(executor.map(write_numbered_run, [tmp_path] * len(values), values))
    assert len(read_visible_files(tmp_path)) == 2 * 20
    assert [json.loads((tmp_path / name).read_text())["value"] for name in names] == values
    assert [int((tmp_path / name).with_suffix(".png").read_text()) for name in names] == values


def test_concurrent_writers_save_every_result_without_a_directory_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("samplecx.storage.output_directory._lock_directory", lambda directory: contextlib.nullcontext())
    with ThreadPoolExecutor(8) as executor:
        names = list(executor.map(write_numbered_run, [tmp_path] * 40, range(40)))
    assert [json.loads((tmp_path / name).read_text())["value"] for name in names] == list(range(40))


def test_result_in_a_release_0_1_0_directory_is_not_overwritten(tmp_path):
    shutil.copytree(RELEASED_DIRECTORY, directory := tmp_path / "out")
    released, files = sx.read_result(directory), read_visible_files(directory)
    assert sx.sample_complexity(sx.load("linear"), eps=0.3).save(directory).name == "result-1.json"
    assert files.items() <= read_visible_files(directory).items()
    values = json.loads(files["result.json"])
    assert OutputDirectory(directory).write_run("result.json", values, [])["result.json"].name == "result.json"
    assert sx.read_result(directory / "result.json") == released
    assert released.save(directory).name == "result.json"  # the type tag does not make it a different result
