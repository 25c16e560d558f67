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


class Smoothing(NamedTuple):
    log_likelihood: Scalar
    smoothed: Float[Array, "steps states lanes"]
    moves: Float[Array, "states states"]


def smooth(block: Lane, weights: Float[Array, "steps lanes"]) -> Smoothing:
    """The weighted log-likelihood and transition counts of a block, and its posteriors."""
    fast, doubt = smooth_scaled(block, weights)
    is_certified = doubt < 32 * jnp.finfo(doubt.dtype).eps
    return lax.cond(is_certified, lambda: fast, lambda: smooth_in_log_space(block, weights))


def smooth_in_log_space(block: Lane, weights: Float[Array, "steps lanes"]) -> Smoothing:
    def one(lane: Lane, weights: Float[Array, " steps"]):
        seen = log_space.forward(lane)
        return (seen.log_evidence * weights).sum(), *log_space.backward(lane, seen, weights)

    log_likelihood, smoothed, moves = log_space.over_lanes(one, block, weights)
    return Smoothing(log_likelihood.sum(), smoothed, moves.sum(-1))


def follow_best_path(block: Lane, weights: Float[Array, "steps lanes"]) -> Smoothing:
    """What `smooth` gives, if Viterbi's path were certain. The likelihood is that path's."""
    path, terms = log_space.over_lanes(log_space.best_path, block)
    is_in = (path[:, None] == jnp.arange(len(block.log_initial))[:, None]).astype(terms.dtype)
    leaving = is_in * jnp.where(block.last, 0, weights)[:, None]
    return Smoothing((terms * weights).sum(), is_in, outer_sum(leaving[:-1], is_in[1:]))


def smooth_scaled(block: Lane, weights: Float[Array, "steps lanes"]) -> tuple[Smoothing, Scalar]:
    """The scaled recursion, and the posterior mass that rests on raised cells."""
    # A raised move from a raised cell, floor³, must not underflow.
    floor = jnp.finfo(block.log_emissions.dtype).tiny ** (1 / 3.05)
    initial, matrix = (
        jnp.where(log_value > -jnp.inf, jnp.maximum(jnp.exp(log_value), floor**2), 0)
        for log_value in (block.log_initial[:, None], block.log_transitions)
    )
    # States come first where the densities are made; slicing there saves a transposition.
    by_state = block.log_emissions.swapaxes(0, 1)

    def forward(filtered, step):
        log_emission = lax.dynamic_index_in_dim(
            by_state, step, 1, False, allow_negative_indices=False
        )
        first = lax.dynamic_index_in_dim(block.first, step, 0, False, allow_negative_indices=False)
        shift = lax.stop_gradient(log_emission).max(0)
        predicted = jnp.where(first, initial, matrix.T @ filtered)
        joint = jnp.maximum(predicted * jnp.exp(log_emission - shift), floor)
        joint = jnp.where((predicted > 0) & (log_emission > -jnp.inf), joint, 0)
        evidence = joint.sum(0)
        return joint * (1 / evidence), (joint, jnp.maximum(predicted, floor), evidence, shift)

    def backward(ratio, row):
        joint, predicted, evidence, last = row
        smoothed = joint * (1 / evidence) * jnp.where(last, 1, matrix @ ratio)
        return smoothed / predicted, smoothed

    zeros = jnp.zeros_like(block.log_emissions[0])
    _, (joint, predicted, evidence, shift) = lax.scan(forward, zeros, block.rows)
    _, smoothed = lax.scan(backward, zeros, (joint, predicted, evidence, block.last), reverse=True)

    leaving = joint * (jnp.where(block.last, 0, weights) / evidence)[:, None]
    moves = outer_sum(leaving[:-1], (smoothed / predicted)[1:]) * matrix
    log_likelihood = ((log(evidence) + shift) * weights).sum()
    doubt = jnp.where(joint <= floor, smoothed, 0).sum()
    doubt = jnp.where(jnp.isfinite(log_likelihood), doubt, jnp.inf)
    return Smoothing(log_likelihood, smoothed, moves), lax.stop_gradient(doubt)
