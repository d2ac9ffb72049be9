"""A problem read from a file equals the one built in Python, in every supported file format."""

import json
import pickle
import re
import sys
from pathlib import Path

import control
import numpy as np
import pandas as pd
import pytest
from scipy import io, signal, sparse

import samplecx as sx
from samplecx.errors import InputError
from samplecx.readers.loader import is_python_model, list_setting_names, load_problem_and_estimator

HEADER = ["idstatefrom", "idaction", "idstateto", "probability", "reward"]
ROWS = [
    (0, 0, 0, 1.0, 0.5),
    (0, 1, 0, 0.75, 0.0),
    (0, 1, 1, 0.25, -1.5),
    (1, 0, 0, 1.0, 0.0),
    (1, 1, 2, 0.125, 0.0),
    (1, 1, 1, 0.875, 2.0),
    (2, 0, 1, 1.0, 0.0),
    (2, 1, 2, 1.0, 10000.0),
]
P, R = np.zeros((2, 3, 2, 3))
for s, a, t, p, r in ROWS:
    P[s, a, t], R[s, a, t] = p, r
TABLE = pd.DataFrame(ROWS, columns=HEADER)
CLEAN = TABLE.to_csv(index=False)
NAMED = TABLE.replace({name: dict(enumerate(["café", "cafè", "NA"])) for name in HEADER[:3:2]})


def compute_gradient(problem):
    return sx.true_gradient(problem).value


def assert_same_gradient(problem, other):
    np.testing.assert_allclose(compute_gradient(problem), compute_gradient(other), rtol=1e-10, atol=1e-12)


