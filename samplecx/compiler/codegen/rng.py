"""Random streams: one SFC64 generator per replication.

A generator starts from a SHA-256 hash of the seed and the stage name, plus the replication's index,
and discards its first outputs. SFC64 is invertible and includes a counter, so no two streams overlap.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from samplecx.compiler.codegen.builder import Buffer, FunctionBuilder
from samplecx.compiler.codegen.values import INT, SimdValue

STATE_WORDS = 4  # three mixing words, then the counter
DISCARDED_WORDS = 20  # SFC64's author asks for 18 after seeding with three words


@dataclass(frozen=True)
class Streams:
    """A family of independent streams, identified by the user's seed and the name of the stage that reads them."""

    seed: int
    stage: str = ""

    def derive_child(self, stage: str) -> Streams:
        return Streams(self.seed, f"{self.stage}/{stage}")

    def compute_key(self) -> np.ndarray:
        return np.frombuffer(hashlib.sha256(f"{self.seed}:{self.stage}".encode()).digest(), "<i8", count=3)


def emit_stream_seeding(code: FunctionBuilder, stream: Buffer, key: Buffer, first: SimdValue) -> None:
    """Emit code that seeds the lanes of `stream` from `key` for replications `first`, `first + 1`, and so on."""
    stream[0], stream[1], stream[3] = key[0], key[1], 0
    stream[2] = code.create_table(range(code.lanes)).view_as_type(INT, code.lanes)[0] + (first + key[2])
    emit_random_words(code, stream, code.allocate_stack(DISCARDED_WORDS), code.to_value(DISCARDED_WORDS, INT))


def emit_random_words(code: FunctionBuilder, stream: Buffer, out: Buffer, rows: SimdValue) -> None:
    """Emit code that writes the next `rows` 64-bit outputs of each lane of `stream` to `out`."""
    width = min(code.lanes, 2 * code.register_width)  # as many generators as stay in registers
    groups = code.lanes // width
    counter = stream.slice_from_offset(STATE_WORDS - 1).view_as_type(INT)
    for group in code.emit_loop(groups):
        stored = stream.view_as_type(INT, width).slice_from_offset(group, groups)
        target = out.view_as_type(INT, width).slice_from_offset(group, groups)
        state = code.allocate_stack(STATE_WORDS).view_as_type(INT, width)
        code.copy_buffer(state, stored, 3)
        state[3] = counter[0]
        for row in code.emit_loop(rows):
            a, b, c, count = (state[i] for i in range(STATE_WORDS))
            target[row] = word = a + b + count
            state[3] = count + 1
            state[0], state[1], state[2] = b ^ (b >> 11), c + (c << 3), c.call_intrinsic("fshl", c, 24) + word
        code.copy_buffer(stored, state, 3)
    counter[0] += rows
