"""The tuned forward-backward for a block of lanes: scaled probabilities, with a certificate.

Plain scaling loses a state that falls below the smallest float and cannot be entered again. Here
every possible cell is raised to a floor, so nothing is lost, and the posterior mass that rests on
raised cells bounds the error. A block where that mass is not negligible is redone in log space.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.inference import log_space
from copulahmm_jax.inference.log_space import Lane
from copulahmm_jax.numerics.elementary import log
from copulahmm_jax.numerics.sums import outer_sum

# Each row's probabilities for the step out of it, in place of a block's `log_transitions`.
Matrices = Float[Array, "states states steps lanes"] | None
Weights = Float[Array, "steps lanes"]


class Smoothing(NamedTuple):
    """`slope` is the gradient in the one log matrix, which is the moves' counts, or in `Matrices`."""

    log_likelihood: Scalar
    smoothed: Float[Array, "steps states lanes"]
    slope: Float[Array, "states states *cells"]


def smooth(block: Lane, weights: Weights, matrices: Matrices = None) -> Smoothing:
    """The weighted log-likelihood and transition counts of a block, and its posteriors."""
    fast, doubt = smooth_scaled(block, weights, matrices)
    is_certified = doubt < 32 * jnp.finfo(doubt.dtype).eps
    return lax.cond(
        is_certified, lambda: fast, lambda: smooth_in_log_space(block, weights, matrices)
    )


def smooth_in_log_space(block: Lane, weights: Weights, matrices: Matrices = None) -> Smoothing:
    def one(lane: Lane, weights: Float[Array, " steps"]):
        seen = log_space.forward(lane)
        posteriors = log_space.backward(lane, seen, weights if matrices is None else None)
        return (seen.log_evidence * weights).sum(), *posteriors

    block = block if matrices is None else block.with_matrices(matrices)
    log_likelihood, smoothed, pairs = log_space.over_lanes(one, block, weights)
    if matrices is None:
        return Smoothing(log_likelihood.sum(), smoothed, pairs.sum(-1))
    slope = _over(jnp.moveaxis(pairs, 0, 2) * weights, matrices)
    return Smoothing(log_likelihood.sum(), smoothed, slope)


def _over(counts: Array, matrices: Array) -> Array:
    return counts / jnp.where(matrices > 0, matrices, 1)


def _pairs(leaving: Array, entering: Array) -> Float[Array, "states states steps lanes"]:
    following = jnp.roll(entering, -1, 0)
    return leaving.swapaxes(0, 1)[:, None] * following.swapaxes(0, 1)


def follow_best_path(block: Lane, weights: Weights, matrices: Matrices = None) -> Smoothing:
    """What `smooth` gives, if Viterbi's path were certain. The likelihood is that path's."""
    block = block if matrices is None else block.with_matrices(matrices)
    path, terms = log_space.over_lanes(log_space.best_path, block)
    is_in = (path[:, None] == jnp.arange(len(block.log_initial))[:, None]).astype(terms.dtype)
    leaving = is_in * jnp.where(block.last, 0, weights)[:, None]
    if matrices is None:
        return Smoothing((terms * weights).sum(), is_in, outer_sum(leaving[:-1], is_in[1:]))
    return Smoothing((terms * weights).sum(), is_in, _over(_pairs(leaving, is_in), matrices))


def _at(array: Array, step: Array, axis: int) -> Array:
    return lax.dynamic_index_in_dim(array, step, axis, False, allow_negative_indices=False)


def smooth_scaled(
    block: Lane, weights: Weights, matrices: Matrices = None
) -> tuple[Smoothing, Scalar]:
    """The scaled recursion, and the posterior mass that rests on raised cells."""
    # A raised move from a raised cell, floor³, must not underflow.
    floor = jnp.finfo(block.log_emissions.dtype).tiny ** (1 / 3.05)

    def raised(log_value: Array) -> Array:
        return jnp.where(log_value > -jnp.inf, jnp.maximum(jnp.exp(log_value), floor**2), 0)

    initial = raised(block.log_initial[:, None])
    matrix = raised(block.log_transitions) if matrices is None else None

    def move(vectors: Array, step: Array, axis: int) -> Array:
        """Sum over the states left (axis 0) or entered (axis 1), in the step out of `step`."""
        if matrices is None:
            return (matrix if axis else matrix.T) @ vectors  # pyright: ignore[reportOptionalMemberAccess]
        own = _at(matrices, step, 2)
        own = jnp.unstack(jnp.where(own > 0, jnp.maximum(own, floor**2), 0), axis=axis)
        return jnp.asarray(sum(part * vector for part, vector in zip(own, vectors, strict=True)))

    # States come first where the densities are made; slicing there saves a transposition.
    by_state = block.log_emissions.swapaxes(0, 1)

    def forward(filtered, step):
        log_emission, first = _at(by_state, step, 1), _at(block.first, step, 0)
        shift = lax.stop_gradient(log_emission).max(0)
        predicted = jnp.where(first, initial, move(filtered, step - 1, 0))
        joint = jnp.maximum(predicted * jnp.exp(log_emission - shift), floor)
        joint = jnp.where((predicted > 0) & (log_emission > -jnp.inf), joint, 0)
        evidence = joint.sum(0)
        return joint * (1 / evidence), (joint, jnp.maximum(predicted, floor), evidence, shift)

    def backward(ratio, row):
        joint, predicted, evidence, last, step = row
        smoothed = joint * (1 / evidence) * jnp.where(last, 1, move(ratio, step, 1))
        return smoothed / predicted, smoothed

    zeros = jnp.zeros_like(block.log_emissions[0])
    _, (joint, predicted, evidence, shift) = lax.scan(forward, zeros, block.rows)
    rows = (joint, predicted, evidence, block.last, block.rows)
    _, smoothed = lax.scan(backward, zeros, rows, reverse=True)

    leaving = joint * (jnp.where(block.last, 0, weights) / evidence)[:, None]
    if matrices is None:
        slope = outer_sum(leaving[:-1], (smoothed / predicted)[1:]) * matrix
    else:
        slope = _pairs(leaving, smoothed / predicted)
    log_likelihood = ((log(evidence) + shift) * weights).sum()
    doubt = jnp.where(joint <= floor, smoothed, 0).sum()
    doubt = jnp.where(jnp.isfinite(log_likelihood), doubt, jnp.inf)
    return Smoothing(log_likelihood, smoothed, slope), lax.stop_gradient(doubt)
