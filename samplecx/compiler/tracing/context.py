"""`TraceContext`, the state shared by the tracers of a sequence of traced calls, and functions that abort a trace."""

from contextvars import ContextVar
from functools import cache
from typing import NoReturn

import numpy as np

from samplecx.compiler.ir.graph import Graph, Node, create_literal

STORED_VALUE_MESSAGE = "the result depends on a value that an earlier call stored; make that value part of the state s"
ACTIVE_CONTEXT: ContextVar[TraceContext] = ContextVar("trace_context")


class UntraceableOperationError(Exception):
    """The traced function applied an operation that a graph cannot record."""


class TraceContext:
    """The nodes of a sequence of traced calls. Reference 0 is a literal zero, so NumPy's zero-filling works."""

    def __init__(self) -> None:
        self.nodes = [create_literal(0.0)]
        self.binary_nodes = {0}  # indices of the nodes whose elements are all 0 or 1
        self.error: UntraceableOperationError | None = None  # stored, in case the user's code catches it
        self.has_invalidated_array = False  # a plain array was filled with NaN instead of traced values
        self._call_start = 1  # the index of the current call's first node

    def end_call(self, graph: Graph, constants: np.ndarray) -> None:
        """Reject `graph` if it is not a pure function of the arguments, and invalidate the nodes of this call."""
        if self.error:
            raise self.error
        if causes := [step.detail for step in graph.instructions if step.op == "invalid"]:
            abort_trace(causes[0])
        if self.has_invalidated_array and np.isnan(constants).any():
            abort_trace("state-dependent values are written to a plain array; create that array with np.zeros")
        for index in range(self._call_start, len(self.nodes)):
            if self.nodes[index].op not in ("constant", "invalid"):
                self.nodes[index] = create_invalid_node(self.nodes[index].size, STORED_VALUE_MESSAGE)
        self._call_start = len(self.nodes)


def abort_trace(message: str, context: TraceContext | None = None) -> NoReturn:
    """Raise `UntraceableOperationError(message)` and record it in `context`, which defaults to the active context."""
    context = context or ACTIVE_CONTEXT.get()
    context.error = UntraceableOperationError(message)
    raise context.error


@cache
def create_invalid_node(size: int, cause: str) -> Node:
    """Return a node of `size` elements that aborts the trace with `cause` if an output depends on it."""
    return Node("invalid", (), size, cause)
