"""The Gaussian copula."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Scalar

from copulahmm_jax.copulas.base import AbstractSufficientCopula, OnRows, Ranks
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import AbstractMargin, Flags, PerState
from copulahmm_jax.numerics import gaussian
from copulahmm_jax.numerics.normal import log_normal_interval, normal_score
from copulahmm_jax.numerics.rectangle import log_normal_rectangle
from copulahmm_jax.parameters import constraints
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.term import Prior, ascend, no_data

MAX_DISCRETE_COLUMNS = 2


class Tables(NamedTuple):
    whitener: Float[Array, "states d d"]
    log_det: PerState
    given: gaussian.Conditionals | None


class GaussianCopula(AbstractSufficientCopula):
    r"""$\log c = -\frac12 \log|R| - \frac12 z'(R^{-1} - I)z$, with $z = \Phi^{-1}(F(y))$.

    `correlation` is R, `[states, d, d]`; for two columns `[states]` will do. It is the correlation
    of the normal scores z, not of the columns. Up to two columns may be discrete or rounded; they
    get the exact probability of their rectangle given the continuous ones.
    """

    correlation: Learned[Float[Array, "states d d"]] = parameter(constraints.correlation)

    def joining(self, margins: dict[str, AbstractMargin]) -> Self:
        discrete = [name for name, margin in margins.items() if margin.spacing is not None]
        if len(discrete) > MAX_DISCRETE_COLUMNS:
            raise ModelError(
                f"A GaussianCopula takes at most {MAX_DISCRETE_COLUMNS} discrete or rounded "
                f"columns, but {discrete} are. Put the others in a second Joint, under a Product."
            )
        return self.sized(correlation=(len(margins), len(margins)))

    def rank_of(self, log_cdf: Scalar, log_survival: Scalar) -> Scalar:
        return normal_score(log_cdf, log_survival)

    def rank(self, margin: AbstractMargin, y: Scalar) -> Scalar:
        return margin.normal_score(y)

    def tabulate(self, patterns: Bool[Array, "patterns d"] | None) -> Tables:
        rows, squares = constraints.correlation.unscaled(self.coordinates("correlation"))
        whitener = gaussian.invert_unit_lower(rows) * jnp.sqrt(squares)[:, None]
        given = None if patterns is None else gaussian.condition(self.correlation, patterns)
        return Tables(whitener, -jnp.log(squares).sum(1), given)

    def _completed(
        self, tables: Tables, ranks: Ranks
    ) -> tuple[gaussian.Vectors, gaussian.Conditionals | None]:
        """Every column's score, with conditional means for those that are not seen as points."""
        unseen = jnp.zeros((len(tables.log_det), 1))
        scores = [ranks.points.get(j, unseen) for j in range(tables.whitener.shape[-1])]
        if ranks.gaps is None:
            return scores, None
        given = ranks.gaps.conditionals(self.correlation, tables.given)
        return gaussian.complete(scores, given, ranks.gaps), given

    def log_density(self, tables: Tables, ranks: Ranks) -> OnRows:
        if not ranks.points:
            # The scores' law is then the same for every row.
            return _log_box([*ranks.intervals.values()], self.correlation[:, 0, 1, None])
        (scores, given), gaps = self._completed(tables, ranks), ranks.gaps
        excess = gaussian.squared_distance(scores, tables.whitener)
        excess -= sum(z * z for z in ranks.points.values())
        if given is None or gaps is None:
            return -(excess + tables.log_det[:, None]) / 2
        log_density = -(excess + gaps.by_row(given.log_det)) / 2
        if not ranks.intervals:
            return log_density

        covariance, columns = given.covariance, list(ranks.intervals)
        precision = {j: lax.rsqrt(covariance[:, j, j]) for j in columns}
        box = [
            [_standardise(end, scores[j], gaps.by_row(precision[j])) for end in ends]
            for j, ends in ranks.intervals.items()
        ]
        first, last = columns[0], columns[-1]
        correlation = covariance[:, first, last] * precision[first] * precision[last]
        return log_density + _log_box(box, gaps.by_row(correlation))

    def statistics(self, tables: Tables, ranks: Ranks, weights: OnRows) -> Sequence[Array]:
        scores, given = self._completed(tables, ranks)
        weight, _, scatter = gaussian.expected_moments(weights, scores, given, ranks.gaps)
        return weight, scatter

    def _expected(self, weight: PerState, scatter: Float[Array, "*states d d"]) -> PerState:
        whitener, log_det, _ = self.tabulate(None)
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

    def start(self) -> Self:
        return self.started(correlation=jnp.eye(self.is_live("correlation").shape[-1]))

    def draw(self, rng: np.random.Generator, states: Int[np.ndarray, " rows"]) -> np.ndarray:
        from scipy.special import ndtr

        return ndtr(
            gaussian.draw(rng, np.linalg.cholesky(np.asarray(self.correlation, float)), states)
        )

    def penalty(self) -> PerState:
        live = self.is_live("correlation")
        whitener, log_det, _ = self.tabulate(None)
        return (live.shape[-1] - log_det - (whitener**2).sum((1, 2))) / 2 * live.any((1, 2))

    def collapsed(self) -> Flags:
        unexplained = 1 / constraints.correlation.unscaled(self.coordinates("correlation"))[1].max(
            1
        )
        return self.is_live("correlation").any((1, 2)) & (unexplained < gaussian.singular_share())


def _standardise(end: OnRows, mean: OnRows, precision: OnRows) -> OnRows:
    is_open = jnp.isinf(end)
    return jnp.where(is_open, end, (jnp.where(is_open, 0, end) - mean) * precision)


def _log_box(box: Sequence[Sequence[OnRows]], correlation: OnRows) -> OnRows:
    if len(box) == 1:
        return log_normal_interval(*box[0])
    return log_normal_rectangle(box[0][0], box[0][1], box[1][0], box[1][1], correlation)
