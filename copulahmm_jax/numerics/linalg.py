"""Linear algebra on batches of small matrices, without LAPACK.

On a CPU, a batched LAPACK call holds one of XLA's threads while it waits for the others. With such
a call on every core at once, as in a pass over the data, they all wait for ever.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from copulahmm_jax.numerics.elementary import same_rank
from copulahmm_jax.numerics.hardware import unroll_for

Matrices = Float[Array, "*batch d d"]
Update = tuple[Array, Array, Array]
"""A pending step of the sweep: the mask of entries kept, and the two factors of a product."""


def cholesky(matrix: Matrices) -> Matrices:
    """Return the lower Cholesky factor of a positive definite matrix."""
    entries = jnp.arange(matrix.shape[-1])

    def take_out(rest: Matrices, j: Array) -> tuple[Matrices, Array]:
        column = jnp.where(entries >= j, rest[..., j], 0) * lax.rsqrt(rest[..., j, j, None])
        return rest - column[..., None] * column[..., None, :], column

    columns = lax.scan(take_out, matrix, entries, unroll=unroll_for(len(entries)))[1]
    return jnp.moveaxis(columns, 0, -1)


def _identity_like(matrix: Matrices) -> Matrices:
    return same_rank(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix)[0]


def invert_unit_lower(matrix: Matrices) -> Matrices:
    """Return the inverse of a lower triangular matrix with ones on its diagonal."""
    identity = _identity_like(matrix)
    return -matrix + 2 * identity if matrix.shape[-1] <= 2 else _substitute(matrix - identity)


def invert_lower(matrix: Matrices) -> Matrices:
    """Return the inverse of a lower triangular matrix."""
    diagonal = jnp.diagonal(matrix, axis1=-2, axis2=-1)
    return invert_unit_lower(matrix / diagonal[..., None]) / diagonal[..., None, :]


@jax.custom_jvp
def _substitute(below: Matrices) -> Matrices:
    """Invert the identity plus a strictly lower triangle, by forward substitution."""

    def eliminate(inverse: Matrices, j: Array) -> tuple[Matrices, None]:
        return inverse - below[..., j, None] * inverse[..., j, None, :], None

    identity = jnp.zeros_like(below) + _identity_like(below)
    columns = jnp.arange(below.shape[-1] - 1)
    return lax.scan(eliminate, identity, columns, unroll=unroll_for(len(columns)))[0]


@_substitute.defjvp
def _(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[Matrices, Matrices]:
    inverse = _substitute(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


def sweep(
    matrix: Float[Array, "*batch d d"], pivots: Bool[Array | np.ndarray, "*batch d"]
) -> tuple[Float[Array, "*batch d d"], Float[Array, "*batch"]]:
    """Sweep a symmetric matrix M on the `pivots` o, and return it with log |M_oo|.

    With m the other indices, the result's blocks are oo: -M_oo⁻¹, mo: M_mo M_oo⁻¹ and
    mm: M_mm - M_mo M_oo⁻¹ M_om. A pivot that rounding cannot tell from zero is one that the
    earlier ones determine: its row and column become zero and it adds nothing to the determinant.
    This gives regressions, conditional covariances and inverses under any mask (Goodnight, 1979,
    "A tutorial on the SWEEP operator").
    """
    size = matrix.shape[-1]
    batch = jnp.broadcast_shapes(matrix.shape[:-2], pivots.shape[:-1])
    # The batch goes last, where it vectorises.
    matrix = jnp.moveaxis(jnp.broadcast_to(matrix, (*batch, size, size)), (-2, -1), (0, 1))
    chosen = jnp.moveaxis(jnp.broadcast_to(pivots, (*batch, size)), -1, 0)
    diagonal = jnp.moveaxis(jnp.diagonal(matrix), -1, 0)
    limits = jnp.finfo(matrix.dtype)
    noise = jnp.maximum(4 * limits.eps * lax.stop_gradient(diagonal), limits.tiny**0.5)
    entries = jnp.arange(size).reshape(size, *[1] * len(batch))

    def applied(swept: Array, update: Update) -> Array:
        # One rank-one update also writes the pivot's own row and column.
        kept, edge, scaled = update
        return swept * kept[:, None] * kept[None] - edge[:, None] * scaled[None]

    def on_pivot(
        carry: tuple[Array, Update, Array], scanned: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Update, Array], None]:
        # Each update waits for the next step, or XLA would work it out anew for every entry.
        (swept, update, log_det), (index, is_pivot, noise) = carry, scanned
        swept = applied(swept, update)
        row, at_pivot = swept[index], (entries == index) & is_pivot[None]
        is_regular = is_pivot & (row[index] > noise)
        pivot, edge = jnp.where(is_regular, row[index], 1), jnp.where(at_pivot, -1, row)
        update = (1 - at_pivot.astype(row.dtype), edge, edge * (is_regular / pivot)[None])
        return (swept, update, log_det + jnp.log(pivot)), None

    zeros = jnp.zeros_like(diagonal)
    start = (matrix, (zeros + 1, zeros, zeros), zeros[0])
    scanned = (jnp.arange(size), chosen, noise)
    (swept, update, log_det), _ = lax.scan(on_pivot, start, scanned, unroll=unroll_for(size))
    swept = applied(swept, update)
    return jnp.moveaxis(swept, (0, 1), (-2, -1)), log_det
