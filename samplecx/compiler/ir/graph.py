"""The array IR. Every value is a flat float64 vector of static size; only the tracer stores shapes.

Besides the elementwise operations of `primitives.py` there are

- `input`, `literal` (part of the structure) and `constant` (a run-time argument);
- `sum`, over all elements of a vector;
- `matmul`, described by a `MatmulShape`;
- `route`: out[piece.destination] += source[piece.source] for each source, on zeros. It covers indexing, slicing,
  stacking, transposing and broadcasting, and its VJP is another route.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MAX_UNROLL = 12  # longer dimensions become loops
type Indices = range | tuple[int, ...]


class IndexMap(NamedTuple):
    destination: Indices
    source: Indices


class MatmulShape(NamedTuple):
    """The shape of [rows, inner] @ [inner, columns]. `flip_left` and `flip_right` mark operands stored transposed."""

    rows: int
    inner: int
    columns: int
    flip_left: bool = False
    flip_right: bool = False


class Node:
    """A value in a graph that is under construction."""

    __slots__ = ("args", "detail", "op", "size")

    def __init__(self, op: str, args: Sequence[Node], size: int, detail: Any = None) -> None:
        self.op, self.args, self.size, self.detail = op, tuple(args), size, detail

    def __add__(self, other: Node | float) -> Node:
        return apply_primitive("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return apply_primitive("subtract", self, other)

    def __mul__(self, other: Node | float) -> Node:
        return apply_primitive("multiply", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return apply_primitive("divide", self, other)

    def __neg__(self) -> Node:
        return apply_primitive("negative", self)


def create_literal(value: float) -> Node:
    return Node("literal", (), 1, float(value))


def apply_primitive(op: str, *operands: Node | float) -> Node:
    """Return the node of the elementwise operation `op` on `operands` of equal size or of size 1."""
    args = [x if isinstance(x, Node) else create_literal(x) for x in operands]
    return Node(op, args, max(x.size for x in args))


def sum_elements(node: Node) -> Node:
    return node if node.size == 1 else Node("sum", (node,), 1)


def multiply_matrices(left: Node, right: Node, product: MatmulShape) -> Node:
    return Node("matmul", (left, right), product.rows * product.columns, product)


def gather_scatter_add(size: int, parts: Sequence[tuple[Node, IndexMap]]) -> Node:
    identity = IndexMap(range(size), range(size))
    if parts and all(node.size == size and piece == identity for node, piece in parts):
        return sum((node for node, _ in parts[1:]), parts[0][0])
    return Node("route", [node for node, _ in parts], size, tuple(piece for _, piece in parts))


def compress_indices(values: np.ndarray) -> Indices:
    """Convert `values` to a range if they are evenly spaced, which is compact and lowers to a loop, else to a tuple."""
    first = int(values[0])
    step = int(values[1] - values[0]) if len(values) > 1 else 1
    if step and (len(values) <= 2 or (np.diff(values) == step).all()):
        return range(first, first + step * len(values), step)
    return tuple(values.tolist())


class Instruction(NamedTuple):
    op: str
    args: tuple[int, ...]
    size: int
    detail: Any


@dataclass(frozen=True)
class Graph:
    """A function as a list of instructions, inputs first. It contains only structure, so it can be a cache key."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def find_ancestors(self, indices: Iterable[int]) -> set[int]:
        needed = set(indices)
        for index in reversed(range(len(self.instructions))):
            if index in needed:
                needed.update(self.instructions[index].args)
        return needed

    def find_descendants(self, sources: Iterable[int]) -> set[int]:
        reached = set(sources)
        for index, step in enumerate(self.instructions):
            if not reached.isdisjoint(step.args):
                reached.add(index)
        return reached

    def uses_input(self, position: int) -> bool:
        return position in self.find_ancestors(self.outputs)

    def to_nodes(self) -> list[Node]:
        nodes: list[Node] = []
        for step in self.instructions:
            nodes.append(Node(step.op, [nodes[i] for i in step.args], step.size, step.detail))
        return nodes


def build_graph(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[Graph, np.ndarray]:
    """Return the graph from `inputs` to `outputs`, and the concatenated values of its array constants."""
    position = {node: index for index, node in enumerate(inputs)}
    steps = [Instruction("input", (), node.size, None) for node in inputs]
    constants, offset = [np.zeros(0)], 0
    stack = list(reversed(outputs))
    while stack:
        node = stack[-1]
        if pending := [arg for arg in node.args if arg not in position]:
            stack.extend(reversed(pending))
        elif stack.pop() not in position:
            detail = node.detail
            if isinstance(detail, np.ndarray):
                constants.append(detail)
                detail = offset
                offset += node.size
            position[node] = len(steps)
            steps.append(Instruction(node.op, tuple(position[arg] for arg in node.args), node.size, detail))
    return Graph(tuple(steps), tuple(position[node] for node in outputs)), np.concatenate(constants)
