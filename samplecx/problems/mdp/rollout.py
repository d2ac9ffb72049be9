"""Code generation for MDP rollouts. Table lookups are scalar, and interleaving the lanes hides their latency.

The tape stores two indices for each step: the next state's first alias distribution, and the reward index. The reward
index is the state-action pair or, if rewards differ within a pair, the transition's row.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from samplecx.compiler.codegen import alias, elementary
from samplecx.compiler.codegen.builder import Buffer, Index, KernelBuilder
from samplecx.compiler.codegen.rng import emit_random_words
from samplecx.compiler.codegen.values import FLOAT, INT, SimdValue, get_integer_type, pack_lanes
from samplecx.compiler.kernel import choose_lane_count
from samplecx.problems.mdp.problem import TabularProblem

_CACHE_BYTES = 1 << 22  # lookups in a larger table have memory latency, which more lanes hide
_REGISTER_LANES = 8  # lanes whose sums are held in registers together
_MAX_SMALL_SIZE = 256  # of theta and the horizon, for the widest kernel
_OPERATIONS_PER_STEP = 100  # scalar instructions, in units of vector operations


@dataclass(frozen=True)
class MDPStructure:
    action_count: int
    block_size: int
    has_features: bool
    draws_action_first: bool  # the action is drawn separately from the transition
    has_equal_blocks: bool  # all alias tables have the same length
    words_per_step: int  # 2 if both the action and the transition need a random word
    has_row_rewards: bool
    index_bits: int
    parameter_count: int = 0  # set only for kernels that depend on it


@dataclass(frozen=True)
class MDPRolloutTables:
    """The structure and the run-time arguments of a kernel that simulates an MDP."""

    structure: MDPStructure
    arguments: dict[str, ArrayLike]
    lane_count: int
    rollout_operations: float

    @staticmethod
    def build_fixed_policy_tables(problem: TabularProblem, pi: np.ndarray) -> MDPRolloutTables:
        """Build one alias table for each state, which draws the action and the transition together under `pi`."""
        rows = problem.transitions
        probability = pi.ravel()[rows.pair] * rows.probability
        return _build_tables(problem, rows.pair // rows.action_count, probability, draws_action_first=False)

    @staticmethod
    def build_policy_independent_tables(problem: TabularProblem) -> MDPRolloutTables:
        """Build one alias table for each state-action pair, so that every policy can use the same random words."""
        rows = problem.transitions
        return _build_tables(problem, rows.pair, rows.probability, draws_action_first=True)


def compute_action_thresholds(pi: np.ndarray) -> np.ndarray:
    cumulative = np.cumsum(pi, axis=1)
    return alias.compute_thresholds(cumulative / cumulative[:, -1:])


def _build_tables(
    problem: TabularProblem, group: np.ndarray, weights: np.ndarray, draws_action_first: bool
) -> MDPRolloutTables:
    """Build an alias table from the `weights` of each `group` of transitions, and a last one for the start state."""
    rows, policy, horizon = problem.transitions, problem.policy, problem.horizon
    groups_per_state = rows.action_count if draws_action_first else 1
    group_count = rows.state_count * groups_per_state
    starts = np.flatnonzero(problem.start)
    group, weights = np.append(group, np.full(len(starts), group_count)), np.append(weights, problem.start[starts])
    sizes = alias.compute_block_sizes(group, group_count + 1)
    width = int(sizes[:-1].max())
    if has_equal_blocks := bool(width * group_count <= 2 * sizes[:-1].sum()):
        sizes[:-1] = width
    rewards = np.zeros(rows.action_mask.size)
    rewards[rows.pair] = rows.reward
    indices, rewards = (np.arange(len(rows.pair)), rows.reward) if rows.has_row_rewards else (rows.pair, rewards)
    bits = 16 if max(len(rewards), group_count) <= 1 << 16 else 32
    entries = np.zeros((len(group), 2), f"u{bits // 8}")
    entries[:, 0], entries[: len(indices), 1] = np.append(rows.successor, starts) * groups_per_state, indices
    slots, blocks = alias.build_alias_tables(group, weights, sizes).pack_slots(entries.view(f"i{bits // 4}").ravel())
    words = 2 if draws_action_first and width > 1 else 1
    arguments = {"slots": slots, "blocks": blocks, "width": blocks[1, 0], "mask": blocks[0, 1], "start": group_count}
    arguments |= {"rewards": rewards, "horizon": horizon, "word_count": words * horizon + 1, "tape_size": horizon + 1}
    arguments |= {"discounts": problem.gamma ** np.arange(horizon), "state_count": rows.state_count, "pairs": rows.pair}
    policy_layout = rows.action_count, policy.block_size, policy.features is not None
    structure = MDPStructure(*policy_layout, draws_action_first, has_equal_blocks, words, rows.has_row_rewards, bits)
    lanes = 16 if slots.nbytes > _CACHE_BYTES else _REGISTER_LANES
    if max(policy.parameter_count, horizon) <= _MAX_SMALL_SIZE:
        lanes = choose_lane_count(register_count=4)
    return MDPRolloutTables(structure, arguments, lanes, _OPERATIONS_PER_STEP * words * (horizon + 1.0))


class TimeStep(NamedTuple):
    t: SimdValue
    lane: SimdValue
    state: SimdValue
    pair: SimdValue
    reward_to_go: SimdValue  # discounted to time 0


class MDPRolloutEmitter:
    """An emitter of a forward pass that records one rollout in each lane, and of backward passes over that tape."""

    def __init__(self, code: KernelBuilder, structure: MDPStructure) -> None:
        self.code, self.structure = code, structure
        self.horizon = code.get_scalar("horizon", INT)
        self.words = code.allocate_buffer(1, code.get_scalar("word_count", INT)).view_as_type(INT)
        entry_type = get_integer_type(2 * structure.index_bits)
        self._tape = code.allocate_buffer(1, code.get_scalar("tape_size", INT)).view_as_type(entry_type)

    def _get_tape_entry(self, t: Index, lane: Index) -> Buffer:
        """Return the entry of step `t` in `lane`. Step −1 holds the start state."""
        return self._tape.slice_from_offset(t * self.code.lanes).slice_from_offset(lane + self.code.lanes)

    def _load_first_distribution(self, t: SimdValue, lane: Index) -> SimdValue:
        return (
            self._get_tape_entry(t - 1, lane).view_as_type(get_integer_type(self.structure.index_bits))[0].zero_extend()
        )

    def _load_reward_index(self, t: SimdValue, lane: Index) -> SimdValue:
        return self._get_tape_entry(t, lane).view_as_type(get_integer_type(self.structure.index_bits))[1].zero_extend()

    def _load_pair_index(self, t: SimdValue, lane: Index) -> SimdValue:
        index = self._load_reward_index(t, lane)
        return self.code.get_array("pairs", INT)[index] if self.structure.has_row_rewards else index

    def draw_noise(self) -> None:
        emit_random_words(self.code, self.code.rng_state, self.words, self.code.get_scalar("word_count", INT))

    def _emit_transition(self, t: Index, lane: int, distribution: SimdValue, word: SimdValue) -> None:
        code, structure = self.code, self.structure
        block = code.get_array("blocks", INT).slice_from_offset(distribution * 2)
        offset, mask = block[0], block[1]
        if structure.has_equal_blocks and not isinstance(t, int):
            offset, mask = distribution * code.get_scalar("width", INT), code.get_scalar("mask", INT)
            if structure.draws_action_first and structure.words_per_step == 1:  # deterministic transitions
                word = word.create_constant(0)
        entry = alias.emit_alias_draw(code.get_array("slots", INT), offset, mask, word, self._tape.element_type)
        self._get_tape_entry(t, lane)[0] = entry

    def _iterate_steps(self) -> Iterator[tuple[SimdValue, Buffer, Buffer]]:
        """Emit the start state and the time loop. Yield t and the random words for its actions and its transitions."""
        code, words_per_step = self.code, self.structure.words_per_step
        for lane in range(code.lanes):
            self._emit_transition(-1, lane, code.get_scalar("start", INT), self.words[lane])
        for t in code.emit_loop(self.horizon):
            words = self.words.slice_from_offset((t * words_per_step + 1) * code.lanes)
            yield t, words, words.slice_from_offset((words_per_step - 1) * code.lanes)

    def emit_forward_pass(self, counts: Buffer | None = None) -> None:
        """Emit rollouts on new random words, and add state-action visits to `counts` during the lookup latency."""
        code, draws_action_first = self.code, self.structure.draws_action_first
        self.draw_noise()
        for t, action_words, transition_words in self._iterate_steps():
            for lane in range(code.lanes):
                first = self._load_first_distribution(t, lane)
                distribution = self._emit_action_choice(first, action_words[lane]) if draws_action_first else first
                self._emit_transition(t, lane, distribution, transition_words[lane])
                if counts:
                    pair = distribution if draws_action_first else self._load_pair_index(t, lane)
                    counts.view_as_type(FLOAT).slice_from_offset(lane, code.lanes)[pair] += 1.0

    def _emit_action_choice(self, first_pair: SimdValue, word: SimdValue) -> SimdValue:
        """Return the state-action pair that `word` selects by inverse CDF from `compute_action_thresholds`."""
        thresholds = self.code.get_array("thresholds", INT).slice_from_offset(first_pair)
        pair = self.code.allocate_stack(1, INT, uniform=True)
        pair[0] = first_pair
        for action in self.code.unroll_loop(self.structure.action_count - 1):
            pair[0] += thresholds[action].is_below_unsigned(word).to_bitmask()
        return pair[0]

    def emit_backward_pass(self, emit_step: Callable[[TimeStep], None] | None = None) -> SimdValue:
        """Emit `emit_step` for every time step in reverse order, and return the discounted return of each lane."""
        code = self.code
        distributions_per_state = self.structure.action_count if self.structure.draws_action_first else 1
        returns, sums = code.allocate_stack().view_as_type(FLOAT), code.allocate_stack(_REGISTER_LANES, uniform=True)
        for first_lane in code.emit_loop(code.lanes, step=_REGISTER_LANES):
            code.fill_buffer(sums, _REGISTER_LANES, 0.0)
            for t in code.emit_loop(-1, self.horizon - 1, -1):
                discount = code.get_array("discounts")[t]
                for i, lane in enumerate(first_lane + i for i in range(_REGISTER_LANES)):
                    sums[i] += discount * code.get_array("rewards")[self._load_reward_index(t, lane)]
                    if emit_step:
                        state = self._load_first_distribution(t, lane) // distributions_per_state
                        emit_step(TimeStep(t, lane, state, self._load_pair_index(t, lane), sums[i]))
            code.copy_buffer(returns.slice_from_offset(first_lane), sums, _REGISTER_LANES)
        return returns.view_as_type(FLOAT, code.lanes)[0]

    def emit_rollout(self, theta: Buffer) -> SimdValue:
        """Return the discounted returns at `theta`, which may differ by lane. Requires policy-independent tables."""
        code, action_count = self.code, self.structure.action_count
        weights, max_logit, total = code.allocate_buffer(action_count), code.allocate_stack(), code.allocate_stack()
        pair = code.allocate_stack(1, INT)
        for t, action_words, transition_words in self._iterate_steps():
            first_pairs = [self._load_first_distribution(t, lane) for lane in range(code.lanes)]
            max_logit[0], total[0], pair[0] = -np.inf, 0.0, pack_lanes(first_pairs)
            for action in code.emit_loop(action_count):
                weights[action] = logit = self._emit_logits(theta, [first + action for first in first_pairs])
                max_logit[0] = (logit > max_logit[0]).select_value(logit, max_logit[0])
            for action in code.emit_loop(action_count):
                weights[action] = total[0] = total[0] + elementary.emit_exp(code, weights[action] - max_logit[0])
            cutoff = (((action_words.view_as_type(INT, code.lanes)[0] >> 12) | (1023 << 52)).from_bits() - 1.0) * total[
                0
            ]
            for action in code.emit_loop(action_count - 1):
                pair[0] = (cutoff >= weights[action]).select_value(pair[0] + 1, pair[0])
            for lane in range(code.lanes):
                self._emit_transition(t, lane, pair.view_as_type(INT)[lane], transition_words[lane])
        return self.emit_backward_pass()

    def _emit_logits(self, theta: Buffer, pairs: list[SimdValue]) -> SimdValue:
        code, logits = self.code, self.code.allocate_stack()
        logits[0] = pack_lanes([code.get_array("action_mask")[pair] for pair in pairs])
        if self.structure.has_features:
            for i in code.emit_loop(self.structure.block_size):
                features = code.get_array("features").slice_from_offset(i, self.structure.block_size)
                logits[0] += pack_lanes([features[pair] for pair in pairs]) * theta[i]
            return logits[0]
        if theta.element_type == FLOAT:
            return logits[0] + pack_lanes([theta[pair] for pair in pairs])
        return logits[0] + pack_lanes(
            [theta.slice_from_offset(pair).view_as_type(FLOAT)[i] for i, pair in enumerate(pairs)]
        )
