"""The tuned forward-backward for a block of lanes: scaled probabilities, with a certificate.

Plain scaling loses a state that falls below the smallest float and cannot be entered again. Here
every possible cell is raised to a floor, so nothing is lost, and the posterior mass that rests on
raised cells bounds the error. A block where that mass is not negligible is redone in log space.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.inference.log_space import Lane
from copulahmm_jax.numerics.elementary import log
from copulahmm_jax.numerics.sums import outer_sum, weighted_sums

# Each row's probabilities for the step out of it, in place of a block's `log_transitions`.
Matrices = Float[Array, "states states steps lanes"] | None
Weights = Float[Array, "steps lanes"]
# Up to this many states, a fused sum is faster than a matrix product.
_MOST_UNROLLED = 8


class Smoothing(NamedTuple):
    """`slope` is the gradient in `Matrices`, or in the one log matrix: the moves' counts."""

    log_likelihood: Scalar
    smoothed: Float[Array, "steps states lanes"]
    slope: Float[Array, "states states *cells"]


def _floor(block: Lane) -> float:
    """A raised move from a raised cell, floor³, must not underflow."""
    return float(jnp.finfo(block.log_emissions.dtype).tiny) ** (1 / 3.05)


def _at(array: Array, step: Array | int, axis: int) -> Array:
    return lax.dynamic_index_in_dim(array, step, axis, False, allow_negative_indices=False)


