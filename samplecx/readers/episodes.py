"""Conversion of an MDP with named states and per-transition `done` flags into a `TabularProblem`."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.sparse import csgraph, csr_array

from samplecx import validation
from samplecx.errors import InputError
from samplecx.problems.mdp.problem import TabularProblem
from samplecx.problems.mdp.transitions import Transitions

SETTING_NAMES = ["gamma", "horizon", "start", "target", "terminal", "features"]
MAX_LISTED_STATES = 20
_COUNT_SUFFIX = "-states-without-rows"
_MIN_MISSPELLING_SIMILARITY = 0.75


@dataclass(frozen=True, eq=False)
class Episodes:
    """An MDP with one array element for each transition. States and actions are indices into the user's names."""

    state: np.ndarray
    action: np.ndarray
    successor: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    done: np.ndarray | None
    state_names: Sequence[str | int]
    action_names: Sequence[str | int]
    start: np.ndarray | None = None  # the source's own start distribution

    @cached_property
    def transitions(self) -> Transitions:
        names = self.state_names, self.action_names
        columns = self.state, self.action, self.successor, self.probability, self.reward
        return Transitions.from_rows(*columns, shape=(len(self.state_names), len(self.action_names)), names=names)

    @cached_property
    def has_actions(self) -> np.ndarray:
        return self.transitions.action_mask.any(axis=1)

    def build_problem(self, start: object = None, terminal: object = (), **settings: Any) -> TabularProblem:
        """Return the problem. `start` is a state's name, "uniform" or a distribution; `terminal` lists state names."""
        require_discount(settings.get("gamma"))
        is_default_start = start is None and self.start is None
        start = self.state_names[0] if is_default_start else start
        weights = self._build_start_distribution(start)
        named_terminal = [self._find_state_index("terminal", name) for name in validation.parse_names(terminal)]
        episodes, is_terminal = self._convert_done_flags(weights > 0)
        is_terminal[named_terminal] = True
        state_count = len(self.state_names)
        padded_weights = np.pad(weights, (0, len(is_terminal) - state_count))
        problem = TabularProblem(episodes.transitions, start=padded_weights, terminal=is_terminal, **settings)
        is_entered = np.bincount(self.successor, minlength=state_count) > 0
        if not is_default_start and str(start) != "uniform":
            is_entered |= weights > 0
        self._reject_misspelled_states(~(self.has_actions & is_entered | is_terminal[:state_count]))
        rowless = np.flatnonzero(~self.has_actions).tolist()
        listed = sorted({*named_terminal, *(rowless if len(rowless) <= MAX_LISTED_STATES else ())})
        report = {"start": start, "terminal": [self.state_names[index] for index in listed] or None}
        report = {name: value for name, value in report.items() if value is not None}
        return problem.with_metadata(settings={**problem.settings, **report})

    def _reject_misspelled_states(self, is_flagged: np.ndarray) -> None:
        """Reject a likely typo: a state with no outgoing or no incoming transitions and a name similar to another's."""
        if not isinstance(self.state_names[0], str) or not 0 < is_flagged.sum() <= MAX_LISTED_STATES:
            return
        names = list(map(str, self.state_names))
        digits = [re.findall(r"\d+", name) for name in names]
        for index in sorted(np.flatnonzero(is_flagged).tolist(), key=self.has_actions.__getitem__):
            name, has_action = names[index], self.has_actions[index]
            others = np.flatnonzero(~is_flagged if has_action else self.has_actions).tolist()
            candidates = [names[other] for other in others if digits[other] == digits[index]]
            matches = [other for other in candidates if len(other) > 2 and other.lower() in name.lower()]
            if matches := matches or difflib.get_close_matches(name, candidates, 1, _MIN_MISSPELLING_SIMILARITY):
                direction, settings = ("incoming", "start= or terminal=") if has_action else ("outgoing", "terminal=")
                raise InputError(
                    f"the state {name!r} has no {direction} transitions; if it is not a misspelling of "
                    f"{matches[0]!r}, list it in --set {settings}"
                )

    def _find_state_index(self, setting: str, name: object) -> int:
        for spelling in (name, str(name), validation.parse_setting(str(name))):
            if spelling in self.state_names:
                return self.state_names.index(spelling)
        raise InputError(f"{setting} must name a state ({validation.format_list(self.state_names)}), got {name!r}")

    def _build_start_distribution(self, start: object) -> np.ndarray:
        state_count = len(self.state_names)
        if start is None or is_sequence(start):
            weights = validation.validate_array("start", self.start if start is None else start).ravel()
            if weights.size != state_count:
                raise InputError(f"start must be a state or {state_count:,} probabilities, got {weights.size:,} values")
            return weights
        if start == "uniform" and start not in self.state_names:
            return self.has_actions / self.has_actions.sum()
        return (np.arange(state_count) == self._find_state_index("start", start)).astype(float)

    def _convert_done_flags(self, is_start: np.ndarray) -> tuple[Episodes, np.ndarray]:
        """Return an equivalent MDP that ends in terminal states, and a mask of those states.

        An extra state, "end", is added only if a state has incoming transitions both with and without `done`.
        """
        state_count = len(self.state_names)
        is_terminal = np.zeros(state_count, bool)
        if self.done is None:
            return self, is_terminal
        is_final, is_continuing = self.done & (self.probability > 0), ~self.done & (self.probability > 0)
        edges = self.state[is_continuing], self.successor[is_continuing]
        graph = csr_array((self.probability[is_continuing], edges), (state_count, state_count))
        distances = csgraph.dijkstra(graph, indices=np.flatnonzero(is_start), unweighted=True, min_only=True)
        is_reachable = np.isfinite(distances)  # without ending the episode
        is_terminal[self.successor[is_final]] = True
        is_terminal &= ~is_reachable
        if not (is_redirected := is_final & is_reachable[self.state] & is_reachable[self.successor]).any():
            return self, is_terminal
        successor = np.where(is_redirected, state_count, self.successor)
        return replace(self, successor=successor, state_names=[*self.state_names, "end"]), np.append(is_terminal, True)


def is_sequence(value: object) -> bool:
    """Return True if `value` has at least one axis. Unlike `np.ndim`, this accepts a ragged list."""
    return isinstance(value, list | tuple) or np.asarray(value).ndim > 0


def require_discount(gamma: object) -> None:
    if gamma is None:
        raise InputError("an MDP requires the discount gamma; pass --set gamma=0.95, or gamma=1 with a horizon")


def build_terminal_setting(named: Sequence[object], rowless: Sequence[object]) -> dict[str, list[object]]:
    """Return the `terminal` setting: the `named` states and the `rowless` ones, or their count if there are many."""
    rowless = rowless if len(rowless) <= MAX_LISTED_STATES else [f"{len(rowless)}{_COUNT_SUFFIX}"]
    return {"terminal": list(dict.fromkeys([*named, *rowless]))} if named or rowless else {}


def parse_terminal_setting(terminal: object) -> list[object]:
    """Return the states in the setting `terminal`, without the count that `build_terminal_setting` may have added."""
    return [state for state in validation.parse_names(terminal) if not str(state).endswith(_COUNT_SUFFIX)]
