"""Columns taken in turn, each given those before it, as Rosenblatt's transform takes them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from copulahmm_jax.copulas.ranks import OnRows, Patterns, Ranks
from copulahmm_jax.numerics import triangular
from copulahmm_jax.numerics.gaussian import Gaps
from copulahmm_jax.numerics.normal import LOG_ROOT_TWO_PI, normal_log_tails

ByColumn = Float[Array, "columns states rows"]


class Turns(NamedTuple):
    """Log densities of the earlier columns' cells, each jointly with an event in this column.

    Its value is `below`, `within` or `above` all that its cell stands for; nothing is within a
    point. `through` is the log density of the earlier cells and its own. Later columns are
    integrated out, and so is a missing cell, for which all four are equal.
    """

    below: ByColumn
    within: ByColumn
    above: ByColumn
    through: ByColumn

    @staticmethod
    def of(below: Any, above: Any, through: Any, is_point: Any, seen: Any) -> "Turns":
        sides = below, jnp.where(is_point, -jnp.inf, through), above
        return Turns(*jnp.broadcast_arrays(*(jnp.where(seen, s, through) for s in sides), through))

    @staticmethod
    def stack(columns: Sequence["Turns"]) -> "Turns":
        return jax.tree.map(lambda *each: jnp.stack(jnp.broadcast_arrays(*each)), *columns)

    def times(self, log_factors: ByColumn) -> "Turns":
        """With each cell's own factor, such as its margin's density, from its turn on."""
        earlier = _before(jnp.cumsum(log_factors, 0))
        own = earlier + log_factors
        return Turns(
            self.below + earlier, self.within + own, self.above + earlier, self.through + own
        )


def _before(cumulative: ByColumn) -> ByColumn:
    return jnp.concatenate([jnp.zeros_like(cumulative[:1]), cumulative[:-1]])


def turns_from_boxes(
    log_density: Callable[[Patterns, Ranks], OnRows],
    patterns: Patterns,
    ranks: Ranks,
    order: Sequence[int],
) -> Turns:
    """For any copula: an event in a column is one more side of the box."""
    seen = ranks.seen(patterns)

    def of_first(count: int, sides: dict[int, Any]) -> OnRows:
        own_patterns, own = ranks.restricted(patterns, order[:count])
        return log_density(own_patterns, own._replace(intervals=own.intervals | sides))

    def turn(count: int, j: int) -> Turns:
        is_point, point = seen.get(j, False), ranks.points.get(j, 0)
        ends = ranks.intervals.get(j, (-jnp.inf, jnp.inf))
        lower, upper = (jnp.where(is_point, point, end) for end in ends)
        edge = jnp.full_like(lower, jnp.inf)
        lowers, uppers = jnp.stack([-edge, upper, lower]), jnp.stack([lower, edge, upper])
        if j in ranks.points:
            lowers, uppers = lowers[:2], uppers[:2]
        is_empty = lowers >= uppers
        sides = jnp.where(is_empty, -edge, lowers), jnp.where(is_empty, edge, uppers)
        masses = jnp.where(is_empty, -jnp.inf, lax.map(lambda s: of_first(count, {j: s}), sides))
        through = of_first(count + 1, {}) if j in ranks.points else masses[2]
        is_seen = jnp.isfinite(lower) | jnp.isfinite(upper)
        return Turns.of(masses[0], masses[1], through, is_point, is_seen)

    return Turns.stack([turn(count, j) for count, j in enumerate(order)])


def normal_turns(
    centred: Float[Array, "d states rows"],
    covariance: Float[Array, "states d d"],
    gaps: Gaps | None,
    patterns: Patterns,
    order: Sequence[int],
) -> Turns:
    """For a multivariate normal law, whose Cholesky factor takes every turn at once."""
    places = np.array(order)
    if gaps is None:
        gaps, patterns = Gaps(None, jnp.ones((1, len(centred)), bool)), None
    by_pattern: Any = patterns if gaps.seen is None else gaps.seen
    by_pattern, seen = by_pattern[:, places], gaps.by_column(patterns)[places, None]
    # An unseen cell drops out once it is independent of the others.
    is_pair, identity = by_pattern[:, None] & by_pattern[..., None], np.eye(len(places))
    factor = triangular.cholesky(
        jnp.where(is_pair, covariance[:, None, places[:, None], places], identity)
    )
    whitener = triangular.invert_lower(factor).transpose(2, 3, 0, 1)
    centred = jnp.where(seen, centred[places], 0)
    scores = lax.map(lambda row: (gaps.by_row(row) * centred).sum(0), whitener)
    log_precision = gaps.by_row(jnp.log(jnp.einsum("jjkp->jkp", whitener)))
    through = jnp.cumsum(jnp.where(seen, log_precision - scores**2 / 2 - LOG_ROOT_TWO_PI, 0), 0)
    below, above = (_before(through) + tail for tail in normal_log_tails(scores))
    return Turns.of(below, above, through, True, seen)
