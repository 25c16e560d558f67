"""Batches of small triangular factors, without LAPACK.

On a CPU, a batched LAPACK call holds one of XLA's threads while it waits for the others. With such
a call on every core at once, as in a pass over the data, they all wait for ever.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from copulahmm_jax.numerics.hardware import unroll_for

Matrices = Float[Array, "*batch d d"]


def cholesky(matrix: Matrices) -> Matrices:
    """The lower factor of a positive definite matrix."""
    entries = jnp.arange(matrix.shape[-1])

    def take_out(rest: Matrices, j: Array) -> tuple[Matrices, Array]:
        column = jnp.where(entries >= j, rest[..., j], 0) * lax.rsqrt(rest[..., j, j, None])
        return rest - column[..., None] * column[..., None, :], column

    columns = lax.scan(take_out, matrix, entries, unroll=unroll_for(len(entries)))[1]
    return jnp.moveaxis(columns, 0, -1)


def invert_unit_lower(matrix: Matrices) -> Matrices:
    identity = np.eye(matrix.shape[-1], dtype=matrix.dtype)
    return -matrix + 2 * identity if len(identity) <= 2 else _substitute(matrix - identity)


def invert_lower(matrix: Matrices) -> Matrices:
    diagonal = jnp.diagonal(matrix, axis1=-2, axis2=-1)
    return invert_unit_lower(matrix / diagonal[..., None]) / diagonal[..., None, :]


@jax.custom_jvp
def _substitute(below: Matrices) -> Matrices:
    """The inverse of the identity plus a strictly lower triangle, one column at a time."""

    def eliminate(inverse: Matrices, j: Array) -> tuple[Matrices, None]:
        return inverse - below[..., j, None] * inverse[..., j, None, :], None

    identity = jnp.zeros_like(below) + jnp.eye(below.shape[-1], dtype=below.dtype)
    columns = jnp.arange(below.shape[-1] - 1)
    return lax.scan(eliminate, identity, columns, unroll=unroll_for(len(columns)))[0]


@_substitute.defjvp
def _(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[Matrices, Matrices]:
    inverse = _substitute(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
