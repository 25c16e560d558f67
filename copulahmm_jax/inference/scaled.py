"""Forward-backward on scaled probabilities (Rabiner, 1989), with a bound on its error.

Plain scaling loses a state that falls below the smallest float and cannot be entered again. Here
the forward recursion raises every possible cell to a floor, so nothing is lost. What that adds to
the likelihood is at most the posterior mass of the raised cells, which the backward recursion
finds. A block where that mass is not negligible is redone in log space.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree, Scalar

from copulahmm_jax.inference.log_space import Lane
from copulahmm_jax.numerics.elementary import log
from copulahmm_jax.numerics.hardware import tuning, unroll_for
from copulahmm_jax.numerics.sums import fold, for_whole_batch, grand_total, once, outer_sum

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
    """What the forward recursion leaves for the backward one.

    `scale` normalised each row's joint probabilities, and `scaled` is the densities times it.
    """

    filtered: Float[Array, "*steps states lanes"]
    scaled: Float[Array, "*steps states lanes"]
    scale: Float[Array, "*steps lanes"]
    log_evidence: Float[Array, "*steps lanes"]


class _Posterior(NamedTuple):
    """What the backward recursion gives. `entering` is the smoothed over the predicted."""

    weighted: Float[Array, "states rows"]
    smoothed: Float[Array, "steps states lanes"]
    entering: Float[Array, "steps states lanes"]
    raised_mass: Scalar


def _at(array: Array, step: Array | int, axis: int) -> Array:
    return lax.dynamic_index_in_dim(array, step, axis, False, allow_negative_indices=False)


def _like(array: Array, other: Array) -> Array:
    """Return `array` with leading axes of length 1, up to the rank of `other`."""
    return lax.expand_dims(array, range(other.ndim - array.ndim))


def _at_least(x: Array, floor: Array | float) -> Array:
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

    def mixes(self, probabilities: Array) -> Bool[Array, ""]:
        """Return whether these are all so large that no raised cell can matter.

        Where every move is possible, one adds at most the floor over three moves' product.
        """
        return probabilities.min() ** 3 * jnp.finfo(probabilities.dtype).eps ** 2 > self.floor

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

    def weigh(self, predicted: Array, step: Array | int) -> tuple[Array, Array, Array]:
        """Return a step's joint probabilities, its densities, and the log of the factor taken out.

        Every possible cell of the joint probabilities is at least the floor.
        """
        log_emission = _at(self.log_emissions, step, 1)
        constant = lax.stop_gradient(log_emission)
        shift = fold(_at_least, constant, 0) if self.is_unrolled else constant.max(0)
        # XLA uses its widest vectors on an exponential that has a loop to itself.
        density = jnp.exp(once(log_emission - shift[None]))
        is_possible = (predicted > 0) & _like(log_emission > -jnp.inf, predicted)
        least = jnp.where(is_possible, self.floor, 0)
        return _at_least(predicted * _like(density, predicted), least), density, shift

    def forward(self) -> _Filtering:
        """Run the forward recursion, on raised probabilities."""

        # An accelerator takes a step in one launch only if it normalises after the move.
        normalises_late = not tuning().has_cpu_forms

        def advance(before: Array, step: Array) -> tuple[Array, _Filtering]:
            moved = self.move(before, step - 1, 0)
            if normalises_late:
                moved /= _at_least(self.total(before), self.floor / 2)[None]
            predicted = jnp.where(_at(self.first, step, 0)[None], self.initial, moved)
            joint, density, shift = self.weigh(predicted, step)
            evidence = self.total(joint)
            scale = 1 / _at_least(evidence, self.floor / 2)
            filtered = joint * scale[None]
            scaled, log_evidence = density * scale[None], log(evidence) + shift
            after = joint if normalises_late else filtered
            return after, _Filtering(filtered, scaled, scale, log_evidence)

        zeros = jnp.zeros_like(self.log_emissions[:, 0])
        return _over_steps(advance, zeros, len(self.first))[1]

    def backward(
        self, filtering: _Filtering, last: Bool[Array, "steps lanes"], weights: Weights
    ) -> _Posterior:
        """Run the backward recursion."""
        states, steps, lanes = self.log_emissions.shape

        def retreat(after: tuple[Array, Array, Array], step: Array) -> tuple[PyTree, PyTree]:
            entering, weighted, mass = after
            filtered, scaled, scale, ends, weight = (
                _at(array, step, 0) for array in (*filtering[:3], last, weights)
            )
            future = jnp.where(ends[None], 1, self.move(entering, step, 1))
            future = once(jnp.where(filtered > 0, future, 0))  # Elsewhere it may overflow.
            # A raised cell's score can be vast, as in a Weibull's tail, so it gets no weight.
            is_raised = filtered <= self.floor * scale[None]
            raised = jnp.where(is_raised, filtered * future, 0)
            smoothed, entering = jnp.where(is_raised, 0, filtered * future), scaled * future
            # Merging the steps with the lanes afterwards would cost a division for each index.
            weighted = lax.dynamic_update_slice_in_dim(
                weighted, smoothed * weight[None], step * lanes, 1, allow_negative_indices=False
            )
            return (entering, weighted, mass + self.total(raised)), (smoothed, entering)

        shapes = (states, lanes), (states, steps * lanes), (lanes,)
        start = tuple(jnp.zeros_like(filtering.filtered, shape=shape) for shape in shapes)
        (_, weighted, mass), (smoothed, entering) = _over_steps(retreat, start, steps, True)
        if not tuning().has_cpu_forms:  # There each step's update would be a launch of its own.
            weighted = weighted_by_state(smoothed, weights)
        return _Posterior(weighted, smoothed, entering, mass.sum())


def weighted_by_state(
    smoothed: Float[Array, "steps states lanes"], weights: Weights
) -> Float[Array, "states rows"]:
    """Return the posteriors times the rows' weights, laid out as the densities are."""
    return (smoothed.swapaxes(0, 1) * weights[None]).reshape(-1, weights.size)


