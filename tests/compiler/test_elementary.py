import mpmath
import numpy as np
import pytest

from samplecx.compiler.backends.cpu import allocate_aligned
from samplecx.compiler.codegen.primitives import LOWERING_RULES
from samplecx.compiler.codegen.values import FLOAT
from samplecx.compiler.kernel import run_kernel

RNG = np.random.default_rng(0)
EDGES = np.array([0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 5e-324, 1e308, -1e308, 710.0, -750.0, np.inf, -np.inf, np.nan])


def _emit_primitive(code, structure):
    name, arity = structure
    for i in code.emit_loop(code.count):
        operands = (code.get_array(str(k)).view_as_type(FLOAT, code.lanes)[i] for k in range(arity))
        code.tile[i] = LOWERING_RULES[name](code, *operands)


def evaluate_compiled(name, *operands):
    size = len(operands[0])
    padded = {str(k): np.resize(x, -(-size // 8) * 8) for k, x in enumerate(operands)}
    out = allocate_aligned(len(padded["0"]))
    run_kernel(_emit_primitive, (name, len(operands)), padded, out, len(out) // 8, lanes=8)
    return out[:size]


def sample_log_uniform(low, high, signed=True):
    return 10 ** RNG.uniform(low, high, 1500) * (RNG.choice([-1, 1], 1500) if signed else 1)


ANGLES = np.concatenate(
    [sample_log_uniform(-20, 15), sample_log_uniform(-1, 2), np.pi / 2 * np.arange(1, 300), [1e22, 1e300]]
)
CASES = {
    "exp": (mpmath.exp, [np.concatenate([sample_log_uniform(-20, 2.84), RNG.uniform(-708, 709.7, 500)])], 2),
    "expm1": (mpmath.expm1, [np.concatenate([sample_log_uniform(-300, 2.84), sample_log_uniform(-1, 1.7)])], 3),
    "log": (
        mpmath.log,
        [np.concatenate([sample_log_uniform(-320, 308, False), 1 + sample_log_uniform(-15, -0.01)])],
        2,
    ),
    "log1p": (
        mpmath.log1p,
        [np.concatenate([sample_log_uniform(-300, 300, False), sample_log_uniform(-17, -1e-6)])],
        3,
    ),
    "tanh": (mpmath.tanh, [np.concatenate([sample_log_uniform(-300, 3), sample_log_uniform(-1, 1.4)])], 4),
    "sin": (mpmath.sin, [ANGLES], 3),
    "cos": (mpmath.cos, [ANGLES], 3),
    "arctan2": (
        mpmath.atan2,
        [np.concatenate([sample_log_uniform(-30, 30), sample_log_uniform(-1, 1)]) for _ in "yx"],
        4,
    ),
    "power": (mpmath.power, [sample_log_uniform(-2, 2, False), sample_log_uniform(-2, 0.6)], 40),
    "remainder": (lambda x, y: x - y * mpmath.floor(x / y), [sample_log_uniform(-3, 9), sample_log_uniform(-2, 2)], 1),
}


@pytest.mark.parametrize("name", CASES)
def test_elementary_function_is_within_ulp_limit_of_mpmath(name):
    reference, operands, ulps = CASES[name]
    with mpmath.workdps(60):
        expected = np.array([float(reference(*map(mpmath.mpf, point))) for point in zip(*operands, strict=True)])
    assert (np.abs(evaluate_compiled(name, *operands) - expected) <= ulps * np.spacing(np.abs(expected))).all()


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "sqrt", "sign", "floor", "rint"]
)
def test_zeros_infinities_and_nan_match_numpy(name):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_compiled(name, EDGES), getattr(np, name)(EDGES), rtol=1e-15)


@pytest.mark.parametrize("name", ["arctan2", "maximum", "minimum", "power"])
def test_pairs_of_edge_values_match_numpy(name):
    edges = EDGES[np.abs(EDGES) < 4] if name == "power" else EDGES
    x, y = (grid.ravel() for grid in np.meshgrid(edges + 0.0, edges + 0.0))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_compiled(name, x, y), getattr(np, name)(x, y), rtol=1e-12, atol=1e-300)
