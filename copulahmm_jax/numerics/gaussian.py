"""Multivariate normal densities with missing cells. Vectors are lists of [states, rows] arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.numerics.sums import UNROLL_LIMIT, gather, weighted_moments
from copulahmm_jax.numerics.sweep import sweep

Vectors = Sequence[Float[Array, "states rows"]]


class Conditionals(NamedTuple):
    """For each pattern of seen cells, the law of the unseen ones given them."""

    fill: Float[Array, "states d d patterns"]
    covariance: Float[Array, "states d d patterns"]
    log_det: Float[Array, "states patterns"]


def condition(
    covariance: Float[Array, "states d d"], seen: Bool[Array, "patterns d"]
) -> Conditionals:
    swept, log_det = sweep(covariance[:, None], seen)
    swept, seen = jnp.moveaxis(swept, 1, -1), seen.T
    identity = jnp.eye(len(seen))[..., None]
    fill = jnp.where(seen[None], jnp.where(seen[:, None], identity, swept), 0)
    return Conditionals(fill, jnp.where(seen[None] | seen[:, None], 0, swept), log_det)


def complete(residuals: Vectors, given: Conditionals, pattern: Int[Array, " rows"]) -> Vectors:
    """Put conditional means in the unseen cells, which may hold any finite value.

    The quadratic form of the completed vector is then that of the seen cells' own law.
    """
    total = sum(gather(given.fill[:, :, j], pattern) * r[:, None] for j, r in enumerate(residuals))
    return list(jnp.unstack(jnp.asarray(total), axis=1))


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


def expected_moments(
    weights: Float[Array, "states rows"],
    completed: Vectors,
    given: Conditionals | None,
    pattern: Int[Array, " rows"] | None,
) -> tuple[Float[Array, " states"], Float[Array, "states d"], Float[Array, "states d d"]]:
    """Σ w, E Σ w r and E Σ w r r' over the unseen cells."""
    weight, total, scatter = weighted_moments(weights, completed)
    if given is not None:
        by_pattern = jnp.zeros_like(given.log_det).at[:, pattern].add(weights)
        scatter += jnp.einsum("kijp,kp->kij", given.covariance, by_pattern)
    return weight, total, scatter


def invert_unit_lower(matrix: Float[Array, "*states d d"]) -> Float[Array, "*states d d"]:
    identity = np.broadcast_to(np.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    if matrix.shape[-1] <= 2:
        return 2 * identity - matrix
    return lax.linalg.triangular_solve(
        matrix, identity, left_side=True, lower=True, unit_diagonal=True
    )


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
    for state, own in enumerate(factor):
        draws[states == state] @= own.T
    return draws
