"""Standard normals, one from each 64-bit word, by McFarland's modified ziggurat.

The half density is partitioned into `LAYERS` equal areas. All but three are rectangles entirely under the
curve, so nearly every word yields a variate by one lookup and one multiplication. The remainder (the overhangs
beside the rectangles, the cap and the tail) is sampled by rejection, seeded from the same word.
"""

import math
from collections.abc import Iterator
from functools import cache, reduce
from operator import or_

import numpy as np

from samplecx.compiler.codegen import elementary
from samplecx.compiler.codegen.builder import Buffer, FunctionBuilder, Index, KernelBuilder
from samplecx.compiler.codegen.rng import emit_random_words
from samplecx.compiler.codegen.values import FLOAT, INT, SimdValue, pack_lanes

LAYERS = 1024
OPERATIONS_PER_NORMAL = 14
SLAB_ROWS = 64  # at one mask bit per row; words are converted to normals while still in the L1 cache


def _compute_density(x: float) -> float:
    return math.exp(-x * x / 2)


@cache
def compute_rectangle_widths() -> list[float]:
    """Return the ziggurat rectangles' widths, base first. Each has one layer's area and a corner on the density."""
    area = math.sqrt(math.pi / 2) / LAYERS
    widths = []
    x, floor = 4.5, 0.0
    while x * (_compute_density(x) - floor) < area and x > 0:
        x -= 0.01
        if x * (_compute_density(x) - floor) >= area:
            for _ in range(8):
                x -= (x * (_compute_density(x) - floor) - area) / ((1 - x * x) * _compute_density(x) - floor)
            widths.append(x)
            floor = _compute_density(x)
            x -= 1e-9
    return widths


