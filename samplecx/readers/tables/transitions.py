"""The reader of tables with one transition in each row: state, action, next state, probability, reward."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from samplecx import validation
from samplecx.errors import InputError
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.readers.base import ProblemBuilder
from samplecx.readers.episodes import (
    SETTING_NAMES,
    Episodes,
    build_terminal_setting,
    is_sequence,
    parse_terminal_setting,
)
from samplecx.readers.tables import cells
from samplecx.readers.tables.parser import Line, Table
from samplecx.readers.tables.rows import Rows, find_columns

_SPELLINGS = {
    "state": "state s from statefrom fromstate currentstate current source src st s0",
    "action": "action a act at",
    "next_state": "nextstate statenext stateto tostate to next sprime stateprime sp snext nexts ns s2 s1 st1 newstate "
    "successor successorstate destination dest dst target",
    "probability": "probability prob p pr proba transitionprobability transitionprob transprob",
    "reward": "reward r rew rt payoff",
    "cost": "cost c",
    "done": "done isdone terminal isterminal terminated isterminated terminate termination absorbing isabsorbing "
    "end isend ended episodeend endofepisode endepisode episodedone final isfinal finished terminalstate",
    "model": "outcome model",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_REQUIRED_ROLES = ("state", "action", "next_state", "probability", "reward")
REQUIRED_COLUMNS = ", ".join(_REQUIRED_ROLES)
_SETTING_COLUMN = re.compile(r"gamma|discount|start|initial", re.IGNORECASE)
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})([.,]\d+)?")
_MAX_LETTER_COLUMNS = 10  # a wider table whose columns are a, b, c, … contains gradients
_MAX_INTEGER_DIGITS = 18  # longer labels may not fit in int64
_SUM_ROUNDING_ERROR = 1e-12


def _get_column_role(cell: str) -> str | None:
    without_unit = re.sub(r"\(.*\)|\[.*\]|^'(.*)'$", r"\1", cell.lower())
    name = re.sub("[^a-z0-9]", "", re.sub("['\u2019\u2032]", "prime", without_unit))
    return _ROLES.get(name) or _ROLES.get(name.removeprefix("id").removesuffix("id").removesuffix("s") or name)


def find_header(table: Table) -> Line | None:
    """Return the line of `table` that names the most roles, if two required roles have full names or four have any."""

    def count_roles(line: Line) -> int:
        roles = {role: cell for cell in line.cells[:100] if (role := _get_column_role(cell))}
        word_count = sum(len(cell) > 3 for role, cell in roles.items() if role in _REQUIRED_ROLES[:4])
        return len(roles) if word_count >= 2 or (len(roles) >= 4 and len(line.cells) <= _MAX_LETTER_COLUMNS) else 0

    header = max(table.head, key=lambda line: (count_roles(line), line.number not in table.comments))
    return header if count_roles(header) else None


def _assign_columns(labels: list[str | int], skipped: list[int]) -> dict[str, int]:
    """Map each role to its column in `labels`. A full name ("state") takes precedence over a synonym ("source")."""
    roles = [None if index in skipped else _get_column_role(str(label)) for index, label in enumerate(labels)]
    columns = {}
    for role in filter(None, dict.fromkeys(roles)):
        matches = [index for index in range(len(roles)) if roles[index] == role]
        matches = [index for index in matches if role.split("_")[-1][:4] in str(labels[index]).lower()] or matches
        if len(matches) > 1:
            names = validation.format_list([labels[index] for index in matches])
            raise InputError(f"the columns {names} all match the {role} role; list all but one in --set skip=")
        columns[role] = matches[0]
    if "cost" in columns and "reward" in columns:
        names = validation.format_list([labels[columns["reward"]], labels[columns["cost"]]])
        raise InputError(f"the table has both a reward and a cost column ({names}); list one in --set skip=")
    if missing := [x for x in _REQUIRED_ROLES if x not in columns and (x != "reward" or "cost" not in columns)]:
        raise InputError(
            f"the header ({validation.format_list(labels)}) has no {missing[0]} column; a transition table requires "
            f"{REQUIRED_COLUMNS} or cost; to read the columns as gradient coordinates, pass --set keep=all"
        )
    return columns


def read_transitions(table: Table, header: Line, model: object, skip: object, tolerance: object) -> ProblemBuilder:
    """Read the MDP below `header`. Probabilities whose sum is within `tolerance` of 1 are normalised."""
    rows = Rows(table, header.number, [header])
    names = rows.align_header(header.cells)
    labels = [name or index + 1 for index, name in enumerate(names)]
    columns = _assign_columns(labels, skipped := find_columns(skip, labels))
    rows.drop_footer([columns[role] for role in _REQUIRED_ROLES[:3]])
    if (is_too_long := rows.frame.iloc[:, len(names) :].notna().any(axis=1).to_numpy()).any():
        raise InputError(
            f"line {rows.line_numbers[is_too_long.argmax()]} has more cells than the header's {len(names)}; "
            "add a column name, or quote any number that contains a comma"
        )
    _reject_rows_above_header(table, header, columns)
    unused = [x for x in range(len(names)) if x not in columns.values() and (names[x] or rows.frame[x].count())]
    for column in unused:
        if column not in skipped and (column or names[0]):  # an unnamed first column is the index
            _reject_model_column(rows, column, labels[column])
    _select_model(rows, columns.get("model"), model)
    episodes = _parse_episodes(rows, columns)
    if max_error := validation.validate_float("normalise_within", tolerance, minimum=0, maximum=0.5):
        sums = pd.Series(episodes.probability).groupby([episodes.state, episodes.action]).transform("sum").to_numpy()
        divisors = np.where(np.abs(sums - 1) <= max_error + _SUM_ROUNDING_ERROR, sums, 1)
        episodes = replace(episodes, probability=episodes.probability / divisors)
    report = {"skip": [labels[index] for index in unused], "normalise_within": tolerance, **rows.build_skip_settings()}
    return ProblemBuilder(partial(_build_problem, episodes, max_error), SETTING_NAMES, "an MDP", report)


def _parse_episodes(rows: Rows, columns: dict[str, int]) -> Episodes:
    states, state_names = _encode_labels(rows, [columns["state"], columns["next_state"]], "state")
    actions, action_names = _encode_labels(rows, [columns["action"]], "action")
    roles = [role for role in ("probability", "reward", "cost", "done") if role in columns]
    values = rows.parse_numbers(indices := [columns[role] for role in roles])
    reward = 0.0 - values[:, 1] if "cost" in columns else values[:, 1]
    is_valid = np.column_stack([np.isfinite(values[:, 0]), reward < np.inf])  # a reward of -inf masks the action
    rows.validate_cells(is_valid, indices, [f"the {role}" for role in roles], "a finite number")
    rows.validate_cells((values[:, 2:] == 0) | (values[:, 2:] == 1), indices[2:], ["the done flag"], "true or false")
    done = values[:, 2] == 1 if "done" in columns else None
    return Episodes(states[:, 0], actions[:, 0], states[:, 1], values[:, 0], reward, done, state_names, action_names)


def _build_problem(episodes: Episodes, tolerance: float, terminal: object = (), **settings: Any) -> TabularProblem:
    if tolerance and is_sequence(settings.get("start")):
        start = validation.validate_array("start", settings["start"])
        if abs(start.sum() - 1) <= tolerance + _SUM_ROUNDING_ERROR:
            settings["start"] = (start / start.sum()).tolist()
    problem = episodes.build_problem(terminal=parse_terminal_setting(terminal), **settings)
    rowless = itertools.compress(episodes.state_names, ~episodes.has_actions)
    report = build_terminal_setting(problem.settings.get("terminal", []), list(rowless))
    return problem.with_metadata(settings={**problem.settings, **report})


def _reject_rows_above_header(table: Table, header: Line, columns: dict[str, int]) -> None:
    for number, row in table.head:
        is_candidate = number < header.number and number not in table.comments and len(row) > max(columns.values())
        if is_candidate and cells.parse_number(row[columns["probability"]].replace(",", "."), ".") <= 1:
            raise InputError(f"line {number} is a row above the header; move it or pass --set skip_lines={number}")


def _reject_model_column(rows: Rows, column: int, label: str | int) -> None:
    """Reject the unused `column` if it may affect the MDP: a termination flag, or a setting that varies by row."""
    values = [cells.parse_number(str(value), ".") for value in rows.frame[column].dropna().unique()[:10]]
    if set(values) == {0, 1} and len(rows.frame) > 2:  # two rows may be numbered 0 and 1
        raise InputError(
            f"the column {label!r} may flag the transitions that terminate an episode; "
            f"if so, rename it to done, and if not, pass --set skip={label}"
        )
    if len(values) > 1 and _SETTING_COLUMN.match(str(label)):
        raise InputError(f"column {label!r} varies by row, which is unsupported; to ignore it, pass --set skip={label}")


def _select_model(rows: Rows, column: int | None, model: object) -> None:
    """Restrict `rows` to those whose cell in `column` equals `model`."""
    if column is None:
        if model is not None:
            raise InputError(f"model={model!r} requires a column named idoutcome or model, but the table has none")
        return
    codes, values = _encode_labels(rows, [column], "model")
    if str(model) in (names := list(map(str, values))):
        rows.frame = rows.frame[codes[:, 0] == names.index(str(model))]
    elif model is not None or len(names) > 1:
        raise InputError(f"model={model} matches none of the models {validation.format_list(names)}; pass --set model=")


def _encode_labels(rows: Rows, columns: list[int], kind: str) -> tuple[np.ndarray, Sequence[str | int]]:
    """Return codes [row, column] for `columns`, and their labels: integers sorted, others in order of appearance."""
    if all(rows.is_numeric[column] for column in columns):
        values = rows.frame[columns].to_numpy()
        if values.dtype.kind == "i" or ((values == values.round()) & (np.abs(values) < 2**53)).all():
            return _encode_integers(values.astype(np.int64, copy=False))
    codes, names = rows.factorize_columns(columns)
    if not (is_named := np.array([name.strip('"') != "" for name in names])).all():  # a lone quote is a ditto mark
        rows.validate_cells(is_named[codes], columns, [f"the {kind}"] * 2, "a number or a name")
    if all(map(cells.is_integer, names)) and max(map(len, names)) <= _MAX_INTEGER_DIGITS:
        return _encode_integers(np.array(list(map(int, names)))[codes])
    return _merge_equivalent_labels(codes, names, kind)


def _encode_integers(values: np.ndarray) -> tuple[np.ndarray, list[int]]:
    if values.min() >= 0 and values.max() < 4 * values.size:  # a lookup is several times faster than hashing
        is_used = np.zeros(values.max() + 1, bool)
        is_used[values] = True
        return values if is_used.all() else (np.cumsum(is_used) - 1)[values], np.flatnonzero(is_used).tolist()
    codes, names = pd.factorize(values.ravel("F"), sort=True)
    return codes.reshape(values.shape, order="F"), names.tolist()


def _merge_equivalent_labels(codes: np.ndarray, names: list[str], kind: str) -> tuple[np.ndarray, list[str]]:
    """Merge the `names` that denote the same integer, and reject other equivalent names as a typo.

    Names are compared by value, or without case, spacing, enclosing punctuation and Unicode form. Single letters may
    differ in case, and states may differ otherwise if each is both a source and a successor, as 1.1 and 1.10 can be.
    """
    if re.search(pattern := r"[\0-\10\16-\37]", text := "\n".join(names)):
        name = next(name for name in names if re.search(pattern, name))
        raise InputError(f"the {kind} {name!r} contains a control character; remove it")
    texts = re.sub(r"[^\S\n]+", " ", unicodedata.normalize("NFKC", text).lower()).split("\n")
    texts = [text.lstrip('#" ').rstrip('."') or text for text in texts]
    keys = [float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else text for text in texts]
    if len(first_codes := dict(zip(keys[::-1], reversed(range(len(keys))), strict=True))) == len(keys):
        return codes, names
    merged = np.arange(len(names))
    is_connected = (kind == "state") & np.all([np.bincount(x, minlength=len(names)) > 0 for x in codes.T], axis=0)
    for code, (name, key) in enumerate(zip(names, keys, strict=True)):
        if (first := first_codes[key]) == code:
            continue
        other = names[first]
        if isinstance(key, float) and key.is_integer() and _DECIMAL.fullmatch(name) and _DECIMAL.fullmatch(other):
            merged[code] = first
        elif not (len(name) == 1 if other.lower() == name.lower() else is_connected[first] and is_connected[code]):
            raise InputError(
                f"the {kind}s {other!r} and {name!r} differ only in letter case, spacing or notation; "
                "use identical labels, or rename one"
            )
    is_kept = merged == np.arange(len(names))
    return (np.cumsum(is_kept) - 1)[merged][codes], list(itertools.compress(names, is_kept))
