"""The CDF of each column given those before it, as in the transform of Rosenblatt (1952)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from copulahmm_jax.copulas.ranks import OnRows, Patterns, Ranks
from copulahmm_jax.numerics import linalg
from copulahmm_jax.numerics.gaussian import MissingPatterns
from copulahmm_jax.numerics.normal import LOG_ROOT_TWO_PI, normal_log_tails

ByColumn = Float[Array, "columns states rows"]


class ConditionalCDFs(NamedTuple):
    """For each column, the log joint density of the earlier cells and an event in this column.

    The event is that the column's value is `below`, `within` or `above` the interval that its cell
    stands for; nothing is within a point. Divided by their sum, the three give the conditional CDF.
    `through` is the log density of the earlier cells and this one. Later columns are integrated
    out, and so is a missing cell, for which all four are equal.
    """

    below: ByColumn
    within: ByColumn
    above: ByColumn
    through: ByColumn

    @staticmethod
    def of(
        below: Array, above: Array, through: Array, is_point: ArrayLike, seen: ArrayLike
    ) -> "ConditionalCDFs":
        """Return the four for cells that may be points or missing, at one shape."""
        sides = below, jnp.where(is_point, -jnp.inf, through), above
        return ConditionalCDFs(
            *jnp.broadcast_arrays(*(jnp.where(seen, s, through) for s in sides), through)
        )

    @staticmethod
    def stack(columns: Sequence["ConditionalCDFs"]) -> "ConditionalCDFs":
        """Return those of single columns, stacked along a new first axis."""
        return jax.tree.map(lambda *parts: jnp.stack(jnp.broadcast_arrays(*parts)), *columns)

    def times(self, log_factors: ByColumn) -> "ConditionalCDFs":
        """Return them with a factor for each cell, such as its density, from its column on."""
        earlier = _before(jnp.cumsum(log_factors, 0))
        current = earlier + log_factors
        return ConditionalCDFs(
            self.below + earlier,
            self.within + current,
            self.above + earlier,
            self.through + current,
        )


def _before(cumulative: ByColumn) -> ByColumn:
    """Return running totals shifted by one column, so that each leaves its own column out."""
    return jnp.concatenate([jnp.zeros_like(cumulative[:1]), cumulative[:-1]])


def conditional_cdfs_from_boxes(
    log_density: Callable[[Patterns, Ranks], OnRows],
    patterns: Patterns,
    ranks: Ranks,
    order: Sequence[int],
) -> ConditionalCDFs:
    """Return the conditional CDFs of any copula, by taking each event as one more side of a box."""
    seen = ranks.seen(patterns)

    def of_first(count: int, sides: dict[int, tuple[OnRows, OnRows]]) -> OnRows:
        kept_patterns, kept = ranks.restricted(patterns, order[:count])
        return log_density(kept_patterns, kept._replace(intervals=kept.intervals | sides))

    def of_column(count: int, j: int) -> ConditionalCDFs:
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
        return ConditionalCDFs.of(masses[0], masses[1], through, is_point, is_seen)

    return ConditionalCDFs.stack([of_column(count, j) for count, j in enumerate(order)])


def normal_conditional_cdfs(
    centred: Float[Array, "d states rows"],
    covariance: Float[Array, "states d d"],
    gaps: MissingPatterns | None,
    patterns: Patterns,
    order: Sequence[int],
) -> ConditionalCDFs:
    """Return the conditional CDFs of a multivariate normal, all at once by its Cholesky factor."""
    places = np.array(order)
    if gaps is None:
        gaps, patterns = MissingPatterns(None, jnp.ones((1, len(centred)), bool)), None
    by_pattern = jnp.asarray(patterns if gaps.seen is None else gaps.seen)[:, places]
    seen = gaps.by_column(patterns)[places, None]
    # An unseen cell drops out once it is independent of the others.
    is_pair, identity = by_pattern[:, None] & by_pattern[..., None], np.eye(len(places))
    factor = linalg.cholesky(
        jnp.where(is_pair, covariance[:, None, places[:, None], places], identity)
    )
    whitener = linalg.invert_lower(factor).transpose(2, 3, 0, 1)
    centred = jnp.where(seen, centred[places], 0)
    scores = lax.map(lambda row: (gaps.by_row(row) * centred).sum(0), whitener)
    log_precision = gaps.by_row(jnp.log(jnp.einsum("jjkp->jkp", whitener)))
    through = jnp.cumsum(jnp.where(seen, log_precision - scores**2 / 2 - LOG_ROOT_TWO_PI, 0), 0)
    below, above = (_before(through) + tail for tail in normal_log_tails(scores))
    return ConditionalCDFs.of(below, above, through, True, seen)
