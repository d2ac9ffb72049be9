"""Interpretation of an archive's variables as a regulator (A, B), an MDP (P, R) or gradient estimates."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from samplecx import validation
from samplecx.errors import InputError
from samplecx.problems.base import Problem
from samplecx.problems.mdp.problem import TabularProblem, build_terminal_mask
from samplecx.problems.mdp.transitions import Transitions
from samplecx.problems.samples.array import from_samples
from samplecx.readers import statespace
from samplecx.readers.archives import Archive
from samplecx.readers.base import ProblemBuilder
from samplecx.readers.episodes import (
    MAX_LISTED_STATES,
    build_terminal_setting,
    is_sequence,
    parse_terminal_setting,
    require_discount,
)
from samplecx.readers.variables import Rule, Variables

REGULATOR_SETTINGS = "E Q R N K s0 horizon noise start_noise observation_noise gamma dt continuous".split()  # noqa: SIM905
MDP_SETTINGS = ["gamma", "horizon", "start", "target", "terminal", "normalise_within", "axes"]
_AXIS_ORDERS = {"states-first": (0, 1, 2), "actions-first": (1, 0, 2), "actions-last": (0, 2, 1)}
_LAYOUTS = {"states-first": "P[s, a, s']", "actions-first": "P[a, s, s'], as in pymdptoolbox"}
_LAYOUTS["actions-last"] = "P[s, s', a], as in MATLAB's toolbox"
_TRANSITION_NAMES, _REWARD_NAMES = "(?i:P|T|transitions?)", "R|(?i:rewards?|costs?)"
_SUFFIX_PAIRS = [("d", "d"), ("", ""), ("c", "c"), ("d", ""), ("c", ""), ("", "d"), ("", "c")]  # of A and B, in order
_COMMON_RULES = [
    Rule("gamma", "(?i:gamma|discount(_?factor)?)", lambda x: x.size == 1),
    Rule("horizon", "(?i:horizon)"),
    Rule("horizon", "T|H|N|(?i:n(um)?_?steps|t_?(f|final|end|max))", lambda x: x.size == 1 and x > 0, "the horizon"),
]


def _is_step_count(value: np.ndarray) -> bool:
    return value.size == 1 and value.item() > 1 and value.item().is_integer()


def read_archive(archive: Archive, is_matlab: bool, key: object, skip: object) -> ProblemBuilder:
    """Return the builder of the problem in `archive`. `key`, if set, selects arrays of gradient estimates."""
    archive = {name: cache(load) for name, load in archive.items()}
    variables = Variables(archive, skip)
    if key is None:
        has_rewards = variables.find_names(f"{_REWARD_NAMES}|r")
        is_mdp = has_rewards and variables.find_names(_TRANSITION_NAMES, lambda x: x.ndim == 3)
        a_names, b_names = (variables.find_names(f"(?i:{name}[cd]?)") for name in "AB")
        if a_names and b_names and not (is_mdp and variables.read_array(a_names[0]).size == 1):
            return ProblemBuilder(partial(_build_regulator, archive, skip), REGULATOR_SETTINGS, "a regulator")
        if is_mdp:
            return ProblemBuilder(partial(_build_mdp, archive, skip, is_matlab), MDP_SETTINGS, "an MDP")
    return _read_gradients(variables, key)


def _read_gradients(variables: Variables, key: object) -> ProblemBuilder:
    archive = variables.archive
    stored_truth = variables.read_setting("truth", variables.find_names("(?i:truth)"))
    names = [name for name in variables.names if name not in variables.used]
    if key is not None and (key != "all" or "all" in archive):
        names = [name for part in validation.parse_names(key) for name in variables.expand_name(str(part))]
    elif key is None and len(names) != 1:
        names = variables.find_names("(?i:grads?|gradients?)") or variables.find_names("(?i:samples|G)")
    if not names or (key is None and len(names) > 1):
        raise InputError(
            f"the file contains {validation.format_list(list(archive)) or 'no variables'}, but a regulator requires "
            "A and B, and an MDP R and a 3-D P; for gradients, pass --set key=NAME, or key=all for every array"
        )
    values = [archive[name]() for name in names]
    try:
        parts = [np.atleast_1d(value) for value in values]
        rows = parts[0] if len(parts) == 1 else np.hstack([part.reshape(len(part), -1) for part in parts])
    except ValueError, TypeError:
        shapes = [f"{name} {getattr(x, 'shape', '(cell array)')}" for name, x in zip(names, values, strict=True)]
        listed = validation.format_list(shapes)
        raise InputError(f"expected numeric arrays with equal row counts, got {listed}") from None
    variables.used.update(names)
    factory = partial(from_samples(rows).with_truth, truth=stored_truth)
    return ProblemBuilder(factory, ["truth"], "gradient estimates", variables.build_skip_settings())


def _list_regulator_rules(n: int, m: int, suffix: str, has_time_step: bool) -> list[Rule]:
    """Return the rules for `n` states and `m` inputs. One-letter names are case-sensitive, as in MATLAB."""

    def build_shape_test(*shapes: tuple[int, int]) -> Callable[[np.ndarray], bool]:
        return lambda value: np.atleast_2d(value).shape in shapes

    is_square = build_shape_test((n, n))
    is_cross = build_shape_test((n, m), (m, n))
    is_noise = build_shape_test((n, n), (1, n), (1, 1))
    shapes = {"Q": (n, n), "R": (m, m), "K": (m, n)}
    return [
        *(Rule(name, name) for name in shapes),
        *(Rule(name, f"(?i:{name.replace('_', '_?')})") for name in ("start_noise", "observation_noise")),
        Rule("s0", "(?i:[sx]_?(0|init))"),
        Rule("noise", "(?i:noise)|(?-i:sigma)"),
        Rule("horizon", "T|H", lambda x: _is_step_count(x) and not has_time_step),  # else T may be in seconds
        Rule("E", "Ed" if suffix == "d" else "Ec?", lambda x: is_square(x) and n > 1),
        Rule("N", "N", lambda x: (is_cross(x) and n * m > 1) or not x.any()),
        Rule("N", "S", lambda x: is_cross(x) and n != m),  # a square S could solve the Riccati equation
        Rule("E", "[EM]d" if suffix == "d" else "[EM]c?", is_square, "the descriptor matrix E"),
        Rule("N", "N|S", is_cross, "the cross weight N"),
        *(Rule(name, name.lower(), build_shape_test(x), name) for name, x in shapes.items() if x != (1, 1)),
        Rule("noise", "W|Q[nw]|(?i:sigma_?w?|noise_?(std|cov|var))", is_noise, "a noise scale or a noise covariance"),
        Rule("", "Q_?([fNT]|final|terminal)", np.any, "a terminal weight, which lqr does not support"),
        Rule("", "(?i:(input_?)?delay)", np.any, "a delay, which lqr does not support"),
        *_COMMON_RULES,
    ]


def _read_system_matrices(variables: Variables) -> tuple[np.ndarray, np.ndarray, str]:
    """Return A and B from `variables`, and A's name suffix: "d" (discrete time), "c" (continuous time) or ""."""
    for a_suffix, b_suffix in _SUFFIX_PAIRS:
        if (a_names := variables.find_names(f"A{a_suffix}")) and (b_names := variables.find_names(f"B{b_suffix}")):
            A, B = variables.read_setting("A", a_names), variables.read_setting("B", b_names)
            return *statespace.validate_system(A, B), a_suffix
    names = validation.format_list(variables.find_names("[AB][cd]?"))
    raise InputError(f"the variables {names} mix discrete and continuous time; expected Ad with Bd, or Ac with Bc")