@pytest.fixture
def save_file(tmp_path):
    def write_file(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_file


def build_variants(frame):
    """Return `frame` in each text format that applies to both transition and gradient tables."""
    clean = frame.to_csv(index=False)
    return {
        "clean": clean,
        "tabs": frame.to_csv(index=False, sep="\t"),
        "spaces": frame.to_string(index=False, float_format=str),
        "decimal commas": frame.to_csv(index=False, sep=";", decimal=","),
        "quoted decimal commas": frame.to_csv(index=False, decimal=","),
        "all quoted": frame.to_csv(index=False, quoting=1),
        "upper case": clean.upper(),
        "byte-order mark": clean.encode("utf-8-sig"),
        "utf-16": frame.to_csv(index=False, sep="\t").encode("utf-16"),
        "windows": ("Données – 2024\n" + clean).replace("\n", "\r\n").encode("cp1252"),
        "windows line ends": ("Title\n\n" + clean).replace("\n", "\r\n"),
        "old mac": clean.replace("\n", "\r"),
        "blank lines": "\n" + clean.replace("\n", "\n\n") + ",,\n",
        "title": "Run 3, with 10,000 steps\ngamma,0.9\n\n" + clean,
        "comments": "# made by hand\n" + clean + "# the end\n",
        "excel's hint": "sep=;\n" + frame.to_csv(index=False, sep=";"),
        "padded": clean.replace(",", " , "),
        "trailing commas": clean.replace("\n", ",\n"),
        "minus signs": clean.replace("-", "\u2212"),
        "pandas index": frame.to_csv(),
        "index saved twice": frame.reset_index(names="Unnamed: 0").to_csv(),
        "named rows": frame.set_axis([f"row {i}" for i in range(len(frame))]).to_csv(),
        "r's row names": frame.to_csv(index_label=False),
    }


TRANSITION_FORMS = build_variants(TABLE) | {
    "spelled-out names": CLEAN.replace(",".join(HEADER), "State,Action,Next State,Prob,Reward ($)"),
    "letters": CLEAN.replace(",".join(HEADER), "s,a,s',p,r"),
    "reordered": TABLE[HEADER[::-1]].to_csv(index=False),
    "costs": TABLE.assign(reward=-TABLE.reward).rename(columns={"reward": "cost"}).to_csv(index=False),
    "from one": TABLE.assign(**{name: TABLE[name] + 1 for name in HEADER[:3]}).to_csv(index=False),
    "a billion": TABLE.replace({name: {2: 10**9} for name in HEADER[:3:2]}).to_csv(index=False),
    "named": NAMED.to_csv(index=False),
    "an accent written two ways": NAMED.to_csv(index=False).replace("\xe9", "e\u0301", 1),
    "named, windows": NAMED.to_csv(index=False).encode("cp1252"),
    "names like numbers": NAMED.replace({"café": "1.1", "cafè": "1.10", "NA": "2"}).to_csv(index=False),
    "fractions": CLEAN.replace("0.75", "3/4").replace("0.25", "25%").replace("10000.0", '"10,000"'),
    "german thousands": TABLE.to_csv(index=False, sep=";", decimal=",").replace("10000,0", "10.000"),
    "repeated rows": CLEAN.replace("0,0,0,1.0,0.5", "0,0,0,0.5,0\n0,0,0,0.5,1"),
    "tab padding": CLEAN.replace(",", ",\t").replace("\n1,", "\n1\t,"),
    "separators in names": NAMED.replace({"café": "1|2", "cafè": "2;3"}).to_csv(index=False),
    "tuples as names": NAMED.replace({"café": "(0,1,2,3)", "cafè": "(1,2,3,4)"}).to_csv(index=False, sep="\t"),
    "line break in a name": CLEAN.replace("idstateto", '"next\nstate"'),
    "commented header": "# " + CLEAN.replace(",", " "),
    "code fence": f"```\n{CLEAN}```\n",
    "one model": TABLE.assign(idoutcome=0).to_csv(index=False),
    "notes": TABLE.assign(source="see, e.g., p. 3").to_csv(index=False) + "Total,,,6,\nFrom my notes\n",
}


@pytest.mark.parametrize("form", TRANSITION_FORMS)
def test_transition_table_variants_load_identically(save_file, form):
    assert_same_gradient(sx.load(save_file(TRANSITION_FORMS[form]), gamma=0.9), sx.TabularProblem(P, R, gamma=0.9))


def test_start_and_model_settings_select_by_label(save_file):
    one_based = save_file(TRANSITION_FORMS["from one"])
    assert_same_gradient(
        sx.load(one_based, discount=1, T=7, start=2), sx.TabularProblem(P, R, gamma=1, horizon=7, start=1)
    )
    named = sx.load(save_file(TRANSITION_FORMS["named, windows"]), gamma=0.5, start="cafè")
    assert_same_gradient(named, sx.TabularProblem(P, R, gamma=0.5, start=1))
    assert_same_gradient(sx.load(named.name, **named.settings), named)
    both = pd.concat([TABLE.assign(idoutcome=3), TABLE.assign(idoutcome=7, reward=2 * TABLE.reward)])
    assert_same_gradient(sx.load(save_file(both.to_csv()), gamma=0.9, model=7), sx.TabularProblem(P, 2 * R, gamma=0.9))
    with pytest.raises(InputError, match="models 3, 7; pass --set model"):
        sx.load(save_file(both.to_csv()), gamma=0.9)


def test_state_without_rows_is_terminal(save_file):
    goal = sx.load(save_file("s,a,s',p,r\nhall,0,goal,1,1\n"), gamma=1, horizon=5)
    assert (goal.settings["terminal"], sx.draw(goal, "value", 1).item()) == (["goal"], 1)


def test_repeated_transition_rows_preserve_their_individual_rewards(save_file):
    coin_toss = sx.load(save_file("s,a,s',p,r\n0,0,0,0.5,0\n0,0,0,0.5,1\n"), gamma=1, horizon=1)
    assert set(sx.draw(coin_toss, "value", 100).ravel()) == {0, 1}


@pytest.mark.parametrize("name", ["done", "is_done", "Is Terminated", "episode_end", "absorbing", "terminal_state"])
def test_done_flag_ends_episode_only_on_flagged_transitions(save_file, name):
    text = f"state,action,next_state,prob,reward,{name}\n0,0,0,0.5,1,False\n0,0,0,0.5,1,True\n"
    assert set(sx.draw(sx.load(save_file(text), gamma=1, horizon=3), "value", 200).ravel()) == {1, 2, 3}


def test_unused_columns_are_reported(save_file):
    problem = sx.load(save_file(TABLE.assign(checked=TABLE.reward > 1, note="x").to_csv()), gamma=0.9, skip="checked")
    assert problem.settings["skip"] == [1, "checked", "note"]
    assert_same_gradient(sx.load(problem.name, **problem.settings), sx.TabularProblem(P, R, gamma=0.9))


def assert_same_after_reload(problem):
    reloaded = sx.load(problem.name, **problem.settings)
    assert reloaded.settings == problem.settings
    assert_same_gradient(reloaded, problem)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " "])
@pytest.mark.parametrize("label", ["#3", "##.", "#", "total", "#a"])
def test_data_row_is_not_parsed_as_comment_or_total(save_file, separator, label):
    rows = ["state,action,next_state,probability,reward,note", f"x,go,{label},1,1,ok", f"{label},go,x,1,5,"]
    problem = sx.load(
        save_file("#by hand\n" + "\n".join(rows).replace(",", separator) + "\n#end\n"), gamma=1, horizon=4
    )
    assert sx.draw(problem, "value", 1).item() == 12
    assert "skip_lines" not in problem.settings


