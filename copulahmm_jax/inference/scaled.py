"""The tuned forward-backward for a block of lanes: scaled probabilities, with a certificate.

Plain scaling loses a state that falls below the smallest float and cannot be entered again. Here
every possible cell is raised to a floor, so nothing is lost, and the posterior mass that rests on
raised cells bounds the error. A block where that mass is not negligible is redone in log space.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.inference import log_space
from copulahmm_jax.inference.log_space import Lane
from copulahmm_jax.numerics.sums import UNROLL_LIMIT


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


def _product(matrix: Float[Array, "k k"], columns: Float[Array, "k lanes"]) -> Array:
    if len(matrix) > UNROLL_LIMIT:
        return matrix @ columns
    return jnp.asarray(sum(matrix[:, j, None] * columns[j] for j in range(len(matrix))))


def _fold(operation, columns: Float[Array, "k *rest"]) -> Array:
    return functools.reduce(operation, list(columns))


def smooth_scaled(block: Lane, weights: Float[Array, "steps lanes"]) -> tuple[Smoothing, Scalar]:
    """The scaled recursion, and the posterior mass that rests on raised cells."""
    # A raised move from a raised cell, floor³, must not underflow.
    floor = jnp.finfo(block.log_emissions.dtype).tiny ** (1 / 3.05)

    def raised(log_value: Array) -> Array:
        return jnp.where(log_value > -jnp.inf, jnp.maximum(jnp.exp(log_value), floor**2), 0)

    initial, matrix = raised(block.log_initial)[:, None], raised(block.log_transitions)
    shift = lax.stop_gradient(_fold(jnp.maximum, block.log_emissions.swapaxes(0, 1)))
    emissions = raised(block.log_emissions - shift[:, None])

    def forward(filtered, row):
        emission, first = row
        predicted = jnp.where(first, initial, _product(matrix.T, filtered))
        is_possible = (predicted > 0) & (emission > 0)
        joint = jnp.where(is_possible, jnp.maximum(predicted * emission, floor), 0)
        evidence = _fold(jnp.add, joint)
        return joint * (1 / evidence), (joint, predicted, evidence)

    def backward(carry, row):
        (ratio, moves, doubt), (joint, predicted, evidence, last, weight) = carry, row
        filtered, ratio = joint * (1 / evidence), jnp.where(last, 0, ratio)
        smoothed = filtered * jnp.where(last, 1, _product(matrix, ratio))
        doubt += jnp.where(joint <= floor, smoothed, 0)
        moves += (filtered * weight) @ ratio.T
        return (smoothed / jnp.maximum(predicted, floor), moves, doubt), smoothed

    zeros = jnp.zeros_like(emissions[0])
    _, (joint, predicted, evidence) = lax.scan(forward, zeros, (emissions, block.first))
    rows = (joint, predicted, evidence, block.last, weights)
    (_, moves, doubt), smoothed = lax.scan(
        backward, (zeros, jnp.zeros_like(matrix), zeros), rows, reverse=True
    )
    log_likelihood = ((jnp.log(evidence) + shift) * weights).sum()
    doubt = jnp.where(jnp.isfinite(log_likelihood), doubt.sum(), jnp.inf)
    return Smoothing(log_likelihood, smoothed, moves * matrix), lax.stop_gradient(doubt)
