"""Smoothing and decoding a block of lanes."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Scalar

from copulahmm_jax.inference import log_space, scaled
from copulahmm_jax.inference.log_space import Lane
from copulahmm_jax.inference.paths import best_path
from copulahmm_jax.inference.scaled import (
    Matrices,
    Smoothing,
    Weights,
    outer_pairs,
    weighted_by_state,
)
from copulahmm_jax.numerics.sums import for_whole_batch, grand_total, outer_sum


def smooth(
    block: Lane, weights: Weights, matrices: Matrices = None, falls_back: bool = True
) -> Smoothing:
    """Return a block's weighted log-likelihood, its posteriors and its gradient in the moves.

    The scaled recursion gives them if its error bound is at the level of rounding, and else the
    log-space one does. Unless it `falls_back` to that, the log-likelihood is then NaN.
    """
    finish, error_bound = scaled.smooth(block, weights, matrices)
    if not falls_back:
        result = finish()
        total = jnp.where(_is_negligible(error_bound), result.log_likelihood, jnp.nan)
        return result._replace(log_likelihood=total)

    def redo(by_state: Array) -> Smoothing:
        same = block._replace(log_emissions=by_state.swapaxes(0, 1))
        same = same if matrices is None else same.with_matrices(matrices)
        return smooth_in_log_space(same, weights, matrices)

    by_state = block.log_emissions.swapaxes(0, 1)
    return lax.cond(_is_negligible(error_bound), lambda _: finish(), redo, by_state)


def likelihood(block: Lane, weights: Weights, matrices: Matrices = None) -> Scalar:
    """Return a block's weighted log-likelihood, as `smooth` does."""

    def redo() -> Scalar:
        lanes = block if matrices is None else block.with_matrices(matrices)
        return likelihood_in_log_space(lanes, weights)

    log_likelihood, error_bound = scaled.likelihood(block, weights, matrices)
    return lax.cond(_is_negligible(error_bound), lambda: log_likelihood, redo)


def evidence(block: Lane, matrices: Matrices = None) -> Weights:
    """Return terms that add up to each sequence's log-likelihood, as `smooth` finds it."""

    def redo() -> Weights:
        return evidence_in_log_space(block if matrices is None else block.with_matrices(matrices))

    ones = jnp.ones(block.first.shape, block.log_emissions.dtype)
    terms, error_bound = scaled.evidence(block, ones, matrices)
    error_bound = scaled.if_finite(grand_total(terms), error_bound)
    return lax.cond(_is_negligible(error_bound), lambda: terms, redo)


def evidence_in_log_space(block: Lane) -> Weights:
    """Return each row's log probability given the earlier ones, by the defining recursion."""
    return log_space.over_lanes(log_space.forward, block).log_evidence


def _is_negligible(error_bound: Scalar) -> Bool[Array, ""]:
    return for_whole_batch(error_bound < 32 * jnp.finfo(error_bound.dtype).eps)


def weighted(log_terms: Weights, weights: Weights) -> Weights:
    """Return the product, in which an impossible row of weight 0 counts for nothing."""
    return jnp.where((weights == 0) & (log_terms == -jnp.inf), 0, log_terms) * weights


def likelihood_in_log_space(block: Lane, weights: Weights) -> Scalar:
    """Return the weighted log-likelihood of a block, by the recursion that defines it."""
    return weighted(evidence_in_log_space(block), weights).sum()


def smooth_in_log_space(block: Lane, weights: Weights, matrices: Matrices = None) -> Smoothing:
    """Return what `smooth` does, by the recursions that define it.

    They read the block's own log transitions. The gradient is the expected counts over `matrices`.
    """

    def on_lane(lane: Lane, weights: Float[Array, " steps"]):
        filtering = log_space.forward(lane)
        posteriors = log_space.backward(lane, filtering, weights if matrices is None else None)
        return weighted(filtering.log_evidence, weights).sum(), *posteriors

    log_likelihood, smoothed, pairs = log_space.over_lanes(on_lane, block, weights)
    if matrices is None:
        gradient = pairs.sum(-1)
    else:
        gradient = _divided(jnp.moveaxis(pairs, 0, 2) * weights[None, None], matrices)
    return Smoothing(log_likelihood.sum(), smoothed, weighted_by_state(smoothed, weights), gradient)


def follow_best_path(block: Lane, weights: Weights, matrices: Matrices = None) -> Smoothing:
    """Return what `smooth` would if the Viterbi paths were certain, with their likelihood."""
    path, terms = best_path(block)
    is_in = (path[:, None] == jnp.arange(len(block.log_initial))[None, :, None]).astype(terms.dtype)
    leaving = is_in * jnp.where(block.last, 0, weights)[:, None]
    if matrices is None:
        gradient = outer_sum(leaving[:-1], is_in[1:])
    else:
        gradient = _divided(outer_pairs(leaving, is_in), matrices)
    return Smoothing(
        weighted(terms, weights).sum(), is_in, weighted_by_state(is_in, weights), gradient
    )


def _divided(counts: Array, matrices: Array) -> Array:
    return counts / jnp.where(matrices > 0, matrices, 1)
