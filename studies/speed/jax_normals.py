"""Normals for JAX by a branch-free Box-Muller with polynomials, which is faster on a CPU than `jax.random.normal`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial

SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.uint64))


def _fit_polynomial(function, max_magnitude, term_count):
    """Return an approximation of `function` by a polynomial in x², for |x| up to `max_magnitude`."""
    series = Chebyshev.interpolate(lambda square: function(np.sqrt(square)), term_count - 1, [0, max_magnitude**2])
    coefficients = series.convert(kind=Polynomial).coef[::-1]
    return lambda x: jnp.polyval(jnp.asarray(coefficients), x * x, unroll=term_count)


_LOG = _fit_polynomial(lambda s: 2 * np.arctanh(s) / s, 0.172, 8)
_SIN, _COS = _fit_polynomial(lambda a: np.sin(a) / a, math.pi / 4, 7), _fit_polynomial(np.cos, math.pi / 4, 8)


def _to_unit_binade(words):
    """Return floats in [1, 2) whose mantissas are the top 52 bits of `words`."""
    return lax.bitcast_convert_type(words >> 12 | np.uint64(0x3FF << 52), jnp.float64)


def draw_normals(key, shape):
    """Return standard normal values of `shape`, whose first axis must have even length."""
    x, y = jax.random.bits(key, (2, shape[0] // 2, *shape[1:]), jnp.uint64)
    shifted = lax.bitcast_convert_type(_to_unit_binade(x) - (1 - 2.0**-53), jnp.uint64) + np.uint64(
        (0x3FF << 52) - SQRT_HALF_BITS
    )
    exponent = lax.bitcast_convert_type(shifted >> 52 | np.uint64(0x433 << 52), jnp.float64) - (2.0**52 + 1023)
    mantissa = lax.bitcast_convert_type((shifted & np.uint64(2**52 - 1)) + np.uint64(SQRT_HALF_BITS), jnp.float64)
    ratio, angle = (mantissa - 1) / (mantissa + 1), (_to_unit_binade(y) - 1.5) * (math.pi / 2)
    radius, sine = jnp.sqrt(-2 * (exponent * math.log(2) + ratio * _LOG(ratio))), angle * _SIN(angle)
    cosine, swapped = jnp.where(y & 1024, -_COS(angle), _COS(angle)), (y & 2048) > 0
    return jnp.concatenate([radius * jnp.where(swapped, sine, cosine), radius * jnp.where(swapped, cosine, sine)])