def _build_regulator(archive: Archive, skip: object, dt: Any = None, continuous: Any = None, **given: Any) -> Problem:
    variables = Variables(archive, skip)
    if not (variables.find_names("A[cd]?") and variables.find_names("B[cd]?")):
        variables = Variables(archive, skip, re.IGNORECASE)
    A, B, suffix = _read_system_matrices(variables)
    stored_dt = variables.read_setting("dt", variables.find_names("(?i:Ts)") or variables.find_names("(?i:dt)"))
    stored_dt = None if stored_dt is None else validation.validate_float("the file's time step", stored_dt)
    has_time_step = dt is not None or stored_dt not in (None, 1, -1)
    settings = variables.fill_settings(given, _list_regulator_rules(len(B), B.shape[1], suffix, has_time_step))
    if (E := settings.pop("E", None)) is not None:
        A, B = statespace.apply_descriptor_matrix(A, B, E)
    if continuous is None:  # as in MATLAB and python-control, a stored time step of 0 means continuous time
        continuous = suffix == "c" or (not suffix and (stored_dt == 0 or (dt is not None and stored_dt is None)))
        remedy = "pass --set continuous=true --set dt=SECONDS for dx/dt = Ax + Bu, and otherwise continuous=false"
        if not continuous and dt not in (None, stored_dt):
            raise InputError(f"dt={dt} was passed, but the file declares A and B as discrete-time matrices; {remedy}")
        if not continuous and not suffix and statespace.is_likely_continuous(A, B, settings.get("K")):
            raise InputError(f"the eigenvalues or structure of A and B suggest a continuous-time system; {remedy}")
    continuous = validation.validate_bool("continuous", continuous)
    dt = stored_dt if dt is None and stored_dt and stored_dt > 0 else dt
    problem = statespace.build_regulator(A, B, continuous, dt=dt, **settings)
    sources = {name: source for name, source in variables.sources.items() if name in ("E", "Q", "R", "N", "K")}
    report = {**sources, "continuous": continuous, **variables.build_skip_settings()}
    return problem.with_metadata(settings={**problem.settings, **report})


