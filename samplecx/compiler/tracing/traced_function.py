"""The result of tracing a function: its graphs, which can be evaluated and differentiated in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samplecx.compiler.ir.autodiff import build_vjp_graph
from samplecx.compiler.ir.graph import Graph
from samplecx.compiler.ir.interpreter import evaluate_graph


@dataclass(frozen=True)
class TracedFunction:
    """A function whose graph at time step t is `graphs[phases[t]]`, with the constants `constants[t]`.

    Inputs, outputs and cotangents have shape (batch, size). A vector, or a batch of 1, is broadcast.
    """

    graphs: tuple[Graph, ...]
    phases: np.ndarray
    constants: np.ndarray

    @property
    def is_time_varying(self) -> bool:
        return len(self.phases) > 1

    def get_graph(self, t: int) -> tuple[Graph, np.ndarray]:
        """Return the graph and its constants at time step `t`. The last traced step applies to all later steps."""
        row = min(t, len(self.phases) - 1)
        return self.graphs[self.phases[row]], self.constants[row]

    def compute_outputs(self, t: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        graph, constants = self.get_graph(t)
        return evaluate_graph(graph, inputs, constants)

    def compute_vjp(
        self, t: int, inputs: Sequence[np.ndarray], cotangents: Sequence[np.ndarray], wrt: tuple[int, ...]
    ) -> list[np.ndarray]:
        """Return the cotangents of `inputs` at the indices `wrt`. Missing trailing `cotangents` default to zero."""
        graph, constants = self.get_graph(t)
        zeros = [np.zeros(graph.instructions[index].size) for index in graph.outputs[len(cotangents) :]]
        return evaluate_graph(build_vjp_graph(graph, wrt), [*inputs, *cotangents, *zeros], constants)

    def compute_jacobian(self, t: int, inputs: Sequence[np.ndarray], wrt: tuple[int, ...]) -> np.ndarray:
        """Return the first output's Jacobian at step `t`, of shape (batch, output size, total size of inputs `wrt`)."""
        graph, _ = self.get_graph(t)
        output_size = graph.instructions[graph.outputs[0]].size
        batches = [np.atleast_2d(x) for x in inputs]
        batch_size = max(map(len, batches))
        repeated = [np.repeat(x, output_size, axis=0) if len(x) > 1 else x for x in batches]
        rows = self.compute_vjp(t, repeated, [np.tile(np.eye(output_size), (batch_size, 1))], wrt)
        return np.hstack(rows).reshape(batch_size, output_size, -1)
