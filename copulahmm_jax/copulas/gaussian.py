"""The Gaussian copula."""

from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from copulahmm_jax.copulas.base import AbstractSufficientCopula, TailDependence
from copulahmm_jax.copulas.elliptical import AbstractElliptical, Tables, interval_ends
from copulahmm_jax.copulas.ranks import OnRows, Patterns, Ranks
from copulahmm_jax.copulas.sampling import (
    Random,
    normal_cdf,
)
from copulahmm_jax.copulas.turns import Turns, normal_turns
from copulahmm_jax.margins.base import AbstractMargin, PerState
from copulahmm_jax.numerics import gaussian
from copulahmm_jax.numerics.box import log_normal_box
from copulahmm_jax.numerics.normal import LOG_ROOT_TWO_PI, normal_score
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.term import Prior, ascend, no_data


class GaussianCopula(AbstractElliptical, AbstractSufficientCopula):
    r"""$\log c = -\frac12 \log|R| - \frac12 z'(R^{-1} - I)z$, with $z = \Phi^{-1}(F(y))$.

    `correlation` is R, `[states, d, d]`; for two columns `[states]` will do. It is the correlation
    of the normal scores z, not of the columns.
    """

    @property
    def tail_dependence(self) -> TailDependence:
        """There is none, except of a column with itself."""
        none = jnp.zeros_like(self.correlation)
        itself = none + np.eye(none.shape[-1])
        return TailDependence(itself, itself, none, none)

    def rank_of(self, log_cdf: Scalar, log_survival: Scalar) -> Scalar:
        return normal_score(log_cdf, log_survival)

    def rank(self, margin: AbstractMargin, y: Scalar) -> Scalar:
        return margin.normal_score(y)

    def log_density(self, tables: Tables, ranks: Ranks) -> OnRows:
        distance, log_det, sides = self.regression(tables, ranks)
        seen = ranks.seen(tables.patterns)
        alone = sum(jnp.where(seen[j], z * z, 0) for j, z in ranks.points.items())
        log_density = (alone - distance - log_det) / 2
        if sides is None:
            return log_density
        return log_density + log_normal_box(sides.box(*interval_ends(ranks)))

    def turns(self, patterns: Patterns, ranks: Ranks, order: Sequence[int]) -> Turns:
        if ranks.intervals:
            return super().turns(patterns, ranks, order)
        scores, seen = jnp.stack([*ranks.points.values()]), ranks.seen(patterns)
        alone = [jnp.where(seen[j], scores[j] ** 2 / 2 + LOG_ROOT_TWO_PI, 0) for j in order]
        turns = normal_turns(scores, self.correlation, ranks.gaps, patterns, order)
        return turns.times(jnp.stack(alone))

    def statistics(self, tables: Tables, ranks: Ranks, weights: OnRows) -> Sequence[Array]:
        scores, given = self.completed(tables, ranks)
        weight, _, scatter = gaussian.expected_moments(weights, scores, given, ranks.gaps)
        return weight, scatter

    def _expected(self, weight: PerState, scatter: Float[Array, "*states d d"]) -> PerState:
        whitener, log_det, *_ = self.tabulate(None)
        return -(weight * log_det + ((whitener @ scatter) * whitener).sum((1, 2))) / 2

    def maximise(self, statistics: Sequence[Array], prior: Prior) -> Self:
        weight, scatter = statistics
        has_data = weight > no_data()
        weight = has_data * weight + prior.rows
        identity = jnp.eye(scatter.shape[-1])
        scatter = has_data[:, None, None] * scatter + prior.rows[:, None, None] * identity

        def objective(copula: Self) -> Scalar:
            return copula._expected(weight, scatter).sum()

        # There can be several maxima; the highest lies on the side of the scatter's correlation.
        stored = self.stored("correlation")
        pooled = scatter.sum(0) if stored.layout.ties else scatter
        pooled = lax.stop_gradient(pooled) * (1 + 1e-3 * identity) + no_data() * identity
        scale = lax.rsqrt(jnp.diagonal(pooled, axis1=-2, axis2=-1))
        guess = pooled * scale[..., None] * scale[..., None, :]
        where = (weight > 0)[:, None, None] | bool(stored.layout.ties)
        return ascend(self.replace(correlation=stored.with_value(guess, where)), objective)

    def draw(self, rng: Random, states: Int[np.ndarray, " rows"], d: int) -> AnyArray:
        return normal_cdf(self.draw_scores(rng, states))