@cache
def _compute_rejection_regions() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the overhangs' edges, the density there, its maximum deviation from each overhang's chord, and the
    cumulative probabilities of the tail (region 0) and the overhangs."""
    edges = np.array([*compute_rectangle_widths(), 0.0])
    heights = np.exp(-(edges**2) / 2)
    tail_areas = math.sqrt(math.pi / 2) * np.array([math.erfc(x / math.sqrt(2)) for x in edges])
    areas = np.concatenate([tail_areas[:1], np.diff(tail_areas) + np.diff(edges) * heights[:-1]])
    fractions = np.linspace(0, 1, 65)[:, None]
    curves = (np.exp(-((edges[:-1] + fractions * np.diff(edges)) ** 2) / 2) - heights[:-1]) / np.diff(heights)
    return edges, heights, 1.01 * np.abs(curves - fractions).max(axis=0), np.cumsum(areas) / areas.sum()


def _convert_to_unit_interval(word: SimdValue) -> SimdValue:
    """Convert the 52 most significant bits of `word` to a float in (0, 1)."""
    return ((word >> 12) | (1023 << 52)).from_bits() - (1 - 2.0**-53)


def _emit_rejection_sampling(code: FunctionBuilder, word: SimdValue) -> SimdValue:
    edges, heights, deviations, probabilities = _compute_rejection_regions()
    state, region = code.allocate_stack(1, INT, uniform=True), code.allocate_stack(1, INT, uniform=True)
    result = code.allocate_stack(uniform=True)
    state[0], result[0] = word, math.nan

    def emit_uniform() -> SimdValue:  # SplitMix64
        state[0] = mixed = state[0] + 0x9E3779B97F4A7C15
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> shift)) * factor
        return _convert_to_unit_interval(mixed ^ (mixed >> 31))

    # The word's bits pick the region, through a guide table that starts the search next to it.
    region[0] = code.create_table(np.searchsorted(probabilities, np.arange(4096) / 4096))[(word >> 51) & 4095]
    quantile, limits = _convert_to_unit_interval(word << 1), code.create_table([*probabilities[:-1], 2.0])
    for _ in code.emit_while_loop(lambda: limits[region[0]] < quantile):
        region[0] += 1
    xs, ys, deviation = (
        code.create_table(column).slice_from_offset(region[0] - 1) for column in (edges, heights, deviations)
    )
    for _ in code.emit_while_loop(lambda: result[0].is_nan()):
        u, v = emit_uniform(), emit_uniform()
        for in_tail in code.emit_switch(region[0].is_equal(0).to_bitmask(), 2):
            if in_tail:  # Marsaglia's method
                excess = -elementary.emit_log(code, u) / edges[0]
                is_accepted = excess * excess < -2.0 * elementary.emit_log(code, v)
                result[0] = is_accepted.select_value(excess + edges[0], math.nan)
                continue
            # A point in a triangle that just covers the overhang; only points near its diagonal need the density.
            across = (u < v).select_value(u, v) * (1.0 + deviation[0])
            up = (1.0 - (u < v).select_value(v, u)) * (1.0 + deviation[0])
            result[0] = x = xs[1] + across * (xs[0] - xs[1])
            with code.emit_if_block(across + up > 1.0 - deviation[0], likely=False):
                is_accepted = ys[0] + up * (ys[1] - ys[0]) < elementary.emit_exp(code, x * x * -0.5)
                result[0] = is_accepted.select_value(x, math.nan)
    return result[0].call_intrinsic("copysign", (~word).from_bits())


def _iterate_set_bits(code: FunctionBuilder, mask: SimdValue) -> Iterator[SimdValue]:
    remaining = code.allocate_stack(1, INT, uniform=True)
    remaining[0] = mask
    for _ in code.emit_while_loop(lambda: remaining[0].is_not_equal(0)):
        lowest = remaining[0] & (0 - remaining[0])
        remaining[0] ^= lowest
        yield (lowest - 1).call_intrinsic("ctpop")


def _emit_normal_rows(code: FunctionBuilder, stream: Buffer, out: Buffer, rows: SimdValue) -> None:
    rectangle_widths = compute_rectangle_widths()
    widths = code.create_table([*rectangle_widths, *[math.nan] * (LAYERS - len(rectangle_widths))])
    group = min(code.lanes, 16)
    slab_rows = SLAB_ROWS * group // code.lanes
    words, rejection_mask = (
        code.allocate_stack(slab_rows, INT).view_as_type(INT),
        code.allocate_stack(1, INT, uniform=True),
    )
    for first in code.emit_loop(rows, step=slab_rows):
        normals, count = (
            out.slice_from_offset(first).view_as_type(FLOAT),
            (rows - first).call_intrinsic("smin", slab_rows),
        )
        emit_random_words(code, stream, words, count)
        rejection_mask[0] = 0
        for start in code.emit_loop(count * code.lanes, step=group):
            results = []
            for part in range(0, group, code.register_width):
                group_words = words.slice_from_offset(start + part)
                # Scalar loads beat gather instructions and lane extraction, and suit every CPU.
                width = pack_lanes([widths[group_words[lane] & (LAYERS - 1)] for lane in range(code.register_width)])
                signed = (
                    (group_words.view_as_type(INT, code.register_width)[0] >> 12) | (1024 << 52)
                ).from_bits() - 3.0
                results.append(signed * width)
                normals.slice_from_offset(start + part).view_as_type(FLOAT, code.register_width)[0] = results[-1]
            # One bit per group marks the slow path for later, so that this loop has no branch to mispredict.
            rejection_mask[0] = (
                rejection_mask[0] * 2 + reduce(or_, (x.is_nan() for x in results)).is_any_lane_set().to_bitmask()
            )
        for from_end in _iterate_set_bits(code, rejection_mask[0]):
            start = count * code.lanes - (from_end + 1) * group
            is_rejected = normals.slice_from_offset(start).view_as_type(FLOAT, group)[0].is_nan()
            for lane in _iterate_set_bits(code, is_rejected.to_bitmask()):
                normals[start + lane] = _emit_rejection_sampling(code, words[start + lane])


def emit_normals(code: KernelBuilder, out: Buffer, rows: Index) -> None:
    """Emit code that writes each lane's next `rows` standard normal variates to `out`."""
    code.emit_call("normals", _emit_normal_rows, code.rng_state, out, code.to_value(rows, INT), inline=False)