def _list_mdp_rules(state_count: int) -> list[Rule]:
    return [
        *(Rule(name, f"(?i:{name})") for name in ("theta", "features")),
        Rule("start", "(?i:s_?0|mu_?0|isd|start|(start|init|initial)_?(state|dist|distribution|state_distrib))"),
        Rule("terminal", "(?i:(is_?)?terminal(s|_?states?)?)"),
        Rule("horizon", "T|H", _is_step_count),
        Rule("start", "(?i:mu|rho_?0?|[dpx]_?0|init(ial)?)", lambda x: x.size == state_count, "the start distribution"),
        Rule("terminal", "(?i:dones?|terminated|(absorbing|goal)(_?states?)?)", np.size, "the terminal states"),
        Rule("", "(?i:(action_?)?mask|(available|valid|allowed)(_?actions)?)", np.size, "an unsupported action mask"),
        *_COMMON_RULES,
    ]


def _build_mdp(archive: Archive, skip: object, is_matlab: bool, axes: object = None, **given: Any) -> Problem:
    variables = Variables(archive, skip)
    axes, transitions, R = _read_transitions(variables, axes, given.get("normalise_within", 0))
    state_count, available = transitions.state_count, transitions.action_mask
    settings = variables.fill_settings(given, _list_mdp_rules(state_count))
    require_discount(settings.get("gamma"))
    start = settings.pop("start", 0)
    terminal = parse_terminal_setting(settings.pop("terminal", ()))
    is_mask = len(terminal) == state_count > 2 and all(value in (0, 1) for value in terminal)
    for name, is_index in (("start", not is_sequence(start)), ("terminal", not is_mask)):
        if is_matlab and is_index and (source := variables.sources.get(name)):
            raise InputError(f"variable {source} may be 0-based or 1-based; pass 0-based indices in --set {name}=")
    is_terminal = build_terminal_mask(terminal, state_count)
    has_no_action = ~available.any(axis=1)
    has_reward = np.isfinite(R) & (R != 0) if R.ndim == 2 else transitions.mean_reward != 0
    if states := np.flatnonzero(has_no_action & ~is_terminal & has_reward.any(axis=1)).tolist():
        raise InputError(
            f"state {states[0]} has a reward but no transitions, and terminal states yield no reward; move the reward "
            f"to the transitions into it, or pass --set terminal={validation.format_list(states).replace(', ', ',')}"
        )
    weights = validation.validate_array("start", start) if is_sequence(start) else start
    weights = np.full(state_count, 1 / state_count) if isinstance(start, str) and start == "uniform" else weights
    problem = TabularProblem(transitions, start=weights, terminal=is_terminal, **settings)
    is_long_mask = is_terminal.sum() > MAX_LISTED_STATES and is_terminal[has_no_action].all()
    dropped = {"R[terminal]": has_reward[is_terminal], "R[unavailable]": has_reward[~available & ~is_terminal[:, None]]}
    reported_start = variables.sources.get("start", start) if is_sequence(start) else start
    report = {
        **validation.filter_serializable_settings({"start": reported_start}),
        **build_terminal_setting(np.flatnonzero(is_terminal).tolist(), np.flatnonzero(has_no_action).tolist()),
        **({"terminal": variables.sources["terminal"]} if is_long_mask and "terminal" in variables.sources else {}),
        "axes": axes,
        **variables.build_skip_settings(*(name for name, mask in dropped.items() if mask.any())),
    }
    return problem.with_metadata(settings={**problem.settings, **report})


