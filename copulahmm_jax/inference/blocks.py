"""Smoothing and decoding a block of lanes."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from copulahmm_jax.inference import log_space, scaled
from copulahmm_jax.inference.log_space import Lane
from copulahmm_jax.inference.scaled import Matrices, Smoothing, Weights, outer_pairs
from copulahmm_jax.numerics.sums import outer_sum


def smooth(block: Lane, weights: Weights, matrices: Matrices = None) -> Smoothing:
    """The weighted log-likelihood of a block, its posteriors, and its gradient in the moves."""
    finish, doubt = scaled.smooth(block, weights, matrices)

    def redo(by_state: Array) -> Smoothing:
        same = block._replace(log_emissions=by_state.swapaxes(0, 1))
        return smooth_in_log_space(same, weights, matrices)

    is_certified = scaled.for_whole_batch(doubt < 32 * jnp.finfo(doubt.dtype).eps)
    return lax.cond(is_certified, lambda _: finish(), redo, block.log_emissions.swapaxes(0, 1))


def likelihood(block: Lane, weights: Weights, matrices: Matrices = None) -> Scalar:
    """The weighted log-likelihood of a block, and nothing more."""

    def redo() -> Scalar:
        lanes = block if matrices is None else block.with_matrices(matrices)
        return (log_space.over_lanes(log_space.forward, lanes).log_evidence * weights).sum()

    total, is_exact = scaled.likelihood(block, weights, matrices)
    return lax.cond(scaled.for_whole_batch(is_exact), lambda: total, redo)


def smooth_in_log_space(block: Lane, weights: Weights, matrices: Matrices = None) -> Smoothing:
    def one(lane: Lane, weights: Float[Array, " steps"]):
        seen = log_space.forward(lane)
        posteriors = log_space.backward(lane, seen, weights if matrices is None else None)
        return (seen.log_evidence * weights).sum(), *posteriors

    block = block if matrices is None else block.with_matrices(matrices)
    log_likelihood, smoothed, pairs = log_space.over_lanes(one, block, weights)
    if matrices is None:
        slope = pairs.sum(-1)
    else:
        slope = _over(jnp.moveaxis(pairs, 0, 2) * weights, matrices)
    return Smoothing(log_likelihood.sum(), smoothed, _weighted(smoothed, weights), slope)


def best_path(block: Lane) -> tuple[Int[Array, "steps lanes"], Float[Array, "steps lanes"]]:
    """Viterbi's paths, and terms that sum to their log joint probabilities."""
    return log_space.over_lanes(log_space.best_path, block)


def follow_best_path(block: Lane, weights: Weights, matrices: Matrices = None) -> Smoothing:
    """What `smooth` gives, if Viterbi's path were certain. The likelihood is that path's."""
    path, terms = best_path(block)
    is_in = (path[:, None] == jnp.arange(len(block.log_initial))[:, None]).astype(terms.dtype)
    leaving = is_in * jnp.where(block.last, 0, weights)[:, None]
    if matrices is None:
        slope = outer_sum(leaving[:-1], is_in[1:])
    else:
        slope = _over(outer_pairs(leaving, is_in), matrices)
    return Smoothing((terms * weights).sum(), is_in, _weighted(is_in, weights), slope)


def _weighted(
    smoothed: Float[Array, "steps states lanes"], weights: Weights
) -> Float[Array, "states rows"]:
    return (smoothed.swapaxes(0, 1) * weights).reshape(-1, weights.size)


def _over(counts: Array, matrices: Array) -> Array:
    return counts / jnp.where(matrices > 0, matrices, 1)