class _Recursion:
    def __init__(self, block: Lane, matrices: Matrices):
        self.block, self.matrices, self.floor = block, matrices, _floor(block)
        self.initial = self._raised(block.log_initial[:, None])
        self.matrix: Any = self._raised(block.log_transitions) if matrices is None else None
        # States come first where the densities are made; slicing there saves a transposition.
        self.by_state = block.log_emissions.swapaxes(0, 1)

    def _raised(self, log_value: Array) -> Array:
        return jnp.where(log_value > -jnp.inf, jnp.maximum(jnp.exp(log_value), self.floor**2), 0)

    def _matrices_at(self, step: Array | int) -> Float[Array, "states states #lanes"]:
        if self.matrices is None:
            return self.matrix[..., None]
        own = _at(self.matrices, step, 2)
        return jnp.where(own > 0, jnp.maximum(own, self.floor**2), 0)

    def move(self, vectors: Array, step: Array | int, axis: int) -> Array:
        """Sum over the states left (axis 0) or entered (axis 1), in the step out of `step`."""
        if self.matrices is None and vectors.ndim == 2 and len(vectors) > _MOST_UNROLLED:
            return (self.matrix if axis else self.matrix.T) @ vectors
        parts = enumerate(jnp.unstack(self._matrices_at(step), axis=axis))
        return jnp.asarray(sum(part * vectors[..., k, None, :] for k, part in parts))

    def weigh(self, predicted: Array, step: Array | int) -> tuple[Array, Array]:
        """The joint probabilities, and the log of the factor taken out of them."""
        log_emission = _at(self.by_state, step, 1)
        shift = lax.stop_gradient(log_emission).max(0)
        joint = jnp.maximum(predicted * jnp.exp(log_emission - shift), self.floor)
        return jnp.where((predicted > 0) & (log_emission > -jnp.inf), joint, 0), shift

    def forward(self, filtered: Array, step: Array) -> tuple[Array, tuple[Array, ...]]:
        first = _at(self.block.first, step, 0)
        predicted = jnp.where(first, self.initial, self.move(filtered, step - 1, 0))
        joint, shift = self.weigh(predicted, step)
        evidence = joint.sum(0)
        filtered = joint * (1 / jnp.maximum(evidence, self.floor / 2))
        # Reading `joint` keeps XLA from writing it over `predicted`, which it does not vectorise.
        divisor = jnp.where(joint > 0, jnp.maximum(predicted, self.floor), 1)
        return filtered, (joint, divisor, evidence, shift)

    def backward(self, ratio: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        joint, predicted, evidence, last, step = row
        smoothed = joint * (1 / evidence) * jnp.where(last, 1, self.move(ratio, step, 1))
        return smoothed / predicted, smoothed


def _total(weights: Weights, evidence: Array, shift: Array) -> Scalar:
    return weighted_sums(weights, [log(evidence), shift]).sum()


def smooth(
    block: Lane, weights: Weights, matrices: Matrices = None
) -> tuple[Callable[[], Smoothing], Scalar]:
    """What finishes the scaled recursion, and the posterior mass that rests on raised cells."""
    recursion, zeros = _Recursion(block, matrices), jnp.zeros_like(block.log_emissions[0])
    _, (joint, predicted, evidence, shift) = lax.scan(recursion.forward, zeros, block.rows)
    rows = (joint, predicted, evidence, block.last, block.rows)
    _, smoothed = lax.scan(recursion.backward, zeros, rows, reverse=True)

    log_likelihood = _total(weights, evidence, shift)
    doubt = jnp.where(joint <= recursion.floor, smoothed, 0).sum()
    doubt = jnp.where(jnp.isfinite(log_likelihood), doubt, jnp.inf)

    def finish() -> Smoothing:
        leaving = joint * (jnp.where(block.last, 0, weights) / evidence)[:, None]
        if matrices is None:
            slope = outer_sum(leaving[:-1], (smoothed / predicted)[1:]) * recursion.matrix
        else:
            slope = outer_pairs(leaving, smoothed / predicted)
        return Smoothing(log_likelihood, smoothed, slope)

    return finish, lax.stop_gradient(doubt)


def likelihood(block: Lane, weights: Weights, matrices: Matrices) -> tuple[Scalar, Scalar]:
    """The forward recursion alone, and whether it raised no cell, and so needs no certificate."""
    recursion = _Recursion(block, matrices)

    def step(filtered: Array, row: Array) -> tuple[Array, tuple[Array, ...]]:
        filtered, (joint, divisor, evidence, shift) = recursion.forward(filtered, row)
        return filtered, (jnp.where(joint == recursion.floor, divisor, 0), evidence, shift)

    zeros = jnp.zeros_like(block.log_emissions[0])
    _, (raised, evidence, shift) = lax.scan(step, zeros, block.rows)
    total = _total(weights, evidence, shift)
    return total, jnp.isfinite(total) & (raised.sum() == 0)


def outer_pairs(leaving: Array, entering: Array) -> Float[Array, "states states steps lanes"]:
    following = jnp.roll(entering, -1, 0)
    return leaving.swapaxes(0, 1)[:, None] * following.swapaxes(0, 1)


def transfers(pieces: Lane, matrices: Matrices) -> tuple[Array, Array, Array]:
    """The probabilities of `in_time.Transfers`, and whether no cell had to be raised for them."""
    recursion, (steps, states, lanes) = _Recursion(pieces, matrices), pieces.log_emissions.shape

    def weigh(predicted: Array, step: Array | int) -> tuple[Array, Array, Array]:
        joint = recursion.weigh(predicted, step)[0]
        cells = joint.reshape(-1, lanes)
        n_raised = (cells == recursion.floor).sum(0, cells.dtype)
        return joint, 1 / jnp.maximum(cells.sum(0), recursion.floor / 2), n_raised

    def advance(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        filtered, is_padding = state[0] * state[1], _at(pieces.first, step, 0)
        predicted = jnp.where(is_padding, filtered, recursion.move(filtered, step - 1, 0))
        joint, scale, n_raised = weigh(predicted, step)
        return joint, scale, n_raised + state[2]

    identity = jnp.broadcast_to(jnp.eye(states)[..., None], (states, states, lanes))
    joint, scale, n_raised = lax.fori_loop(1, steps - 1, advance, weigh(identity, 0))
    filtered = joint * scale
    total = filtered.sum(1)
    passed = jnp.where(pieces.first[-1], total[:, None], recursion.move(filtered, steps - 2, 0))
    is_raised = (passed > 0) & (passed < recursion.floor)
    return passed, total, ~n_raised.any() & ~is_raised.any()