def test_skipped_lines_with_numeric_values_are_reported(save_file):
    problem = sx.load(save_file(f"My MDP\ngamma,0.5\n{CLEAN}# 2,1,0,1,3\n# the end\nTotal,,,6,\n"), gamma=0.9)
    assert problem.settings["skip_lines"] == [2, 12, 14]
    assert_same_gradient(problem, sx.TabularProblem(P, R, gamma=0.9))
    assert_same_after_reload(problem)
    with_mean = save_file(pd.concat([FRAME, FRAME.mean().to_frame("mean").T]).to_csv())
    assert (sx.load(with_mean, skip_lines=14).rows == GRADIENTS).all()


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("note", ['"', '"see above', '5" pipe', '"two\nlines"', '"a ""b""\nc, d"', '"room\n12"'])
@pytest.mark.parametrize("rows", [[1], [1, 2], [0, 4, 7]])
@pytest.mark.parametrize("column", [0, 5])
def test_quotes_in_unused_column_do_not_merge_rows(save_file, separator, note, rows, column):
    lines = [line.split(",") for line in CLEAN.splitlines()]
    for index, line in enumerate(lines, -1):
        line.insert(column, note if index in rows else "note")
    problem = sx.load(save_file("".join(separator.join(line) + "\n" for line in lines)), gamma=0.9)
    assert_same_gradient(problem, sx.TabularProblem(P, R, gamma=0.9))


@pytest.mark.parametrize(("missing_count", "expected"), [(2, [2, 3]), (30, ["30-states-without-rows"])])
def test_states_without_rows_are_reported(save_file, missing_count, expected):
    rows = "".join(f"{state},0,{state + missing_count},1,{state}\n{state},1,0,1,0\n" for state in range(missing_count))
    problem = sx.load(save_file("s,a,s',p,r\n" + rows), gamma=0.9)
    assert problem.settings["terminal"] == expected
    assert_same_after_reload(problem)


@pytest.mark.parametrize("text", ['w;n\n-0,5;"\n1,5;"\n2,5;x\n', 'w,n\r\n\u22120.5,"\r\n$1.5,"\r\n2.5,x\r\n'])
def test_ditto_marks_do_not_merge_rows_in_any_number_format(save_file, text):
    assert sx.load(save_file(text)).rows.tolist() == [[-0.5], [1.5], [2.5]]


def test_infinite_cost_marks_action_as_unavailable(save_file):
    problem = sx.load(save_file("s,a,s',p,cost\n0,0,0,0.5,inf\n0,0,1,0.5,0\n0,1,0,1,2\n"), gamma=1, horizon=3)
    assert set(sx.draw(problem, "value", 50).ravel()) == {-6}


def test_normalisation_of_table_is_reported(save_file):
    assert "normalise_within" not in sx.load(save_file(CLEAN), gamma=0.9).settings
    rounded = sx.load(save_file(CLEAN.replace("0.75", "0.749")), gamma=0.9)
    assert "normalise_within=0.001" in str(sx.sample_complexity(rounded, rel_eps=5, precision=0.5))
    assert_same_after_reload(rounded)
    scaled = sx.load(
        save_file(CLEAN.replace("0.75", "0.675").replace("0.25", "0.225")), gamma=0.9, normalise_within=0.1
    )
    assert_same_gradient(scaled, sx.TabularProblem(P, R, gamma=0.9))
    assert_same_after_reload(scaled)


@pytest.mark.parametrize(
    ("coordinates", "metrics"),
    [
        (["grad_0", "grad_1", "grad_2"], ["loss", "theta_0", "beta", "grad_norm"]),
        (["gradW", "grad_log_std", "loss_grad"], ["train/anything"]),
        (["w", "b", "d_loss"], ["val_loss", "Episode Return", "learning_rate", "approx_kl", "reward_mean"]),
        (["layer_norm.weight", "reward_head.0", "b"], ["gradNorm"]),
    ],
)
def test_logged_metrics_are_skipped_and_reported(save_file, coordinates, metrics):
    values = np.random.default_rng(1).normal(size=(len(GRADIENTS), len(metrics)))
    frame = pd.DataFrame(np.hstack([values, GRADIENTS]), columns=metrics + coordinates)
    problem = sx.load(path := save_file(frame.to_csv(index=False)))
    assert (problem.rows.tolist(), problem.settings) == (GRADIENTS.tolist(), {"skip": metrics})
    assert sx.load(path, keep=metrics[0]).rows.shape[1] == 4
    with pytest.raises(InputError, match="logged metric"):
        sx.from_samples(frame)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float16"])
@pytest.mark.slow
def test_low_precision_gradient_values_are_preserved(dtype):
    import jax.numpy as jnp

    values = [[0.5, -2.0], [1.5, 0.25]]
    assert sx.from_samples(jnp.asarray(values, dtype)).rows.tolist() == values


def test_equivalent_integer_labels_map_to_one_state(save_file):
    problem = sx.load(save_file("s,a,s',p,r\n0,0,1.0,1,1\n1,0,goal,1,2\n"), gamma=1, horizon=5)
    assert sx.draw(problem, "value", 1).item() == 3


def test_equivalent_labels_are_distinct_if_both_are_connected(save_file):
    problem = sx.load(save_file("s,a,s',p,r\nX..,0,X...,1,1\nX...,0,X..,1,2\n"), gamma=1, horizon=3)
    assert sx.draw(problem, "value", 1).item() == 4


def test_data_frame_with_index_column_raises_input_error():
    for frame in (FRAME.reset_index(), FRAME.assign(sample_idx=[0, 1, 2] * 4)):
        with pytest.raises(InputError, match="may be an index"):
            sx.from_samples(frame)
    assert (sx.from_samples(FRAME).rows == GRADIENTS).all()


