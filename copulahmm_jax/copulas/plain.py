"""The likelihood of a copula that is given only by its density, and perhaps its CDF."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from copulahmm_jax.numerics.logspace import safe_log

Vector = Float[Array, " d"]


def on_rows(function: Callable[..., Scalar], part: Any, *vectors: Any) -> Array:
    """`function(part, *vectors)` for each state and row, given `[d, states, rows]` arrays."""
    axes = [1] * len(vectors)
    return jax.vmap(jax.vmap(function, (None, *axes)), (0, *axes))(part, *vectors)


def log_mixed_derivative(
    cdf: Callable[[Vector], Scalar], is_point: Bool[Array, " d"], lower: Vector, upper: Vector
) -> Scalar:
    """The CDF, differentiated along the points and differenced along the other columns.

    A point lies at `upper`, and a missing cell spans 0 to 1.
    """

    def along(inner: Callable[[Vector], Scalar], j: int) -> Callable[[Vector], Scalar]:
        def reduced(u: Vector) -> Scalar:
            # The CDF is 0 at a lower end of 0, where many formulas fail.
            ends = jnp.stack([jnp.where(lower[j] > 0, lower[j], upper[j]), upper[j]])
            values, slopes = jax.jvp(
                jax.vmap(lambda end: inner(u.at[j].set(end))), (ends,), (jnp.ones_like(ends),)
            )
            return jnp.where(is_point[j], slopes[1], values[1] - values[0] * (lower[j] > 0))

        return reduced

    value = functools.reduce(along, range(len(upper)), cdf)(upper)
    # A box that is smaller than the rounding of its corners can come out negative.
    return safe_log(jnp.where(value < 0, 0, value))
