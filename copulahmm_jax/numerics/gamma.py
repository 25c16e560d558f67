r"""The tails and quantiles of the unit-rate gamma distribution, with derivatives of any order.

Below $x = a + 1$ a continued fraction gives $P(a, x)$, and above it another gives $Q(a, x)$.
That one is the *direct* tail, and the other is its complement (DLMF 8.9).
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import ndtri

from copulahmm_jax.numerics.derivatives import chain_rule, differentiated_forwards
from copulahmm_jax.numerics.elementary import broadcast_floats
from copulahmm_jax.numerics.logspace import (
    Mask,
    Values,
    ValuesLike,
    exp_where,
    log1mexp,
    safe_log,
)
from copulahmm_jax.numerics.stirling import SERIES, SERIES_FROM, stirling_series

_REMAINDER_AT_10 = sum(c / 10 ** (2 * k + 1) for k, c in enumerate(reversed(SERIES)))
# Enough for a concentration of 1e9; an optimiser's wild step must not stall the loop.
_MAX_TERMS = 16_000
_MAX_STEPS = 30


@jax.jit
def gamma_log_tails(concentration: ValuesLike, x: ValuesLike) -> tuple[Values, Values]:
    r"""Return $\log P$ and $\log(1 - P)$, where $P = \int_0^x t^{a-1} e^{-t} dt / \Gamma(a)$.

    Each is accurate in its own tail, also where the tail itself underflows. The cost grows as
    the cube root of the largest concentration $a$ in the batch.
    """
    a, x = broadcast_floats(concentration, x)
    at_end = (x <= 0) | (x == jnp.inf)
    lower = _is_lower(a, x)
    x = jnp.where(at_end, 1e-3, x)
    direct = jnp.where(at_end, -jnp.inf, _log_direct_tail(a, jax.lax.stop_gradient(x), safe_log(x)))
    complement = log1mexp(direct)
    return jnp.where(lower, direct, complement), jnp.where(lower, complement, direct)


@jax.jit
def gamma_quantile(concentration: ValuesLike, u: ValuesLike) -> Values:
    r"""Return the $x$ with $P(a, x) = u$."""
    return _quantile(*broadcast_floats(concentration, u))


def _is_lower(a: Values, x: Values) -> Mask:
    return x < a + 1


def _log_poisson_term(a: Values, x: Values, log_x: Values, log_a: Values) -> Values:
    r"""Return $\log(x^a e^{-x} / \Gamma(a + 1))$, without cancellation at large or tiny $a$."""
    large = a >= SERIES_FROM
    gap = jnp.where(large, (x - a) / a, 0.0)
    close = jnp.abs(gap) < 0.4
    log_ratio = jnp.where(close, jnp.log1p(jnp.where(close, gap, 0.0)), log_x - log_a)
    for_large = a * log_ratio - (x - a) - 0.5 * (log_a + math.log(2 * math.pi))

    # Gamma(a + 1) = [Gamma(a + n + 1) / n!] / prod(1 + a/k), and both factors tend to 1 with a.
    n = SERIES_FROM
    small = jnp.where(large, 0.0, a)
    product_less_one = small
    for k in range(2, n + 1):
        product_less_one = product_less_one + small * (1 / k) * (1 + product_less_one)
    for_small = (
        small * (log_x + 1 - math.log(n))
        - x
        - (small + n + 0.5) * jnp.log1p(small / n)
        + jnp.log1p(product_less_one)
    )
    remainder = stirling_series(jnp.where(large, a, a + n))
    return jnp.where(large, for_large - remainder, for_small + (_REMAINDER_AT_10 - remainder))


def _continued_fraction(a: Values, x: Values) -> Values:
    r"""Return $F_1$, where $F_k = b_k + c_k / F_{k+1}$.

    Lower tail: $b_k = a - x + k$ and $c_k = kx$, so that $F_1 = x^{a+1} e^{-x} / \gamma(a+1, x)$.
    Upper tail: $b_k = x - a + 2k - 1$, $c_k = k(a - k)$ and $F_1 = x^a e^{-x} / \Gamma(a, x)$.

    The depth is set beforehand. A test for convergence would stop too soon at a whole $a$, where
    the upper fraction ends but its derivative does not.
    """
    lower = _is_lower(a, x)
    size = jax.lax.stop_gradient(x)
    depth = jnp.where(lower, 14 + 16 * jnp.cbrt(size), 6 + 110 / size + 11 * jnp.cbrt(a))
    if jnp.finfo(x.dtype).bits < 64:
        depth = 0.6 * depth
    depth = jnp.max(jnp.where(depth > 0, jax.lax.stop_gradient(depth), 0.0), initial=1.0)
    depth = jnp.ceil(jnp.minimum(depth, _MAX_TERMS))

    b_start, b_step = jnp.where(lower, a - x, x - a - 1), jnp.where(lower, 1.0, 2.0)
    c_start = jnp.where(lower, x, a)

    def add_term(state: tuple[Values, Values]) -> tuple[Values, Values]:
        k, fraction = state
        return k - 1, b_start + k * b_step + k * (c_start - k * (b_step - 1)) / fraction

    innermost = b_start + (depth + 1) * b_step
    return jax.lax.while_loop(lambda state: state[0] > 0, add_term, (depth, innermost))[1]


@jax.jit
def _tail_and_slope(a: Values, x: Values, log_x: Values) -> tuple[Values, Values]:
    r"""Return the log of the direct tail, and its derivative in $\log x$."""
    lower = _is_lower(a, x)
    fraction = _continued_fraction(a, x)
    log_a = jnp.log(a)
    later_terms = jnp.where(lower, x, 0.0) / fraction
    factor = jnp.where(lower, jnp.log1p(later_terms), log_a - jnp.log(fraction))
    slope = jnp.where(lower, a / (1 + later_terms), -fraction)
    return _log_poisson_term(a, x, log_x, log_a) + factor, slope


def _tied(x: Values, log_x: Values) -> Values:
    r"""Return `x`, with its derivatives taken from `log_x`: those do not overflow near 0."""
    return x * jnp.exp(log_x - jax.lax.stop_gradient(log_x))


@differentiated_forwards
def _tail_and_slope_in_x(a: Values, x: Values, log_x: Values) -> tuple[Values, Values]:
    """Return `_tail_and_slope` in a form that has derivatives in any mode. `x` has no tangent."""
    return _tail_and_slope(a, _tied(x, log_x), log_x)


@differentiated_forwards
def _tail_and_both_slopes(a: Values, x: Values, log_x: Values) -> tuple[Values, Values, Values]:
    r"""Return the log of the direct tail, and its derivatives in $a$ and in $\log x$.

    `x` has no tangent.
    """
    at_x = functools.partial(_tail_and_slope, x=_tied(x, log_x), log_x=log_x)
    (value, in_log_x), (in_a, _) = jax.jvp(at_x, (a,), (jnp.ones_like(a),))
    return value, in_a, in_log_x


@jax.custom_jvp
def _log_direct_tail(a: Values, x: Values, log_x: Values) -> Values:
    return _tail_and_slope(a, x, log_x)[0]


@functools.partial(_log_direct_tail.defjvp, symbolic_zeros=True)
def _log_direct_tail_jvp(primals, tangents):
    a_tangent, _, log_x_tangent = tangents
    if isinstance(log_x_tangent, SymbolicZero):
        log_x_tangent = jnp.zeros_like(primals[0])
    if isinstance(a_tangent, SymbolicZero):  # As for a Poisson margin, whose count is data.
        value, slope = _tail_and_slope_in_x(*primals)
        return chain_rule(value, [slope], [log_x_tangent])
    value, *slopes = _tail_and_both_slopes(*primals)
    return chain_rule(value, slopes, [a_tangent, log_x_tangent])


def _log_quantile_guess(a: Values, u: Values) -> Values:
    r"""Return the larger of Wilson and Hilferty's (1931) guess and the root of $x^a / a! = u$."""
    cube_root = 1 - 1 / (9 * a) + ndtri(u) / (3 * jnp.sqrt(a))
    near_zero = (jnp.log(u) + jax.lax.lgamma(a + 1)) / a
    return jnp.maximum(jnp.log(a) + 3 * jnp.log(jnp.maximum(cube_root, 0)), near_zero)