def test_workbook_sheet_is_detected_or_selected_by_name(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["made by hand", "in 2024"]}).to_excel(book, sheet_name="notes", index=False)
        TABLE.to_excel(book, sheet_name="Model", startrow=2, startcol=1)
    assert_same_gradient(sx.load(path, gamma=0.9), sx.TabularProblem(P, R, gamma=0.9))
    assert sx.load(path, gamma=0.9).settings["sheet"] == "Model"
    with pd.ExcelWriter(path, mode="a") as book:
        pd.DataFrame(GRADIENTS).to_excel(book, sheet_name="Gradients")
    with pytest.raises(InputError, match="sheet=NAME, from Model, Gradients"):
        sx.load(path, gamma=0.9)
    np.testing.assert_allclose(sx.load(path, sheet="gradients").rows, GRADIENTS)


GRADIENTS = np.random.default_rng(0).normal(size=(12, 3)).round(5)
FRAME = pd.DataFrame(GRADIENTS, columns=["w", "b", "c"])
HEADERLESS = FRAME.to_csv(index=False, header=False)
GRADIENT_FORMS = build_variants(FRAME) | {
    f"numbered, {k}": x for k, x in build_variants(pd.DataFrame(GRADIENTS)).items()
}
GRADIENT_FORMS |= {
    "no header": HEADERLESS,
    "title and no header": "My gradients\n" + HEADERLESS,
    "savetxt": "# w b c\n" + HEADERLESS.replace(",", " "),
    "index and no header": FRAME.to_csv(header=False),
    "shuffled index": FRAME.set_axis([5, 3, 8, 1, 0, 9, 2, 4, 7, 6, 11, 10]).to_csv(),
    "steps last": FRAME.assign(t=range(0, 1200, 100)).to_csv(index=False),
    "dates": FRAME.assign(when="2024-01-31 12:00:00.5", day="31.01.2024").to_csv(index=False),
    "two index levels": FRAME.set_axis(pd.MultiIndex.from_product([[7, 3, 5], [2, 0, 9, 4]])).to_csv(),
    "joined tables": pd.concat([FRAME[:4], FRAME[4:].reset_index(drop=True)]).to_csv(header=False),
    "counters": FRAME.assign(batch_idx=[3, 1, 1] * 4, t=[0, 2, 1] * 4, i=[0, 1] * 6, seed=0).to_csv(index=False),
    "two name levels": FRAME.set_axis(pd.MultiIndex.from_arrays([["w", "w", "b"], [0, 1, 0]]), axis=1).to_csv(
        index=False
    ),
    "two name levels, index": FRAME.set_axis(pd.MultiIndex.from_arrays([["w"] * 3, [4, 8, 2]]), axis=1).to_csv(),
    "a comment of two words": "# per-sample gradients\n" + HEADERLESS.replace(",", " "),
    "a title of two cells": "gradients, seed 0\n" + HEADERLESS,
    "three name levels": "w,w,b\n0,0,0\n0,1,0\n" + HEADERLESS,
    "three name levels, index": ",w,w,b\n,0,0,0\n,0,1,0\n" + FRAME.to_csv(header=False),
    "numbered, and a label": pd.DataFrame(GRADIENTS).assign(name="x").to_csv(index=False),
    "times as index": FRAME.set_axis(np.arange(12) / 8).to_csv(),
    "times as names, index": FRAME.set_axis([0.1, 0.2, 0.5], axis=1).to_csv(),
    "currents and speeds": FRAME.set_axis(["Id", "N_r", "t"], axis=1).to_csv(index=False),
    "episodes": FRAME.assign(episode=[0, 0, 1] * 4).to_csv(index=False),
}


@pytest.mark.parametrize("form", GRADIENT_FORMS)
def test_gradient_table_variants_load_identically(save_file, form):
    np.testing.assert_allclose(sx.load(save_file(GRADIENT_FORMS[form])).rows, GRADIENTS, rtol=1e-14)


