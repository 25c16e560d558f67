"""The sweep operator: regressions, conditional covariances and inverses under any mask."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from copulahmm_jax.numerics.hardware import unroll_for


def sweep(
    matrix: Float[Array, "*batch d d"], pivots: Bool[Array | np.ndarray, "*batch d"]
) -> tuple[Float[Array, "*batch d d"], Float[Array, "*batch"]]:
    """Sweep a symmetric matrix M on the `pivots` o, and return it with log |M_oo|.

    With m the other indices, the result's blocks are oo: -M_oo⁻¹, mo: M_mo M_oo⁻¹ and
    mm: M_mm - M_mo M_oo⁻¹ M_om. A pivot that rounding cannot tell from zero is one that the
    earlier ones determine: its row and column become zero and it adds nothing to the determinant.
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

    def applied(swept: Array, update: tuple[Array, Array, Array]) -> Array:
        # One rank-one update also writes the pivot's own row and column.
        kept, edge, scaled = update
        return swept * kept[:, None] * kept[None] - edge[:, None] * scaled[None]

    def one(carry, scanned):
        # Each update waits for the next step, or XLA would work it out anew for every entry.
        swept, log_det, (index, is_pivot, noise) = applied(*carry[:2]), carry[2], scanned
        row, is_own = swept[index], (entries == index) & is_pivot
        is_sound = is_pivot & (row[index] > noise)
        pivot, edge = jnp.where(is_sound, row[index], 1), jnp.where(is_own, -1, row)
        update = (1 - is_own.astype(row.dtype), edge, edge * (is_sound / pivot))
        return (swept, update, log_det + jnp.log(pivot)), None

    zeros = jnp.zeros_like(diagonal)
    start = (matrix, (zeros + 1, zeros, zeros), zeros[0])
    scanned = (jnp.arange(size), chosen, noise)
    (swept, update, log_det), _ = lax.scan(one, start, scanned, unroll=unroll_for(size))
    swept = applied(swept, update)
    return jnp.moveaxis(swept, (0, 1), (-2, -1)), log_det
