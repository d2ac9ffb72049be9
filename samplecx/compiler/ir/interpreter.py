"""Evaluation of a graph in NumPy, and its polynomial degree and operation count."""

from collections.abc import Iterable, Sequence

import numpy as np

from samplecx.compiler.ir.graph import Graph, Instruction
from samplecx.compiler.ir.primitives import PRIMITIVES


def evaluate_graph(graph: Graph, inputs: Sequence[np.ndarray], constants: np.ndarray) -> list[np.ndarray]:
    """Evaluate `graph` on `inputs` and `constants`. Arrays have shape (batch, size), and a batch of 1 broadcasts."""
    values = [np.atleast_2d(x) for x in inputs]
    constants = np.atleast_2d(constants)
    with np.errstate(all="ignore"):
        for step in graph.instructions[len(inputs) :]:
            result = _evaluate_instruction(step, [values[i] for i in step.args], constants)
            values.append(np.broadcast_to(result, (len(result), step.size)))
    batch = max(len(x) for x in (constants, *values[: len(inputs)]))
    return [np.broadcast_to(values[i], (batch, graph.instructions[i].size)) for i in graph.outputs]


def _evaluate_instruction(step: Instruction, args: list[np.ndarray], constants: np.ndarray) -> np.ndarray:
    match step.op:
        case "literal":
            return np.full((1, 1), step.detail)
        case "constant":
            return constants[:, step.detail : step.detail + step.size]
        case "sum":
            return args[0].sum(axis=1, keepdims=True)
        case "matmul":
            rows, inner, columns, flip_left, flip_right = step.detail
            product = _reshape_to_matrices(args[0], rows, inner, flip_left) @ _reshape_to_matrices(
                args[1], inner, columns, flip_right
            )
            return product.reshape(-1, step.size)
        case "route":
            out = np.zeros((max(map(len, args), default=1), step.size))
            for source, piece in zip(args, step.detail, strict=True):
                np.add.at(out.T, list(piece.destination), source.T[list(piece.source)])
            return out
    return PRIMITIVES[step.op].evaluate(*args)


def _reshape_to_matrices(flat: np.ndarray, rows: int, columns: int, flipped: bool) -> np.ndarray:
    return flat.reshape(-1, columns, rows).transpose(0, 2, 1) if flipped else flat.reshape(-1, rows, columns)


def compute_degree(graph: Graph, variables: Iterable[int]) -> float:
    """Return an upper bound on the polynomial degree of `graph` in `variables`, or infinity for a non-polynomial."""
    degrees = [0.0] * len(graph.instructions)
    for index in variables:
        degrees[index] = 1
    for index, step in enumerate(graph.instructions):
        operands = [degrees[i] for i in step.args]
        if any(operands):
            rule = PRIMITIVES[step.op].degree if step.op in PRIMITIVES else None
            if step.op in ("route", "sum", "matmul"):
                degrees[index] = sum(operands) if step.op == "matmul" else max(operands)
            else:
                degrees[index] = rule(*operands) if rule else np.inf
    return max(degrees[i] for i in graph.outputs)


def count_operations(graph: Graph) -> float:
    return sum(
        step.size * step.detail.inner if step.op == "matmul" else step.size * PRIMITIVES[step.op].cost
        for step in graph.instructions
        if step.op == "matmul" or step.op in PRIMITIVES
    )