def _read_transitions(variables: Variables, axes: object, tolerance: object) -> tuple[str, Transitions, np.ndarray]:
    """Return the unique axis order for which P and R in `variables` form an MDP, that MDP, and the reward array."""
    P = variables.read_setting("P", variables.find_names(_TRANSITION_NAMES, lambda x: x.ndim == 3))
    R = np.array(variables.read_setting("R", variables.find_names(_REWARD_NAMES) or variables.find_names("r")))
    R = np.asarray(0.0 - R) if "cost" in variables.sources["R"].lower() else R
    is_p_cell, is_r_cell = (isinstance(variables.archive[variables.sources[name]](), list) for name in "PR")
    # If only one of P and R is a cell array (a matrix per action), the other has the axis order of MATLAB's toolbox.
    reward_orders = [] if is_p_cell == is_r_cell else ["actions-first" if is_r_cell else "actions-last", *_AXIS_ORDERS]
    tolerance = validation.validate_float("normalise_within", tolerance, minimum=0, maximum=0.5)
    axes = "actions-first" if axes is None and is_p_cell else axes
    valid, errors = [], []
    for name in _AXIS_ORDERS if axes is None else [validation.validate_choice("axes", axes, _AXIS_ORDERS)]:
        oriented = P.transpose(_AXIS_ORDERS[name])
        state_count, action_count, successor_count = shape = oriented.shape
        if R.ndim == 3:
            views = [R.transpose(_AXIS_ORDERS[order]) for order in reward_orders or [name]]
        else:
            views = [R, R.T, *([np.repeat(R.reshape(-1, 1), action_count, axis=1)] if R.squeeze().ndim < 2 else [])]
        rewards = next((view for view in views if view.shape in (shape, (state_count, action_count))), None)
        if state_count == successor_count and rewards is not None:
            try:
                valid.append((name, Transitions.from_arrays(oriented, rewards, tolerance), rewards))
            except InputError as error:
                errors.append((np.abs(oriented.sum(axis=2) - 1).sum(), f"with axes={name}, {error}"))
    if len(valid) > 1:
        options = ", or ".join(f"axes={name} for {_LAYOUTS[name]}" for name, _, _ in valid)
        raise InputError(f"the axis order of P, of shape {P.shape}, is ambiguous; pass --set {options}")
    if not valid:
        expected = "expected P[s, a, s'], P[a, s, s'] or P[s, s', a], with R[s], R[s, a] or an R shaped like P"
        raise InputError(min(errors)[1] if errors else f"P has shape {P.shape} and R {R.shape}; {expected}")
    return valid[0]