@jax.custom_jvp
def _quantile(a: Values, u: Values) -> Values:
    r"""Solve by Halley's method on the log of the smaller tail, which is concave in $\log x$."""
    at_end = (u == 0) | (u == 1)
    inside = jnp.where(at_end, 0.5, u)
    wants_lower = inside < 0.5
    target = jnp.log(jnp.minimum(inside, 1 - inside))
    eps = jnp.finfo(u.dtype).eps

    def improve(state: tuple[Values, Values, int]) -> tuple[Values, Values, int]:
        log_x, _, count = state
        x = jnp.exp(log_x)
        direct, direct_slope = _tail_and_slope(a, x, log_x)
        is_direct = _is_lower(a, x) == wants_lower
        tail = jnp.where(is_direct, direct, log1mexp(direct))
        slope = jnp.where(is_direct, direct_slope, -direct_slope * jnp.exp(direct - tail))
        newton, curvature = (target - tail) / slope, a - x - slope
        # The upper tail falls as exp(-x), so a long step up in log x would overshoot by far.
        step = jnp.minimum(newton / jnp.clip(1 + newton * curvature / 2, 0.5, 2), 1)
        # The error after a step is about the cube of the step, in standard deviations.
        close = eps ** (1 / 3) / (2 + 2 * jnp.sqrt(a)) + 4 * eps * jnp.abs(log_x)
        return log_x + step, jnp.any(jnp.abs(step) > close), count + 1

    start = _log_quantile_guess(a, inside), jnp.array(True), 0
    log_x = jax.lax.while_loop(lambda s: s[1] & (s[2] < _MAX_STEPS), improve, start)[0]
    return jnp.where(at_end, jnp.where(u == 0, 0, jnp.inf), jnp.exp(log_x))


@_quantile.defjvp
def _quantile_jvp(primals, tangents):
    # By the implicit function theorem.
    a, u = primals
    quantile = _quantile(a, u)
    inside = (quantile > 0) & (quantile < jnp.inf)
    x = jnp.where(inside, quantile, 1.0)
    log_x = safe_log(x)
    log_tail, in_a, in_log_x = _tail_and_both_slopes(a, jax.lax.stop_gradient(x), log_x)
    log_step = log_x - jnp.log(jnp.abs(in_log_x))
    slopes = [
        -in_a * jnp.sign(in_log_x) * exp_where(inside, log_step),
        exp_where(inside, log_step - log_tail),
    ]
    return chain_rule(quantile, slopes, tangents)
