"""Weighted sums over the rows of a block, each in a single pass over memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from copulahmm_jax.numerics.hardware import HAS_OLD_EMITTERS, tuning

# Up to this size XLA's fused loops beat its matrix products on a CPU; past it they compile slowly.
UNROLL_LIMIT = 12
# LLVM unrolls a loop of this many trips, and keeps this many sums in registers.
_SLICES, _TERMS_A_LOOP = 8, 15
# On fewer numbers, a second loop costs more than vectorising saves.
_FEW_NUMBERS = 2048


def _sums_along(terms: Sequence[Array], axis: int) -> list[Array]:
    """Return the sum of each array along `axis`, all from one loop."""

    def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [a + b for a, b in zip(left, right, strict=True)]

    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, add, (axis % terms[0].ndim,))


@jax.custom_jvp
def _row_sums(terms: Sequence[Float[Array, "*batch rows"]]) -> Float[Array, "*batch terms"]:
    if not tuning().has_cpu_forms:
        # A GPU's variadic reduction takes shared memory for each term, and soon has none left.
        return jnp.stack([term.sum(-1) for term in terms], -1)
    *batch, rows = terms[0].shape
    if HAS_OLD_EMITTERS or rows % _SLICES or terms[0].size < _FEW_NUMBERS:
        return jnp.stack(_sums_along(terms, -1), -1)
    # A long sum is scalar code, since its order is kept. A sum of a few slices is vectorised.
    sliced, sums = [term.reshape(*batch, _SLICES, -1) for term in terms], []
    for group in np.array_split(np.arange(len(terms)), math.ceil(len(terms) / _TERMS_A_LOOP)):
        sums += _sums_along(_sums_along([sliced[term] for term in group], -2), -1)
    return jnp.stack(sums, -1)


@_row_sums.defjvp
def _row_sums_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The built-in rule for a variadic reduction unrolls a tree of slices.
    return _row_sums(*primals), jnp.stack(tangents[0], -2).sum(-1)


def weighted_sums(
    weights: Float[Array, "states rows"], terms: Sequence[Any]
) -> Float[Array, "states terms"]:
    """Σ w t for each term, a number or an array that broadcasts against the weights."""
    return _row_sums([weights * term for term in terms])


def totals(arrays: Sequence[Float[Array, "steps lanes"]]) -> Float[Array, " arrays"]:
    """The sum of each array."""
    return _row_sums(arrays).sum(0)


def distinct_pairs(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows and columns of a symmetric matrix's lower triangle, and each entry's place in it."""
    first, second = np.tril_indices(size)
    place = np.zeros((size, size), int)
    place[first, second] = place[second, first] = np.arange(len(first))
    return first, second, place


def weighted_moments(
    weights: Float[Array, "states rows"],
    vectors: Sequence[Float[Array, "states rows"]] | Float[Array, "d states rows"],
) -> tuple[Float[Array, " states"], Float[Array, "states d"], Float[Array, "states d d"]]:
    """Σ w, Σ w v and Σ w v v', for v given entry by entry."""
    size = 1 + len(vectors)
    if size > UNROLL_LIMIT:
        stacked = jnp.concatenate([jnp.ones_like(weights)[None], jnp.asarray(vectors)]).swapaxes(
            0, 1
        )
        sums = (weights[:, None] * stacked) @ stacked.mT
    else:
        vectors = [jnp.ones_like(weights), *vectors]
        first, second, place = distinct_pairs(size)
        weighted = [weights * vector for vector in vectors]
        products = [weighted[i] * vectors[j] for i, j in zip(first, second, strict=True)]
        sums = _row_sums(products)[:, place]
    return sums[:, 0, 0], sums[:, 0, 1:], sums[:, 1:, 1:]


def outer_sum(
    left: Float[Array, "steps k lanes"], right: Float[Array, "steps k lanes"]
) -> Float[Array, "k k"]:
    """Σ left rightᵀ over steps and lanes."""
    if left.shape[1] > UNROLL_LIMIT:
        return (left @ right.mT).sum(0)
    return _row_sums([left * right[:, j, None] for j in range(right.shape[1])]).sum(0)


def fold(combine: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """A reduction over a short axis, written out so that it fuses."""
    return functools.reduce(combine, jnp.unstack(x, axis=axis))


def over_middle(combine: Callable, x: Float[Array, "a b rows"]) -> Float[Array, "a 1 rows"]:
    """A reduction over a short middle axis, on which XLA's own is slow."""
    return stored(lambda: fold(combine, x, 1)[:, None], x)


def stored(compute: Callable[[], Array], source: Array) -> Array:
    """`compute()`, which reads `source`, made once for all its readers.

    A branch is the one boundary across which XLA's CPU back end does not recompute a result.
    """
    if not tuning().has_cpu_forms:
        return compute()
    shape = jax.eval_shape(compute)
    is_lost = jnp.isnan(source.ravel()[0].astype(float))
    return lax.cond(is_lost, lambda: jnp.full_like(shape, jnp.nan), compute)


def row_totals(x: Float[Array, "states rows"]) -> Float[Array, " states"]:
    """Return `x.sum(1)`, in a loop that also computes `x`."""
    return _row_sums([x])[:, 0]


def ratio(numerator: Float[Array, "*shape"], denominator: Float[Array, "*shape"]) -> Array:
    """numerator / denominator, and 0 where a non-negative denominator is all but zero."""
    is_sound = denominator > jnp.finfo(float).tiny ** 0.45
    return jnp.where(is_sound, numerator / jnp.where(is_sound, denominator, 1), 0)


def gather(table: Float[Array, "*batch size"], index: Array) -> Float[Array, "*batch rows"]:
    """`table[..., index]` for indices known to be in range."""
    return table.at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)
