"""Forward-backward on scaled probabilities (Rabiner, 1989), with a bound on its error.

Plain scaling loses a state that falls below the smallest float and cannot be entered again. Here
every possible cell is raised to a floor, so nothing is lost, and the posterior mass that rests on
raised cells bounds the error. A block where that mass is not negligible is redone in log space.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, PyTree, Scalar

from copulahmm_jax.inference.log_space import Lane
from copulahmm_jax.numerics.elementary import log
from copulahmm_jax.numerics.hardware import unroll_for
from copulahmm_jax.numerics.sums import fold, outer_sum, totals

# Each row's probabilities for the step out of it, in place of a block's `log_transitions`.
Matrices = Float[Array, "states states steps lanes"] | None
Weights = Float[Array, "steps lanes"]
# Up to this many states, a fused sum is faster than a matrix product.
_MOST_UNROLLED = 8


class Smoothing(NamedTuple):
    """The result of forward-backward on a block.

    `weighted` is `smoothed` times the rows' weights, laid out as the densities are.

    `gradient` is the gradient in `Matrices`, or in the one log matrix: the moves' counts.
    """

    log_likelihood: Scalar
    smoothed: Float[Array, "steps states lanes"]
    weighted: Float[Array, "states rows"]
    gradient: Float[Array, "states states *cells"]


class _Filtering(NamedTuple):
    """The filtered probabilities are `joint` times `scale`."""

    joint: Float[Array, "*steps states lanes"]
    predicted: Float[Array, "*steps states lanes"]
    scale: Float[Array, "*steps lanes"]
    log_evidence: Float[Array, "*steps lanes"]


def _at(array: Array, step: Array | int, axis: int) -> Array:
    return lax.dynamic_index_in_dim(array, step, axis, False, allow_negative_indices=False)


def _like(array: Array, other: Array) -> Array:
    """Return `array` with leading axes of length 1, up to the rank of `other`."""
    return lax.expand_dims(array, range(other.ndim - array.ndim))


def _at_least(x: Array, floor: float) -> Array:
    """Return `maximum(x, floor)` in one instruction, where `jnp.maximum` takes three on a CPU."""
    return jnp.where(x < floor, floor, x)


def _over_steps(advance: Callable, start: PyTree, steps: int, backwards: bool = False) -> PyTree:
    """Run `lax.scan` over the steps' numbers. From an array, they would make slices gathers."""

    def counted(carry: tuple[PyTree, Array], _: None) -> tuple[PyTree, PyTree]:
        state, result = advance(*carry)
        return (state, carry[1] + (-1 if backwards else 1)), result

    first = jnp.array(steps - 1 if backwards else 0)
    (state, _), results = lax.scan(
        counted, (start, first), length=steps, reverse=backwards, unroll=unroll_for(steps)
    )
    return state, results


