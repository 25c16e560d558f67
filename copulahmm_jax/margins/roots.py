"""Quantiles of a law that gives only its density and its tails."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Scalar

Tails = Callable[[Scalar], tuple[Scalar, Scalar]]
# Bisection alone needs 11 steps for the exponent and 53 for the digits.
_MOST_STEPS = 130


def _excess(log_tails: tuple[Scalar, Scalar], u: Scalar) -> tuple[Scalar, Scalar]:
    """A measure of F(y) - u in the nearer tail, and the log of that tail."""
    tail = jnp.where(u < 0.5, *log_tails)
    return jnp.where(u < 0.5, tail - jnp.log(u), jnp.log1p(-u) - tail), tail


def _is_short(excess: Scalar, y: Scalar) -> Scalar:
    # A formula that fails at an extreme value is taken to be past the tail on that side.
    return jnp.where(jnp.isnan(excess), y < 1, excess < 0)


def continuous_quantile(
    log_prob: Callable[[Scalar], Scalar], log_tails: Tails, support: tuple[float, float], u: Scalar
) -> Scalar:
    """Bisect the exponent, so that any scale will do, and finish by Newton's method."""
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
        is_short = _is_short(excess, y)
        low, high = jnp.where(is_short, y, low), jnp.where(is_short, high, y)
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
    log_tails: Tails, support: tuple[float, float], spacing: float, u: Scalar
) -> Scalar:
    """The least multiple of `spacing` at which F reaches `u`."""
    u = lax.stop_gradient(jnp.asarray(u, float))
    largest = 0.5 / jnp.finfo(u.dtype).eps
    low, high = jnp.clip(jnp.array(support, u.dtype) / spacing, -largest, largest)

    def halve(ends: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        low, high = ends
        middle = jnp.round(jnp.sinh((jnp.arcsinh(low) + jnp.arcsinh(high)) / 2))
        middle = jnp.clip(middle, low + 1, high - 1)
        excess = lax.stop_gradient(_excess(log_tails(middle * spacing), u)[0])
        is_short = _is_short(excess, middle)
        return jnp.where(is_short, middle, low), jnp.where(is_short, high, middle)

    ends = jnp.ceil(low) - 1, jnp.floor(high)
    return spacing * lax.while_loop(lambda ends: ends[1] - ends[0] > 1, halve, ends)[1] + 0.0
