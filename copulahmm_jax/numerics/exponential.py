"""exp(Q t) for a generator Q and many t, by uniformisation, and its adjoint.

With r the largest exit rate, exp(Q t) = Σ Poisson(k; r t) (I + Q / r)^k (Jensen, 1953). No term is
negative, so every entry has full relative accuracy, whatever the eigenvalues. A long t is halved
first, and the result squared. Rows of data lie on the last axis.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.numerics.elementary import same_rank
from copulahmm_jax.numerics.sums import UNROLL_LIMIT

Matrices = Float[Array, "states states rows"]
# Rates by row, or one matrix for all rows. Their diagonal is 0.
Rates = Float[Array, "states states *rows"]
Carry = TypeVar("Carry")

# The longest r t that a series takes, and its number of terms before those that the longest chain
# of jumps needs. Powers that all rows share make a long series cheap.
_SHARED_SERIES = 3.0, 26
_PER_ROW_SERIES = 0.5, 13
MAX_SQUARINGS = 48


def product(left: Matrices, right: Matrices) -> Matrices:
    """Return the matrix product for each row."""
    if len(left) > UNROLL_LIMIT:
        return jnp.einsum("ikr,kjr->ijr", left, right)
    return jnp.asarray(sum(left[:, k, None] * right[None, k] for k in range(len(left))))


def exponential(rates: Rates, times: Float[Array, " rows"]) -> Matrices:
    """Return exp(Q t) for each time, where Q has these rates off its diagonal."""
    return exponential_and_adjoint(rates, times)[0]


def exponential_and_adjoint(
    rates: Rates, times: Float[Array, " rows"]
) -> tuple[Matrices, Callable[[Matrices], Rates]]:
    """Return exp(Q t), and the map from weights W to the gradient of Σ W exp(Q t) in Q."""
    identity = np.eye(len(rates)).reshape(rates.shape[:2] + (1,) * (rates.ndim - 2))
    exits = rates.sum(1, keepdims=True)
    reach, n_terms = _SHARED_SERIES if rates.ndim == 2 else _PER_ROW_SERIES
    # The identity holds for any r, so r is a constant. The margin keeps the diagonal positive.
    uniform_rate = lax.stop_gradient(exits.max((0, 1))) * 1.01 + jnp.finfo(float).tiny ** 0.25
    halvings = jnp.maximum(jnp.frexp(uniform_rate * times / reach)[1], 0) * (times > 0)
    span = uniform_rate * times * jnp.exp2(-halvings.astype(float))

    def series(generator: Rates) -> Matrices:
        expand = _shared_series if rates.ndim == 2 else _per_row_series
        return expand(
            jnp.divide(*same_rank(generator, uniform_rate)) + identity, span, n_terms + len(rates)
        )

    short, pull_back = jax.vjp(series, rates - exits * identity)

    def adjoint(weights: Matrices) -> Rates:
        return pull_back(_repeat(_double, halvings, (short, weights))[1])[0]

    return _repeat(_square, halvings, short), adjoint


def _square(is_due: Bool[Array, " rows"], matrices: Matrices) -> Matrices:
    """Square the stochastic matrices of the rows that are due."""
    squared = product(matrices, matrices)
    # A row's rounding error would otherwise double each time.
    return jnp.where(is_due, squared / squared.sum(1, keepdims=True), matrices)


def _double(is_due: Bool[Array, " rows"], pair: tuple[Matrices, ...]) -> tuple[Matrices, ...]:
    """Square the matrices P that are due, and turn their weights W into PᵀW + WPᵀ.

    These adjoints of the squarings commute, so they can run forwards, with nothing stored.
    """
    matrices, weights = pair
    transposed = matrices.swapaxes(0, 1)
    doubled = product(transposed, weights) + product(weights, transposed)
    return _square(is_due, matrices), jnp.where(is_due, doubled, weights)


def _shared_series(jumps: Float[Array, "states states"], span: Array, n_terms: int) -> Matrices:
    """Return Σ Poisson(k; span) jumps^k for one matrix, whose powers serve all rows."""
    powers, spans, step = jnp.eye(len(jumps))[None], jnp.exp(-span)[None], span
    while len(powers) < n_terms:  # By doubling, which takes few operations.
        wanted = n_terms - len(powers)
        powers = jnp.concatenate([powers, powers[:wanted] @ jumps])
        spans = jnp.concatenate([spans, spans[:wanted] * step[None]])
        jumps, step = jumps @ jumps, step * step
    inverse_factorials = np.cumprod(1 / np.maximum(np.arange(n_terms), 1))
    terms = powers.reshape(n_terms, -1).T * inverse_factorials[None]
    return (terms @ spans).reshape(*jumps.shape, -1)


def _per_row_series(jumps: Matrices, span: Array, n_terms: int) -> Matrices:
    """Return Σ Poisson(k; span) jumps^k for a matrix in each row, by Horner's rule."""
    identity, span = np.eye(len(jumps))[..., None], span[None, None]
    scaled = jumps * span

    def horner(total: Matrices, count: Array) -> tuple[Matrices, None]:
        return product(scaled, total) * count + identity, None

    counts = 1 / jnp.arange(n_terms - 1.0, 0, -1)
    return lax.scan(horner, jnp.zeros_like(jumps) + identity, counts)[0] * jnp.exp(-span)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _repeat(
    body: Callable[[Array, Carry], Carry], counts: Int[Array, " rows"], state: Carry
) -> Carry:
    """Apply `body` so many times for each row, in a loop that also differentiates in reverse."""
    most = counts.max()
    return lax.fori_loop(0 * most, most, lambda i, state: body(i < counts, state), state)


@_repeat.defjvp
def _(
    body: Callable[[Array, Carry], Carry],
    primals: tuple[Array, Carry],
    tangents: tuple[Array, Carry],
) -> tuple[Carry, Carry]:
    counts, state = primals

    def step(state: Carry, i: Array) -> tuple[Carry, None]:
        return lax.cond(i < counts.max(), lambda: body(i < counts, state), lambda: state), None

    numbers = jnp.arange(MAX_SQUARINGS, dtype=counts.dtype)
    return jax.jvp(lambda state: lax.scan(step, state, numbers)[0], (state,), (tangents[1],))
