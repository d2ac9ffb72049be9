"""Walker's alias method for many discrete distributions at once: one 64-bit word and one cache line per draw.

Each distribution has a block of 2^k slots. A word's low bits select a slot, which holds a threshold and the
labels of two outcomes. The primary outcome is drawn if the word is below the threshold, and otherwise its alias.
"""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from samplecx.compiler.backends.cpu import allocate_aligned
from samplecx.compiler.codegen.builder import Buffer, KernelBuilder
from samplecx.compiler.codegen.values import INT, SimdValue
from samplecx.compiler.kernel import run_kernel


@dataclass(frozen=True)
class AliasTables:
    thresholds: np.ndarray  # by slot
    primary: np.ndarray
    alias: np.ndarray
    sizes: np.ndarray  # by distribution

    def pack_slots(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots for `labels` of 4 or 8 bytes, and each distribution's offset and mask in units of labels."""
        slots = allocate_aligned(len(self.primary) * labels.itemsize // 2).view(np.int64).reshape(len(self.primary), -1)
        slots[:, :2] = self.thresholds[:, None]
        fields = slots.view(labels.dtype)
        fields[:, 2], fields[:, 3] = labels[self.alias], labels[self.primary]
        return slots, 4 * np.stack([np.cumsum(self.sizes) - self.sizes, self.sizes - 1], axis=1)


def compute_thresholds(masses: np.ndarray) -> np.ndarray:
    """Return unsigned thresholds such that a random word is below each with the probability in `masses`."""
    scaled = np.clip(masses * 2.0**64, 0, 2.0**64 - 2048).astype(np.uint64)
    return np.where(masses >= 1, -1, scaled.view(np.int64))


def compute_block_sizes(distribution: np.ndarray, distribution_count: int) -> np.ndarray:
    return 1 << np.ceil(np.log2(np.bincount(distribution, minlength=distribution_count).clip(1))).astype(np.int64)


def build_alias_tables(distribution: np.ndarray, probability: np.ndarray, sizes: np.ndarray) -> AliasTables:
    """Build the alias tables. Outcome i belongs to the sorted `distribution[i]`; an empty one draws outcome 0."""
    counts = np.bincount(distribution, minlength=len(sizes))
    starts, first_outcome = np.cumsum(sizes) - sizes, np.cumsum(counts) - counts
    slots = (starts - first_outcome)[distribution] + np.arange(len(distribution))
    outcome, masses = np.repeat(first_outcome * (counts > 0), sizes), np.zeros(sizes.sum())
    outcome[slots] = np.arange(len(distribution))
    masses[slots] = probability * sizes[distribution]
    aliases = np.zeros(len(masses), np.int64)
    arguments = {"starts": starts, "sizes": sizes, "masses": masses, "aliases": aliases}
    run_kernel(_emit_alias_pairing, None, arguments, masses, len(sizes), lanes=4)
    return AliasTables(compute_thresholds(masses), outcome, outcome[aliases + np.repeat(starts, sizes)], sizes)


def _emit_alias_pairing(code: KernelBuilder, _: None) -> None:
    """Emit the pairing pass: a slot with mass above 1 is the alias of others until its own mass is below 1."""
    donor, recipient = code.allocate_stack(1, INT, uniform=True), code.allocate_stack(1, INT, uniform=True)
    for distribution in code.emit_loop(code.count):
        start, size = code.get_array("starts", INT)[distribution], code.get_array("sizes", INT)[distribution]
        masses, aliases = (
            code.get_array("masses").slice_from_offset(start),
            code.get_array("aliases", INT).slice_from_offset(start),
        )
        for i in code.emit_loop(size):
            aliases[i] = i
        donor[0] = 0
        _advance_donor_index(code, donor, masses, size)
        for i in code.emit_loop(size):
            recipient[0] = i
            for _ in code.emit_while_loop(lambda: _is_slot_unfilled(recipient[0], masses, aliases) & (donor[0] < size)):  # noqa: B023
                aliases[recipient[0]] = donor_index = donor[0]
                masses[donor_index] -= 1.0 - masses[recipient[0]]
                recipient[0] = donor_index
                _advance_donor_index(code, donor, masses, size)


def _is_slot_unfilled(slot: SimdValue, masses: Buffer, aliases: Buffer) -> SimdValue:
    return (masses[slot] < 1.0) & aliases[slot].is_equal(slot)


def _advance_donor_index(code: KernelBuilder, donor: Buffer, masses: Buffer, size: SimdValue) -> None:
    for _ in code.emit_while_loop(
        lambda: (donor[0] < size) & (masses[donor[0].call_intrinsic("smin", size - 1)] < 1.0)
    ):
        donor[0] += 1


def emit_alias_draw(slots: Buffer, first: SimdValue, mask: SimdValue, word: SimdValue, label: ir.Type) -> SimdValue:
    labels, slot = slots.view_as_type(label), first + (word & mask)
    return labels.slice_from_offset(2)[
        slot + word.is_below_unsigned(labels.slice_from_offset(slot).view_as_type(INT)[0]).to_bitmask()
    ]
