r"""Probabilities as log cumulative hazards, $\log(-\log p)$, and the functions that they need.

That scale keeps its digits however near p is to 0 or 1. All of these functions are smooth
through the points where their plain formulas are 0/0.
"""

import math

import jax
import jax.numpy as jnp

from copulahmm_jax.numerics.elementary import log, log1p, polynomial, same_rank
from copulahmm_jax.numerics.logspace import Mask, Values, log1mexp

# The logarithms of a probability and of its complement.
Tails = tuple[Values, Values]

# Below this size, the series for log1p(z)/z and log(expm1(x)/x) are exact to rounding.
SMALL = 0.02
_LOG1P_SERIES = [(-1) ** k / (k + 1) for k in range(8, -1, -1)]
_EXPREL_SERIES = (1 / 181440, -1 / 2880, 1 / 24)


def max_and_distance(a: Values, b: Values) -> tuple[Values, Values]:
    """Return max(a, b) and |a - b|, with derivatives that agree with each other where a = b."""
    a, b = same_rank(a, b)
    return jnp.where(a >= b, a, b), jnp.where(a >= b, a - b, b - a)


@jax.jit
def log_add(a: Values, b: Values) -> Values:
    r"""Return $\log(e^a + e^b)$ for finite arguments."""
    larger, gap = max_and_distance(a, b)
    return larger + log1p(jnp.exp(-gap))


@jax.jit
def log_exprel(x: Values) -> Values:
    r"""Return $\log((e^x - 1) / x)$."""
    is_small = jnp.abs(x) < SMALL
    small, size = jnp.where(is_small, x, 0), jnp.where(is_small, 1, jnp.abs(x))
    series = small * (0.5 + small * polynomial(_EXPREL_SERIES, small * small))
    return jnp.where(is_small, series, jnp.maximum(x, 0) + log(-jnp.expm1(-size) / size))


def _log1p_over(rate: Values, log_x: Values) -> tuple[Mask, Values]:
    """Return where rate * x is small, and `log1p_over`, which is divided by x there."""
    rate, log_x = same_rank(rate, log_x)
    log_rate = log(jnp.where(rate > 0, rate, jnp.finfo(rate.dtype).tiny))
    is_small = log_rate + log_x < math.log(SMALL)
    series = polynomial(_LOG1P_SERIES, rate * jnp.exp(jnp.where(is_small, log_x, 0)) * is_small)
    direct = log_add(jnp.where(is_small, 0, log_rate + log_x), jnp.zeros((), rate.dtype))
    return is_small, jnp.where(is_small, series, direct / jnp.where(is_small, 1, rate))


@jax.jit
def log1p_over(rate: Values, log_x: Values) -> Values:
    """Return log1p(rate x) / rate, for rate ≥ 0."""
    is_small, factor = _log1p_over(rate, log_x)
    return factor * jnp.exp(jnp.where(is_small, log_x, 0))


@jax.jit
def log_log1p_over(rate: Values, log_x: Values) -> Values:
    """Return the logarithm of `log1p_over`, also where x underflows."""
    is_small, factor = _log1p_over(rate, log_x)
    return log(factor) + jnp.where(is_small, log_x, 0)


@jax.jit
def log_hazard(log_p: Values, log_complement: Values) -> Values:
    r"""Return $\log(-\log p)$ from the smaller of log p and log(1 - p), which must be finite."""
    log_p, log_complement = same_rank(log_p, log_complement)
    is_high = log_complement < log_p
    q = jnp.exp(jnp.where(is_high, log_complement, -1))
    is_tiny = q < jnp.finfo(q.dtype).eps ** 0.5
    safe = jnp.where(is_tiny, 0.5, q)
    ratio = jnp.where(is_tiny, 1 + q / 2, -log1p(-safe) / safe)
    return log(jnp.where(is_high, ratio, -log_p)) + jnp.where(is_high, log_complement, 0)


@jax.jit
def hazard_tails(y: Values) -> Tails:
    """Return log p and log(1 - p) from the `log_hazard` of p."""
    hazard = jnp.exp(y)
    is_tiny = hazard < jnp.finfo(y.dtype).eps ** 0.5
    return -hazard, jnp.where(is_tiny, y - hazard / 2, log1mexp(jnp.where(is_tiny, -1, -hazard)))


def complement_hazard(y: Values) -> Values:
    """Return the `log_hazard` of 1 - p, from that of p."""
    return log_hazard(*hazard_tails(y)[::-1])


@jax.jit
def logit_tails(logit: Values) -> Tails:
    """Return log p and log(1 - p) from the logit of p, which may be infinite."""
    is_high = logit >= 0
    distance = jnp.where(is_high, logit, -logit)
    larger = -log1p(jnp.exp(-distance))
    smaller = larger - distance
    return jnp.where(is_high, larger, smaller), jnp.where(is_high, smaller, larger)
