"""The probabilities behind Rosenblatt's transform: some cells as seen, and one more as a bound."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from copulahmm_jax.copulas.base import AbstractCopula
from copulahmm_jax.copulas.gaussian import GaussianCopula
from copulahmm_jax.copulas.ranks import OnRows, Patterns, Ranks
from copulahmm_jax.numerics.gaussian import Gaps
from copulahmm_jax.numerics.normal import LOG_ROOT_TWO_PI
from copulahmm_jax.parameters import constraints
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import Expanded


class Question(NamedTuple):
    """Asks for the log density of the `given` columns' cells, jointly with an event in `column`.

    The event is that the value lies below all that the cell stands for if `side` is -1, above it
    if 1, and anywhere if 0 or if the cell is missing. All other columns are integrated out.
    """

    given: frozenset[str]
    column: str
    side: Int[Array, ""]

    def pick(self, log_below: Any, log_above: Any, seen: Any = None) -> OnRows:
        """The answer of a factor that has no other column."""
        is_asked = (self.side != 0) & (True if seen is None else seen)
        return jnp.where(is_asked, jnp.where(self.side < 0, log_below, log_above), 0)

    def of_copula(
        self, copula: AbstractCopula, columns: Sequence[str], ranks: Ranks, patterns: Patterns
    ) -> OnRows:
        """The copula's share of the answer, to which the given points' own densities add."""
        seen, kept = ranks.seen(patterns), [j for j, c in enumerate(columns) if c in self.given]
        points = {j: ranks.points[j] for j in kept if j in ranks.points}
        intervals = {j: ranks.intervals[j] for j in kept if j in ranks.intervals}
        is_impossible = False
        if self.column in columns:
            j = columns.index(self.column)
            ends = ranks.intervals.get(j, (-jnp.inf, jnp.inf))
            lower, upper = (jnp.where(seen.get(j, False), ranks.points.get(j, 0), e) for e in ends)
            is_asked = (self.side != 0) & (jnp.isfinite(lower) | jnp.isfinite(upper))
            is_impossible = is_asked & jnp.isinf(jnp.where(self.side < 0, lower, upper))
            is_asked &= ~is_impossible
            intervals[j] = (
                jnp.where(is_asked & (self.side > 0), upper, -jnp.inf),
                jnp.where(is_asked & (self.side < 0), lower, jnp.inf),
            )
        shape = [*points.values(), *(lower for lower, _ in intervals.values())][0].shape
        is_point = [seen[j] if j in points else False for j in range(len(columns))]
        gaps = Gaps(None, jnp.stack([jnp.broadcast_to(own, shape[1:]) for own in is_point], 1))
        log_density = copula.log_density(copula.tabulate(None), Ranks(points, intervals, gaps))
        return jnp.where(is_impossible, -jnp.inf, log_density)

    def of_normal(
        self,
        columns: Sequence[str],
        residuals: Float[Array, "states d rows"],
        covariance: Float[Array, "states d d"],
        gaps: Gaps | None,
        patterns: Patterns,
    ) -> OnRows:
        """The answer of a multivariate normal law, which is normal margins under a copula."""
        scale = jnp.sqrt(jnp.diagonal(covariance, axis1=1, axis2=2))[..., None]
        ranks = Ranks(dict(enumerate((residuals / scale).swapaxes(0, 1))), {}, gaps)
        correlation = covariance / scale / scale.mT
        layout = Layout.of(constraints.correlation, np.full(correlation.shape, np.nan))
        stored = Expanded.of(constraints.correlation.coordinates(correlation), layout)
        seen = ranks.seen(patterns)
        margins = sum(
            jnp.where(seen[j], -z * z / 2 - jnp.log(scale[:, j]) - LOG_ROOT_TWO_PI, 0)
            for j, z in ranks.points.items()
            if columns[j] in self.given
        )
        return margins + self.of_copula(GaussianCopula(stored), columns, ranks, patterns)
