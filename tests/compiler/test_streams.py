import numpy as np
import pytest
from scipy import stats
from support.reference import draw_normals, draw_samples

from samplecx.compiler.codegen import ziggurat
from samplecx.compiler.codegen.rng import DISCARDED_WORDS, Streams, emit_random_words
from samplecx.runtime.sampler import build_kernel_sampler


def generate_numpy_words(streams, replication, count):
    generator, key = np.random.SFC64(), streams.compute_key().view(np.uint64)
    state = np.array([key[0], key[1], key[2] + np.uint64(replication), 0], np.uint64)
    generator.state = generator.state | {"state": {"state": state}}
    return generator.random_raw(DISCARDED_WORDS + count)[DISCARDED_WORDS:]


def _emit_words(code, _):
    emit_random_words(code, code.rng_state, code.tile, code.count * 7)


def _emit_rejected_words(code, _):
    emit_random_words(code, code.rng_state, code.tile, code.count)
    elements = code.tile.view_as_type(ziggurat.FLOAT)
    for i in code.emit_loop(code.count * code.lanes):
        elements[i] = ziggurat._emit_rejection_sampling(code, elements[i].to_bits())


def test_random_words_match_numpy_sfc64():
    streams = Streams(3, "x")
    words = draw_samples(
        build_kernel_sampler(_emit_words, None, {}, lanes=16, dimension=7, operations=1), 40, streams
    ).view(np.uint64)
    assert (words == [generate_numpy_words(streams, i, 7) for i in range(40)]).all()


def test_ziggurat_rectangles_have_equal_areas_and_fill_all_but_three_layers():
    widths = np.array(ziggurat.compute_rectangle_widths())
    areas = widths * np.diff(2 * stats.norm.pdf(widths), prepend=0)
    assert len(widths) == ziggurat.LAYERS - 3
    assert areas == pytest.approx(1 / ziggurat.LAYERS, rel=1e-12)


def test_ziggurat_fast_path_scales_the_random_word_by_the_rectangle_width():
    words = generate_numpy_words(Streams(0).derive_child("draw"), 5, 3000)
    widths = np.array(ziggurat.compute_rectangle_widths())
    fast = words % ziggurat.LAYERS < len(widths)
    expected = ((words[fast] >> 12) * 2.0**-51 - 1) * widths[words[fast] % ziggurat.LAYERS]
    assert (draw_normals(6, 3000)[5][fast] == expected).all()


def test_rejection_path_samples_the_density_outside_the_rectangles():
    values = draw_samples(
        build_kernel_sampler(_emit_rejected_words, None, {}, lanes=8, dimension=1, operations=100),
        2_000_000,
        Streams(0),
    )[:, 0]
    widths = np.array(ziggurat.compute_rectangle_widths())
    inner = np.linspace([*widths[1:], 0], widths, 3, endpoint=False).ravel()
    edges = np.sort([*inner, *(widths[0] + np.arange(0, 1.3, 0.1)), np.inf])
    covered = np.minimum(edges[:, None] / widths, 1).sum(axis=1)
    expected = np.diff(ziggurat.LAYERS * (2 * stats.norm.cdf(edges) - 1) - covered) / 3 * len(values)
    assert stats.chisquare(np.histogram(np.abs(values), edges)[0], expected).pvalue > 1e-4
    assert abs(np.sign(values).mean()) < 4 / np.sqrt(len(values))


def test_moments_and_tail_counts_match_the_normal_distribution():
    moments, tail_counts, limits, size = np.zeros(6), np.zeros((2, 5)), np.arange(1.0, 6), 0
    for seed in range(25):
        z = draw_normals(4000, 2000, seed).ravel()
        size += z.size
        square = z * z
        cube = square * z
        moments += z.sum(), square.sum(), cube.sum(), square @ square, square @ cube, cube @ cube
        large = z[square > 1]
        tail_counts += [[(large > x).sum() for x in limits], [(large < -x).sum() for x in limits]]
    deviations = np.sqrt(np.array([1, 2, 15, 96, 945, 10170]) / size)
    assert (np.abs(moments / size - [0, 1, 0, 3, 0, 15]) < 4 * deviations).all()
    expected = size * stats.norm.sf(limits)
    assert expected[-1] > 50
    assert (np.abs(tail_counts - expected) < 4 * np.sqrt(expected)).all()


def test_replications_and_consecutive_seeds_are_uncorrelated():
    length = 20_000
    rows = np.vstack([draw_normals(40, length, seed) for seed in range(4)] + [draw_normals(40, length, 0, "other")])
    for values in (rows, rows**2):
        scores = np.corrcoef(values)[np.triu_indices(len(rows), 1)] * np.sqrt(length)
        assert np.abs(scores).max() < 5.3
        assert scores.std() == pytest.approx(1, abs=0.03)


def test_first_draws_are_uncorrelated_across_replications_and_seeds():
    size = 500_000
    z, next_seed = draw_normals(size, 4), draw_normals(size, 4, seed=1)
    pairs = [(z[lag:, 0], z[:-lag, 0]) for lag in (1, 2, 3, 4, 8, 16, 32, 1024, 65536)]
    pairs += [(z[:, 0], z[:, 1]), (z[1:, 0], z[:-1, 1]), (z[:, 0], next_seed[:, 0]), (z[1:, 0], next_seed[:-1, 0])]
    assert all(abs(np.corrcoef(a**k, b**k)[0, 1]) < 4.5 / np.sqrt(len(a)) for a, b in pairs for k in (1, 2))
    assert stats.kstest(z[:, 0], "norm").pvalue > 1e-4


@pytest.mark.parametrize("lanes", [8, 32])
def test_random_streams_are_independent_of_lane_count(lanes):
    assert (draw_normals(70, 300, lanes=lanes) == draw_normals(70, 300, lanes=16)).all()