def _floor(like: Array) -> float:
    """Return the least probability of a cell, whose cube must not underflow."""
    return float(jnp.finfo(like.dtype).tiny) ** (1 / 3.05)


def smooth(
    block: Lane, weights: Weights, matrices: Matrices = None
) -> tuple[Callable[[], Smoothing], Scalar]:
    """Return a function that finishes the smoothing, and the bound on its relative error."""
    recursion = _Recursion.of(block, matrices)
    filtering = recursion.forward()
    weighted, smoothed, entering, raised_mass = recursion.backward(filtering, block.last, weights)
    log_likelihood = grand_total(weights * filtering.log_evidence)

    def finish() -> Smoothing:
        leaving = filtering.filtered * jnp.where(block.last, 0, weights)[:, None]
        if matrices is None:
            gradient = outer_sum(leaving[:-1], entering[1:]) * recursion.moves
        else:
            gradient = outer_pairs(leaving, entering)
        return Smoothing(log_likelihood, smoothed, weighted, gradient)

    return finish, if_finite(log_likelihood, raised_mass)


def evidence(block: Lane, weights: Weights, matrices: Matrices = None) -> tuple[Weights, Scalar]:
    """Return terms that add up to each sequence's log-likelihood, and the error bound of those.

    If possible, that takes one recursion.
    """
    recursion = _Recursion.of(block, matrices)
    filtering = recursion.forward()

    def raised_mass() -> Scalar:
        return recursion.backward(filtering, block.last, weights).raised_mass

    if matrices is not None:
        return filtering.log_evidence, raised_mass()
    is_safe = for_whole_batch(recursion.mixes(recursion.initial) & recursion.mixes(recursion.moves))
    no_mass = jnp.zeros((), filtering.log_evidence.dtype)
    return filtering.log_evidence, lax.cond(is_safe, lambda: no_mass, raised_mass)


def likelihood(block: Lane, weights: Weights, matrices: Matrices = None) -> tuple[Scalar, Scalar]:
    """Return the log-likelihood of `smooth`, and its error bound."""
    terms, bound = evidence(block, weights, matrices)
    log_likelihood = grand_total(weights * terms)
    return log_likelihood, if_finite(log_likelihood, bound)


def if_finite(log_likelihood: Scalar, error_bound: Scalar) -> Scalar:
    return lax.stop_gradient(jnp.where(jnp.isfinite(log_likelihood), error_bound, jnp.inf))


def outer_pairs(leaving: Array, entering: Array) -> Float[Array, "states states steps lanes"]:
    """Return each row's outer product of `leaving` with the next row's `entering`."""
    following = jnp.roll(entering, -1, 0)
    return leaving.swapaxes(0, 1)[:, None] * following.swapaxes(0, 1)[None]


def transfers(pieces: Lane, matrices: Matrices) -> tuple[Array, Array, Array]:
    """Return the probabilities of `in_time.Transfers`, and whether they are exact."""
    recursion = _Recursion.of(pieces, matrices)
    states, steps, lanes = recursion.log_emissions.shape

    def weigh(predicted: Array, step: Array | int) -> tuple[Array, Array, Array]:
        """Return a step's joint probabilities, their normaliser and their mass on raised cells."""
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
    is_exact = recursion.mixes(recursion.moves) | ~(raised.any() | is_raised.any())
    return passed, total, is_exact & jnp.isfinite(total).all()
