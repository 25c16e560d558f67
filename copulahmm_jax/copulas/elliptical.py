"""What the Gaussian and t copulas share: a correlation matrix, and regression on the points."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from copulahmm_jax.copulas.base import AbstractBlockCopula
from copulahmm_jax.copulas.ranks import OnRows, Patterns, Ranks
from copulahmm_jax.copulas.sampling import (
    Random,
    array_module,
)
from copulahmm_jax.margins.base import AbstractMargin, Flags, PerState
from copulahmm_jax.numerics import gaussian, triangular
from copulahmm_jax.numerics.box import Box, Matrices, Vectors, far_end
from copulahmm_jax.parameters import constraints
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.part import Learned, parameter

# Up to this many columns, fused derivatives beat matrix products.
MOST_DIFFERENTIATED_PLAINLY = 2


class Tables(NamedTuple):
    whitener: Float[Array, "states d d"]
    log_det: PerState
    given: gaussian.Conditionals | None
    patterns: Patterns


class Sides(NamedTuple):
    """The normal law of the interval columns' scores, given the points."""

    mean: Vectors
    precision: Vectors
    correlation: Matrices

    def box(self, lower: Vectors, upper: Vectors) -> Box:
        return Box(self.standardised(lower), self.standardised(upper), self.correlation)

    def standardised(self, end: Vectors) -> Vectors:
        is_open = jnp.isinf(end)
        finite = (jnp.where(is_open, 0, end) - self.mean) * self.precision
        return jnp.where(is_open, jnp.where(end > 0, far_end(), -far_end()), finite)


class Regression(NamedTuple):
    """z'R⁻¹z and log |R| of each row's points, and the law of its intervals if it has any."""

    distance: OnRows
    log_det: OnRows
    sides: Sides | None


class AbstractElliptical(AbstractBlockCopula):
    correlation: Learned[Float[Array, "states d d"]] = parameter(constraints.correlation)

    @property
    def kendall_tau(self) -> Float[Array, "states d d"]:
        """For each pair of columns."""
        is_pair = ~np.eye(self.correlation.shape[-1], dtype=bool)
        return jnp.where(is_pair, jnp.arcsin(self.correlation * is_pair) * (2 / np.pi), 1)

    def joining(self, margins: dict[str, AbstractMargin]) -> Self:
        return super().joining(margins).sized(correlation=(len(margins), len(margins)))

    def tabulate(self, patterns: Patterns) -> Tables:
        rows, squares = constraints.correlation.unscaled(self.coordinates("correlation"))
        whitener = triangular.invert_unit_lower(rows) * jnp.sqrt(squares)[:, None]
        given = None if patterns is None else gaussian.condition(self.correlation, patterns)
        return Tables(whitener, -jnp.log(squares).sum(1), given, patterns)

    def completed(
        self, tables: Tables, ranks: Ranks
    ) -> tuple[gaussian.Vectors, gaussian.Conditionals | None]:
        """Every column's score, with conditional means for those that are not seen as points."""
        scores = _scores(tables, ranks)
        if ranks.gaps is None:
            return scores, None
        given = ranks.gaps.conditionals(self.correlation, tables.given)
        return gaussian.complete(scores, given, ranks.gaps), given

    def regression(self, tables: Tables, ranks: Ranks) -> Regression:
        """For `ranks` whose points are scores."""
        columns, gaps = np.array([*ranks.intervals], int), ranks.gaps
        if not ranks.points:
            # The scores' law is then the same for every row.
            zero = jnp.zeros((len(tables.log_det), 1))
            correlation = jnp.moveaxis(self.correlation[:, columns[:, None], columns], 0, 2)
            return Regression(zero, zero, Sides(zero, zero + 1, correlation[..., None]))
        scores, given = self.completed(tables, ranks)
        if len(scores) <= MOST_DIFFERENTIATED_PLAINLY:
            distance = gaussian.squared_distance(scores, tables.whitener)
        else:
            distance = gaussian.least_distance(_scores(tables, ranks), scores, tables.whitener)
        if given is None or gaps is None:
            return Regression(distance, tables.log_det[:, None], None)
        if not ranks.intervals:
            return Regression(distance, gaps.by_row(given.log_det), None)

        covariance = jnp.moveaxis(given.covariance[:, columns[:, None], columns], 0, 2)
        variance = jnp.stack([covariance[j, j] for j in range(len(columns))])
        # Where a column is a point it has no variance left, and its interval spans everything.
        precision = lax.rsqrt(jnp.where(variance > 0, variance, 1))
        identity = np.eye(len(columns), dtype=bool)[..., None, None]
        correlation = jnp.where(identity, 1, covariance * precision * precision[:, None])
        mean = jnp.stack([scores[j] for j in columns])
        sides = Sides(mean, gaps.by_row(precision), gaps.by_row(correlation))
        return Regression(distance, gaps.by_row(given.log_det), sides)

    def row_size(self, n_intervals: int) -> int:
        return 4 * n_intervals**2 if n_intervals > 2 else n_intervals

    def start(self) -> Self:
        return self.started(correlation=jnp.eye(self.is_live("correlation").shape[-1]))

    def draw_scores(self, rng: Random, states: Int[np.ndarray, " rows"]) -> AnyArray:
        """Return `[rows, d]` normal draws with the correlation of each row's state."""
        xp = array_module(rng)
        factor = xp.linalg.cholesky(xp.asarray(self.correlation, float))
        noise = rng.standard_normal((len(states), factor.shape[-1]))
        return xp.stack([(row[states] * noise).sum(1) for row in factor.swapaxes(0, 1)], 1)

    def penalty(self) -> PerState:
        live = self.is_live("correlation")
        whitener, log_det, *_ = self.tabulate(None)
        return (live.shape[-1] - log_det - (whitener**2).sum((1, 2))) / 2 * live.any((1, 2))

    def collapsed(self) -> Flags:
        _, squares = constraints.correlation.unscaled(self.coordinates("correlation"))
        is_determined = 1 / squares.max(1) < gaussian.singular_share()
        return self.is_live("correlation").any((1, 2)) & is_determined


def _scores(tables: Tables, ranks: Ranks) -> gaussian.Vectors:
    unseen = jnp.zeros((len(tables.log_det), 1))
    return [ranks.points.get(j, unseen) for j in range(tables.whitener.shape[-1])]


def interval_ends(ranks: Ranks) -> tuple[Vectors, Vectors]:
    lower, upper = zip(*ranks.intervals.values(), strict=True)
    return jnp.stack(lower), jnp.stack(upper)
