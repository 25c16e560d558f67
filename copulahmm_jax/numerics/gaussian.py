"""Multivariate normal densities with missing cells. Vectors are lists of [states, rows] arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.numerics.sums import (
    UNROLL_LIMIT,
    distinct_pairs,
    gather,
    stored,
    weighted_moments,
)
from copulahmm_jax.numerics.sweep import sweep

Vectors = Sequence[Float[Array, "states rows"]]


class Conditionals(NamedTuple):
    """For each pattern of seen cells, the law of the unseen ones given them."""

    fill: Float[Array, "states d d patterns"]
    covariance: Float[Array, "states d d patterns"]
    log_det: Float[Array, "states patterns"]
    n_seen: Float[Array, " patterns"]


def condition(
    covariance: Float[Array, "states d d"], seen: Bool[Array, "patterns d"]
) -> Conditionals:
    swept, log_det = sweep(covariance[:, None], seen)
    swept, seen = jnp.moveaxis(swept, 1, -1), seen.T
    identity = jnp.eye(len(seen))[..., None]
    fill = jnp.where(seen[None], jnp.where(seen[:, None], identity, swept), 0)
    log_det = _log_det(log_det, covariance, jnp.where(seen[None] & seen[:, None], -swept, 0))
    return Conditionals(
        fill, jnp.where(seen[None] | seen[:, None], 0, swept), log_det, seen.sum(0, float)
    )


@jax.custom_jvp
def _log_det(known: Array, covariance: Array, inverses: Array) -> Float[Array, "states patterns"]:
    """`known`, with a derivative that need not follow the sweep for every direction."""
    return known


@_log_det.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _log_det(*primals), jnp.einsum("kij,kijp->kp", tangents[1], primals[2])


class Gaps(NamedTuple):
    """Which cells a block's rows have seen.

    With few patterns, `pattern` numbers each row's in a table that serves all blocks. With many, a
    table would grow with the data, so each row brings its own `seen` instead.
    """

    pattern: Int[Array, "*blocks rows"] | None
    seen: Bool[Array, "*blocks rows d"] | None

    def conditionals(
        self, covariance: Float[Array, "states d d"], table: Conditionals | None
    ) -> Conditionals:
        if self.seen is not None:
            return condition(covariance, self.seen)
        assert table is not None
        return table

    def by_row(self, by_pattern: Float[Array, "*batch patterns"]) -> Float[Array, "*batch rows"]:
        return by_pattern if self.pattern is None else gather(by_pattern, self.pattern)

    def by_column(self, patterns: Bool[Array, "patterns d"] | None) -> Bool[Array, "d rows"]:
        """Which rows have seen each column."""
        seen = patterns if self.seen is None else self.seen
        assert seen is not None
        return self.by_row(seen.T)


def complete(residuals: Vectors, given: Conditionals, gaps: Gaps) -> Vectors:
    """Put conditional means in the unseen cells, which may hold any finite value.

    The quadratic form of the completed vector is then that of the seen cells' own law.
    """

    def fill() -> Array:
        each = enumerate(residuals)
        return jnp.asarray(sum(gaps.by_row(given.fill[:, :, j]) * r[:, None] for j, r in each))

    return list(jnp.unstack(stored(fill, given.n_seen), axis=1))


def squared_distance(
    residuals: Vectors, whitener: Float[Array, "states d d"]
) -> Float[Array, "states rows"]:
    """|W r|² for a lower triangular W."""
    if len(residuals) > UNROLL_LIMIT:
        return ((whitener @ jnp.stack(residuals, 1)) ** 2).sum(1)
    whitened = (
        sum(whitener[:, i, j, None] * residuals[j] for j in range(i + 1))
        for i in range(len(residuals))
    )
    return jnp.asarray(sum(z * z for z in whitened))


@jax.custom_jvp
def least_distance(
    seen: Vectors, completed: Vectors, whitener: Float[Array, "states d d"]
) -> Float[Array, "states rows"]:
    """`squared_distance(completed, whitener)`, with cheap derivatives in many directions.

    The conditional means minimise the distance, so only the `seen` cells' moves change it.
    """
    return squared_distance(completed, whitener)


@least_distance.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (_, completed, whitener), (moves, _, turn) = primals, tangents
    vectors = jnp.stack(jnp.broadcast_arrays(*completed), 1)
    twice = 2 * whitener @ vectors
    slopes, (first, second, _) = whitener.mT @ twice, distinct_pairs(len(completed))
    by_turn = jnp.einsum("kq,kqr->kr", turn[:, first, second], twice[:, first] * vectors[:, second])
    by_moves = sum(slopes[:, j] * move for j, move in enumerate(moves))
    return least_distance(*primals), by_turn + by_moves


def expected_moments(
    weights: Float[Array, "states rows"],
    completed: Vectors,
    given: Conditionals | None,
    gaps: Gaps | None,
) -> tuple[Float[Array, " states"], Float[Array, "states d"], Float[Array, "states d d"]]:
    """Σ w, E Σ w r and E Σ w r r' over the unseen cells, on the rows that have seen any."""
    if given is None or gaps is None:
        return weighted_moments(weights, completed)
    weights = weights * gaps.by_row(given.n_seen > 0)
    weight, total, scatter = weighted_moments(weights, completed)
    if gaps.pattern is not None:
        weights = jax.ops.segment_sum(weights.T, gaps.pattern, len(given.n_seen)).T
    return weight, total, scatter + jnp.einsum("kijp,kp->kij", given.covariance, weights)


def singular_share() -> float:
    """A column with less of its variance left unexplained is a function of the others."""
    return float(jnp.finfo(float).eps) ** 0.6


def draw(
    rng: np.random.Generator,
    factor: Float[np.ndarray, "states d d"],
    states: Int[np.ndarray, " rows"],
) -> Float[np.ndarray, "rows d"]:
    """Centred draws with each row's covariance `factor @ factor.T`."""
    draws = rng.standard_normal((len(states), factor.shape[-1]))
    return np.stack([(row[states] * draws).sum(1) for row in factor.swapaxes(0, 1)], 1)