class _Recursion(NamedTuple):
    """A block's probabilities, in the layout that the scaled recursions read."""

    initial: Float[Array, "states 1"]
    moves: Float[Array, "states states *cells"]
    # States come first where the densities are made; slicing there saves a transposition.
    log_emissions: Float[Array, "states steps lanes"]
    first: Bool[Array, "steps lanes"]

    @staticmethod
    def of(block: Lane, matrices: Matrices) -> "_Recursion":
        def raised(log_value: Array) -> Array:
            least = _floor(block.log_emissions) ** 2
            return jnp.where(log_value > -jnp.inf, jnp.maximum(jnp.exp(log_value), least), 0)

        moves = raised(block.log_transitions) if matrices is None else matrices
        by_state = block.log_emissions.swapaxes(0, 1)
        return _Recursion(raised(block.log_initial[:, None]), moves, by_state, block.first)

    @property
    def floor(self) -> float:
        return _floor(self.log_emissions)

    @property
    def is_unrolled(self) -> bool:
        return len(self.initial) <= _MOST_UNROLLED

    def total(self, by_state: Array, axis: int = 0) -> Array:
        return fold(jnp.add, by_state, axis) if self.is_unrolled else by_state.sum(axis)

    def _matrices_at(self, step: Array | int) -> Float[Array, "states states #lanes"]:
        if self.moves.ndim == 2:
            return self.moves[..., None]
        matrices = _at(self.moves, step, 2)
        return jnp.where(matrices > 0, _at_least(matrices, self.floor**2), 0)

    def move(self, vectors: Array, step: Array | int, axis: int) -> Array:
        """Sum over the states left (axis 0) or entered (axis 1), in the step out of `step`."""
        if self.moves.ndim == vectors.ndim == 2 and not self.is_unrolled:
            return (self.moves if axis else self.moves.T) @ vectors
        parts = enumerate(jnp.unstack(self._matrices_at(step), axis=axis))
        return jnp.asarray(
            sum(_like(part, vectors) * vectors[..., k, None, :] for k, part in parts)
        )

    def weigh(self, predicted: Array, step: Array | int) -> tuple[Array, Array]:
        """Return the joint probabilities of a step, and the log of the factor taken out of them."""
        log_emission = _at(self.log_emissions, step, 1)
        constant = lax.stop_gradient(log_emission)
        shift = fold(jnp.maximum, constant, 0) if self.is_unrolled else constant.max(0)
        density = _like(jnp.exp(log_emission - shift[None]), predicted)
        joint = _at_least(predicted * density, self.floor)
        is_possible = (predicted > 0) & _like(log_emission > -jnp.inf, predicted)
        return jnp.where(is_possible, joint, 0), shift

    def forward(self, keep: Callable[[_Filtering], PyTree]) -> PyTree:
        """Run the forward recursion, and return what `keep` takes from each step."""

        def advance(filtered: Array, step: Array) -> tuple[Array, PyTree]:
            first = _at(self.first, step, 0)
            predicted = jnp.where(first[None], self.initial, self.move(filtered, step - 1, 0))
            joint, shift = self.weigh(predicted, step)
            evidence = self.total(joint)
            scale = 1 / _at_least(evidence, self.floor / 2)
            # Reading `joint` stops XLA writing it over `predicted`, which it does not vectorise.
            predicted = jnp.where(joint > 0, _at_least(predicted, self.floor), 1)
            return joint * scale[None], keep(
                _Filtering(joint, predicted, scale, log(evidence) + shift)
            )

        zeros = jnp.zeros_like(self.log_emissions[:, 0])
        return _over_steps(advance, zeros, len(self.first))[1]


def _floor(like: Array) -> float:
    """Return the least probability of a cell, whose cube must not underflow."""
    return float(jnp.finfo(like.dtype).tiny) ** (1 / 3.05)


def _both_ways(
    recursion: _Recursion, last: Bool[Array, "steps lanes"], weights: Weights
) -> tuple[_Filtering, Array, Array, Weights]:
    """Run both recursions.

    Returns the filter, the smoothed over the predicted probabilities, the weighted smoothed ones,
    and the posterior mass on raised cells.
    """
    states, steps, lanes = recursion.log_emissions.shape
    filtering = recursion.forward(lambda filtering: filtering)

    def retreat(after: tuple[Array, Array], step: Array) -> tuple[PyTree, Array]:
        ratio, weighted = after
        joint, predicted, scale, ends, weight = (
            _at(array, step, 0)
            for array in (filtering.joint, filtering.predicted, filtering.scale, last, weights)
        )
        ratio = (
            joint
            * scale[None]
            * jnp.where(ends[None], 1, recursion.move(ratio, step, 1))
            / predicted
        )
        # Merging the steps with the lanes afterwards would cost a division for each index.
        weighted = lax.dynamic_update_slice_in_dim(
            weighted,
            ratio * predicted * weight[None],
            step * lanes,
            1,
            allow_negative_indices=False,
        )
        return (ratio, weighted), ratio

    start = (
        jnp.zeros_like(filtering.joint[0]),
        jnp.zeros_like(filtering.joint, shape=(states, steps * lanes)),
    )
    (_, weighted), ratio = _over_steps(retreat, start, steps, backwards=True)
    raised_mass = jnp.where(filtering.joint <= recursion.floor, ratio * filtering.predicted, 0)
    return filtering, ratio, weighted, recursion.total(raised_mass, 1)