@pytest.mark.parametrize(
    ("text", "settings", "rows"),
    [
        ("0\n0.5\n1.5\n", {}, [[0.5], [1.5]]),
        (",0\n0,3\n1,1\n", {}, [[3], [1]]),
        ("my gradient\n0.5\n1.5\n", {}, [[0.5], [1.5]]),
        ("g\n0,5\n1,25\n", {"decimal": "comma"}, [[0.5], [1.25]]),
        ("0,1\n1,1\n", {"decimal": "point", "header": False}, [[0, 1], [1, 1]]),
        ("0,0\n0.5,1.5\n", {}, [[0, 0], [0.5, 1.5]]),
        (",g,loss\n0,0.5,9.5\n1,1.5,8.5\n", {"skip": "loss"}, [[0.5], [1.5]]),
        (",g,hits\n0,0.5,3\n1,1.5,0\n", {"keep": "hits"}, [[0.5, 3], [1.5, 0]]),
        ("w,w\n0,0\n0.5,1.5\n", {}, [[0, 0], [0.5, 1.5]]),
        ("g,dead,sign\n0.5,0,1\n1.5,0,-1\n", {}, [[0.5, 0, 1], [1.5, 0, -1]]),
        ("g,loss\n0.5,9.5\n1.5,8.5\n", {"skip": "loss"}, [[0.5], [1.5]]),
    ],
)
def test_narrow_gradient_table_is_parsed_into_expected_rows(save_file, text, settings, rows):
    assert sx.load(save_file(text), **settings).rows.tolist() == rows


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CLEAN, {}, "requires the discount gamma"),
        (CLEAN, {"gamma": 0.9, "start": 7}, "start must name a state .0, 1, 2., got 7"),
        (CLEAN.replace("0.75", "0.5"), {"gamma": 0.9}, "state 0, action 1 sum to 0.75"),
        (CLEAN.replace("0.75", "high"), {"gamma": 0.9}, "line 3: the probability must be .* 'high'"),
        (CLEAN.replace("2,0,1", ",0,1"), {"gamma": 0.9}, "line 8: the state .* empty"),
        (CLEAN.replace("0.75", "0,75"), {"gamma": 0.9}, "line 3 has more cells"),
        (CLEAN.replace("probability", "chance"), {"gamma": 0.9}, "no probability column"),
        (CLEAN.partition("\n")[2], {}, "like a transition table, but no header"),
        (TABLE.assign(cost=1).to_csv(), {"gamma": 0.9}, "both a reward and a cost"),
        ("s;a;s';p;r\n0;0;0;1;1.000\n", {"gamma": 0.9}, "1.000 has an ambiguous separator"),
        ("s,a,s',p,r\nhome,0,Home,1,1\n", {"gamma": 0.9}, "differ only in letter case"),
        ("s,a,s',p,r\nhome,go,home,1,1\nhome,go.,home,1,1\n", {"gamma": 0.9}, "'go' and 'go.' differ only"),
        ("s,a,s',p,r\nab,0,\uff41b,1,1\n", {"gamma": 0.9}, "spacing or notation"),
        (
            "s,a,s',p,r\nriver,0,river,1,1\nrivre,1,river,1,0\n",
            {"gamma": 0.9, "start": "uniform"},
            "no incoming transitions",
        ),
        ("s,a,s',p,r\nriver,0,rivre,1,1\n", {"gamma": 0.9}, "not a misspelling of 'river'"),
        ("s,a,s',p,r\nriver,0,river,1,1\nrivre,1,river,1,0\n", {"gamma": 0.9}, "'rivre' has no incoming transitions"),
        ("a,b\n1.5,2.5\nnan,1.5\n0.5,\n", {}, "line 3: column a .* 'nan' .see also line 4"),
        ("nan,1.5\n1.5,2.5\n0.5,0.1\n", {}, "line 1: "),
        ("a,b\n,\n1.5,2.5\n0.5,0.1\n", {}, "line 2 may be a row of NaN"),
        (",a,b\n0,1.5,2.5\n1,,\n2,0.5,0.1\n", {}, "line 3: "),
        ("0.5,1.5,x\n1.5,2.5,0.1\n0.5,0.1,0.2\n", {}, "header or data"),
        ("0,1,2\n1,0,1\n1,1,0\n", {}, "header or data"),
        ("0,5\n1,25\n", {}, "one number or two"),
        (",a\ns0,0.5\ns1,1.5\nMean,1.0\n", {}, "line 4 summarises other rows"),
        (",a\n0,0.5\n1,1.5\nmean,1.0\n", {}, "line 4 summarises other rows"),
        ("g,fold\n0.5,3\n1.5,0\n0.1,3\n", {}, "skip=fold or keep=fold"),
        ("g,clock\n" + "".join(f"{x % 3}.5,{x}.25\n" for x in range(20)), {}, "skip=clock or keep=clock"),
        (FRAME.set_axis([0.1, 0.2, 0.5], axis=1).to_csv(index=False), {}, "header or data"),
        (FRAME.set_axis([2, 3, 4], axis=1).assign(name="x").to_csv(index=False), {}, "header or data"),
        ("# index of gradients\n" + HEADERLESS.replace(",", " "), {}, "skip=index or keep=index"),
        (CLEAN, {"gamma": 0.9, "skip": "rewrad"}, "did you mean 'reward'"),
        ("a,b,c\n4,8,2\n" + HEADERLESS, {}, "header or data"),
        (TABLE.assign(over=TABLE.reward > 1).to_csv(), {"gamma": 0.9}, "rename it to done, .* skip=over"),
        ("s,a,s',p,r\n0.5,0,0.50,1,1\ngoal,0,goal,1,0\n", {"gamma": 0.9}, "'0.5' and '0.50' differ only"),
        ("s,a,s',p,r\nriver,0,\x1b[31mriver\x1b[0m,1,1\n", {"gamma": 0.9}, "control character"),
        ("[0.5, 1.5, 2.5]\n[0.1, 0.2, 0.3]\n", {}, r"column 1 must be .* '\[0.5'.* skip=1"),
        ("0,5 1,25\n0,75 1,5\n", {}, "column 2 must be .* '5 1'"),
        ("title\n\na,b\n" + "0.5,1.5\n" * 300 + "1,2,3\n", {}, "line 304: expected 2 columns, found 3"),
        ("tïtle\n\na,b\n" + "0.5,1.5\n" * 300 + "1,2,3\n", {}, "line 304: expected 2 columns, found 3"),
        (HEADERLESS, {"gamma": 0.9}, "gamma does not apply to gradient estimates"),
        (CLEAN.replace("0.75", "0.746"), {"gamma": 0.9}, "sum to 0.996, not 1.* normalise_within=0.004"),
        ("1,0,1,1,0\n" + CLEAN, {"gamma": 0.9}, "line 1 is a row above the header"),
        (CLEAN + "#2,1,2,1,7\n", {"gamma": 0.9}, "'2' and '#2' differ only"),
        (CLEAN + "2\n", {"gamma": 0.9}, "line 10: the state .* empty"),
        ('s,a,s\',p,r\nx,go,y,1,0\n",stay,x,1,1\n",back,y,1,2\n', {"gamma": 0.9}, "line 3: the state must be"),
        (TABLE.assign(discount=TABLE.probability).to_csv(), {"gamma": 0.9}, "'discount' varies by row"),
        ("a,b\n0.5,oops\n1.5,2.5\n0.5,0.1\n", {}, "line 2 .* header or data"),
        (HEADERLESS + "#N/A,#N/A,#N/A\n", {}, "line 13: "),
        (FRAME.set_axis(["g0", "g1", "beta"], axis=1).to_csv(), {}, "skip=beta or keep=beta"),
        (FRAME.set_axis(["pos", "vel", "acc"], axis=1).to_csv(), {}, "skip=acc or keep=acc"),
        (FRAME.set_axis(["grad_0", "grad_1", "grad_max"], axis=1).to_csv(), {}, "skip=grad_max or keep=grad_max"),
        ("# gradients of loss\n" + HEADERLESS.replace(",", " "), {}, "skip=loss or keep=loss"),
        pytest.param("9" * 5000 + ",1,2\n" + HEADERLESS, {}, "line 1", id="integer of 5000 digits"),
        ("a b\n \x1c 0.5 1.5\n0.25 2.5\n", {}, "line 2: expected 2 columns, found 3"),
        ("s a s' p r\n0 \xa0 0 0 1 0.5\n", {"gamma": 0.9}, "line 2: expected 5 columns, found 6"),
        ("", {}, "empty"),
        (b"PK\x03\x04\0\0\xff\0\0\x81", {}, "not a text file"),
    ],
)
def test_invalid_or_ambiguous_table_raises_input_error(save_file, text, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        sx.load(save_file(text), **settings)
    assert "\n" not in str(caught.value)


@pytest.fixture(params=["npz", "mat"])
def save_archive(request, tmp_path):
    def write_archive(**arrays):
        path = tmp_path / f"arrays.{request.param}"
        np.savez(path, **arrays) if request.param == "npz" else io.savemat(path, arrays)
        return path

    return write_archive


def test_mdp_axis_order_is_inferred_unless_ambiguous(save_archive):
    expected, mean_reward = sx.TabularProblem(P, R, gamma=0.9), (P * R).sum(axis=2)
    for order in [(0, 1, 2), (1, 0, 2), (0, 2, 1)]:
        assert_same_gradient(sx.load(save_archive(P=P.transpose(order), R=R.transpose(order)), gamma=0.9), expected)
        assert_same_gradient(sx.load(save_archive(P=P.transpose(order), R=mean_reward, discount=0.9)), expected)
    transitions, rewards = np.random.default_rng(0).dirichlet(np.ones(2), (2, 2)), np.array([[1, 0], [3, 2]], np.uint8)
    with pytest.raises(InputError, match=r"ambiguous.*pymdptoolbox"):
        sx.load(save_archive(P=transitions, R=rewards), gamma=0.9)
    problem = sx.load(save_archive(P=transitions, cost=rewards), gamma=0.9, axes="actions-first")
    assert_same_gradient(problem, sx.TabularProblem(transitions.transpose(1, 0, 2), -1.0 * rewards, gamma=0.9))


def test_matlab_struct_with_cell_array_loads_as_mdp(tmp_path):
    cells = np.empty(2, object)
    cells[:] = [sparse.csc_array(P[:, a]) for a in range(2)]
    io.savemat(tmp_path / "mdp.mat", {"mdp": {"P": cells, "R": (P * R).sum(axis=2)}})
    assert_same_gradient(sx.load(tmp_path / "mdp.mat", gamma=0.9), sx.TabularProblem(P, R, gamma=0.9))
    io.savemat(tmp_path / "mdp.mat", {"P": P, "R": R, "start": 1})
    with pytest.raises(InputError, match="0-based or 1-based"):
        sx.load(tmp_path / "mdp.mat", gamma=0.9)


A, B = np.array([[1, 1], [0, 1]], np.uint8), np.array([[0], [1]], np.uint8)
ROLLOUT_SETTINGS = {"s0": [1.0, 0.0], "horizon": 10, "noise": 0.1}
DISCRETISED = sx.lqr(
    [[1, 0.1], [0, 1]], [[0.005], [0.1]], np.eye(2), 1, K=[[1, 2]], **ROLLOUT_SETTINGS
)  # a double integrator


def test_regulator_archive_matches_lqr_problem(save_archive):
    path = save_archive(A=A, B=B, Q=np.eye(2, dtype=np.int16), R=np.uint8(2), K=[0.2, 0.8], x0=[[1], [0]], horizon=10)
    assert_same_gradient(sx.load(path), sx.lqr(1.0 * A, 1.0 * B, np.eye(2), 2, K=[[0.2, 0.8]], **ROLLOUT_SETTINGS))
    assert not compute_gradient(sx.load(path, sigma=0, x0=0)).any()
    continuous = {"A": [[0, 1], [0, 0]], "B": B, "K": [[1, 2]]}
    assert_same_gradient(sx.load(save_archive(**continuous), dt=0.1, **ROLLOUT_SETTINGS), DISCRETISED)
    for overrides, message in [
        ({}, "suggest a continuous-time"),
        ({"K": [[-1, 2]]}, "suggest a continuous-time"),
        ({"Ts": 0}, "requires the time step dt"),
        ({"Sigma": 0.01}, "a noise scale or a noise covariance"),
    ]:
        with pytest.raises(InputError, match=message):
            sx.load(save_archive(**continuous | overrides))


def test_discretisation_overflow_error_reports_dt(save_archive):
    with pytest.raises(InputError, match=r"A \* dt overflows for dt=1000"):
        sx.load(save_archive(Ac=A, Bc=B), dt=1000)


def test_internal_value_error_is_not_reported_as_invalid_input(save_file, monkeypatch):
    monkeypatch.setattr("samplecx.readers.tables.gradients.find_header", lambda *arguments: int("internal"))
    with pytest.raises(ValueError, match="internal") as caught:
        sx.load(save_file(HEADERLESS))
    assert not isinstance(caught.value, InputError)


def test_default_gain_is_stabilising_suboptimal_and_recorded_in_settings(save_archive):
    problem = sx.load(save_archive(A=A, B=B, Q=np.eye(2), R=1))
    np.testing.assert_allclose(problem.settings["theta"], control.dlqr(A * 1.0, B, np.eye(2), 10)[0][0], rtol=1e-5)
    assert problem.settings["K"] == "optimal-for-10R"
    assert np.linalg.norm(compute_gradient(problem)) > 1
    assert_same_gradient(sx.load(problem.name, **problem.settings), problem)
    with pytest.raises(InputError, match="pass K"):
        sx.load(save_archive(A=1.5 * np.eye(2), B=B))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("create_system", [control.ss, signal.StateSpace])
def test_state_space_object_matches_discretised_regulator(create_system):
    continuous = create_system([[0, 1], [0, 0]], B, np.eye(2), np.zeros((2, 1)))
    sampled = continuous.sample(0.1) if create_system is control.ss else continuous.to_discrete(0.1)
    assert_same_gradient(sx.from_statespace(continuous, dt=0.1, K=[1, 2], **ROLLOUT_SETTINGS), DISCRETISED)
    assert_same_gradient(
        sx.from_statespace(sampled, K=np.matrix("1 2"), **ROLLOUT_SETTINGS | {"s0": np.matrix("1; 0")}), DISCRETISED
    )
    for system, settings, message in [
        (continuous, {}, "requires the time step dt"),
        (sampled, {"dt": 1}, "in discrete time with dt=0.1"),
    ]:
        with pytest.raises(InputError, match=message):
            sx.from_statespace(system, **settings)


def test_gradient_arrays_load_from_npy_and_archives(tmp_path, save_archive, monkeypatch):
    monkeypatch.setattr("samplecx.readers.archives._MIN_MAPPED_BYTES", 0)
    np.save(tmp_path / "g.npy", np.asfortranarray(GRADIENTS))
    assert (sx.load(tmp_path / "g.npy").rows == GRADIENTS).all()
    assert sx.load(save_archive(anything=GRADIENTS, truth=[1, 2, 3])).truth.tolist() == [1, 2, 3]
    layers = save_archive(w=GRADIENTS[:, :2], b=GRADIENTS[:, 2:])
    assert (sx.load(layers, key="all").rows == GRADIENTS).all()
    with pytest.raises(InputError, match="key=NAME"):
        sx.load(layers)


def test_pickled_data_is_rejected_without_unpickling(tmp_path, save_file, monkeypatch):
    objects = np.array([{}, {}])
    np.save(tmp_path / "g.npy", objects)
    np.savez(tmp_path / "g.npz", A=objects, B=objects)
    paths = [tmp_path / "g.npy", tmp_path / "g.npz", save_file(pickle.dumps(GRADIENTS), "g.pkl")]
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, None)
    for path in paths:
        with pytest.raises(InputError, match="does not unpickle"):
            sx.load(path)
    for suffix in ("npy", "npz", "mat", "xlsx"):
        with pytest.raises(InputError, match="the file is not"):
            sx.load(save_file(pickle.dumps(GRADIENTS), f"p.{suffix}"))


