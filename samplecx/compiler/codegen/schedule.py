"""Loop fusion: the assignment of a graph's instructions to loops, and of their results to sinks."""

from collections import defaultdict
from collections.abc import Sequence

from samplecx.compiler.codegen.matmul import Sink
from samplecx.compiler.ir.graph import MAX_UNROLL, Graph, Instruction
from samplecx.compiler.ir.primitives import PRIMITIVES

_MAX_FUSED_TERMS = 4  # a product joins a loop along its long side if its other sides make at most this many terms


def is_reduction(instruction: Instruction, extent: int) -> bool:
    return instruction.op == "sum" or (instruction.op == "matmul" and instruction.detail.inner == extent)


class Schedule:
    """An instruction order. `groups[round, extent]` share one loop of length `extent`, or none if it is 0."""

    def __init__(self, graph: Graph, sinks: Sequence[Sink | None]) -> None:
        self.graph = graph
        self.sinks: dict[int, list[Sink]] = defaultdict(list)
        self.users: dict[int, set[int]] = defaultdict(set)
        self.groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, sink in zip(graph.outputs, sinks, strict=True):
            if sink is not None:
                self._attach_sink(index, sink)
        group_keys: dict[int, tuple[int, int]] = {}
        for index in sorted(graph.find_ancestors(self.sinks)):
            extent = self._get_loop_length(graph.instructions[index])
            round_index = 0
            for arg in graph.instructions[index].args:
                self.users[arg].add(index)
                arg_round, arg_extent = group_keys[arg]
                # An instruction runs a round after a loop whose result it cannot read in the same iteration.
                is_fused = arg_extent == extent == graph.instructions[arg].size
                round_index = max(round_index, arg_round + 1 if arg_extent and not is_fused else arg_round)
            group_keys[index] = round_index, extent
            self.groups[round_index, extent].append(index)

    def _attach_sink(self, index: int, sink: Sink) -> None:
        """Attach `sink` to instruction `index`, or directly to its operands if it is a sum or a concatenation."""
        pending, split = [(index, sink)], set()
        while pending:
            index, sink = pending.pop()
            instruction = self.graph.instructions[index]
            sizes = [self.graph.instructions[arg].size for arg in instruction.args]
            if sink.accumulates and instruction.op == "add" and sizes[0] == sizes[1] and index not in split:
                split.add(index)  # once only, or shared sums would be split over and over
                pending += [(arg, sink) for arg in reversed(instruction.args)]
            elif (
                sink.accumulates
                and instruction.op == "route"
                and all(
                    isinstance(p.destination, range) and p.source == range(n)
                    for p, n in zip(instruction.detail, sizes, strict=True)
                )
            ):
                pending += [
                    (arg, sink.select_range(piece.destination))
                    for arg, piece in zip(instruction.args, instruction.detail, strict=True)
                ]
            else:
                self.sinks[index].append(sink)

    def _get_loop_length(self, instruction: Instruction) -> int:
        if instruction.op == "matmul":
            *short, extent = sorted(instruction.detail[:3])
            return extent if extent > MAX_UNROLL and short[0] * short[1] <= _MAX_FUSED_TERMS else 0
        extent = (
            self.graph.instructions[instruction.args[0]].size
            if instruction.op == "sum"
            else instruction.size
            if instruction.op in PRIMITIVES
            else 0
        )
        return extent if extent > MAX_UNROLL else 0
