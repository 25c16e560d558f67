"""Ratios of gamma functions by Stirling's series, which do not cancel at large arguments."""

import functools
import operator

import jax
import jax.numpy as jnp

from copulahmm_jax.numerics.elementary import polynomial, same_rank
from copulahmm_jax.numerics.logspace import Values
from copulahmm_jax.numerics.normal import LOG_ROOT_TWO_PI

# The series in 1/z^2. It is exact to rounding from z = 10.
SERIES = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
SERIES_FROM = 10


def stirling_series(z: Values) -> Values:
    r"""Return $\sum_k B_{2k} / (2k (2k - 1) z^{2k - 1})$ to seven terms (DLMF 5.11.1)."""
    reciprocal = 1 / z
    return reciprocal * polynomial(SERIES, reciprocal * reciprocal)


@jax.jit
def stirling_remainder(z: Values) -> Values:
    r"""Return $\log \Gamma(z) - (z - \frac12) \log z + z - \frac12 \log 2\pi$, for any $z > 0$."""
    is_small = z < SERIES_FROM
    small = jnp.where(is_small, z, 1.0)
    shifted = small + SERIES_FROM
    # (z + k)(z + 10 - k) = z (z + 10) + k (10 - k)
    pairs = (small * shifted + k * (SERIES_FROM - k) for k in range(1, SERIES_FROM // 2))
    rising = functools.reduce(operator.mul, pairs, small + SERIES_FROM // 2)
    shift = (small + 0.5) * jnp.log1p(SERIES_FROM / small) - SERIES_FROM
    shift += jnp.log(shifted ** (SERIES_FROM - 1) / rising)
    return stirling_series(jnp.where(is_small, shifted, z)) + jnp.where(is_small, shift, 0.0)


def beta_remainder(a: Values, b: Values) -> Values:
    r"""Return $\log B(a, b) - a \log \frac{a}{a + b} - b \log \frac{b}{a + b}$."""
    a, b = same_rank(a, b)
    remainders = stirling_remainder(jnp.stack(jnp.broadcast_arrays(a, b, a + b)))
    return (
        LOG_ROOT_TWO_PI + jnp.log(1 / a + 1 / b) / 2 + remainders[0] + remainders[1] - remainders[2]
    )


def log_beta(a: Values, b: Values) -> Values:
    r"""Return $\log B(a, b)$, accurately also where one argument is huge."""
    a, b = same_rank(a, b)
    return beta_remainder(a, b) - a * jnp.log1p(b / a) - b * jnp.log1p(a / b)