def smooth(
    block: Lane, weights: Weights, matrices: Matrices = None
) -> tuple[Callable[[], Smoothing], Scalar]:
    """Return a function that finishes the smoothing, and the bound on its relative error."""
    recursion = _Recursion.of(block, matrices)
    filtering, ratio, weighted, raised_mass = _both_ways(recursion, block.last, weights)
    log_likelihood, error_bound = totals([weights * filtering.log_evidence, raised_mass])

    def finish() -> Smoothing:
        leaving = filtering.joint * (jnp.where(block.last, 0, weights) * filtering.scale)[:, None]
        if matrices is None:
            gradient = outer_sum(leaving[:-1], ratio[1:]) * recursion.moves
        else:
            gradient = outer_pairs(leaving, ratio)
        return Smoothing(log_likelihood, ratio * filtering.predicted, weighted, gradient)

    return finish, lax.stop_gradient(jnp.where(jnp.isfinite(log_likelihood), error_bound, jnp.inf))


def likelihood(block: Lane, weights: Weights, matrices: Matrices) -> tuple[Scalar, Scalar]:
    """Return the log-likelihood, and whether it is exact because no cell was raised."""
    recursion = _Recursion.of(block, matrices)

    def keep(filtering: _Filtering) -> tuple[Array, Array]:
        raised = jnp.where(filtering.joint == recursion.floor, filtering.predicted, 0)
        return filtering.log_evidence, recursion.total(raised)

    log_evidence, raised = recursion.forward(keep)
    total, raised = totals([weights * log_evidence, raised])
    return total, jnp.isfinite(total) & (raised == 0)


def outer_pairs(leaving: Array, entering: Array) -> Float[Array, "states states steps lanes"]:
    """Return each row's outer product of `leaving` with the next row's `entering`."""
    following = jnp.roll(entering, -1, 0)
    return leaving.swapaxes(0, 1)[:, None] * following.swapaxes(0, 1)[None]


def transfers(pieces: Lane, matrices: Matrices) -> tuple[Array, Array, Array]:
    """Return the probabilities of `in_time.Transfers`, and whether no cell was raised for them."""
    recursion = _Recursion.of(pieces, matrices)
    states, steps, lanes = recursion.log_emissions.shape

    def weigh(predicted: Array, step: Array | int) -> tuple[Array, Array, Array]:
        """Return the joint probabilities of a step, and the log of the factor taken out of them."""
        joint = recursion.weigh(predicted, step)[0]
        total, raised = (
            recursion.total(recursion.total(cells))
            for cells in (joint, jnp.where(joint == recursion.floor, joint, 0))
        )
        return joint, 1 / _at_least(total, recursion.floor / 2), raised

    def advance(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        filtered = state[0] * state[1][None, None]
        is_padding = _at(recursion.first, step, 0)[None, None]
        predicted = jnp.where(is_padding, filtered, recursion.move(filtered, step - 1, 0))
        joint, scale, raised = weigh(predicted, step)
        return joint, scale, raised + state[2]

    identity = jnp.broadcast_to(jnp.eye(states)[..., None], (states, states, lanes))
    joint, scale, raised = lax.fori_loop(
        1, steps - 1, advance, weigh(identity, 0), unroll=unroll_for(steps)
    )
    filtered = joint * scale[None, None]
    total, onward = filtered.sum(1), recursion.move(filtered, steps - 2, 0)
    passed = jnp.where(pieces.first[None, -1:], total[:, None], onward)
    is_raised = (passed > 0) & (passed < recursion.floor)
    return passed, total, ~raised.any() & ~is_raised.any()


@custom_vmap
def for_whole_batch(is_certified: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return the flag, or under `vmap` whether all of the batch have it.

    A `lax.cond` on a flag that differs within a batch would always run both its branches.
    """
    return is_certified


@for_whole_batch.def_vmap
def _(size: int, is_batched: list[bool], is_certified: Array) -> tuple[Array, bool]:
    return for_whole_batch(is_certified.all()), False
