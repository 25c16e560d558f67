"""Sums and other reductions over the rows of a block, in forms that XLA runs in one pass."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int, Scalar

from copulahmm_jax.numerics.elementary import float_info, same_rank
from copulahmm_jax.numerics.hardware import HAS_OLD_EMITTERS, tuning

# Up to this size XLA's fused loops beat its matrix products on a CPU; past it they compile slowly.
UNROLL_LIMIT = 12
# LLVM writes out a loop over so many slices if it holds at most so many cheap terms.
_SLICES, _TERMS_A_LOOP = 8, 15
# The widths of a slice at which a tile of slices fills whole vectors, and stays in the cache.
_WIDTHS = range(32, 129, 8)
# On fewer numbers, a second loop costs more than vectorising saves.
_FEW_NUMBERS = 2048


def _sums_along(terms: Sequence[Array], *axes: int) -> list[Array]:
    """Return the sum of each array over `axes`, all from one loop."""

    def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [a + b for a, b in zip(left, right, strict=True)]

    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, add, axes)


def _in_tiles(term: Float[Array, "batch rows"]) -> Float[Array, "tiles batch rows"]:
    """Split the rows into tiles, each of which the whole batch reads while it is in the cache."""
    batch, rows = term.shape
    if not tuning().has_cpu_forms or HAS_OLD_EMITTERS:
        return term[None]
    size = next((_SLICES * width for width in _WIDTHS if rows % (_SLICES * width) == 0), rows)
    return term.reshape(batch, -1, size).swapaxes(0, 1)


@jax.custom_jvp
def _tile_sums(terms: Sequence[Float[Array, "tiles batch rows"]]) -> Float[Array, "batch terms"]:
    """Return the sum of each term over its tiles and rows."""
    tiles, batch, rows = terms[0].shape
    if not tuning().has_cpu_forms:
        # A GPU's variadic reduction takes shared memory for each term, and soon has none left.
        return jnp.stack(terms).sum((1, 3)).T
    if HAS_OLD_EMITTERS or rows % _SLICES or terms[0].size < _FEW_NUMBERS:
        return jnp.stack(_sums_along(terms, 0, 2), -1)
    # A long sum is scalar code, since its order is kept. A sum of a few slices is vectorised.
    sliced, sums = [term.reshape(tiles, batch, _SLICES, -1) for term in terms], []
    if len(terms) == 1:  # XLA would hand a single sum to a library that is slow at this size.
        return fold(jnp.add, sliced[0], 2).sum((0, 2))[:, None]
    for group in np.array_split(np.arange(len(terms)), math.ceil(len(terms) / _TERMS_A_LOOP)):
        partial = _sums_along([sliced[term] for term in group], 2)
        sums += _sums_along([p.sum(0) for p in partial], 1)
    return jnp.stack(sums, -1)


@_tile_sums.defjvp
def _(primals: tuple[Sequence[Array]], tangents: tuple[Sequence[Array]]) -> tuple[Array, Array]:
    # The built-in rule for a variadic reduction unrolls a tree of slices.
    return _tile_sums(*primals), jnp.stack(tangents[0], -2).sum((0, -1))


def _row_sums(terms: Sequence[Float[Array, "batch rows"]]) -> Float[Array, "batch terms"]:
    """Return the sum of each term over its rows."""
    return _tile_sums([_in_tiles(term) for term in terms])


def weighted_sums(
    weights: Float[Array, "states rows"], terms: Sequence[Array | float]
) -> Float[Array, "states terms"]:
    """Return Σ w t for each term, a number or an array that broadcasts against the weights."""
    return _row_sums([jnp.multiply(*same_rank(weights, jnp.asarray(term))) for term in terms])


def cross_sums(
    weights: Sequence[Float[Array, "batch rows"]], terms: Float[Array, "terms rows"]
) -> list[Float[Array, "batch terms"]]:
    """Return `w @ terms.T` for each array of weights."""
    if len(weights) * len(terms) > _TERMS_A_LOOP or not tuning().has_cpu_forms:
        return [w @ terms.T for w in weights]
    terms = once(terms)
    sums = _row_sums([w * term[None] for w in weights for term in terms])
    return jnp.split(sums, len(weights), 1)


def grand_total(array: Float[Array, "steps lanes"]) -> Scalar:
    """Return the sum of a block's cells."""
    return _tile_sums([array[:, None]])[0, 0]