def test_file_over_size_limit_raises_input_error(save_file, monkeypatch):
    wide = "s,a,s',p,r\n" + "".join(f"{i},{i},0,1,0\n" for i in range(4000))
    with pytest.raises(InputError, match="over the limit"):
        sx.load(save_file(wide), gamma=0.9)
    monkeypatch.setattr("samplecx.readers.tables.parser.MAX_TEXT_BYTES", len(CLEAN) - 1)
    monkeypatch.setattr("samplecx.readers.archives.MAX_UNPACKED_BYTES", GRADIENTS.nbytes - 1)
    np.savez_compressed(compressed := save_file("", "g.npz"), GRADIENTS)
    for path in (save_file(CLEAN), compressed):
        with pytest.raises(InputError, match="over the limit"):
            sx.load(path)


def test_missing_file_raises_input_error():
    with pytest.raises(InputError, match="No such file"):
        sx.load("nowhere.csv")


def test_path_with_null_character_raises_input_error():
    with pytest.raises(InputError, match=r"cannot read .*null"):
        sx.load("a\0.npy")
    with pytest.raises(InputError, match=r"cannot read theta .*null"):
        sx.load("linear", theta="a\0.npy")


def test_missing_optional_dependency_error_includes_package_name(save_file, monkeypatch):
    for module, name, extra in [("openpyxl", save_file("", "a.xlsx"), "excel"), ("gymnasium", "gym:Taxi", "gymnasium")]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(InputError, match=rf"pip install 'samplecx\[{extra}\]'"):
            sx.load(name)


