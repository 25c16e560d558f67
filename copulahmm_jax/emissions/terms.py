"""What a margin says of a column's cells, alone or inside a copula.

Each function takes one state and a vector of values. If that `is_table`, a discrete value comes
after the one a step lower, so that neighbouring intervals share the work on their common edge.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.copulas.base import AbstractCopula
from copulahmm_jax.margins.base import AbstractMargin, Tails
from copulahmm_jax.numerics.logspace import log1mexp, log_interval

Values = Float[Array, " values"]


def log_probs(margin: AbstractMargin, y: Values, is_table: bool) -> Values:
    return margin.log_probs_at(y) if is_table else jax.vmap(lambda y: margin.log_prob(y))(y)


def log_probs_and_tails(margin: AbstractMargin, y: Values, is_table: bool) -> tuple[Values, Any]:
    return log_probs(margin, y, is_table), jax.vmap(lambda y: margin.log_tails_anywhere(y))(y)


class Terms(NamedTuple):
    """Of a value that is not censored.

    `rank` is that of F(y), and `lower` that of the lower end of its interval, if it can have one.
    `log_factor` is a point's log density, or a correction to an interval's probability.
    """

    log_factor: Any
    rank: Any
    lower: Any


def ranked(parts: tuple[AbstractMargin, AbstractCopula], y: Values, is_table: bool) -> Terms:
    margin, copula = parts

    def ranks(tails: Tails) -> Values:
        return jax.vmap(lambda *own: copula.rank_of(*own))(*tails)

    if margin.spacing is None:
        log_prob = log_probs(margin, y, is_table)
        if not margin.has_zero_mass:
            return Terms(log_prob, jax.vmap(lambda y: copula.rank_of_value(margin, y))(y), None)
        around_zero = _tails(margin, jnp.array([-jnp.finfo(float).tiny, 0]))
        below, at = (tuple(tail[end : end + 1] for tail in around_zero) for end in (0, 1))
        lower, correction = _widened(below, at, margin.log_prob(jnp.zeros(())))
        lower_rank = jnp.broadcast_to(ranks(lower), y.shape)
        return Terms(jnp.where(y == 0, correction, log_prob), ranks(_tails(margin, y)), lower_rank)

    edges = y if is_table else jnp.concatenate([y - margin.spacing, y])

    def ends(at_edges: Values) -> Any:
        return (jnp.roll(at_edges, 1), at_edges) if is_table else jnp.split(at_edges, 2)

    tails = _tails(margin, edges)
    if not margin.has_thin_masses:
        return Terms(None, *ends(ranks(tails))[::-1])
    lower, upper = zip(*map(ends, tails), strict=True)
    lower, correction = _widened(lower, upper, log_probs(margin, y, is_table))
    both: Any = tuple(jnp.concatenate(pair) for pair in zip(upper, lower, strict=True))
    return Terms(correction, *jnp.split(ranks(both), 2))


def _tails(margin: AbstractMargin, y: Values) -> Tails:
    return jax.vmap(lambda y: margin.log_tails_anywhere(y))(y)


def _widened(lower: Any, upper: Any, log_mass: Values | Scalar) -> tuple[Any, Values]:
    """A lower end that floats can tell from the upper, and the log of the mass over that span.

    Across so thin a slice the copula is constant, so its probability is in proportion to its mass.
    """
    share = jnp.finfo(float).eps ** 0.5
    from_below = upper[0] < upper[1]
    nearer = jnp.where(from_below, *upper)
    is_thin = log_mass < nearer + jnp.log(share)
    moved = jnp.where(is_thin, nearer + jnp.where(from_below, -share, share), -1.0)
    other = log1mexp(moved)
    widened = jnp.where(from_below, moved, other), jnp.where(from_below, other, moved)
    lower = tuple(jnp.where(is_thin, *pair) for pair in zip(widened, lower, strict=True))
    span = log_interval(lower, upper)
    return lower, log_mass - jnp.where(span > -jnp.inf, span, 0)