def distinct_pairs(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a lower triangle's rows and columns, and each symmetric entry's index among them."""
    first, second = np.tril_indices(size)
    place = np.zeros((size, size), int)
    place[first, second] = place[second, first] = np.arange(len(first))
    return first, second, place


def _triangle_tiles(size: int) -> list[list[tuple[int, int]]]:
    """Split the entries of a lower triangle into groups that touch few rows and columns.

    A loop over the products of such a group reads few arrays, and is short enough to vectorise.
    """
    chunks = [chunk.tolist() for chunk in np.array_split(range(size), math.ceil(size / 5))]
    tiles = [list(itertools.combinations_with_replacement(chunk, 2)) for chunk in chunks]
    for left, right in itertools.combinations(chunks, 2):
        tiles += [list(itertools.product(right[n : n + 2], left)) for n in range(0, len(right), 2)]
    return tiles


def weighted_moments(
    weights: Float[Array, "states rows"],
    vectors: Sequence[Float[Array, "states rows"]] | Float[Array, "d states rows"],
) -> tuple[Float[Array, " states"], Float[Array, "states d"], Float[Array, "states d d"]]:
    """Return Σ w, Σ w v and Σ w v vᵀ, for v given entry by entry."""
    size = 1 + len(vectors)
    if size > UNROLL_LIMIT:
        stacked = jnp.concatenate([jnp.ones_like(weights)[None], jnp.asarray(vectors)])
        stacked = stacked.swapaxes(0, 1)
        sums = (weights[:, None] * stacked) @ stacked.mT
    else:
        vectors = [jnp.ones_like(weights), *vectors]
        weighted = [weights * vector for vector in vectors]
        tiles, place = _triangle_tiles(size), np.zeros((size, size), int)
        first, second = np.concatenate(tiles).T
        place[first, second] = place[second, first] = np.arange(len(first))
        sums = [_row_sums([weighted[i] * vectors[j] for i, j in tile]) for tile in tiles]
        sums = jnp.concatenate(sums, -1)[:, place]
    return sums[:, 0, 0], sums[:, 0, 1:], sums[:, 1:, 1:]


def outer_sum(
    left: Float[Array, "steps k lanes"], right: Float[Array, "steps k lanes"]
) -> Float[Array, "k k"]:
    """Return Σ left rightᵀ over steps and lanes."""
    if left.shape[1] > UNROLL_LIMIT:
        return (left @ right.mT).sum(0)
    return _tile_sums([left * right[:, j, None] for j in range(right.shape[1])])


def fold(combine: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """Reduce over a short axis, written out so that it fuses with its neighbours."""
    return functools.reduce(combine, jnp.unstack(x, axis=axis))


def reduce_middle_axis(
    combine: Callable[[Array, Array], Array], x: Float[Array, "a b rows"]
) -> Float[Array, "a 1 rows"]:
    """Reduce over a short middle axis, on which XLA's own reduction is slow."""
    return once(fold(combine, x, 1)[:, None])


def once(x: Array) -> Array:
    """Return `x`, written to memory on a CPU, where XLA would recompute it for each reader."""
    return lax.optimization_barrier(x) if tuning().has_cpu_forms else x


def row_totals(x: Float[Array, "states rows"]) -> Float[Array, " states"]:
    """Return `x.sum(1)`, in a loop that also computes `x`."""
    return _row_sums([x])[:, 0]


def ratio(numerator: Float[Array, "*shape"], denominator: Float[Array, "*shape"]) -> Array:
    """Return numerator / denominator, and 0 where the non-negative denominator is nearly zero."""
    numerator, denominator = same_rank(numerator, denominator)
    is_positive = denominator > float_info().tiny ** 0.45
    return jnp.where(is_positive, numerator / jnp.where(is_positive, denominator, 1), 0)


def gather(table: Float[Array, "*batch size"], index: Array) -> Float[Array, "*batch rows"]:
    """Return `table[..., index]` for indices known to be in range."""
    return table.at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@custom_vmap
def for_whole_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return the flag, or under `vmap` whether all of the batch have it.

    A `lax.cond` on a flag that differs within a batch would always run both its branches.
    """
    return flag


@for_whole_batch.def_vmap
def _(size: int, is_batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return for_whole_batch(flag.all()), False


@custom_vmap
def largest_of_batch(count: Int[Array, ""]) -> Int[Array, ""]:
    """Return the count, or under `vmap` the batch's largest, so that a loop has one length."""
    return count


@largest_of_batch.def_vmap
def _(size: int, is_batched: list[bool], count: Array) -> tuple[Array, bool]:
    return largest_of_batch(count.max()), False