MODEL = """
import numpy as np
import samplecx as sx
from neighbour import DECAY

print("this must not reach standard output")

def make(beta=DECAY, horizon=10):
    step, reward = lambda s, a: beta * s + a, lambda s, a: -s[0] ** 2
    return sx.ControlProblem(step, reward, sx.LinearPolicy(-0.3), s0=[1], horizon=horizon, noise=0.1)

def coin(rng, size):
    return rng.integers(0, 2, size)

problem = make()
"""


@pytest.mark.integration
def test_python_model_receives_settings_from_api_and_cli(save_file, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path, _ = save_file(MODEL, "model.py"), save_file("DECAY = 0.9", "neighbour.py")
    assert_same_gradient(sx.load(path), sx.load("linear"))
    assert_same_gradient(sx.load(f"{path}:problem", T=4, sigma=1), sx.load("linear", horizon=4, sigma=1))
    assert_same_gradient(sx.load(f"{path}:make", beta=0.5, theta=[0.1]), sx.load("linear", beta=0.5, theta=0.1))
    assert_same_gradient(
        sx.load(f"{path}:make", beta=0.5, sigma=1, T=3), sx.load("linear", beta=0.5, sigma=1, horizon=3)
    )
    assert load_problem_and_estimator(f"{path}:coin", None, {"truth": 0.5})[1] is None
    assert "beta" in list_setting_names(f"{path}:make")
    result = json.loads(cli("n", "model.py:make", "--set", "beta=0.5", "--eps", 0.2, "--json").stdout)
    assert result["n"] == sx.sample_complexity(sx.load("linear", beta=0.5), eps=0.2).n
    assert (result["problem"], result["settings"]["beta"]) == ("model.py:make", 0.5)
    with pytest.raises(InputError, match="did you mean 'problem'"):
        sx.load(f"{path}:problme")
    with pytest.raises(InputError, match=r"broken\.py, line 2 .*ZeroDivisionError"):
        sx.load(save_file("x = 0\n1 / x", "broken.py"))


@pytest.mark.slow
def test_documented_examples_print_expected_labels(save_file, capsys):
    paths = (Path(__file__).parents[2] / f"docs/{name}.md" for name in ("files", "gradients", "simulators"))
    page = "".join(path.read_text(encoding="utf-8") for path in paths)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert re.findall(r"(\w+) at 95%", capsys.readouterr().out) == ["certified", "conditional", "certified"]
    expected = -2 * names["ys"][:, None] * np.column_stack([np.ones(2000), names["xs"]])
    np.testing.assert_allclose(names["rows"], expected, rtol=1e-5)
    assert sx.load(save_file(*re.findall(r"```csv\n(.*?)```", page, re.DOTALL)), gamma=0.9).settings["start"] == "shore"


def test_is_python_model_detects_problem_names_that_execute_code():
    assert all(map(is_python_model, ["m.py:p", "dir/M.PY", " gym:module:Env-v0"]))
    assert not any(map(is_python_model, ["gym:Taxi-v4", "m.csv", "linear"]))
