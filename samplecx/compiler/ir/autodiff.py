"""Reverse-mode automatic differentiation, as a transformation of graphs."""

from collections.abc import Iterator
from functools import lru_cache

from samplecx.compiler.ir.graph import (
    MAX_UNROLL,
    Graph,
    IndexMap,
    MatmulShape,
    Node,
    apply_primitive,
    build_graph,
    gather_scatter_add,
    multiply_matrices,
    sum_elements,
)
from samplecx.compiler.ir.primitives import PRIMITIVES

_SATURATING = ("maximum", "minimum", "tanh", "exp", "expm1", "power", "arctan2", "half_arctan2")


@lru_cache(maxsize=256)
def build_vjp_graph(graph: Graph, wrt: tuple[int, ...], residuals: tuple[int, ...] = ()) -> Graph:
    """Return the graph from `graph`'s inputs and output cotangents to the cotangents of the inputs in `wrt`.

    It recomputes the forward values that it requires, except those in `residuals`, which are its last inputs.
    """
    nodes = graph.to_nodes()
    seeds = [Node("input", (), nodes[i].size) for i in graph.outputs]
    active = graph.find_descendants(wrt)
    guarded = _select_guarded_steps(graph, active)
    parts: list[list[tuple[Node, IndexMap]]] = [[] for _ in nodes]
    for index, seed in zip(graph.outputs, seeds, strict=True):
        parts[index].append(_create_identity_part(seed))
    for index in sorted(active, reverse=True):
        node = nodes[index]
        if node.args and parts[index]:
            cotangent = gather_scatter_add(node.size, parts[index])
            for arg, part in zip(
                graph.instructions[index].args,
                _compute_operand_cotangents(node, cotangent, index in guarded),
                strict=False,
            ):
                if part is not None and arg in active:
                    parts[arg].append(part)
    inputs = [node for node in nodes if node.op == "input"]
    return build_graph(
        [*inputs, *seeds, *(nodes[i] for i in residuals)], [gather_scatter_add(nodes[i].size, parts[i]) for i in wrt]
    )[0]


def _select_guarded_steps(graph: Graph, active: set[int]) -> set[int]:
    """Return the `active` instructions whose derivative may be non-finite at a finite output, so 0 * inf is guarded."""
    steps = graph.instructions
    singular = {i for i, step in enumerate(steps) if step.op in PRIMITIVES and PRIMITIVES[step.op].is_singular}
    # The branch that `where` does not select may hold NaN or infinity.
    branches = graph.find_ancestors(i for step in steps if step.op == "where" for i in step.args[1:])
    # These operations map an infinite operand to a finite result, as in 1 / (1 + exp(-x)) and minimum(1 / x, c).
    saturated = [i for step in steps if step.op in _SATURATING for i in step.args]
    saturated += [step.args[1] for step in steps if step.op == "divide"]
    # A square root is finite, and so is a quotient by a constant wherever the output is.
    unbounded = {
        i for i in singular if steps[i].op != "sqrt" and (steps[i].op != "divide" or steps[i].args[1] in active)
    }
    exponentials = {i for i in singular if steps[i].op in ("exp", "expm1", "power")}
    saturating = graph.find_descendants(unbounded) & graph.find_ancestors(saturated)
    return (graph.find_descendants(singular) & branches) | saturating | exponentials


def select_residuals(graph: Graph, wrt: tuple[int, ...]) -> tuple[int, ...]:
    """Return the matrix products of `graph` that its VJP for `wrt` reads and that are expensive to recompute."""
    expensive = tuple(
        i for i, step in enumerate(graph.instructions) if step.op == "matmul" and step.detail.inner > MAX_UNROLL
    )
    vjp_graph = build_vjp_graph(graph, wrt, expensive)
    first = sum(step.op == "input" for step in vjp_graph.instructions) - len(expensive)
    return tuple(index for position, index in enumerate(expensive, first) if vjp_graph.uses_input(position))


def _create_identity_part(node: Node) -> tuple[Node, IndexMap]:
    return node, IndexMap(range(node.size), range(node.size))


def _broadcast_scalar(scalar: Node, size: int) -> Node:
    return scalar if scalar.size == size else Node("spread", (scalar,), size)


def _compute_operand_cotangents(node: Node, g: Node, guarded: bool) -> Iterator[tuple[Node, IndexMap] | None]:
    if node.op == "route":
        yield from ((g, IndexMap(piece.source, piece.destination)) for piece in node.detail)
    elif node.op == "sum":
        yield _create_identity_part(_broadcast_scalar(g, node.args[0].size))
    elif node.op == "matmul":
        yield from map(_create_identity_part, _compute_matmul_cotangents(g, node.args[0], node.args[1], node.detail))
    elif (rule := PRIMITIVES[node.op].vjp) is not None:
        # Working from the scalar keeps what is the same in every lane out of the loops.
        g = g.args[0] if g.op == "spread" else g
        for arg, part in zip(node.args, rule(g, node, *node.args), strict=True):
            if part is None:
                yield None
                continue
            part = _broadcast_scalar(apply_primitive("where", g, part, 0.0) if guarded else part, node.size)
            yield _create_identity_part(sum_elements(part) if arg.size == 1 else part)


def _compute_matmul_cotangents(g: Node, left: Node, right: Node, product: MatmulShape) -> tuple[Node, Node]:
    rows, inner, columns, flip_left, flip_right = product
    return (
        multiply_matrices(right, g, MatmulShape(inner, columns, rows, flip_right, True))
        if flip_left
        else multiply_matrices(g, right, MatmulShape(rows, columns, inner, False, not flip_right)),
        multiply_matrices(g, left, MatmulShape(columns, rows, inner, True, flip_left))
        if flip_right
        else multiply_matrices(left, g, MatmulShape(inner, rows, columns, not flip_left, False)),
    )
