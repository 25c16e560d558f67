"""Quantiles of a distribution that gives only its density and its tails."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Scalar

# log F(y) and log(1 - F(y)).
Tails = tuple[Scalar, Scalar]
LogTails = Callable[[Scalar], Tails]
# Bisection alone needs 11 steps for the exponent and 53 for the digits.
_MOST_STEPS = 130


def _excess(log_tails: Tails, u: Scalar) -> tuple[Scalar, Scalar]:
    """Return a number with the sign of F(y) - u, from the nearer tail, and that tail's log."""
    tail = jnp.where(u < 0.5, *log_tails)
    return jnp.where(u < 0.5, tail - jnp.log(u), jnp.log1p(-u) - tail), tail


def _is_below_root(excess: Scalar, y: Scalar) -> Scalar:
    """Return whether F(y) < u. A y at which the formula fails is taken to be far in its tail."""
    return jnp.where(jnp.isnan(excess), y < 1, excess < 0)


def continuous_quantile(
    log_prob: Callable[[Scalar], Scalar],
    log_tails: LogTails,
    support: tuple[float, float],
    u: Scalar,
) -> Scalar:
    """Return the y at which F(y) = u.

    It bisects the exponent, so that any scale will do, and finishes by Newton's method.
    """
    u = jnp.asarray(u, float)
    info = jnp.finfo(u.dtype)
    ends = jnp.clip(jnp.array(support, u.dtype), -info.max / 4, info.max / 4)

    def is_narrow(low: Scalar, high: Scalar) -> Scalar:
        return high - low <= 3 * jnp.minimum(abs(low), abs(high))

    def middle(low: Scalar, high: Scalar) -> Scalar:
        size = jnp.sqrt(abs(low) + info.tiny) * jnp.sqrt(abs(high) + info.tiny)
        wide = jnp.where((low < 0) & (high > 0), 0, jnp.sign(low + high) * size)
        return jnp.where(is_narrow(low, high), (low + high) / 2, wide)

    def improve(state: tuple) -> tuple:
        y, low, high, _, count = state
        excess, tail = _excess(log_tails(y), u)
        is_below = _is_below_root(excess, y)
        low, high = jnp.where(is_below, y, low), jnp.where(is_below, high, y)
        newton = y - excess * jnp.exp(tail - log_prob(y))
        is_inside, is_close = (newton > low) & (newton < high), abs(excess) < info.eps**0.6
        trusted = is_inside & (is_close | is_narrow(low, high) & (count % 4 > 0))
        following = jnp.where(trusted, newton, jnp.where(is_close, y, middle(low, high)))
        has_room = (following > low) & (following < high)
        return jnp.where(has_room, following, y), low, high, has_room & ~is_close, count + 1

    def solve(_: Callable, y: Scalar) -> Scalar:
        state = y, ends[0], ends[1], jnp.array(True), 0
        return lax.while_loop(lambda s: s[3] & (s[4] < _MOST_STEPS), improve, state)[0]

    def divide(linear: Callable[[Scalar], Scalar], change: Scalar) -> Scalar:
        return change / linear(jnp.ones_like(change))

    root = lax.custom_root(lambda y: _excess(log_tails(y), u)[0], middle(*ends), solve, divide)
    return jnp.where(u <= 0, support[0], jnp.where(u >= 1, support[1], root))


def discrete_quantile(
    log_tails: LogTails, support: tuple[float, float], spacing: float, u: Scalar
) -> Scalar:
    """Return the least multiple of `spacing` at which F reaches `u`, by bisection."""
    u = lax.stop_gradient(jnp.asarray(u, float))
    largest = 0.5 / jnp.finfo(u.dtype).eps
    low, high = jnp.clip(jnp.array(support, u.dtype) / spacing, -largest, largest)

    def halve(ends: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        low, high = ends
        middle = jnp.round(jnp.sinh((jnp.arcsinh(low) + jnp.arcsinh(high)) / 2))
        middle = jnp.clip(middle, low + 1, high - 1)
        excess = lax.stop_gradient(_excess(log_tails(middle * spacing), u)[0])
        is_below = _is_below_root(excess, middle)
        return jnp.where(is_below, middle, low), jnp.where(is_below, high, middle)

    ends = jnp.ceil(low) - 1, jnp.floor(high)
    return spacing * lax.while_loop(lambda ends: ends[1] - ends[0] > 1, halve, ends)[1] + 0.0
